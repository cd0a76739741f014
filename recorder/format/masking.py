"""Replace the credentials in a text with `***`. Standard library only.

A text may be a command line, a message, a holder's path or a line of Python, and nothing says which. The time
taken is linear in its length.
"""

from __future__ import annotations

import itertools
import os
import re
import sys
from collections.abc import Iterable, Iterator
from zlib import crc32

MASK = "***"

# A name is judged by its last word, and where that is ambiguous by the one before.
_SECRET_WORD = re.compile(
    r"[a-z]*(?:password|passwd|passphrase|secret|credentials?|authorization)|pwd?|auth|cookie|jwt|bearer"
    r"|[a-z]*(?:api|access|secret|private|auth)(?:key|token)"
)
_BEFORE_A_SECRET_KEY = re.compile(
    r"api|access|secret|private|auth|account|license|encryption|signing|app|client|master|subscription"
    r"|wandb|comet|openai|anthropic|hf|aws"
)
_BEFORE_A_SECRET_PASS = re.compile(r"|db|user|admin|root|smtp|mail|ftp|ssh|proxy|redis|mysql|mongo")
_BEFORE_A_MODELS_TOKEN = re.compile(
    r"pad|padding|eos|bos|unk|unknown|sep|cls|mask|eot|eod|sos|oov|blank|special|start|end|stop|next|last"
    r"|first|prev|per|max|min|n|num|new|image|video|audio|class|placeholder|initializer|delimiter|prefix"
)
_HINTS = ("pass", "pw", "secret", "key", "token", "auth", "credential", "cookie", "jwt", "bearer", "sig")
"""Every secret's name has one of these, so most texts need no closer look."""
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")

_NAME = re.compile(r"[\w.-]+")
_QUOTE = r"""\\?["']"""
# Between a name and its value: `x: str = `, `"x": `, `"--x", type=str, default=` or `--x `.
_SEPARATOR = re.compile(
    rf"""(?P<closed>{_QUOTE}\]?)?(?:
        (?:\s{{0,8}}:\s?[\w.\[\]| ]{{1,40}}?(?=\s=\s))?(?P<equals>\s{{0,40}}(?:[:!=]?=)\s{{0,8}})
      | (?P<colon>\s{{0,8}}:\s{{0,8}})
      | (?P<comma>,\s{{0,8}}(?:[^()]{{0,100}}?default\s?=\s?)?)
      | (?P<space>\s{{1,8}})
    )""",
    re.VERBOSE,
)
_STRING = re.compile(rf"""(?:[rbuf]{{1,2}}|(?:Secret\w{{0,9}})?\()?(?P<quote>"{{3}}|'{{3}}|{_QUOTE})""")
_IDENTIFIER = re.compile(r"[A-Za-z_][\w.]{0,200}")
_TYPES = {"bytes", "bool", "list", "dict", "float", "Tensor", "Optional", "Token", "await", "lambda"}
_HARMLESS = re.compile(
    r"(?i)none|null|true|false|-?\d{0,3}|\W|\*{3}\w{0,4}|(?-i:\$[A-Z_]+|\[[A-Z]+\])|\$?\{[^{}]{0,80}\}|<[^<>]{0,80}>"
)
_LIKE_A_KEY = re.compile(
    rf"(?:{_QUOTE})?((?:[A-Za-z0-9+=%-]{{1,200}}_){{0,2}}[A-Za-z0-9+=%-]{{12,}})(?![\w./(\[])"
)
_SCHEME = re.compile(r"(?i)(?:bearer|basic|token) ")
_REST_OF_WORD, _REST_OF_ITEM, _REST_OF_PARAMETER = (
    re.compile(pattern) for pattern in (r"\S*", r"""[^\s,;)\]}"']*""", r"""[^\s&;"']*""")
)

_SHAPES = re.compile(
    r"""(?<![A-Za-z0-9_-])(?:
        (?:hf|api_org|gh[pousr]|gsk|r8|npm)_[A-Za-z0-9]{20,}
      | (?:github_pat_|wandb_v1_|glpat-|xox[abeprs]-|pypi-AgE|ya29\.|AIza|[sr]k_(?:live|test)_)[\w-]{16,}
      | (?:sk|xai|nvapi)-(?=[\w-]{0,80}[A-Za-z0-9]{16})[\w-]{20,}
      | (?:AKIA|ASIA)[A-Z0-9]{16}\b
      | eyJ[\w-]{8,}\.[\w-]{8,}(?:\.[\w-]*)?
      | (?<=[Bb]earer\ )(?=[\w.~+/-]{0,80}\d)[\w.~+/-]{8,}=*
      | (?<=hooks\.slack\.com/services/)[\w/]{16,}
      | (?<=discord\.com/api/webhooks/)[\w/-]{16,}
    )""",
    re.VERBOSE | re.ASCII,
)
_PRIVATE_KEY = re.compile(r"(-----BEGIN [A-Z ]{0,20}PRIVATE KEY-----)(?:\\n|\s)*[A-Za-z0-9+/][\w+/=\s\\]*")
_URL_PASSWORD = re.compile(r"""(://[^\s/:"']{0,200}:)(?!\d{1,5}/|[${])[^\s"']{1,200}@(?=[\w\[{])""")
_URL_TOKEN = re.compile(r"(?<=://)[\w-]{20,}(?=@)")
_LONG_WORD = re.compile(r"[A-Za-z0-9+/_-]{24,}={0,2}")
_NO_SECRET = re.compile(r"[-/~.$]|.*\.py$")
_SYLLABLES, _VOWELS = re.compile(r"[A-Z]?[a-z]{2,}"), frozenset("aeiouyAEIOU")
_SUFFIX = re.compile(r"\.[a-z]")
_HEX_KEY = re.compile(r"(?:local-)?[0-9a-f]{40}")
_ABOUT_A_COMMIT = re.compile(r"(?i)(?:(?:commit|rev|revision|sha1?|hash|git|checkout|ref)\W{1,5}|[@.])$")


def masked(text: str, known: Iterable[str] = ()) -> str:
    """`known` are credentials to mask wherever they stand."""
    for secret in known:
        text = text.replace(secret, MASK)
    if len(text) >= 16:
        text = _SHAPES.sub(lambda match: _tagged(match[0]), text)
        text = _PRIVATE_KEY.sub(rf"\1{MASK}", text)
        text = _LONG_WORD.sub(_unless_ordinary, text)
    if "@" in text:
        text = _URL_TOKEN.sub(MASK, _URL_PASSWORD.sub(rf"\1{MASK}@", text))
    pieces, done = [], 0
    for start, stop in _named_values(text):
        pieces += [text[done:start], MASK]
        done = stop
    return "".join([*pieces, text[done:]])


def credentials_in(arguments: list[str], environment: Iterable[tuple[str, str]]) -> list[str]:
    """The values with a secret's name, longest first. Those that could be ordinary words are left out."""
    flags = ((flag, value) for flag, value in itertools.pairwise(arguments) if flag.startswith("-"))
    pairs = itertools.chain(flags, (word.partition("=")[::2] for word in arguments), environment)
    values = {value for name, value in pairs if _secrecy(name) == "certain" and not _NO_SECRET.match(value)}
    return sorted(
        (value for value in values if _is_mixed(value, 6) or len(value) >= 20), key=len, reverse=True
    )


def own_credentials() -> list[str]:
    """Those that this process was given."""
    return credentials_in(sys.orig_argv, ((name, os.environ.get(name, "")) for name in list(os.environ)))


def _tagged(token: str) -> str:
    """Two tokens stay two dictionary keys. Sixteen bits give away nothing of a long random string."""
    return f"{MASK}{crc32(token.encode()) & 0xFFFF:04x}"


def _unless_ordinary(match: re.Match[str]) -> str:
    """Masks 40 hex digits, as wandb's keys are, and random base64. Paths and commits are left."""
    word = match[0]
    if _HEX_KEY.fullmatch(word):
        is_commit = _ABOUT_A_COMMIT.search(match.string, max(match.start() - 16, 0), match.start())
        return word if is_commit else _tagged(word)
    if word.startswith(("/", "_Z")) or sum(map(word.count, "_-/")) > 2 + len(word) // 16:
        return word
    # In random text a fifth of the characters happen to form syllables, and in camel case most do.
    in_words = sum(len(part) for part in _SYLLABLES.findall(word) if not _VOWELS.isdisjoint(part))
    capitals = sum(map(str.isupper, word)) / len(word)
    is_random = (
        _is_mixed(word, 0) and 0.2 < capitals < 0.7 and in_words < len(word) / 2 and not word.isupper()
    )
    return _tagged(word) if is_random and not _SUFFIX.match(match.string, match.end()) else word


def _secrecy(name: str) -> str | None:
    """`certain` for a name like `hf_token`, `possible` for one like `key`."""
    *_, before, last = ["", "", *(word.lower() for word in _WORD.findall(name[-100:]))]
    if _SECRET_WORD.fullmatch(last) and name != "PWD":
        return "certain"
    if last == "token":
        return None if _BEFORE_A_MODELS_TOKEN.fullmatch(before) else "certain"
    if last == "key":
        return "certain" if _BEFORE_A_SECRET_KEY.fullmatch(before) else "possible"
    if last == "pass":
        return "certain" if _BEFORE_A_SECRET_PASS.fullmatch(before) else None
    return "possible" if last in ("sig", "signature") or (before, last) == ("key", "id") else None


def _is_mixed(value: str, length: int) -> bool:
    return len(value) >= length and any(map(str.isdigit, value)) and any(map(str.isalpha, value))


def _named_values(text: str) -> Iterator[tuple[int, int]]:
    """Where the values are that follow a secret's name."""
    if not _has_hint(text):
        return
    place = 0
    while name := _NAME.search(text, place):
        place = name.end()
        if not _has_hint(name[0]) or not (secrecy := _secrecy(name[0])):
            continue
        if not (separator := _SEPARATOR.match(text, place)):
            continue
        if secrecy == "possible" or (name[0].endswith("token") and separator[0].strip() in ("==", "!=")):
            key = _LIKE_A_KEY.match(text, separator.end(), separator.end() + 256)
            if not key or not _is_mixed(key[1], 16):
                continue
        if (span := _value(text, name, separator)) and not _HARMLESS.fullmatch(text, *span):
            yield span
            place = span[1]


def _has_hint(text: str) -> bool:
    return any(map(text.lower().__contains__, _HINTS))


def _value(text: str, name: re.Match[str], separator: re.Match[str]) -> tuple[int, int] | None:
    """None where what follows is no value, or is code that computes one."""
    start, is_flag = separator.end(), name[0].startswith("-")
    if separator["space"] and (not is_flag or separator["closed"] or text.startswith("-", start)):
        return None
    if name[0] == "pass" and separator["colon"] and not separator["closed"]:  # as in "second pass: ..."
        return None
    if separator["comma"] and not (separator["closed"] and (is_flag or name[0].isupper())):
        return None
    if string := _STRING.match(text, start):
        # Another flag, or the quote that closes a prompt such as "Password: ".
        if text.startswith("-" if separator["comma"] else (")", ", ", " +", " %"), string.end()):
            return None
        return _string(text, string, is_pair=string[0].startswith("("))
    if separator["comma"] or text[start : start + 1] in "([{":
        return None
    before = text[max(name.start() - 200, 0) : name.start()]
    in_a_call = before.isspace() or ("(" in before and before.rstrip().endswith(("(", ",")))
    if separator["space"] or separator[0] == "=":
        opening = before.rstrip("+~")[-1:]
        if opening in ("'", '"'):  # a whole argument in quotes
            return start, _end_of_string(text, start, opening)
        if opening in ("?", "&", ";"):
            return _extent(_REST_OF_PARAMETER, text, start)
        if is_flag or not (in_a_call or _is_call(text, start)):
            return _extent(_REST_OF_WORD, text, start)
    if "auth" in name[0].lower() and (scheme := _SCHEME.match(text, start)):
        return _extent(_REST_OF_ITEM, text, scheme.end())
    is_statement = separator[0] != "=" and bool(separator["equals"]) and not re.search(r"#|\w:? $", before)
    if _is_code(text, start, in_a_call or is_statement or bool(separator["closed"]), is_statement):
        return None
    return _extent(_REST_OF_ITEM, text, start)


def _extent(pattern: re.Pattern[str], text: str, start: int) -> tuple[int, int]:
    match = pattern.match(text, start)
    return match.span() if match else (start, start)


def _string(text: str, opening: re.Match[str], is_pair: bool) -> tuple[int, int]:
    """Between the quotes. Of `("user", "password")` both are taken."""
    start, quote = opening.end(), opening["quote"]
    stop = _end_of_string(text, start, quote)
    if is_pair and (second := re.compile(r""".,\s?(["'])""").match(text, stop)):
        stop = _end_of_string(text, second.end(), second[1])
    return start, stop


def _end_of_string(text: str, start: int, quote: str) -> int:
    """A line may be cut off before it. A shell writes a quote within quotes as `'"'"'`."""
    inside = re.compile(rf"""(?s)(?:'"'"'|(?!{re.escape(quote)})(?:\\.|.))*""")
    return _extent(inside, text, start)[1]


def _is_call(text: str, start: int) -> bool:
    name = _IDENTIFIER.match(text, start)
    return name is not None and text.startswith(("(", "["), name.end()) and not _is_mixed(name[0], 8)


def _is_code(text: str, start: int, in_code: bool, is_statement: bool) -> bool:
    """Whether a value without quotes is a variable, a call or a type. `in_code` is a guess from its place."""
    if _is_call(text, start):
        return True
    name = _IDENTIFIER.match(text, start)
    if name is None or text[name.end() : name.end() + 1] not in " ,;:)]}":
        return False
    value = name[0].rstrip(".")
    if len(value) <= 3 or value in _TYPES or value.startswith(("self.", "args.", "torch.")):
        return True
    like_a_variable = is_statement or "." in value or "_" in value or value in ("token", "password", "secret")
    return in_code and like_a_variable and not _is_mixed(value, 6)

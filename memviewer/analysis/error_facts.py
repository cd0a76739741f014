"""What the analysis reads in an error's text, in a form that holds none of the program's own words."""

from __future__ import annotations

import re
from dataclasses import fields, replace

from memviewer.analysis.allocator.messages import LONGEST, Message, parse
from memviewer.analysis.growth.retained import GRAPH_ERRORS
from recorder.format.memory_errors import MEMORIES
from recorder.system.endings import FOLLOWED

_READ = re.compile(r"\[read as ([\w-]+)((?: \w+=\d{1,20})*)\]$")
_NUMBERS = [field.name for field in fields(Message) if field.type in ("int | None", "bool")]


def facts_of(detail: str) -> str:
    """To follow the exception's name, in place of its message."""
    facts = [phrase for phrase in (*GRAPH_ERRORS, FOLLOWED) if phrase in detail]
    if (message := memory_error_in(detail)) is not None:
        known = [(name, getattr(message, name)) for name in _NUMBERS]
        known += [("processes", size) for size in message.processes]
        sizes = "".join(f" {name}={value:d}" for name, value in known if value is not None)
        facts.append(f"[read as {message.source}{sizes}]")
    return ": " + " ".join(facts) if facts else ""


def memory_error_in(detail: str) -> Message | None:
    """In an exception's text, or in what `facts_of` made of it."""
    if (read := _READ.search(detail[-4000:])) is None or read[1] not in MEMORIES:
        return parse(detail[:LONGEST])
    pairs = [(name, int(value)) for name, value in re.findall(r"(\w+)=(\d+)", read[2])]
    message = Message(read[1], processes=tuple(value for name, value in pairs if name == "processes"))
    return replace(message, **{name: value for name, value in pairs if name in _NUMBERS})  # type: ignore[arg-type]

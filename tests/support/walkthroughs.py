"""Follow a page of docs/walkthroughs: save its script, apply its edits and run its commands."""

import os
import re
import shlex
import sys

from tests.support.cli import ROOT, memviewer, write_script

PAGES = {page.stem: page.read_text() for page in (ROOT / "docs" / "walkthroughs").glob("*.md")}
ON_CUDA = sorted(name for name, text in PAGES.items() if "cuda" in text)


def follow(name, folder, env=None):
    """A command's comment quotes what it says, and gives its exit code if that is 1."""
    env = {**(env or {}), "PATH": os.path.dirname(sys.executable) + os.pathsep + os.environ["PATH"]}
    quoted = 0
    for language, block in re.findall(r"^```(\w+)\n(.*?)^```", PAGES[name], re.M | re.S):
        if language == "python":
            script = block
        elif language == "diff":
            old, new = ("".join(re.findall(rf"^[{sign}](.*\n)", block, re.M)) for sign in "-+")
            assert script.count(old) == 1
            script = script.replace(old, new)
        write_script(folder, script)
        for line in block.splitlines() if language == "sh" else ():
            command, _, comment = line.partition("  # ")
            done = memviewer(
                *shlex.split(command)[1:], cwd=folder, env=env, code=int("exits with 1" in comment)
            )
            for words in re.findall(r'"(.*?)"', comment):
                assert words in done.stdout + done.stderr, f"{line}\n{done.stdout}{done.stderr}"
                quoted += 1
    assert quoted

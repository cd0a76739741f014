"""The documented examples, run as they are written."""

import re
import shlex
from itertools import takewhile

import pytest

from memviewer.commands.main import COMMANDS, build_parser
from tests.support import walkthroughs
from tests.support.cli import ROOT, memviewer, python, write_script

PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").rglob("*.md"))]
LEAKY = """
    import torch

    class Agent:
        saved_actions = []

    agent, model = Agent(), torch.nn.Linear(8, 1024)
    for step in range(80):
        agent.saved_actions = [*agent.saved_actions, model(torch.ones(64, 8))]
        agent.saved_actions[-1].sum().backward()
"""


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(encoding="utf-8"), re.M | re.S)


def commands(page):
    return [
        line for block in blocks(page, "sh") for line in block.splitlines() if line.startswith("memviewer ")
    ]


def run_as_written(line, folder):
    """A window becomes a picture of it."""
    words = [word for word in shlex.split(line, comments=True)[1:] if word != "--window"]
    if (words[0] == "open" or "--window" in line) and "--screenshot" not in words:
        words += ["--screenshot", "window.png"]
    return memviewer(*words, cwd=folder, code=int("exits with 1" in line))


@pytest.mark.full
def test_the_readme_leads_from_a_leak_to_a_confirmed_fix(tmp_path):
    write_script(tmp_path, LEAKY)
    for line in commands("README.md"):
        if "after your fix" in line:
            write_script(tmp_path, LEAKY.replace("*agent.saved_actions, ", ""))
        done = run_as_written(line, tmp_path)
        assert "compare" not in line or "FIXED" in done.stdout
    assert "run.1.h5 run.h5" in "".join(commands("README.md"))


@pytest.mark.full
def test_the_examples_of_the_commands_run(tmp_path):
    write_script(tmp_path, LEAKY)
    for line in commands("docs/commands.md"):
        run_as_written(line, tmp_path)
    write_script(tmp_path, *blocks("docs/commands.md", "toml"), "pyproject.toml")
    assert "IGNORED" in memviewer("report", "run.h5", "--fail-on", "leak", cwd=tmp_path).stdout


@pytest.mark.full
def test_the_examples_of_the_library_run(tmp_path):
    write_script(tmp_path, "\n".join(blocks("docs/library.md", "python")), "test_examples.py")
    output = python("-m", "pytest", "-s", "--strict-markers", cwd=tmp_path).stdout
    assert (
        "global test_examples.outputs[*]" in output
        and "1 passed" in output
        and (tmp_path / "now.h5").exists()
    )


@pytest.mark.full
@pytest.mark.parametrize("name", sorted(walkthroughs.PAGES.keys() - walkthroughs.ON_CUDA))
def test_a_walkthrough_goes_as_it_is_written(tmp_path, name):
    walkthroughs.follow(name, tmp_path)


@pytest.mark.parametrize("command", COMMANDS)
def test_every_example_in_the_manual_and_the_help_uses_real_flags(command, capsys):
    with pytest.raises(SystemExit):
        build_parser(command).parse_args([command, "--help"])
    examples = re.findall(r"^  (memviewer .*?)(?:  .*)?$", capsys.readouterr().out, re.M)
    for line in [*examples, *(line for page in PAGES for line in commands(page))]:
        if line.split()[1] == command:
            words = list(takewhile(lambda word: word[0] not in "<>|&", shlex.split(line, comments=True)))[1:]
            assert build_parser(command).parse_args(words).execute, line


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text(encoding="utf-8"), flags=re.S)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)(?:#([^)]*))?\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]

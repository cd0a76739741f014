"""Source lines and stacks on a page."""

from __future__ import annotations

from itertools import groupby

from memviewer.analysis.allocator.facts import own_frame
from memviewer.analysis.flame import frame_label
from memviewer.gui.model.page import Link, Page
from memviewer.store.core.run import Run
from recorder.format import Frame, Stack

_MOST_FRAMES = 60
NO_PYTHON = "No line of Python, as in the backward pass on a GPU"


def add_place(
    page: Page, run: Run, file: str, line: int, function: str, text: str | None, around: int
) -> None:
    """Add a source line: from the file on this machine, or from the recording if that has been edited."""
    editor = [] if file.startswith("<") else [Link("open in editor", file=(file, line))]
    page.paragraph(frame_label(Frame(file, line, function, True)), *editor)
    lines = {**({line: text} if text else {}), **run.source(file)}
    for number in lines.keys() & range(line - around, line + around + 1):
        lines[number] = run.real_line(file, number) or lines[number]
    page.source(lines, line, around)


def add_stack(page: Page, run: Run, stack: Stack, heading: str, whole: bool = True) -> None:
    """Add the most relevant line of a stack and, with `whole`, all its frames, innermost first."""
    page.heading(heading)
    if not stack:
        page.paragraph("No stack was recorded for it.", ink="muted")
        return
    first = own_frame(stack) or Frame("", 0, NO_PYTHON, False)
    if first.line > 0:
        add_place(page, run, first.file, first.line, first.function, None, 2 if whole else 1)
    else:
        page.paragraph(first.function)
    if whole and stack != (first,):
        page.heading("Stack, innermost first")
        for native, frames in groupby(
            stack[: _MOST_FRAMES * (1 + 2 * (first.line > 0))], lambda f: f.line <= 0
        ):
            if native and first.line > 0:
                page.frame(f"{len(list(frames))} native frames")
                continue
            for frame in frames:
                text = frame_label(frame)[:160]
                page.frame(Link(text, file=(frame.file, frame.line)) if frame.user and not native else text)

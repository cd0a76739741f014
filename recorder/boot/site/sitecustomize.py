"""Start recording as Python starts. Every Python that the program launches runs this, however old."""

import os
import sys


def _start():  # type: () -> None
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != here]
    if sys.version_info[:2] < (3, 10):  # noqa: UP036
        return
    try:
        from importlib.machinery import SourceFileLoader

        path = os.path.join(os.path.dirname(here), "loader.py")
        scope = {"__file__": path}
        exec(SourceFileLoader("loader", path).get_code("loader") or "", scope)
        scope["load"]("boot.child").start_from_environment()  # type: ignore[operator]
    except Exception as error:
        sys.stderr.write("memviewer: this process is not recorded: " + repr(error) + "\n")


def _run_the_programs_own():  # type: () -> None
    ours = sys.modules.pop("sitecustomize")
    try:
        __import__("sitecustomize")
    except ImportError as error:
        if getattr(error, "name", "sitecustomize") != "sitecustomize":
            raise
        sys.modules["sitecustomize"] = ours


if __name__ == "sitecustomize":
    _start()
    _run_the_programs_own()

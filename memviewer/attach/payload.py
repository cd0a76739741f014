"""The source that an injection runs in the target."""

from __future__ import annotations

import os

from recorder.launch import control
from recorder.runtime.frames import OWN_FOLDER
from recorder.system.lifetimes import birth

# It parses in any Python 3. An exception that got out of it would end the target.
_SOURCE = """\
def enter():
    import os
    try:
        os.rename(invitation, ticket)
    except OSError:
        return
    try:
        import sys
        if sys.version_info < (3, 10):
            raise RuntimeError("the recorder needs Python 3.10 or newer")
        scope = {"__file__": loader}
        with open(loader, "rb") as file:
            exec(compile(file.read(), loader, "exec"), scope)
        scope["load"]("boot.injected").stay(spool, viewer, born)
    except BaseException as error:
        try:
            with open(answer + ".new", "wb") as file:
                file.write((str(error) or repr(error)).encode("utf-8", "replace"))
            os.rename(answer + ".new", answer)
        except OSError:
            pass

# `threading` takes the thread that first imports it for the main one.
import _thread, threading
_thread.start_new_thread(enter, ())
"""

# Runs in the target's `__main__`, and leaves no name there. A Ctrl-C that lands in it is raised again.
_GUARD = """\
try:
    exec(compile({source!a}, {file!a}, "exec"), {names!a})
except KeyboardInterrupt:
    __import__("_thread").interrupt_main()
except BaseException:
    pass
"""


def payload(spool: str) -> str:
    names = {
        "loader": os.path.join(OWN_FOLDER, "boot", "loader.py"),
        "spool": spool,
        "invitation": os.path.join(spool, control.INVITATION),
        "ticket": os.path.join(spool, control.TICKET),
        "answer": os.path.join(spool, control.ANSWER),
        "viewer": os.getpid(),
        "born": birth(os.getpid()),
    }
    # Under a name in the recorder's folder, its frames are not taken for the program's.
    return _GUARD.format(source=_SOURCE, file=OWN_FOLDER + "<attach>", names=names)

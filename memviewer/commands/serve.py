"""`memviewer serve`: the far end of `memviewer open host:path`."""

from __future__ import annotations

import argparse
import sys

from memviewer.common.errors import MemviewerError

EXAMPLES = """You do not run this yourself. On your own machine:
  memviewer open gpu-box:project/run.h5
  memviewer open gpu-box:project/run.h5 --remote-command '~/miniconda3/envs/rl/bin/memviewer'
"""


def execute(args: argparse.Namespace) -> int:
    from memviewer.store.remote.server import serve

    if sys.stdin.isatty():
        raise MemviewerError(
            "`serve` is not for a terminal; on your own machine, use: memviewer open HOST:PATH"
        )
    serve(sys.stdin.buffer, sys.stdout.buffer)
    return 0

"""Runs a command on emulated devices: python -m tests.support.gpu --memory 2GiB memviewer run train.py"""

import argparse
import os
import subprocess
import sys

from tests.support.gpu.emulator import emulated_environment, size_in_bytes

parser = argparse.ArgumentParser(prog="python -m tests.support.gpu", description=__doc__)
parser.add_argument("--memory", type=size_in_bytes, default="2GiB", help="of each device (default: 2GiB)")
parser.add_argument("--devices", type=int, choices=range(1, 9), default=1)
parser.add_argument("program")
parser.add_argument("arguments", nargs=argparse.REMAINDER)
given = parser.parse_args()
environment = os.environ | emulated_environment(given.memory, given.devices)
sys.exit(subprocess.call([given.program, *given.arguments], env=environment))

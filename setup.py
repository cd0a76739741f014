"""Builds the allocation hook. Where it does not compile, installation goes on, and `run` tries again."""

import os
import runpy
import sys

from setuptools import Extension, setup

building = runpy.run_path("recorder/native/building.py")
hook = Extension(
    "recorder.native._hook",
    sources=[os.path.relpath(path) for path in building["sources"](".c")],
    depends=[os.path.relpath(path) for path in building["sources"](".h")],
    libraries=["dl"],
    extra_compile_args=building["compiler_flags"](),
    optional=True,
)

setup(ext_modules=[hook] if sys.platform == "linux" else [])

"""`RecorderCallback` for lightning."""

from importlib import import_module

RecorderCallback = import_module("memviewer._recorder.integrations.lightning").RecorderCallback

"""`RecorderCallback` for transformers."""

from importlib import import_module

RecorderCallback = import_module("memviewer._recorder.integrations.transformers").RecorderCallback

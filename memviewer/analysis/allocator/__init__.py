"""CUDA memory: where every byte is, why an allocation failed, and what other settings would do."""

from memviewer.analysis.allocator.diagnosis import findings
from memviewer.analysis.allocator.postmortem import PostMortem, ooms
from memviewer.analysis.allocator.replay import WhatIf, what_if
from memviewer.analysis.allocator.totals import DeviceTotals, devices

__all__ = ["DeviceTotals", "PostMortem", "WhatIf", "devices", "findings", "ooms", "what_if"]

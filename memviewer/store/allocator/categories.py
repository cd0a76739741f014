"""What a block holds: known from a deep sample's tensors, or guessed from its stack."""

from __future__ import annotations

import numpy as np

from memviewer.store.allocator.live import LiveBlocks
from memviewer.store.core.run import Run
from memviewer.store.core.tables import Rows
from recorder.format import Stack
from recorder.format.objects import CATEGORIES

_MAKES_PARAMETERS = {
    "_apply",
    "from_pretrained",
    "load_state_dict",
    "set_module_tensor_to_device",
    "reset_parameters",
}
_RUNS_FORWARD = {"forward", "_call_impl", "_wrapped_call_impl"}
_RUNS_BACKWARD = ("autograd::Engine::", "_engine_run_backward", "backward")


def guess_category(stack: Stack) -> int:
    """An index into `CATEGORIES`, or -1."""
    for frame in stack:
        file = frame.file.replace("\\", "/")
        if frame.function in _MAKES_PARAMETERS or (frame.function == "__init__" and "/nn/modules/" in file):
            return CATEGORIES.index("parameter")
        if frame.function in _RUNS_FORWARD:
            return CATEGORIES.index("activation")
        if frame.function in _RUNS_BACKWARD or _RUNS_BACKWARD[0] in frame.function:
            return CATEGORIES.index("gradient")
        if "/optim/" in file:
            return CATEGORIES.index("optimizer")
    return CATEGORIES.index("other") if stack else -1


def join_storages(run: Run, blocks: LiveBlocks, storages: Rows, listed_at: float) -> None:
    """Fill in `storage` and `category`, for the blocks that were there when `storages` were listed."""
    if not len(storages) or not len(blocks):
        return
    row = np.minimum(np.searchsorted(blocks["address"], storages["address"]), len(blocks) - 1)
    same = (blocks["address"][row] == storages["address"]) & (blocks["size"][row] >= storages["bytes"])
    matched = np.flatnonzero(same & ~(blocks.at("time", row) > listed_at))
    texts, which = np.unique(storages["category"][matched], return_inverse=True)
    indexes = {name: index for index, name in enumerate(CATEGORIES)}
    blocks["category"][row[matched]] = np.array([indexes.get(run.text(text), -1) for text in texts])[which]
    blocks["storage"][row[matched]] = matched

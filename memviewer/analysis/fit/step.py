"""Traced steps in a form that can be rewritten: blocks with a lifetime, a range of sizes and a cause."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import numpy.typing as npt

from memviewer.analysis.fit import operators
from memviewer.analysis.peak.anatomy import Category, Content, StepPhase
from memviewer.analysis.peak.blocks import CATEGORIES, CONTENTS, blocks_at, blocks_of
from memviewer.analysis.peak.modules import Modules
from memviewer.analysis.peak.phases import PHASES
from memviewer.analysis.peak.stacks import StackIndex
from memviewer.analysis.peak.traces import CPU, StepTrace, parse_shape
from memviewer.common.errors import MemviewerError
from memviewer.store.allocator.fold import Ints, Mask
from memviewer.store.core.tables import Rows
from recorder.format.caching import ALIGNMENT
from recorder.format.traced import BlockRole, EventKind, Mode
from recorder.storage.rows import taken

Floats = npt.NDArray[np.float64]
Shape = tuple[int, ...]

LOW, LIKELY, HIGH = range(3)
"""The places in a range."""
FIXED = (Category.PARAMETERS, Category.GRADIENTS, Category.OPTIMIZER, Category.WORKSPACES, Category.OTHER)
PASSING = (Category.ACTIVATIONS, Category.TEMPORARIES, Category.INPUTS)

# Times are moments of the trace. A rewrite puts its blocks at fractions between them.
BLOCK = np.dtype(
    [
        ("born", "f8"),
        ("died", "f8"),  # infinite if it was never freed
        ("bytes", "f8", 3),
        ("power", "f8", 3),  # it grows as this power of the batch size
        ("origin", "f8"),  # when the forward call ended that made it, or whose backward did; else -1
        ("freed_by", "f8"),  # the same for the backward that freed it
        ("elements", "i8"),  # 0 for memory that is no tensor
        ("summed", "i4", 2),  # for the buffer of a sum, the rows and columns that it serves
        ("item_bytes", "i1"),
        ("category", "i1"),
        ("phase", "i1"),
        ("content", "i1"),
        ("weight_like", "?"),  # a parameter's cast, copy or partial gradient
        ("cached", "?"),  # autocast keeps it until the forward pass ends
        ("compiled", "?"),
        ("module", "i4"),
        ("shape", "u4"),
        ("operation", "u4"),
        ("kernel", "u4"),
    ]
)
_FEW_OLDER = 0.05
"""A trace that opens with more than this part of its peak in older activations began inside a pass."""


class NotPredictable(MemviewerError):
    """The reason why a question gets no number."""


def of_category(blocks: Rows, *categories: Category) -> Mask:
    return np.isin(blocks["category"], [CATEGORIES.index(one) for one in categories])


def in_phase(blocks: Rows, phase: StepPhase | None) -> Mask:
    found: Mask = blocks["phase"] == PHASES.index(phase)
    return found


def with_content(blocks: Rows, content: Content) -> Mask:
    found: Mask = blocks["content"] == CONTENTS.index(content)
    return found


def alive_at(blocks: Rows, moment: float) -> Mask:
    found: Mask = (blocks["born"] <= moment) & (moment < blocks["died"])
    return found


def new_blocks(sizes: npt.ArrayLike, born: npt.ArrayLike, died: npt.ArrayLike, category: Category) -> Rows:
    """Blocks that do not depend on the batch, and belong to no forward call."""
    blocks = np.zeros(np.size(sizes), BLOCK)
    blocks["bytes"], blocks["born"], blocks["died"] = np.reshape(sizes, (-1, 1)), born, died
    blocks["category"], blocks["origin"], blocks["freed_by"] = CATEGORIES.index(category), -1, -1
    return blocks


@dataclass(frozen=True)
class Steps:
    """The part of one trace that holds whole passes, on one device."""

    trace: StepTrace
    device: str
    stacks: StackIndex
    failure: int | None
    """The moment of the allocation that ended the run. The steps end there."""

    @cached_property
    def _listed(self) -> Rows:
        listed = blocks_of(self.trace, self.device, self.stacks)
        return listed if self.failure is None else listed[listed["listed"] < self.failure]

    @property
    def end(self) -> int:
        return len(self.trace.rows) if self.failure is None else self.failure + 1

    @cached_property
    def start(self) -> int | None:
        """None if the trace holds no whole pass."""
        older = self._listed[(self._listed["born"] < 0) & (self._listed["shape"] != 0)]
        within = older["size"][of_category(older, Category.ACTIVATIONS, Category.TEMPORARIES)].sum()
        if within <= _FEW_OLDER * self.trace.levels(self.device)[1].max(initial=0):
            return 0
        ends = self.step_ends
        return int(ends[0]) if len(ends) > 1 else None

    @cached_property
    def step_ends(self) -> Ints:
        ends = self.trace.where(EventKind.STEP)
        return ends[ends < self.end]

    def step_of(self, moments: npt.ArrayLike) -> Ints:
        return np.asarray(np.searchsorted(self.step_ends, moments), np.int64)

    @cached_property
    def backward_moments(self) -> Ints:
        moments = np.arange(self.end)
        return moments[self.trace.has(Mode.IN_BACKWARD, moments)]

    @property
    def uses_autocast(self) -> bool:
        return bool(self.trace.has(Mode.AUTOCAST_ENABLED, self.trace.where(EventKind.ALLOC)).any())

    @cached_property
    def recorded_peak(self) -> int:
        """With the request that failed, if one did."""
        moments, levels = self.trace.levels(self.device)
        levels = levels + np.where(moments == self.failure, self.trace.rows["size"][moments], 0)
        return int(levels[(moments >= (self.start or 0)) & (moments < self.end)].max(initial=0))

    def rounding_at(self, moment: float) -> int:
        """What a GPU's allocator gave beyond the rounded requests, as rests too small to split off."""
        live = self._listed[(self._listed["born"] <= moment) & (moment < self._listed["died"])]
        asked = self.trace.rows["requested"][live["listed"]]
        return int(np.maximum(live["size"] + (-asked // ALIGNMENT) * ALIGNMENT, 0)[asked > 0].sum())

    @cached_property
    def blocks(self) -> Rows:
        """Rewrites only add rows, so that a block keeps its number."""
        trace, listed = self.trace, self._listed
        moments = listed["listed"] if self.failure is None else np.append(listed["listed"], self.failure)
        rows, blocks = taken(trace.rows, moments), np.zeros(len(moments), BLOCK)
        for name in ("born", "died", "category", "phase", "content", "compiled", "module"):
            blocks[name][: len(listed)] = listed[name]
        for name in ("item_bytes", "shape", "operation", "kernel"):
            blocks[name] = rows[name]
        if self.failure is not None:
            self._describe_request(blocks[-1:], rows[-1:])
        shaped = (rows["requested"] > 0) & (rows["item_bytes"] > 0) & ~self.is_product_workspace(blocks)
        blocks["bytes"] = np.where(shaped, rows["requested"], rows["size"])[:, None]
        blocks["elements"] = np.where(shaped, rows["requested"] // np.maximum(rows["item_bytes"], 1), 0)
        freed = blocks["died"] < self.end
        blocks["freed_by"] = -1
        blocks["freed_by"][freed] = trace.forward_calls(blocks["died"][freed].astype(np.int64))
        blocks["died"][~freed] = np.inf
        blocks["origin"] = np.where(
            self.is_forward(blocks), self._call_ends(moments), trace.forward_calls(moments)
        )
        blocks["origin"][blocks["born"] < 0] = -1
        return blocks

    def _describe_request(self, block: Rows, row: Rows) -> None:
        flags, phase = int(row["flags"][0]), StepPhase.FORWARD
        if flags & (Mode.IN_BACKWARD | Mode.IN_OPTIMIZER):
            phase = StepPhase.BACKWARD if flags & Mode.IN_BACKWARD else StepPhase.OPTIMIZER
        facts = self.stacks.facts(int(row["stack"][0]))
        category = Category.ACTIVATIONS if phase is StepPhase.FORWARD else Category.TEMPORARIES
        if facts.makes_state or facts.makes_parameters:
            category = Category.OPTIMIZER if facts.makes_state else Category.PARAMETERS
        block["born"], block["died"], block["module"] = self.failure, np.inf, row["module"]
        block["category"], block["phase"] = CATEGORIES.index(category), PHASES.index(phase)

    def _call_ends(self, moments: Ints) -> Ints:
        """The last moment at which each one's operator allocated or made a node."""
        own = self.trace.where(EventKind.ALLOC, EventKind.NODE, EventKind.FAILED)[::-1]
        calls, last = np.unique(self.trace.rows["call"][own], return_index=True)
        asked = self.trace.rows["call"][moments]
        place = np.minimum(np.searchsorted(calls, asked), len(calls) - 1)
        return np.where(asked > 0, own[last[place]], moments)

    def is_product_workspace(self, blocks: Rows) -> Mask:
        """Mark the tensors of raw bytes that an older torch makes for cuBLASLt in each matrix product."""
        is_bytes: Mask = blocks["item_bytes"] == 1
        return self.named(blocks["kernel"], operators.PRODUCTS) & is_bytes

    @staticmethod
    def is_forward(blocks: Rows) -> Mask:
        """Checkpointing runs forward calls within backward."""
        return in_phase(blocks, StepPhase.FORWARD) | with_content(blocks, Content.RECOMPUTED)

    @cached_property
    def entries(self) -> Ints:
        """The moments at which a module is called."""
        entries = self.trace.where(EventKind.ENTER)
        return entries[entries < self.end]

    @cached_property
    def inputs(self) -> tuple[Ints, Ints]:
        """Entries, one for each tensor that was passed, and that tensor's block."""
        told = self.trace.where(EventKind.INPUT)
        told, blocks = blocks_at(
            self.trace, self._listed["listed"], self._listed["died"], told[told < self.end]
        )
        return self.entries[np.searchsorted(self.entries, told) - 1], blocks

    @cached_property
    def model_calls(self) -> Ints:
        """The entries of modules that no other called module contains."""
        modules = self.trace.rows["module"][self.entries]
        inner = self.trace.modules["module"][np.isin(self.trace.modules["caller"], modules)]
        return self.entries[~np.isin(modules, inner) & ~self.trace.has(Mode.IN_BACKWARD, self.entries)]

    @cached_property
    def modules(self) -> Modules:
        return Modules(self.trace.run, self.trace.modules)

    @cached_property
    def callers(self) -> dict[int, tuple[int, str]]:
        """For each module, the one that it runs within and its own class."""
        rows = self.trace.modules[["module", "caller", "class_name"]].tolist()
        return {number: (caller, self.trace.run.text(kind)) for number, caller, kind in rows}

    @cached_property
    def parameters(self) -> Rows:
        """As blocks, also those that lie in a mapped file."""
        own: Rows = self.blocks[
            of_category(self.blocks, Category.PARAMETERS) & (self.blocks["died"] >= self.end)
        ]
        if self.device != CPU or not len(self.trace.inventories):
            return own
        rows = self.trace.mapped(len(self.trace.inventories) - 1)
        rows = rows[rows["role"] == BlockRole.PARAMETER]
        mapped = new_blocks(rows["size"], -1, np.inf, Category.PARAMETERS)
        mapped["shape"], mapped["module"] = rows["shape"], rows["module"]
        mapped["elements"] = [np.prod(self.shape(number)) for number in rows["shape"].tolist()]
        mapped["item_bytes"] = rows["size"] // np.maximum(mapped["elements"], 1)
        return np.concatenate([own[~with_content(own, Content.MAPPED)], mapped])

    def shape(self, number: int) -> Shape:
        """Empty if it is unknown."""
        return parse_shape(self.trace.run.text(number))

    def operator(self, number: int) -> str:
        return self.trace.run.text(number).removeprefix("aten::")

    def named(self, numbers: Ints, names: frozenset[str]) -> Mask:
        """Which of the numbers stand for one of the operators."""
        return np.isin(numbers, [one for one in np.unique(numbers).tolist() if self.operator(one) in names])

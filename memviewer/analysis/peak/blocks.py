"""From the events of a trace to its blocks: each with its lifetime, phase, category, module and line."""

from __future__ import annotations

import numpy as np

from memviewer.analysis.peak.anatomy import Category, Content, StepPhase
from memviewer.analysis.peak.phases import PHASES, phases
from memviewer.analysis.peak.stacks import StackIndex
from memviewer.analysis.peak.traces import CPU, StepTrace
from memviewer.store.allocator.fold import Ints, Mask, successors
from memviewer.store.core.tables import Rows
from recorder.format.traced import BlockRole, EventKind, Mode
from recorder.storage.rows import taken

CATEGORIES, CONTENTS = list(Category), [None, *Content]
"""What the numbers in the columns of those names stand for. `PHASES` is the same for `phase`."""

BLOCK = np.dtype(
    [
        ("address", "i8"),
        ("size", "i8"),
        ("listed", "i8"),  # the moment of the row that tells of it
        ("born", "i8"),  # the moment of its allocation, or -1 before the trace
        ("died", "i8"),  # the moment of its free, or the length of the trace
        ("phase", "i1"),
        ("category", "i1"),
        ("content", "i1"),
        ("compiled", "?"),
        ("item_bytes", "i1"),
        ("module", "i4"),  # that it counts for
        ("stack", "u4"),  # that it counts for: in backward, that of the forward call
        ("shape", "u4"),
        ("operation", "u4"),  # in backward, the node
    ]
)

_BY_ROLE = {
    BlockRole.PARAMETER: Category.PARAMETERS,
    BlockRole.GRADIENT: Category.GRADIENTS,
    BlockRole.OPTIMIZER_STATE: Category.OPTIMIZER,
    BlockRole.BUFFER: Category.OTHER,
}
_LOSSES = ("aten::cross_entropy_loss",)
_LOSS_NODES = ("NllLossBackward0", "NllLoss2DBackward0", "LogSoftmaxBackward0")
_STORED_STEPS = 2
"""A block that lives through this many ends of steps is stored. A batch is replaced after one."""


def with_mapped_weights(live: Rows, rows: Rows) -> Rows:
    """Live blocks, and one for each row of `StepTrace.mapped`. A mapped file keeps what is no weight."""
    live, rows = live.copy(), rows.copy()
    for address in np.unique(rows["address"][rows["address"] != 0]).tolist():
        home, inside = live["address"] == address, rows["address"] == address
        size = int(rows["size"][inside].sum())
        if home.any() and size <= live["size"][home][0]:
            live["size"][home] -= size
            rows["stack"][inside] = live["stack"][home][0]
            live["category"][home] = CATEGORIES.index(Category.OTHER)
        else:
            rows = rows[~inside]  # The file was not open yet, or the tensors overlap.
    blocks = np.zeros(len(rows), BLOCK)
    for name in ("size", "module", "shape", "stack"):
        blocks[name] = rows[name]
    blocks["born"], blocks["content"] = -1, CONTENTS.index(Content.MAPPED)
    blocks["category"] = CATEGORIES.index(Category.OTHER)
    for role, category in _BY_ROLE.items():
        blocks["category"][rows["role"] == role] = CATEGORIES.index(category)
    return np.concatenate([live, blocks])


def blocks_of(trace: StepTrace, device: str, stacks: StackIndex) -> Rows:
    """All that the trace knows on a device, as `BLOCK` records."""
    return _Classifier(trace, device, stacks).blocks()


def blocks_at(trace: StepTrace, listed: Ints, died: Ints, moments: Ints) -> tuple[Ints, Ints]:
    """Those of the moments whose address is that of a live block, and the blocks' places in `listed`."""
    if not len(listed):
        return moments[:0], moments[:0]
    both = np.append(listed, moments)
    ranks = np.unique(trace.rows["address"][both], return_inverse=True)[1]
    own, asked = np.split(ranks * (len(trace.rows) + 1) + both, [len(listed)])
    order = np.argsort(own)
    found = order[np.maximum(np.searchsorted(own[order], asked) - 1, 0)]
    same = (ranks[found] == ranks[len(listed) :]) & (listed[found] < moments) & (moments < died[found])
    return moments[same], found[same]


class _Classifier:
    def __init__(self, trace: StepTrace, device: str, stacks: StackIndex) -> None:
        self._trace, self._device, self._stacks = trace, device, stacks
        moments = trace.on(device, EventKind.ALLOC, EventKind.OLDER, EventKind.FREE)
        following = successors(trace.rows["address"][moments])
        begins = trace.kinds[moments] != EventKind.FREE
        self._start = moments[begins]
        self._freed: Mask = following[begins] >= 0
        self._died = np.where(self._freed, moments[following[begins]], len(trace.rows))
        self._first = taken(trace.rows, self._start)
        self._last = taken(trace.rows, np.minimum(self._died, len(trace.rows) - 1))
        self._older: Mask = self._first["kind"] == EventKind.OLDER
        self._phase = phases(trace, self._start)
        self._role, self._owner = self._roles()

    def _made(self, mode: Mode) -> Mask:
        return self._trace.has(mode, self._start)

    def _stack_says(self, fact: str, equals: object = None) -> Mask:
        return self._stacks.column(self._first["stack"], fact, equals).astype(bool)

    def _named(self, column: str, names: tuple[str, ...]) -> Mask:
        return self._trace.run.is_text(self._first[column], *names)

    def _blocks_at(self, moments: Ints) -> tuple[Ints, Ints]:
        return blocks_at(self._trace, self._start, self._died, moments)

    def _roles(self) -> tuple[Ints, Ints]:
        rows, told = self._trace.rows, self._trace.on(self._device, EventKind.ROLE)
        told, blocks = self._blocks_at(told)
        # A trace that stopped early is told of blocks whose allocation it missed.
        same = rows["size"][told] == self._first["size"][blocks]
        role, owner = self._first["role"].astype(np.int64), self._first["module"].astype(np.int64)
        role[blocks[same]], owner[blocks[same]] = rows["role"][told[same]], rows["module"][told[same]]
        return role, owner

    def _outermost_entries(self) -> tuple[Ints, Ints]:
        """The moments at which a model is called, and those that tell its inputs."""
        trace, modules = self._trace, self._trace.rows["module"]
        entries, inputs = trace.where(EventKind.ENTER), trace.where(EventKind.INPUT)
        inner = trace.modules["module"][np.isin(trace.modules["caller"], modules[entries])]
        entries, inputs = (one[~np.isin(modules[one], inner)] for one in (entries, inputs))
        return entries if len(entries) else trace.where(EventKind.NODE), inputs

    def _classify(self, recomputed: Mask) -> Ints:
        """The categories. The first rule that holds decides, and what is left are activations."""
        trace, first, last, freed = self._trace, self._first, self._last, self._freed
        backward, optimizer = (
            self._phase == PHASES.index(one) for one in (StepPhase.BACKWARD, StepPhase.OPTIMIZER)
        )
        called, in_operator = self._made(Mode.IN_MODULE_CALL), first["call"] > 0
        differentiable = in_operator & np.isin(first["call"], trace.rows["call"][trace.where(EventKind.NODE)])
        stored = last["step"] - first["step"] >= _STORED_STEPS

        # A step that died leaves its temporaries behind. Only a later event shows that a block outlived it.
        allocations = trace.where(EventKind.ALLOC)
        updates = allocations[
            trace.has(Mode.IN_OPTIMIZER, allocations) & ~trace.has(Mode.IN_BACKWARD, allocations)
        ]
        ends = trace.where(EventKind.STEP)
        outlives_step, outlives_backward = (self._spans(one) for one in (ends, np.union1d(ends, updates)))

        entries, told = self._outermost_entries()
        passed_in = np.zeros(len(first), bool)
        passed_in[self._blocks_at(told)[1]] = True
        data = ~called & ~differentiable

        # Everything else that an operator leaves behind is a tensor, and has a shape.
        shapeless = (first["shape"] == 0) & first["shape"].any() & (self._device != CPU)
        workspace = shapeless & in_operator & (~freed | outlives_step) & (called | backward | differentiable)
        rules = [
            *((self._role == role, category) for role, category in _BY_ROLE.items()),
            (self._stack_says("in_ddp") & (outlives_step | ~freed), Category.GRADIENTS),
            (workspace, Category.WORKSPACES),
            (freed & in_operator & (last["call"] == first["call"]), Category.TEMPORARIES),
            (recomputed, Category.ACTIVATIONS),
            (backward & outlives_backward, Category.GRADIENTS),
            (backward, Category.TEMPORARIES),
            (self._stack_says("makes_state"), Category.OPTIMIZER),
            (optimizer & self._made(Mode.IN_OPTIMIZER) & outlives_step, Category.OPTIMIZER),
            (optimizer & ~stored, Category.TEMPORARIES),
            (data & self._stack_says("makes_parameters") & ~self._is_counted(), Category.PARAMETERS),
            (data & passed_in, Category.INPUTS),
            (stored & ~differentiable & ~(called & self._made(Mode.GRAD_ENABLED)), Category.OTHER),
            (data & (self._spans(entries) | self._older), Category.INPUTS),
            (self._phase == PHASES.index(None), Category.OTHER),
        ]
        choices = [CATEGORIES.index(category) for _, category in rules]
        return np.select([test for test, _ in rules], choices, CATEGORIES.index(Category.ACTIVATIONS))

    def _spans(self, moments: Ints) -> Mask:
        """Which blocks are alive at one of the moments."""
        alive: Mask = np.searchsorted(moments, self._died) > np.searchsorted(moments, self._start)
        return alive

    def _is_counted(self) -> Mask:
        """Which blocks an inventory in the loop would have found, had they been a model's."""
        inventories = self._trace.inventories
        return self._spans(inventories[inventories >= self._trace.loop_start])

    def blocks(self) -> Rows:
        first, blocks = self._first, np.zeros(len(self._first), BLOCK)
        for name in ("address", "size", "item_bytes", "module", "stack", "shape", "operation"):
            blocks[name] = first[name]
        blocks["born"], blocks["died"] = np.where(self._older, -1, self._start), self._died
        blocks["listed"], blocks["phase"] = self._start, self._phase
        backward = self._made(Mode.IN_BACKWARD)
        recomputed = backward & self._stack_says("phase", StepPhase.FORWARD)
        blocks["category"] = self._classify(recomputed)
        workspace = blocks["category"] == CATEGORIES.index(Category.WORKSPACES)

        # Modules on the stack of a backward or an update have only started it.
        blocks["module"][(backward & ~recomputed) | (self._phase == PHASES.index(StepPhase.OPTIMIZER))] = 0
        origins = np.where(self._older, -1, self._trace.forward_calls(self._start))
        found, calls = origins >= 0, taken(self._trace.rows, origins[origins >= 0])
        own = ~recomputed[found]
        for name in ("module", "stack"):
            blocks[name][found & ~recomputed] = calls[name][own]
        by_node = backward & ~recomputed & (first["node"] != 0)
        blocks["operation"][by_node] = first["node"][by_node]
        compiled = self._stack_says("compiled") | (self._stacks.column(blocks["stack"], "compiled") != 0)
        blocks["compiled"] = compiled & (self._role == 0)
        blocks["module"][self._role != 0] = self._owner[self._role != 0]
        blocks["module"][workspace] = blocks["stack"][workspace] = 0

        gradients = blocks["category"] == CATEGORIES.index(Category.GRADIENTS)
        contents = [
            (recomputed, Content.RECOMPUTED),
            *self._loss_parts(blocks["category"]),
            (self._role == BlockRole.BUFFER, Content.BUFFER),
            (self._stack_says("in_ddp") & gradients, Content.BUCKET),
            (self._made(Mode.IS_MAPPING), Content.MAPPED),
        ]
        for chosen, content in contents:
            blocks["content"][chosen] = CONTENTS.index(content)
        return blocks

    def _loss_parts(self, categories: Ints) -> list[tuple[Mask, Content]]:
        """The blocks around a cross-entropy that have one number for each class of each target."""
        first = self._first
        elements = first["requested"] // np.maximum(first["item_bytes"], 1)
        loss = self._named("operation", _LOSSES) & (first["shape"] != 0)
        sizes = elements[loss & self._named("kernel", ("aten::_log_softmax",))]
        alike = np.isin(elements, sizes) & (self._role == 0)

        # The logits, and their casts and copies, are the run of such blocks just before the loss.
        large = np.flatnonzero(
            (categories == CATEGORIES.index(Category.ACTIVATIONS)) & (elements >= sizes.min(initial=1 << 62))
        )
        stops = large[~alike[large] | loss[large]]
        logits = np.zeros(len(first), bool)
        logits[large] = np.append(loss[stops], False)[np.searchsorted(stops, large)]
        return [
            (alike & logits, Content.LOGITS),
            (alike & loss, Content.LOSS),
            (alike & self._named("node", _LOSS_NODES), Content.LOSS_GRADIENT),
        ]

"""Share the autograd graph out among the holders of the tensors that keep it alive."""

from __future__ import annotations

import itertools
import sys
from collections import Counter, deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ...runtime.unpatched import interpreter
from .search import Entry
from .storages import Storage, Storages
from .tree import Holder
from .walk import Node, Walk

_NODE_BYTES = 620
_FAIR_WALK, _MOST_NODES = 50, 2000
_ALL_ROOTS, _RUNS, _RUN = 32, 4, 5
"""Of a holder with more tensors than the first, only some runs of neighbours are walked."""
_numbers = itertools.count()
_MOST_REMEMBERED = 1000


class Drawing:
    """A holder's graph, folded by node type."""

    def __init__(self) -> None:
        self.nodes: dict[str, list[float]] = {}
        """Count, saved bytes and depth."""
        self.edges: Counter[tuple[str, str]] = Counter()


class _Claim(NamedTuple):
    """What one tensor's graph adds to those that were shared out before it."""

    nodes: list[tuple[Node, int]]
    storages: list[tuple[Node, Storage]]
    whole: bool

    @property
    def saved(self) -> int:
        return sum(storage.size for _, storage in self.storages)


class _Chain(NamedTuple):
    """A graph that step after step is added to, when it was last seen whole or measured."""

    sequence: int
    nodes: float
    saved: float
    node_density: float
    saved_density: float
    """Per sequence number."""
    anchor: object
    """Also in the notes of the node that the holder pointed to. While that lives, the chain does."""
    device: str
    tensors: int


class Graphs:
    """Remembers chains from sample to sample, since they outgrow what may be walked."""

    def __init__(self, stepped: Graphs | None = None) -> None:
        """`stepped` is the one that serves the samples at the ends of steps."""
        self.drawings: dict[Holder, Drawing] = {}
        self.complete = True
        self.unsure = False
        """Whether a sample at the very next step would tell which tensor carries a graph over."""
        self._held_by = f"memviewer.held.{next(_numbers)}"
        """The key of a note on nodes: the paths that pointed to them."""
        self._stepped_key: str = stepped._held_by if stepped else ""
        self._saved_per_node = 0.0
        self._typical: dict[str, tuple[float, float]] = {}
        self._chains: dict[str, _Chain] = {}
        self._carriers: set[str] = set()
        self._claimed: dict[int, Any] = {}

    def finish(self) -> None:
        self.drawings, self._claimed = {}, {}
        self.complete, self.unsure = True, False
        self._chains = {path: c for path, c in self._chains.items() if interpreter.getrefcount(c.anchor) > 2}

    def share_out(
        self,
        attached: dict[Holder, list[Entry]],
        storages: Storages,
        deadline: float,
        losses: Sequence[Any],
        unpack: bool,
        backward_runs: Callable[[], bool],
    ) -> None:
        walk = Walk(deadline, _MOST_NODES * (3 if losses else 1), unpack, backward_runs)
        try:
            now = sys.modules["torch"]._C._autograd._get_sequence_nr()
            ends = [node for loss in losses if (node := walk.start_at(loss))]
            order = sorted(attached, key=lambda holder: (holder.path not in self._chains, holder.cost))
            starts = {holder: self._starts(walk, attached[holder]) for holder in order}
            for holder, nodes in starts.items():
                if len(nodes) == 1 and nodes[0] is not None and holder.objects <= 1:
                    walk.peek(nodes[0])
            walk.run()
            self.complete &= walk.complete
            self._find_carriers(walk, starts)
            claims = self._claim_all(starts, storages)
            if len(walk.nodes) >= _FAIR_WALK:
                self._saved_per_node = sum(c.saved for own in claims.values() for c in own) / len(walk.nodes)
            for holder, nodes in starts.items():
                count = sum(weight for _, weight in attached[holder])
                self._charge(holder, count, claims[holder])
                self._follow_chain(holder, nodes, claims[holder], now)
            if ends:
                _mark_feeders(starts, ends, self._stepped_key, all(end.expanded for end in ends))
        finally:
            walk.release()

    def _starts(self, walk: Walk, entries: list[Entry]) -> list[Node | None]:
        count = len(entries)
        indexes: Sequence[int] = range(count)
        if count > _ALL_ROOTS:
            firsts = [(2 * run + 1) * (count - _RUN) // (2 * _RUNS) for run in range(_RUNS)]
            indexes = [*(first + offset for first in firsts for offset in range(_RUN)), count - 1]
        return [walk.start_at(entries[index][0]) for index in indexes]

    def _find_carriers(self, walk: Walk, starts: dict[Holder, list[Node | None]]) -> None:
        """A carrier is a path whose graph has been built upon what it held at an earlier sample."""
        bits = {holder.path: 1 << index for index, holder in enumerate(starts)}
        reached_by: Counter[Node] = Counter()
        for holder, nodes in starts.items():
            for start in filter(None, nodes):
                reached_by[start] |= bits[holder.path]
        for node in sorted(walk.nodes.values(), key=lambda node: -node.sequence):
            for source in node.inputs:
                reached_by[source] |= reached_by[node]
                for path, (sequence, _) in source.notes.get(self._held_by, {}).items():
                    own = reached_by[node] & bits.get(path, 0)
                    if own and node.sequence >= sequence and len(self._carriers) < _MOST_REMEMBERED:
                        self._carriers.add(path)

    def _claim_all(
        self, starts: dict[Holder, list[Node | None]], storages: Storages
    ) -> dict[Holder, list[_Claim]]:
        """Carriers first and then the oldest, so that this step's `loss` gets only this step's nodes."""
        claims = {holder: [_Claim([], [], False)] * len(nodes) for holder, nodes in starts.items()}
        turns = [
            (h, i, node) for h, nodes in starts.items() for i, node in enumerate(nodes) if node is not None
        ]
        turns.sort(key=lambda turn: (turn[0].path not in self._carriers, turn[2].sequence, turn[0].cost))
        for holder, index, node in turns:
            first = self._claimed.get(id(node.real), (None, None))[1]
            # One that points into the middle of a single tensor's graph does not hold all of it.
            if first and (len(heads := starts.get(first, [])) != 1 or heads[0] is node):
                first.note_other_path(holder)
            claims[holder][index] = self._claim(holder, node, storages)
        return claims

    def _claim(self, holder: Holder, start: Node, storages: Storages) -> _Claim:
        nodes, saved, whole = [], [], True
        queue = deque([(start, 0)])
        while queue:
            node, depth = queue.popleft()
            if id(node.real) in self._claimed:
                continue
            self._claimed[id(node.real)] = (node.real, holder)
            whole &= node.expanded
            nodes.append((node, depth))
            queue.extend((source, depth + 1) for source in node.inputs)
            for tensor in node.tensors:
                saved += [(node, storage) for storage in storages.claim(tensor, holder, 1.0)]
        return _Claim(nodes, saved, whole)

    def _charge(self, holder: Holder, count: float, claims: list[_Claim]) -> None:
        nodes, saved = sum(len(claim.nodes) for claim in claims), sum(claim.saved for claim in claims)
        # What was measured, now or earlier, beats what is guessed.
        measured, earlier = _measured(claims), self._typical.get(holder.path)
        if measured and earlier and count > len(claims) and holder.path not in self._carriers:
            # Where neighbours share a graph, a few of them show either none of it or too much.
            # Chains are left as measured: they grow, and a blend would lag behind.
            measured = _blended(earlier[0], measured[0]), _blended(earlier[1], measured[1])
        each = measured or earlier or _guessed(claims, self._saved_per_node)
        if each and (len(self._typical) < _MOST_REMEMBERED or holder.path in self._typical):
            self._typical[holder.path] = each
        if count > len(claims) or not all(claim.whole for claim in claims):
            holder.estimated = True
            each = each or (0.0, 0.0)
            holder.nodes += max(nodes, each[0] * count)
            total = max(saved, each[1] * count)
        else:
            holder.nodes += nodes
            total = saved
        holder.saved_bytes += total
        byte_scale = total / saved if saved else 1.0
        if total and not saved:
            holder.note_block(_main_device(holder), total, (), None)
        drawing = self.drawings.setdefault(holder, Drawing())
        for claim in claims:
            for node, depth in claim.nodes:
                folded = drawing.nodes.setdefault(node.type, [0, 0, depth])
                folded[0], folded[2] = folded[0] + 1, min(folded[2], depth)
                drawing.edges.update((node.type, source.type) for source in node.inputs)
            for node, storage in claim.storages:
                storage.saved, storage.category, storage.weight = True, "activation", byte_scale
                drawing.nodes[node.type][1] += storage.size
                holder.note_block(storage.device, storage.size * byte_scale, *storage.origin)
        holder.node_bytes = holder.nodes * _NODE_BYTES

    def _follow_chain(
        self, holder: Holder, starts: list[Node | None], claims: list[_Claim], now: int
    ) -> None:
        newest = max((node for node in starts if node is not None), key=lambda n: n.sequence, default=None)
        sequence = now if newest is None else newest.sequence
        whole = all(claim.whole for claim in claims)
        known = self._chains.get(holder.path)
        # Where the tensors themselves get more or fewer, that is the growth, and not a chain's.
        if known is not None and (
            interpreter.getrefcount(known.anchor) <= 2 or known.tensors != round(holder.attached)
        ):
            known = None
        holder.chained = known is not None and holder.path in self._carriers
        self.unsure |= known is not None and not whole and not self._carriers
        densities = _densities(claims, holder.attached / len(claims))
        if known is not None and holder.chained and not whole and sequence >= known.sequence:
            densities = (known.node_density, known.saved_density) if known.node_density else densities
            if not densities[0]:
                # Behind a step too deep to walk. At most, the chains share all the nodes that are made.
                densities = 1 / len(self._carriers), self._saved_per_node / len(self._carriers)
            passed = sequence - known.sequence
            holder.nodes = max(holder.nodes, known.nodes + densities[0] * passed)
            holder.node_bytes = holder.nodes * _NODE_BYTES
            unseen = max(known.saved + densities[1] * passed - holder.saved_bytes, 0.0)
            holder.saved_bytes += unseen
            holder.note_block(known.device, unseen, (), None)
        elif known is not None and whole and sequence > known.sequence and holder.nodes > known.nodes:
            # Measured from one whole walk to the next, which beats the density within one.
            passed = sequence - known.sequence
            densities = (
                (holder.nodes - known.nodes) / passed,
                max(holder.saved_bytes - known.saved, 0) / passed,
            )
        anchor = known.anchor if known is not None else object()
        if newest is not None and not newest.leaf and not self._stepped_key:
            newest.notes.setdefault(self._held_by, {}).setdefault(holder.path, (now, anchor))
        device = _main_device(holder)
        self._chains[holder.path] = _Chain(
            sequence, holder.nodes, holder.saved_bytes, *densities, anchor, device, round(holder.attached)
        )


def _measured(claims: list[_Claim]) -> tuple[float, float] | None:
    """The nodes and saved bytes that one more tensor adds to its holder."""
    # The first of each run also gets what it shares with older ones, such as the whole of a chain.
    if whole := [claim for index, claim in enumerate(claims) if index % _RUN and claim.whole]:
        return sum(len(c.nodes) for c in whole) / len(whole), sum(c.saved for c in whole) / len(whole)
    return None


def _blended(earlier: float, now: float) -> float:
    return earlier + (now - earlier) / 4


def _guessed(claims: list[_Claim], saved_per_node: float) -> tuple[float, float] | None:
    """For graphs too deep to walk. Nodes are numbered as they are made, so neighbours show how many."""
    starts = [claim.nodes[0][0].sequence for claim in claims if claim.nodes]
    gaps = [abs(after - before) for before, after in itertools.pairwise(starts)]
    if len(gaps) < 2:
        return None
    gap = sorted(gaps)[len(gaps) // 2]
    return gap, gap * saved_per_node


def _main_device(holder: Holder) -> str:
    devices = holder.devices or {}
    return max(devices, key=devices.__getitem__, default="cpu")


def _densities(claims: list[_Claim], scale: float) -> tuple[float, float]:
    sequences = [
        node.sequence for claim in claims for node, _ in claim.nodes if node.expanded and not node.leaf
    ]
    if len(sequences) < 2:
        return 0.0, 0.0
    span = (max(sequences) - min(sequences) + 1) / scale
    return len(sequences) / span, sum(claim.saved for claim in claims) / span


def _mark_feeders(starts: dict[Holder, list[Node | None]], ends: list[Node], key: str, whole: bool) -> None:
    """A recurrent state has been replaced by now, so what a path held at an earlier step counts too."""
    below: set[int] = set()
    paths: set[str] = set()
    stack = [source for end in ends for source in end.inputs]
    while stack:
        if id(node := stack.pop()) not in below:
            below.add(id(node))
            paths.update(node.notes.get(key, ()))
            whole &= node.expanded
            stack += node.inputs
    for holder, nodes in starts.items():
        feeds = holder.path in paths or any(id(node) in below for node in nodes)
        holder.feeds_loss = feeds if feeds or (whole and any(nodes)) else None

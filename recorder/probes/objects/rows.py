"""Turn a dump into the rows of a deep sample."""

from __future__ import annotations

import heapq
import sys
from typing import Any

from ...format import Frame
from ...format.objects import HEAP, MAPPED
from ...runtime.classes import module_of, name_of
from ..base import Sample
from .buffers import Buffer
from .dump import Dump
from .instances import is_user_class
from .tree import TOTALS, Holder, Tree

_MOST_STORAGES = 400
_MOST_SITES = 4
_MOST_SHARERS = 8
_MOST_GRAPHS = 8
_LONGEST_PATH = 400


def add_holders(sample: Sample, holders: list[Holder], lines: dict[Holder, list[Frame]]) -> dict[Holder, int]:
    """`holders` has parents first. Returns their numbers."""
    numbers = {holder: number for number, holder in enumerate(holders)}
    for holder, number in numbers.items():
        totals: dict[str, Any] = {name: getattr(holder, name) for name in (*TOTALS, "objects")}
        sample.add(
            "holders",
            holder=number,
            parent=numbers[holder.parent] if holder.parent else None,
            path=_shortened(holder.path),
            name=holder.name[:_LONGEST_PATH],
            type=_type_of(holder),
            origin=holder.origin,
            items=holder.items if holder.container else None,
            bound=holder.bound,
            bound_guessed=None if holder.bound is None else int(holder.bound_guessed),
            sparse=int(holder.sparse),
            retained_bytes=holder.retained,
            device=main_device(holder),
            oldest_step=holder.oldest_step,
            chained=int(holder.chained),
            afresh=None if holder.afresh is None else int(holder.afresh),
            feeds_loss=None if holder.feeds_loss is None else int(holder.feeds_loss),
            in_library=int(_is_in_a_library(holder)),
            estimated=0,
            also="\n".join(_other_paths(holder)),
            **totals,
        )
        for pool, size in _unusual_pools(holder).items():
            sample.add("holder_pools", holder=number, pool=pool, bytes=size)
        for stack, size in heapq.nlargest(_MOST_SITES, holder.sites.items(), key=lambda site: site[1]):
            sample.add("holder_sites", holder=number, role="made", stack=stack, bytes=size)
        for frame in lines.get(holder, ()):
            sample.add("holder_sites", holder=number, role="stored", stack=(frame,))
    return numbers


def main_device(holder: Holder) -> str:
    """Return where most of its tensors are, or nothing if it has none."""
    largest = max(holder.pools, key=holder.pools.__getitem__, default="")
    return "cpu" if largest in (HEAP, MAPPED) else largest


def _type_of(holder: Holder) -> str:
    if holder.example is None:
        return "Tensor" if holder.tensors else ""  # A gradient need not have a Python object.
    return name_of(type(holder.example))


def _is_in_a_library(start: Holder) -> bool:
    """Whether the nearest object of no standard class is a package's. torch's hold what the user adds."""
    holder: Holder | None = start
    while holder is not None:
        kind = type(holder.example)
        package = module_of(kind).partition(".")[0]
        if is_user_class(kind) or package not in sys.stdlib_module_names:
            return not is_user_class(kind) and package not in ("torch", "numpy")
        holder = holder.parent
    return False


def _unusual_pools(holder: Holder) -> dict[str, int]:
    """Return its bytes by pool, unless all tensors are in one allocator and the rest is on the heap."""
    if holder.pools.keys() <= {main_device(holder)} and not holder.mapped_python_bytes:
        return {}
    pools = dict(holder.pools)
    pools[HEAP] = pools.get(HEAP, 0) + holder.node_bytes + holder.python_bytes - holder.mapped_python_bytes
    pools[MAPPED] = pools.get(MAPPED, 0) + holder.mapped_python_bytes
    return {pool: size for pool, size in pools.items() if size}


def _shortened(path: str) -> str:
    half = _LONGEST_PATH // 2
    return path if len(path) <= _LONGEST_PATH else f"{path[:half]}...{path[-half:]}"


def _other_paths(holder: Holder) -> list[str]:
    """Return those that reach most of the same objects, and not by way of this one."""
    others = [other for other, count in holder.sharers.items() if 2 * count >= holder.objects]
    others = [other for other in others if not other.is_within(holder)]
    named = [other for other in others if other.origin == "user" or other.path.startswith("global")]
    return [_shortened(other.path) for other in named[:_MOST_SHARERS]]


def add_storages(sample: Sample, buffers: list[Buffer], numbers: dict[Holder, int]) -> None:
    buffers = [buffer for buffer in buffers if buffer.view.buffers == 1]
    if len(buffers) > _MOST_STORAGES:
        examples = {buffer.holder: buffer for buffer in buffers if buffer.holder in numbers}
        largest = heapq.nlargest(_MOST_STORAGES, buffers, key=lambda buffer: buffer.size)
        buffers = list(dict.fromkeys([*largest, *examples.values()]))
    for buffer in buffers:
        view = buffer.view
        holder: Holder | None = buffer.holder
        while holder is not None and holder not in numbers:
            holder = holder.parent
        sample.add(
            "storages",
            device=view.device,
            address=view.address,
            bytes=buffer.size,
            shape="unknown" if view.shape is None else "x".join(map(str, view.shape)),
            dtype=view.dtype,
            category=buffer.category,
            module=buffer.module,
            first_step=buffer.origin.step,
            holder=numbers[holder] if holder else None,
            stack=buffer.origin.stack,
        )


def add_graphs(sample: Sample, dump: Dump, tree: Tree, numbers: dict[Holder, int]) -> None:
    """Add the largest graphs, folded by node type."""
    with_nodes = {row: holder for row, *_ in dump.node_counts if (holder := tree.by_row[row]) in numbers}
    drawn = heapq.nlargest(_MOST_GRAPHS, with_nodes, key=lambda row: with_nodes[row].retained)
    types = {(count.row, count.type) for count in dump.node_counts}
    for row, kind, count, saved, depth in dump.node_counts:
        if row in drawn:
            number = numbers[with_nodes[row]]
            sample.add("graph_nodes", holder=number, type=kind, count=count, saved_bytes=saved, depth=depth)
    for row, source, target, count in dump.edge_counts:
        if row in drawn and (row, target) in types:
            sample.add(
                "graph_edges", holder=numbers[with_nodes[row]], source=source, target=target, count=count
            )

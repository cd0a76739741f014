"""Turn what a search found into the rows of a deep sample."""

from __future__ import annotations

import heapq
from collections.abc import Iterable
from typing import Any

from ...format import Frame
from ...format.objects import CATEGORIES
from ...runtime.classes import name_of
from ...runtime.tensors import shape_of
from ..base import Sample
from .graphs import Drawing
from .search import Search, gradient
from .storages import Storage
from .tree import TOTALS, Holder

_MOST_STORAGES = 400
_MOST_SITES = 4
_MOST_DRAWINGS = 8
_LONGEST_PATH = 400


def categorise(search: Search) -> dict[str, float]:
    """Tell parameters, gradients and optimizer state from the rest. Returns trainable bytes by device."""
    trainable: dict[str, float] = {}

    def attributes(value: Any) -> dict[str, Any]:
        return search.layout(type(value)).attributes(value)

    def label(value: Any, category: str, module: str) -> list[Storage]:
        if not issubclass(type(value), search.tensor):
            return []
        # A sharded or quantised tensor keeps its memory in others.
        inner = [
            v for v in search.layout(type(value)).slots(value).values() if issubclass(type(v), search.tensor)
        ]
        found = [storage for part in (value, *inner) for storage in search.storages.of(part)]
        fresh = [storage for storage in found if storage.category in ("other", "activation")]
        for storage in fresh:
            storage.category, storage.module = category, module
        return fresh

    def label_parameter(parameter: Any, module: str) -> None:
        for storage in label(parameter, "parameter", module):
            if parameter.requires_grad:
                trainable[storage.device] = trainable.get(storage.device, 0.0) + storage.size * storage.weight
        if parameter.requires_grad and parameter._base is None and parameter.is_leaf:
            label(gradient(parameter), "gradient", module)

    owners: dict[int, str] = {}
    for module, holder in search.modules:
        for parameter in list(attributes(module).get("_parameters", {}).values()):
            if issubclass(type(parameter), search.tensor):
                name = owners.setdefault(id(parameter), holder.path.rpartition(" ")[2])
                label_parameter(parameter, name)
    for optimizer in search.optimizers:
        for group in attributes(optimizer).get("param_groups", ()):
            for parameter in group["params"]:
                if id(parameter) not in owners:
                    label_parameter(parameter, "")
        for parameter, state in list(attributes(optimizer).get("state", {}).items()):
            for value in list(state.values()) if issubclass(type(state), dict) else ():
                for item in value if type(value) is list else (value,):
                    label(item, "optimizer", owners.get(id(parameter), ""))
    return trainable


def add_usage(
    sample: Sample, storages: Iterable[Storage], trainable: dict[str, float], unseen: dict[str, float]
) -> None:
    """`unseen` is the bytes, by device, in the parts of graphs that were not walked."""
    devices: dict[str, dict[str, float]] = {}
    estimated = set(unseen)
    for storage in storages:
        sizes = devices.setdefault(storage.device, dict.fromkeys(CATEGORIES, 0.0))
        sizes[storage.category] += storage.size * storage.weight
        if storage.weight != 1:
            estimated.add(storage.device)
    for device, sizes in devices.items():
        sizes["activation"] += unseen.get(device, 0.0)
        sizes["trainable"] = trainable.get(device, 0.0)
        whole = {name: round(size) for name, size in sizes.items()}
        sample.add("usage", device=device, estimated=int(device in estimated), **whole)


def add_holders(sample: Sample, holders: list[Holder], lines: dict[Holder, list[Frame]]) -> dict[Holder, int]:
    """`holders` has parents first. Returns their numbers."""
    numbers = {holder: number for number, holder in enumerate(holders)}
    for holder, number in numbers.items():
        row: dict[str, Any] = {name: round(getattr(holder, name)) for name in (*TOTALS, "objects")}
        devices = holder.devices or {}
        sample.add(
            "holders",
            holder=number,
            parent=numbers[holder.parent] if holder.parent else None,
            path=_shortened(holder.path),
            name=holder.name[:_LONGEST_PATH],
            type=name_of(holder.kind) if holder.kind is not None else "",
            origin=holder.origin,
            items=round(holder.items) if holder.container else None,
            bound=holder.bound,
            bound_guessed=None if holder.bound is None else int(holder.bound_guessed),
            sparse=int(holder.sparse),
            retained_bytes=round(holder.retained),
            device=max(devices, key=devices.__getitem__, default=""),
            oldest_step=holder.oldest_step,
            chained=int(holder.chained),
            feeds_loss=None if holder.feeds_loss is None else int(holder.feeds_loss),
            estimated=int(holder.estimated),
            also=_other_path(holder),
            **row,
        )
        for stack, size in heapq.nlargest(
            _MOST_SITES, (holder.sites or {}).items(), key=lambda site: site[1]
        ):
            sample.add("holder_sites", holder=number, role="made", stack=stack, bytes=round(size))
        for frame in lines.get(holder, ()):
            sample.add("holder_sites", holder=number, role="stored", stack=(frame,))
    return numbers


def _shortened(path: str) -> str:
    return (
        path
        if len(path) <= _LONGEST_PATH
        else path[: _LONGEST_PATH // 2] + "..." + path[-_LONGEST_PATH // 2 :]
    )


def _other_path(holder: Holder) -> str:
    """One that reaches most of the same objects, and not by way of this one."""
    others = [
        o for o, hits in (holder.also or {}).items() if 2 * hits >= holder.visited and not o.is_within(holder)
    ]
    others = [other for other in others if other.origin == "user" or other.path.startswith("global")]
    return _shortened(min(others, key=lambda other: other.cost).path) if others else ""


def add_storages(sample: Sample, storages: list[Storage], numbers: dict[Holder, int]) -> None:
    if len(storages) > _MOST_STORAGES:
        examples = {storage.holder: storage for storage in storages if storage.holder in numbers}
        largest = heapq.nlargest(_MOST_STORAGES, storages, key=lambda storage: storage.size)
        storages = list(dict.fromkeys([*largest, *examples.values()]))
    for storage in storages:
        holder: Holder | None = storage.holder
        while holder is not None and holder not in numbers:
            holder = holder.parent
        shape = shape_of(storage.tensor)
        sample.add(
            "storages",
            device=storage.device,
            address=storage.address,
            bytes=storage.size,
            shape="unknown" if shape is None else "x".join(map(str, shape)),
            dtype=str(storage.tensor.dtype).removeprefix("torch."),
            category=storage.category,
            module=storage.module,
            first_step=storage.origin.step,
            holder=numbers[holder] if holder else None,
            stack=storage.origin.stack,
        )


def add_drawings(sample: Sample, drawings: dict[Holder, Drawing], numbers: dict[Holder, int]) -> None:
    shown = [holder for holder in drawings if holder in numbers]
    for holder in heapq.nlargest(_MOST_DRAWINGS, shown, key=lambda holder: holder.retained):
        drawing, number = drawings[holder], numbers[holder]
        for kind, (count, saved, depth) in drawing.nodes.items():
            sample.add("graph_nodes", holder=number, type=kind, count=count, saved_bytes=saved, depth=depth)
        for (source, target), count in drawing.edges.items():
            if target in drawing.nodes:
                sample.add("graph_edges", holder=number, source=source, target=target, count=count)

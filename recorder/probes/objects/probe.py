"""The probe that runs the searches of a deep sample."""

from __future__ import annotations

import sys
from typing import Any

from ...runtime.classes import name_of
from ...runtime.frames import is_user_file
from ...runtime.isolation import has_gil
from ...runtime.tensors import Block, has_lasting_storage
from ...runtime.unpatched import get_ident, interpreter
from ...runtime.weak import WeakTable
from ...system.memory import resident_and_data
from ..allocations import Allocations, allocated_by_device, live_on_cpu
from ..base import Host, Origin, Probe, Sample
from ..changes import CHANGE_PER_STEP
from . import rows
from .annotate import Annotator
from .census import Census
from .graphs import Graphs
from .large_items import LargeItems
from .libraries import Libraries
from .roots import LIBRARY_COST, Root, UserModules, roots, running_frames
from .search import Search, graph_subject
from .storages import Storages
from .tree import Holder, descend, dismantle
from .trends import Trends, worth_rows

_NOTABLE = 32 << 10
_NOTABLE_OBJECTS = 4000
_NOTABLE_MISS = 1 << 20
_WARM_UP_STEPS = 4
_LARGEST_CENSUS = 4_000_000
"""Python objects. A census goes through all of them in one call, which no deadline can stop."""
_MOST_REMEMBERED = 20_000
_SETTLED = 3
"""Samples in a row with no change. A holder of random size may be the same at fewer by chance."""


class Objects(Probe):
    name = "holders"
    passive = True

    def __init__(self, host: Host) -> None:
        super().__init__(host)
        self._modules = UserModules()
        self._libraries = Libraries()
        self._census = Census(self._locate, self._libraries)
        self._graphs = self._stepped_graphs = Graphs()
        self._timed_graphs = Graphs()
        """Apart, since within a step every tensor is built upon, and would seem to carry a chain."""
        self._annotator = Annotator()
        self._trends = {False: Trends(), True: Trends()}
        self._first_seen: WeakTable[int] = WeakTable()
        self._samples = self._next_census = self._unreached = 0
        self._unexplained = 0.0
        self._sweep: tuple[int, int] | None = None
        """The step and the count of Python objects at the last sweep of libraries."""
        self._large_items = LargeItems()
        self._unfound: float | None = None
        """Bytes that the search did not account for, when it last looked further."""
        self._tolerance = _NOTABLE_MISS
        self._highest = 0
        self._sampled_step = self._unchanged = 0
        self._blind = False
        self._locators: list[Probe] = []
        if not has_gil():
            host.gap(self.name, "objects cannot be searched safely while Python runs without the GIL")

    def on_restart(self) -> None:
        for storage in self._first_seen.living():
            self._first_seen[storage] = 0
        self._sweep = self._unfound = None
        self._tolerance = _NOTABLE_MISS
        self._graphs = self._stepped_graphs = Graphs()

    def _locate(self, block: Block) -> Origin:
        device, address, storage, _ = block
        origin = Origin((), None)
        for probe in self._locators:
            origin = probe.origin(device, address) or origin
        if origin.step is None and has_lasting_storage(block):
            if storage not in self._first_seen and len(self._first_seen) < _MOST_REMEMBERED:
                self._first_seen[storage] = self.host.step
            return Origin(origin.stack, self._first_seen.get(storage))
        if origin.step is None and device == "cpu" and Allocations.older:
            return Origin((), 0)  # After an attach, what the hook has not seen was most likely there before.
        return origin

    def wants_sample(self) -> bool:
        live = live_on_cpu(self.host) or 0
        return live > self._highest + max(self._highest // 100, 8 * _NOTABLE)

    def sees_change(self) -> bool:
        """One holder may grow while another shrinks, which leaves the counters flat."""
        return self._unchanged < _SETTLED

    def on_sample(self, sample: Sample) -> None:
        if not has_gil():
            return
        self._samples += 1
        self._first_seen.prune()
        self._locators = [probe for probe in self.host.probes if type(probe).origin is not Probe.origin]
        if sample.trigger != "exit":
            lasting = {
                "step": self._stepped_graphs,
                "error": self._stepped_graphs,
                "timer": self._timed_graphs,
                "manual": self._timed_graphs,
            }
            self._graphs = lasting.get(sample.trigger) or Graphs(self._stepped_graphs)
        frames = running_frames(sample.error)
        namespaces = self._modules.namespaces()
        search = Search(Storages(self._locate), sample.deadline, frames, self._large_items)
        self._sweep_libraries(sample)
        names = [*roots(frames, namespaces), *self._libraries.roots(), *self._census.roots()]
        for optimizer in self.host.loop.optimizers.living():
            names.append(
                Root(f"the {name_of(type(optimizer))} optimizer", optimizer, "library", LIBRARY_COST * 2)
            )
        known = [*(frame.f_code.co_filename for frame in frames), *self._modules.files]
        files = [file for file in dict.fromkeys(known) if is_user_file(file)]
        try:
            for root in names:
                search.add(root)
            search.run()
            self._walk_graphs(search, sample)
            unexplained = self._take_census(search, sample)
            self._look_further(search, sample, namespaces, unexplained)
            self._report(search, sample, names, files, unexplained)
        finally:
            self._graphs.finish()
            dismantle(descend(list(search.roots.values())))

    def _sweep_libraries(self, sample: Sample) -> None:
        blocks = sample.summary["python_blocks"] = interpreter.getallocatedblocks()
        if self._sweep is None or sample.step <= _WARM_UP_STEPS:
            self._sweep = (sample.step, blocks)
        step, before = self._sweep
        if sample.step >= 2 * step > 0 and blocks - before >= max(2 * (sample.step - step), _NOTABLE_OBJECTS):
            self._libraries.sweep(least=max((sample.step - step) // 16, 2))
            self._sweep = (sample.step, interpreter.getallocatedblocks())

    def _walk_graphs(self, search: Search, sample: Sample) -> None:
        attached, search.attached = search.attached, {}
        if self._backward_runs():
            search.complete = self._graphs.complete = False
        elif attached:
            losses = [graph_subject(loss) for loss in sample.losses if issubclass(type(loss), search.tensor)]
            self._graphs.share_out(
                attached,
                search.storages,
                sample.deadline + 0.1,
                losses,
                self._must_unpack(),
                self._backward_runs,
            )

    def _backward_runs(self) -> bool:
        """On another thread. It frees saved tensors without the GIL, under our feet."""
        running = self.host.loop.in_backward
        return bool(running) and running != {get_ident()}

    def _must_unpack(self) -> bool:
        """An older torch shows a saved tensor only by unpacking it, which is safe where no hook packed it."""
        loop = self.host.loop
        if hasattr(sys.modules["torch"]._C._autograd.SavedTensor, "data"):
            return False
        safe = loop.packs is False and (loop.watched or self.host.step >= 2)
        if not safe and loop.packs is not False and not self._blind:
            self._blind = True
            self.host.gap(
                "graphs",
                ("this torch cannot show saved tensors safely, so graphs count by their nodes alone"),
            )
        return safe

    def _gaps(self, search: Search) -> dict[str, float]:
        """Live bytes by device that the search has not come across."""
        found: dict[str, float] = {"cpu": 0.0}
        for holder in descend(list(search.roots.values())):
            for device, size in (holder.devices or {}).items():
                found[device] = found.get(device, 0.0) + size
        live = allocated_by_device(self.host)
        return {device: live[device] - found[device] for device in live if device in found}

    def _take_census(self, search: Search, sample: Sample) -> dict[str, float]:
        """Only when the allocators count bytes that the search did not find, and otherwise now and then."""
        gaps = self._gaps(search)
        missing = sum(gaps.values())
        due = self._samples >= self._next_census and sample.step >= _WARM_UP_STEPS
        suspect = missing - self._unexplained > max(_NOTABLE, abs(self._unexplained) / 8)
        wanted = sample.trigger not in ("step", "backward", "timer", "exit") or (
            sample.trigger != "backward" and (due or suspect)
        )
        possible = (
            hasattr(sys.modules.get("torch"), "nn") and sample.summary["python_blocks"] < _LARGEST_CENSUS
        )
        sample.summary["census"] = int(wanted and possible)
        if not (wanted and possible):
            return gaps
        tensors = self._census.unreached(search)
        self._census.add_grad_cycles(search, tensors)
        self._walk_graphs(search, sample)
        self._census.add_rest(search, tensors)
        self._walk_graphs(search, sample)
        strays = descend([root for root in search.roots.values() if root.origin not in ("user", "library")])
        unreached = round(sum(holder.tensors for holder in strays))
        # While their number grows, look every time.
        changing = (self._next_census and unreached > self._unreached) or any(
            h.origin == "cycle" and h.tensors > 1 for h in strays
        )
        self._next_census = self._samples + 1 if changing else 2 * self._samples + 4
        self._unreached, self._unexplained = unreached, missing
        return self._gaps(search)

    def _look_further(
        self, search: Search, sample: Sample, namespaces: list[dict[str, Any]], gaps: dict[str, float]
    ) -> None:
        """When memory grows and the holders do not, the next sample searches more closely."""
        sizes = resident_and_data()
        self._large_items.everywhere = False
        if sizes is None or sample.trigger not in ("step", "timer") or 0 < sample.step < _WARM_UP_STEPS:
            return
        holders = descend(list(search.roots.values()))
        found = sum(h.python_bytes + h.node_bytes + (h.devices or {}).get("cpu", 0.0) for h in holders)
        unfound = sizes[0] - found + sum(gap for device, gap in gaps.items() if device != "cpu")
        if self._unfound is not None and abs(unfound - self._unfound) > self._tolerance:
            # Each closer look needs twice the growth of the last, so a run has few.
            self._unfound, self._tolerance = unfound, 2 * self._tolerance
            self._large_items.everywhere = True
            if sample.summary["python_blocks"] < _LARGEST_CENSUS:
                self._census.find_unnamed_objects(search, namespaces)
        elif self._unfound is None:
            self._unfound = unfound

    def _report(
        self, search: Search, sample: Sample, names: list[Root], files: list[str], gaps: dict[str, float]
    ) -> None:
        search.storages.settle()
        holders = descend(list(search.roots.values()))
        walked = sum(s.size * s.weight for s in search.storages.found.values() if s.saved)
        sample.summary["nodes"] = round(sum(holder.nodes for holder in holders))
        saved = sum(holder.saved_bytes for holder in holders)
        unseen = {} if self._graphs.complete else {device: max(gap, 0.0) for device, gap in gaps.items()}
        sample.summary["saved_bytes"] = round(saved + sum(unseen.values()))
        if saved > walked:
            device = max(holders, key=lambda holder: holder.saved_bytes).devices or {"cpu": 0.0}
            name = max(device, key=device.__getitem__)
            unseen[name] = unseen.get(name, 0.0) + saved - walked
        own = {holder: holder.retained for holder in holders}
        for holder in reversed(holders):
            if holder.parent is not None:
                holder.parent.absorb(holder)
        trends = self._trends[sample.trigger == "backward"]
        trends.update(holders)
        shown = worth_rows(holders, list(self._trends.values()))
        curious = [holder for holder in shown if trends.changes(holder) >= 2 and _may_accumulate(holder, own)]
        curious.sort(key=lambda holder: -holder.retained)
        numbers = rows.add_holders(
            sample,
            shown,
            self._annotator.annotate(
                {holder: trends.grows(holder) for holder in curious}, search, names, files
            ),
        )
        storages = list(search.storages.found.values())
        rows.add_usage(sample, storages, rows.categorise(search), unseen)
        rows.add_storages(sample, storages, numbers)
        rows.add_drawings(sample, self._graphs.drawings, numbers)
        sample.summary["complete"] = int(search.complete)
        if allocations := self.host.find(Allocations):
            on_cpu = ((s.address, s.size * s.weight) for s in storages if s.device == "cpu")
            allocations.count_older(sample, on_cpu)
        if sample.trigger == "step":
            self._highest = max(self._highest, live_on_cpu(self.host) or 0)
            steps, self._sampled_step = sample.step - self._sampled_step, sample.step
            changed = self._graphs.unsure or trends.largest_change > CHANGE_PER_STEP * steps
            self._unchanged = 0 if changed else self._unchanged + 1
            if self._graphs.unsure or trends.newly_rising():
                sample.follow_up = 1 if self._graphs.unsure else 1 + sample.step // 25
        for grown in trends.growing_devices(shown):
            self.host.notice_growth(grown)


def _may_accumulate(holder: Holder, own: dict[Holder, float]) -> bool:
    """A container, the head of a linked list, or a single value that is itself large."""
    linked = any(child.objects > holder.objects + 1 for child in holder.children.values())
    return holder.container or (holder.objects <= 4 and (linked or own[holder] > holder.retained / 2))

"""The writer's readings through the real pynvml, of processes on the emulated driver. No torch is needed."""

import json
import subprocess
import sys
from contextlib import ExitStack

import pytest

from tests.support.cli import environment
from tests.support.gpu import MIB
from tests.support.gpu.emulator import DRIVERS_OWN, emulated_environment, needs_emulator
from tests.support.gpu.neighbours import neighbour

pytestmark = needs_emulator

# In a process of its own, since the loader must find the emulated library.
WATCH = """
import json, sys
from recorder.writer.nvml import GpuWatch

watch = GpuWatch()
for line in sys.stdin:
    method, *arguments = json.loads(line)
    arguments = [dict(enumerate(one)) if isinstance(one, list) else one for one in arguments]
    print(json.dumps(getattr(watch, method)(*arguments)), flush=True)
"""
SECOND_DEVICE = "eeeeeeee-eeee-eeee-eeee-eeeeeeeeee01"
MIG_PARENT = "eeeeeeee-eeee-eeee-eeee-eeeeeeeeeeff"
CAPACITY, OURS = 256 * MIB, 24 * MIB


class Machine:
    """Two devices. The recorded process holds `OURS` on the second, which it knows as cuda:0."""

    def __init__(self, stack, nvml="", lists="compute", uuid=SECOND_DEVICE):
        self._stack = stack
        self._env = emulated_environment(CAPACITY, 2)
        self._env |= {"EMULATED_GPU_NVML": nvml, "EMULATED_GPU_UTILIZATION": 40}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        watch = subprocess.Popen([sys.executable, "-c", WATCH], env=environment(**self._env), **pipes)
        self._watch = stack.enter_context(watch)
        self.pids = [self.start(OURS, lists).pid]
        if uuid is not None:
            self.call("add_device", 0, "cuda:0", uuid)

    def start(self, size, lists="compute", device=1):
        return self._stack.enter_context(neighbour(self._env, size, lists, device))

    def call(self, *words):
        print(json.dumps(words), file=self._watch.stdin, flush=True)
        return json.loads(self._watch.stdout.readline())

    def read(self):
        """The last row of each table."""
        return dict(self.call("read", self.pids))

    def look(self):
        self.call("look_for", self.pids)
        return self.read()


@pytest.fixture
def machine():
    with ExitStack() as stack:
        yield lambda *args, **how: Machine(stack, *args, **how)


@pytest.mark.parametrize(
    ("nvml", "uuid", "process_bytes"),
    [
        ("", SECOND_DEVICE, OURS),
        ("", "", OURS),  # torch before 2.5 gives none
        ("mig", SECOND_DEVICE, OURS),
        ("mig", MIG_PARENT, OURS),
        ("mig", "", OURS),
        ("container", SECOND_DEVICE, None),
        ("windows", SECOND_DEVICE, -1),
    ],
)
def test_the_right_device_is_read_and_what_is_hidden_stays_unknown(machine, nvml, uuid, process_bytes):
    here = machine(nvml, uuid=uuid)
    here.start(100 * MIB), here.start(50 * MIB, device=0)
    row = here.read()["gpu_watch"]
    assert (row["total_bytes"], row["free_bytes"]) == (CAPACITY + DRIVERS_OWN, 132 * MIB)
    assert (row.get("process_bytes"), row["other_processes"], row["foreign_processes"]) == (
        process_bytes,
        1,
        1,
    )
    assert row.get("utilization") == (None if nvml == "mig" else 40)


def test_a_desktop_is_another_process_but_does_not_compete_for_compute(machine):
    here = machine()
    desktop = here.start(100 * MIB, "graphics")
    rows = here.read()
    assert (rows["gpu_watch"]["other_processes"], rows["gpu_watch"]["foreign_processes"]) == (1, 0)
    assert (rows["gpu_processes"]["pid"], rows["gpu_processes"]["used_bytes"]) == (desktop.pid, 100 * MIB)


def test_the_bytes_of_a_process_in_another_container_are_unlisted(machine):
    here = machine()
    here.start(30 * MIB)
    assert here.read()["gpu_watch"]["unlisted_bytes"] == 0
    here.start(100 * MIB, "none")
    row = here.read()["gpu_watch"]
    assert (row["process_bytes"], row["unlisted_bytes"]) == (OURS, 100 * MIB)


def test_a_process_that_computes_and_renders_counts_once(machine):
    row = machine(lists="compute,graphics").read()["gpu_watch"]
    assert (row["process_bytes"], row["other_processes"]) == (OURS, 0)


@pytest.mark.parametrize("nvml", ["", "container"])
def test_a_client_of_mps_is_not_mistaken_for_its_server(machine, nvml):
    here = machine(nvml, lists="mps")
    here.start(30 * MIB)
    row = here.read()["gpu_watch"]
    assert (row["process_bytes"], row["other_processes"], row["foreign_processes"]) == (OURS, 1, 0)
    here.start(10 * MIB, "mps")
    assert here.read()["gpu_watch"]["foreign_processes"] == 1


def test_a_lone_process_that_is_known_to_be_another_is_not_taken_for_ours(machine):
    here = machine(lists="none")  # as under an MPS server that does not list its clients
    here.start(30 * MIB)
    row = here.read()["gpu_watch"]
    assert "process_bytes" not in row and row["other_processes"] == 1


def test_in_a_container_the_only_process_that_computes_is_ours_and_the_guess_is_stated_once(machine):
    here = machine("container")
    here.start(100 * MIB, "graphics")
    first, second = here.read(), here.read()
    assert (first["gpu_watch"]["process_bytes"], first["gpu_watch"]["other_processes"]) == (OURS, 1)
    assert "assumed" in first["gaps"]["reason"] and "gaps" not in second
    here.start(30 * MIB)
    later = here.read()["gpu_watch"]
    assert (later["process_bytes"], later["foreign_processes"]) == (OURS, 1)


def test_in_a_container_one_process_is_not_assumed_to_be_two_of_ours(machine):
    here = machine("container")
    here.pids.append(here.start(2 * MIB, "none").pid)
    here.call("add_device", 1, "cuda:0", SECOND_DEVICE)
    assert [row.get("process_bytes") for _, row in here.call("read", here.pids)] == [None, None]


def test_other_processes_are_listed_again_only_when_they_change(machine):
    here = machine()
    other = here.start(100 * MIB)
    first, second = (here.read().get("gpu_processes") for _ in range(2))
    assert (first["used_bytes"], first["recorded"], second) == (100 * MIB, False, None)
    other.take(100 * MIB)
    assert here.read()["gpu_processes"]["used_bytes"] == 200 * MIB
    assert here.call("read", []) == []


@pytest.mark.parametrize(
    ("nvml", "lists", "device"),
    [("", "compute", "gpu:1"), ("", "graphics", "gpu:1"), ("", "mps", "gpu:1"), ("mig", "compute", "gpu:0")],
)
def test_a_process_that_is_watched_from_outside_is_found_by_its_pid(machine, nvml, lists, device):
    row = machine(nvml, lists, uuid=None).look()["gpu_watch"]
    assert (row["device"], row["process_bytes"], row["free_bytes"]) == (device, OURS, CAPACITY - OURS)


def test_from_outside_in_a_container_nothing_is_guessed_and_the_reason_is_given_once(machine):
    here = machine("container", uuid=None)
    first = here.look()
    assert list(first) == ["gaps"] and "host's process ids" in first["gaps"]["reason"]
    assert here.look() == {}


@pytest.mark.parametrize(("nvml", "reason"), [("", "no device"), ("missing", "not available")])
def test_a_device_that_cannot_be_found_gives_one_gap(machine, nvml, reason):
    here = machine(nvml, uuid="no-such-uuid")
    ((table, row),) = here.call("read", here.pids)
    assert (table, row["probe"]) == ("gaps", "nvml") and reason in row["reason"]
    assert here.read() == {}

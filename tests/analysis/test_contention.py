import os
import subprocess
import sys

import numpy as np
import pytest

from memviewer.analysis import contention
from memviewer.store import open_run
from memviewer.store.core.memory import MemoryTables
from memviewer.store.core.run import Run
from recorder.system.cgroups import cpu_quota
from tests.support.cli import MEMVIEWER, PATIENCE, environment, report, write_script

GIB = 1 << 30


def watched(seconds, waiting=0.02, swap=0, gpu=None, processes=1, like_runs=1):
    """A run of ten steps a second, seen once a second. Each argument is a number or one for each second."""
    tables, time = MemoryTables(), np.arange(seconds)
    waits = np.cumsum(np.broadcast_to(waiting, seconds))
    for process in range(processes):
        shared = [{"process": process, "step": 10 * t, "time": 1e9 + t} for t in time]
        tables.add("processes", [{"process": process, "pid": 1 + process, "role": "main", "time": 1e9}])
        tables.add("info", [{"process": process, "key": "cores", "value": "8"}])
        tables.add("info", [{"process": process, "key": "like_runs", "value": str(like_runs)}])
        tables.add("steps", shared)
        sizes = zip(shared, waits * (1 + process / 10), np.broadcast_to(swap, seconds), strict=True)
        tables.add(
            "watch",
            [{**row, "rss": GIB, "threads": 65, "wait_seconds": w, "swap_bytes": s} for row, w, s in sizes],
        )
        if gpu:
            tables.add("gpu_watch", [{**row, "device": "cuda:0", **gpu} for row in shared])
    return contention.findings(Run(tables, "run"))


def test_waiting_that_begins_late_is_dated_and_measured():
    (finding,) = watched(400, np.where(np.arange(400) > 300, 0.7, 0.02))
    assert (finding.severity, finding.kind, finding.since_step) == ("note", "contention", 3000)
    assert "70% of the time" in finding.summary and "65 threads and 8 cores" in finding.summary
    assert "OMP_NUM_THREADS" in finding.fix


def test_waiting_is_a_warning_when_the_users_own_runs_compete():
    (finding,) = watched(100, 0.5, like_runs=10)
    assert finding.severity == "warning" and "10 of your runs" in finding.summary


def test_a_short_burst_or_a_little_waiting_is_no_finding():
    assert watched(400, np.where(np.arange(400) % 100 < 10, 0.9, 0.02)) == []
    assert watched(400, 0.2, swap=10 << 20) == []
    assert watched(3, 0.9) == watched(1) == watched(0) == []


def test_ranks_that_all_wait_make_one_finding():
    (finding,) = watched(100, 0.5, processes=3)
    assert (finding.process, finding.similar) == (2, (0, 1))


def test_swap_is_named_with_its_size():
    (finding,) = watched(100, swap=np.where(np.arange(100) > 50, GIB // 2, 0))
    assert (finding.severity, finding.title) == ("warning", "512 MiB in swap")


@pytest.mark.parametrize(
    ("utilization", "foreign", "severities"),
    [(99, 9, ["warning"]), (99, 1, ["note"]), (99, 0, []), (30, 9, [])],
)
def test_a_gpu_must_be_both_busy_and_shared(utilization, foreign, severities):
    found = watched(100, gpu={"utilization": utilization, "foreign_processes": foreign})
    assert [finding.severity for finding in found] == severities
    assert all(finding.device == "cuda:0" for finding in found)


@pytest.mark.parametrize(("unlisted", "titles"), [(3 << 30, ["3.00 GiB"]), (10 << 20, [])])
def test_company_that_nvml_hides_shows_by_its_bytes(unlisted, titles):
    found = watched(100, gpu={"utilization": 99, "foreign_processes": 0, "unlisted_bytes": unlisted})
    assert [finding.title.partition("hidden processes that hold ")[2] for finding in found] == titles


@pytest.mark.parametrize(
    ("line", "files", "cores"),
    [
        ("0::/job/step", {"job/cpu.max": "250000 100000", "job/step/cpu.max": "max 100000"}, 2.5),
        ("0::/job", {"job/cpu.max": "max 100000"}, np.inf),
        (
            "3:cpu,cpuacct:/host/path",
            {"cpu/cpu.cfs_quota_us": "50000", "cpu/cpu.cfs_period_us": "100000"},
            0.5,
        ),
        ("3:cpu,cpuacct:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, np.inf),
    ],
)
def test_the_cpu_quota_of_a_container_is_read(tmp_path, line, files, cores):
    write_script(tmp_path, line + "\n", "proc/7/cgroup")
    for name, text in files.items():
        write_script(tmp_path, text + "\n", f"sys/fs/cgroup/{name}")
    assert cpu_quota(7, str(tmp_path)) == cores


LOOP = """
    import time, torch

    model = torch.nn.Linear(4, 4)
    optimizer, data = torch.optim.SGD(model.parameters(), 0.01), torch.randn(600, 600)
    end = time.time() + 6
    while time.time() < end:
        data @ data @ data  # the slow line
        optimizer.step()
    with open("/proc/self/schedstat") as file:
        print(int(file.read().split()[1]) / 1e9)
"""


def copies(folder, count):
    """Record so many copies of the loop at once on two cores. Gives the seconds that each has waited."""
    write_script(folder, LOOP)
    cores = ",".join(map(str, sorted(os.sched_getaffinity(0))[:2]))
    how = {"cwd": folder, "env": environment(), "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    commands = (
        ["taskset", "-c", cores, *MEMVIEWER, "run", "-o", f"{n}.h5", "train.py"] for n in range(count)
    )
    programs = [subprocess.Popen(command, **how) for command in commands]
    try:
        return [float(program.communicate(timeout=PATIENCE)[0]) for program in programs]
    finally:
        for program in programs:
            program.terminate()


linux = pytest.mark.skipif(sys.platform != "linux", reason="only Linux counts the wait for a core")


@linux
@pytest.mark.slow
def test_four_copies_on_two_cores_are_told_with_the_line_where_the_time_shows(tmp_path):
    copies(tmp_path, 4)
    for number in range(4):
        (finding,) = (f for f in report(tmp_path / f"{number}.h5")["findings"] if f["severity"] != "note")
        assert (finding["severity"], finding["kind"]) == ("warning", "contention")
        assert finding["sites"][0]["line"] == 7


@linux
@pytest.mark.slow
def test_one_copy_is_not(tmp_path):
    (waited,) = copies(tmp_path, 1)
    with open_run(tmp_path / "0.h5") as run:
        recorded = run.series("watch", "wait_seconds", 0).high[-1]
        found = contention.findings(run)
    assert abs(recorded - waited) < 1 + waited / 2
    if found and waited > 1.0:
        pytest.skip(f"other work on this machine kept the loop waiting for {waited:.1f} s")
    assert found == []

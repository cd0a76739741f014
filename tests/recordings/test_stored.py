"""Recordings that a release stored open whole, and today's analyses of them are right. No torch runs here.

A folder has the name of the commit that recorded its files, from the scripts of that name in tests/programs.
Never record them anew. Those of 55c0e02, and its `true_peaks.json`, are from Python 3.11 and torch 2.13.0.
"""

import json
import os
import tarfile
from pathlib import Path

import h5py
import pytest

from memviewer.commands.main import main
from memviewer.store import open_run
from recorder.format import TABLES
from tests.programs import leak_cases, peak_cases

FOLDER = Path(__file__).with_name("55c0e02")
STORED = sorted(path.stem for path in FOLDER.glob("*.h5"))
TRUE_PEAKS = json.loads((FOLDER / "true_peaks.json").read_text())


@pytest.fixture
def ask(capsys):
    def answer(command, name, *flags):
        assert main([command, str(FOLDER / name), "--json", *flags]) == 0
        return json.loads(capsys.readouterr().out)

    return answer


def stored_among(scripts):
    return [name for name in STORED if f"{name}.py" in scripts]


@pytest.mark.parametrize("name", STORED)
def test_every_row_and_column_is_read_as_h5py_reads_it(name):
    with h5py.File(path := FOLDER / f"{name}.h5") as file, open_run(path) as run:
        assert run.warnings == []
        for table in TABLES.keys() & file.keys():
            stored, read = file[table][:], run.tables.read(table)
            assert all(stored[c].tobytes() == read[c].tobytes() for c in stored.dtype.names), table


@pytest.mark.parametrize("name", stored_among(leak_cases.LEAKING))
def test_a_leak_is_diagnosed(ask, name):
    leak_cases.check_leaking(f"{name}.py", ask("report", f"{name}.h5"))


@pytest.mark.parametrize("name", stored_among(leak_cases.HEALTHY))
def test_a_healthy_run_raises_no_alarm(ask, name):
    leak_cases.check_healthy(f"{name}.py", ask("report", f"{name}.h5"))


def test_nodes_that_were_counted_at_one_typical_size_are_fitted_to_malloc(ask):
    name = "running_total_of_loss"
    (leak,) = leak_cases.leaks_in(ask("report", f"{name}.h5"))
    assert leak["bytes_per_step"] == pytest.approx(
        leak_cases.EXPECTED[f"{name}.py"]["bytes_per_step"], rel=0.03
    )


def test_a_repair_is_confirmed(ask):
    name = "episode_list_never_cleared"
    leak_cases.check_repaired(f"{name}.py", ask("report", f"fixed_{name}.h5"))
    assert ask("compare", f"{name}.h5", str(FOLDER / f"fixed_{name}.h5"))["verdict"] == "fixed"


@pytest.mark.parametrize("name", stored_among(peak_cases.EXPECTED))
def test_the_peak_is_taken_apart(ask, name):
    peak_cases.check_anatomy(f"{name}.py", ask("report", f"{name}.h5"), TRUE_PEAKS[f"{name}.py"][""])


@pytest.mark.parametrize(
    ("script", "flags"), [(script, flags) for script, peaks in TRUE_PEAKS.items() for flags in peaks if flags]
)
def test_a_change_is_predicted(ask, script, flags):
    answer = ask("fit", script.replace(".py", ".h5"), *flags.split())
    peak_cases.check_prediction(flags, answer, TRUE_PEAKS[script][flags])


def test_a_trace_without_operators_gets_its_peak_and_no_prediction(tmp_path, capsys):
    """So that release recorded on AArch64."""
    (path := tmp_path / "run.h5").write_bytes((FOLDER / "explicit_attention.h5").read_bytes())
    with h5py.File(path, "r+") as file:
        events = file["traced_events"][:]
        events["operation"] = events["kernel"] = events["node"] = 0
        file["traced_events"][:] = events
    assert main(["fit", str(path), "--batch-size", "48"]) == 2
    assert "names no operators" in capsys.readouterr().err
    assert main(["report", str(path), "--json"]) == 0
    peak = json.loads(capsys.readouterr().out)["anatomy"][0]["bytes"]
    assert peak == pytest.approx(TRUE_PEAKS["explicit_attention.py"][""], rel=0.02)


def test_a_killed_recording_opens_from_its_folder_and_is_recovered(tmp_path, capsys):
    """It keeps 64 KiB at each of 100 steps. Its writer was killed after 60, so the rest is in a journal."""
    with tarfile.open(FOLDER / "killed.tar.xz") as archive:
        for member in filter(tarfile.TarInfo.isfile, archive):
            (tmp_path / member.name).parent.mkdir(exist_ok=True)
            (tmp_path / member.name).write_bytes(archive.extractfile(member).read())
    os.utime(tmp_path / "run.h5.journal", (0, 0))
    for _ in ("as it was left", "recovered"):
        assert main(["report", str(tmp_path / "run.h5"), "--json"]) == 0
        told = json.loads(capsys.readouterr().out)
        leak = told["findings"][0]
        assert (told["steps"], told["complete"], leak["holder"]) == (100, True, "global kept[*]")
        assert leak["bytes_per_step"] == pytest.approx(64 << 10, rel=0.05)
        assert main(["recover", str(tmp_path / "run.h5")]) == 0
        capsys.readouterr()
    assert os.listdir(tmp_path) == ["run.h5"]

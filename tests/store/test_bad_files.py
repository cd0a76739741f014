"""A bad file gets one line. A damaged one never gives a wrong figure."""

import os
import shutil
import zlib

import h5py
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from memviewer.common.errors import MemviewerError
from memviewer.store import open_run, open_runs
from recorder.format import STORED
from recorder.storage.rows import dtype
from tests.support.cli import refusal
from tests.support.synthetic import write_recording

pytestmark = pytest.mark.full


def contents(path):
    with open_run(path) as run:
        return {name: run.tables.read(name).tobytes() for name in STORED}, run.processes()


@pytest.fixture(scope="module")
def good(tmp_path_factory):
    return write_recording(tmp_path_factory.mktemp("good") / "run.h5", 300)


@pytest.fixture
def copy(good, tmp_path):
    return shutil.copy(good, tmp_path / "copy.h5")


def newer(path):
    with h5py.File(path, "r+") as file:
        file.attrs["version"] = 2


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (os.unlink, "No such file"),
        (lambda path: os.truncate(path, 0), "is empty"),
        (lambda path: os.truncate(path, os.path.getsize(path) // 2), "is truncated"),
        (lambda path: h5py.File(path, "w").close(), "not a memviewer recording"),
        (lambda path: (os.unlink(path), os.mkfifo(path)), "not an ordinary file"),
        (newer, "version 2, and this memviewer reads up to 1"),
    ],
)
def test_a_bad_file_gets_one_line(copy, spoil, cause):
    spoil(copy)
    assert cause in refusal("recover", copy)
    with pytest.raises(MemviewerError, match=cause):
        open_run(copy)


def test_a_folder_gives_its_recordings_and_names_what_it_left_out(copy, tmp_path):
    h5py.File(tmp_path / "weights.h5", "w").close()
    (tmp_path / "notes.txt").write_text("hello")
    (tmp_path / "cut.h5").write_bytes(copy.read_bytes()[:3000])
    (run,) = open_runs([tmp_path])
    with run:
        assert (run.paths, run.warnings) == ([str(copy)], [f"Left out: {tmp_path}/cut.h5 is truncated."])
    (tmp_path / "none").mkdir()
    with pytest.raises(MemviewerError, match="no recording in it"):
        open_run(tmp_path / "none")


def virtual(file, other):
    layout = h5py.VirtualLayout((300,), dtype("steps"))
    layout[:] = h5py.VirtualSource(other, "steps", (300,))
    file.create_virtual_dataset("steps", layout)


def steps(shape, **how):
    return lambda file, other: file.create_dataset("steps", shape, how.pop("kind", dtype("steps")), **how)


def overfull_chunk(file, other):
    packer = zlib.compressobj(1)
    data = b"".join([*(packer.compress(bytes(1 << 20)) for _ in range(100)), packer.flush()])
    steps((10,), chunks=(10,), compression="gzip")(file, other).id.write_direct_chunk((0,), data)


@pytest.mark.parametrize(
    ("replace", "cause"),
    [
        (lambda file, other: file.__setitem__("steps", h5py.ExternalLink(other, "steps")), "is a link"),
        (lambda file, other: file.__setitem__("steps", h5py.SoftLink("/steps")), "is a link"),
        (virtual, "in another file"),
        (lambda file, other: steps((9,), external=[(other, 0, 9999)])(file, other), "in another file"),
        (steps((9,), compression=32015, allow_unknown_filter=True), "needs a filter"),
        (steps((10**12,), chunks=(4096,)), "would unpack to more than"),
        (steps((500_000,), chunks=(500_000,), compression="gzip"), "has chunks of more than"),
        (overfull_chunk, "damaged"),
        (steps((9,), kind=[("step", h5py.string_dtype())]), "not a table of numbers"),
        (steps((3, 3)), "not a table of numbers"),
        (lambda file, other: file.create_group("steps"), "not a table"),
    ],
)
def test_what_would_reach_outside_the_file_or_exhaust_memory_is_refused(good, copy, replace, cause):
    with h5py.File(copy, "r+") as file:
        del file["steps"]
        replace(file, str(good))
    with pytest.raises(MemviewerError, match=cause):
        contents(copy)


def test_references_to_nothing_are_an_error_and_not_a_loop(copy):
    with h5py.File(copy, "r+") as file:
        del file["stacks"]
        file["stacks"] = np.array([(0, 0, 0, 0, 0), (1, 0, 0, 0, 0)], dtype("stacks"))
    with open_run(copy) as run:
        for lookup, number in ((run.stack, 1), (run.stack, 2), (run.text, 10**6)):
            with pytest.raises(MemviewerError, match="damaged"):
                lookup(number)


def test_other_tables_and_columns_are_passed_over_and_absent_ones_are_unknown(copy):
    with h5py.File(copy, "r+") as file:
        del file["steps"], file["watch"]
        file["steps"] = np.array([(1.5, 4, 0)], [("novel", "f8"), ("step", ">i4"), ("process", "i4")])
        file["novelties"] = [1, 2]
    with open_run(copy) as run:
        assert run.table("steps")[["step", "rss"]].tolist() == [(4, -1)]
        assert len(run.table("watch")) == 0


@pytest.fixture(scope="module", params=[True, False], ids=["finished", "killed"])
def sound(request, tmp_path_factory):
    path = write_recording(tmp_path_factory.mktemp("sound") / "run.h5", 300, finished=request.param)
    data = path.read_bytes()
    return path.with_name("damaged.h5"), data, np.flatnonzero(np.frombuffer(data, "u1")), contents(path)


@settings(max_examples=50)
@given(st.randoms(use_true_random=False), st.sampled_from(["flip", "zero", "cut"]))
def test_a_damaged_recording_gives_an_error_or_the_right_rows(sound, random, kind):
    path, whole, used, (expected, _) = sound
    data, place = bytearray(whole), max(int(used[random.randrange(len(used))]), 8)
    if kind == "flip":
        data[place] ^= random.randint(1, 255)
    else:
        data[place : place + 512 if kind == "zero" else None] = bytes(512 if kind == "zero" else 0)
    path.unlink(missing_ok=True)
    path.write_bytes(data)
    try:
        with open_run(path) as run:
            found, marked = {name: run.tables.read(name).tobytes() for name in STORED}, bool(run.warnings)
    except MemviewerError as error:
        assert "\n" not in str(error)
    else:
        assert found == expected or (marked and all(expected[name].startswith(found[name]) for name in found))

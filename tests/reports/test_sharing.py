import csv
import socket
import struct
from pathlib import Path

import h5py
import pytest

from memviewer.reports.anonymize import anonymized
from memviewer.store import open_run
from memviewer.store.core.memory import MemoryTables
from memviewer.store.core.run import Run
from recorder.format import TABLES, Frame
from tests.reports.conftest import SECRET_VALUE

pytestmark = pytest.mark.full

PRIVATE = ("alice", "secret project", "patient-list-7", "confidential", "img src")


def rows_of(path):
    with open(path, newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def everything_shared(cli, recording, *options):
    """The text of every form of report and export."""
    texts = [cli("report", recording.path, "--html", "page.html", *options).out]
    texts.append(cli("report", recording.path, "--json", *options).out)
    texts.append(Path("page.html").read_text(encoding="utf-8"))
    with open_run(recording.path) as run:
        filled = [
            name
            for name in TABLES
            if run.tables.length(name) and name not in ("stacks", "texts", "text_bytes")
        ]
    for table in filled:
        if table != "sources" or not options:
            cli("export", recording.path, "--format", "csv", "--table", table, "-o", "table.csv", *options)
            texts.append(Path("table.csv").read_text(encoding="utf-8"))
    return "\n".join(texts)


def test_anonymize_removes_names_hosts_arguments_and_source(cli, leaky):
    plain, anonymous = (everything_shared(cli, leaky, *options) for options in ([], ["--anonymize"]))
    for private in (*PRIVATE, f"host,{socket.gethostname()}", str(Path(h5py.__file__).parents[3])):
        assert private in plain and private not in anonymous


def test_an_anonymous_report_keeps_the_diagnosis(cli, leaky):
    (plain,), anonymous = leaky.leaks, cli("report", leaky.path, "--json", "--anonymize").json["findings"][0]
    assert all(anonymous[key] == plain[key] for key in ("severity", "kind", "bytes_per_step", "since_step"))
    assert anonymous["holder"].startswith("global history[")
    assert (anonymous["sites"][0]["file"], anonymous["sites"][0]["line"]) == (
        "train.py",
        plain["sites"][0]["line"],
    )


def test_anonymize_reaches_into_errors_labels_and_windows_paths():
    tables = MemoryTables()
    facts = {"host": "main.lab.example", "command": "python train.py --data /mnt/patients --name trial"}
    tables.add("info", [{"process": -1, "key": key, "value": value} for key, value in facts.items()])
    tables.add("processes", [{"process": 0, "role": "main"}])
    files = (r"C:\Users\Bob Smith\my work\train.py", r"C:\Users\Bob Smith\env\site-packages\torch\nn.py")
    stack = tables.stack(tuple(Frame(file, 1, "f", True) for file in files))
    tables.add("endings", [{"process": 0, "detail": "KeyError: patient 17"}])
    texts = ["on main.lab.example by Bob Smith", "cannot read /srv/x/y.bin", "runs['trial']['loss']"]
    numbers = list(map(tables.text, texts))
    (run,) = anonymized([Run(tables, "bob.h5")])
    assert [frame.file for frame in run.stack(stack)] == ["train.py", r"site-packages\torch\nn.py"]
    assert list(map(run.text, numbers)) == [
        "on <host> by <user>",
        "cannot read y.bin",
        "runs['<text 1>']['loss']",
    ]
    assert run.text(run.table("endings")["detail"][0]) == "KeyError"
    assert (run.name, run.info(), run.processes()[0].role) == ("run", {}, "main")


def test_an_anonymous_snapshot_export_has_no_folders_of_the_user(cli, shared):
    snapshot = shared / "snapshots" / "v25_tiny_cold.pickle"
    cli("export", snapshot, "--format", "torch-snapshot", "-o", "out.pickle", "--anonymize")
    with open_run(snapshot) as plain, open_run("out.pickle") as anonymous:
        before, after = ({run.text(n) for n in run.table("stacks")["file"]} for run in (plain, anonymous))
    assert any(file.startswith("/") for file in before) and not any(file.startswith("/") for file in after)


def test_a_recording_holds_no_tensor_values_and_no_stray_environment(leaky):
    content = []
    with h5py.File(leaky.path) as file:
        file.visititems(
            lambda _, item: content.append(item[()].tobytes()) if hasattr(item, "dtype") else None
        )
    data = b"".join(content) + leaky.path.read_bytes()
    assert b"env.LOCAL_RANK" in data and b"output = model(" in data and b"confidential" not in data
    values = (struct.pack("<f", SECRET_VALUE), struct.pack("<d", SECRET_VALUE), b"1234567", b"1.2346e")
    assert not [part for part in (*values, b"WANDB_API_KEY", b"key-4f9c1e77", b"PYTHONPATH") if part in data]


def test_csv_has_a_row_for_each_step_and_leaves_the_unknown_empty(cli, leaky):
    cli("export", leaky.path, "--format", "csv", "-o", "steps.csv")
    rows = rows_of("steps.csv")
    assert {int(row["step"]) for row in rows} >= set(range(1, 81))
    cells = {cell for row in rows for cell in row.values()}
    assert "" in cells and not cells & {"-1", "nan"}


@pytest.mark.parametrize(("table", "name"), [("phases", "'=cmd()"), ("metrics", "'@sum")])
def test_a_name_like_a_formula_stays_text_in_csv(cli, leaky, table, name):
    cli("export", leaky.path, "--format", "csv", "--table", table, "-o", "out.csv")
    assert name in {row["name"] for row in rows_of("out.csv")}


def test_an_existing_output_is_moved_aside(cli, short):
    Path("out.csv").write_text("mine")
    assert "out.1.csv" in cli("export", short.path, "--format", "csv", "-o", "out.csv").err
    assert Path("out.1.csv").read_text() == "mine" and rows_of("out.csv")


def test_a_failed_export_names_the_cause_and_leaves_nothing(cli, short, tmp_path):
    Path("file").touch()
    export = ("export", short.path, "--format", "csv")
    assert "it is the file being read" in cli(*export, "-o", short.path, code=2).err
    assert "give the name of a file" in cli(*export, "-o", ".", code=2).err
    assert "cannot write file/out.csv" in cli(*export, "-o", "file/out.csv", code=2).err
    assert "steps" in cli(*export, "--table", "stpes", "-o", "out.csv", code=2).err
    assert [path.name for path in tmp_path.iterdir()] == ["file"]

import pytest

from memviewer.analysis.common.finding import Finding, Site
from memviewer.reports.ignores import Ignores
from tests.reports.conftest import BYTES_PER_STEP

pytestmark = pytest.mark.full


def test_fail_on_leak_fails_only_the_leaking_run(cli, leaky, fixed):
    failed = cli("report", leaky.path, "--fail-on", "leak", "--json", code=1)
    assert failed.err == "memviewer: failed --fail-on leak: 1 leak found\n"
    assert failed.json["verdict"] == "leak"
    assert cli("report", fixed.path, "--fail-on", "leak").err == ""


def test_a_run_too_short_to_judge_does_not_pass(cli, short):
    assert "cannot say whether" in cli("report", short.path, "--fail-on", "leak", code=1).err


def test_max_peak_fails_one_byte_below_the_peak(cli, fixed):
    (peak,) = (peak["bytes"] for peak in fixed.report["peaks"] if peak["measure"] == "resident")
    cli("report", fixed.path, "--max-peak", peak)
    assert "resident on cpu, 1 B over" in cli("report", fixed.path, "--max-peak", peak - 1, code=1).err


def test_max_peak_of_a_snapshot_is_that_of_its_gpu(cli, shared):
    snapshot = shared / "snapshots" / "v29_windows_train_cold.pickle"
    cli("report", snapshot, "--max-peak", "80GiB")
    assert "allocated on cuda:0" in cli("report", snapshot, "--max-peak", "1MiB", code=1).err


def test_a_size_may_be_typed_as_two_words(cli, fixed):
    cli("report", "--max-peak", "80", "GB", fixed.path)
    assert "is not a size" in cli("report", fixed.path, "--max-peak", "plenty", code=2).err


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_an_ignored_holder_passes_the_gate_and_is_still_shown(cli, leaky, tmp_path, monkeypatch, encoding):
    settings = '[tool.memviewer]\r\nignore-holders = ["history"]\r\n'
    (tmp_path / "pyproject.toml").write_bytes(settings.encode(encoding))
    (tmp_path / "below").mkdir()
    monkeypatch.chdir(tmp_path / "below")
    text = cli("report", leaky.path, "--fail-on", "leak").out
    assert "KiB per step" in text and "MiB in all; pyproject.toml ignores history" in text
    assert "beyond the ignored growth" in text and "LEAK" not in text


def test_an_ignored_line_becomes_a_note_with_its_bytes(cli, leaky, tmp_path):
    rule = f"train.py:{leaky.line('output = ')}"
    (tmp_path / "pyproject.toml").write_text(f'[tool.memviewer]\nignore-lines = ["{rule}"]')
    (ignored,) = (f for f in cli("report", leaky.path, "--json").json["findings"] if f["ignored_by"])
    assert (ignored["severity"], ignored["ignored_by"]) == ("note", rule)
    assert ignored["bytes_per_step"] == pytest.approx(BYTES_PER_STEP, rel=0.05)


@pytest.mark.parametrize(
    ("ignores", "covered"),
    [
        *((Ignores((text,)), True) for text in ("agent.log", "log", "log[*]", "train() local agent")),
        *((Ignores((text,)), False) for text in ("lo", "train", "local", "agent.logits", "global agent")),
        (Ignores(lines=(("src/train.py", 22),)), True),
        *((Ignores(lines=(line,)), False) for line in (("train.py", 2), ("rain.py", 22))),
    ],
)
def test_an_ignore_matches_whole_names_only(ignores, covered):
    leak = Finding("leak", "", "", holder="train() local agent.log[*]", sites=(Site("/a/src/train.py", 22),))
    assert bool(ignores.rule_for(leak)) == covered


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ('ignore-holder = ["x"]', "no setting 'ignore-holder'"),
        ('ignore-holders = "x"', "must be a list"),
        ('ignore-holders = [""]', "not empty"),
        ('ignore-lines = ["train.py"]', "not like 'train.py:22'"),
        ("ignore-lines = [", "pyproject.toml: "),
    ],
)
def test_a_mistake_in_the_settings_is_named(cli, short, tmp_path, settings, cause):
    (tmp_path / "pyproject.toml").write_text(f"[tool.memviewer]\n{settings}")
    assert cause in cli("report", short.path, code=2).err


def test_to_ignore_one_holder_of_a_finding_does_not_hide_its_others():
    sites = tuple(Site("train.py", line, role="stored") for line in (5, 9))
    leak = Finding(
        "leak", "", "", holder="global a.replay[*]", other_holders=("global a.log[*]",), sites=sites
    )
    lines = (("train.py", 5), ("train.py", 9))
    rules = [Ignores(("replay",)), Ignores(("replay", "log")), Ignores(lines=lines[:1]), Ignores(lines=lines)]
    assert [ignores.rule_for(leak) for ignores in rules] == [None, "replay", None, "train.py:5"]


def test_running_out_of_memory_is_not_ignored_with_the_growth_that_caused_it():
    failure = Finding("warning", "oom", "", holder="global history[*]")
    assert Ignores(("history",)).rule_for(failure) is None

"""What the programs of peak_programs.py must show, on any device."""

import json
import linecache
from pathlib import Path
from typing import NamedTuple

from tests.support.cli import Recording, memviewer, python

PROGRAMS = Path(__file__).with_name("peak_programs.py")


def linear(inputs, outputs):
    return 4 * (inputs + 1) * outputs


def net(classes=4):
    return linear(32, 32) + 4 * (linear(32, 128) + linear(128, 32)) + linear(32, classes)


WIDE = linear(32, 1024) + linear(1024, 4096) + linear(4096, 4)
TIED = linear(32, 1024) + 2 * linear(1024, 1024) + 4 * 1024


class Expected(NamedTuple):
    phase: str
    categories: tuple[str, ...]
    """One of them is the largest."""
    module: str | None
    """The start of the largest module's name."""
    line: str
    """A part of the largest line."""
    parameters: int


_IN_BLOCKS = Expected("backward", ("activations",), "blocks.", "# in the block", net())
_CHECKPOINTED = _IN_BLOCKS._replace(categories=("activations", "temporaries"), module="blocks.3")
_IN_UPDATE = Expected("optimizer", ("optimizer", "temporaries"), "1", "optimizer.step()", WIDE)
_IN_FORWARD = _IN_BLOCKS._replace(phase="forward")

EXPECTED = {
    "plain": _IN_BLOCKS,
    "many_classes": Expected("backward", ("activations",), "blocks.", "# the loss", net(1000)),
    "accumulation": _IN_BLOCKS,
    "autocast": _IN_BLOCKS,
    "checkpointing": _CHECKPOINTED,
    "reentrant_checkpointing": _CHECKPOINTED,
    "closure": _IN_BLOCKS,
    "compiled": _IN_BLOCKS,
    "update": _IN_UPDATE,
    "mapped_weights": _IN_UPDATE,
    "two_optimizers": _IN_UPDATE._replace(parameters=WIDE + net()),
    "frozen_and_tied": _IN_UPDATE._replace(module="2", parameters=TIED),
    "ddp": _IN_UPDATE._replace(categories=("optimizer", "gradients", "temporaries")),
    "inference": _IN_FORWARD,
    "evaluation": _IN_FORWARD,
    "dies_in_backward": _IN_FORWARD,
    "by_hand": Expected("backward", ("temporaries",), None, "# by hand", 0),
}


def true_peaks(device, names, env=None):
    return json.loads(python(PROGRAMS, device, "--truth", *names, env=env).stdout)


def record_programs(folder, device, names, env=None):
    """With the library, for the price of one import of torch."""
    python(PROGRAMS, device, "--record", *names, cwd=folder, env=env)
    return {name: Recording(Path(folder, f"{name}.h5"), PROGRAMS, None) for name in names}


def record_program(folder, device, name, env=None):
    path = Path(folder, f"{name}.h5")
    done = memviewer("run", "-o", path, PROGRAMS, device, name, env=env, code=int(name.startswith("dies")))
    return Recording(path, PROGRAMS, done)


def check(peak, name, truth):
    """`peak` is an entry of the JSON's `anatomy`."""
    expected, categories = EXPECTED[name], peak["by_category"]
    assert peak["bytes"] == peak["run_peak_bytes"] == sum(categories.values())
    # Gloo's own threads free a few small blocks, at moments that differ from run to run.
    assert abs(truth - peak["bytes"]) <= (1024 if name == "ddp" else 0)
    truth = peak["bytes"]
    assert peak["phase"] == expected.phase and not peak["guessed"]
    assert peak["no_grad"] == (name in ("inference", "evaluation"))
    assert max(categories, key=categories.get) in expected.categories
    rounding = 0 if peak["device"] == "cpu" else 512 * 30
    assert 0 <= categories["parameters"] - expected.parameters <= rounding
    assert categories["other"] <= 0.01 * truth and peak["unlisted_bytes"] >= 0
    line = peak["by_line"][0]
    assert expected.line in linecache.getline(line["file"], line["line"])
    if expected.module:
        assert peak["by_module"][0]["name"].startswith(expected.module)
    for shares, rest in (("by_module", "modules"), ("by_folded_module", "modules"), ("by_line", "lines")):
        sizes = [share["bytes"] for share in peak[shares]]
        assert sizes == sorted(sizes, reverse=True)
        assert 0 <= peak[f"outside_{rest}_bytes"] == truth - sum(sizes)

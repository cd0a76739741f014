"""No tracer, mode or transform of torch sees the recorder, wherever a deep sample lands."""

from importlib.util import find_spec

import pytest

from tests.runtime.test_habits import Habits, labels
from tests.support.cli import python, record
from tests.support.versions import TORCH_2_1

pytestmark = pytest.mark.full

PROGRAMS = [
    "jit_trace",
    "symbolic_make_fx",
    "vmap",
    "grad",
    "functionalize",
    "fake_mode",
    "modes",
    "profiler",
]
if not TORCH_2_1:  # It has no `Dim`.
    PROGRAMS.append("export")


@pytest.fixture(scope="module")
def traced(tmp_path_factory):
    return Habits(tmp_path_factory.mktemp("tracers"), "tests.runtime.tracers", PROGRAMS)


@pytest.mark.parametrize("name", PROGRAMS)
def test_samples_at_random_moments_change_no_result(traced, name):
    assert traced.result(name, "recorded") == traced.result(name, "plain")
    run = traced.run(name)
    assert labels(run).count("forced") >= 11  # Of 12: the last run may make a few calls fewer.
    assert [run.text(reason) for reason in run.table("gaps")["reason"]] == []


SLOW_MODEL = """
    import io, time, warnings
    import torch

    class Slow(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = torch.nn.ModuleList(torch.nn.Linear(8, 8) for _ in range(10))

        def forward(self, x):
            for layer in self.layers:
                x = layer(x).tanh()
                time.sleep(0.15 * torch.jit.is_tracing())  # Long enough for the timer's samples.
            return x

    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    model, example = Slow().eval(), torch.ones(2, 8)
"""
ADD_GRAPH = """
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
    from torch.utils.tensorboard import SummaryWriter
    import tempfile

    with tempfile.TemporaryDirectory(dir=".") as folder:
        with SummaryWriter(folder) as writer:
            writer.add_graph(model, example)
        print(EventAccumulator(folder).Reload().Graph())
"""
ONNX = """
    import onnx

    torch.onnx.export(model, (example,), file := io.BytesIO(), dynamo=False)
    print(onnx.load_from_string(file.getvalue()).graph)
"""


@pytest.mark.parametrize(
    ("library", "export"), [("tensorboard", ADD_GRAPH), ("onnx", ONNX)], ids=["tb", "onnx"]
)
def test_an_exported_graph_is_the_same_recorded_and_plain(tmp_path, library, export):
    if not find_spec(library):
        pytest.skip(f"needs {library}")
    recorded = record(tmp_path, SLOW_MODEL + export).done.stdout
    assert recorded == python("train.py", cwd=tmp_path).stdout
    assert recorded.lower().count("tanh") >= 10

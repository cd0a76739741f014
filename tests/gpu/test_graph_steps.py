"""A replay of a CUDA graph counts as the steps that were captured in it."""

import pytest

from memviewer.store import open_run
from tests.support.gpu import run_on_gpu

pytestmark = pytest.mark.emulated

LOOPS = """
    import torch
    from recorder import Recorder

    model = torch.nn.Linear(8, 8).cuda()
    optimizer = torch.optim.Adam(model.parameters(), capturable=True)
    batch = torch.ones(4, 8, device="cuda")

    def update():
        optimizer.zero_grad()
        model(batch).sum().backward()
        optimizer.step()

    def captured(work):
        with torch.cuda.stream(torch.cuda.Stream()):
            for _ in range(3):
                work()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            work()
        return graph

    def training():
        graph = captured(update)
        for _ in range(20):
            graph.replay()

    def inference():
        graph = captured(lambda: model(batch))
        for _ in range(20):
            graph.replay()

    def bare():
        graph = captured(lambda: batch * 2)
        for _ in range(20):
            graph.replay()

    def rollouts():
        policy = captured(lambda: model(batch).detach())
        for _ in range(20):
            for _ in range(5):
                policy.replay()
            update()

    for loop in (training, inference, bare, rollouts):
        with Recorder(loop.__name__ + ".h5"):
            loop()
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    run_on_gpu(folder := tmp_path_factory.mktemp("graphs"), LOOPS)
    return folder


@pytest.mark.parametrize(
    ("name", "steps", "source"),
    [
        ("training", 3 + 20, "optimizer"),
        ("inference", 3 + 20, "model"),
        ("bare", 20, "graph"),
        ("rollouts", 20, "optimizer"),
    ],
)
def test_replays_count_as_the_same_loop_would_without_graphs(folder, name, steps, source):
    with open_run(str(folder / f"{name}.h5")) as run:
        assert [(process.steps, process.step_source) for process in run.processes()] == [(steps, source)]

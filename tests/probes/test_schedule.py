"""Which processes get deep samples."""

import pytest

from memviewer.store import open_run
from tests.support.cli import record

EPOCHS = """
    import torch

    class Items(torch.utils.data.Dataset):
        def __init__(self, length, size):
            self.length, self.size, self.kept = length, size, []
        def __len__(self):
            return self.length
        def __getitem__(self, index):
            self.kept.append(bytearray(self.size))
            return torch.ones(4)

    model = torch.nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for data in [Items(2, 0)] * 12 + [Items(150, 200_000)]:
        for batch in torch.utils.data.DataLoader(data, num_workers=1, multiprocessing_context="fork"):
            model(batch).sum().backward()
            optimizer.step()
"""


@pytest.mark.full
def test_late_workers_are_left_alone_unless_they_grow(tmp_path):
    recording = record(tmp_path, EPOCHS)
    with open_run(str(recording.path)) as run:
        workers = [one for one in run.processes() if one.name == "DataLoader worker"]
        counts = [len(run.table("samples", one.index)) for one in sorted(workers, key=lambda one: one.began)]
    assert [count > 0 for count in counts] == [True] * 8 + [False] * 4 + [True]
    (leak,) = recording.leaks
    assert "kept[*]" in leak["holder"] and leak["bytes_per_step"] == pytest.approx(200_000, rel=0.1)

"""Deaths for want of GPU memory are reported once, whether or not the allocator's observer saw them."""

import json

import pytest

from tests.support.cli import memviewer
from tests.support.gpu import MIB, record_on_gpu, torch_is_at_least

pytestmark = pytest.mark.emulated

TOO_MUCH = """
    import torch
    kept = torch.empty(200 << 20, dtype=torch.uint8, device="cuda")
    large = torch.empty(1900 << 20, dtype=torch.uint8, device="cuda")
"""


@pytest.mark.parametrize("settings", ["", "throw_on_cudamalloc_oom:True"])
def test_a_failed_request_is_one_finding_with_its_size_and_line(tmp_path, settings):
    if settings and not torch_is_at_least("2.13"):
        pytest.skip("this torch may not have the setting")
    recording = record_on_gpu(tmp_path, TOO_MUCH, code=1, env={"PYTORCH_CUDA_ALLOC_CONF": settings})
    (finding,) = (finding for finding in recording.findings if finding["kind"] == "oom")
    assert recording.report["ended"] == "oom" and finding["bytes"] == pytest.approx(1900 * MIB, rel=0.01)
    assert finding["sites"][0]["line"] == recording.line("large =")
    assert "memviewer run" not in finding["fix"]
    told = json.loads(memviewer("explain", "-", "--json", input=recording.done.stderr).stdout)
    assert told["requested_bytes"] == pytest.approx(1900 * MIB, rel=0.01)
    assert settings or told["cause"] == "request"


@pytest.mark.full
def test_a_parent_that_passes_on_a_ranks_error_adds_no_finding(tmp_path):
    script = """
        import torch
        def train(rank):
            torch.empty(3 << 30, dtype=torch.uint8, device="cuda")
        if __name__ == "__main__":
            torch.multiprocessing.spawn(train)
    """
    recording = record_on_gpu(tmp_path, script, code=1)
    (finding,) = (finding for finding in recording.findings if finding["kind"] == "oom")
    assert recording.report["ended"] == "oom" and finding["sites"][0]["line"] == recording.line("torch.empty")
    assert "caught" not in finding["summary"]

import json
import random
import subprocess
import textwrap

import pytest

from memviewer.analysis.allocator.explanation import explain
from memviewer.analysis.allocator.messages import LONGEST
from memviewer.common.errors import MemviewerError
from tests.support.cli import MEMVIEWER, environment, memviewer, refusal

MIB, GIB = 1 << 20, 1 << 30
START = "CUDA out of memory. Tried to allocate "
OLD = (
    START + "530.00 MiB (GPU 0; 4.00 GiB total capacity; 2.32 GiB already allocated; "
    "518.99 MiB free; 9.51 MiB cached)"
)
_FIGURES = "2.00 GiB (GPU 1; 16.00 GiB total capacity; 10.00 GiB already allocated; 1.00 GiB free; "
_RESERVED = _FIGURES + "{}14.00 GiB reserved in total by PyTorch)"
_MODERN = (
    "2.00 GiB. GPU 1 has a total {} of 16.00 GiB of which 1.00 GiB is free. {}Of the allocated memory "
    "10.00 GiB is allocated by PyTorch, {}and 4.00 GiB is reserved by PyTorch but unallocated. If reserved "
    "but unallocated memory is large try setting PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True."
)
_THIS = "Including non-PyTorch memory, this process has {} GiB memory in use. "
GENERATIONS = {
    "1.0": _FIGURES + "4.00 GiB cached)",
    "1.4": _RESERVED.format(""),
    "1.8 with a fraction": _RESERVED.format("15.00 GiB allowed; "),
    "1.10": _RESERVED.format("") + " If reserved memory is >> allocated memory try setting max_split_size_mb",
    "2.1": _MODERN.format("capacty", _THIS.format("15.00"), ""),
    "2.2 in a container": _MODERN.format("capacity", "Process 31337 has 15.00 GiB memory in use. ", ""),
    "2.2 on Windows": _MODERN.format("capacity", _THIS.format("17179869184.00"), ""),
    "2.4": _MODERN.format("capacity", "", "with 22.00 MiB allocated in private pools (e.g., CUDA Graphs), "),
}
DRESSINGS = {
    "plain": lambda text: text,
    "in a traceback": lambda text: (
        f'Traceback:\n  File "a.py", line 3\ntorch.OutOfMemoryError: {text}\nepoch 3 done'
    ),
    "wrapped": lambda text: textwrap.fill(text, 37).replace("\n", "\r\n"),
    "cut inside words": lambda text: "\n".join(text[at : at + 23] for at in range(0, len(text), 23)),
    "from a rank": lambda text: textwrap.indent(textwrap.fill(text, 50), "[rank1]: "),
    "quoted in an e-mail": lambda text: textwrap.indent(textwrap.fill(text, 50), "> "),
    "from pytest": lambda text: textwrap.indent(textwrap.fill(text, 50), "E       "),
    "coloured in a box": lambda text: "\n".join(
        f"│ \x1b[1;31m{line}\x1b[0m │" for line in textwrap.wrap(text, 44)
    ),
    "in a json log": lambda text: json.dumps({"error": textwrap.fill(text, 60)}),
    "with hard spaces": lambda text: text.replace(" ", "\xa0"),
}


def figures(told):
    return told.requested_bytes, told.capacity_bytes, told.allocated_bytes, told.cached_bytes, told.free_bytes


@pytest.mark.parametrize("generation", GENERATIONS)
def test_every_wording_gives_the_same_figures_however_it_is_pasted(generation):
    for name, dress in DRESSINGS.items():
        told = explain(dress(START + GENERATIONS[generation]))
        assert figures(told) == (2 * GIB, 16 * GIB, 10 * GIB, 4 * GIB, GIB), name
        assert (told.device, told.outside_bytes, told.cause) == ("cuda:1", GIB, "fragmentation"), name
        assert not told.other_processes_bytes


def test_memory_outside_pytorch_is_told_from_fragmentation():
    text, document = (
        memviewer("explain", OLD).stdout,
        json.loads(memviewer("explain", "-", "--json", input=OLD).stdout),
    )
    assert "About 1.16 GiB is held outside PyTorch" in text and "Fragmentation is not the cause" in text
    assert document["outside_bytes"] == pytest.approx(4 * GIB - 2.32 * GIB - 518.99 * MIB - 9.51 * MIB, abs=2)
    assert document["cached_bytes"] == round(9.51 * MIB) and document["summary"] in text


def test_a_log_saved_by_powershell_is_read():
    done = subprocess.run(
        [*MEMVIEWER, "explain", "-"], input=OLD.encode("utf-16"), capture_output=True, env=environment()
    )
    assert b"1.16 GiB" in done.stdout


def test_another_process_is_blamed_when_it_holds_the_memory():
    told = explain(
        f"{START}20.00 MiB. GPU 0 has a total capacity of 24.00 GiB of which 3 bytes is free. "
        "Process 7 has 21.00 GiB memory in use. Process 9 has 3.00 GiB memory in use. "
        "Of the allocated memory 2.50 GiB is allocated by PyTorch, "
        "and 10.00 MiB is reserved by PyTorch but unallocated."
    )
    assert (told.cause, told.other_processes_bytes, told.free_bytes) == ("other-process", 21 * GIB, 3)
    assert "1 to 10 MiB" in told.summary


def test_the_async_backend_leaves_the_cache_unknown():
    told = explain(
        "Allocation on device 0 would exceed allowed memory. (out of memory)\n"
        "Currently allocated     : 7.00 GiB\n"
        "Requested               : 512.00 MiB\nDevice limit            : 8.00 GiB\n"
        "Free (according to CUDA): 0 bytes\n"
        "PyTorch limit (set by user-supplied memory fraction)\n                        : 17179869184.00 GiB"
    )
    assert figures(told) == (512 * MIB, 8 * GIB, 7 * GIB, None, 0) and told.outside_bytes is None


@pytest.mark.parametrize(
    ("text", "cause", "words"),
    [
        ("RuntimeError: cuda runtime error (2) : out of memory at THCStorage.cu:58", "unknown", "no figures"),
        ("RuntimeError: CUDA error: out of memory", "unknown", "not from PyTorch's allocator"),
        ("CUBLAS_STATUS_ALLOC_FAILED when calling cublasCreate", "outside", "cuBLAS"),
        (START + "64.00 MiB. GPU \x01", "unknown", "cut off"),
        (START + "more than 1EB memory.", "request", "corrupt"),
        (OLD.replace("530.00 MiB", "90.00 GiB").replace("CUDA", "HIP"), "request", "whole device"),
        (OLD.replace("2.32", "17.20"), "tensors", "spilled into system memory"),
        (OLD.replace("2.32", "3.20"), "tensors", "cannot tell whether"),
    ],
)
def test_a_message_says_no_more_than_it_can(text, cause, words):
    told = explain(text)
    assert told.cause == cause and words in told.summary


def modern(request, free, allocated, more="", capacity="2.00 GiB"):
    return (
        f"{START}{request}. GPU 0 has a total capacity of {capacity} of which {free} is free. {more}Of the "
        f"allocated memory {allocated} is allocated by PyTorch, and 0 bytes is reserved by PyTorch but "
        "unallocated."
    )


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (modern("1.90 GiB", "1.61 GiB", "96.00 MiB"), "request"),  # 300 MiB outside leave 1.71 GiB
        (modern("1.70 GiB", "1.61 GiB", "96.00 MiB"), "tensors"),
        (modern("1.20 GiB", "1.61 GiB", "96.00 MiB", "1024.00 MiB allowed; "), "request"),
        (modern("4.00 GiB", "2.00 GiB", "1.00 GiB", capacity="24.00 GiB"), "outside"),
    ],
)
def test_a_request_that_could_never_fit_is_the_cause_unless_others_fill_the_device(text, cause):
    told = explain(text)
    assert told.cause == cause and ("every tensor freed" in told.summary) == (cause == "request")


@pytest.mark.parametrize("text", ["", "RuntimeError: CUDA error: an illegal memory access was encountered"])
def test_other_text_is_refused(text):
    assert "not an out-of-memory message" in refusal("explain", text)


def test_text_past_the_limit_is_refused():
    with pytest.raises(MemviewerError, match="limit of 16 MiB"):
        explain("x" * (LONGEST + 1))


def test_a_damaged_message_gives_an_error_or_figures_and_a_cut_one_no_wrong_figure():
    dice = random.Random(7)
    for text in (START + rest for rest in GENERATIONS.values()):
        whole = figures(explain(text))
        for length in range(len(START), len(text)):
            assert all(
                part in (None, right)
                for part, right in zip(figures(explain(text[:length])), whole, strict=True)
            )
        for _ in range(200):
            at = dice.randrange(len(text))
            damaged = (
                text[:at]
                + dice.choice(["", "9" * 400, ".", "\0", "-", "0 bytes", "٣", text[:at]])
                + text[at + dice.randrange(9) :]
            )
            try:
                told = explain(damaged)
            except MemviewerError:
                continue
            assert told.summary and all(size is None or 0 <= size < 1 << 64 for _, size in told.figures)

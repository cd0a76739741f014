"""Recognise an out-of-memory error, from any source, in an exception's message or in a whole log."""

from __future__ import annotations

import re
from bisect import bisect_right
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import accumulate
from typing import NamedTuple

DEVICE, RAM, SHARED, ON_CHIP, UNSTATED = "device", "ram", "shared", "on-chip", "unstated"
MEMORIES = {
    **dict.fromkeys(("cuda", "hip", "xpu", "mps", "nvml", "driver", "gpu-library"), DEVICE),
    **dict.fromkeys(("cublas", "cudnn", "cufft", "nccl", "triton"), DEVICE),
    **dict.fromkeys(("cpu", "numpy", "python", "native", "system", "mapping", "page-file"), RAM),
    **dict.fromkeys(("worker", "sigkill", "slurm", "oom-killer", "ray"), RAM),
    "shared-memory": SHARED,
    "triton-kernel": ON_CHIP,
    "other": UNSTATED,
}
"""The sources of errors, and the memory that each one ran out of."""

# Wordings are matched in lower case and with all white space removed, so that it does not matter where
# a terminal or an e-mail wrapped the lines. They are long enough not to occur in other text.
_SPECIFIC = (
    ("cuda", r"cudaoutofmemory\.?(?:triedtoallocate|allocationwaspreemptivelyrejected)"),
    ("cuda", r"allocationondevice\d{1,4}wouldexceedallowedmemory"),
    ("hip", r"hipoutofmemory\.?(?:triedtoallocate|allocationwaspreemptivelyrejected)"),
    ("xpu", r"xpuoutofmemory[.,]?(?:triedtoallocate|pleaseuse)"),
    ("xpu", r"cannotallocatememoryblockwithsizelargerthan4gb"),
    ("xpu", r"allocationisoutofdevicememory"),
    ("xpu", r"result_error_out_of_device_memory"),
    ("mps", r"mpsbackendoutofmemory"),
    ("mps", r"invalidbuffersize:[\d.]{1,20}[gt]i?b"),
    ("mps", r"commandbuffercallbackerroroutofmemory"),
    ("nvml", r"nvml_success==.{1,120}?internalassertfailedat.{0,200}cudacachingallocator"),
    ("driver", r"cuda(?:runtime|driver)?error(?:\(2\)|2)?:?outofmemory"),
    ("driver", r"cuda(?:errormemoryallocation|_error_out_of_memory)"),
    ("driver", r"hip(?:runtime)?error(?:\(\d{1,4}\))?:?outofmemory"),
    ("cublas", r"blas_status_(?:alloc_failed|memory_error)"),
    ("cudnn", r"cudnn_status_(?:alloc|internal_error_device_allocation)_failed"),
    ("cudnn", r"miopenstatusallocfailed"),
    ("cufft", r"fft_alloc_failed"),
    ("nccl", r"failure\d{0,2}:?'outofmemory'"),
    ("nccl", r"failedtocuda[cm]alloc"),
    ("triton", r"tritonerror\[(?:cuda|hip)\]:(?:code:2,messs?age:)?outofmemory"),
    ("gpu-library", r"(?:solver|sparse|rand)_status_alloc(?:ation)?_failed"),
    ("gpu-library", r"outofmemoryallocating[\d,]{1,30}bytes\(allocatedsofar"),  # CuPy
    ("gpu-library", r"resource_exhausted:outofmemory"),  # JAX
    ("gpu-library", r"oomwhenallocatingtensor"),  # TensorFlow
    ("gpu-library", r"erroroutofmemoryatline\d"),  # bitsandbytes
    ("triton-kernel", r"outofresource:(?:sharedmemory|tensormemory|triton_\w{0,200}?required:)"),
    ("cpu", r"defaultcpuallocator:(?:can.?.?tallocate|notenough)memory"),
    ("cpu", r"torch:notenoughmemory:youtriedto"),
    ("cpu", r"posix_memalign\(&data,galignment,nbytes\)==0\.12vs0"),
    ("numpy", r"unabletoallocate(?:[\d.e+]{1,20}(?:[kmgtpe]ib|bytes)foran)?arraywithshape"),
    ("native", r"std::bad_alloc"),
    ("native", r"error:badallocation"),
    ("native", r"arrowmemoryerror:"),
    ("native", r"(?:_host_allocation_failed|_error_out_of_host_memory)"),
    ("native", r"failedtocudahostalloc"),
    ("system", r"\[errno12\]"),
    ("system", r"cannotallocatememory\(oserror12\)"),
    ("mapping", r"unabletommap\d{1,20}bytesfromfile.{0,300}?cannotallocatememory"),
    ("mapping", r"unabletommapmemory:youtriedto"),
    ("page-file", r"pagingfileistoosmall"),
    ("page-file", r"(?:winerror|oserror)1455(?!\d)"),
    ("page-file", r"sharedfilemapping.{0,100}?errorcode:<?1455"),
    ("shared-memory", r"unabletowritetofile</torch_\w{1,60}>"),
    ("shared-memory", r"unabletoallocatesharedmemory\(shm\)"),
    ("shared-memory", r"whilecreatingsharedmemorysegment/dev/shm/nccl"),
    ("shared-memory", r"/dev/shm/\S{0,120}?nospaceleftondevice"),
    ("shared-memory", r"nospaceleftondevice:'/dev/shm/"),
    ("slurm", r"detected\d{1,9}oom[-_]killevent"),
    ("slurm", r"srun:error:.{0,200}?tasks?[\d,-]{1,200}:outofmemory"),
    ("slurm", r"exceededmemorylimit\(\d{1,20}>\d{1,20}\),beingkilled"),
    ("slurm", r"error:exceededjobmemorylimit(?!atsomepoint)"),
    ("oom-killer", r"outofmemory:kill(?:ed)?process\d"),
    ("oom-killer", r"(?:reason:\"?oomkilled|oomkilled\"?[:=]true)"),
    ("ray", r"killedduetothenoderunninglowonmemory|killedduetomemorypressure"),
    ("ray", r"rayoutofmemoryerror:"),
    ("other", r"noexecutablebatchsizefound,reachedzero"),  # Accelerate, after halving it at each failure
)
# These say little, and are also parts of the ones above. They count when none of those is found.
_VAGUE = (("cuda", r"triedtoallocate\d{1,20}\.\d\d[kmg]ib"),)
# These are most often caused by memory, but not always.
_PROBABLE = (
    ("worker", r"dataloaderworker\(pid\d{1,10}\)iskilledbysignal:killed"),
    ("shared-memory", r"dataloaderworker\(pid\d{1,10}\)iskilledbysignal:buserror"),
    ("shared-memory", r"unexpectedbuserrorencounteredinworker"),
    ("cublas", r"cublas_status_not_initializedwhencallingcublascreate"),
    ("cudnn", r"unabletofindavalidcudnnalgorithm"),
)
# SIGKILL as a launcher reports it. A launcher also kills the other ranks when one has failed.
_KILLS = (
    ("sigkill", r"signal9\(sigkill\)receivedbypid"),
    ("sigkill", r"terminatedwithsignalsigkill"),
    ("sigkill", r"failed\(exitcode:-9\)"),
)
_SPECIFIC_LEVEL, _VAGUE_LEVEL, _PROBABLE_LEVEL, _KILL_LEVEL = range(4)

# Short wordings could be part of any sentence, so they must be the whole message on a line of their own.
_OPENS = r"(?:^|[:\])] )"
_LINES = (
    (_SPECIFIC_LEVEL, "python", rf"{_OPENS}(?:builtins\.)?memoryerror(?::|$)|caught memoryerror in "),
    (_VAGUE_LEVEL, "other", r"error: (?:out of|not enough|cannot allocate) memory(?:[.!]? ?$|\. )"),
    (_VAGUE_LEVEL, "cuda", rf"{_OPENS}(?:torch\.(?:cuda\.)?)?outofmemoryerror(?::|$)"),
    (_VAGUE_LEVEL, "cuda", rf"{_OPENS}allocation on device(?: \d+)?$"),
    *((_VAGUE_LEVEL, name, rf"{_OPENS}{name} out of memory(?:[.!]|$)") for name in ("cuda", "hip", "xpu")),
    (_KILL_LEVEL, "sigkill", r"^killed(?:: 9)?$|: line \d+: \d+ killed\b|: tasks? [\d,-]+: killed$"),
)
_IN_EVERY_LINE = "memoryerror|outofmemory|enoughmemory|allocatememory|killed|allocationon"
"""Without white space. Looking for it first makes a long log quick to read."""
_MOST_LINES, _LONGEST_LINE = 5000, 2000

# What terminals, loggers, pytest and e-mail put into a wrapped message.
_DECORATION = (
    r"(?m)\x1b\[[0-9;]{0,30}[a-z]|[\u2500-\u257f|*`]"
    r"|^[ \t]{0,80}(?:\[(?!errno|winerror)\w{1,20}\]:?|\d{1,5}:(?= )|e(?=  )|[>#]{1,9})"
)
_MESSAGE_LENGTH = 6000
_MOST_OF_A_WORDING = 20


class Match(NamedTuple):
    source: str
    """A key of `MEMORIES`."""
    probable: bool
    """The error has other causes too."""
    text: str
    """From the wording up to the next one, in lower case and without white space."""

    @property
    def memory(self) -> str:
        return MEMORIES[self.source]


def classify(text: str) -> list[Match]:
    """The out-of-memory errors in a text, in their order. Only the most definite kind found is returned."""
    plain = re.sub(_DECORATION, "", re.sub(r"\\[nr]", "\n", text.lower()))
    lines = list(_without_source_code(filter(None, plain.splitlines())))
    pieces = ["".join(line.split()) for line in lines]
    packed = "".join(pieces)
    found = [
        (level, match.start(), source)
        for level, wordings in enumerate((_SPECIFIC, _VAGUE, _PROBABLE, _KILLS))
        for source, pattern in wordings
        for match in deque(re.finditer(pattern, packed), _MOST_OF_A_WORDING)
    ]
    offsets = list(accumulate(map(len, pieces), initial=0))
    hints = deque(re.finditer(_IN_EVERY_LINE, packed), _MOST_LINES)
    for number in {bisect_right(offsets, hint.start()) - 1 for hint in hints}:
        words = " ".join(lines[number][:_LONGEST_LINE].split())
        for level, source, pattern in _LINES:
            if short := re.search(pattern, words):
                found.append((level, offsets[number] + len(words[: short.start()].replace(" ", "")), source))
    best = min((level for level, _, _ in found), default=0)
    starts = sorted({(start, source) for level, start, source in found if level == best})
    starts = starts[-len(_SPECIFIC) * _MOST_OF_A_WORDING :]
    ends = [*(start for start, _ in starts[1:]), len(packed)]
    return [
        Match(source, best >= _PROBABLE_LEVEL, packed[start : min(end, start + _MESSAGE_LENGTH)])
        for (start, source), end in zip(starts, ends, strict=False)
    ]


def _without_source_code(lines: Iterable[str]) -> Iterator[str]:
    """A traceback quotes code under each `File` line, and code that handles these errors names them."""
    column = -1
    for line in lines:
        if column < 0 or line[column : column + 2] != "  ":
            column = line.find('file "') if '", line ' in line else -1
            yield line

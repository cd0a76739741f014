"""Tables about processes and what happened to them over time."""

from .schema import PROCESS, STEP, TIME, TextEnum, table

LONGEST_SOURCE_LINE = 400
TENSORS_OUTSIDE_MALLOC = "tensors_outside_malloc"
"""A key of `info`, in a process whose `heap_bytes` leave out its CPU tensors."""


class Ending(TextEnum):
    """How a process ended. A value from a later release reads as unknown."""

    EXIT = "exit"
    EXCEPTION = "exception"
    OOM = "oom"
    KILLED = "killed"
    RUNNING = "running"
    UNKNOWN = "unknown"

    @classmethod
    def _missing_(cls, value: object) -> "Ending":
        return cls.UNKNOWN


TABLES = (
    table(
        "info",
        "Facts such as the command and versions. The last row of a key counts; process -1 is the run.",
        PROCESS,
        ("key", "text", "`command`, `cwd`, `host`, `python`, `torch`, `cores`, `like_runs`, `env.RANK`, ..."),
        ("value", "text", "Its value."),
    ),
    table(
        "processes",
        "The recorded processes. The last row of a process counts.",
        PROCESS,
        ("time", "f8", "When its recording began."),
        ("pid", "i8", "Its process id."),
        ("parent_pid", "i8", "Its parent's."),
        ("role", "text", "`main` or `child`."),
        ("start", "text", "How it came to be: `exec` or `fork`."),
        ("name", "text", "`DataLoader worker`, or the name that multiprocessing gave it."),
        ("rank", "i4", "Its rank in a distributed run."),
    ),
    table(
        "endings",
        "How processes ended. A process and whoever watched it from outside may each add a row.",
        PROCESS,
        TIME,
        ("how", "text", "`exit`, `exception`, `oom`, `killed` or `unknown`."),
        ("code", "i4", "Exit code."),
        ("signal", "i4", "The signal that killed it."),
        (
            "detail",
            "text",
            "The exception's type and message without its values, then those of a memory error behind it.",
        ),
        ("source", "text", "For a memory error: what raised it, as `source` in `explain --json`."),
        ("stack", "stack", "Where the exception was raised."),
    ),
    table(
        "step_sources",
        "What marks a process's steps. When a better source appears the count starts again, and "
        "every row of the process from before the last such `time` belongs to step 0.",
        PROCESS,
        TIME,
        (
            "source",
            "text",
            "`explicit`, `optimizer`, `batch`, `backward`, `model` or `graph`.",
        ),
    ),
    table(
        "steps",
        "Counters at the end of each step, and on a timer while no step arrives. Costly counters are "
        "read less often on fast steps and are unknown in between.",
        PROCESS,
        STEP,
        TIME,
        ("duration", "f4", "Seconds that the step took, deep samples aside. Unknown in a timer's row."),
        ("rss", "i8", "Resident bytes."),
        ("data_bytes", "i8", "Private writable address space, touched or not, less the logs of traces."),
        ("heap_bytes", "i8", "Bytes in use from malloc."),
        ("heap_free_bytes", "i8", "Bytes that malloc holds free."),
        ("tensor_bytes", "i8", "Live bytes from torch's CPU allocator; an estimate after a late start."),
        ("tensor_peak_bytes", "i8", "Their peak since the row before."),
        ("own_bytes", "i8", "The part of `heap_bytes` that deep samples left behind."),
        key=("process",),
    ),
    table(
        "modes",
        "Modes of torch that keep memory while they are on, read at the ends of ever fewer steps.",
        PROCESS,
        STEP,
        TIME,
        ("autocast", "i1", "1 inside `torch.autocast` with its cache enabled."),
        ("profiler", "i1", "1 while a profiler records."),
    ),
    table(
        "watch",
        "Processes as seen from outside, on a timer.",
        PROCESS,
        STEP,
        TIME,
        ("rss", "i8", "Resident bytes."),
        ("private_bytes", "i8", "Resident bytes shared with no other process."),
        ("swap_bytes", "i8", "Bytes swapped out."),
        ("available_bytes", "i8", "Bytes left to the machine or its cgroup, whichever is less."),
        ("limit_bytes", "i8", "The size of the machine or the cgroup's limit, whichever is less."),
        ("cpu_seconds", "f8", "CPU time used so far."),
        ("wait_seconds", "f8", "Time that its main thread has waited for a core so far."),
        ("threads", "i4", "Threads."),
        key=("process",),
    ),
    table(
        "metrics",
        "Numbers passed to `Recorder.step`.",
        PROCESS,
        ("name", "text", "The keyword."),
        STEP,
        TIME,
        ("value", "f8", "The number."),
        key=("process", "name"),
    ),
    table(
        "phases",
        "Entries to and exits from `Recorder.phase`. Phases may nest.",
        PROCESS,
        STEP,
        TIME,
        ("name", "text", "The phase."),
        ("begins", "i1", "1 on entry, 0 on exit."),
    ),
    table(
        "collections",
        "Runs of Python's cyclic collector that freed tensor memory.",
        PROCESS,
        STEP,
        TIME,
        ("freed_bytes", "i8", "Tensor bytes freed."),
        ("device", "text", "Where they were. Unknown means `cpu`."),
    ),
    table(
        "stack_samples",
        "Where the main thread was, looked at a few times a second.",
        PROCESS,
        STEP,
        TIME,
        ("stack", "stack", "The stack."),
        ("count", "i4", "Times that it was seen since the rows before."),
    ),
    table(
        "native_sites",
        "With `--native`: what was allocated in a window of the run and not freed by its end, by stack.",
        PROCESS,
        STEP,
        TIME,
        ("since_step", "i8", "The step count when the window began."),
        ("since_time", "f8", "The time when it began."),
        ("stack", "stack", "The Python stack of the allocations. Only the largest are listed."),
        ("bytes", "i8", "Their size."),
    ),
    table(
        "gaps",
        "What could not be recorded.",
        PROCESS,
        STEP,
        TIME,
        ("probe", "text", "The source that is missing from here on."),
        ("reason", "text", "Why."),
    ),
    table(
        "sources",
        "The source lines that findings may cite, and a few lines around each.",
        ("file", "text", "Source file."),
        ("line", "i4", "Line number."),
        ("text", "text", "The line, without comments and most strings. A later row for it replaces this."),
        ("modified", "i8", "When the file was last changed, in Unix nanoseconds."),
    ),
)

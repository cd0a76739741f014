"""Fuzz the journal's frames and the decoding of its records. Needs atheris.

    python -m tests.fuzz.fuzz_journal -max_total_time=60

The options are libFuzzer's. A failing input is saved as `crash-*`; pass that file to run it again.
"""

import struct
import sys
import tempfile
import warnings
from pathlib import Path

BREAK = b"\n--\n"
"""Between the records of an input. Each gets a valid frame, since no fuzzer would guess a checksum."""


def check(data):
    """Whatever follows a whole record, that record is read, and so is every table of the result."""
    from memviewer.store.core.run import Run
    from recorder.format import TABLES
    from recorder.journal import framing
    from recorder.storage.replay import Replay

    *bodies, raw = data.split(BREAK)
    first = framing.record(framing.ROWS, {"tables": {"steps": [{"step": 1, "rss": 7}]}})
    with tempfile.TemporaryDirectory() as spool, warnings.catch_warnings():
        warnings.simplefilter("error")  # the writer's would reach the user's terminal
        Path(spool, "1-999999999.0").write_bytes(first + b"".join(map(framing.framed, bodies)) + raw)
        run = Run(Replay(None, [spool]), "fuzzed")
        assert run.tables.read("steps")[0]["rss"] == 7
        run.processes()
        for name, table in TABLES.items():
            for column, kind, _ in table.columns if run.tables.length(name) else ():
                if kind in ("text", "stack"):
                    list(map(getattr(run, kind), set(run.table(name)[column].tolist())))


def seeds():
    """The records of a real journal in all their forms, together and one by one."""
    from recorder.journal import Journal
    from recorder.journal.reading import split

    stack = (("a.py", 3, "f", True),)
    with tempfile.TemporaryDirectory() as spool:
        journal = Journal(spool, print)
        journal.packer("metrics", ["step", "value"], name="loss")(1, 0.5)
        journal.bulk("stack_samples", ["step", "stack"], struct.pack("<qI", 3, 0), [stack], count=5)
        journal.bulk("phases", ["step", "name"], struct.pack("<qI", 3, 0), texts=["eval"])
        journal.write({"stack_samples": [{"step": 2, "time": 1.5, "stack": stack}]})
        journal.write({"processes": [{"pid": 5, "role": "main"}], "step_sources": [{"time": 1e9}]})
        journal.write({"devices": [{"device": "cuda:0", "uuid": "x"}], "gaps": [{"probe": "journal"}]})
        journal.write({"steps": [{"step": 2, "duration": 0.1}], "endings": [{"how": "exit", "code": 0}]})
        journal.close()
        (whole,) = (path.read_bytes() for path in Path(spool).iterdir())
    bodies, _ = split(whole)
    return [whole, BREAK.join([*bodies, b""]), *(body + BREAK for body in bodies)]


WORDS = [
    "null",
    "true",
    "NaN",
    "Infinity",
    "-1",
    "1e999",
    "9" * 20,
    "[]",
    "{}",
    "[[]]",
    "\\\\ud800",
    "\\\\u0000",
]
"""For libFuzzer's dictionary: values that JSON allows and a table may not."""


def fuzz(check, seeds):
    import atheris

    with tempfile.TemporaryDirectory() as folder:
        (corpus := Path(folder, "corpus")).mkdir()
        for number, seed in enumerate(seeds):
            (corpus / str(number)).write_bytes(seed)
        Path(folder, "words").write_text("".join(f'"{word}"\n' for word in WORDS))
        given = any(not word.startswith("-") for word in sys.argv[1:])
        atheris.Setup(
            [*sys.argv, "-timeout=5", f"-dict={folder}/words", *([] if given else [str(corpus)])], check
        )
        atheris.Fuzz()


def main():
    import atheris

    sys.path.insert(0, str(Path(__file__).resolve().parents[2]))
    with atheris.instrument_imports(include=["recorder"], enable_loader_override=False):
        import recorder.storage.replay  # noqa: F401
    fuzz(check, seeds())


if __name__ == "__main__":
    main()

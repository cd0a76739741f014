"""Fuzz the out-of-memory message parser. Needs atheris.

    python -m tests.fuzz.fuzz_messages -max_total_time=60

The options are libFuzzer's. A failing input is saved as `crash-*`; pass that file to run it again.
"""

import json
import sys
import tempfile
from dataclasses import asdict
from pathlib import Path


def check(data):
    from memviewer.analysis.allocator.explanation import explain
    from memviewer.common.errors import MemviewerError
    from recorder.system.endings import ending

    text = data.decode("utf-8", "replace")
    assert ending(RuntimeError(text))["how"] in ("oom", "exception")
    try:
        told = explain(text)
    except MemviewerError:
        return
    sizes = [value for key, value in asdict(told).items() if key.endswith("_bytes") and value is not None]
    assert told.summary and told.fix and all(0 <= size < 1 << 64 for size in sizes)
    assert "None" not in told.summary and "unknown" not in told.summary
    json.dumps(asdict(told), allow_nan=False)


def main():
    import atheris

    sys.path.insert(0, str(Path(__file__).resolve().parents[2]))
    with atheris.instrument_imports(include=["memviewer", "recorder"], enable_loader_override=False):
        import memviewer.analysis.allocator.explanation  # noqa: F401
    from tests.analysis.allocator.test_error_sources import MESSAGES, ORDINARY
    from tests.analysis.allocator.test_explain import GENERATIONS, START

    seeds = [*(text for _, text, _ in MESSAGES), *ORDINARY, *(START + text for text in GENERATIONS.values())]
    with tempfile.TemporaryDirectory() as corpus:
        for number, text in enumerate(seeds):
            Path(corpus, str(number)).write_text(text, encoding="utf-8")
        replays = any(not word.startswith("-") for word in sys.argv[1:])
        atheris.Setup([sys.argv[0], "-timeout=5", *sys.argv[1:], *[corpus] * (not replays)], check)
        atheris.Fuzz()


if __name__ == "__main__":
    main()

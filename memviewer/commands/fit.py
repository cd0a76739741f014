"""`memviewer fit`: the peak under another batch size, checkpointing, autocast or optimizer."""

from __future__ import annotations

import argparse
import sys
from contextlib import ExitStack

from memviewer.commands import sources
from memviewer.common.units import parse_bytes

EXAMPLES = """examples:
  memviewer fit run.h5                                    rank the changes by what they save
  memviewer fit run.h5 --batch-size 64 --memory 24GiB     would that fit, and what is the largest batch?
  memviewer fit run.h5 --checkpoint Block --precision bf16
  memviewer fit small.h5 large.h5 --batch-size 256        measure how the step follows the batch
"""
_LARGEST_COUNT = 1 << 31


def _count(text: str) -> int:
    if not text.isdecimal() or len(text) > 10 or not 0 < int(text) < _LARGEST_COUNT:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 to {_LARGEST_COUNT - 1:,}")
    return int(text)


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="SOURCE", help="a recording, or host:path")
    parser.add_argument("second", metavar="SECOND", nargs="?", help="the same program at another batch size")
    parser.add_argument("--batch-size", type=_count, metavar="N", help="use this batch size")
    parser.add_argument("--accumulate", action="store_true", help="sum the gradients of several batches")
    parser.add_argument(
        "--checkpoint",
        action="append",
        default=[],
        metavar="CLASS",
        help="checkpoint each module of this class",
    )
    parser.add_argument(
        "--precision", choices=("fp32", "bf16"), help="bf16 runs the forward pass under autocast"
    )
    parser.add_argument(
        "--optimizer",
        type=lambda name: name.lower().replace("adamw", "adam"),
        choices=("sgd", "momentum", "adam", "fused"),
        help="plain SGD, SGD with momentum, Adam or AdamW, or those with fused=True",
    )
    parser.add_argument(
        "--memory", metavar="SIZE", help="the device's memory, if not that of the recorded one"
    )
    parser.add_argument(
        "--recorded-batch-size", type=_count, metavar="N", help="where it is inferred wrongly"
    )
    parser.add_argument("--json", action="store_true", help="print JSON")
    sources.add_options(parser)


def execute(args: argparse.Namespace) -> int:
    from memviewer.analysis.fit import Changes, NotPredictable, Predictor
    from memviewer.reports.fit import Answer, fit_cards, fit_document
    from memviewer.reports.text_layout import write_cards

    memory = None if args.memory is None else parse_bytes(args.memory)
    classes = tuple(dict.fromkeys(args.checkpoint))
    changes = Changes(args.batch_size, args.accumulate, classes, args.precision == "bf16", args.optimizer)
    with ExitStack() as stack:
        run = stack.enter_context(sources.opened_one(args.source, args))
        second = args.second and stack.enter_context(sources.opened_one(args.second, args))
        with sources.progress("Predicting"):
            predictor = Predictor(run, second, args.recorded_batch_size, memory)
            if args.precision == "fp32" and predictor.recorded.main.uses_autocast:
                raise NotPredictable("the step ran under autocast, which cannot be undone; record it without")
            answer = Answer(predictor, changes)
            result = fit_document(answer) if args.json else list(fit_cards(answer))
    if isinstance(result, dict):
        from memviewer.reports.document import dumps

        print(dumps(result))
    else:
        write_cards([], result, sys.stdout)
    return 0

"""Choose the cause of a failed allocation. The first rule that applies decides."""

from __future__ import annotations

from typing import NamedTuple

from memviewer.analysis.allocator import causes
from memviewer.analysis.allocator.causes import Cause
from memviewer.analysis.allocator.failure import FIXED, Failure
from memviewer.analysis.allocator.holders import Share
from memviewer.analysis.allocator.suspects import guilty_leak
from memviewer.analysis.common.finding import Finding
from memviewer.common.units import format_bytes as size
from memviewer.store.core.holder_paths import lies_under, variable_name
from memviewer.store.core.run import Run

_FIXED_SHARE = 0.80
"""Of the tensors' bytes. Below it, a smaller batch still frees a useful part."""
_TRACEBACK_SHARE = 0.10
"""Of the allocated bytes."""
_SCALAR_BYTES = 8


class Blame(NamedTuple):
    cause: Cause
    reason: str
    fix: str
    holder: str | None = None
    leak: Finding | None = None


def blame(run: Run, failure: Failure, leaks: list[Finding]) -> Blame:
    leak = guilty_leak(run, failure, leaks)
    return (
        _other_process(failure, leak)
        or _impossible_request(failure)
        or _traceback(failure)
        or _leak(leak)
        or _kept_graphs(run, failure)
        or _unusable_cache(failure)
        or _outside(failure)
        or _fixed_cost(failure)
        or _tensors(failure)
    )


def _blame(cause: Cause, reason: str, first: str = "", holder: str | None = None) -> Blame:
    """`first` is advice to put before the cause's usual remedy."""
    return Blame(cause, reason, f"{first} {causes.REMEDIES[cause]}".strip(), holder)


def _needed(failure: Failure) -> int:
    return failure.shortfall + failure.missing_state


def _other_process(failure: Failure, leak: Finding | None) -> Blame | None:
    leaked, others = (leak and leak.bytes) or 0, failure.others or 0
    if not failure.usable or failure.capped:
        return None
    if others < max(causes.HOG_SHARE * failure.usable, _needed(failure), leaked):
        return None
    return _blame(
        Cause.OTHER_PROCESS, f"Other processes held {size(others)} of its {size(failure.capacity)}."
    )


def _impossible_request(failure: Failure) -> Blame | None:
    request = failure.request or 0
    if failure.capacity and request > failure.capacity:
        return _blame(Cause.REQUEST, f"That is more than the whole device ({size(failure.capacity)}).")
    if failure.reserved is None or failure.free is None or _outside(failure):
        return None
    most = failure.room + failure.reserved
    if request > most:
        return _blame(Cause.REQUEST, f"It would not fit with every tensor freed, which leaves {size(most)}.")
    return None


def _traceback(failure: Failure) -> Blame | None:
    least = max(failure.shortfall, _TRACEBACK_SHARE * (failure.allocated or 0))
    for share in failure.holders:
        if share.path.endswith(("__traceback__", "last_traceback")) and share.bytes >= least:
            reason = f"The traceback of an earlier error keeps {size(share.bytes)} of the failed call alive."
            return _blame(Cause.TRACEBACK, reason, holder=share.path)
    return None


def _leak(leak: Finding | None) -> Blame | None:
    if leak is None:
        return None
    reason = f"The cause is a leak: {size(leak.bytes)} have piled up"
    reason += f" since step {leak.since_step:,}" if leak.since_step else ""
    reason += f", held by {leak.holder}." if leak.holder else "."
    return _blame(Cause.LEAK, reason, leak.fix or "", leak.holder)._replace(leak=leak)


def _unusable_cache(failure: Failure) -> Blame | None:
    """The allocator had enough free memory, but could neither use it nor give it back."""
    if failure.cache is None:
        return None
    releasable, stranded, private = failure.cache

    def would_do(free: int) -> bool:
        return causes.is_fragmented(_needed(failure), free, failure.reserved or 0)

    # Before any other failure the allocator empties its cache, so that nothing releasable is left.
    if would_do(releasable):
        reason = (
            f"{size(releasable)} were cached and unused, but the allocator does not give memory back during "
            "a CUDA graph capture or inside use_mem_pool()."
        )
        return _blame(Cause.GRAPH_CAPTURE, reason)
    if would_do(private) and private >= stranded:
        reason = f"{size(private)} were free in private pools, which serve no ordinary request."
        return _blame(Cause.PRIVATE_POOLS, reason)
    if would_do(cached := releasable + stranded):
        reason = f"The cause is fragmentation: {size(cached)} were cached, but in pieces that did not fit."
        found = _blame(Cause.FRAGMENTATION, reason)
        return found._replace(fix=causes.fragmentation_fix(failure.expandable, failure.can_expand, found.fix))
    return None


def _outside(failure: Failure) -> Blame | None:
    beyond = failure.beyond or 0
    if not failure.usable or failure.capped or failure.in_optimizer:
        return None
    if beyond < max(causes.OUTSIDE_SHARE * failure.usable, _needed(failure)):
        return None
    whose = "by this process" if failure.others is not None else "by this process or by others"
    held = size(beyond - (failure.others or 0))
    return _blame(Cause.OUTSIDE, f"{held} were held outside the allocator, {whose}.")


def _fixed_cost(failure: Failure) -> Blame | None:
    allocated, missing = failure.allocated or 0, failure.missing_state
    fixed = sum(failure.usage[name] for name in FIXED)
    state = f"{size(fixed)} of parameters, gradients and optimizer state"
    if failure.in_optimizer and fixed + missing >= 0.5 * (allocated + missing) > 0:
        inside = f"inside {failure.optimizer or 'the optimizer'}.step(), when the activations were gone"
        reason = f"The cause is fixed cost. It failed {inside}: {state}"
        if missing:
            reason += f", and {size(missing)} of state not yet allocated, make {size(fixed + missing)}"
        else:
            reason += " leave no room for the update's temporaries"
        advice = "A smaller batch won't help."
        if any(frame.function.startswith("_multi_tensor_") for frame in failure.stack):
            advice += " Pass fused=True or foreach=False to the optimizer, which needs fewer temporaries."
        return _blame(Cause.FIXED_COST, reason + ".", advice)
    mostly = fixed >= _FIXED_SHARE * (allocated + (failure.request or 0))
    if fixed and (mostly or (failure.loading and fixed >= 0.5 * allocated)):
        reason = f"The cause is fixed cost: {state}, out of {size(allocated)} allocated."
        return _blame(Cause.FIXED_COST, reason, "A smaller batch won't help much.")
    return None


def _kept_graphs(run: Run, failure: Failure) -> Blame | None:
    """A variable holds the graphs of forward passes that are over, as a running total of losses does."""
    if not failure.holders or failure.in_backward:
        return None
    share = failure.holders[0]
    row = share.row
    if run.text(row["origin"]) != "user" or row["attached"] <= 0 or 2 * share.bytes < (failure.reserved or 0):
        return None
    samples = run.table("samples", failure.process)
    usual_nodes = samples["nodes"][run.is_text(samples["trigger"], "backward")].max(initial=0)
    losses = row["tensor_bytes"] <= _SCALAR_BYTES * row["tensors"]
    if not losses and not (row["nodes"] >= 2 * usual_nodes and row["attached"] > 2):
        return None
    name = variable_name(share.path)
    reason = (
        f"{name} keeps the autograd graphs of earlier forward passes alive: {size(share.bytes)} of the "
        f"{size(failure.allocated)} allocated."
    )
    if _feeds_loss(run, failure, share):
        fix = (
            f"Call backward more often, and clear {name} after it. Do not detach it: the loss is computed "
            "from it. To keep the size of an update, let the gradients of several backward calls add up."
        )
    else:
        how = ".item()" if losses else ".detach()"
        fix = (
            f"If no backward follows, as in validation, run this code under torch.no_grad(), or put {how} of "
            f"each value in {name}. If one does, call backward on each part as it is computed."
        )
    return Blame(Cause.RETAINED_GRAPH, reason, fix, share.path)


def _feeds_loss(run: Run, failure: Failure, share: Share) -> bool:
    rows = run.table("holders", failure.process)
    return any(lies_under(run.text(path), share.path) for path in set(rows["path"][rows["feeds_loss"] == 1]))


def _tensors(failure: Failure) -> Blame:
    """The tensors themselves did not fit, and most are not the model's."""
    usage, request, allocated = failure.usage, failure.request or 0, failure.allocated
    if allocated is None:
        return _blame(Cause.UNKNOWN, "The allocator's state at that moment is not known.")
    activations = usage["activation"]
    rest = max(allocated - sum(usage[name] for name in FIXED) - activations, 0)
    in_model = failure.in_forward or failure.in_backward
    holder = next((share.path for share in failure.holders if 2 * share.bytes >= allocated), None)
    not_cache = "Fragmentation is not the cause. " if failure.cache else ""
    if request > activations + rest and not in_model:
        reason = f"That is more than the {size(activations + rest)} of tensors that are not the model's."
        return _blame(Cause.REQUEST, reason)
    if activations + request * in_model >= rest and (activations or in_model):
        reason = f"{not_cache}Activations held {size(activations)} of the {size(allocated)} allocated"
        if failure.state and failure.state.guessed:
            reason += (
                ", going by their stacks. A snapshot cannot tell whether some are kept from earlier steps"
            )
        return _blame(Cause.ACTIVATIONS, reason + ".")
    if usage["other"] >= 0.5 * rest > 0:
        reason = f"{not_cache}Tensors that are no part of the model or its graph held {size(usage['other'])}"
        return _blame(Cause.TENSORS, f"{reason} of the {size(allocated)} allocated.", holder=holder)
    return _blame(Cause.UNKNOWN, f"{not_cache}{size(allocated)} were allocated, mostly by unknown lines.")

"""What a growing holder holds, in words, and a fix that leaves the gradients as they were meant."""

from __future__ import annotations

from memviewer.analysis.common.finding import Kind
from memviewer.analysis.leaks.evidence import storing_lines, variable
from memviewer.analysis.leaks.growth import Growth
from memviewer.analysis.leaks.history import Track
from memviewer.common.units import counted, format_bytes

_HOOKS = ("_backward_hooks", "_forward_hooks", "_forward_pre_hooks", "_post_accumulate_grad_hooks")
_MODULE_LISTS = ("ModuleList", "ModuleDict", "ParameterList", "ParameterDict", "Sequential")


def what(growth: Growth) -> str:
    last = growth.track.last
    tensors, size = counted(int(last["tensors"]), "tensor"), format_bytes(growth.size)
    if growth.track.origin == "grad-cycle":
        return (
            f"{size} in cycles from a tensor through its .grad and that gradient's graph, which gc cannot see"
        )
    if growth.kind == Kind.VIEW_PINS_STORAGE:
        used = format_bytes(max(growth.size - int(last["pinned_bytes"]), 0))
        return f"views of {used} keep alive the {size} that they were cut from"
    if growth.kind == Kind.RETAINED_GRAPH:
        parts = counted(int(last["nodes"]), "node")
        if growth.share("saved_bytes") > 0.05:
            parts += f" and {format_bytes(int(last['saved_bytes']))} of saved tensors"
        if not growth.gains_items:
            return f"one autograd graph that every step is chained on to: {parts}"
        return (
            f"autograd graphs kept alive by {counted(int(last['attached']), 'tensor')} with a grad_fn: "
            f"{parts}"
        )
    if growth.kind == Kind.TENSOR_ACCUMULATION:
        return (
            f"{tensors} that are never released: {size}"
            if last["tensors"] > 1
            else f"a tensor that keeps growing: {size}"
        )
    return f"Python objects that are never released: {size}"


def fix(growth: Growth, feeds_loss: bool | None) -> str:
    """`feeds_loss`: the loss is computed from tensors that it holds, so they must stay attached.

    None when that is not known.
    """
    name = variable(growth.track)
    if special := _by_holder(growth, name):
        return special
    if growth.kind == Kind.VIEW_PINS_STORAGE:
        how = ".copy()" if any(inner.type == "ndarray" for inner in growth.trail) else ".clone()"
        detach = " Add .detach() if no loss is computed from it." if growth.rate_of("attached") > 0 else ""
        return f"Store a {how} of the slice in {name}, so that the rest of its storage is freed.{detach}"
    if growth.kind == Kind.RETAINED_GRAPH:
        return _graph_fix(growth, name, feeds_loss)
    if growth.track.last["items"] < 0:
        return (
            f"{name} is built on its own past, step after step. Reset it, cut its link to what came before, "
            "or keep only its latest part."
        )
    bound = (
        "bound it with deque(maxlen=...)" if growth.track.type in ("list", "deque") else "evict old entries"
    )
    advice = f"Clear {name} once its content has been used, keep only the latest item, or {bound}."
    if owner := _filled_by_its_owner(growth.track):
        advice = f"{owner} keeps all that it is given. Call its reset() or clear(), or make it anew."
    elif growth.track.origin == "library" and growth.track.path.startswith("global"):
        advice = f"A library keeps them, in {name}. Close or unregister each one, or register only once."
    if growth.rate_of("attached") > 0 and feeds_loss is False:
        advice += " Its tensors still have a grad_fn: store them with .detach()."
    if growth.track.history.process.name == "DataLoader worker":
        advice += " Each worker has a copy of its own, so this must happen in the worker."
    return advice


def _filled_by_its_owner(track: Track) -> str | None:
    """The owner, where the user's source never names the container, as with a library's metric."""
    if track.parent is None or not track.name.startswith(".") or track.name.endswith("__"):
        return None
    lines = [track.history.run.source(frame.file).get(frame.line, "") for frame in storing_lines(track)]
    owner = variable(track.parent)
    through = lines and all(f"{owner.rpartition('.')[2]}." in t and track.name not in t for t in lines)
    return owner if through or (not lines and track.name.startswith("._")) else None


def _by_holder(growth: Growth, name: str) -> str | None:
    """For holders that have a repair of their own, whatever they hold."""
    track, paths = growth.track, " ".join(inner.path for inner in growth.trail)
    items = track.last["items"]
    if track.origin == "grad-cycle":
        return (
            "Use torch.autograd.grad(..., create_graph=True) instead of backward(create_graph=True), or "
            "set the tensor's .grad = None once you have used it."
        )
    if "__traceback__" in paths or "last_traceback" in paths:
        return (
            f"Keep str(error) in {name}, not the exception: its traceback holds every variable of the call "
            "that failed."
        )
    if track.path.endswith("Gcf.figs"):
        return "pyplot keeps every figure until it is closed. Call plt.close(figure) once it is saved."
    if track.name.endswith(_HOOKS):
        return (
            "A hook is registered again and again. Register it once, or call handle.remove() when it has run."
        )
    if "<cache>" in paths:
        return (
            f"Give the cache of {name} a maxsize, or call its cache_clear(). Tensors are cached by "
            "identity, not by value."
        )
    if track.path == "global Out":
        return "The notebook keeps each cell's result. End such cells with `;`, and run `%reset -f out`."
    if track.name == ".param_groups" or (track.name == ".state" and 0 < items <= track.last["bound"]):
        return (
            "The optimizer is given ever more parameters. Remove those that are done with, and their state."
        )
    if track.name == ".state" and track.last["bound"] > 0:
        return (
            f"{name} keeps the state of parameters that were replaced. Delete each one's entry as you "
            "replace it, or move the entry to the new parameter."
        )
    if track.type in _MODULE_LISTS:
        return f"{name} gains layers or parameters step after step. Make them once, in __init__."
    if track.name.startswith(" default "):
        return (
            f"The default of the argument {track.name.split()[-1]} is made once, and shared by all "
            "calls. Use None, or keep only its latest items."
        )
    if track.name == ".grad" and growth.kind == Kind.RETAINED_GRAPH:
        return (
            "Each backward(create_graph=True) adds to the graph of the old gradient. Call "
            "zero_grad(set_to_none=True) before it, or use torch.autograd.grad instead."
        )
    if track.parent is not None and track.parent.type.endswith("Queue"):
        return f"Items are put into {variable(track.parent)} faster than they are taken. Give it a maxsize."
    if track.type == "cycle" or track.origin == "loop":
        return (
            "itertools.cycle keeps every item that it has yielded. Use a generator that starts again: "
            "`while True: yield from loader`."
        )
    if track.parent is None and track.multiplies and "() local " in track.path:
        return (
            f"More and more calls of {track.path.partition(' ')[0]} have not returned, in threads or by "
            "recursion. Let them end, or make it a loop."
        )
    return None


def _graph_fix(growth: Growth, name: str, feeds_loss: bool | None) -> str:
    last = growth.track.last
    scalars = last["tensor_bytes"] <= 8 * last["tensors"]
    if growth.gains_items:
        if feeds_loss:
            advice = (
                f"Clear {name} after optimizer.step(). Do not detach these: backward needs them until then."
            )
            if scalars and growth.rate_of("items") < 1.5:
                advice += " If the loss does not read them from there, store .item() instead."
            return advice
        if (
            growth.track.history.process.step_source not in ("optimizer", "backward", "explicit")
            or not growth.track.history.by_step
        ):
            return (
                "If no backward is to follow, run this under torch.no_grad(), or store .detach() in "
                f"{name}. Otherwise clear it after backward."
            )
        how = ".item() or .detach()" if scalars else ".detach()"
        return (
            f"Store {how} of each value in {name}, or compute it under torch.no_grad(). If a later loss "
            "needs them, clear it after that backward instead."
        )
    if feeds_loss and growth.track.history.process.step_source == "backward":
        return (
            f"Carry {name} into the next step with .detach(), once its gradients have been taken. Add "
            ".requires_grad_() if you differentiate with respect to it."
        )
    if feeds_loss:
        return (
            f"Carry {name} into the next step with .detach(), after optimizer.step(). Gradients then stop "
            "at that point, and retain_graph=True is not needed."
        )
    if scalars:
        return (
            f"Add .item() of the value to {name}, or .detach() to keep a tensor. If you call backward on "
            f"{name} later, reset it afterwards instead."
        )
    if feeds_loss is None:
        return (
            f"Replace {name} by its .detach() after each optimizer.step(). If no loss is computed from it, "
            "update it under torch.no_grad() instead."
        )
    return (
        f"Update {name} under torch.no_grad(), or from .detach() of the value. If a later loss must reach "
        f"back through it, detach {name} after that backward instead."
    )

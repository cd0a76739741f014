"""Whether the source shows that a variable is made anew, with no use of its own earlier value."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Sequence

from .syntax import Effect, effect_on, is_name, last_name, targets


def is_made_afresh(name: str, nodes: Sequence[ast.AST], file: Sequence[ast.AST]) -> bool:
    """`nodes` are those of the variable's own scope, and `file` all of its file.

    It is true only if a loop assigns the variable, and nothing that goes into that depends on
    the variable.
    """
    sources: dict[str, set[str]] = {}
    fresh = set(after_assignment(nodes, name))
    for node in nodes:
        for changed, used in _flows(node):
            sources.setdefault(changed, set()).update(used - {name} if node in fresh else used)
    for node in file:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            sources.setdefault(node.name, set()).update(_outer_names(node))
        elif isinstance(node, ast.alias):
            sources.pop(node.asname or node.name, None)  # `torch.save(x)` adds nothing to `torch`.
    reached: set[str] = set()
    waiting = list(sources.get(name, ()))
    while waiting:
        if (source := waiting.pop()) not in reached:
            reached.add(source)
            waiting += sources.get(source, ())
    is_rebound_elsewhere = any(
        isinstance(node, ast.Global | ast.Nonlocal) and name in node.names for node in file
    )
    return _is_assigned_in_a_loop(name, nodes) and name not in reached and not is_rebound_elsewhere


def _is_assigned_in_a_loop(name: str, nodes: Sequence[ast.AST]) -> bool:
    loops = (node for node in nodes if isinstance(node, ast.For | ast.While))
    parts = (part for loop in loops for part in ast.walk(loop) if isinstance(part, ast.Name))
    return any(part.id == name and isinstance(part.ctx, ast.Store) for part in parts)


def after_assignment(nodes: Sequence[ast.AST], name: str) -> Iterator[ast.AST]:
    """After `x = batch()` in the same block, `x = x + noise` builds on nothing from an earlier step."""
    for node in nodes:
        assigned = _names(node.target) & {name} if isinstance(node, ast.For) else set()
        block = getattr(node, "body", None)
        for statement in block if isinstance(block, list) else ():
            changed = [statement.target] if isinstance(statement, ast.AugAssign) else targets(statement)
            spelled = {ast.unparse(target) for target in changed if is_name(target, name)}
            if spelled & assigned:
                yield statement
            elif effect_on(statement, name) is Effect.ASSIGNS:
                assigned |= spelled


def _flows(node: ast.AST) -> Iterator[tuple[str, set[str]]]:
    """Yield each variable that a statement changes, with those that go into it."""
    if isinstance(node, ast.Assign):
        for target in node.targets:
            yield from ((changed, _names(node.value)) for changed in _changed(target))
    elif isinstance(node, ast.AugAssign):
        yield from ((changed, _names(node)) for changed in _changed(node.target))
    elif isinstance(node, ast.AnnAssign | ast.NamedExpr) and node.value is not None:
        yield from ((changed, _names(node.value)) for changed in _changed(node.target))
    elif isinstance(node, ast.For | ast.comprehension):
        yield from ((changed, _names(node.iter)) for changed in _changed(node.target))
    elif isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):
        # A call that is made for its effect, as `parts.append(x)` or `np.copyto(new, old)`.
        call = node.value
        receivers = [call.func.value] if isinstance(call.func, ast.Attribute) else []
        for receiver in (*receivers, *call.args[: 1 if "copy" in last_name(call.func) else 0]):
            yield from ((changed, _names(call) - {changed}) for changed in _changed(receiver))


def _changed(target: ast.expr) -> list[str]:
    """Return `a` for `a`, `a.b` and `a[i]`, and each of a tuple's."""
    if isinstance(target, ast.Tuple | ast.List):
        return [name for part in target.elts for name in _changed(part)]
    if isinstance(target, ast.Attribute | ast.Subscript | ast.Starred):
        return _changed(target.value)
    return [target.id] if isinstance(target, ast.Name) else []


def _names(node: ast.AST) -> set[str]:
    return {part.id for part in ast.walk(node) if isinstance(part, ast.Name)}


def _outer_names(definition: ast.AST) -> set[str]:
    """Return the names that a function or a class reads, and does not bind itself."""
    parts = list(ast.walk(definition))
    bound = {part.arg for part in parts if isinstance(part, ast.arg)}
    bound |= {part.id for part in parts if isinstance(part, ast.Name) and isinstance(part.ctx, ast.Store)}
    return _names(definition) - bound

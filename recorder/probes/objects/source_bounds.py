"""Find in the user's source the expressions that cap the length of a container."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from .syntax import Effect, called, effect_on, is_name, joins, last_name, mentions, targets, within

_REMOVES = frozenset(("pop", "popleft", "popitem", "remove", "clear", "get_nowait"))


class Limit(NamedTuple):
    most: ast.expr
    counter: ast.expr | None = None
    """What is kept below `most`, where that is not the container's own length."""
    axis: int = 0
    """Of a tensor or an array."""
    certain: bool = True
    """It caps the length whatever its value. `if most and len(x) > most` does not."""
    is_slice: bool = False


def limits(nodes: Sequence[ast.AST], name: str, own: bool) -> Iterator[Limit]:
    """In the nodes of one scope. Unless the variable is its `own`, `name = ...` only rebinds an alias."""
    for node in nodes:
        if isinstance(node, ast.If | ast.While):
            for test in _comparisons(node):
                yield from _guard(node, test, name, own, nodes)
        for target in targets(node):
            indexed = isinstance(target, ast.Subscript) and is_name(target.value, name)
            if isinstance(node, ast.Assign) and _changes(target, name, own):
                value = node.value
                while isinstance(value, ast.Call) and isinstance(value.func, ast.Attribute):
                    value = value.func.value  # as in `x[-N:].clone()`
                if isinstance(value, ast.Subscript) and mentions(value.value, name):
                    yield from _slice(value.slice, name, kept=True)
                elif indexed and isinstance(target, ast.Subscript):
                    yield from _ring(target.slice, nodes)
            elif isinstance(node, ast.Delete) and indexed and isinstance(target, ast.Subscript):
                yield from _slice(target.slice, name, kept=False)


def likely_limits(nodes: Sequence[ast.AST], name: str) -> Iterator[Limit]:
    """Where something evicts, as under `if self.is_full()`: whatever the length is weighed against."""
    if any(_evicts(node, name) for node in nodes):
        for node in nodes:
            if isinstance(node, ast.Compare) or isinstance(getattr(node, "op", None), ast.Sub):
                sides = [side for side in ast.iter_child_nodes(node) if isinstance(side, ast.expr)]
                others = [side for side in sides if _measured(side) != name]
                if len(sides) == 2 and len(others) == 1:
                    yield Limit(others[0], certain=isinstance(others[0], ast.Attribute))


def _evicts(node: ast.AST, name: str) -> bool:
    deleted = targets(node) if isinstance(node, ast.Delete) else []
    return called(node, name).startswith("pop") or any(_changes(one, name, own=False) for one in deleted)


def _changes(target: ast.expr, name: str, own: bool) -> bool:
    return within(target, name) and (own or not isinstance(target, ast.Name))


def _comparisons(branch: ast.If | ast.While) -> Iterator[ast.Compare]:
    return (test for test in ast.walk(branch.test) if isinstance(test, ast.Compare) and len(test.ops) == 1)


def _guard(
    branch: ast.If | ast.While, test: ast.Compare, name: str, own: bool, scope: Sequence[ast.AST]
) -> Iterator[Limit]:
    """`len(x) >= N` counts only when it decides on adding or removing: it may just start the learning."""
    left, right, operator = test.left, test.comparators[0], test.ops[0]
    sides = ((left, right, ast.Lt | ast.LtE | ast.NotEq), (right, left, ast.Gt | ast.GtE | ast.NotEq))
    for counter, most, below in sides:
        branches = (
            (branch.body, branch.orelse) if isinstance(operator, below) else (branch.orelse, branch.body)
        )
        room, full = ([node for statement in part for node in ast.walk(statement)] for part in branches)
        adds, measured = any(effect_on(node, name) is Effect.ADDS for node in room), _measured(counter)
        removes = any(_removes(node, name, own) for node in full)
        if measured in (name, "self"):
            if not room and any(isinstance(node, ast.Return | ast.Continue) for node in full):
                adds = any(
                    effect_on(n, name) is Effect.ADDS and getattr(n, "lineno", 0) > branch.lineno
                    for n in scope
                )
            if adds or removes:
                yield Limit(most, certain=branch.test is test)
        elif (removes and (measured or _is_counted_up(counter, scope))) or (
            adds and measured and any(effect_on(node, measured) is Effect.ADDS for node in room)
        ):
            # Parallel lists share one test, and a buffer of episodes counts their steps.
            yield Limit(most, counter, certain=False)


def _measured(node: ast.expr) -> str:
    """`x` of `len(x)`."""
    is_length = isinstance(node, ast.Call) and is_name(node.func, "len") and len(node.args) == 1
    return last_name(node.args[0]) if is_length and isinstance(node, ast.Call) else ""


def _is_counted_up(counter: ast.expr, scope: Sequence[ast.AST]) -> bool:
    return isinstance(counter, ast.Attribute) and any(
        isinstance(node, ast.AugAssign)
        and isinstance(node.op, ast.Add)
        and is_name(node.target, counter.attr)
        for node in scope
    )


def _removes(node: ast.AST, name: str, own: bool) -> bool:
    method = called(node, name)
    taken = method == "get" and isinstance(node, ast.Call) and not node.args  # from a queue, not a dict
    replaced = any(_changes(target, name, own) for target in targets(node)) and not joins(node, name)
    return taken or method in _REMOVES or replaced


def _slice(index: ast.expr, name: str, kept: bool) -> Iterator[Limit]:
    """`x[-N:]` and `x[:N]` that are kept, and `x[:-N]` and `x[N:]` that are deleted."""
    parts = index.elts if isinstance(index, ast.Tuple) else [index]
    from_end = isinstance(parts[0], ast.Constant) and parts[0].value is ... if parts else False
    for axis, part in enumerate(parts, -len(parts) * from_end):
        if isinstance(part, ast.Slice) and (part.lower is None) != (part.upper is None):
            edge = part.lower or part.upper
            assert edge is not None
            backwards = (part.upper is None) == kept
            if _is_negative(edge) == backwards and not mentions(edge, name):
                yield Limit(ast.UnaryOp(ast.USub(), edge) if backwards else edge, axis=axis, is_slice=True)


def _is_negative(node: ast.expr) -> bool:
    while isinstance(node, ast.BinOp):
        node = node.left
    return isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.USub)


def _ring(index: ast.expr, scope: Sequence[ast.AST]) -> Iterator[Limit]:
    """`x[i % N] = ...`, or `x[i] = ...` with `i = (i + 1) % N` or with `if i == N: i = 0`."""
    pointer = last_name(index)

    def assigned(nodes: Sequence[ast.AST]) -> list[ast.expr]:
        assignments = (node for node in nodes if isinstance(node, ast.Assign))
        return [n.value for n in assignments if pointer and any(is_name(t, pointer) for t in n.targets)]

    for value in (index, *assigned(scope)):
        if isinstance(value, ast.BinOp) and isinstance(value.op, ast.Mod):
            yield Limit(value.right)
    for node in scope:
        if isinstance(node, ast.If) and any(getattr(v, "value", None) == 0 for v in assigned(node.body)):
            yield from (
                Limit(test.comparators[0]) for test in _comparisons(node) if is_name(test.left, pointer)
            )

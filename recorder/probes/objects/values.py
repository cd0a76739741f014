"""The value of a simple expression from the user's source, found without running any of their code."""

from __future__ import annotations

import ast
import operator
from collections.abc import Callable
from typing import Any

from ...runtime.classes import bases_of, has_member, ids, members_of
from ...runtime.interruptions import reraise_if_interruption
from .instances import attributes, container_class
from .roots import Root

_ARITHMETIC: dict[type, Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Pow: lambda base, power: float(base) ** power,
}


class Unreadable(Exception):
    """It may have a value, but not one that we can see."""


class Values:
    def __init__(self, roots: list[Root], owner: Any) -> None:
        """`owner` stands for `self`."""
        self._roots, self._owner = roots, owner

    def number(self, node: ast.expr) -> float | None:
        """None for what is known not to be one, such as a capacity of `None`."""
        value = self._value(node)
        return float(value) if id(type(value)) in ids(int, float) and abs(value) < 1e18 else None

    def _attribute(self, value: Any, name: str) -> Any:
        kind = type(value)
        bases = bases_of(value if issubclass(kind, type) else kind)
        known = {key: held for base in reversed(bases) for key, held in members_of(base).items()}
        known |= attributes(value)
        if issubclass(kind, dict) and dict.__contains__(value, name):  # a config with dotted access
            return dict.__getitem__(value, name)
        if has_member(type(known.get(name)), "__get__") or (name not in known and "__getattr__" in known):
            raise Unreadable
        return known.get(name)

    def _value(self, node: ast.expr) -> Any:
        if isinstance(node, ast.Constant):
            return node.value
        if isinstance(node, ast.Name):
            return self._owner if node.id == "self" else self._variable(node.id)
        if isinstance(node, ast.Attribute):
            return None if (base := self._value(node.value)) is None else self._attribute(base, node.attr)
        if isinstance(node, ast.Subscript) and isinstance(key := getattr(node.slice, "value", None), str):
            base = self._value(node.value)
            if base is None or issubclass(type(base), dict):
                return None if base is None else dict.get(base, key)
        if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.USub):
            return None if (number := self.number(node.operand)) is None else -number
        if isinstance(node, ast.BinOp) and type(node.op) in _ARITHMETIC:
            numbers = self.number(node.left), self.number(node.right)
            try:
                return None if None in numbers else _ARITHMETIC[type(node.op)](*numbers)
            except ArithmeticError as error:
                reraise_if_interruption(error)
                return None
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Name) and len(node.args) == 1:
            if node.func.id == "int":
                return self.number(node.args[0])
            if node.func.id == "len":
                value = self._value(node.args[0])
                if (container := container_class(value)) is not None:
                    return container.__len__(value)
        raise Unreadable

    def _variable(self, name: str) -> Any:
        for root in self._roots:
            if root.origin == "user" and root.name.endswith((f" {name}", f".{name}")):
                return root.value
        raise Unreadable

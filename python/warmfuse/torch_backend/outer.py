"""The outer graph: what PyTorch runs on each call. It calls the segments, and whatever warmfuse lacks."""

import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node
from torch.utils._sympy.printers import PythonPrinter

Symbolic = torch.SymInt | torch.SymFloat | torch.SymBool


class Lacking(Exception):
    """Warmfuse cannot run a node. The message names what it lacks."""


def summary(error: BaseException) -> str:
    return f"{type(error).__name__}: {str(error).partition(chr(10))[0]}"


def drifts(number: Node) -> bool:
    """Whether it is a float that does not follow from sizes. As a learning rate does, it may never come twice."""
    return "drifts" in number.meta


class Outer:
    def __init__(self) -> None:
        self.graph = Graph()
        self._constants: dict[str, Any] = {}
        #: By their symbols and expressions.
        self._numbers: dict[Any, Node] = {}

    def finish(self) -> Callable[..., Any]:
        return GraphModule(self._constants, self.graph).forward

    def constant(self, value: Any) -> Node:
        name = f"constant_{len(self._constants)}"
        self._constants[name] = value
        return self.graph.get_attr(name)

    def call(self, function: Callable[..., Any], *args: Any) -> Node:
        return self.graph.call_function(function, args)

    def item(self, sequence: Node, index: Any) -> Node:
        return self.call(operator.getitem, sequence, index)

    def call_with_grad(self, enabled: bool, function: Callable[..., Any], *args: Any) -> Node:
        """A call under the grad mode that it was traced in, which may have changed since."""
        return self.call(_with_grad, enabled, self.constant(function), *args)

    def define(self, number: Any, source: Callable[[], Node]) -> None:
        """Notes where a call finds `number`, if that is a symbol."""
        if not isinstance(number, Symbolic):
            return
        names: list[Any] = [number.node._expr, number.node.expr]  # The second is after what guards have equated.
        for symbol in names:
            if symbol.is_Symbol and symbol not in self._numbers:
                self._numbers[symbol] = source()

    def number(self, value: Any) -> Any:
        """The node that computes a symbolic number. Anything else comes back as it is."""
        if not isinstance(value, Symbolic):
            return value
        expression = value.node.expr
        if not expression.free_symbols:
            return value.node.pytype(expression)
        if expression not in self._numbers:
            symbols = sorted(expression.free_symbols, key=str)
            if not all(symbol in self._numbers for symbol in symbols):
                raise Lacking("an op whose sizes or numbers depend on the data")
            # This printer also writes Dynamo's guards, so it knows all that an expression can hold.
            formula = f"{value.node.pytype.__name__}({PythonPrinter().doprint(expression)})"
            function = eval(f"lambda {', '.join(map(str, symbols))}: {formula}", {"math": math, "torch": torch})
            operands = [self._numbers[symbol] for symbol in symbols]
            self._numbers[expression] = self.graph.call_method("__call__", (self.constant(function), *operands))
        if isinstance(value, torch.SymFloat) and not all(symbol.is_integer for symbol in expression.free_symbols):
            self._numbers[expression].meta["drifts"] = True
        return self._numbers[expression]


def _with_grad(enabled: bool, function: Callable[..., Any], *args: Any) -> Any:
    if torch.is_grad_enabled() == enabled:
        return function(*args)
    with torch.set_grad_enabled(enabled):
        return function(*args)

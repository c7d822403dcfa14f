"""The outer graph: what PyTorch runs on each call. It calls the segments, and whatever warmfuse lacks."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node, Proxy
from torch.fx.proxy import GraphAppendingTracer
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis

Symbolic = torch.SymInt | torch.SymFloat | torch.SymBool


class Lacking(Exception):
    """Warmfuse cannot run a node. The message names what it lacks."""


class Outer:
    def __init__(self) -> None:
        self.graph = Graph()
        self._constants: dict[str, Any] = {}
        self._symbols: dict[Any, Proxy] = {}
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
            if symbol.is_Symbol and symbol not in self._symbols:
                self._symbols[symbol] = Proxy(source(), GraphAppendingTracer(self.graph))

    def number(self, value: Any) -> Any:
        """The node that computes a symbolic number. Anything else comes back as it is."""
        if not isinstance(value, Symbolic):
            return value
        expression = value.node.expr
        if not expression.free_symbols:
            return value.node.pytype(expression)
        if expression not in self._numbers:
            if not expression.free_symbols <= self._symbols.keys():
                raise Lacking("an op whose sizes or numbers depend on the data")
            self._numbers[expression] = sympy_interp(PythonReferenceAnalysis, self._symbols, expression).node
        return self._numbers[expression]


def _with_grad(enabled: bool, function: Callable[..., Any], *args: Any) -> Any:
    if torch.is_grad_enabled() == enabled:
        return function(*args)
    with torch.set_grad_enabled(enabled):
        return function(*args)

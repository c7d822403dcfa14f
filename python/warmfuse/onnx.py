"""Models from other frameworks, and models for other runtimes."""

import contextvars
import functools
import gc
import os
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from . import _core
from ._core import Error, Tensor
from ._trees import leaves_of, tensors_of, with_tensors
from .nn import Module, Parameter

__all__ = ["Model", "export", "is_in_onnx_export", "load"]

Path = str | os.PathLike[str]

_exporting = contextvars.ContextVar("exporting", default=False)


class Model(Module):
    """The graph of an ONNX file. Its weights are parameters, under the names that they have in the file.

    It starts in training, where it computes what the file says. `eval` turns off any dropout, and makes batch norms use
    their running statistics.
    """

    def __init__(self, path: Path, also_train: Sequence[str] = ()) -> None:
        self._network, state = _core.onnx.load(path, also_train)
        self.input_names = tuple(self._network.input_names)
        self.output_names = tuple(self._network.output_names)
        self._places: list[tuple[str, ...]] = []
        branches: dict[tuple[str, ...], tuple[Module, tuple[str, ...]]] = {(): (self, ())}
        for member, tensor in zip(self._network.members, state, strict=True):
            parts = tuple(member.name.split("."))
            for depth, part in enumerate(parts):
                if parts[: depth + 1] in branches:
                    continue
                owner, place = branches[parts[:depth]]
                name = part
                while hasattr(owner, name):  # Such as "forward".
                    name += "_"
                if depth + 1 < len(parts):
                    owner.add_module(name, branch := Module())
                    branches[parts[: depth + 1]] = (branch, (*place, name))
                    continue
                if member.is_parameter:
                    owner.register_parameter(name, Parameter(tensor))
                else:
                    owner.register_buffer(name, tensor)
                self._places.append((*place, name))

    def _weights(self) -> list[Any]:
        return [functools.reduce(getattr, place, self) for place in self._places]

    def forward(self, /, *inputs: Tensor, **named: Tensor) -> Any:
        """Takes the inputs in order or by name. Gives the only output, or a tuple of all."""
        given = list(inputs)
        if named:
            first = dict(zip(self.input_names, inputs, strict=False))
            if twice := first.keys() & named.keys():
                raise Error(f"onnx: the input '{twice.pop()}' is given twice")
            given = self._network.in_order(first | named)
        outputs = self._network.run(given, self._weights(), self.training)
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def save(self, path: Path) -> None:
        """Writes the graph that was loaded, with the present weights.

        If the file had external data, or would pass 2 GiB, the weights go beside it, under its name with ".data" added.
        """
        self._network.save(path, self._weights())


def load(path: Path, *, also_train: Sequence[str] = ()) -> Model:
    """Reads an ONNX file. If that needs what warmfuse lacks, the error names all of it.

    `also_train` names float initializers that are to be parameters although they look like constants.
    """
    return Model(path, also_train)


def _holds_tensors(holder: object) -> bool:
    """Whether its items or attributes lead to a tensor that is no module's."""
    pending, seen = [holder], set()
    while pending:
        if isinstance(each := pending.pop(), Tensor):
            return True
        if id(each) in seen or callable(each) or isinstance(each, types.ModuleType):
            continue
        seen.add(id(each))
        pending += gc.get_referents(each)
    return False


def export(
    model: Callable[..., Any],
    args: tuple[Any, ...] | Tensor,
    f: Path,
    *,
    kwargs: Mapping[str, Any] | None = None,
    input_names: Sequence[str] = (),
    output_names: Sequence[str] = (),
) -> None:
    """Records `model(*args, **kwargs)`, and writes that as an ONNX file for tensors of the same dtypes and shapes.

    The tensors among the arguments are the file's inputs, and those in the result its outputs. The call may not read a
    value, draw random numbers or change a tensor, so call `eval` first.
    """
    examples = (args if isinstance(args, tuple) else (args,), dict(kwargs or {}))
    for leaf in leaves_of(examples):
        if not isinstance(leaf, Tensor) and _holds_tensors(leaf):
            raise Error(
                f"onnx::export: the tensors in a {type(leaf).__name__} would become constants of the file; "
                "pass them as arguments, or in a tuple, a list or a dict"
            )

    def flat(tensors: Sequence[Tensor]) -> list[Tensor]:
        positional, named = with_tensors(examples, tensors)
        return tensors_of(model(*positional, **named))

    state: dict[str, Tensor] = dict(model.named_parameters()) if isinstance(model, Module) else {}
    token = _exporting.set(True)
    try:
        _core.onnx.export(f, flat, tensors_of(examples), input_names, output_names, state)
    finally:
        _exporting.reset(token)


def is_in_onnx_export() -> bool:
    """Whether `export` is calling this code."""
    return _exporting.get()

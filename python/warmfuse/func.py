"""Transforms of functions, with the meanings of `torch.func`. They compose with each other and with `jit`."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

from . import _core
from ._core import Tensor
from ._trees import Tree, leaves_of, map_leaves, matching_leaves, tensors_of, with_tensors
from .nn import Module
from .nn._members import kind_of, members
from .nn._members import tree as modules_of

__all__ = ["functional_call", "grad", "grad_and_value", "hessian", "jacfwd", "jacrev", "jvp", "vjp", "vmap"]

Function = Callable[..., Any]
Argnums = int | tuple[int, ...]
Randomness = Literal["error", "same", "different"]
_Results = tuple[list[Tensor], list[Tensor], list[int | None]]


def _named_after(op: str, func: Function) -> Callable[[Function], Function]:
    if not callable(func):
        raise TypeError(f"{op}: expected a function, got {type(func).__name__}")
    return functools.wraps(func, assigned=("__name__", "__doc__"), updated=())


def _randomness(op: str, name: str) -> _core.func.Randomness:
    if name not in _core.func.Randomness.__members__:
        raise ValueError(f'{op}: randomness is {name!r}, and must be "error", "same" or "different"')
    return _core.func.Randomness[name]


def _only_tensors(op: str, what: str, leaves: list[Any]) -> list[Tensor]:
    for leaf in leaves:
        if not isinstance(leaf, Tensor):
            raise TypeError(
                f"{op}: {what} must be tensors, or tuples, lists and dicts of them, not {type(leaf).__name__}"
            )
    return leaves


def _dims_of_tensors(what: str, dims: Tree, tree: Tree) -> list[int | None]:
    found: list[int | None] = []
    for dim, leaf in zip(matching_leaves(f"vmap: {what}", dims, tree, spread=True), leaves_of(tree), strict=True):
        if dim is not None and not isinstance(dim, int):
            raise ValueError(f"vmap: {what} must hold integers and None, not {type(dim).__name__}")
        if isinstance(leaf, Tensor):
            found.append(dim)
        elif dim is not None:
            raise ValueError(f"vmap: {what} is {dim} for a {type(leaf).__name__}; what is no tensor needs None")
    return found


def vmap(func: Function, in_dims: Tree = 0, out_dims: Tree = 0, randomness: Randomness = "error") -> Function:
    """The function that does for a batch what `func` does for one example, as one program.

    `in_dims` says where the examples are in each positional argument, and `out_dims` where they go in the result: a
    dimension, None for what all examples share, or a container of these that matches.
    """
    draws = _randomness("vmap", randomness)

    @_named_after("vmap", func)
    def mapped(*args: Any, **kwargs: Any) -> Any:
        dims = _dims_of_tensors("in_dims", in_dims, args)
        given = list(zip(dims, tensors_of(args), strict=True))
        returned = None

        def flat(examples: Sequence[Tensor]) -> _Results:
            nonlocal returned
            rest = iter(examples)
            returned = func(*with_tensors(args, (leaf if dim is None else next(rest) for dim, leaf in given)), **kwargs)
            alone = isinstance(returned, Tensor) and isinstance(out_dims, tuple) and len(out_dims) == 1
            return tensors_of(returned), [], _dims_of_tensors("out_dims", out_dims[0] if alone else out_dims, returned)

        stacks = [leaf for dim, leaf in given if dim is not None]
        results = _core.func.vmap("vmap", flat, stacks, [dim for dim in dims if dim is not None], draws)
        return with_tensors(returned, results)

    return mapped


class _Flattened:
    """A function of one tree, as one of a list of tensors. It keeps the result, as the pattern for the transform's."""

    def __init__(self, op: str, func: Callable[[Tree], Any], primals: Tree, has_aux: bool) -> None:
        self.op, self.func, self.primals, self.has_aux = op, func, primals, has_aux
        self.tensors = _only_tensors(op, "the arguments that it differentiates by", leaves_of(primals))
        self.output: Tree = None
        self.aux: Tree = None

    def __call__(self, tensors: Sequence[Tensor]) -> _Results:
        self.output = self.func(with_tensors(self.primals, tensors))
        if self.has_aux:
            if not isinstance(self.output, tuple) or len(self.output) != 2:
                raise TypeError(f"{self.op}: with has_aux, the function must return a tuple (output, aux)")
            self.output, self.aux = self.output
        return _only_tensors(self.op, "the results", leaves_of(self.output)), tensors_of(self.aux), []

    def with_aux(self, aux: list[Tensor], *parts: Any) -> Any:
        if self.has_aux:
            return (*parts, with_tensors(self.aux, aux))
        return parts[0] if len(parts) == 1 else parts


def _by_arguments(
    op: str, func: Function, argnums: Argnums, has_aux: bool, finish: Callable[[_Flattened], Any]
) -> Function:
    numbers = argnums if isinstance(argnums, tuple) else (argnums,)
    if not numbers or not all(isinstance(number, int) for number in numbers):
        raise TypeError(f"{op}: argnums is {argnums!r}, and must be an integer or a tuple of one or more")

    @_named_after(op, func)
    def transformed(*args: Any, **kwargs: Any) -> Any:
        if not all(-len(args) <= number < len(args) for number in numbers):
            raise ValueError(f"{op}: argnums is {argnums}, but there are {len(args)} positional arguments")
        positions = [number % len(args) for number in numbers]
        if len(set(positions)) < len(positions):
            raise ValueError(f"{op}: argnums is {argnums}, which names an argument twice")

        def bound(primals: Tree) -> Any:
            chosen = dict(zip(positions, primals if isinstance(argnums, tuple) else [primals], strict=True))
            return func(*(chosen.get(i, arg) for i, arg in enumerate(args)), **kwargs)

        primals = tuple(args[i] for i in positions) if isinstance(argnums, tuple) else args[argnums]
        return finish(_Flattened(op, bound, primals, has_aux))

    return transformed


def _gradient(flat: _Flattened) -> tuple[Tree, _core.func.Derivative]:
    result = _core.func.grad(flat.op, flat, flat.tensors)
    if not isinstance(flat.output, Tensor):
        raise TypeError(f"{flat.op}: the function must return a 0-d tensor, not a {type(flat.output).__name__}")
    return with_tensors(flat.primals, result.derivatives), result


def grad(func: Function, argnums: Argnums = 0, has_aux: bool = False) -> Function:
    """The function that gives the gradient of `func`'s 0-d result by the arguments at `argnums`."""

    def finish(flat: _Flattened) -> Any:
        grads, result = _gradient(flat)
        return flat.with_aux(result.aux, grads)

    return _by_arguments("grad", func, argnums, has_aux, finish)


def grad_and_value(func: Function, argnums: Argnums = 0, has_aux: bool = False) -> Function:
    """As `grad`, paired with what `func` returns."""

    def finish(flat: _Flattened) -> Any:
        grads, result = _gradient(flat)
        return grads, flat.with_aux(result.aux, result.outputs[0])

    return _by_arguments("grad_and_value", func, argnums, has_aux, finish)


def jvp(func: Function, primals: tuple[Tree, ...], tangents: tuple[Tree, ...], *, has_aux: bool = False) -> Any:
    """`func(*primals)`, and its derivative in the direction of `tangents`."""
    if not isinstance(primals, tuple):
        raise TypeError(f"jvp: primals must be a tuple of arguments, not a {type(primals).__name__}")
    flat = _Flattened("jvp", lambda args: func(*args), primals, has_aux)
    directions = _only_tensors("jvp", "tangents", matching_leaves("jvp: tangents", tangents, primals))
    result = _core.func.jvp("jvp", flat, flat.tensors, directions)
    outputs = with_tensors(flat.output, result.outputs)
    return flat.with_aux(result.aux, outputs, with_tensors(flat.output, result.derivatives))


def vjp(func: Function, *primals: Tree, has_aux: bool = False) -> Any:
    """`func(*primals)`, and a function from that result's cotangents to a tuple of the primals' gradients."""
    flat = _Flattened("vjp", lambda args: func(*args), primals, has_aux)
    pullback = _core.func.vjp("vjp", flat, flat.tensors)
    output = with_tensors(flat.output, pullback.outputs)
    pattern = map_leaves(lambda leaf: leaf, primals)  # The caller may change its containers.
    expected = map_leaves(lambda leaf: leaf, output)

    def gradients(cotangents: Tree) -> Any:
        given = _only_tensors("vjp", "cotangents", matching_leaves("vjp: cotangents", cotangents, expected))
        return with_tensors(pattern, pullback.gradients(given))

    return flat.with_aux(pullback.aux, output, gradients)


def _jacobian(flat: _Flattened, result: _core.func.Derivative) -> Any:
    blocks = iter(result.derivatives)
    return flat.with_aux(result.aux, map_leaves(lambda output: with_tensors(flat.primals, blocks), flat.output))


def jacrev(func: Function, argnums: Argnums = 0, *, has_aux: bool = False) -> Function:
    """The function that gives the Jacobian of `func` by the arguments at `argnums`, a row at a time."""
    return _by_arguments(
        "jacrev", func, argnums, has_aux, lambda flat: _jacobian(flat, _core.func.jacrev("jacrev", flat, flat.tensors))
    )


def jacfwd(
    func: Function, argnums: Argnums = 0, has_aux: bool = False, *, randomness: Randomness = "error"
) -> Function:
    """As `jacrev`, a column at a time: the cheaper way if the arguments have fewer elements than the result."""
    draws = _randomness("jacfwd", randomness)

    def finish(flat: _Flattened) -> Any:
        return _jacobian(flat, _core.func.jacfwd("jacfwd", flat, flat.tensors, draws))

    return _by_arguments("jacfwd", func, argnums, has_aux, finish)


def hessian(func: Function, argnums: Argnums = 0) -> Function:
    """`jacfwd` of `jacrev`."""
    return jacfwd(jacrev(func, argnums), argnums)


def _places_for(
    module: Module, given: dict[str, Tensor], tie_weights: bool, strict: bool
) -> dict[str, tuple[Module, str, Tensor]]:
    """Each attribute that is to hold one of `given`."""
    slots = {
        f"{path}.{name}" if path else name: (owner, name, own)
        for path, owner in modules_of(module)
        for name, own in members(owner, Tensor)
    }
    if unknown := given.keys() - slots.keys():
        raise ValueError(f"functional_call: the module has no tensors named {sorted(unknown)}")
    ties: dict[int, Tensor] = {}
    for path, tensor in given.items() if tie_weights else ():
        if ties.setdefault(id(slots[path][2]), tensor) is not tensor:
            raise ValueError(f'functional_call: "{path}" is tied to another name, and they are given different tensors')
    places = {}
    for path, (owner, name, own) in slots.items():
        if (new := given.get(path, ties.get(id(own)))) is not None:
            places[path] = (owner, name, new)
        elif strict and kind_of(owner, name) is not None:
            raise ValueError(f'functional_call: no tensor is given for "{path}"')
    return places


def functional_call(
    module: Module,
    parameter_and_buffer_dicts: Mapping[str, Tensor] | Sequence[Mapping[str, Tensor]],
    args: Any = None,
    kwargs: Mapping[str, Any] | None = None,
    *,
    tie_weights: bool = True,
    strict: bool = False,
) -> Any:
    """`module(*args, **kwargs)` with these tensors in the places of its own. No other thread may use it meanwhile."""
    given: dict[str, Tensor] = {}
    dicts = parameter_and_buffer_dicts
    for part in [dicts] if isinstance(dicts, Mapping) else dicts:
        if twice := given.keys() & part.keys():
            raise ValueError(f"functional_call: {sorted(twice)} are given twice")
        given.update(part)
    _only_tensors("functional_call", "parameters and buffers", list(given.values()))
    positional = () if args is None else args if isinstance(args, tuple) else (args,)

    places = _places_for(module, given, tie_weights, strict)
    before = [(vars(owner), name, vars(owner)[name], owner._lent_parameters) for owner, name, _ in places.values()]
    try:
        # Not by setattr, which would outdate every capture that uses the module.
        for owner, name, tensor in places.values():
            if kind_of(owner, name) == "parameter":
                vars(owner)["_lent_parameters"] = owner._lent_parameters | {name}
            vars(owner)[name] = tensor
        return _core.func.call_uncaptured(lambda: module(*positional, **(kwargs or {})))
    finally:
        for path, (owner, name, tensor) in places.items():
            if isinstance(dicts, dict) and path in dicts and vars(owner).get(name, tensor) is not tensor:
                dicts[path] = vars(owner)[name]  # The forward has assigned another.
        for attributes, name, own, lent in before:
            attributes.update({name: own, "_lent_parameters": lent})

"""The further paths under which models import things from PyTorch, and its hints to its own compilers and libraries.

A hint changes how PyTorch computes a result, and not the result. So here it is accepted, and does nothing.
"""

import contextlib
import contextvars
import enum
import functools
import importlib.util
import sys
import types
import typing
import warnings
from collections.abc import Callable, Iterable
from typing import Any

from . import _core, amp, autograd, cuda, distributed, func, hub, nn, optim
from . import utils as utils
from ._core import Device, DType, Error, Tensor
from ._dlpack import adopt
from ._jit import jit
from ._modes import default_device
from ._trees import map_leaves
from .nn import _convolution, _losses, _pooling


def _space(path: str, /, **members: object) -> Any:
    """Makes `warmfuse.PATH` a module with these members."""
    name = f"{__package__}.{path}"
    module = sys.modules.setdefault(name, types.ModuleType(name))
    vars(module).update(members)
    vars(module).setdefault("__path__", [])
    parent, _, last = name.rpartition(".")
    vars(sys.modules[parent]).setdefault(last, module)
    return module


def _public(module: types.ModuleType) -> dict[str, Any]:
    return {name: value for name, value in vars(module).items() if name[0] != "_" and isinstance(value, type)}


def _unchanged(function: Any = None, *args: object, **kwargs: object) -> Any:
    """A decorator, with or without options."""
    return function if callable(function) or isinstance(function, (property, str)) else _unchanged


def _never(*args: object) -> bool:
    return False


def _nothing(*args: object, **kwargs: object) -> None:
    pass


@contextlib.contextmanager
def _any_kernel(*args: object, **kwargs: object) -> typing.Iterator[None]:
    yield


def _repeated(count: int) -> Callable[[Any], tuple[Any, ...]]:
    return lambda value: tuple(value) if isinstance(value, Iterable) else (value,) * count


def _no_torchscript(*args: object, **kwargs: object) -> typing.NoReturn:
    raise Error("warmfuse has no TorchScript programs; use warmfuse.jit to compile, and ONNX to export")


def _assert(condition: object, message: str) -> None:
    assert condition, message


def _of_inputs(transform: Callable[..., Any]) -> Callable[..., Any]:
    """A transform of `warmfuse.func`, as `autograd.functional` has it."""

    def call(func: Any, inputs: Any, create_graph: bool = False, strict: bool = False, vectorize: bool = False) -> Any:
        several = isinstance(inputs, tuple)
        found = transform(func, tuple(range(len(inputs))) if several else 0)(*(inputs if several else (inputs,)))
        return found if create_graph else map_leaves(Tensor.detach, found)

    return call


def _detect_anomaly(mode: bool = True, check_nan: bool = True) -> contextlib.AbstractContextManager[None]:
    if mode:
        warnings.warn("warmfuse does not look for NaN in the backward pass", stacklevel=2)
    return contextlib.nullcontext()


def _use_deterministic_algorithms(mode: bool, *, warn_only: bool = False) -> None:
    """On the CPU they are the only ones."""
    if mode and not warn_only and cuda.is_available():
        raise Error("use_deterministic_algorithms: on a GPU, scatter_add and an embedding's gradient are not")


def _is_initialized() -> bool:
    """A model that asks goes on to call PyTorch's collectives, which work in place. Ours return new tensors."""
    if distributed.get_world_size() > 1:
        raise Error("is_initialized: warmfuse's collectives are not PyTorch's, so port the code that depends on this")
    return False


def _add_functions() -> None:
    package = sys.modules[str(__package__)]
    stems = [f"{stem}{n}d" for stem in ("conv", "conv_transpose", "max_pool") for n in (1, 2, 3)]
    others = "celu group_norm layer_norm pixel_shuffle pixel_unshuffle prelu rms_norm selu threshold"
    for name in (*stems, *others.split()):
        vars(package).setdefault(name, getattr(nn.functional, name))
    vars(package).update(_assert=_assert, use_deterministic_algorithms=_use_deterministic_algorithms)
    _space("autograd", set_detect_anomaly=_detect_anomaly, detect_anomaly=functools.partial(_detect_anomaly, True))
    _space("autograd.functional", jacobian=_of_inputs(func.jacrev), hessian=_of_inputs(func.hessian))
    _space("distributed", is_available=lambda: True, is_initialized=_is_initialized)
    _space("random", manual_seed=_core.manual_seed)
    _space("types", Number=int | float | bool, Device=Device | str | int | None)
    _space("utils.model_zoo", load_url=hub.load_state_dict_from_url)


def _add_layer_paths() -> None:
    layers = _public(nn)
    bases: dict[str, dict[str, object]] = {
        "batchnorm": dict(_BatchNorm=_convolution._BatchNorm, _NormBase=_convolution._RunningNorm),
        "instancenorm": dict(_InstanceNorm=_convolution._InstanceNorm),
        "conv": dict(_ConvNd=_convolution._Convolution, _ConvTransposeNd=_convolution._ConvTranspose),
        "loss": dict(_Loss=_losses._Loss, _WeightedLoss=_losses._WeightedLoss),
        "pooling": dict(_MaxPoolNd=_pooling._MaxPool, _AvgPoolNd=_pooling._AvgPool),
    }
    others = (
        "activation container dropout flatten linear module normalization padding rnn sparse transformer upsampling"
    )
    _space("nn.modules", **layers)
    for name in (*bases, *others.split()):
        _space(f"nn.modules.{name}", **layers, **bases.get(name, {}))
    tuples = {f"_{name}": _repeated(i) for i, name in enumerate(("single", "pair", "triple", "quadruple"), 1)}
    _space("nn.modules.utils", **tuples, _ntuple=lambda n, name="parse": _repeated(n))
    _space("nn.common_types", **{f"_size_{n}_t": int | tuple[int, ...] for n in (1, 2, 3, 4, 6, "any")})
    _space("nn.parameter", Parameter=nn.Parameter, Buffer=nn.Buffer)
    _space("nn.parallel", DataParallel=nn.DataParallel)
    _space("nn.utils.clip_grad", clip_grad_norm_=nn.utils.clip_grad_norm_, clip_grad_value_=nn.utils.clip_grad_value_)
    for name in ("weight_norm", "spectral_norm"):
        _space(f"nn.utils.{name}", **{each: getattr(nn.utils, each) for each in (name, f"remove_{name}")})
    for name, rule in _public(optim).items():
        if name not in ("Optimizer", "ParamGroup"):
            _space(f"optim.{name.lower()}", **{name: rule})
    _space("autograd.function", **_public(autograd), once_differentiable=autograd.once_differentiable)
    _space("cuda.amp", **amp.FOR_CUDA)


def _add_hints() -> None:
    sys.modules[f"{__package__}.jit"] = typing.cast(Any, jit)
    decorators = "script script_method script_if_tracing _script_if_tracing ignore unused export interface"
    _space(
        "jit",
        **dict.fromkeys([*decorators.split(), "_overload", "_overload_method"], _unchanged),
        **dict.fromkeys(("trace", "trace_module", "save", "load"), _no_torchscript),
        is_scripting=_never,
        is_tracing=_never,
        annotate=lambda the_type, the_value: the_value,
        Final=typing.Final,
        ScriptModule=type("ScriptModule", (nn.Module,), {}),
    )
    kinds = {name: getattr(typing, name) for name in ("Any", "Dict", "List", "Optional", "Tuple", "Union")}
    _space("jit.annotations", **kinds, **{f"BroadcastingList{n}": list for n in (1, 2, 3)})
    _space("fx", wrap=_unchanged)
    _space("compiler", disable=_unchanged, is_compiling=_never, is_dynamo_compiling=_never, is_exporting=_never)
    kernels = enum.Enum("kernels", "MATH FLASH_ATTENTION EFFICIENT_ATTENTION CUDNN_ATTENTION")
    _space("nn.attention", SDPBackend=kernels, sdpa_kernel=_any_kernel)
    _space("backends")
    _space("backends.cudnn", is_available=_never, enabled=False, benchmark=False, deterministic=False, allow_tf32=False)
    _space("backends.mps", is_available=_never, is_built=_never)
    switches = {f"enable_{kind}_sdp": _nothing for kind in ("flash", "mem_efficient", "math", "cudnn")}
    _space("backends.cuda", **switches, sdp_kernel=_any_kernel, matmul=types.SimpleNamespace(allow_tf32=False))
    vars(cuda).setdefault("empty_cache", _nothing)


def _as_our_method(kind: type, function: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
    """PyTorch calls it when one of its functions meets something of ours, as in `batch.to(device)`."""
    if not function.__qualname__.startswith(("TensorBase.", "Tensor.")) or not hasattr(Tensor, function.__name__):
        return NotImplemented
    return getattr(adopt(args[0]), function.__name__)(*args[1:], **(kwargs or {}))


def _enter_device(self: Device) -> Device:
    scope = default_device(self)
    scope.__enter__()
    _open_devices.set((*_open_devices.get(), scope))
    return self


def _leave_device(self: Device, *exception: object) -> None:
    *outer, scope = _open_devices.get()
    _open_devices.set(tuple(outer))
    scope.__exit__()


_open_devices = contextvars.ContextVar[tuple[default_device, ...]]("open_devices", default=())

_add_functions()
_add_layer_paths()
_add_hints()
for _kind in (Tensor, Device, DType):
    setattr(_kind, "__torch_function__", classmethod(_as_our_method))  # noqa: B010
for _name, _method in (("__enter__", _enter_device), ("__exit__", _leave_device)):
    setattr(Device, _name, _method)
if importlib.util.find_spec("einops") is not None:
    importlib.import_module(f"{__package__}._einops")

"""A JIT engine for training dynamic models. Names, arguments and defaults follow PyTorch."""

import math as _math
import typing as _typing

from . import _absent, _core
from . import _methods as _methods
from . import _pytorch_names as _pytorch_names
from . import _seed as _seed
from . import amp as amp
from . import autograd as autograd
from . import cuda as cuda
from . import distributed as distributed
from . import distributions as distributions
from . import fft as fft
from . import func as func
from . import linalg as linalg
from . import nn as nn
from . import onnx as onnx
from . import optim as optim
from . import sparse as sparse
from . import special as special
from . import testing as testing
from . import utils as utils
from ._core import CoreCacheInfo as CoreCacheInfo
from ._core import Device as Device
from ._core import DType as DType
from ._core import Error as Error
from ._core import Generator as Generator
from ._core import InternalError as InternalError
from ._core import Size as Size
from ._core import Stats as Stats
from ._core import Tensor as Tensor
from ._core import __version__ as __version__
from ._core import clear_core_cache as clear_core_cache
from ._core import core_cache_info as core_cache_info
from ._core import finfo as finfo
from ._core import get_default_device as get_default_device
from ._core import get_float32_matmul_precision as get_float32_matmul_precision
from ._core import get_rng_state as get_rng_state
from ._core import iinfo as iinfo
from ._core import is_grad_enabled as is_grad_enabled
from ._core import manual_seed as manual_seed
from ._core import set_core_cache_limit as set_core_cache_limit
from ._core import set_float32_matmul_precision as set_float32_matmul_precision
from ._core import set_rng_state as set_rng_state
from ._core import stats as stats
from ._core.ops import *
from ._creation import *
from ._dlpack import from_dlpack as from_dlpack
from ._dlpack import from_numpy as from_numpy
from ._files import *
from ._functions import *
from ._hints import *
from ._jit import CompiledFunction as CompiledFunction
from ._jit import compile as compile
from ._jit import jit as jit
from ._modes import *
from ._pickles import *
from ._profiler import Profiler as Profiler
from ._profiler import trace_span as trace_span
from ._results import ValuesAndIndices as ValuesAndIndices
from ._scan import scan as scan
from ._scan import subprogram as subprogram
from ._typed import *
from .amp import GradScaler as GradScaler
from .autograd import checkpoint as checkpoint
from .func import hessian as hessian
from .func import jacfwd as jacfwd
from .func import jacrev as jacrev
from .func import jvp as jvp
from .func import vjp as vjp
from .func import vmap as vmap

device = Device
dtype = DType

bool = DType.bool
uint8 = DType.uint8
int32 = int = DType.int32
int64 = long = DType.int64
float16 = half = DType.float16
bfloat16 = DType.bfloat16
float32 = float = DType.float32
float64 = double = DType.float64

clamp_, fill_, zero_ = Tensor.clamp_, Tensor.fill_, Tensor.zero_
relu_, sigmoid_, tanh_ = Tensor.relu_, Tensor.sigmoid_, Tensor.tanh_

e, inf, nan, pi = _math.e, _math.inf, _math.nan, _math.pi
newaxis = None

default_generator = _core.default_generator()
initial_seed, seed = default_generator.initial_seed, default_generator.seed

if not _typing.TYPE_CHECKING:
    __getattr__ = _absent.refusing(__name__)

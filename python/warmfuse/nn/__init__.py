"""Modules: trees of parameters, buffers and other modules."""

from . import functional as functional
from . import init as init
from . import utils as utils
from ._activations import *
from ._containers import *
from ._convolution import *
from ._layers import *
from ._lazy import *
from ._losses import *
from ._members import Buffer as Buffer
from ._members import Parameter as Parameter
from ._missing import explained as _explained
from ._module import Module as Module
from ._padding import *
from ._pooling import *
from ._rare_layers import *
from ._recurrent import *
from ._transformer import *

globals()["__getattr__"] = _explained(__name__)

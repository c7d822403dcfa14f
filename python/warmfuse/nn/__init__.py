"""Modules: trees of parameters, buffers and other modules."""

from . import functional as functional
from . import init as init
from . import utils as utils
from ._activations import *
from ._containers import *
from ._convolution import *
from ._layers import *
from ._losses import *
from ._module import Module as Module
from ._module import Parameter as Parameter
from ._padding import *
from ._pooling import *
from ._recurrent import *
from ._transformer import *

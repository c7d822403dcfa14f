"""The ops that networks are made of."""

from .._core.functional import *

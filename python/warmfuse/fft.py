"""warmfuse has no FFTs. A file may import this module, and each name in it says so."""

from ._absent import refusing as _refusing

__getattr__ = _refusing(__name__, "FFTs")

"""Traces for Perfetto and `warmfuse profile`."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from . import _core


class Profiler:
    """Writes what all threads do within a `with` statement to a Chrome trace of at most `max_bytes`."""

    path: Path
    """The given path, unless this is a rank other than 0 or another writer has that file."""

    def __init__(self, path: str | os.PathLike[str], *, max_bytes: int | None = None) -> None:
        self.path = Path(path)
        self._max_bytes = max_bytes or 0
        self._session: _core.Profiler | None = None

    def __enter__(self) -> "Profiler":
        if self._session is not None:
            raise _core.Error("Profiler: this one is running already")
        self._session = _core.Profiler(self.path, self._max_bytes)
        self.path = self._session.path
        return self

    def __exit__(self, *exception: object) -> None:
        session, self._session = self._session, None
        if session is not None:
            session.stop()


@contextlib.contextmanager
def trace_span(name: str, /, **details: str | float) -> Iterator[None]:
    """Shows a `with` statement or a decorated function in traces."""
    span = _core.TraceSpan(name)
    try:
        for key, value in details.items():
            span.set(key, value)
        yield
    finally:
        span.close()

"""Users' own keys of groups, states and schedulers, as the JSON that checkpoints hold. Reading it runs no code."""

import json
import numbers
from collections.abc import Callable, Mapping
from typing import Any

from ._core import DType, Tensor
from ._creation import tensor

_COLLECTIONS = (tuple, set, frozenset)


class _IsCode(Exception):
    """A function belongs to the program, which sets it again."""


def _plain(value: object) -> object:
    """What JSON lacks becomes an object with one member, which names its kind."""
    if value is None or isinstance(value, (bool, str)):
        return value
    if isinstance(value, numbers.Real):
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    if isinstance(value, list):
        return [_plain(item) for item in value]
    if isinstance(value, Mapping):
        return {"dict": [[_plain(key), _plain(item)] for key, item in value.items()]}
    if isinstance(value, Tensor):
        return {"tensor": [value.dtype.name, value.shape, value.flatten().tolist()]}
    for kind in _COLLECTIONS:
        if isinstance(value, kind):
            return {kind.__name__: [_plain(item) for item in value]}
    if callable(value):
        raise _IsCode
    raise TypeError(f"a {type(value).__name__} is not a number, a string, a tensor or a collection of them")


def _rich(tagged: dict[str, Any]) -> object:
    makers: dict[str, Callable[[Any], object]] = {kind.__name__: kind for kind in (*_COLLECTIONS, dict)}
    makers["tensor"] = lambda parts: tensor(parts[2], dtype=DType[parts[0]]).reshape(parts[1])
    ((kind, content),) = tagged.items()
    return makers[kind](content)


def encode(keys: Mapping[str, object], owner: str = "a parameter group") -> dict[str, bytes]:
    texts = {}
    for key, value in keys.items():
        try:
            if not isinstance(key, str):
                raise TypeError("it is not a string")
            texts[key] = json.dumps(_plain(value)).encode()
        except _IsCode:
            continue
        except TypeError as error:
            raise TypeError(f"cannot save the key {key!r} of {owner}: {error}") from None
    return texts


def decode(text: bytes) -> object:
    try:
        return json.loads(text, object_hook=_rich)
    except (ValueError, TypeError, LookupError, RuntimeError):  # The C++ API lets a key hold any text.
        return text.decode(errors="surrogateescape")

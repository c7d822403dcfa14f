"""Weights by URL, in the folder where PyTorch keeps those that it has downloaded."""

import hashlib
import os
import re
import urllib.parse
from pathlib import Path
from typing import Any

from ._core import Error
from ._pickles import Location, load, replacing

__all__ = ["get_dir", "load_state_dict_from_url"]

_TIMEOUT = 60  # Seconds without an answer.


def get_dir() -> str:
    """`$TORCH_HOME/hub`, or `torch/hub` in the user's cache."""
    cache = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return os.path.expanduser(os.path.join(os.environ.get("TORCH_HOME") or os.path.join(cache, "torch"), "hub"))


def _download(url: str, path: Path, hash_prefix: str) -> None:
    import urllib.request  # It is slow to import, and seldom needed.

    digest = hashlib.sha256()
    with urllib.request.urlopen(url, timeout=_TIMEOUT) as source, replacing(str(path)) as file:
        while part := source.read(1 << 20):
            digest.update(part)
            file.write(part)
        if file.tell() < int(source.headers.get("Content-Length", 0)):
            raise Error(f"load_state_dict_from_url: {url}: the download broke off after {file.tell()} bytes")
        if not digest.hexdigest().startswith(hash_prefix):
            raise Error(f"load_state_dict_from_url: {url}: its SHA-256 does not start with {hash_prefix}")


def load_state_dict_from_url(
    url: str,
    model_dir: str | os.PathLike[str] | None = None,
    map_location: Location = None,
    progress: bool = True,
    check_hash: bool = False,
    file_name: str | None = None,
    weights_only: bool = True,
) -> Any:
    """Downloads the file unless it is there, and loads it. With `check_hash`, "name-HEX.pth" gives its SHA-256's start.

    Unlike PyTorch's, it runs no code of the file's unless you turn `weights_only` off. It shows no progress.
    """
    name = file_name or os.path.basename(urllib.parse.urlparse(url).path)
    if name in ("", ".", ".."):
        raise Error(f"load_state_dict_from_url: {url} names no file; pass file_name")
    path = Path(model_dir or os.path.join(get_dir(), "checkpoints"), name)
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        marked = re.search(r"-([0-9a-f]+)\.", name) if check_hash else None
        _download(url, path, marked[1] if marked else "")
    return load(path, map_location, weights_only=weights_only)

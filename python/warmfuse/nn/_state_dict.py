"""State dicts, with the methods and hooks by which a module takes part in making and loading them."""

import collections
from collections.abc import Mapping
from typing import Any, NamedTuple

from .. import _core
from .._core import DType, Error, ModuleBase, Tensor
from .._dlpack import adopt
from ._hooks import hooks_of
from ._members import Parameter, dotted, kind_of, members, own_state, tree, walk

_EXTRA = "_extra_state"


class IncompatibleKeys(NamedTuple):
    missing_keys: list[str]
    unexpected_keys: list[str]

    def __repr__(self) -> str:
        if not any(self):
            return "<All keys matched successfully>"
        return f"IncompatibleKeys(missing_keys={self.missing_keys}, unexpected_keys={self.unexpected_keys})"


def save_own(module: Any, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
    for name, tensor in own_state(module).items():
        destination[prefix + name] = tensor if keep_vars else _core.snapshot_of(tensor)
    if hasattr(type(module), "get_extra_state"):
        destination[prefix + _EXTRA] = module.get_extra_state()


def save(module: Any, destination: Any, prefix: str, keep_vars: bool) -> Any:
    is_root = destination is None
    if is_root:
        destination = collections.OrderedDict()
        vars(destination)["_metadata"] = collections.OrderedDict()
    metadata = {"version": module._version}
    getattr(destination, "_metadata", {})[prefix[:-1]] = metadata
    module._save_to_state_dict(destination, prefix, keep_vars)
    for name, child in members(module, ModuleBase):
        child.state_dict(destination=destination, prefix=f"{prefix}{name}.", keep_vars=keep_vars)
    if is_root:
        repeated = {path for path, _ in walk(module, "", lambda compiled: True)} - {path for path, _ in tree(module)}
        for key in [key for key in destination if key.removeprefix(prefix).rpartition(".")[0] in repeated]:
            del destination[key]
    for hook in hooks_of(module, "after_save"):
        given = hook.function(module, destination, prefix, metadata)
        destination = destination if given is None else given
    return destination


class Writes:
    """Tensors to overwrite, all at once."""

    def __init__(self) -> None:
        self._places: dict[str, tuple[Any, str, Tensor, bool]] = {}

    def match(self, module: Any, state: dict[str, Any], prefix: str, metadata: dict[str, Any], *report: Any) -> None:
        """Notes the entries for a module's own tensors. The arguments are those of `_load_from_state_dict`."""
        for hook in hooks_of(module, "before_load"):
            hook.function(module, state, prefix, metadata, *report)
        _, missing, unexpected, _ = report
        own = list(own_state(module))
        for name in own:
            if prefix + name not in state:
                if name not in module._added_later or metadata.get("version", 1) >= module._version:
                    missing.append(prefix + name)
            elif isinstance(value := adopt(state[prefix + name]), Tensor):
                if vars(module)[name].dtype is DType.bool:  # Older files have their masks as numbers.
                    value = value.bool()
                self._places[prefix + name] = module, name, value, metadata.get("assign_to_params_buffers", False)
            else:
                raise TypeError(f'load_state_dict: "{prefix + name}" is a {type(value).__name__}, and not a tensor')
        if hasattr(type(module), "set_extra_state"):
            own.append(_EXTRA)
            if prefix + _EXTRA in state:
                module.set_extra_state(state[prefix + _EXTRA])
            else:
                missing.append(prefix + _EXTRA)
        for key in (key for key in state if key.startswith(prefix)):
            name, dot, _ = key.removeprefix(prefix).partition(".")
            if not (isinstance(vars(module).get(name), ModuleBase) if dot else name in own):
                unexpected.append(key)

    def run(self) -> None:
        targets = {key: vars(module)[name] for key, (module, name, _, _) in self._places.items()}
        _core.Members(targets).load_state_dict({key: place[2] for key, place in self._places.items()}, True)
        for key, (module, name, value, assigns) in self._places.items():
            if assigns:
                is_parameter = kind_of(module, name) == "parameter"
                setattr(module, name, Parameter(value, targets[key].requires_grad) if is_parameter else value)


def load(root: Any, state_dict: Mapping[str, Any], strict: bool, assign: bool, usual: object) -> IncompatibleKeys:
    """`usual` is the `_load_from_state_dict` that leaves its writes to the end."""
    if not isinstance(state_dict, Mapping):
        raise TypeError(f"load_state_dict: needs a dict of tensors, not a {type(state_dict).__name__}")
    keys, writes = IncompatibleKeys([], []), Writes()
    errors: list[str] = []
    modules = dict(tree(root))
    parts = {"": dict(state_dict)}  # Each module passes its children theirs.
    for path, module in modules.items():
        state, prefix = parts.pop(path, {}), path and path + "."
        metadata = {**getattr(state_dict, "_metadata", {}).get(path, {}), "assign_to_params_buffers": assign}
        if getattr(module._load_from_state_dict, "__func__", None) is usual:
            writes.match(module, state, prefix, metadata, True, *keys, errors)
        else:
            module._load_from_state_dict(state, prefix, metadata, True, *keys, errors)
        below = collections.defaultdict[str, dict[str, Any]](dict)
        for key, value in state.items():
            name, dot, _ = key.removeprefix(prefix).partition(".")
            if dot:
                below[name][key] = value
        for name, _ in members(module, ModuleBase):
            if dotted(path, name) in modules:
                parts[dotted(path, name)] = below[name]
            else:
                keys.unexpected_keys.extend(below[name])
    afterwards = [(hook, module) for module in reversed(modules.values()) for hook in hooks_of(module, "after_load")]
    if afterwards:  # They see the new values, and may then forgive keys.
        writes.run()
    for hook, module in afterwards:
        hook.function(module, keys)
    for what, names in zip(("missing", "unexpected"), keys if strict else (), strict=False):
        if names:
            shown = ", ".join(f'"{name}"' for name in names[:8])
            errors.append(f"{what} tensor {shown}{f' and {len(names) - 8} more' if len(names) > 8 else ''}")
    if errors:
        raise Error(f"load_state_dict: {'; '.join(errors)}")
    if not afterwards:
        writes.run()
    return keys

"""PyTorch's data sets and loaders. Their batches go straight into ops, modules and compiled functions."""

import sys
from collections.abc import Sequence

from .._core import Tensor, ops

try:
    import torch.utils.data
except ImportError as error:
    raise ImportError("warmfuse has no data loader of its own; install PyTorch to use that one") from error


def _stacked(batch: Sequence[Tensor], *, collate_fn_map: object = None) -> Tensor:
    return ops.stack(batch)


torch.utils.data._utils.collate.default_collate_fn_map[Tensor] = _stacked
sys.modules[__name__] = torch.utils.data
for _name in ("dataloader", "dataset", "distributed", "sampler"):
    sys.modules[f"{__name__}.{_name}"] = getattr(torch.utils.data, _name)

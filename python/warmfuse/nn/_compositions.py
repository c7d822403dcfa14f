"""The functions of `warmfuse.nn.functional` that are a few other ops, or add options to one."""

import functools
from collections.abc import Callable
from typing import Any

from .._core import DType, Error, Tensor, layers, ops
from .._core import functional as native
from .._creation import arange, ones, rand_like, zeros
from .._dlpack import adopt
from .._modes import no_grad
from ._members import stand_in

__all__ = [
    "celu_",
    "elu_",
    "embedding",
    "embedding_bag",
    "gumbel_softmax",
    "hardtanh_",
    "leaky_relu_",
    "log_softmax",
    "multi_head_attention_forward",
    "pdist",
    "relu_",
    "selu_",
    "softmax",
    "softmin",
    "threshold_",
    "triplet_margin_with_distance_loss",
]

celu_ = functools.partial(native.celu, inplace=True)
elu_ = functools.partial(native.elu, inplace=True)
hardtanh_ = functools.partial(native.hardtanh, inplace=True)
leaky_relu_ = functools.partial(native.leaky_relu, inplace=True)
relu_ = functools.partial(native.relu, inplace=True)
selu_ = functools.partial(native.selu, inplace=True)
threshold_ = functools.partial(native.threshold, inplace=True)


def _dim_of_classes(input: Tensor, dim: int | None) -> int:
    return int(input.ndim not in (0, 1, 3)) if dim is None else dim


def softmax(input: Tensor, dim: int | None = None, _stacklevel: int = 3, dtype: DType | None = None) -> Tensor:
    """Without a `dim`, it takes PyTorch's guess at that of the classes."""
    if isinstance(_stacklevel, DType):
        dtype = _stacklevel
    return native.softmax(input, _dim_of_classes(input, dim), dtype)


def log_softmax(input: Tensor, dim: int | None = None, _stacklevel: int = 3, dtype: DType | None = None) -> Tensor:
    if isinstance(_stacklevel, DType):
        dtype = _stacklevel
    return native.log_softmax(input, _dim_of_classes(input, dim), dtype)


def softmin(input: Tensor, dim: int | None = None, _stacklevel: int = 3, dtype: DType | None = None) -> Tensor:
    return native.softmin(input, _dim_of_classes(input, dim), dtype=dtype)


def gumbel_softmax(logits: Tensor, tau: float = 1, hard: bool = False, eps: float = 1e-10, dim: int = -1) -> Tensor:
    """A differentiable draw of a class. With `hard` it is one-hot, and has the gradient of the soft one."""
    uniform = rand_like(logits, dtype=DType.float32).clamp_min(2.0**-25)
    soft = ((logits - (-uniform.log()).log().to(logits.dtype)) / tau).softmax(dim)
    if not hard:
        return soft
    classes = arange(soft.size(dim), device=soft.device).view(-1, *[1] * (soft.ndim - 1 - dim % soft.ndim))
    return ops.eq(classes, soft.argmax(dim, keepdim=True)).to(soft.dtype) + (soft - soft.detach())


def _prepared_table(
    input: Tensor, weight: Tensor, max_norm: float | None, norm_type: float, scale_grad_by_freq: bool, sparse: bool
) -> Tensor:
    """Shortens the rows that `input` names, in place. The result is `weight`, with its gradient scaled if need be."""
    if max_norm is None and not scale_grad_by_freq:
        return weight
    if scale_grad_by_freq and sparse:
        raise Error("embedding: scale_grad_by_freq needs a dense gradient")
    rows, device = adopt(input).flatten(), weight.device
    uses = zeros(len(weight), 1, device=device).index_add(0, rows, ones(len(rows), 1, device=device))
    if max_norm is not None:
        with no_grad():
            lengths = weight.norm(norm_type, 1, True)
            weight.mul_(ops.where((uses > 0) & (lengths > max_norm), max_norm / (lengths + 1e-7), 1))
    if not scale_grad_by_freq:
        return weight
    fixed, shares = weight.detach(), weight / uses.clamp_min(1).to(weight.dtype)
    return ops.where(fixed.isfinite(), fixed + (shares - shares.detach()), shares)


def embedding(
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Tensor:
    """The rows of `weight` that `input` names. `max_norm` and `scale_grad_by_freq` each cost a pass over all rows."""
    table = _prepared_table(input, weight, max_norm, norm_type, scale_grad_by_freq, sparse)
    return native.embedding(input, table, padding_idx, sparse=bool(sparse))


def embedding_bag(
    input: Tensor,
    weight: Tensor,
    offsets: Tensor | None = None,
    max_norm: float | None = None,
    norm_type: float = 2,
    scale_grad_by_freq: bool = False,
    mode: str = "mean",
    sparse: bool = False,
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> Tensor:
    """The "sum", the "mean" or the "max" of each bag of rows."""
    if scale_grad_by_freq:
        raise Error("embedding_bag: has no scale_grad_by_freq; use embedding, and reduce its rows")
    return native.embedding_bag(
        input,
        _prepared_table(input, weight, max_norm, norm_type, False, sparse),
        offsets,
        mode=mode,
        sparse=bool(sparse),
        per_sample_weights=per_sample_weights,
        include_last_offset=bool(include_last_offset),
        padding_idx=padding_idx,
    )


def pdist(input: Tensor, p: float = 2) -> Tensor:
    """The distance between each row and each later one."""
    if input.ndim != 2 or not p >= 0:
        raise Error(f"pdist: needs a matrix and a p of at least 0, got {list(input.shape)} and {p}")
    first, second = ones(len(input), len(input), dtype=DType.bool, device=input.device).triu(1).nonzero().unbind(1)
    return (input.index_select(0, first) - input.index_select(0, second)).norm(p, 1)


def triplet_margin_with_distance_loss(
    anchor: Tensor,
    positive: Tensor,
    negative: Tensor,
    *,
    distance_function: Callable[[Tensor, Tensor], Tensor] | None = None,
    margin: float = 1.0,
    swap: bool = False,
    reduction: str = "mean",
) -> Tensor:
    """`triplet_margin_loss` with a distance of your own."""
    if reduction not in ("none", "mean", "sum") or not margin > 0:
        raise Error(f'triplet_margin_with_distance_loss: cannot have reduction "{reduction}" and margin {margin}')
    distance: Any = distance_function or native.pairwise_distance
    apart = distance(anchor, negative)
    if swap:
        apart = ops.minimum(apart, distance(positive, negative))
    losses: Tensor = (margin + distance(anchor, positive) - apart).clamp_min(0)
    return losses if reduction == "none" else losses.mean() if reduction == "mean" else losses.sum()


def multi_head_attention_forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    embed_dim_to_check: int,
    num_heads: int,
    in_proj_weight: Tensor | None,
    in_proj_bias: Tensor | None,
    bias_k: Tensor | None,
    bias_v: Tensor | None,
    add_zero_attn: bool,
    dropout_p: float,
    out_proj_weight: Tensor,
    out_proj_bias: Tensor | None,
    training: bool = True,
    key_padding_mask: Tensor | None = None,
    need_weights: bool = True,
    attn_mask: Tensor | None = None,
    use_separate_proj_weight: bool = False,
    q_proj_weight: Tensor | None = None,
    k_proj_weight: Tensor | None = None,
    v_proj_weight: Tensor | None = None,
    static_k: Tensor | None = None,
    static_v: Tensor | None = None,
    average_attn_weights: bool = True,
    is_causal: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """What `nn.MultiheadAttention` computes, with the sequence first."""
    if static_k is not None or static_v is not None:
        raise Error("multi_head_attention_forward: has no static_k or static_v; use scaled_dot_product_attention")
    if query.shape[-1:] != (embed_dim_to_check,):
        raise Error(f"multi_head_attention_forward: the query {list(query.shape)} is not {embed_dim_to_check} wide")
    layer = stand_in(
        num_heads=num_heads,
        dropout=dropout_p if training else 0.0,
        add_zero_attn=add_zero_attn,
        batch_first=False,
        q_proj_weight=q_proj_weight,
        k_proj_weight=k_proj_weight,
        v_proj_weight=v_proj_weight,
        in_proj_weight=None if use_separate_proj_weight else in_proj_weight,
        in_proj_bias=in_proj_bias,
        bias_k=bias_k,
        bias_v=bias_v,
    )
    switches = bool(is_causal), bool(need_weights), bool(average_attn_weights)
    heads, weights = layers.MultiheadAttention.forward(layer, query, key, value, attn_mask, key_padding_mask, *switches)
    return native.linear(heads, out_proj_weight, out_proj_bias), weights

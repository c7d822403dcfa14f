"""A call of each lowering with a formula, and of each decomposition that is differentiated, with their options.

A name begins with that of the ATen op.
"""

import torch
import torch.nn.functional as F

aten = torch.ops.aten

MATHS = """
    abs neg sign floor ceil trunc round frac reciprocal sqrt rsqrt exp exp2 expm1 log log2 log10 log1p sin cos tan tanh
    sigmoid erf sinc logit deg2rad rad2deg nan_to_num angle asin acos atan sinh cosh asinh acosh atanh erfc erfinv
    lgamma digamma
"""
ACTIVATIONS = """
    relu relu6 leaky_relu elu selu celu gelu silu mish softplus softsign logsigmoid hardtanh hardsigmoid hardswish
    hardshrink softshrink
"""
ARITHMETIC = "add sub mul div pow maximum minimum clamp_min clamp_max xlogy logaddexp logaddexp2 ldexp"
ARITHMETIC += " atan2 hypot copysign fmax fmin"
UNARY = {name: getattr(torch, name) for name in MATHS.split()}
UNARY |= {name: getattr(F, name) for name in ACTIVATIONS.split()}
UNARY |= {
    "round to decimals": lambda x: x.round(decimals=1),
    "rrelu": F.rrelu,
    "mvlgamma": lambda x: (x.abs() + 1).mvlgamma(2),
    "logit with eps": lambda x: x.logit(0.25),
    "special_entr": torch.special.entr,
    "gelu by tanh": lambda x: F.gelu(x, approximate="tanh"),
    "softplus with a threshold": lambda x: F.softplus(x, 2, 1),
    "threshold": lambda x: F.threshold(x, 1, 5),
    "clamp": lambda x: x.clamp(-1, 2),
    "clamp to a point": lambda x: x.clamp(1, 1),
    "clamp between crossed bounds": lambda x: x.clamp(1, -1),
    "clamp_min by a number": lambda x: x.clamp_min(0),
    "clamp_max by a number": lambda x: x.clamp_max(0),
    "pow of a number": lambda x: 2**x,
    "xlogy of a number": lambda x: torch.xlogy(0, x),
    **{f"pow {power}": lambda x, power=power: x**power for power in (0, 1, 2, 3, 0.5, -0.5, -1, -2, 1.5)},
}

BINARY = {name: getattr(torch, name) for name in ARITHMETIC.split()}
BINARY |= {
    "fmod": torch.fmod,
    "remainder": torch.remainder,
    "add with alpha": lambda a, b: torch.add(a, b, alpha=3),
    "rsub with alpha": lambda a, b: torch.rsub(a, b, alpha=3),
    "div floor": lambda a, b: torch.div(a, b, rounding_mode="floor"),
    "div trunc": lambda a, b: torch.div(a, b, rounding_mode="trunc"),
    "special_xlog1py": torch.special.xlog1py,
    "_prelu_kernel": aten._prelu_kernel,
    "mse_loss": lambda a, b: F.mse_loss(a, b, reduction="none"),
    "huber_loss": lambda a, b: F.huber_loss(a, b, reduction="none", delta=0.5),
    "smooth_l1_loss": lambda a, b: F.smooth_l1_loss(a, b, reduction="none", beta=2),
}

TERNARY = {
    "clamp between tensors": torch.clamp,
    "lerp": torch.lerp,
    "addcmul": lambda a, b, c: torch.addcmul(a, b, c, value=3),
    "addcdiv": lambda a, b, c: aten.addcdiv(a, b, c, value=3),
}

#: Each takes two tensors of the shape [2, 4, 6].
SHAPED = {
    "sum": lambda a, b: (a.sum(), a.sum(1)),
    "mean": lambda a, b: (a.mean(), a.mean((0, 2), True)),
    "nansum": lambda a, b: a.nansum(1),
    "cumsum": lambda a, b: a.cumsum(2),
    "prod": lambda a, b: (a.prod(1), b.nan_to_num(3, 3, -3).cumprod(1)),
    "cummax": lambda a, b: (*a.cummax(2), *b.cummin(1)),
    "logcumsumexp": lambda a, b: torch.cat([b[:, :1].nan_to_num(0, 0, 0), a.clamp_max(99)], 1).logcumsumexp(1),
    "median": lambda a, b: (a.median(), *b.median(2)),
    "amax": lambda a, b: (a.amax((0, 2)), b.amin(1)),
    "max": lambda a, b: (a.max(), b.min()),
    "max along a dimension": lambda a, b: (*a.max(1), *b.min(2)),
    "aminmax": lambda a, b: a.aminmax(dim=1),
    "sort": lambda a, b: (*a.sort(stable=True), *b.sort(dim=1, descending=True, stable=True)),
    "var": lambda a, b: (a.var(1), *torch.std_mean(b, 1, correction=0)),
    "logsumexp": lambda a, b: a.logsumexp(1),
    "_softmax": lambda a, b: (a.softmax(1), b.log_softmax(1)),
    "linalg_vector_norm": lambda a, b: (a.norm(2, 1), b.norm(1, 1)),
    "linalg_vector_norm of other orders": lambda a, b: (a.where(a == a, 1).norm(3, 1), b.norm(torch.inf, 1)),
    "norm": lambda a, b: aten.norm.Scalar(a[0, 0], 2),
    "dist": lambda a, b: torch.dist(a[0, 0], b[0, 0]),
    "cosine_similarity": lambda a, b: F.cosine_similarity(a, b, 0),
    "matmul": lambda a, b: a @ b.mT,
    "addmm": lambda a, b: torch.addmm(a[1, :, :4], a[0], b[0].t(), beta=0.5, alpha=0.001),
    "baddbmm without its term": lambda a, b: torch.baddbmm(a[..., :4], a, b.mT, beta=0, alpha=0.001),
    "addr": lambda a, b: torch.addr(a[0], b[0, :, 0], b[1, 0], beta=2, alpha=0.001),
    "vdot": lambda a, b: torch.vdot(a[0, 0], b[0, 0]),
    "linalg_cross": lambda a, b: torch.linalg.cross(a[..., :3], b[..., :3]),
    "trace": lambda a, b: a[0].trace(),
    "glu": lambda a, b: F.glu(a),
    "layer_norm": lambda a, b: F.layer_norm(a, [6], b[0, 0], b[0, 1], 0.5),
    "native_layer_norm": lambda a, b: torch.native_layer_norm(a, [6], b[0, 0], None, 0.5)[0],
    "rms_norm": lambda a, b: F.rms_norm(a, [6], b[0, 0], 0.5),
    "group_norm": lambda a, b: F.group_norm(a, 2, b[0, :, 0], b[0, :, 1], 0.5),
    "native_group_norm": lambda a, b: torch.native_group_norm(a, b[0, :, 0], None, 2, 4, 6, 2, 0.5)[0],
    "_native_batch_norm_legit": lambda a, b: F.batch_norm(a, None, None, b[0, :, 0], b[0, :, 1], True, eps=0.5),
    "_native_batch_norm_legit_no_training": lambda a, b: F.batch_norm(a, a.new_ones(4), a.new_ones(4), b[0, :, 0]),
    "_batch_norm_with_update": lambda a, b: aten._batch_norm_with_update(
        a, b[0, :, 0], b[0, :, 1], a.new_ones(4), a.new_ones(4), 0.1, 0.5
    )[0],
    "_weight_norm_interface": lambda a, b: torch._weight_norm(a[0].clone(), b[0, :, :1].clone()),
    "cross_entropy_loss": lambda a, b: F.cross_entropy(
        a[0], torch.tensor([0, 5, 2, 2]), ignore_index=5, reduction="none", label_smoothing=0.25
    ),
    "soft_margin_loss": lambda a, b: F.soft_margin_loss(a, b.detach().sign(), reduction="none"),
    "binary_cross_entropy": lambda a, b: F.binary_cross_entropy(
        *(x.where((x >= 0) & (x <= 1), 0.75) for x in (a, b)), reduction="none"
    ),
    "binary_cross_entropy_with_logits": lambda a, b: F.binary_cross_entropy_with_logits(
        a, b.detach().gt(0).to(a.dtype), reduction="none", pos_weight=a.new_full([6], 2)
    ),
    "max_pool2d_with_indices": lambda a, b: (
        *F.max_pool2d(a, 3, 2, 1, ceil_mode=True, return_indices=True),
        F.max_pool1d(b, 2, 1, dilation=2),
    ),
    "max_pool3d_with_indices": lambda a, b: F.max_pool3d(a[None], (2, 2, 3), padding=1, return_indices=True),
    "adaptive_max_pool2d": lambda a, b: (F.adaptive_max_pool1d(a, 1), *F.adaptive_max_pool2d(b, (3, 4), True)),
    "adaptive_max_pool3d": lambda a, b: F.adaptive_max_pool3d(a[None], (1, 1, 4), True),
    "_adaptive_avg_pool2d": lambda a, b: F.adaptive_avg_pool2d(a, (3, 4)),
    "avg_pool2d": lambda a, b: (F.avg_pool2d(a, 3, 2, 1, True, False), F.avg_pool1d(b, 2)),
    "upsample_nearest1d": lambda a, b: F.interpolate(a, scale_factor=1.7),
    "upsample_linear1d": lambda a, b: F.interpolate(a, 9, mode="linear"),
    "upsample_bilinear2d": lambda a, b: F.interpolate(a[None], (3, 7), mode="bilinear", align_corners=True),
    "upsample_bicubic2d": lambda a, b: F.interpolate(a[None], (3, 7), mode="bicubic"),
    "upsample_trilinear3d": lambda a, b: F.interpolate(a[None, None], (3, 3, 7), mode="trilinear"),
    "affine_grid_generator": lambda a, b: F.affine_grid(a[:, :2, :3], [2, 1, 2, 4], align_corners=False),
    "embedding": lambda a, b: F.embedding(torch.tensor([0, 1, 1, 3]), a[0], padding_idx=3, scale_grad_by_freq=True),
    "index": lambda a, b: a[:, torch.tensor([1, 1, -1])],
    "take": lambda a, b: a.take(torch.tensor([1, 1, -1])),
    "index_put twice in one place": lambda a, b: a[0].index_put([torch.tensor([1, 3, 1])], b[0, :3].nan_to_num()),
    "index_put of one number": lambda a, b: a[0].index_put([torch.tensor([1, 1])], b[0, 0, 0].nan_to_num()),
    "index_copy twice in one place": lambda a, b: a.index_copy(1, torch.tensor([1, 3, 1]), b[:, :3].nan_to_num()),
    "scatter twice in one place": lambda a, b: a[0].scatter(
        1, torch.tensor([[1, 3, 1], [0, 0, 0]]), b[0, :2, :3].nan_to_num()
    ),
    "index_put by a mask": lambda a, b: (
        a.index_put([torch.tensor([[True, False, True, False], [False, False, False, True]])], b[0, :3]),
        a.index_put([b[..., 0] > 0], b[0, 0], accumulate=True),
    ),
    "masked_scatter": lambda a, b: a.masked_scatter(a > 0, b),
    "scatter_reduce": lambda a, b: [
        a.scatter_reduce(1, torch.tensor([1, 3, 1, 1]).expand(2, 6, 4).mT, b, reduce) for reduce in ("amax", "mean")
    ],
    "index_add": lambda a, b: a.index_add(1, torch.tensor([1, 3, 0]), b[:, :3], alpha=-3),
    "index_fill": lambda a, b: a.index_fill(1, torch.tensor([1, 1]), b[0, 0, 0]),
    "masked_fill": lambda a, b: a.masked_fill(b > 0, b[0, 0, 0]),
    "_unsafe_masked_index": lambda a, b: aten._unsafe_masked_index(a, b > 0, [torch.tensor([1, 1])], 2),
    "_unsafe_masked_index_put_accumulate": lambda a, b: aten._unsafe_masked_index_put_accumulate(
        a, b > 0, [torch.tensor([1, 0])], b
    ),
    "reflection_pad1d reflection_pad2d reflection_pad3d": lambda a, b: [
        F.pad(x, (1, 1) * (x.dim() - 1), "reflect") for x in (a[0], a, b[None])
    ],
    "replication_pad1d replication_pad2d replication_pad3d": lambda a, b: [
        F.pad(x, (2, 1) * (x.dim() - 1), "replicate") for x in (a[0], a, b[None])
    ],
    "im2col col2im": lambda a, b: (F.unfold(a, 2, padding=1), F.fold(b, (3, 4), 2)),
    "pixel_shuffle pixel_unshuffle channel_shuffle": lambda a, b: (
        F.pixel_shuffle(a.transpose(0, 1), 2),
        F.pixel_unshuffle(b, 2),
        F.channel_shuffle(b, 2),
    ),
    "stack split rot90 block_diag diag_embed": lambda a, b: (
        torch.stack(a.split(2, 2)),
        b[1].rot90(),
        torch.block_diag(a[0], b[0]),
        torch.diag_embed(b[0], 1),
    ),
    "alias_copy t_copy transpose_copy permute_copy view_copy squeeze_copy unsqueeze_copy": lambda a, b: (
        aten.t_copy(aten.view_copy(aten.permute_copy(aten.alias_copy(a), [2, 0, 1]), [12, 4])),
        aten.squeeze_copy(aten.transpose_copy(aten.unsqueeze_copy(b, 0), 0, 2)),
    ),
    "diagonal_copy expand_copy narrow_copy split_with_sizes_copy unbind_copy unfold_copy": lambda a, b: (
        *aten.unbind_copy(aten.expand_copy(aten.diagonal_copy(a), [2, 6, 2])),
        *aten.split_with_sizes_copy(aten.unfold_copy(b, 2, 3, 2), [1, 1]),
        aten.narrow_copy(b.detach(), 1, 1, 2),
    ),
}

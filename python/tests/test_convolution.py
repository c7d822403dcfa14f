"""The ops on images give PyTorch's values and gradients."""

import itertools
import math
import os
import random
import subprocess
import sys

import pytest
import torch
import warmfuse as wf
from warmfuse.nn import functional as F


def ours(tensor):
    return wf.from_dlpack(tensor.detach().clone()).to(wf.get_default_device()).requires_grad_(tensor.requires_grad)


def theirs(tensor):
    return torch.from_dlpack(tensor.detach().cpu())


def randn(*shape, dtype=torch.float64):
    return torch.randn(shape, dtype=dtype).requires_grad_()


def compare(function, *inputs, second_order=False, **tolerance):
    """`function` takes a library's functional module and the inputs."""
    results = []
    for library, convert in (torch, lambda x: x.detach().clone().requires_grad_(x.requires_grad)), (wf, ours):
        given = [convert(x) for x in inputs]
        leaves = [x for x in given if x.requires_grad]
        outputs = function(library.nn.functional, *given)
        outputs = list(outputs) if isinstance(outputs, tuple) else [outputs]
        seed = torch.randn(tuple(outputs[0].shape), dtype=inputs[0].dtype, generator=torch.Generator().manual_seed(0))
        if second_order:
            first = library.autograd.grad((outputs[0] * outputs[0]).sum(), leaves, create_graph=True)
            outputs += library.autograd.grad(sum((each * each).sum() for each in first), leaves)
        elif leaves:
            outputs += library.autograd.grad(outputs[0], leaves, convert(seed))
        results.append([*outputs, *given])
    torch.testing.assert_close([theirs(x) for x in results[1]], results[0], equal_nan=True, **tolerance)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("axes", [1, 2, 3])
def test_random_convolutions(axes, transposed):
    draw = random.Random(axes)
    for _ in range(12):
        kernel, stride, dilation, padding = (
            [draw.randint(*span) for _ in range(axes)] for span in [(1, 4), (1, 3), (1, 2), (0, 2)]
        )
        groups, inputs, outputs = draw.choice([(1, 3, 5), (1, 17, 2), (2, 3, 2), (9, 1, 1), (3, 1, 2)])
        sizes = [d * (k - 1) + draw.randint(1, 6) + 4 * transposed for k, d in zip(kernel, dilation, strict=True)]
        options = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
        weight = randn(groups * inputs, outputs, *kernel) if transposed else randn(groups * outputs, inputs, *kernel)
        if transposed:
            options["output_padding"] = [draw.randrange(each) for each in stride]
        name = f"conv{'_transpose' * transposed}{axes}d"
        x, bias = randn(2, groups * inputs, *sizes), randn(groups * outputs)
        compare(lambda f, *args: getattr(f, name)(*args, **options), x, weight, bias)  # noqa: B023


@pytest.mark.parametrize(
    ("image", "weight", "options"),
    [
        ((3, 70, 13, 11), (150, 70, 3, 3), {"padding": 1}),
        ((5, 300, 18, 17), (40, 300, 3, 3), {"padding": (0, 3)}),
        ((1, 32, 1, 1), (33, 32, 3, 3), {"padding": 1}),
        ((2, 70, 9, 8), (150, 70, 3, 2), {"padding": 1}),
        ((2, 64, 12, 12), (80, 64, 3, 3), {"padding": 1, "stride": 2}),
        ((2, 3, 40, 40), (20, 3, 7, 7), {"padding": 3, "stride": 2}),
        ((2, 40, 9, 9), (24, 40, 1, 1), {}),
        ((2, 40, 9, 9), (24, 40, 1, 1), {"stride": 2}),
        ((3, 44, 20, 21), (44, 1, 3, 3), {"padding": 1, "groups": 44}),
        ((3, 44, 20, 21), (44, 1, 5, 5), {"padding": 2, "groups": 44, "stride": 2}),
        ((4, 7, 6), (5, 4, 2, 3), {"padding": "same", "dilation": (1, 2)}),
        ((1, 4, 2, 2), (5, 4, 2, 2), {"padding": 4, "stride": 5}),
        ((0, 4, 5, 5), (5, 4, 3, 3), {"padding": "valid"}),
    ],
)
@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_float32_convolutions_of_several_blocks(image, weight, options):
    x, w = randn(*image, dtype=torch.float32), randn(*weight, dtype=torch.float32)
    compare(lambda f, *args: f.conv2d(*args, **options), x, w, rtol=1e-4, atol=3e-4)


@pytest.mark.parametrize("name", ["conv2d", "conv_transpose2d"])
def test_second_derivatives(name):
    def block(f, x, w):
        y = f.batch_norm(getattr(f, name)(x, w, stride=2, padding=1), None, None, training=True)
        return f.max_pool2d(y.tanh(), 2)

    compare(block, randn(2, 4, 7, 6), randn(4, 4, 3, 3), second_order=True)


@pytest.mark.parametrize("dims", [(0, None), (None, 0), (0, 0)])
def test_vmap_of_a_convolution_and_of_its_gradients(dims):
    def per_example(f, x, w):
        library = wf if f is F else torch
        gradients = library.func.grad(lambda x, w: f.conv2d(x, w, stride=2, groups=2).square().sum(), argnums=(0, 1))
        return tuple(library.vmap(gradients, in_dims=dims)(x, w))

    shapes = (2, 4, 6, 5), (6, 2, 3, 2)
    compare(per_example, *(randn(*[3] * (dim == 0), *shape).detach() for dim, shape in zip(dims, shapes, strict=True)))


def test_autocast_rounds_the_operands_and_the_result_once():
    x, w, b = (torch.randn(shape) for shape in [(2, 5, 6, 6), (4, 5, 3, 3), (4,)])
    with wf.autocast(wf.get_default_device().type, wf.bfloat16):
        result = theirs(F.conv2d(ours(x), ours(w), ours(b)))
    exact = torch.nn.functional.conv2d(*(each.bfloat16().double() for each in (x, w, b)))
    torch.testing.assert_close(result, exact.bfloat16(), rtol=2**-7, atol=1e-6)


@pytest.mark.parametrize("axes", [1, 2, 3])
def test_random_pooling(axes):
    draw = random.Random(axes)
    for _ in range(8):
        kernel, stride, dilation = ([draw.randint(1, most) for _ in range(axes)] for most in (4, 3, 2))
        padding, ceil, counts = [draw.randint(0, k // 2) for k in kernel], draw.random() < 0.5, draw.random() < 0.5
        x = randn(*draw.choice([(2, 3), (3,)]), *(draw.randint(7, 9) for _ in range(axes)))
        sizes = [draw.randint(1, 10) for _ in range(axes)]
        tied = x.detach().round().requires_grad_()
        for name, data, arguments in [
            ("max_pool", tied, (kernel, stride, padding, dilation, ceil, True)),
            ("avg_pool", x, (kernel, stride, padding, ceil, counts)),
            ("adaptive_max_pool", tied, (sizes, True)),
            ("adaptive_avg_pool", x, (sizes,)),
        ]:
            compare(lambda f, x: getattr(f, f"{name}{axes}d")(x, *arguments), data)  # noqa: B023


@pytest.mark.parametrize("kernel", [2, 4])
def test_the_last_nan_of_a_window_wins(kernel):
    x = torch.randn(1, 2, 4, 4, dtype=torch.float64)
    x[0, 0, 0, 1] = x[0, 0, 1, 0] = torch.nan
    x[0, 1] = -torch.inf
    compare(lambda f, x: f.max_pool2d(x, kernel, return_indices=True), x.requires_grad_())


def test_the_edges_of_pooling():
    compare(lambda f, x: f.max_pool1d(x, 2, 1, 1, 2), randn(1, 2, 1).detach())
    compare(lambda f, x: f.avg_pool2d(x, 3, divisor_override=2), randn(1, 2, 7, 7))
    compare(lambda f, x: f.adaptive_avg_pool2d(x, (None, 2)), randn(1, 2, 3, 7))
    compare(lambda f, x: f.adaptive_avg_pool2d(x, 1), randn(2, 3, 5, 7))
    compare(lambda f, x: f.max_pool2d(x, 2), randn(0, 3, 4, 4))


@pytest.mark.parametrize("shape", [(4, 6, 5), (3, 6, 4, 5), (2, 6, 2, 3, 4)])
@pytest.mark.parametrize("training", [False, True])
def test_norms_and_their_running_statistics(shape, training):
    state = torch.randn(6, dtype=torch.float64), torch.rand(6, dtype=torch.float64)
    inputs = randn(*shape), *state, randn(6), randn(6)
    compare(lambda f, *args: f.batch_norm(*args, training, 0.3), *inputs)
    compare(lambda f, *args: f.instance_norm(*args, training, 0.3), *inputs)
    compare(lambda f, x, w, b: f.group_norm(x, 3 if training else 1, w, b), inputs[0], *inputs[3:])


@pytest.mark.parametrize(("dtype", "mean"), [(torch.float32, 1e4), (torch.float64, 1e10)])
def test_a_large_mean_does_not_spoil_the_variance(dtype, mean):
    x = (torch.randn(50, 3, dtype=torch.float64) + mean).to(dtype)
    variance = wf.ones(3, dtype=ours(x).dtype)
    F.batch_norm(ours(x), wf.zeros_like(variance), variance, training=True, momentum=1.0)
    torch.testing.assert_close(theirs(variance), (x.double() - mean).var(0).to(dtype))


@pytest.mark.parametrize(
    ("mode", "axes"),
    [
        *itertools.product(["nearest", "nearest-exact", "area"], [1, 2]),
        ("linear", 1),
        ("bilinear", 2),
        ("bicubic", 2),
        ("trilinear", 3),
    ],
)
def test_interpolation(mode, axes):
    x = randn(2, 3, *[7, 10, 4][:axes])
    smooth = "linear" in mode or "cubic" in mode
    sizings = {"size": [12, 3, 1][:axes]}, {"scale_factor": 1.7}, {"scale_factor": 0.6, "recompute_scale_factor": True}
    for sizing, aligned, antialias in itertools.product(
        sizings, [False, True] if smooth else [None], {False, smooth and axes == 2}
    ):
        compare(lambda f, x: f.interpolate(x, mode=mode, align_corners=aligned, antialias=antialias, **sizing), x)  # noqa: B023


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("mode", ["nearest", "nearest-exact"])
def test_the_nearest_pixel_where_rounding_decides(mode, dtype):
    by_factor = [(n, {"scale_factor": factor}) for n, factor in [(10, 1.05), (10, 2.09), (30, 1.1), (130, 1.3)]]
    by_size = [(n, {"size": size}) for n, size in [(14, 46), (26, 22), (30, 29)]]
    for (n, sizing), others in itertools.product(by_factor + by_size, [(), (2,)]):
        x = torch.randn(1, 2, *others, n, dtype=dtype)
        compare(lambda f, x: f.interpolate(x, mode=mode, **sizing), x, rtol=0, atol=0)  # noqa: B023


@pytest.mark.parametrize(("mode", "sizes"), [("nearest", [10]), ("nearest", [10, 2]), ("bicubic", [10, 2])], ids=str)
def test_the_gradient_of_an_interpolation_is_that_of_pytorchs_result(mode, sizes):
    """PyTorch's own backward takes an axis that keeps its size for a copy, even where its forward does not."""
    basis = torch.eye(math.prod(sizes), dtype=torch.float64).view(-1, 1, *sizes)
    matrix = torch.nn.functional.interpolate(basis, scale_factor=1.05, mode=mode).flatten(1)
    x, seed = ours(randn(1, 1, *sizes)), torch.randn(1, 1, *sizes, dtype=torch.float64)
    F.interpolate(x, scale_factor=1.05, mode=mode).backward(ours(seed))
    torch.testing.assert_close(theirs(x.grad).flatten(), matrix @ seed.flatten())


@pytest.mark.parametrize("mode", ["reflect", "replicate", "circular"])
def test_padding_modes(mode):
    compare(lambda f, x: f.pad(x, (1, 3, 2, 0), mode), randn(2, 3, 4, 5))
    compare(lambda f, x: f.pad(x, (-1, 2), mode), randn(2, 3, 5))


def test_patches_and_shuffled_pixels():
    compare(lambda f, x: f.unfold(x, (2, 3), (2, 1), 1, (1, 2)), randn(2, 3, 6, 7))
    compare(lambda f, x: f.fold(x, (6, 7), (2, 3), (2, 1), 1, (1, 2)), randn(18, 24))
    compare(lambda f, x: f.pixel_shuffle(x, 2), randn(2, 8, 3, 4))
    compare(lambda f, x: f.pixel_unshuffle(x, 3), randn(2, 6, 9))


@pytest.mark.parametrize(("widths", "value"), [((0, 1, 2, 0), 0), ((1, 1, -1, 2), 0), ((1, 2), 3)])
def test_padding_before_a_compiled_convolution(widths, value):
    def padded(f, x, w):
        def body(x, w):
            return f.conv2d(f.pad(x.tanh(), widths, value=value), w, stride=2, padding=1)

        return (wf.jit(body) if f is F else body)(x, w)

    compare(padded, randn(2, 3, 6, 7), randn(4, 3, 3, 3))


DIGEST = """
import hashlib, warmfuse as wf
wf.manual_seed(0)
for weight, options in [((140, 40, 3, 3), {}), ((140, 40, 3, 3), {"stride": 2}), ((40, 1, 3, 3), {"groups": 40})]:
    x, w = wf.randn(3, 40, 30, 29).requires_grad_(), wf.randn(weight).requires_grad_()
    y = wf.nn.functional.conv2d(x, w, padding=1, **options)
    for each in y.detach(), *wf.autograd.grad(y, [x, w], wf.randn(y.shape)):
        print(hashlib.sha1(each.numpy().tobytes()).hexdigest())
"""


def test_the_bits_do_not_depend_on_the_threads():
    one, five = (
        subprocess.check_output(
            [sys.executable, "-c", DIGEST], env=os.environ | {"WARMFUSE_NUM_THREADS": count}
        ).split()
        for count in "15"
    )
    assert len(one) == 9
    assert one == five


def test_results_can_be_viewed_as_contiguous_ones():
    compare(lambda f, x, w: f.max_pool2d(f.conv2d(x, w).relu_(), 2).view(2, -1), randn(2, 3, 6, 6), randn(4, 3, 3, 3))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ("conv2d(x, w[:, :2])", r"conv2d: the input \[2, 3, 5, 5\] has 3 channels"),
        ("conv2d(x, w.double())", "needs one dtype"),
        ("conv2d(x, w, w)", "the bias is"),
        ("conv2d(x, w, stride=0)", "stride is"),
        ("conv2d(x, w, padding=-1)", "padding is"),
        ("conv2d(x, w, padding=2**40)", "padding is"),
        ("conv2d(x, w, padding='full')", 'must be "valid", "same"'),
        ("conv2d(x, w, padding='same', stride=2)", "needs a stride of 1"),
        ("conv2d(x, w, dilation=3)", "does not fit into the padded image"),
        ("conv2d(x, w, groups=3)", "cannot be cut into 3 groups"),
        ("conv1d(x, w)", "must have 3 dimensions"),
        ("conv_transpose2d(x, w[:3], output_padding=1)", "must be less than the stride"),
        ("max_pool2d(x, 2, padding=2)", "more than half of the kernel"),
        ("avg_pool2d(x, 6)", "does not fit"),
        ("batch_norm(x, None, None)", "needs running_mean and running_var"),
        ("batch_norm(x[:1, :, :1, :1], None, None, training=True)", "more than 1 value per channel"),
        ("group_norm(x, 2)", "cannot be cut into 2 groups"),
        ("interpolate(x)", "either size or scale_factor"),
        ("interpolate(x, 3, mode='linear')", "needs 3 dimensions"),
        ("pad(x, (5, 0), 'reflect')", "too short"),
        ("fold(x[0], 4, 2)", "must hold 9 patches"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(wf.Error, match=message):
        eval(call, vars(F) | {"x": wf.ones(2, 3, 5, 5), "w": wf.ones(4, 3, 3, 3)})

"""Convolutional networks compile whole."""

import copy

import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from comparison import strict
from torch import nn

MODELS = {
    "resnet": lambda: hf.ResNetForImageClassification(
        hf.ResNetConfig(layer_type="basic", embedding_size=8, depths=[1, 1], hidden_sizes=[8, 16])
    ),
    "inverted residual": lambda: hf.models.mobilenet_v2.modeling_mobilenet_v2.MobileNetV2InvertedResidual(
        hf.MobileNetV2Config(), 3, 8, stride=2
    ),
    "decoder": lambda: nn.Sequential(
        nn.ConvTranspose2d(3, 6, 4, 2, 1), nn.GroupNorm(2, 6), nn.Conv2d(6, 4, 3, groups=2, dilation=2), nn.AvgPool2d(2)
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_outputs_gradients_and_statistics_are_eager_modes(name):
    torch.manual_seed(0)
    ours = MODELS[name]().double()
    theirs = copy.deepcopy(ours)
    compiled = torch.compile(ours, backend="warmfuse_strict", fullgraph=True)
    for training in True, True, False:
        x = torch.randn(2, 3, 20, 17, dtype=torch.float64, requires_grad=True)
        found = []
        for model, run in (ours, compiled), (theirs, theirs):
            model.train(training)
            y = run(x)
            y = getattr(y, "logits", y)
            found.append([y, torch.autograd.grad(y.sin().sum(), [x, *model.parameters()]), dict(model.state_dict())])
        torch.testing.assert_close(*found)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_a_channels_last_image_comes_back_in_the_layout_asked_for(layout):
    def function(x):
        return x.sin().clone(memory_format=layout), x * 2

    x = torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last).requires_grad_()
    found, expected = (each(x) for each in (torch.compile(function, backend="warmfuse_strict"), function))
    torch.testing.assert_close(found, expected, check_stride=True)
    torch.testing.assert_close(*(torch.autograd.grad((a * b).sum(), x) for a, b in (found, expected)))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_under_autocast_a_convolution_sums_in_float32_and_rounds_once(dtype):
    def function(*args):
        with torch.autocast("cpu", dtype):
            return F.conv2d(*args, padding=1, groups=2)

    # Small whole numbers are exact in 16 bits, and their sums in float32.
    args = [torch.randint(-9, 10, shape).float().requires_grad_() for shape in [(2, 6, 7, 5), (4, 3, 3, 3), (4,)]]
    found, exact = strict(function)(*args), F.conv2d(*args, padding=1, groups=2)
    assert found.dtype == dtype and torch.equal(found, exact.to(dtype))
    for got, wanted in zip(*(torch.autograd.grad(y.float().sum(), args) for y in (found, exact)), strict=True):
        assert torch.equal(got, wanted.to(dtype).float())

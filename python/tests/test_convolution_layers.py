"""The layers on images have PyTorch's arguments, state and arithmetic, and a network of them trains alike."""

import inspect

import pytest
import torch
import warmfuse as wf
from warmfuse.nn import _convolution, _padding, _pooling

NAMES = [*_convolution.__all__, *_padding.__all__, *_pooling.__all__]


def as_torch(tensor):
    return torch.from_dlpack(tensor.detach().cpu())


def as_ours(tensor):
    return wf.from_dlpack(tensor.detach().clone()).to(wf.get_default_device())


def twins(make):
    torch.manual_seed(0)
    ours, theirs = make(wf), make(torch)
    assert list(ours.state_dict()) == list(theirs.state_dict())
    ours.load_state_dict({key: as_ours(value) for key, value in theirs.state_dict().items()})
    return ours, theirs


def expect_same_state(ours, theirs):
    torch.testing.assert_close(
        {key: as_torch(value) for key, value in ours.state_dict().items()}, dict(theirs.state_dict())
    )


@pytest.mark.parametrize("name", NAMES)
def test_arguments_have_pytorchs_names_places_and_defaults(name):
    ours, theirs = (inspect.signature(getattr(m.nn, name).__init__).parameters for m in (wf, torch))
    assert [(key, p.default, p.kind) for key, p in ours.items() if key in theirs] == [
        (key, p.default, p.kind) for key, p in theirs.items()
    ]


@pytest.mark.parametrize(
    ("expression", "shape"),
    [
        ("Conv1d(4, 6, 4, padding='same', padding_mode='circular')", (2, 4, 7)),
        ("Conv2d(4, 6, (3, 2), 2, (2, 1), 1, 2, False, 'reflect')", (4, 7, 6)),
        ("Conv3d(2, 3, 2, padding=1, padding_mode='replicate')", (1, 2, 3, 4, 3)),
        ("ConvTranspose2d(4, 6, 3, 2, 1, 1, 2)", (2, 4, 3, 4)),
        ("BatchNorm1d(4, momentum=None)", (5, 4)),
        ("BatchNorm2d(4, 0.1, 0.3, bias=False)", (2, 4, 3, 3)),
        ("BatchNorm3d(4, affine=False, track_running_stats=False)", (2, 4, 2, 2, 2)),
        ("InstanceNorm1d(4)", (4, 5)),
        ("InstanceNorm2d(4, affine=True, track_running_stats=True)", (2, 4, 3, 3)),
        ("GroupNorm(2, 4)", (3, 4)),
        ("MaxPool2d(3, 2, 1, ceil_mode=True)", (2, 4, 6, 6)),
        ("AvgPool1d(2)", (2, 4, 7)),
        ("AdaptiveMaxPool3d(2)", (4, 3, 3, 5)),
        ("Upsample(scale_factor=(2, 1.5), mode='bilinear')", (1, 2, 3, 4)),
        ("UpsamplingBilinear2d(5)", (1, 2, 3, 4)),
        ("ConstantPad2d(1, 3.0)", (2, 3)),
        ("ReflectionPad1d((2, 1))", (2, 3)),
    ],
)
def test_outputs_and_state_are_pytorchs_in_both_modes(expression, shape):
    ours, theirs = twins(lambda library: eval(expression, vars(library.nn)))
    for training in True, True, False:
        x = torch.randn(shape)
        torch.testing.assert_close(as_torch(ours.train(training)(as_ours(x))), theirs.train(training)(x))
        expect_same_state(ours, theirs)


def test_parameters_start_as_in_pytorch():
    for make, fan_in in (
        (lambda nn: nn.Conv2d(20, 400, 3, groups=2), 90),
        (lambda nn: nn.ConvTranspose1d(9, 400, 2), 800),
    ):
        for parameter in make(wf.nn).parameters():
            assert 0.95 < as_torch(parameter).abs().max() * fan_in**0.5 <= 1
    expect_same_state(wf.nn.BatchNorm2d(3, dtype=wf.float64), torch.nn.BatchNorm2d(3, dtype=torch.float64))


def test_a_transposed_convolution_takes_an_output_size():
    ours, theirs = twins(lambda library: library.nn.ConvTranspose2d(2, 3, 3, stride=2))
    x = torch.randn(1, 2, 3, 3)
    torch.testing.assert_close(as_torch(ours(as_ours(x), output_size=(8, 7))), theirs(x, output_size=(8, 7)))
    with pytest.raises(wf.Error, match="needs from 7 to 8 in place of 9"):
        ours(as_ours(x), output_size=(9, 7))


def network(library):
    nn = library.nn

    class Network(nn.Module):
        def __init__(self):
            super().__init__()
            self.stem = nn.Sequential(nn.Conv2d(3, 8, 3, 2, 1), nn.BatchNorm2d(8), nn.ReLU(True), nn.MaxPool2d(3, 2, 1))
            self.block = nn.Sequential(nn.Conv2d(8, 8, 3, padding=1, groups=8), nn.GroupNorm(2, 8), nn.Conv2d(8, 8, 1))
            self.head = nn.Linear(16, 4)

        def forward(self, x):
            x = self.stem(x)
            y = self.block(x)
            y += x
            return self.head(nn.functional.adaptive_avg_pool2d(library.cat([x, y.relu()], 1), 1).flatten(1))

    return Network()


def training_step(library, model):
    optimizer = library.optim.SGD(model.parameters(), lr=0.1)

    def step(x):
        optimizer.zero_grad()
        loss = model(x).square().mean()
        loss.backward()
        optimizer.step()
        return loss

    return step


@pytest.mark.parametrize("compiled", [None, "forward", "step"])
def test_a_network_trains_as_in_pytorch(compiled):
    ours, theirs = twins(network)
    if compiled == "forward":
        ours.forward = wf.jit(ours.forward)
    step, their_step = training_step(wf, ours), training_step(torch, theirs)
    step = wf.jit(step, capture="once") if compiled == "step" else step
    for _ in range(3):
        x = torch.randn(2, 3, 17, 14)
        torch.testing.assert_close(as_torch(step(as_ours(x))), their_step(x))
    expect_same_state(ours, theirs)


def test_a_new_image_size_compiles_no_kernel():
    step = wf.jit(training_step(wf, network(wf)))
    images = [wf.randn(size) for size in [(2, 3, 32, 32), (2, 3, 32, 32), (2, 3, 45, 29), (3, 3, 24, 50)]]
    counts = []
    for x in images:
        step(x)
        counts.append(wf.stats().kernels_compiled + wf.stats().kernels_loaded)
    assert counts[1:] == [counts[1]] * 3


def test_the_gradient_of_a_channels_last_value_that_later_ops_read():
    def gradient(library, x, w):
        hidden = library.nn.functional.conv2d(x, w).tanh()
        return library.autograd.grad((hidden * hidden + hidden.exp()).sum(), [hidden])[0]

    x, w = torch.randn(2, 3, 5, 4), torch.randn(4, 3, 2, 2, requires_grad=True)
    result = wf.jit(lambda x, w: gradient(wf, x, w))(as_ours(x), as_ours(w).requires_grad_())
    torch.testing.assert_close(as_torch(result), gradient(torch, x, w))

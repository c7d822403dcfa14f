"""NumPy's arrays and PyTorch's tensors as arguments."""

import numpy as np
import pytest
import torch
import warmfuse as wf
from warmfuse import nn

WRAPS = [lambda body: body, wf.jit, wf.jit(capture="once")]


class Flat(nn.Linear):
    def forward(self, input):
        return super().forward(input.view(input.size(0), -1))


@pytest.mark.parametrize("wrap", WRAPS)
@pytest.mark.parametrize("foreign", [torch.clone, torch.Tensor.numpy])
def test_a_module_takes_each_new_batch(wrap, foreign):
    layer = Flat(4, 2)
    call = wrap(layer)
    for batch in torch.randn(3, 5, 2, 2):
        expected = layer(wf.tensor(batch))
        assert call(foreign(batch)).allclose(expected)
        assert call(input=foreign(batch)).allclose(expected)


def test_a_capture_replays_on_a_dict_of_arrays():
    total = wf.jit(lambda batch: batch["x"].sum() + batch["y"][0], capture="once")
    assert [total({"x": torch.full((2,), i), "y": [np.array(i)]}).item() for i in range(3)] == [0, 3, 6]
    assert total.stats().replays == 2


def test_what_no_tensor_can_hold_is_passed_on():
    names, history = np.array(["a"]), [np.ones(1)]
    assert nn.Identity()(names) is names
    assert nn.Identity()(history) is history


def test_a_gradient_is_not_lost_silently():
    with pytest.raises(TypeError, match="use detach"):
        nn.Identity()(torch.ones(1, requires_grad=True))
    with pytest.raises(TypeError):
        wf.ones(1) * torch.ones(1, requires_grad=True)


def test_a_loop_over_pytorchs_loader_needs_only_another_import():
    x, y = torch.randn(6, 2, 2), torch.arange(6) % 2
    layer, device = Flat(4, 2), wf.device("cpu")
    expected = layer(x).argmax(1).eq(wf.tensor(y)).sum().item()
    for pair in ((x, y), (wf.tensor(x), wf.tensor(y))):
        dataset = torch.utils.data.TensorDataset(*pair)
        correct = 0
        for data, target in wf.utils.data.DataLoader(dataset, batch_size=4):
            guess = layer(data.to(device, wf.float32)).argmax(1, keepdim=True)
            correct += guess.eq(target.view_as(guess)).sum().item()
        assert correct == expected


@pytest.mark.parametrize("wrap", WRAPS)
@pytest.mark.parametrize("foreign", [torch.clone, torch.Tensor.numpy])
@pytest.mark.parametrize(
    "call",
    [
        "x * a + a * x - wf.where(x > a, x, a)",
        "wf.cat([x, a]) @ wf.transpose(a, 0, 1)",
        "F.cross_entropy(x, i) + loss(x, i) + F.mse_loss(a, x) + x.argmax(1).eq(i).sum() + x[i].sum()",
    ],
)
def test_an_op_takes_an_array_as_it_would_a_tensor(call, foreign, wrap):
    x, a, i = wf.randn(2, 3, requires_grad=True), torch.randn(2, 3), torch.tensor([1, 0])

    def results(wrap, convert):
        names = dict(wf=wf, loss=nn.NLLLoss(), F=nn.functional)
        found = wrap(lambda x, batch: eval(call, names | batch | {"x": x}))(x, dict(a=convert(a), i=convert(i)))
        return found, wf.autograd.grad(found.sum(), x)[0]

    wf.testing.assert_close(results(wrap, foreign), results(WRAPS[0], wf.tensor))


def test_an_op_that_writes_reaches_the_array():
    array = np.ones(2)
    nn.init.zeros_(array)
    assert not array.any()


@pytest.mark.filterwarnings("ignore:Using a non-tuple sequence")
@pytest.mark.parametrize("size", [2, 40])
def test_our_indices_pick_rows_of_their_batch(size):
    batch, order = torch.randn(size, size), wf.randperm(size)
    assert batch[order].tolist() == wf.tensor(batch)[order].tolist()

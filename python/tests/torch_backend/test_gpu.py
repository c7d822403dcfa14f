"""PyTorch's tensors on a GPU. Without one, the first test runs the others on the simulator."""

import copy
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from comparison import assert_same_structure, strict
from torch import nn

HERE = Path(__file__).resolve().parent
SIMULATOR = HERE.parents[2] / "build/simulator"
IS_SIMULATED = "simulated_cuda" in sys.modules
GPU = torch.device("cuda", 0)
on_gpu = pytest.mark.skipif(not (IS_SIMULATED or torch.cuda.is_available()), reason="needs: a GPU")
on_real_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs: a GPU that PyTorch can use")


@pytest.mark.skipif(
    IS_SIMULATED
    or torch.backends.cuda.is_built()
    or torch.__version__ < "2.10"
    or not (SIMULATOR / "libcuda.so.1").exists(),
    reason="needs: PyTorch 2.10 or later for the CPU, and scripts/build warmfuse_simulator",
)
def test_the_others_on_the_simulator():
    path = os.pathsep.join([str(HERE), str(HERE.parent), *sys.path])
    command = [sys.executable, "-m", "pytest", "-q", "-p", "simulated_cuda", "-p", "no:cacheprovider", __file__]
    environment = os.environ | {"LD_LIBRARY_PATH": str(SIMULATOR), "PYTHONPATH": path}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout + done.stderr
    assert " passed" in done.stdout


def sample(*shape, grad=False):
    return torch.randn(shape).to(GPU).requires_grad_(grad)


def assert_close(actual, expected, **tolerances):
    torch.testing.assert_close(
        [each.detach().cpu() for each in actual], [each.detach().cpu() for each in expected], **tolerances
    )


def hold_up_the_stream():
    """Whatever is on another stream, and does not wait for this one, now comes too early."""
    torch.cuda._sleep(5 * 10**8)


@on_gpu
@pytest.mark.parametrize("on_side_stream", [False, True])
def test_training_follows_the_current_stream(on_side_stream):
    reference = nn.Sequential(nn.Embedding(8, 8), nn.LayerNorm(8), nn.Linear(8, 4))
    with torch.cuda.stream(torch.cuda.Stream() if on_side_stream else torch.cuda.current_stream()):
        model = copy.deepcopy(reference).to(GPU)
        loss_of = strict(lambda x, y: F.cross_entropy(model(x), y))
        for _ in range(20):  # The later steps are tuned, and are CUDA graphs.
            x, y = torch.randint(8, (4,)), torch.randint(4, (4,))
            inputs = x.to(GPU), y.to(GPU)
            hold_up_the_stream()
            losses = loss_of(*(each + 0 for each in inputs)), F.cross_entropy(reference(x), y)
            assert losses[0].device == GPU
            assert_close(losses[:1], losses[1:], atol=1e-4, rtol=1e-4)
            for loss, trained in zip(losses, (model, reference), strict=True):
                trained.zero_grad()
                loss.backward()
                with torch.no_grad():
                    for parameter in trained.parameters():
                        parameter -= 0.1 * parameter.grad
        assert_close(model.parameters(), reference.parameters(), atol=1e-4, rtol=1e-4)


@on_gpu
def test_a_call_and_its_backward_do_not_wait():
    # On the simulator, PyTorch's look at the error word would wait.
    pick = (lambda x, index: x) if IS_SIMULATED else (lambda x, index: x[index])
    function = strict(lambda x, index, factor: (pick(x, index) * factor).sin())
    x, seed, index = sample(4, 4, grad=True), sample(4, 4), torch.arange(4).to(GPU)
    for is_warm in (False, False, True):
        hold_up_the_stream()
        before = torch.cuda.current_stream().record_event()
        (grad,) = torch.autograd.grad(function(x, index, torch.tensor(2.0)), x, seed)
        assert not (is_warm and before.query())
        assert_close([grad], [2 * (2 * x).cos() * seed])


@on_gpu
def test_calls_on_two_streams_share_a_core():
    function = strict(lambda x: F.dropout(x @ x, 0.5).sum(0) / 3)
    x, streams = sample(16, 16), [torch.cuda.Stream(), torch.cuda.Stream()]
    torch.cuda.manual_seed(1)
    expected = [function(x).cpu() for _ in range(4)]
    assert not torch.equal(expected[0], expected[1])
    torch.cuda.manual_seed(1)
    on_cpu, results = torch.get_rng_state(), []
    for stream in 2 * streams:
        with torch.cuda.stream(stream):
            results.append((stream, function(x)))
    for (stream, result), wanted in reversed(list(zip(results, expected, strict=True))):
        with torch.cuda.stream(stream):
            assert torch.equal(result.cpu(), wanted)
    assert torch.equal(torch.get_rng_state(), on_cpu)


@on_gpu
def test_results_and_saved_values_are_in_pytorchs_memory():
    function = strict(lambda x: (x @ x).sin() @ x)
    x, size = sample(32, 32, grad=True), 32 * 32 * 4
    function(x)
    before = torch.cuda.memory_allocated()
    y = function(x)
    assert torch.cuda.memory_allocated() >= before + 2 * size
    y = y.detach()
    assert torch.cuda.memory_allocated() == before + size
    del y
    assert torch.cuda.memory_allocated() == before


@on_gpu
def test_layouts_aliases_writes_and_constants_are_as_in_eager_mode():
    def function(x, counter):
        counter += 1
        doubled = x.t() * 2
        made = torch.arange(3, device=x.device) + torch.tensor([1, 5, 9], device=x.device)
        return doubled, doubled[0], x.clone(), made, torch.tensor([1.0, 2.0], device=x.device), x[:0] + 1

    whole = torch.randn(13)
    arguments = [
        (whole.to(device)[1:].view(3, 4), torch.zeros(2).to(device)) for device in (GPU, "cpu")
    ]  # Not aligned.
    actual, expected = strict(function)(*arguments[0]), function(*arguments[1])
    assert all(each.device == GPU for each in actual)
    assert_close([*actual, *arguments[0]], [*expected, *arguments[1]])
    assert_same_structure(actual, expected, *arguments)


@on_gpu
def test_second_derivatives():
    def outcome(function, x):
        (slope,) = torch.autograd.grad(function(x), x, create_graph=True)
        return slope, *torch.autograd.grad(slope, x, torch.ones_like(slope))

    def function(x):
        return (x * x).exp().sum()

    x = sample(4, grad=True)
    assert_close(outcome(strict(function), x), outcome(function, x.detach().cpu().requires_grad_()))


@on_gpu
def test_sizes_that_change_or_depend_on_the_data():
    def function(x):
        return x[x > 0].sum() * x

    compiled = strict(function)
    for size in (3, 5, 8):
        x = torch.linspace(-1, 1, size, requires_grad=True)
        moved = x.detach().to(GPU).requires_grad_()
        actual, expected = compiled(moved), function(x)
        assert_close(
            [actual, *torch.autograd.grad(actual.sum(), moved)], [expected, *torch.autograd.grad(expected.sum(), x)]
        )


@on_gpu
def test_each_device_gets_its_own_ops_and_pytorch_the_copies(logged):
    def function(x, table):
        rows = (table * 2)[:2]
        y = x * 3 + rows.to(x.device)
        return y, y.cpu() + 1, table + 1

    x, table = sample(2, 2), torch.randn(5, 2)
    actual = torch.compile(function, backend="warmfuse", fullgraph=True)(x, table)
    assert [each.device.type for each in actual] == ["cuda", "cpu", "cpu"]
    assert_close(actual, function(x.cpu(), table))
    assert len(logged()) == 2
    assert "a copy from cpu to cuda:0" in logged()[0] and "a copy from cuda:0 to cpu" in logged()[1]


@on_gpu
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_autocast_follows_the_rules_for_a_gpu(dtype):
    def function(x, weight, target):
        logits = F.linear(x, weight)
        return logits, logits.softmax(-1), F.cross_entropy(logits, target)

    x, weight, target = sample(8, 8), sample(8, 8), torch.arange(8).to(GPU)
    with torch.autocast("cuda", dtype):
        actual = strict(function)(x, weight, target)
    assert [each.dtype for each in actual] == [dtype, torch.float32, torch.float32]
    expected = function(x.cpu(), weight.cpu(), target.cpu())
    assert_close([each.float() for each in actual], expected, atol=0.05, rtol=0.02)


@on_gpu
def test_a_quotient_by_zero_may_be_discarded():
    a, b = torch.tensor([7, -7, 7]).to(GPU), torch.tensor([2, 2, 0]).to(GPU)
    function = strict(lambda a, b: torch.where(b != 0, a // b + a % b + a.div(b, rounding_mode="trunc"), -1))
    assert function(a, b).tolist() == [7, -6, -1]


@on_gpu
@pytest.mark.parametrize("in_step", [False, True])
def test_a_bad_index_is_an_exception_before_any_value_is_read(in_step):
    script = f"""
        {"import simulated_cuda" if IS_SIMULATED else ""}
        import os, torch
        function = torch.compile(lambda x, index: x.index_select(0, index), backend="warmfuse_strict")
        x, good, bad = (torch.tensor(each).to("cuda:0") for each in ([1.0, 2.0], [1], [7]))
        for index in (good, bad, good):
            try:
                print(function(x, index).tolist(), flush=True)
            except RuntimeError as error:
                print(str(error).splitlines()[0], flush=True)
        os._exit(0)
    """
    environment = os.environ | {"WARMFUSE_CUDA_SYNC": str(int(in_step))}
    done = subprocess.run([sys.executable, "-c", f"if True:{script}"], env=environment, capture_output=True, text=True)
    first, failure, last = (line for line in done.stdout.splitlines() if "Assertion" not in line)
    assert first == "[2.0]"
    if in_step:
        assert "index 7 is out of range" in failure and last == first
    else:  # As after a bad index in PyTorch's own op, the process cannot use the GPU again.
        assert "device-side assert" in failure and "device-side assert" in last


@on_real_gpu
def test_record_stream_holds_a_result_back():
    function, side = strict(lambda x: x + 1), torch.cuda.Stream()
    x = torch.zeros(1 << 20, device=GPU)
    y = function(x)
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        hold_up_the_stream()
        total = y.sum()
    y.record_stream(side)
    del y
    torch.full_like(x, 5)
    torch.cuda.synchronize()
    assert total.item() == 1 << 20


@on_gpu
def test_running_out_of_memory_is_pytorchs_error():
    function = strict(lambda x: x[:, None] * x)
    with pytest.raises(torch.OutOfMemoryError):
        function(torch.ones(1 << 20, device=GPU))
    assert function(torch.ones(2, device=GPU)).tolist() == [[1, 1], [1, 1]]


@on_real_gpu
def test_a_call_under_pytorchs_graph_capture_is_left_to_it(logged):
    function, graph = torch.compile(lambda x: x * 2, backend="warmfuse"), torch.cuda.CUDAGraph()
    x = torch.ones(2, device=GPU)
    function(x)
    with torch.cuda.graph(graph):
        y = function(x)
    x += 1
    graph.replay()
    assert y.tolist() == [4, 4]
    assert logged() == ["warmfuse: a call while PyTorch captures a CUDA graph runs in PyTorch"]

import json
import subprocess
import sys

import pytest
import warmfuse as wf

PADDED_STEP = """
    import hashlib
    import warmfuse as wf
    import warmfuse.nn.functional as F

    wf.manual_seed(1)
    x, up, bias, down = (wf.randn(*shape).requires_grad_() for shape in [(1500, 96), (200, 96), (200,), (96, 200)])
    mask = (wf.arange(1500) % 100 < wf.arange(1500) // 20).unsqueeze(1)

    @wf.jit
    def step():
        y = F.layer_norm(x + F.linear(F.gelu(F.linear(x, up, bias)), down), (96,))
        (y.sin() * mask).sum().backward()

    step()
    print(hashlib.sha1(str([leaf.grad.tolist() for leaf in (x, up, bias, down)]).encode()).hexdigest())
"""


def total_in(path, key):
    """Adds up a figure of the instructions that multiply matrices."""
    trace = json.loads(path.read_text())
    events = trace["traceEvents"] if isinstance(trace, dict) else trace
    return sum(event["args"].get(key, 0) for event in events if event["name"].startswith("matmul"))


def skipped_in(path):
    return total_in(path, "skipped flops")


def test_the_bits_do_not_depend_on_the_threads(run_python, tmp_path):
    digests = set()
    for threads in ("1", "2", "7"):
        trace = tmp_path / f"{threads}.json"
        digests.add(run_python(PADDED_STEP, WARMFUSE_NUM_THREADS=threads, WARMFUSE_TRACE=str(trace)))
        assert skipped_in(trace) > 0
    assert len(digests) == 1


def test_the_bits_of_a_few_rows_do_not_depend_on_the_threads(run_python):
    script = """
        import warmfuse as wf

        wf.manual_seed(1)
        x, weight = wf.randn(2, 700), wf.randn(700, 700)
        print((x @ weight).tolist(), (x @ weight.t()).tolist())
    """
    assert len({run_python(script, WARMFUSE_NUM_THREADS=threads) for threads in ("1", "2", "9")}) == 1


def test_the_profile_gives_the_share_that_was_skipped(tmp_path):
    a, b = wf.cat([wf.randn(50, 128), wf.zeros(150, 128)]), wf.randn(128, 256)
    with wf.Profiler(tmp_path / "trace.json"):
        a @ b
    command = [sys.executable, "-m", "warmfuse", "profile", tmp_path / "trace.json"]
    lines = subprocess.run(command, check=True, capture_output=True, text=True).stdout.splitlines()
    head, row = lines[lines.index("By kernel") + 1 :][:2]
    assert row[: head.index("skipped") + len("skipped")].endswith(" 75.0%")


@pytest.mark.parametrize("poison", [1.0, float("inf")])
def test_a_compiled_pytorch_model_skips_its_ignored_labels(poison, tmp_path):
    torch = pytest.importorskip("torch")
    from warmfuse.torch_backend import warmfuse_strict

    torch.manual_seed(0)
    layer = torch.nn.Linear(96, 200)
    x = torch.randn(256, 96)
    x[255, 7] = poison
    labels = torch.randint(200, (256,)).where(torch.arange(256) < 64, -100)
    x.requires_grad_()

    def loss_of(x):
        return torch.nn.functional.cross_entropy(layer(x), labels)

    leaves = (x, layer.weight, layer.bias)
    expected = torch.autograd.grad(loss_of(x), leaves)
    loss = torch.compile(loss_of, backend=warmfuse_strict)(x)
    with wf.Profiler(tmp_path / "trace.json"):
        actual = torch.autograd.grad(loss, leaves)
    torch.testing.assert_close(actual, expected, equal_nan=True)
    assert skipped_in(tmp_path / "trace.json") == 2 * 2 * (192 if poison == 1 else 191) * 96 * 200


@pytest.mark.parametrize(
    ("choose", "rows"),
    [
        (lambda y: y[:, -1], 4),
        (lambda y: y[1:3], 100),
        (lambda y: y.index_select(1, wf.tensor([7, 0, 7])), 12),
        (lambda y: y.flatten(0, 1)[wf.tensor([150, 3])], 2),
        (lambda y: y[:, -1] + y.mean(1), 200),
        (lambda y: y[..., :8], 200),
    ],
)
def test_only_the_rows_that_are_read_are_multiplied(choose, rows, tmp_path):
    block = wf.nn.Sequential(wf.nn.LayerNorm(64), wf.nn.Linear(64, 512), wf.nn.ReLU(), wf.nn.Linear(512, 64))
    x = wf.randn(4, 50, 64)

    @wf.no_grad()
    def body(x):
        return choose(x + block(x)).clone()

    with wf.Profiler(tmp_path / "trace.json"):
        actual = wf.jit(body)(x)
    assert (actual - body(x)).abs().max().item() < 1e-5
    # The epilogues add a little.
    assert 1 <= total_in(tmp_path / "trace.json", "flops") / (2 * 2 * rows * 64 * 512) < 1.05


def test_a_compiled_pytorch_model_computes_only_the_logits_that_it_returns(tmp_path):
    torch = pytest.importorskip("torch")
    from warmfuse.torch_backend import warmfuse_strict

    head = torch.nn.Linear(32, 300, bias=False)
    x = torch.randn(2, 40, 32)
    with torch.no_grad(), wf.Profiler(tmp_path / "trace.json"):
        actual = torch.compile(lambda x: head(x)[:, -1].softmax(-1), backend=warmfuse_strict)(x)
    torch.testing.assert_close(actual, head(x)[:, -1].softmax(-1))
    assert total_in(tmp_path / "trace.json", "flops") == 2 * 2 * 32 * 300

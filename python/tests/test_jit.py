import collections
import concurrent.futures
import gc
import inspect
import json
import subprocess
import sys
import weakref

import pytest
import warmfuse as wf
from warmfuse import nn

CAPTURES = pytest.mark.parametrize("capture", ["always", "once"])
Pair = collections.namedtuple("Pair", "first second")


def once(body):
    return wf.jit(body, capture="once")


@CAPTURES
def test_softmax_is_one_kernel_and_a_hit_the_second_time(capture):
    @wf.jit(capture=capture)
    def softmax(x):
        """Documented."""
        e = (x - x.amax(-1, keepdim=True)).exp()
        return e / e.sum(-1, keepdim=True)

    wf.clear_core_cache()
    for x in (wf.randn(5, 33), wf.randn(5, 33)):
        assert softmax(x).allclose(x.softmax(-1))
    stats = softmax.stats()
    assert (stats.misses, stats.hits, stats.launches, stats.replays) == (1, 1, 2, capture == "once")
    assert (softmax.__name__, softmax.__doc__, str(inspect.signature(softmax))) == ("softmax", "Documented.", "(x)")
    softmax(wf.randn(5, 1237))
    assert "argument 0 was f32[5, 33], is now f32[5, 1237]" in softmax.stats().last_miss


@CAPTURES
def test_arguments_and_results_may_be_nested(capture):
    @wf.jit(capture=capture)
    def f(batch, *, scale):
        first, second = batch["pair"]
        return {"sum": [first + second, None], "pair": Pair(batch["rest"][0][0] * scale, "text"), 3: (first, wf.half)}

    for value in (1.0, 2.0):
        a, b = wf.tensor(value), wf.tensor(10.0)
        result = f({"pair": Pair(a, b), "rest": [(a,)]}, scale=3)
        assert result == {"sum": [value + 10, None], "pair": (value * 3, "text"), 3: (value, wf.half)}
        assert type(result["pair"]) is Pair
        result["sum"].clear()


def test_always_follows_pythons_control_flow():
    @wf.jit
    def collatz_steps(n):
        return 0 if n == 1 else 1 + collatz_steps(n // 2 if n % 2 == 0 else 3 * n + 1)

    assert [collatz_steps(wf.tensor(n)) for n in (6, 7)] == [8, 16]


def test_what_was_recorded_runs_if_the_body_raises():
    x = wf.zeros(1)

    @wf.jit
    def fail():
        x.add_(1)
        raise KeyError("mine")

    with pytest.raises(KeyError, match="mine"):
        fail()
    assert x.item() == 1


def test_once_tells_plain_arguments_apart():
    values = [0, 0.0, -0.0, False, None, "0", (), [], {}, (0,), [0], {0: 0}, wf.half, wf.float32, wf.device("cpu")]
    values += [2**53, 2**53 + 1, ((), ()), (((),),), Pair(0, 0), (0, 0)]
    describe = once(repr)
    assert [describe(value) for value in values * 2] == [repr(value) for value in values * 2]
    assert describe.stats().replays == len(values)


def test_once_sees_new_values_of_captured_tensors_and_draws_new_numbers():
    scale = wf.ones(1)
    f = once(lambda: (scale * 2, wf.rand(1)))
    first = f()
    scale.fill_(5)
    second = f()
    assert (second[0].item(), f.stats().replays) == (10, 1)
    assert first[1] != second[1]


def test_once_is_not_misled_by_garbage():
    @once
    def f(x):
        cycle = [x, x * 2]
        cycle.append(cycle)
        return cycle[1] + 1

    assert [f(wf.tensor(value)).item() for value in (1, 2)] == [3, 5]
    assert gc.isenabled()


@pytest.mark.parametrize(
    ("body", "error", "message"),
    [
        (lambda x, xs, outside: x.item(), wf.Error, "reads a tensor's value"),
        (lambda x, xs, outside: print(x), wf.Error, "reads a tensor's value"),
        (lambda x, xs, outside: x.add_(1), wf.Error, "changes an argument"),
        (lambda x, xs, outside: xs.append(1), wf.Error, "changes an argument"),
        (lambda x, xs, outside: xs.__setitem__(0, x), wf.Error, "changes an argument"),
        (lambda x, xs, outside: outside.append(x * 2), wf.Error, "outside variable"),
        (lambda x, xs, outside: outside.append(x), wf.Error, "outside variable"),
        (lambda x, xs, outside: [y := x * 2, outside.append(y)], wf.Error, "outside variable"),
        (lambda x, xs, outside: nn.Linear(1, 1), wf.Error, "use capture="),
        (lambda x, xs, outside: {x}, TypeError, "not set"),
        (lambda x, xs, outside: {x: 1}, TypeError, "as a key"),
    ],
)
def test_once_refuses_what_it_cannot_replay(body, error, message):
    outside = []
    with pytest.raises(error, match=message):
        once(lambda x, xs: body(x, xs, outside))(wf.ones(1), [wf.ones(1)])


class Scaler(nn.Module):
    def __init__(self, scale):
        super().__init__()
        self.scale = scale
        self.inner = nn.Sequential()

    @wf.jit(capture="once")
    def forward(self, x):
        return self.inner(x) * (self.scale if self.training else -1)


def test_once_follows_the_attributes_of_modules():
    x, a, b = wf.ones(1), Scaler(2), Scaler(3)
    assert [module(x).item() for module in (a, b, a, b)] == [2, 3, 2, 3]
    a.scale = 5
    assert a(x).item() == 5
    a.inner.append(nn.Dropout(1))
    assert a(x).item() == 0
    a.inner[0].p = 0
    assert (a(x).item(), a.eval()(x).item()) == (5, -1)
    replays = Scaler.forward.stats().replays
    a.scale = 5
    assert (a.train()(x).item(), a.eval()(x).item(), b(x).item()) == (5, -1, 3)
    assert Scaler.forward.stats().replays == replays + 3


def test_once_follows_a_parameter_that_is_replaced_or_converted():
    layer = nn.Linear(1, 1)
    f = once(lambda: layer.weight * 1)
    old = layer.weight
    assert f() == old
    layer.weight = nn.Parameter(wf.full((1, 1), 7.0))
    assert f().item() == 7
    layer.to(wf.float64)
    assert f().dtype == wf.float64


def test_once_replays_a_body_that_makes_modules_without_state():
    layers = nn.Sequential(nn.ReLU(), nn.Tanh())
    f = once(lambda x: nn.Sigmoid()(layers[1:](x)))
    assert [f(wf.zeros(1)).item() for _ in range(3)] == [0.5] * 3
    assert f.stats().replays == 2
    layers[1] = nn.Sigmoid()
    assert f(wf.zeros(1)).item() > 0.6


def test_checking_reports_a_stale_capture(run_python):
    script = """
        import os, warmfuse as wf
        os.dup2(1, 2)
        f = wf.jit(lambda x: x * scale, capture="once")
        for scale in (2, 3):
            f(wf.ones(1))
    """
    assert "its capture is stale" in run_python(script, WARMFUSE_CHECK="1")


def test_once_refuses_a_body_that_sets_an_attribute():
    module = Scaler(1)
    with pytest.raises(wf.Error, match="changes an attribute"):
        once(lambda: setattr(module, "scale", module.scale + 1))()
    assert module.scale == 1


@CAPTURES
def test_a_function_that_its_owner_holds_is_collected(capture):
    module = nn.Linear(1, 1)
    module.compiled = wf.jit(module.forward, capture=capture)
    module.compiled(wf.ones(1))
    alive = weakref.ref(module)
    del module
    gc.collect()
    assert alive() is None


@CAPTURES
def test_threads_share_a_function(capture):
    f = wf.jit(lambda x: [(x @ x).sum()], capture=capture)

    def work(i):
        size = 2 + i % 5
        return f(wf.full((size, size), float(i)))[0].item() == size**3 * i * i

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, range(200)))


def test_bad_options_are_refused():
    with pytest.raises(ValueError, match="capture"):
        wf.jit(abs, capture="twice")
    with pytest.raises(wf.Error, match="no_such_pass"):
        wf.jit(abs, disable_passes=["no_such_pass"])
    with pytest.raises(TypeError, match="generator"):
        wf.jit(lambda: (yield))


def test_the_core_cache_can_be_read_bounded_and_cleared():
    wf.ones(3).exp()
    info = wf.core_cache_info()
    assert info.cores > 0
    wf.set_core_cache_limit(info.limit_bytes + 1)
    wf.clear_core_cache()
    assert (wf.core_cache_info().cores, wf.core_cache_info().limit_bytes) == (0, info.limit_bytes + 1)
    misses = wf.stats().misses
    wf.ones(3).exp()
    assert f"misses={misses + 2}," in repr(wf.stats())


def test_a_profile_names_spans_and_modules_and_the_command_reads_it(tmp_path):
    model = wf.jit(nn.Sequential({"encoder": nn.Sequential(nn.Linear(64, 64))}), name="my_model")
    name = 'load "é"'
    with wf.Profiler(tmp_path / "trace.json") as profiler, wf.trace_span(name, rows=3, file="a"):
        model(wf.ones(8, 64))
    trace = json.loads(profiler.path.read_text())
    events = trace["traceEvents"] if isinstance(trace, dict) else trace
    assert [event["args"] for event in events if event.get("name") == name] == [{"rows": 3, "file": "a"}]
    report = subprocess.check_output([sys.executable, "-m", "warmfuse", "profile", profiler.path], text=True)
    assert "my_model" in report
    assert "encoder.0" in report


@pytest.mark.parametrize("capture", ["always", "once"])
def test_a_miss_names_the_users_line_and_module(capture):
    class Block(wf.nn.Module):
        def __init__(self):
            super().__init__()
            self.drop = wf.nn.Dropout(0.5)

        def forward(self, x, smooth):
            x = x.sin() * 3
            x = x.tanh() if smooth else x.exp()
            return self.drop(x).cos()

    block = Block().eval()
    step = wf.jit(lambda x, smooth: block(x, smooth), capture=capture)
    x, first = wf.ones(7, 131 + len(capture)), Block.forward.__code__.co_firstlineno
    step(x, False), step(x, True)
    assert step.stats().last_miss.startswith(f"an op at test_jit.py:{first + 2} was exp f32[7, ")
    block.train()
    step(x, False)
    assert step.stats().last_miss.startswith(f"an op in drop at test_jit.py:{first + 3} was")

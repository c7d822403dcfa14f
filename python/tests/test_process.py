"""The package as a guest in a process: its symbols, the GIL, signals, forks and the exit."""

import importlib.metadata
import os
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import warmfuse as wf

ROOT = Path(__file__).parents[2]
SIMULATOR = ROOT / "build/simulator"
NO_DISK_CACHE = {"WARMFUSE_DISK_CACHE_MB": "0"}


def test_the_extension_needs_only_a_bare_system_and_shows_one_symbol():
    headers = subprocess.check_output(["objdump", "-p", wf._core.__file__], text=True)
    carried = list(Path(wf._core.__file__).parent.glob("_libs/*"))
    all_headers = subprocess.check_output(["objdump", "-p", wf._core.__file__, *carried], text=True)
    names = set(re.findall(r"NEEDED\s+(lib\S+)", all_headers)) - {library.name for library in carried}
    needed = {name.removeprefix("lib").partition(".so")[0] for name in names}
    assert "c" in needed
    assert needed <= {"c", "m", "dl", "rt", "pthread", "z", "gcc_s", "stdc++"}
    assert re.findall(r"(\w+PATH)\s+(\S+)", headers) == ([("RPATH", "$ORIGIN/_libs")] if carried else [])
    symbols = subprocess.check_output(["nm", "-D", "--defined-only", "-j", wf._core.__file__], text=True)
    assert symbols.split() == ["PyInit__core"]


def test_the_wheel_has_its_version_stubs_and_command():
    assert importlib.metadata.version("warmfuse") == wf.__version__
    assert {"py.typed", "__init__.pyi", "ops.pyi"} <= {file.name for file in importlib.metadata.files("warmfuse")}
    command = Path(sys.executable).with_name("warmfuse")
    assert subprocess.check_output([command, "--version"], text=True) == f"warmfuse {wf.__version__}\n"
    assert subprocess.run([command, "profile", "no such file"], capture_output=True).returncode == 1


@pytest.mark.parametrize("cpu", ["native", "baseline"])
def test_it_needs_no_other_package(run_python, cpu):
    script = """
        import sys, warmfuse as wf
        for dtype in (wf.float16, wf.bfloat16, wf.float32, wf.float64):  # Some of these kernels call the C library.
            x = wf.tensor([0.25, 2.0], dtype=wf.float64).to(dtype)
            y = wf.jit(lambda: (x.erf() + x.sin() ** x).round() + x.floor() + x % 1.5 + x @ x)()
            assert y.long().tolist() == [5, 8]
        print(*{"torch", "numpy", "jax"} & set(sys.modules))
    """
    assert run_python(script, WARMFUSE_CPU=cpu) == "\n"


@pytest.mark.parametrize("order", ["warmfuse, torch, jax", "jax, torch, warmfuse"])
def test_it_compiles_beside_pytorch_and_jax(run_python, order):
    script = f"""
        import importlib
        compute = {{
            "warmfuse": lambda m, n: m.jit(lambda x: (x @ x).tanh())(m.ones(n, n)),
            "torch": lambda m, n: (m.ones(n, n) @ m.ones(n, n)).tanh(),
            "jax": lambda m, n: m.jit(lambda x: m.numpy.tanh(x @ x))(m.numpy.ones((n, n))),
        }}
        for n in (1, 70):  # Each compiles before the next is loaded, and again afterwards.
            results = {{name: compute[name](importlib.import_module(name), n) for name in "{order}".split(", ")}}
        import jax, torch, warmfuse as wf
        from_jax = wf.from_dlpack(results["jax"])
        assert from_jax.allclose(results["warmfuse"]) and wf.from_dlpack(results["torch"]).allclose(from_jax)
        assert jax.numpy.allclose(jax.numpy.from_dlpack(results["warmfuse"]), results["jax"])
        try:
            from_jax.zero_()
        except wf.Error as error:
            print(error)
    """
    assert "read-only" in run_python(script, options=(), JAX_PLATFORMS="cpu", **NO_DISK_CACHE)


@pytest.mark.parametrize("call", ["x @ x", "always(x)", "once(x)", "loss.backward(retain_graph=True)", "new_kernel()"])
def test_other_threads_run_meanwhile(run_python, call):
    # Python never takes the GIL from a thread here, so the second one counts only while a call has given it up.
    script = f"""
        import sys, threading, time, warmfuse as wf
        x = wf.rand(300, 300, requires_grad=True)
        always, once = wf.jit(lambda x: x @ x), wf.jit(lambda x: x @ x, capture="once")
        loss = once(x).sum()
        def new_kernel():
            wf.clear_core_cache()
            before = ticks
            x[0, 0].erf()
            return before
        ticks = 0
        def count():
            global ticks
            while True:
                ticks += 1
                time.sleep(1e-4)
        sys.setswitchinterval(1e6)
        threading.Thread(target=count, daemon=True).start()
        for _ in range(500):
            before = ticks
            result = {call}
            if ticks > (result if isinstance(result, int) else before):
                print("ran")
                break
    """
    assert run_python(script, options=(), **NO_DISK_CACHE) == "ran\n"


def test_finalizers_and_hooks_may_call_warmfuse_on_busy_threads(run_python):
    script = """
        import concurrent.futures, sys, numpy, warmfuse as wf
        sys.setswitchinterval(1e-5)
        finalized = []
        class Noisy(numpy.ndarray):
            def __del__(self):
                finalized.append((wf.ones(2) + 1).sum().item())
        def work(i):
            w = wf.ones(3, requires_grad=True)
            w.register_hook(lambda g: g * g.sum().item())
            loss = wf.jit(lambda: (w * wf.from_numpy(numpy.ones(3, "f").view(Noisy))).sum())()
            loss.backward()
            if i % 50 == 0:
                wf.clear_core_cache()
            return w.grad.tolist() == [3, 3, 3]
        with concurrent.futures.ThreadPoolExecutor(4) as pool:
            assert all(list(pool.map(work, range(400))))
        print(finalized.count(4))
    """
    assert run_python(script) == "400\n"


@pytest.mark.parametrize("capture", ["always", "once"])
def test_ctrl_c_stops_training_between_updates(run_python, capture):
    script = f"""
        import os, signal, threading, warmfuse as wf
        signal.signal(signal.SIGINT, signal.default_int_handler)
        a, b = (wf.zeros(200, 200, requires_grad=True) for _ in range(2))
        optimizer = wf.optim.SGD([a, b], lr=1)

        @wf.jit(capture="{capture}")
        def step():
            optimizer.zero_grad()
            (a.sum() + b.sum()).backward()
            optimizer.step()

        for _ in range(10):
            timer = threading.Timer(0.02, os.kill, (os.getpid(), signal.SIGINT))
            try:
                timer.start()
                while True:
                    step()
            except KeyboardInterrupt:
                timer.join()
            assert a.equal(b)
        before = a[0, 0].item()
        step()
        print(a[0, 0].item() - before)
    """
    assert run_python(script) == "-1.0\n"


@pytest.mark.parametrize("capture", ["always", "once"])
def test_ctrl_c_undoes_a_long_run(run_python, capture):
    # The first call would run for an hour.
    script = f"""
        import os, signal, threading, warmfuse as wf
        signal.signal(signal.SIGINT, signal.default_int_handler)
        w, calls = wf.ones(512, 512, requires_grad=True), wf.zeros(1)
        optimizer = wf.optim.SGD([w], lr=1)
        w.sum().backward()

        @wf.jit(capture="{capture}")
        def step(turns):
            calls.add_(1)
            with wf.no_grad():
                x, _ = wf.scan(lambda h, _: ((h @ w).cos(), None), w * calls, None, length=turns)
            (w * x).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
            threading.Timer(1, os.kill, (os.getpid(), signal.SIGINT)).start() if turns > 1 else None

        try:
            step(2_000_000)
        except KeyboardInterrupt:
            print(calls.item(), w.mean().item(), w.grad.mean().item())
        step(1)
        print(calls.item(), w.grad)
    """
    assert run_python(script) == "0.0 1.0 1.0\n1.0 None\n"


def test_ctrl_c_undoes_a_run_of_many_short_pieces(run_python):
    # The last call would run for minutes, and no piece of it for more than a few milliseconds.
    script = """
        import os, signal, threading, warmfuse as wf
        signal.signal(signal.SIGINT, signal.default_int_handler)
        w, calls = wf.ones(400, 400), wf.zeros(1)

        @wf.jit(disable_passes=["roll_loops"])
        def step(turns):
            h = w
            for _ in range(turns):
                h = (h @ w).cos()
            calls.add_(h.isfinite().all())
            threading.Timer(2, os.kill, (os.getpid(), signal.SIGINT)).start() if turns > 100 else None

        for turns in range(70, 74):
            step(turns)
        try:
            step(50_000)
        except KeyboardInterrupt:
            print(calls.item())
    """
    assert run_python(script) == "4.0\n"


def test_the_exit_is_clean_whatever_is_still_alive(run_python, tmp_path):
    script = f"""
        import numpy, warmfuse as wf

        class Double(wf.autograd.Function):
            forward = staticmethod(lambda ctx, x: x * 2)

        model = wf.nn.Linear(2, 2)
        optimizer = wf.optim.Adam(model.parameters())
        model.weight.register_hook(lambda g: g * len(model.weight))  # A cycle through the engine.
        graph = Double.apply(model(wf.from_numpy(numpy.ones(2, "f"))))
        exported = wf.ones(3).numpy()
        step = wf.jit(lambda m, x: (m(x), m, wf.half), capture="once")
        step(model, wf.ones(2))
        wf.Profiler({str(tmp_path / "trace.json")!r}).__enter__()
        wf.autocast().__enter__()
        print("done")
    """
    assert run_python(script) == "done\n"


def test_the_exit_is_clean_while_daemon_threads_work(run_python):
    script = """
        import threading, time, warmfuse as wf
        def work(step):
            x = wf.ones(50, 50)
            while True:
                step(x)
        def slow(x):
            time.sleep(0.001)
            return x @ x
        for step in (lambda x: x @ x, wf.jit(slow), wf.jit(slow, capture="once"), wf.nn.Linear(50, 50)):
            threading.Thread(target=work, args=(step,), daemon=True).start()
        time.sleep(0.2)
        print("done")
    """
    assert run_python(script, options=()) == "done\n"


def test_a_forked_worker_computes(run_python):
    script = """
        import multiprocessing, warmfuse as wf
        def work(x):
            return (x @ x).sin().sum()
        x = wf.rand(200, 200)
        x @ x
        with multiprocessing.get_context("fork").Pool(2) as pool:
            print(all(result.equal(work(x)) for result in pool.map(work, [x, x])))
    """
    assert run_python(script, options=("-W", "ignore::DeprecationWarning")) == "True\n"


def test_a_gpu_is_used_or_refused_with_a_reason():
    assert wf.device("cuda") == wf.device("cuda", 0) != wf.get_default_device()
    with pytest.raises(wf.Error, match=f"cuda:{wf.cuda.device_count()}"):
        wf.zeros(1, device=f"cuda:{wf.cuda.device_count()}")
    assert wf.zeros(1).device == wf.device("cpu")


@pytest.mark.skipif(not (SIMULATOR / "libcuda.so.1").exists(), reason="needs: scripts/build warmfuse_simulator")
def test_a_simulated_gpu_trains_as_the_cpu_does(run_python):
    script = """
        import copy, pytest, warmfuse as wf
        def train(model, x):
            optimizer = wf.optim.SGD(model.parameters(), lr=0.1)
            @wf.jit(capture="once")
            def step(x):
                optimizer.zero_grad()
                loss = model(x)[[0, 2]].square().mean()
                loss.backward()
                optimizer.step()
                return loss
            return wf.stack([step(x).detach() for _ in range(3)])

        model, x = wf.nn.Linear(4, 4), wf.randn(3, 4)
        losses = train(copy.deepcopy(model).cuda(), x.cuda())
        wf.cuda.synchronize()
        assert losses.cpu().allclose(train(model, x))
        with pytest.raises(BufferError, match="use cpu"):
            losses.numpy()
        with wf.default_device("cuda"):
            assert wf.nn.Linear(1, 1).weight.device == wf.tensor(x.numpy()).device == losses.device
        assert wf.zeros_like(losses).device == copy.deepcopy(losses).device == losses.device
        losses[::2] = 7
        losses[1] = wf.tensor(8)
        print(losses)
    """
    assert run_python(script, LD_LIBRARY_PATH=str(SIMULATOR)) == "tensor([7., 8., 7.], device='cuda:0')\n"


def test_ranks_exchange_tensors_and_gradients_and_save_their_shards(tmp_path):
    script = """
        import warmfuse as wf
        from warmfuse import distributed as dist
        world = dist.ProcessGroup()
        rank = world.rank()
        x = wf.tensor([1.0, 2.0], requires_grad=True)
        total = wf.jit(lambda: dist.all_reduce(dist.replicate(x) * (rank + 1)))()
        total.sum().backward()
        mine = wf.tensor([rank, rank + 5])
        assert (total.tolist(), x.grad.tolist()) == ([3, 6], [3, 3])
        assert dist.all_reduce(mine, dist.ReduceOp.MAX).tolist() == dist.broadcast(mine, 1).tolist() == [1, 6]
        assert dist.all_gather(mine).tolist() == [0, 5, 1, 6]
        assert dist.reduce_scatter(mine).item() == [1, 11][rank]
        assert dist.all_reduce(mine, group=world.split(rank)).equal(mine)
        if rank == 0:
            dist.send(mine, 1)
        else:
            print(dist.recv(mine, 0).tolist())
        def carried(rows):
            return dist.all_reduce(wf.scan(lambda c, x: (c + x @ x, None), wf.ones(8, 8), rows)[0]) * 2
        assert (wf.jit(carried)(wf.ones(5, 8, 8)) == 164).all()
        world.barrier()
        shard, whole = wf.nn.Linear(1, 1, bias=False), wf.nn.Linear(2, 1, bias=False)
        wf.nn.init.constant_(shard.weight, rank)
        dist.mark_sharded(shard.weight, dim=1)
        wf.save_checkpoint("run", shard, wf.optim.Adam(shard.parameters()))
        wf.load_checkpoint("run", whole, wf.optim.Adam(whole.parameters()))
        assert whole.weight.tolist() == [[0, 1]]
    """
    permissions = {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}
    command = ["mpirun", "--oversubscribe", "-n", "2", sys.executable, "-c", textwrap.dedent(script)]
    output = subprocess.check_output(command, text=True, timeout=120, cwd=tmp_path, env=os.environ | permissions)
    assert output == "[0, 5]\n"


PAGES = [page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if "```python" in page.read_text()]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_manuals_samples_run(page, run_python, tmp_path):
    samples = re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)
    assert samples
    run_python(f"import os; os.chdir({str(tmp_path)!r})\n" + "".join(samples), options=())

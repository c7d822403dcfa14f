"""Whole programs on the model of AMX, each in a process of its own."""

import json

STEP = """
    import hashlib, json
    import numpy as np
    import warmfuse as wf
    F = wf.nn.functional

    def results(dtype):
        random = np.random.default_rng(0)
        def leaf(*shape):
            values = wf.tensor(random.standard_normal(shape, np.float32) / shape[-1] ** 0.5)
            return values.bfloat16().to(dtype).requires_grad_() if ROUNDED else values.to(dtype).requires_grad_()
        x, up, bias, down, batch, experts = leaves = [
            leaf(203, 70), leaf(601, 70), leaf(601), leaf(70, 601), leaf(3, 67, 65), leaf(3, 70, 66)
        ]
        mask = wf.tensor(np.arange(203) % 3 == 0)[:, None]

        @wf.jit
        def step():
            # A chain with epilogues, a gradient with zero rows, a batch, and groups.
            hidden = F.linear(F.gelu(F.linear(x * 8, up, bias)), down)
            outputs = [hidden * mask, batch @ batch.mT, F.grouped_mm(x, experts, offs=wf.tensor([5, 5, 200]).int())]
            return [*outputs, *wf.autograd.grad(sum(output.square().sum() for output in outputs), leaves)]

        return [each.detach().double().numpy() for each in step()]

    def figures(dtype):
        found = results(dtype)
        errors = [np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in zip(found, results(wf.float64))]
        return {"error": max(errors), "bits": hashlib.sha1(b"".join(each.tobytes() for each in found)).hexdigest()}

    ROUNDED, all = False, {}
    for precision in ["high", "medium", "highest"]:
        wf.set_float32_matmul_precision(precision)
        all[precision] = figures(wf.float32)
    ROUNDED = True
    print(json.dumps(all | {"bfloat16": figures(wf.bfloat16)}))
"""


def test_a_step_is_as_exact_as_its_precision_says_on_any_number_of_threads(run_python):
    fma = json.loads(run_python(STEP, WARMFUSE_CPU="avx2"))
    amx = json.loads(run_python(STEP, WARMFUSE_CPU="emulate-amx", WARMFUSE_NUM_THREADS="1"))
    assert fma["highest"] == fma["high"] == fma["medium"]
    assert amx["highest"]["error"] < fma["highest"]["error"] < amx["high"]["error"] < 2**-15
    assert 2**-10 < amx["medium"]["error"] < 2**-6
    assert amx["bfloat16"]["error"] < 1.1 * fma["bfloat16"]["error"]
    assert amx == json.loads(run_python(STEP, WARMFUSE_CPU="emulate-amx", WARMFUSE_NUM_THREADS="3"))


def test_the_precision_reaches_replays_and_pytorchs_reaches_its_back_end(run_python):
    script = """
        import torch
        import warmfuse as wf
        from warmfuse.torch_backend import warmfuse_strict

        x = torch.randn(64, 64, generator=torch.manual_seed(0))
        exact = x.double() @ x.double()
        replayed = wf.jit(lambda a: a @ a, capture="once")
        compiled = torch.compile(lambda a: a @ a, backend=warmfuse_strict)
        for library in (wf, torch):
            for precision in ("medium", "highest"):
                library.set_float32_matmul_precision(precision)
                products = torch.from_dlpack(replayed(wf.tensor(x.numpy()))), compiled(x)
                print(wf.get_float32_matmul_precision(), *(bool((p - exact).abs().max() < 1e-4) for p in products))
    """
    assert run_python(script, options=(), WARMFUSE_CPU="emulate-amx").splitlines() == [
        "medium False True",
        "highest True True",
        "highest True False",
        "highest True True",
    ]

"""What each rank of test_distributed.py runs. It also trains the whole model by itself, and compares."""

import contextlib
import gc
import os
import threading
import time
import weakref

import warmfuse as wf
import warmfuse.distributed as dist
from warmfuse import nn
from warmfuse.nn import functional as F

rank, ranks = dist.get_rank(), dist.get_world_size()
wf.manual_seed(0)
batches = [(wf.randn(8, 6), wf.randn(8, 6)) for _ in range(10)]


class Blocks(nn.Module):
    def __init__(self, split=False):
        wf.manual_seed(1)
        up, down = (dist.ColumnParallelLinear, dist.RowParallelLinear) if split else (nn.Linear, nn.Linear)
        self.blocks = nn.ModuleList(nn.Sequential(up(6, 10), nn.GELU(), down(10, 6)) for _ in range(2))
        self.odd = nn.Linear(6, 7)  # Its rows do not divide evenly.

    def forward(self, x, y):
        for index, block in enumerate(self.blocks):
            with dist.chunk_scope(index):
                x = x + block(x)
        return F.mse_loss(self.odd(x)[:, 1:], y)


class Run:
    def __init__(self, kind):
        self.kind, self.pipeline, self.parallel = kind, None, None
        with dist.shard_scope(min_elements=1) if kind.startswith("made_sharded") else contextlib.nullcontext():
            self.model = Blocks(split=kind == "tensor")
        if kind.endswith("pipeline"):
            self.pipeline = dist.Pipeline(self.model, micro_batches=2)
        elif kind not in ("alone", "tensor"):
            sharding = "none" if kind == "made_sharded" else kind
            self.parallel = dist.DataParallel(self.model, sharding=sharding, min_sharded_elements=1)
        self.optimizer = wf.optim.AdamW(self.model.parameters(), lr=0.01, eps=1e-4)
        self.compiled = wf.jit(self.step)

    def step(self, x, y):
        self.optimizer.zero_grad()
        if self.pipeline:
            loss = self.pipeline.run(x, y)
        else:
            loss = self.model(x, y)
            loss.backward()
        nn.utils.clip_grad_norm_(self.model.parameters(), 0.5)
        self.optimizer.step()
        return loss.detach()

    def train(self, steps):
        losses = []
        for x, y in steps:
            if self.parallel:
                loss = self.compiled(x.chunk(ranks)[rank], y.chunk(ranks)[rank])
                losses.append(dist.all_reduce(loss, dist.ReduceOp.AVG).item())
            else:
                losses.append((self.step if self.pipeline else self.compiled)(x, y).item())
        return losses

    def close(self):
        if self.parallel:
            self.parallel.close()
        self.pipeline = None


def assert_close(losses, expected, what):
    assert all(abs(a - b) < 1e-5 for a, b in zip(losses, expected, strict=True)), (what, losses, expected)


def each_kind_trains_saves_and_resumes_as_one_process():
    alone = Run("alone")
    expected = alone.train(batches[:6])
    wf.save_checkpoint(f"alone-{rank}", alone.model, alone.optimizer)
    wf.save_safetensors(f"weights-{rank}", alone.model.state_dict())
    expected += alone.train(batches[6:])
    kinds = ["none", "optimizer_state", "gradients", "parameters", "made_sharded", "tensor", "pipeline"]
    for kind in (*kinds, "made_sharded_pipeline"):
        with contextlib.closing(Run(kind)) as run:
            losses = run.train(batches[:6])
            if kind != "none" or rank == 0:
                wf.save_checkpoint("run/", run.model, run.optimizer, {"kind": kind}, background=True)
            assert_close(losses + run.train(batches[6:]), expected, kind)
            wf.wait_for_checkpoint()
            dist.barrier()
            wf.load_checkpoint("run", run.model, run.optimizer)
            assert_close(run.train(batches[6:]), expected[6:], f"{kind}, rolled back")
        assert wf.load_checkpoint("run", alone.model, alone.optimizer) == {"kind": kind}
        assert_close(alone.train(batches[6:]), expected[6:], f"{kind}, resumed alone")
        with contextlib.closing(Run(kind)) as run:
            wf.load_weights(f"weights-{rank}", run.model)
            assert_close(run.train(batches[6:7]), expected[6:7], f"{kind}, from plain weights")
            wf.load_checkpoint(f"alone-{rank}", run.model, run.optimizer)
            assert_close(run.train(batches[6:]), expected[6:], f"{kind}, resumed from one process")


def a_scope_shards_what_is_made_in_it():
    with dist.shard_scope(min_elements=1):
        layer, table = nn.Linear(3, 2 * ranks), nn.Embedding(4, 3, sparse=True)
    assert dist.local_rows(table.weight).shape == (4, 3)
    assert dist.local_rows(layer.weight).shape == (2, 3)
    dist.unshard(layer)
    assert dist.local_rows(layer.weight).shape == (2 * ranks, 3)


def averaging_lasts_until_it_is_closed():
    layer = nn.Linear(1, 1, bias=False)

    def gradient():
        layer(wf.full((1,), 2.0 * rank)).sum().backward()
        return layer.weight.grad.item()

    with dist.DataParallel(layer) as parallel:
        with parallel.no_sync():
            assert gradient() == 2 * rank
        assert gradient() == 2 * (ranks - 1)
    layer.zero_grad()
    assert gradient() == 2 * rank


def a_sharded_gradient_takes_new_data():
    layer = nn.Linear(1, 3, bias=False)

    def gradients():
        layer.zero_grad()
        layer(wf.ones(1)).sum().backward()
        old = layer.weight.grad.data
        layer.weight.grad.data = old * 2
        return wf.cat([old, layer.weight.grad]).flatten()

    with dist.DataParallel(layer, sharding="gradients", min_sharded_elements=1):
        for run in (gradients, wf.jit(gradients)):
            assert run().tolist() == [1, 1, 1, 2, 2, 2]
            assert layer.weight.grad.flatten().tolist() == [2, 2, 2]


def an_optimizer_of_ones_own_saves_state_of_any_shape():
    for sharding in ("none", "parameters"):
        layer = nn.Linear(2, 3)
        saved, loaded = (wf.optim.Optimizer(layer.parameters(), {"lr": 0.1}) for _ in range(2))
        saved.state[layer.weight]["rows"] = wf.arange(3.0)  # As Adafactor has.
        with dist.DataParallel(layer, sharding=sharding, min_sharded_elements=1):
            wf.save_checkpoint(f"own-{rank}", layer, saved)
            wf.load_checkpoint(f"own-{rank}", layer, loaded)
        assert loaded.state[layer.weight]["rows"].tolist() == [0, 1, 2]


def a_pipeline_that_its_model_holds_is_collected():
    model = Blocks()
    model.pipeline = dist.Pipeline(model.forward)
    model.pipeline.run(*batches[0])
    alive = weakref.ref(model)
    del model
    gc.collect()
    assert alive() is None


def other_threads_run_while_a_rank_waits():
    if rank == 0:
        threading.Timer(0.05, os.mkdir, ("signal",)).start()
    while rank != 0 and not os.path.exists("signal"):
        time.sleep(0.01)
    dist.all_reduce(wf.ones(1)).item()


each_kind_trains_saves_and_resumes_as_one_process()
a_scope_shards_what_is_made_in_it()
averaging_lasts_until_it_is_closed()
a_sharded_gradient_takes_new_data()
an_optimizer_of_ones_own_saves_state_of_any_shape()
a_pipeline_that_its_model_holds_is_collected()
other_threads_run_while_a_rank_waits()
print("done", flush=True)

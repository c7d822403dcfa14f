"""Trains under PyTorch's DDP and FSDP2 on gloo, compiled and eagerly, and compares the losses and the weights.

    torchrun --standalone --nproc-per-node 2 data_parallel.py [SCENARIO...]

A scenario is a wrapper and what is compiled, such as fsdp-blocks. Without any, it runs them all.
"""

import contextlib
import copy
import itertools
import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
import warmfuse as wf
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.utils.checkpoint import checkpoint

#: A weight of this size, on so few rows, is one that warmfuse would keep packed if it were its own.
WIDTH, ROWS = 384, 6
#: Those of the three blocks in one batch: two forward and three backward.
MATMULS = 3 * 5
BACKEND = "warmfuse_strict"


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.down.requires_grad_(False)
        self.recomputes = False

    def branch(self, x):
        return self.down(F.gelu(self.up(self.norm(x))))

    def forward(self, x):
        return x + (checkpoint(self.branch, x, use_reentrant=False) if self.recomputes else self.branch(x))


class Model(nn.Module):
    """Its blocks are alike, so under FSDP2 each is given the memory that the one before has freed."""

    def __init__(self):
        super().__init__()
        self.embedding, self.blocks = nn.Embedding(10, WIDTH), nn.Sequential(Block(), Block(), Block())
        self.heads, self.never_used = nn.ModuleList([nn.Linear(WIDTH, 10), nn.Linear(WIDTH, 10)]), nn.Linear(3, 3)

    def forward(self, tokens):
        x = self.blocks(self.embedding(tokens))
        return [head(x) for head in self.heads]


def replicated(model, **options):
    return nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1, find_unused_parameters=True, **options)


def sharded(model, **options):
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh, **options)
    return model


def sharded_and_recomputed(model):
    for block in model.blocks:
        block.recomputes = True
    return sharded(model)


WRAPPERS = {
    "ddp": replicated,
    "views": lambda model: replicated(model, gradient_as_bucket_view=True),
    "fsdp": sharded,
    "zero2": lambda model: sharded(model, reshard_after_forward=False),
    "recomputed": sharded_and_recomputed,
    "mixed": lambda model: sharded(model.double(), mp_policy=MixedPrecisionPolicy(torch.float32, torch.float64)),
}


def compiled_blocks(model, wrap):
    for block in model.blocks:
        block.compile(backend=BACKEND)
    return wrap(model)


def compiled_inside(model, wrap):
    model.compile(backend=BACKEND)
    return wrap(model)


PLACES = {
    "blocks": compiled_blocks,
    "inside": compiled_inside,
    "outside": lambda model, wrap: torch.compile(wrap(model), backend=BACKEND),
}


@contextlib.contextmanager
def accumulating(model):
    if hasattr(model, "no_sync"):
        with model.no_sync():
            yield
    else:
        model.set_requires_gradient_sync(False)
        yield
        model.set_requires_gradient_sync(True)


def trained(model):
    """Each step has two batches. The second head counts only in some steps, and in DDP only on some ranks."""
    generator, losses = torch.Generator().manual_seed(dist.get_rank()), []
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9, weight_decay=0.1)
    for step in range(4):
        heads = 1 + (step + hasattr(model, "no_sync") * dist.get_rank()) % 3 // 2
        for context in (accumulating(model), contextlib.nullcontext()):
            tokens = torch.randint(10, (ROWS,), generator=generator)
            with context:
                loss = sum(F.cross_entropy(logits, tokens.roll(1)) for logits in model(tokens)[:heads])
                loss.backward()
            losses.append(loss.detach())
        optimizer.step()
        optimizer.zero_grad()
    return losses, [each.full_tensor() if isinstance(each, DTensor) else each for each in model.parameters()]


def main():
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    model, expected = Model(), {}
    for scenario in sys.argv[1:] or map("-".join, itertools.product(WRAPPERS, PLACES)):
        wrapper, place = scenario.split("-")
        torch._dynamo.reset()
        if wrapper not in expected:
            expected[wrapper] = trained(WRAPPERS[wrapper](copy.deepcopy(model)))
        before = wf.stats().matmul_launches
        found = trained(PLACES[place](copy.deepcopy(model), WRAPPERS[wrapper]))
        assert wf.stats().matmul_launches - before >= len(found[0]) * MATMULS, f"{scenario}: PyTorch ran a block"
        torch.testing.assert_close(found, expected[wrapper], rtol=1e-5, atol=1e-6, msg=f"{scenario}: {{}}".format)
        if dist.get_rank() == 0:
            print(scenario, "matches", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()

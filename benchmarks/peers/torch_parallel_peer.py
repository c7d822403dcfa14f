#!/usr/bin/env python3
"""Times one workload under PyTorch's DDP or FSDP2, on gloo. Each rank has a whole batch of its own.

OMP_NUM_THREADS=1 torchrun --standalone --nproc-per-node 2 torch_parallel_peer.py gpt-small --kind fsdp2 --steps 24
"""

import argparse
import contextlib
import io
import sys

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch_models import build
from workloads import measure, parse


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kind", choices=("ddp", "fsdp2"), default="ddp")
    parser.add_argument("--backend", help="a torch.compile back end, such as inductor; eager without one")
    args, config = parse(parser)
    if config["model"] != "gpt" or config.get("ragged") or args.device != "cpu" or args.dtype != "f32":
        parser.error("this times a GPT of one shape, in float32 on the CPU")
    args.seconds = 0  # All ranks must take as many steps, so only --steps counts.

    dist.init_process_group("gloo")
    torch.manual_seed(0)
    lr = config.pop("lr")
    model = build(**config)
    torch.manual_seed(dist.get_rank())
    inputs = model.inputs()
    if args.kind == "ddp":
        model = torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
        if args.backend:
            model.compile(backend=args.backend)
    else:
        mesh = init_device_mesh("cpu", (dist.get_world_size(),))
        for block in model.blocks:
            if args.backend:
                block.compile(backend=args.backend)
            fully_shard(block, mesh=mesh)
        fully_shard(model, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), lr=lr, fused=True)

    def step(_: int) -> float:
        optimizer.zero_grad()
        loss = model(**inputs)
        loss.backward()
        optimizer.step()
        return float(loss.item())

    with contextlib.redirect_stdout(sys.stdout if dist.get_rank() == 0 else io.StringIO()):
        measure(f"torch-{args.kind}-{args.backend or 'eager'}", step, args)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()

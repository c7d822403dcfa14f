#!/usr/bin/env python3
"""Times one workload in PyTorch. TORCHINDUCTOR_CACHE_DIR chooses a cold or a warm cache."""

import argparse
from collections.abc import Callable

import torch
from torch_models import build
from workloads import measure, parse, ragged_length


def onednn_linear(self: torch.nn.Linear, x: torch.Tensor) -> torch.Tensor:
    rows = x.reshape(-1, x.shape[-1]).to_mkldnn()
    return torch._C._nn.mkldnn_linear(rows, self.weight, self.bias).to_dense().view(*x.shape[:-1], -1)


def as_cuda_graph(train: Callable[[], torch.Tensor]) -> Callable[[], torch.Tensor]:
    """Captures a whole step, optimizer included. The steps before the capture must run on a side stream."""
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(3):
            train()
    torch.cuda.current_stream().wait_stream(side)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        loss = train()

    def replay() -> torch.Tensor:
        graph.replay()
        return loss

    return replay


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", help="a torch.compile back end, such as inductor; eager without one")
    parser.add_argument("--onednn", action="store_true", help="linear layers by oneDNN, which outruns MKL on AMD")
    parser.add_argument("--cuda-graph", action="store_true", help="replay each step, eager or compiled, as one graph")
    args, config = parse(parser)
    if args.device == "cuda" and not torch.cuda.is_available():
        parser.error("PyTorch finds no CUDA device")
    if args.cuda_graph and (args.device != "cuda" or config.get("ragged")):
        parser.error("--cuda-graph needs --device cuda and a workload of one shape")
    if args.onednn and args.device != "cpu":
        parser.error("--onednn needs --device cpu")

    if args.onednn:
        torch.nn.Linear.forward = onednn_linear
    torch.manual_seed(0)
    lr = config.pop("lr")
    model = build(**config).to(args.device)
    inputs = {name: t.to(args.device) for name, t in model.inputs().items()}
    optimizer = torch.optim.AdamW(model.parameters(), lr=lr, fused=True, capturable=args.cuda_graph)
    loss_of = torch.compile(model, backend=args.backend) if args.backend else model

    def loss_in_bf16(**batch: torch.Tensor) -> torch.Tensor:
        # A graph must repeat the casts of the weights, so they may not be cached.
        with torch.autocast(args.device, torch.bfloat16, cache_enabled=not args.cuda_graph):
            return loss_of(**batch)

    def train(batch: dict[str, torch.Tensor] = inputs) -> torch.Tensor:
        optimizer.zero_grad()
        loss = (loss_in_bf16 if args.dtype == "bf16" else loss_of)(**batch)
        loss.backward()
        optimizer.step()
        return loss

    steady: Callable[[], torch.Tensor] = train

    def step(index: int) -> float:
        nonlocal steady
        if config.get("ragged"):
            return train({name: t[:, : ragged_length(index)].contiguous() for name, t in inputs.items()}).item()
        if args.cuda_graph and steady is train:
            steady = as_cuda_graph(train)
        return steady().item()

    name = f"torch-{args.backend or ('onednn' if args.onednn else 'eager')}{'-graph' if args.cuda_graph else ''}"
    measure(name, args.workload, step, args.seconds)


if __name__ == "__main__":
    main()

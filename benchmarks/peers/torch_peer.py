#!/usr/bin/env python3
"""Times one workload in PyTorch. TORCHINDUCTOR_CACHE_DIR chooses a cold or a warm cache."""

import argparse

import torch
from torch_models import build
from workloads import measure, parse, ragged_length


def onednn_linear(self: torch.nn.Linear, x: torch.Tensor) -> torch.Tensor:
    rows = x.reshape(-1, x.shape[-1]).to_mkldnn()
    return torch._C._nn.mkldnn_linear(rows, self.weight, self.bias).to_dense().view(*x.shape[:-1], -1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", help="a torch.compile back end, such as inductor; eager without one")
    parser.add_argument("--onednn", action="store_true", help="linear layers by oneDNN, which outruns MKL on AMD")
    args, config = parse(parser)

    if args.onednn:
        torch.nn.Linear.forward = onednn_linear
    torch.manual_seed(0)
    lr = config.pop("lr")
    model = build(**config)
    inputs = model.inputs()
    optimizer = torch.optim.AdamW(model.parameters(), lr=lr, fused=True)
    loss_of = torch.compile(model, backend=args.backend) if args.backend else model

    def step(index: int) -> float:
        batch = inputs
        if config.get("ragged"):
            batch = {name: t[:, : ragged_length(index)].contiguous() for name, t in inputs.items()}
        optimizer.zero_grad()
        loss = loss_of(**batch)
        loss.backward()
        optimizer.step()
        return loss.item()

    measure(f"torch-{args.backend or ('onednn' if args.onednn else 'eager')}", args.workload, step, args.seconds)


if __name__ == "__main__":
    main()

#!/usr/bin/env python3
"""Writes PyTorch's float64 answers for each model, at small awkward sizes, as safetensors.

Keys: param/NAME and input/NAME (float32 or int64); grad/NAME at the first step and
`losses` over ten AdamW steps (float64). The metadata's `config` holds the sizes as JSON.
"""

import argparse
import json
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch_models import build
from workloads import Config

STEPS = 10
CONFIGS: dict[str, Config] = {
    "mlp": dict(model="mlp", batch=5, sizes=(7, 33, 18, 3)),
    "ffn": dict(model="ffn", tokens=19, width=17, layers=2, dropout=0.0),
    "gpt": dict(model="gpt", batch=3, time=13, width=24, heads=2, layers=2, vocab=11),
    "lstm": dict(model="lstm", batch=3, time=6, width=9),
    "pinn": dict(model="pinn", points=37, sizes=(2, 20, 19, 1)),
}


def write(config: Config, path: Path, seed: int = 0) -> list[float]:
    torch.manual_seed(seed)
    model = build(**config)
    with torch.no_grad():  # Norm scales of exactly 1 and shifts of 0 would hide faults.
        for p in model.parameters():
            p.add_(0.05 * torch.randn_like(p))
    inputs = model.inputs()
    tensors = {f"param/{name}": p.detach().clone() for name, p in model.named_parameters()}
    tensors |= {f"input/{name}": t for name, t in inputs.items()}

    model.double()
    inputs = {name: t.double() if t.is_floating_point() else t for name, t in inputs.items()}
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    losses = []
    for step in range(STEPS):
        optimizer.zero_grad()
        loss = model(**inputs)
        loss.backward()
        if step == 0:
            tensors |= {f"grad/{name}": p.grad.clone() for name, p in model.named_parameters()}
        optimizer.step()
        losses.append(loss.item())
    tensors["losses"] = torch.tensor(losses, dtype=torch.float64)
    save_file(tensors, path, metadata=dict(config=json.dumps(config)))
    return losses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where to write; the tests read tests/golden")
    folder = parser.parse_args().folder
    for name, config in CONFIGS.items():
        losses = write(config, folder / f"{name}.safetensors")
        print(f"{name}: loss {losses[0]:.6f} -> {losses[-1]:.6f}")


if __name__ == "__main__":
    main()

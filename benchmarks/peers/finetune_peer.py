#!/usr/bin/env python3
"""Times the fine-tuning of Hugging Face's distilgpt2, which it downloads, with dropout and AdamW on random tokens."""

import argparse

import torch
import transformers
from workloads import WORKLOADS, measure, parse

WORKLOADS["distilgpt2"] = dict(batch=4, time=128)

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--backend", help="a torch.compile back end; eager without one")
args, config = parse(parser)

torch.manual_seed(0)
model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").train()
tokens = torch.randint(model.config.vocab_size, (config["batch"], config["time"]))
optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5, fused=True)
forward = torch.compile(model, backend=args.backend) if args.backend else model


def step(_: int) -> float:
    optimizer.zero_grad()
    loss = forward(input_ids=tokens, labels=tokens, use_cache=False).loss
    loss.backward()
    optimizer.step()
    return float(loss.item())


measure(f"torch-{args.backend or 'eager'}", step, args)

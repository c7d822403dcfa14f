#!/usr/bin/env python3
"""Checks and times imported ONNX models: those of ../peers/zoo.py as PyTorch exports them, and one from the hub.

`check` holds the outputs to ONNX Runtime's, and the gradients to PyTorch's. `infer` times a forward pass beside ONNX
Runtime. `train` times a step with AdamW beside the same model under warmfuse's torch.compile back end. Inference uses
the file that the exporter has optimised. Training uses the one that it has not, whose parameters are PyTorch's own.
Dropout is off throughout. It needs transformers, onnx, onnxscript and onnxruntime.
"""

import argparse
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
import torch
import warmfuse as wf

sys.path.append(str(Path(__file__).parents[1] / "peers"))
import zoo

HUB = "all-MiniLM-L6-v2"
MODELS = [HUB, *(name for name in zoo.MODELS if name != "mixtral")]  # PyTorch cannot export its grouped matmul.
Arrays = dict[str, np.ndarray]


class Exported(torch.nn.Module):
    """A model of the zoo, as a function from its tensors to its loss and logits."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self.model, given = zoo.build(name, {})
        if name == "t5-small":  # The exporter fails on its fused attention.
            for part in (self.model, self.model.encoder, self.model.decoder):
                part.config._attn_implementation = "eager"
        # A copy, as the exporter takes labels that are the very same tensor as the input for that.
        self.inputs = {key: value.clone() for key, value in given.items() if torch.is_tensor(value)}
        self.options = {key: value for key, value in given.items() if key not in self.inputs}
        # Without the statistics of a batch, the activations of a network with random weights vanish.
        if norms := [module for module in self.modules() if isinstance(module, torch.nn.BatchNorm2d)]:
            for norm in norms:
                norm.momentum, norm.eps = 1.0, float(np.float32(norm.eps))  # ONNX stores it so.
            with torch.no_grad():
                self.train()(*self.inputs.values())
        self.eval()

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        result = self.model(**dict(zip(self.inputs, tensors, strict=True)), **self.options)
        return result.loss, result.logits

    def files(self, stem: Path) -> tuple[Path, Path]:
        """For inference and for training. They are kept for later runs."""
        infer, train = Path(f"{stem}-infer.onnx"), Path(f"{stem}-train.onnx")
        if not infer.exists():
            names = dict(input_names=list(self.inputs), output_names=["loss", "logits"])
            program = torch.onnx.export(self, tuple(self.inputs.values()), optimize=False, verbose=False, **names)
            program.save(train)
            program.model.graph.outputs.pop(0)
            program.optimize()
            program.save(infer)
        return infer, train


class Downloaded(torch.nn.Module):
    """The hub's ONNX file and PyTorch's model of the same weights, with a loss on the first token."""

    def __init__(self) -> None:
        super().__init__()
        self.model = zoo.hf.AutoModel.from_pretrained(f"sentence-transformers/{HUB}", add_pooling_layer=False)
        torch.manual_seed(0)
        self.inputs, _ = zoo.padded(self.model.config, 16, 64)
        self.inputs["token_type_ids"] = torch.zeros_like(self.inputs["input_ids"])
        self.eval()

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        hidden = self.model(**dict(zip(self.inputs, tensors, strict=True))).last_hidden_state
        return loss_in(hidden), hidden

    def files(self, _: Path) -> tuple[Path, Path]:
        from huggingface_hub import hf_hub_download

        path = Path(hf_hub_download(f"Xenova/{HUB}", "onnx/model.onnx"))
        return path, path


Peer = Exported | Downloaded


def loss_in(outputs: Any) -> Any:
    return outputs[0] if isinstance(outputs, tuple) else (outputs[:, 0] - 1).square().mean()


def relative_error(pairs: list[tuple[np.ndarray, np.ndarray]]) -> float:
    error = sum(np.square(found - wanted, dtype=np.float64).sum() for found, wanted in pairs)
    return float(np.sqrt(error / sum(np.square(wanted, dtype=np.float64).sum() for _, wanted in pairs)))


def session_of(path: Path) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 3
    return onnxruntime.InferenceSession(path, options)


def inputs_of(peer: Peer, model: wf.onnx.Model) -> tuple[Arrays, list[wf.Tensor]]:
    arrays = {name: peer.inputs[name].numpy() for name in model.input_names}
    return arrays, [wf.tensor(array) for array in arrays.values()]


def gradient_pairs(peer: Peer, model: wf.onnx.Model, path: Path) -> list[tuple[np.ndarray, np.ndarray]]:
    theirs = {name.removeprefix("model."): p.grad for name, p in peer.named_parameters(remove_duplicate=False)}
    # The hub's file has each matrix transposed and without its name, which the node that reads it has.
    for node in onnx.load(path, load_external_data=False).graph.node:
        if node.op_type == "MatMul" and node.input[1].startswith("onnx::"):
            theirs[node.input[1]] = theirs[".".join(node.name.split("/")[1:-1]) + ".weight"].T
    found = [(p.grad, theirs[name.removeprefix("model.")]) for name, p in model.named_parameters()]
    pairs = [(ours.numpy(), wanted.numpy()) for ours, wanted in found if wanted is not None]
    if sum(wanted.size for _, wanted in pairs) != sum(p.numel() for p in peer.parameters() if p.grad is not None):
        sys.exit(f"{path}: its parameters are not PyTorch's")
    return pairs


def check(peer: Peer, infer: Path, train: Path) -> list[float]:
    model = wf.onnx.load(infer)
    arrays, tensors = inputs_of(peer, model)
    with wf.no_grad():
        outputs = relative_error([(model(*tensors).numpy(), session_of(infer).run(None, arrays)[0])])
    model = wf.onnx.load(train)
    # In float32 rounding puts a few inputs of ReLUs on the other side of 0, which moves these gradients by a percent.
    if any(isinstance(module, torch.nn.BatchNorm2d) for module in peer.modules()):
        peer.inputs["pixel_values"] = peer.inputs["pixel_values"].double()
        peer.double()
        model.double()
    wf.jit(lambda *tensors: loss_in(model(*tensors)).backward())(*inputs_of(peer, model)[1])
    peer(*peer.inputs.values())[0].backward()
    return [outputs, relative_error(gradient_pairs(peer, model, train))]


def best_times(ours: Callable[[], object], theirs: Callable[[], object], rounds: int) -> list[float]:
    """In milliseconds, and their ratio."""
    times: list[list[float]] = [[], []]
    for _ in range(rounds):
        for function, found in zip((ours, theirs), times, strict=True):
            time.sleep(0.1)  # The other's threads may still be spinning.
            for _ in range(2):
                start = time.perf_counter()
                function()
                found.append((time.perf_counter() - start) * 1e3)
    return [min(times[0]), min(times[1]), min(times[1]) / min(times[0])]


def time_inference(peer: Peer, path: Path, rounds: int) -> list[float]:
    model, session = wf.onnx.load(path).requires_grad_(False), session_of(path)
    arrays, tensors = inputs_of(peer, model)
    forward = wf.jit(model, capture="once")
    return best_times(lambda: forward(*tensors), lambda: session.run(None, arrays), rounds)


def time_training(peer: Peer, path: Path, rounds: int) -> list[float]:
    model = wf.onnx.load(path)
    frozen = {name for name, p in peer.named_parameters(remove_duplicate=False) if not p.requires_grad}
    trained = [parameter.requires_grad_(name not in frozen) for name, parameter in model.named_parameters()]
    optimizer = wf.optim.AdamW([parameter for parameter in trained if parameter.requires_grad], lr=1e-5)
    _, tensors = inputs_of(peer, model)

    @wf.jit(capture="once")
    def step(*tensors: wf.Tensor) -> None:
        optimizer.zero_grad()
        loss_in(model(*tensors)).backward()
        optimizer.step()

    peers_optimizer = torch.optim.AdamW([p for p in peer.parameters() if p.requires_grad], lr=1e-5, fused=True)
    torch.compiler.reset()
    peers_loss = torch.compile(lambda *tensors: peer(*tensors)[0], backend="warmfuse")

    def peers_step() -> None:
        peers_optimizer.zero_grad()
        peers_loss(*peer.inputs.values()).backward()
        peers_optimizer.step()

    return best_times(lambda: step(*tensors), peers_step, rounds)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=("check", "infer", "train"))
    parser.add_argument("models", nargs="*", default=MODELS, help=f"{HUB}, or any of zoo.py's")
    parser.add_argument("--folder", type=Path, default=Path("build/onnx"), help="where the exported files are kept")
    parser.add_argument("--rounds", type=int, default=4, help="how often each system is timed twice")
    args = parser.parse_args()
    args.folder.mkdir(parents=True, exist_ok=True)
    headings = dict(
        check="Error of the outputs | Error of the gradients",
        infer="warmfuse, ms | ONNX Runtime | Speed-up",
        train="Imported, ms | Back end | Speed-up",
    )
    print(f"| Model | {headings[args.task]} |")
    rows = []
    for name in args.models:
        peer = Downloaded() if name == HUB else Exported(name)
        infer, train = peer.files(args.folder / name)
        if args.task == "check":
            rows.append(check(peer, infer, train))
        elif args.task == "infer":
            rows.append(time_inference(peer, infer, args.rounds))
        else:
            rows.append(time_training(peer, train, args.rounds))
        print(f"| {name} | {' | '.join(f'{figure:.3g}' for figure in rows[-1])} |", flush=True)
        wf.clear_core_cache()
    if args.task == "check":
        return 0 if all(error < 1e-4 for row in rows for error in row) else 1
    print(f"Geometric mean: {statistics.geometric_mean(row[-1] for row in rows):.2f}")
    return 0


if __name__ == "__main__":
    sys.exit(main())

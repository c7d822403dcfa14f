"""What a trace says of a compiled model."""

import json
import subprocess
import sys

import pytest
import torch
import warmfuse as wf
from torch import nn
from warmfuse.torch_backend import lowering


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.parts = nn.ModuleDict(dict(up=nn.Linear(4, 8)))
        self.down = nn.Linear(8, 4)

    def forward(self, x):
        return self.down(self.parts["up"](x).tanh())


class Model(nn.Module):
    def __init__(self, depth=2):
        super().__init__()
        self.blocks = nn.ModuleList(Block() for _ in range(depth))

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return x


@pytest.mark.parametrize("is_wrapped", [False, True])
def test_instructions_have_the_names_of_pytorchs_modules(is_wrapped, tmp_path):
    model = Model()
    compiled = torch.compile((lambda *args: args[0](args[1])) if is_wrapped else model, backend="warmfuse_strict")
    with wf.Profiler(tmp_path / "trace.json") as profiler:
        compiled(*[model][:is_wrapped], torch.randn(3, 4)).sum().backward()
    events = json.loads(profiler.path.read_text())["traceEvents"]
    products = [each["args"] for each in events if each.get("cat") == "instruction" and "matmul" in each["name"]]
    layers = {name for name, module in model.named_modules() if isinstance(module, nn.Linear)}
    for role in ("forward", "backward"):
        assert {each["module"] for each in products if each["role"] == role} == layers


def test_a_profile_shows_recompilations_and_graph_breaks(tmp_path):
    def step(x):
        x = x.exp()
        torch._dynamo.graph_break()
        return x

    compiled = torch.compile(step, backend="warmfuse")
    with wf.Profiler(tmp_path / "trace.json") as profiler:
        for size in (3, 5, 7):
            compiled(torch.randn(size))
    report = subprocess.check_output([sys.executable, "-m", "warmfuse", "profile", profiler.path], text=True)
    first, again = sorted(line.partition("Dynamo ")[2] for line in report.splitlines() if "Dynamo " in line)
    assert first.startswith("compiles; the graph breaks at test_profile.py:") and "graph_break" in first
    assert again.startswith("recompiles: tensor 'x' size mismatch at index 0. expected 3, actual 5;")


def test_a_layer_like_an_earlier_one_is_not_traced_again(monkeypatch):
    find, looked_up = lowering.find, []
    monkeypatch.setattr(lowering, "find", lambda op, args: looked_up.append(op) or find(op, args))
    model, x = Model(depth=5), torch.randn(3, 4)
    torch.testing.assert_close(torch.compile(model, backend="warmfuse_strict")(x), model(x))
    assert len(looked_up) == 3

import copy
import pickle

import pytest
import torch
import warmfuse as wf
from warmfuse import nn


def make_model(m):
    """The same source serves both libraries."""

    class Model(m.nn.Module):
        def __init__(self):
            super().__init__()
            self.embed = m.nn.Embedding(11, 8, padding_idx=0)
            self.gain = m.nn.Parameter(m.ones(8))
            self.register_buffer("shift", m.arange(8.0) / 8)
            self.register_buffer("scratch", m.zeros(1), persistent=False)
            self.blocks = m.nn.ModuleList(
                m.nn.Sequential(m.nn.LayerNorm(8), m.nn.Linear(8, 8), activation(), m.nn.Dropout(0))
                for activation in (m.nn.GELU, m.nn.ReLU, m.nn.SiLU, m.nn.Tanh, m.nn.Sigmoid, m.nn.Identity)
            )
            self.last = m.nn.ModuleDict({"norm": m.nn.RMSNorm(8), "head": m.nn.Linear(8, 11, bias=False)})
            self.last["head"].weight = self.embed.weight

        def forward(self, tokens):
            x = self.embed(tokens) * self.gain + self.shift
            for block in self.blocks:
                x = x + block(x)
            return self.last["head"](self.last["norm"](x))

    return Model()


def make_step(m, model, optimizer):
    def step(tokens):
        optimizer.zero_grad()
        loss = m.nn.functional.cross_entropy(model(tokens[:-1]), tokens[1:])
        loss.backward()
        m.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        m.nn.utils.clip_grad_value_(model.parameters(), 0.1)
        optimizer.step()
        return loss

    return step


TOKENS = [3, 1, 4, 1, 5, 9, 2, 6, 0, 3]


@pytest.mark.parametrize(
    ("rule", "options", "wrap"),
    [
        ("SGD", {"momentum": 0.9, "nesterov": True}, lambda body: body),
        ("Adam", {"betas": (0.8, 0.9), "weight_decay": 0.1}, wf.jit),
        ("AdamW", {}, wf.jit(capture="once")),
    ],
)
def test_training_matches_pytorch(rule, options, wrap):
    torch.manual_seed(0)
    theirs, ours = make_model(torch).double(), make_model(wf).to(wf.float64)
    assert list(ours.state_dict()) == list(theirs.state_dict())
    for listing in ("named_parameters", "named_buffers", "named_modules", "named_children"):
        assert list(dict(getattr(ours, listing)())) == list(dict(getattr(theirs, listing)()))
    ours.load_state_dict({name: wf.from_dlpack(value) for name, value in theirs.state_dict().items()})

    def train(m, model, wrap):
        first, *others = model.parameters()
        optimizer = getattr(m.optim, rule)([{"params": first, "lr": 0.1}, {"params": others}], lr=0.01, **options)
        step = wrap(make_step(m, model, optimizer))
        for i in range(6):
            for group in optimizer.param_groups:
                group["lr"] *= 0.9
                if i == 3:
                    group["weight_decay"] = 0.5
            yield step(m.tensor(TOKENS)).item()

    assert list(train(wf, ours, wrap)) == pytest.approx(list(train(torch, theirs, lambda body: body)), rel=1e-8)
    torch.testing.assert_close(
        {k: torch.from_dlpack(v) for k, v in ours.state_dict().items()}, dict(theirs.state_dict())
    )


def test_a_schedule_replays_one_capture():
    model = make_model(wf)
    optimizer = wf.optim.AdamW(model.parameters())
    step = wf.jit(make_step(wf, model, optimizer), capture="once")
    for i in range(4):
        optimizer.param_groups[0]["lr"] = 0.01 / (1 + i)
        step(wf.tensor(TOKENS))
        model.eval().train().state_dict()
    assert step.stats().replays == 3


def test_a_run_resumes_bit_for_bit(tmp_path):
    def start():
        model = make_model(wf)
        model.blocks[0][3].p = 0.5
        optimizer = wf.optim.AdamW(model.parameters())
        return model, optimizer, wf.jit(make_step(wf, model, optimizer))

    model, optimizer, step = start()
    step(wf.tensor(TOKENS))
    wf.save_checkpoint(tmp_path / "run", model, optimizer, {"step": "1"})
    expected = [step(wf.tensor(TOKENS)).item() for _ in range(3)]
    model, optimizer, step = start()
    assert wf.load_checkpoint(tmp_path / "run", model, optimizer) == {"step": "1"}
    assert [step(wf.tensor(TOKENS)).item() for _ in range(3)] == expected


def test_safetensors_files_are_pytorchs(tmp_path):
    from safetensors.torch import load_file

    path = tmp_path / "é.safetensors"
    wf.save_safetensors(path, {"b": wf.eye(2).T, "ä": wf.tensor([1]).bfloat16()}, {"k": "v"})
    tensors, metadata = wf.load_safetensors(str(path))
    assert {k: v.tolist() for k, v in tensors.items()} == {k: v.tolist() for k, v in load_file(path).items()}
    assert metadata == {"k": "v"}
    path.write_bytes(b"\x04\0\0\0\0\0\0\0{\xff\xfe}")
    with pytest.raises(wf.Error, match="é.safetensors"):
        wf.load_safetensors(path)


def test_loading_changes_all_or_nothing():
    layer = nn.Linear(2, 2)
    before = layer.state_dict()
    with pytest.raises(wf.Error, match='"bias" is f32\\[3\\]'):
        layer.load_state_dict({"weight": wf.zeros(2, 2), "bias": wf.zeros(3)})
    assert layer.weight.equal(before["weight"])
    assert layer.load_state_dict({"weight": wf.zeros(2, 2), "x": wf.zeros(1)}, strict=False) == (["bias"], ["x"])
    assert before["weight"].any()
    assert not layer.weight.any()


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_of_a_module_is_its_own_and_keeps_ties(duplicate):
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)).eval().to(wf.bfloat16)
    model[1].weight = model[0].weight
    model[0].bias.requires_grad = False
    model.register_buffer("count", wf.tensor(3))
    other = duplicate(model)
    x = wf.ones(2).bfloat16()
    assert other(x).equal(model(x))
    assert other[0].weight is other[1].weight
    assert [p.requires_grad for p in other.parameters()] == [True, False, True]
    assert (other[0].training, list(other.state_dict())) == (False, list(model.state_dict()))
    nn.init.zeros_(other[0].weight)
    assert model[0].weight.any()


def test_an_embedding_that_the_first_release_pickled_runs():
    weight = nn.Parameter(wf.arange(6.0).view(3, 2))
    attributes = dict(_persistent={}, num_embeddings=3, embedding_dim=2, padding_idx=None, sparse=False, weight=weight)
    layer = nn.Embedding.__new__(nn.Embedding)
    layer.__setstate__((attributes, True))
    assert layer(wf.tensor([2])).tolist() == [[4, 5]]


def test_freezing_survives_loading_and_conversion():
    layer = nn.Linear(2, 2).requires_grad_(False)
    weight = layer.weight
    layer.load_state_dict(layer.state_dict())
    layer.to("cpu", wf.float64)
    assert layer.weight is weight
    assert (weight.dtype, weight.requires_grad) == (wf.float64, False)


def test_gradients_can_be_zeroed_or_cleared():
    layer = nn.Linear(1, 1)
    layer.weight.sum().backward()
    wf.optim.SGD(layer.parameters()).zero_grad(set_to_none=False)
    assert (layer.weight.grad.item(), layer.bias.grad) == (0, None)
    layer.zero_grad()
    assert layer.weight.grad is None


def test_a_sparse_table_updates_only_its_rows():
    table = nn.Embedding(4, 2, sparse=True)
    before = table.weight.detach().clone()
    optimizer = wf.optim.AdamW(table.parameters(), lr=0.1)
    table(wf.tensor([1, 1])).sum().backward()
    assert table.weight.grad[:, 0].tolist() == [0, 2, 0, 0]
    optimizer.step()
    assert (table.weight != before).any(1).tolist() == [False, True, False, False]


@pytest.mark.parametrize(
    "name", [name for name in dir(nn.init) if name.endswith("_") and name[0] != "_" and name != "dirac_"]
)
def test_initialisers_have_pytorchs_distributions(name):
    args = {"constant_": (3,), "sparse_": (0.5,)}.get(name, ())
    torch.manual_seed(0)
    ours, theirs = nn.Parameter(wf.ones(100, 400) * 9), getattr(torch.nn.init, name)(torch.empty(100, 400), *args)
    assert getattr(nn.init, name)(ours, *args) is ours
    assert ours.std().item() == pytest.approx(theirs.std().item(), rel=0.03)
    assert ours.mean().item() == pytest.approx(theirs.mean().item(), abs=0.03 * theirs.std().item())


@pytest.mark.parametrize(
    ("statement", "error", "message"),
    [
        ("layer.weight = layer.weight * 2", TypeError, "is a parameter"),
        ("layer.me = nn.Sequential(layer)", wf.Error, "contain itself"),
        ("layer.register_buffer('a.b', wf.ones(1))", KeyError, "has a dot"),
        ("layer.register_buffer('weight', wf.ones(1))", TypeError, "is a parameter"),
        ("nn.Sequential(abs)", TypeError, "not a Module"),
        ("nn.Parameter(wf.tensor([1]))", wf.Error, "cannot have a gradient"),
        ("layer.load_state_dict({'weight': 1})", TypeError, "not a tensor"),
        ("nn.Module()(1)", AttributeError, "forward"),
        ("wf.optim.SGD(layer.modules())", TypeError, "must be a warmfuse.Tensor"),
        ("wf.optim.SGD([])", wf.Error, "no parameters"),
        ("wf.optim.SGD(layer.weight)", TypeError, "collection"),
        ("wf.optim.Adam(layer.parameters(), lr=-1)", wf.Error, "lr"),
        ("wf.optim.Adam(layer.parameters(), lr=wf.tensor(0.1))", TypeError, "lr must be a number"),
        ("wf.optim.Adam(layer.parameters(), differentiable=True)", wf.Error, "differentiated"),
        ("wf.optim.Adam(layer.parameters()).param_groups[0]['amsgrad'] = True", wf.Error, "amsgrad must stay 0"),
        ("wf.optim.Adam(layer.parameters()).param_groups[0]['betas'] = (0.5, 1)", wf.Error, "beta2"),
    ],
)
def test_bad_input_is_an_error(statement, error, message):
    with pytest.raises(error, match=message):
        exec(statement, {"layer": nn.Linear(2, 2), "nn": nn, "wf": wf})

"""An optimizer's state keeps its identity: across checkpoints, copies and conversions."""

import copy
import pickle

import numpy as np
import pytest
import warmfuse as wf
from warmfuse import nn


def start(order="qk", rule=wf.optim.Adam, **options):
    model = nn.ModuleDict({name: nn.Linear(2, 2, bias=False) for name in order})
    return model, rule(model.parameters(), lr=0.01, **options)


def step(model, optimizer):
    optimizer.zero_grad()
    (100 * model["q"].weight.square().sum() - 0.01 * model["k"].weight.sum()).backward()
    optimizer.step()
    return {name: model[name].weight.tolist() for name in "qk"}


def by_checkpoint(saved, fresh, path):
    wf.save_checkpoint(path, *saved)
    wf.load_checkpoint(path, *fresh)


def by_state_dict(saved, fresh, path):
    wf.save_safetensors(path, saved[1].state_dict())
    fresh[1].load_state_dict(wf.load_safetensors(path)[0])


resumes = pytest.mark.parametrize("resume", [by_checkpoint, by_state_dict])


def test_state_follows_the_name(tmp_path):
    saved, swapped = start("qk"), start("kq")
    for _ in range(5):
        step(*saved)
    by_checkpoint(saved, swapped, tmp_path / "run")
    assert step(*swapped) == step(*saved)


def test_a_checkpoint_gives_the_weights_alone(tmp_path):
    saved, (model, _) = start(), start()
    wf.save_checkpoint(tmp_path / "run", *saved, {"step": "1"})
    generator = (wf.rand(1), wf.get_rng_state())[1]
    assert wf.load_checkpoint(tmp_path / "run", model) == {"step": "1"}
    assert model["q"].weight.tolist() == saved[0]["q"].weight.tolist()
    assert wf.get_rng_state() == generator


@resumes
def test_a_groups_own_keys_are_kept(resume, tmp_path):
    keys = {"initial_lr": 0.1, "name": 'é"\n', "a.b": None, "best": float("inf"), "count": 2**70, "on": True}
    keys |= {"range": (1, [2.0, (3,)]), "table": {1: {"tuple": 2}, (0, 1): {3}}}
    saved, fresh = start(), start()
    saved[1].param_groups[0].update(keys, scale=np.float32(0.5), mask=wf.ones(1, 2, dtype=wf.int32), schedule=min)
    fresh[1].param_groups[0]["schedule"] = max
    resume(saved, fresh, tmp_path / "run")
    group = fresh[1].param_groups[0]
    assert repr({key: group[key] for key in keys}) == repr(keys)
    assert (group["scale"], group["mask"].dtype, group["mask"].tolist()) == (0.5, wf.int32, [[1, 1]])
    assert group["schedule"] is max


@resumes
def test_a_key_that_cannot_be_saved_is_named(resume, tmp_path):
    saved = start()
    saved[1].param_groups[0]["odd"] = [object()]
    with pytest.raises(TypeError, match="key 'odd'"):
        resume(saved, start(), tmp_path / "run")


@resumes
def test_another_rules_state_is_refused(resume, tmp_path):
    with pytest.raises(wf.Error, match="state of Adam,"):
        resume(start(), start(rule=wf.optim.AdamW), tmp_path / "run")


@pytest.mark.parametrize("kind", [set, frozenset])
def test_a_set_of_parameters_is_refused(kind):
    model, optimizer = start()
    for make in (
        wf.optim.SGD,
        lambda p: wf.optim.SGD([{"params": p}]),
        lambda p: optimizer.add_param_group({"params": p}),
    ):
        with pytest.raises(TypeError, match="a set has another order"):
            make(kind(model.parameters()))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda both: pickle.loads(pickle.dumps(both))])
@pytest.mark.parametrize("options", [{"rule": wf.optim.AdamW}, {"rule": wf.optim.SGD, "momentum": 0.9}])
def test_a_copy_goes_on_by_itself(duplicate, options):
    original = start(**options)
    step(*original)
    original[1].param_groups[0].update(lr=0.002, weight_decay=0.5, history=[1])
    original[1].note = "mine"
    twin = duplicate(original)
    expected = [step(*original) for _ in range(3)]
    original[1].param_groups[0]["history"].append(2)
    assert [step(*twin) for _ in range(3)] == expected
    assert (type(twin[1]), twin[1].note, twin[1].param_groups[0]["history"]) == (options["rule"], "mine", [1])
    assert twin[1].param_groups[0]["params"][0] is twin[0]["q"].weight


def test_the_list_of_groups_grows_in_place():
    optimizer = wf.optim.SGD([nn.Parameter(wf.zeros(1))])
    groups = optimizer.param_groups
    for i in range(10_000):
        optimizer.add_param_group({"params": nn.Parameter(wf.zeros(1)), "lr": i})
    assert (len(groups), groups[-1]["lr"]) == (10_001, 9_999)
    with pytest.raises(wf.Error, match="use add_param_group"):
        groups.append({"params": []})


@pytest.mark.parametrize("capture", ["always", "once"])
def test_state_follows_a_converted_parameter(capture, tmp_path):
    model, optimizer = start()

    @wf.jit(capture=capture)
    def compiled():
        optimizer.zero_grad()
        (100 * model["q"].weight.square().sum() - 0.01 * model["k"].weight.sum()).backward()
        optimizer.step()

    compiled()
    twin = start()[0].to(wf.float64)
    made_after = twin, wf.optim.Adam(twin.parameters())
    by_checkpoint((model, optimizer), made_after, tmp_path / "run")
    model.to(wf.float64)
    for _ in range(3):
        compiled()
        assert step(*made_after) == {name: model[name].weight.tolist() for name in "qk"}


@pytest.mark.parametrize("compiled", [False, True])
def test_a_write_to_an_option_in_a_state_dict_reaches_the_optimizer(compiled):
    (model, optimizer), twin = start(), start(weight_decay=0.5)
    twin[0].load_state_dict(model.state_dict())

    def train():
        optimizer.zero_grad()
        (100 * model["q"].weight.square().sum() - 0.01 * model["k"].weight.sum()).backward()
        optimizer.step()

    train = wf.jit(train, capture="once") if compiled else train
    twin[1].param_groups[0]["weight_decay"] = 0
    earlier = optimizer.state_dict()
    for _ in range(2):
        train()
        step(*twin)
    optimizer.state_dict()["param_groups.0.weight_decay"].add_(0.5)
    twin[1].param_groups[0]["weight_decay"] = 0.5
    train()
    step(*twin)
    assert wf.allclose(model["k"].weight, twin[0]["k"].weight)
    optimizer.param_groups[0]["eps"] = 1
    assert [earlier[f"param_groups.0.{name}"].item() for name in ("weight_decay", "eps")] == [0, 1e-8]
    earlier["param_groups.0.beta1"].fill_(2)
    with pytest.raises(wf.Error, match="beta1 2"):
        train()


@resumes
def test_a_switch_is_saved_only_while_it_is_on(resume, tmp_path):
    plain, upward = start(), start(maximize=True)
    assert upward[1].state_dict().keys() - plain[1].state_dict().keys() == {"param_groups.0.maximize"}
    for saved, fresh in ((plain, start(maximize=True)), (upward, start())):
        resume(saved, fresh, tmp_path / "run")
        assert fresh[1].param_groups[0]["maximize"] is saved[1].param_groups[0]["maximize"]
    for saved, fresh in ((plain, start(amsgrad=True)), (start(amsgrad=True), plain)):
        with pytest.raises(wf.Error, match=r"max_exp_avg_sq|amsgrad"):
            resume(saved, fresh, tmp_path / "run")


def test_a_closure_is_called_with_gradients_and_the_state_is_shown():
    model, optimizer = start(fused=True, foreach=False)
    assert len(optimizer.state) == 0

    def closure():
        model["q"].weight.sum().backward()
        return "loss"

    with wf.no_grad():
        assert optimizer.step(closure) == "loss"
    assert [state["exp_avg"].flatten().tolist() for state in optimizer.state.values()] == [pytest.approx([0.1] * 4)]


def test_muon_takes_only_whole_matrices():
    with pytest.raises(wf.Error, match="only matrices"):
        wf.optim.Muon(nn.Linear(2, 2).parameters())
    table = nn.Embedding(3, 2, sparse=True)
    table(wf.tensor([1])).sum().backward()
    with pytest.raises(wf.Error, match="sparse gradient"):
        wf.optim.Muon(table.parameters()).step()

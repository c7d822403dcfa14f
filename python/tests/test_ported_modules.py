"""What models that were written for PyTorch do with modules. Each case runs in both libraries."""

import abc
import collections
import copy
import importlib
import pickle
import weakref

import pytest
import torch
import warmfuse as wf
from moduleinfo import assert_module_matches, to_torch
from warmfuse import nn

pytestmark = pytest.mark.filterwarnings("ignore")


def in_both(case):
    """A test that `case(library)` gives the same in both."""

    def test():
        assert case(wf) == case(torch)

    return test


@in_both
def test_a_module_may_have_several_bases_and_abstract_ones(m):
    class Named(m.nn.Module, abc.ABC):
        @abc.abstractmethod
        def name(self): ...

    class Layer(m.nn.Linear, Named):
        def name(self):
            return "layer"

    class Rule(m.optim.SGD, abc.ABC):
        pass

    with pytest.raises(TypeError, match="abstract"):
        Named()
    layer = copy.deepcopy(Layer(2, 3))
    return layer.name(), tuple(layer(m.ones(2)).shape), len(Rule(layer.parameters()).param_groups)


@in_both
def test_a_module_may_use_any_private_name(m):
    layer = m.nn.Sequential(m.nn.PReLU())
    for name in ("_hooks", "_path", "_state", "_tree", "_members", "_tensors", "_walk"):
        setattr(layer, name, [name])
    layer.register_forward_hook(lambda *_: None)
    layer.load_state_dict(layer.double().state_dict())
    return layer(m.ones(1).double()).item(), len(list(layer.parameters())), layer._hooks, layer._path


@pytest.mark.parametrize(
    "statement",
    [
        "m = ModuleList([None, PReLU(), None]); m.append(PReLU()); m[0] = PReLU(); m[1] = None; m = m[1:]",
        "m = ModuleDict({'a': None, 'b': PReLU()}); assert 'a' in m",
        "m = Sequential(ReLU(), PReLU(), PReLU())[1:]",
        "m = Sequential(OrderedDict(a=PReLU(), b=PReLU()))[1:] * 2",
        "m = Sequential(PReLU()); m._modules.update({'0': ReLU(), 'x': ReLU()}); m.set_submodule('x', PReLU())",
        "m = Sequential(); m.late = None; m.early = PReLU(); m.late = PReLU()",
        "m = Sequential(); m.b = Buffer(ones(1)); m.c = Buffer(ones(1), persistent=False); m.p = Parameter(ones(1))",
        "m = Sequential(Linear(1, 1, bias=False)); m.register_buffer('b', None); m.register_parameter('p', None)",
        "m = Sequential(Linear(1, 1)); m.register_buffer('b', m[0].bias); m.append(m[0])",
    ],
)
def test_members_are_listed_as_in_pytorch(statement):
    def listing(library):
        names = vars(library.nn) | {"ones": library.ones, "OrderedDict": collections.OrderedDict}
        exec(statement, names)
        m = names["m"]
        tables = [list(each) for each in (m._modules, m._parameters, m._buffers, m.state_dict(prefix="p."))]
        return len(m), tables, [name for name, _ in m.named_parameters(remove_duplicate=False)]

    assert listing(wf) == listing(torch)


@in_both
def test_a_module_takes_part_in_saving_and_loading(m):
    seen = []

    class Renamed(m.nn.PReLU):
        _version = 3

        def _load_from_state_dict(self, state, prefix, metadata, *args):
            state[prefix + "weight"] = state.pop(prefix + "slope")
            super()._load_from_state_dict(state, prefix, metadata, *args)
            seen.append((prefix, metadata["version"], self.weight.item()))

        def state_dict(self, *, destination, prefix, keep_vars):
            super().state_dict(destination=destination, prefix=prefix, keep_vars=keep_vars)
            destination[prefix + "slope"] = destination.pop(prefix + "weight") * 2

        def get_extra_state(self):
            return "extra"

        def set_extra_state(self, state):
            seen.append(state)

    model = m.nn.Sequential(m.nn.PReLU(), Renamed())
    model[0]._register_load_state_dict_pre_hook(lambda state, prefix, *_: state.update({"0.weight": m.ones(1)}))
    model.register_load_state_dict_post_hook(lambda module, keys: keys.unexpected_keys.remove("other"))
    state = model.state_dict()
    state["other"] = None
    return list(state), tuple(model.load_state_dict(state)), seen, [p.item() for p in model.parameters()]


@in_both
def test_old_weights_need_no_count_of_batches(m):
    norm = m.nn.BatchNorm1d(1)
    state = norm.state_dict()
    del state["num_batches_tracked"]
    return tuple(norm.load_state_dict(dict(state))), tuple(norm.load_state_dict(state, strict=False, assign=True))


@in_both
def test_masks_may_be_parameters_and_be_stored_as_numbers(m):
    layer = m.nn.PReLU()
    layer.mask = m.nn.Parameter(m.tensor([True, False]), requires_grad=False)
    layer.load_state_dict({"weight": m.ones(1), "mask": m.tensor([0.0, 1.0])})
    optimizer = m.optim.SGD(layer.named_parameters())
    optimizer.param_groups[0]["lr"] = m.tensor(0.5)
    layer(-m.ones(1)).backward()
    optimizer.step()
    return [each.tolist() for each in layer.parameters()]


@in_both
def test_a_module_chooses_what_a_copy_keeps(m):
    class Layer(m.nn.PReLU):
        def __getstate__(self):
            return {name: value for name, value in vars(self).items() if name != "cache"}

        def __setstate__(self, state):
            super().__setstate__(state | {"cache": None})

    layer = Layer().eval()
    layer.cache = (each for each in ())
    other = copy.deepcopy(layer)
    return other.cache, other.training, list(other.state_dict())


def test_loading_lets_go_of_the_weights_at_once():
    layer, state = nn.PReLU(), {"weight": wf.ones(1)}
    layer.load_state_dict(state)
    loaded = weakref.ref(state.pop("weight"))
    assert loaded() is None


def test_loading_names_the_keys_that_do_not_match_and_changes_nothing():
    layer = nn.Linear(1, 1)
    with pytest.raises(wf.Error, match='missing tensor "bias"; unexpected tensor "a", "b.c"'):
        layer.load_state_dict({"weight": torch.zeros(1, 1), "a": wf.ones(1), "b.c": wf.ones(1)})
    assert layer.weight.any()


@pytest.mark.parametrize("wrap", [lambda body: body, wf.jit])
@pytest.mark.parametrize("tracked", [False, True])
def test_backward_hooks_see_and_replace_gradients(wrap, tracked):
    def run(m, wrap):
        class Pair(m.nn.PReLU):
            def forward(self, x, factor):
                return super().forward(x) * factor, "text", x * x

        def listed(grads):
            return [None if each is None else each.tolist() for each in grads]

        def after(module, grad_input, grad_output):
            seen.append((listed(grad_input), listed(grad_output)))
            return (grad_input[0] + 1, None) if tracked else None

        def step():
            first, _, second = layer(x, 3)
            (first * second).sum().backward()

        seen, layer, x = [], Pair(), m.tensor([-2.0, 1.0], requires_grad=tracked)
        layer.register_full_backward_hook(after)
        layer.register_full_backward_pre_hook(lambda module, grads: (grads[0] * 2, *grads[1:]))
        wrap(step)()
        return seen[0][0], seen[0][1][0], len(seen), listed([x.grad, layer.weight.grad])

    assert run(wf, wrap) == run(torch, lambda body: body)


@pytest.mark.parametrize(
    "expression",
    [
        "utils.weight_norm(Conv1d(2, 3, 2))",
        "utils.weight_norm(Linear(4, 3), dim=None)",
        "utils.parametrizations.weight_norm(Conv1d(2, 3, 2), dim=2)",
        "utils.spectral_norm(ConvTranspose1d(2, 3, 2), n_power_iterations=2)",
        "utils.parametrizations.spectral_norm(Linear(4, 3))",
        "utils.parametrize.register_parametrization(Linear(4, 3), 'bias', Tanh())",
    ],
)
def test_a_computed_weight_trains_copies_and_can_be_made_plain(expression):
    ours, theirs = (eval(expression, vars(m.nn)).double() for m in (wf, torch))
    x = torch.randn(2, 2, 4, dtype=torch.float64, requires_grad=True)
    assert_module_matches(ours, theirs, x)
    replayed = wf.jit(pickle.loads(pickle.dumps(ours)), capture="once")
    for _ in range(3):
        torch.testing.assert_close(to_torch(replayed(x.detach())), [theirs(x)])
    ours.load_state_dict(theirs.state_dict())
    for m, layer in ((wf, ours.eval()), (torch, theirs.eval())):
        if m.nn.utils.parametrize.is_parametrized(layer):
            m.nn.utils.parametrize.remove_parametrizations(layer, next(iter(layer.parametrizations)))
        else:
            (m.nn.utils.remove_weight_norm if "weight_norm" in expression else m.nn.utils.remove_spectral_norm)(layer)
    assert type(ours) is getattr(nn, type(theirs).__name__)
    torch.testing.assert_close(to_torch(ours(x.detach())), [theirs(x)])
    assert list(ours.state_dict()) == list(theirs.state_dict())


@pytest.mark.parametrize(
    "layer", ["LazyLinear(3)", "LazyConv1d(4, 2, groups=2)", "LazyConvTranspose1d(3, 2)", "LazyBatchNorm1d()"]
)
@pytest.mark.parametrize("wrap", [lambda layer: layer, wf.jit])
def test_a_lazy_layer_takes_its_size_from_an_input_or_from_weights(layer, wrap):
    called, loaded, theirs = (eval(layer, vars(m.nn)) for m in (wf, wf, torch))
    x, weight = torch.randn(2, 6, 4), called.weight
    assert wrap(called)(x).shape == theirs(x).shape
    assert called.weight is weight and weight.shape == theirs.weight.shape and weight.any()
    loaded.load_state_dict(theirs.state_dict())
    assert type(called) is type(loaded) is getattr(nn, type(theirs).__name__)
    assert_module_matches(called, theirs, x)


@pytest.mark.parametrize("options", [dict(max_norm=1.0, norm_type=1), dict(scale_grad_by_freq=True, padding_idx=0)])
def test_an_embedding_limits_rows_and_scales_gradients(options):
    assert_module_matches(*(m.nn.Embedding(5, 3, **options) for m in (wf, torch)), torch.tensor([[1, 1, 0], [3, 1, 3]]))


def test_scaling_an_embeddings_gradient_keeps_an_infinite_entry():
    weight = wf.tensor([[-wf.inf], [2.0]], requires_grad=True)
    rows = wf.nn.functional.embedding(wf.tensor([0, 0, 1]), weight, scale_grad_by_freq=True)
    rows.backward(wf.tensor([[1.0], [3.0], [5.0]]))
    assert rows.flatten().tolist() == [-wf.inf, -wf.inf, 2] and weight.grad.flatten().tolist() == [2, 5]


@pytest.mark.parametrize(
    "call",
    [
        "nn.MSELoss(size_average=False)(x, -x)",
        "nn.CrossEntropyLoss(None, None, 1, False)(x[0], i)",
        "F.nll_loss(x[0], i, None, False), F.l1_loss(x, -x, None, None, 'none'), F.kl_div(x, x * x, reduce=False)",
        "F.softmax(x), F.log_softmax(x[0]), F.leaky_relu_(x * 1, 0.5), F.upsample(x, scale_factor=2)",
        "F.pdist(x[0], 3), m.conv1d(x, x), m.layer_norm(x, (4,)), nn.LeakyReLU(0.2, 1)(x * 1)",
        "nn.MaxUnpool1d(2, 1)(*F.max_pool1d(x, 2, 1, return_indices=True)), nn.LPPool1d(2, 2)(x.relu())",
        "m.autograd.functional.jacobian(F.silu, x[0, 0], True), m.autograd.functional.hessian(m.norm, x[0, 0], True)",
        "nn.utils.rnn.pack_padded_sequence(x, m.tensor([2.0, 1.0, 1.0])).data",
        "nn.SyncBatchNorm(3).eval()(x), nn.DataParallel(nn.Tanh())(x), nn.ChannelShuffle(2)(x.mT)",
        "nn.Conv1d(3, 2, 4, padding=1, padding_mode='reflect')._conv_forward(x, x * 2, None)",
        "nn.TripletMarginWithDistanceLoss(distance_function=lambda a, b: (a - b).abs(), swap=True)(x, x * x, -x)",
        "F.grid_sample(x[None], F.affine_grid(x[None, :, :, 0], (1, 2, 2, 3)), padding_mode='border')",
        "F.multi_head_attention_forward(x, x, x, 4, 2, x.repeat(2, 1, 1).view(12, 4), None, None, None, True, 0.5, "
        "x.view(6, 4)[:4], x[0, 0], training=False, key_padding_mask=x[:, :, 0].t() > 9)",
        "m.utils.checkpoint.checkpoint(lambda a, b: {'y': a.tanh() * b}, x, b=2, use_reentrant=False)['y']",
        "m.utils.checkpoint.checkpoint_sequential([F.tanh, F.silu, F.gelu], 2, x, use_reentrant=False)",
    ],
)
def test_a_call_and_its_gradient_are_pytorchs(call):
    def results(m):
        x = m.arange(1.0, 25).sin().view(2, 3, 4).requires_grad_()
        found = eval(call, dict(m=m, nn=m.nn, F=m.nn.functional, x=x, i=m.tensor([1, 0, 3])))
        found = list(found) if isinstance(found, tuple) else [found]
        m.autograd.backward(found, [each.detach() + 1 for each in found])
        return [*found, x.grad]

    importlib.import_module("torch.utils.checkpoint")
    torch.testing.assert_close(to_torch(results(wf)), results(torch))


def test_a_hard_gumbel_softmax_draws_classes_by_their_odds():
    logits = wf.tensor([1.0, 3.0]).log().requires_grad_()
    drawn = nn.functional.gumbel_softmax(logits[:, None].expand(2, 4000), hard=True, dim=0)
    assert drawn.sum(0).eq(1).all() and drawn[1].mean().item() == pytest.approx(0.75, abs=0.03)
    assert wf.autograd.grad(drawn[1].sum(), logits)[0][1] > 0


def test_pytorchs_paths_and_hints_are_there():
    import warmfuse.backends.cudnn as cudnn
    from warmfuse.autograd import Variable
    from warmfuse.cuda.amp import GradScaler, autocast
    from warmfuse.jit import Final
    from warmfuse.nn.modules.batchnorm import _BatchNorm
    from warmfuse.nn.modules.utils import _pair
    from warmfuse.nn.parameter import Parameter
    from warmfuse.nn.utils import weight_norm
    from warmfuse.optim.adamw import AdamW

    class Model(nn.BatchNorm1d):
        size: Final[int]

        @wf.jit.ignore(drop=True)
        @wf.no_grad
        def forward(self, x):
            return wf.jit.script(super().forward)(x), wf.jit.is_scripting() or wf.is_grad_enabled()

    with wf.device("cpu"), autocast():
        model, x = wf.compile(Model(2), mode="max-autotune"), Variable(wf.ones(2, 2), requires_grad=True)
        assert not model(x)[1] and model.stats().calls == 1
        assert wf.is_autocast_enabled() == GradScaler().is_enabled() == wf.cuda.is_available()
    with wf.inference_mode():
        assert x.requires_grad and isinstance(x, Variable) and not (x * 2).requires_grad
    assert isinstance(model, _BatchNorm) and not cudnn.is_available() and callable(weight_norm)
    assert wf.distributed.is_available() and not wf.distributed.is_initialized()
    assert (_pair(2), Parameter, AdamW) == ((2, 2), nn.Parameter, wf.optim.AdamW)


def test_einops_takes_tensors_and_lends_its_layers():
    import einops
    from einops.layers.torch import Rearrange

    def results(m):
        x = m.arange(12.0).view(3, 4)
        reduced = [einops.reduce(x, "a (b c) -> b", how, c=2) for how in ("max", "mean")]
        layers = m.nn.Sequential(Rearrange("a (b c) -> c a b", c=2), m.nn.ReLU())
        return [each.tolist() for each in (*reduced, layers(x), einops.repeat([x, x], "n a b -> b (2 a) n"))]

    assert results(wf) == results(torch)


@pytest.mark.parametrize(
    ("statement", "error", "message"),
    [
        ("nn.FractionalMaxPool2d", AttributeError, "AdaptiveMaxPool"),
        ("wf.optim.SparseAdam", AttributeError, "Adam takes sparse"),
        ("wf.jit.trace(layer, x)", wf.Error, "no TorchScript"),
        ("layer.register_backward_hook(print)", wf.Error, "use register_full_backward_hook"),
        ("nn.Sequential(torch.nn.Linear(1, 1))", TypeError, "torch.nn.modules.linear.Linear, not a Module"),
        ("nn.utils.weight_norm(layer).weight = x", TypeError, "is computed"),
        ("nn.utils.parametrize.register_parametrization(layer, 'weight', nn.Flatten(0))", ValueError, "unsafe=True"),
        ("layer = nn.LazyLinear(2); nn.init.zeros_(layer.weight); layer(x)", wf.Error, "before it had a size"),
        ("nn.MSELoss(None, None, 'sum', 1)", TypeError, "too many"),
        ("nn.functional.grid_sample(x, x)", wf.Error, "not a grid"),
    ],
)
def test_what_is_left_out_or_wrong_is_an_error(statement, error, message):
    with pytest.raises(error, match=message):
        exec(statement, {"layer": nn.Linear(2, 2), "x": wf.ones(2, 2), "nn": nn, "wf": wf, "torch": torch})

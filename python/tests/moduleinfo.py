"""Runs PyTorch's ModuleInfo and OptimizerInfo samples on warmfuse's classes of the same names, against PyTorch's.

It prints how each entry fares. Without names it runs every entry that warmfuse has a class for.
"""

import argparse
import collections
import sys
import warnings

import torch
import warmfuse as wf
from torch.testing._internal.common_modules import module_db
from torch.testing._internal.common_optimizers import optim_db
from torch.utils._pytree import tree_leaves, tree_map
from warmfuse.nn.utils.rnn import PackedSequence

MODULES = {entry.module_cls.__name__: entry for entry in module_db if hasattr(wf.nn, entry.module_cls.__name__)}
OPTIMIZERS = {entry.optim_cls.__name__: entry for entry in optim_db if hasattr(wf.optim, entry.optim_cls.__name__)}


class Refused(Exception):
    """A sample for which warmfuse raised one of its errors for bad input."""


def to_warmfuse(tree):
    def convert(leaf):
        if isinstance(leaf, torch.nn.utils.rnn.PackedSequence):
            return PackedSequence(*map(convert, leaf))
        if isinstance(leaf, torch.Tensor):
            if id(leaf) not in made:
                made[id(leaf)] = wf.from_dlpack(leaf.detach().clone()).requires_grad_(leaf.requires_grad)
            return made[id(leaf)]
        if isinstance(leaf, torch.nn.TransformerEncoderLayer):
            attention, has_bias = leaf.self_attn, leaf.linear1.bias is not None
            sizes = attention.embed_dim, attention.num_heads, leaf.linear1.out_features
            options = leaf.dropout.p, convert(leaf.activation), leaf.norm1.eps, attention.batch_first, leaf.norm_first
            return wf.nn.TransformerEncoderLayer(*sizes, *options, has_bias)
        if isinstance(leaf, torch.dtype):
            return getattr(wf, str(leaf).removeprefix("torch."))
        return getattr(wf.nn.functional, leaf.__name__) if callable(leaf) else leaf

    made = {}
    return tree_map(convert, tree, is_leaf=lambda each: isinstance(each, torch.nn.utils.rnn.PackedSequence))


def to_torch(tree):
    return [torch.from_dlpack(x.detach().clone()) if isinstance(x, wf.Tensor) else x for x in tree_leaves(tree)]


def attempt(function, *args, **kwargs):
    try:
        return function(*args, **kwargs)
    except (TypeError, wf.Error) as error:
        raise Refused(str(error).splitlines()[0][:120]) from None


def assert_module_matches(ours, theirs, *args, **kwargs):
    """From the same state and arguments: the results, the gradients of inputs and parameters, and the new state."""
    assert list(ours.state_dict()) == list(theirs.state_dict())
    ours.load_state_dict(to_warmfuse(theirs.state_dict()))
    given = to_warmfuse((args, kwargs))
    found, expected = tree_leaves(attempt(ours, *given[0], **given[1])), tree_leaves(theirs(*args, **kwargs))
    torch.testing.assert_close(to_torch(found), expected, equal_nan=True)
    torch.testing.assert_close(to_torch(dict(ours.state_dict())), list(theirs.state_dict().values()))

    def tracked(*trees):
        return [each for each in tree_leaves(trees) if getattr(each, "requires_grad", False)]

    outputs, inputs = tracked(expected), tracked(args, kwargs, list(theirs.parameters()))
    if outputs:
        seeds = [torch.randn_like(output) for output in outputs]
        wanted = torch.autograd.grad(outputs, inputs, seeds, allow_unused=True)
        got = wf.autograd.grad(
            tracked(found), tracked(given, list(ours.parameters())), to_warmfuse(seeds), allow_unused=True
        )
        for one, other, like in zip(to_torch(list(got)), wanted, inputs, strict=True):
            pair = (torch.zeros_like(like) if each is None else each.to_dense() for each in (one, other))
            torch.testing.assert_close(*pair, equal_nan=True)


def without_dropout(module):
    """The masks would not be PyTorch's."""
    for part in module.modules():
        if type(part).__name__ == "Dropout":
            part.p = 0.0
        elif isinstance(getattr(part, "dropout", None), float):
            part.dropout = 0.0
    return module


def check_module(name, sample):
    sample, training = sample
    made, given = sample.constructor_input, sample.forward_input
    theirs = getattr(torch.nn, name)(*made.args, **made.kwargs).double()
    if name.startswith("Lazy"):  # Its weights give ours its size.
        theirs(*given.args, **given.kwargs)
    args, kwargs = to_warmfuse((made.args, made.kwargs))
    ours = attempt(getattr(wf.nn, name), *args, **kwargs).double()
    modules = (without_dropout(each).train(training) for each in (ours, theirs))
    assert_module_matches(*modules, *given.args, **given.kwargs)


def check_optimizer(name, sample):
    """Six steps, with a second group and a parameter that has no gradient. After three it resumes from its state."""
    theirs = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in ((5, 3), (2, 4), (3, 3))]
    ours = to_warmfuse(theirs)

    def start(library, parameters, options):
        return getattr(library.optim, name)(
            [{"params": parameters[:1]}, {"params": parameters[1:], "lr": 0.02}], **options
        )

    reference, optimizer = start(torch, theirs, sample.kwargs), attempt(start, wf, ours, to_warmfuse(sample.kwargs))
    for step in range(6):
        for one, other in zip(ours[:2], theirs, strict=False):
            other.grad = torch.randn_like(other)
            one.grad = to_warmfuse(other.grad)
        reference.step()
        optimizer.step()
        # Muon works in bfloat16, where a sum in another order may round the other way.
        tolerances = dict(rtol=0, atol=2e-3) if name == "Muon" else {}
        torch.testing.assert_close(to_torch(ours), theirs, **tolerances)
        if step == 2:
            state, optimizer = optimizer.state_dict(), start(wf, ours, sample.kwargs)
            optimizer.load_state_dict(state)
    for one, other in zip(ours[:2], theirs, strict=False):
        for key, value in reference.state.get(other, {}).items():
            torch.testing.assert_close(to_torch(optimizer.state[one][key]), [value], check_dtype=False)


def samples_of(name, limit=None):
    """With a limit, samples from all over the list."""
    torch.manual_seed(0)
    if name in OPTIMIZERS:
        samples = OPTIMIZERS[name].optim_inputs_func(device="cpu")
    else:
        entry = MODULES[name]
        modes = (True, False) if entry.train_and_eval_differ else (True,)
        options = dict(device="cpu", dtype=torch.float64, requires_grad=True)
        samples = [(each, mode) for mode in modes for each in entry.module_inputs_func(entry, **options, training=mode)]
        samples = [each for each in samples if each[0].forward_input is not None]
    if limit is None or len(samples) <= limit:
        return samples
    return [samples[(2 * index + 1) * len(samples) // (2 * limit)] for index in range(limit)]


def outcome_of(name, limit=None):
    """A verdict, its cause, and how many samples passed of how many."""
    passed, verdict, cause = 0, "passes", ""
    samples = samples_of(name, limit)
    for index, sample in enumerate(samples):
        try:
            (check_optimizer if name in OPTIMIZERS else check_module)(name, sample)
            passed += 1
        except Refused as refused:
            verdict, cause = "is refused", str(refused)
        except Exception as error:
            return "FAILS", f"{' '.join(repr(error).split())[:240]} on sample {index}", passed, len(samples)
    return verdict, cause, passed, len(samples)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", help="entries, such as LSTM or Adam")
    parser.add_argument("--samples", type=int, help="at most this many for each entry")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    verdicts, samples = collections.Counter(), 0
    for name in args.names or [*MODULES, *OPTIMIZERS]:
        verdict, cause, passed, count = outcome_of(name, args.samples)
        print(f"{name} {verdict} ({passed} of {count} samples pass){cause and ': '}{cause}", flush=True)
        verdicts[verdict] += 1
        samples += passed
    print(f"{dict(verdicts)}; {samples} samples pass")
    return 1 if verdicts["FAILS"] else 0


if __name__ == "__main__":
    sys.exit(main())

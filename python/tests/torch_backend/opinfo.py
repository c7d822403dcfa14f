"""Runs PyTorch's OpInfo samples forward and backward, against eager PyTorch, and prints how each entry fares.

They go through warmfuse_strict or, with --api, straight to the op of the same name in warmfuse.
Without names it runs every entry for the CPU that is named like an op of warmfuse's, or with --others all the rest.
"""

import argparse
import collections
import functools
import sys
import types
import warnings

import torch
import warmfuse as wf
from comparison import assert_matches_eager, assert_same_structure, copy_of, gradients, seeds_for, tensors_in
from torch._dynamo.exc import BackendCompilerFailed, TorchDynamoException
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_leaves, tree_map
from warmfuse.torch_backend import UnsupportedError

ENTRIES = {entry.full_name: entry for entry in sorted(op_db, key=lambda entry: entry.full_name)}

#: Their elements are arbitrary, or drawn by a generator that is not PyTorch's. test_random.py checks the draws.
UNPREDICTABLE = """
    empty empty_like empty_permuted empty_strided new_empty new_empty_strided bernoulli multinomial normal randn uniform
    rand_like randint randint_like randn_like cauchy exponential geometric log_normal nn.functional.dropout
    nn.functional.dropout2d nn.functional.dropout3d nn.functional.alpha_dropout nn.functional.rrelu
    nn.functional.feature_alpha_dropout
"""

#: Sums of a few hundred terms of up to 9 in size differ by about this much with their order.
TOLERANCES = {torch.float32: dict(rtol=1e-4, atol=1e-4)}


class Declined(Exception):
    """A sample that could not run, for a stated reason. Its arguments are a verdict and that reason."""


def is_predictable(entry, sample):
    if entry.name == "nn.functional.multi_head_attention_forward":
        return sample.args[9] == 0
    return entry.name not in UNPREDICTABLE.split() and not sample.kwargs.get("dropout_p")


def lookup(name, *roots):
    found = (functools.reduce(lambda owner, part: getattr(owner, part, None), name.split("."), root) for root in roots)
    return next((each for each in found if callable(each)), None)


def torch_op(entry):
    """OpInfo wraps random ops in a call that seeds the generator, which Dynamo cannot trace."""
    if "wrapper_set_seed" not in getattr(getattr(entry.op, "__code__", None), "co_names", ()):
        return entry.op
    if entry.variant_test_name == "in_place" or not lookup(entry.name, torch):
        return lookup(f"{entry.name}_", torch.Tensor) or lookup(entry.name, torch.Tensor)
    return lookup(entry.name, torch)


def warmfuse_op(entry):
    """Where OpInfo wraps an op, as to reorder its arguments or to call a method, its wrapper is run on warmfuse."""
    function = lookup(entry.name, wf, wf.Tensor)
    is_property = isinstance(getattr(wf.Tensor, entry.name, None), property)
    if not (function or is_property) or getattr(entry.op, "__name__", "") != "<lambda>":
        return function
    names = entry.op.__globals__ | {"torch": wf, "wrapper_set_seed": lambda op, *args, **kwargs: op(*args, **kwargs)}
    return types.FunctionType(entry.op.__code__, names, None, entry.op.__defaults__, entry.op.__closure__)


def in_float64(function, dtype):
    def converted(tree, old, new):
        return tree_map(lambda leaf: leaf.to(new) if torch.is_tensor(leaf) and leaf.dtype == old else leaf, tree)

    return lambda *args: converted(function(*converted(args, dtype, torch.float64)), torch.float64, dtype)


def check_backend(entry, sample, dtype, dynamic=False):
    op, args = torch_op(entry), (sample.input, sample.args, sample.kwargs)

    def function(first, rest, keywords):
        return op(first, *rest, **keywords)

    def compiled(*args, backend="warmfuse_strict"):
        torch._dynamo.reset_code(function.__code__)
        return torch.compile(function, backend=backend, fullgraph=True, dynamic=dynamic)(*args)

    try:
        if is_predictable(entry, sample):
            matches = functools.partial(assert_matches_eager, compiled=compiled, **TOLERANCES.get(dtype, {}))
            try:
                matches(function, *args)
            except AssertionError:
                matches(in_float64(function, dtype), *args)  # It may be PyTorch's rounding that is too far out.
        else:
            ours, theirs = copy_of(args), copy_of(args)
            assert_same_structure(compiled(*ours), function(*theirs), ours, theirs)
    except BackendCompilerFailed as error:
        if not isinstance(error.inner_exception, UnsupportedError):
            raise error.inner_exception from None
        cause = str(error.inner_exception).removeprefix("warmfuse cannot run ").split(". backend")[0]
        raise Declined("is left to PyTorch", cause) from None
    except (TorchDynamoException, RuntimeError):
        try:
            compiled(*copy_of(args), backend="eager")
        except Exception as error:
            raise Declined("fails in Dynamo with any back end", str(error).splitlines()[0]) from None
        raise


def to_warmfuse(leaf):
    if isinstance(leaf, torch.Tensor):
        return wf.from_dlpack(leaf.detach().clone()).requires_grad_(leaf.requires_grad)
    if isinstance(leaf, (torch.dtype, torch.layout, torch.memory_format)):
        return getattr(wf, str(leaf).removeprefix("torch."), leaf)
    return str(leaf) if isinstance(leaf, torch.device) else leaf


def from_warmfuse(leaf):
    return torch.from_dlpack(leaf.detach().clone()) if isinstance(leaf, wf.Tensor) else leaf


def check_api(entry, sample, dtype):
    try:
        compare_api(entry, sample, dtype, entry.op)
    except AssertionError:  # It may be PyTorch's rounding that is too far out. Ours is still held to the tolerance.
        precise = in_float64(lambda args, kwargs: entry.op(*args, **kwargs), dtype)
        compare_api(entry, sample, dtype, lambda *args, **kwargs: precise(args, kwargs))


def compare_api(entry, sample, dtype, reference):
    args = (sample.input, sample.args, sample.kwargs)
    try:
        ours, theirs = tree_map(to_warmfuse, args), copy_of(args)
        returned = warmfuse_op(entry)(ours[0], *ours[1], **ours[2])
    except (TypeError, AttributeError, wf.Error) as error:
        raise Declined("is refused", f"{str(error).splitlines()[0][:100]} {list(sample.kwargs)}") from None
    results = tree_leaves(tuple(returned) if isinstance(returned, wf.Size) else returned)
    expected = tree_leaves(reference(theirs[0], *theirs[1], **theirs[2]))
    actual = tree_map(from_warmfuse, results)
    if not is_predictable(entry, sample):
        assert [(each.dtype, each.shape) for each in actual] == [(each.dtype, each.shape) for each in expected]
        return
    tolerances = dict(equal_nan=True, **TOLERANCES.get(dtype, {}))
    torch.testing.assert_close(actual, expected, **tolerances)

    wanted = gradients(expected, theirs)
    tracked = [result for result, each in zip(results, expected, strict=True) if getattr(each, "requires_grad", False)]
    pairs = [pair for pair in zip(tracked, seeds_for(expected), strict=True) if pair[0].requires_grad]
    inputs = [each for each in tree_leaves(ours) if isinstance(each, wf.Tensor) and each.requires_grad]
    found = [None] * len(inputs)
    if pairs:
        outputs, seeds = zip(*pairs, strict=True)
        found = wf.autograd.grad(outputs, inputs, [to_warmfuse(seed) for seed in seeds], allow_unused=True)
    # An op such as `sign` gives no gradient in warmfuse, and zeros in PyTorch.
    for got, each, like in zip(tree_map(from_warmfuse, found), wanted, inputs, strict=True):
        got, each = (torch.zeros(like.shape) if one is None else one.to_dense() for one in (got, each))
        torch.testing.assert_close(got, each, check_dtype=False, **tolerances)


def samples_of(entry, dtype, limit=None):
    """With a limit, samples from all over the list."""
    torch.manual_seed(0)
    tracked = entry.supports_autograd and dtype.is_floating_point and dtype in entry.supported_backward_dtypes("cpu")
    samples = list(entry.sample_inputs("cpu", dtype, requires_grad=tracked))
    if limit is None or len(samples) <= limit:
        return samples
    return [samples[(2 * index + 1) * len(samples) // (2 * limit)] for index in range(limit)]


def dtype_for(entry, wanted=torch.float32):
    """Bitwise ops and the like have no float32."""
    choices = (wanted, torch.int64) if wanted == torch.float32 else (wanted,)
    return next((each for each in choices if each in entry.supported_dtypes("cpu")), None)


def outcome_of(entry, check, dtype, limit):
    """A verdict, its cause, and how many samples passed of how many."""
    passed, verdict, cause = 0, "passes", ""
    samples = samples_of(entry, dtype, limit)
    for index, sample in enumerate(samples):
        try:
            check(entry, sample, dtype)
            passed += 1
        except Declined as declined:
            verdict, cause = declined.args
            if passed == 0 and index == 3 and check is not check_api:
                break
        except Exception as error:
            shapes = [list(tensor.shape) for tensor in tensors_in([sample.input, sample.args])]
            return "FAILS", f"{' '.join(repr(error).split())[:240]} on {shapes}", passed, len(samples)
    return verdict if samples else "has no samples", cause, passed, len(samples)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", help="entries, such as nn.functional.gelu")
    route = parser.add_mutually_exclusive_group()
    route.add_argument("--api", action="store_true", help="call warmfuse's ops, and not the back end")
    route.add_argument("--others", action="store_true", help="run the entries that warmfuse has no op for")
    parser.add_argument("--samples", type=int, help="at most this many for each entry")
    parser.add_argument("--dtype", default="float32", type=lambda name: getattr(torch, name))
    parser.add_argument("--dynamic", action="store_true", help="compile with symbolic shapes")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    check = check_api if args.api else functools.partial(check_backend, dynamic=args.dynamic)
    verdicts, samples = collections.Counter(), 0
    names = args.names or [name for name, entry in ENTRIES.items() if bool(warmfuse_op(entry)) != args.others]
    for entry in (ENTRIES[name] for name in names):
        if dtype := dtype_for(entry, args.dtype):
            verdict, cause, passed, count = outcome_of(entry, check, dtype, args.samples)
            print(f"{entry.full_name} {verdict} ({passed} of {count} samples pass){cause and ': '}{cause}", flush=True)
            verdicts[verdict] += 1
            samples += passed
    print(f"{dict(verdicts)}; {samples} samples pass")
    return 1 if verdicts["FAILS"] else 0


if __name__ == "__main__":
    sys.exit(main())

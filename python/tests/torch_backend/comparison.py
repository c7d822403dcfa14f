"""Compares a compiled function with the same function in eager PyTorch."""

import torch
from torch.utils._pytree import tree_leaves, tree_map


def strict(function):
    return torch.compile(lambda *args: function(*args), backend="warmfuse_strict", fullgraph=True)


def tensors_in(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def copy_of(tree):
    """Fresh leaves with the same values and strides. A tensor that comes twice still does."""
    copies = {}

    def copy(leaf):
        if not isinstance(leaf, torch.Tensor) or leaf.layout != torch.strided:
            return leaf
        if id(leaf) not in copies:
            fresh = torch.empty(0, dtype=leaf.dtype)
            fresh.set_(leaf.untyped_storage().clone(), leaf.storage_offset(), leaf.shape, leaf.stride())
            copies[id(leaf)] = fresh.requires_grad_(leaf.requires_grad)
        return copies[id(leaf)]

    return tree_map(copy, tree)


def layout(tensor):
    """The strides that matter."""
    if tensor.numel() == 0:
        return []
    return [stride for stride, size in zip(tensor.stride(), tensor.shape, strict=True) if size > 1]


def aliasing(tensors):
    """For each tensor that has elements, the first that shares its storage."""
    addresses = [tensor.untyped_storage().data_ptr() for tensor in tensors if tensor.numel() > 0]
    return [addresses.index(address) for address in addresses]


def seeds_for(outputs):
    """Random gradients for the outputs that need one, which are the same on each call."""
    generator = torch.Generator().manual_seed(0)
    tracked = [each for each in tensors_in(outputs) if each.requires_grad]
    return [torch.randn(each.shape, generator=generator).to(each.dtype) for each in tracked]


def gradients(outputs, inputs):
    outputs, inputs = ([each for each in tensors_in(tree) if each.requires_grad] for tree in (outputs, inputs))
    if not outputs or not inputs:
        return [None] * len(inputs)
    return torch.autograd.grad(outputs, inputs, seeds_for(outputs), allow_unused=True)


def outcome(function, *args):
    """The results, and then the gradients."""
    args = copy_of(args)
    results = tensors_in(function(*args))
    return [*results, *gradients(results, args)]


def assert_same_structure(actual, expected, actual_inputs, expected_inputs):
    for got, wanted in zip(tensors_in(actual), tensors_in(expected), strict=True):
        assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape)
        assert layout(got) == layout(wanted), f"strides {got.stride()} for {wanted.stride()}"
        assert got.requires_grad == wanted.requires_grad, f"requires_grad is {got.requires_grad}"
    assert aliasing(tensors_in([actual_inputs, actual])) == aliasing(tensors_in([expected_inputs, expected])), (
        "aliasing"
    )


def assert_matches_eager(function, *args, compiled=None, **tolerances):
    """Checks values, structure, changes to the arguments, and gradients. Returns the compiled function."""
    compiled = compiled or torch.compile(function, backend="warmfuse_strict", fullgraph=True)
    ours, theirs = copy_of(args), copy_of(args)
    actual, expected = compiled(*ours), function(*theirs)
    torch.testing.assert_close([actual, tensors_in(ours)], [expected, tensors_in(theirs)], equal_nan=True, **tolerances)
    assert_same_structure(actual, expected, ours, theirs)
    torch.testing.assert_close(gradients(actual, ours), gradients(expected, theirs), equal_nan=True, **tolerances)
    return compiled

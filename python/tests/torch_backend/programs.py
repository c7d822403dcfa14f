"""Random functions of views, writes and checkpoints, called as training code would, against eager PyTorch.

The caller hooks the results, keeps their gradients, and overwrites whatever eager mode's backward pass does not read.
`programs.py FIRST LAST` checks those seeds.
"""

import logging
import random
import sys
import warnings

import torch
from comparison import aliasing, layout, seeds_for
from torch.utils.checkpoint import checkpoint

NEW = [
    *("{a}.sin()", "{a}.tanh()", "{a} * 2", "{a} + {b}", "{a} + {b}", "{a} * {b}", "{a} @ {b}", "{a}.sum(0)"),
    *("{a}.clone()", "{a}.relu()", "{a}.softmax(-1)", "{a}.atan()", "torch.zeros(4, 4)", "torch.cat([{a}, {b}])"),
    *("{a}.t()", "{a}[1:]", "{a}[0]", "{a}.view(-1)", "{a}.detach()", "{a}.contiguous()", "{a}.expand(4, 4)"),
    *("{a}.chunk(2)[1]", "{a}.diagonal()", "{a}.flatten()", "{a}.detach().requires_grad_()"),
]
PAIRS = [
    "checkpoint(lambda a, b: ((u := a * b), u * u), {a}, {b}, use_reentrant=False)",
    "checkpoint(lambda a, b: ((u := a + b)[0], u.sin()), {a}, {b}, use_reentrant=False)",
    "checkpoint(lambda a, b: ((u := (a + b).t()), u.tanh()), {a}, {b}, use_reentrant=False)",
    "{a}.sort()[0], {b}.max(0)[0]",
    "torch.lstm_cell({a}, [{b}, {a}], {b}.repeat(4, 1), {a}.repeat(4, 1))",
]
WRITES = [
    *(
        "{a}.add_({b} + 1)",
        "{a}.mul_({b} + 1)",
        "{a}.tanh_()",
        "{a}.copy_({b} + 1)",
        "{a}[0] = {b}[1] + 1",
        "{a}.atan_()",
        "{a}.add_(1)",
    ),
    *("with torch.no_grad(): {a}.mul_(2)", "{a}.zero_()", "torch._dynamo.graph_break()"),
]


def function_of(lines, results):
    source = "\n    ".join(["def function(x, w, h):", *lines, f"return {', '.join(results)},"])
    scope = {"torch": torch, "checkpoint": checkpoint, "__name__": __name__}
    exec(source, scope)
    return scope["function"], source


def observe(function, overwritten=()):
    """All that a caller can see. `overwritten` numbers the arguments, and then the results."""
    generator = torch.Generator().manual_seed(0)
    x, w, v = (torch.randn(4, 4, generator=generator, dtype=torch.float64) for _ in range(3))
    args = x, w.requires_grad_(), v.requires_grad_() + 1
    results = function(*args)
    tensors = [*args, *results]
    values = [each.detach().clone() for each in tensors]
    structure = aliasing(tensors), [(layout(each), each.requires_grad, each.is_leaf) for each in tensors]
    tracked = list({id(each): each for each in results if each.requires_grad}.values())
    for each in tracked:
        each.register_hook(lambda grad: None if grad is None else grad * 3)
        each.retain_grad()
    for index in overwritten:
        tensors[index].data.fill_(torch.nan)
    torch.autograd.backward(tracked, seeds_for(tracked))
    return structure, values, [each.grad for each in (w, v, *tracked)]


def draw(seed):
    """The lines, the results and all the variables of a function that eager mode can run and differentiate."""
    rng = random.Random(seed)
    names, lines = ["x", "w", "h"], []
    while len(lines) < 3 + seed % 8:
        forms = rng.choices([NEW, PAIRS, WRITES], [7, 1, 3])[0]
        line = rng.choice(forms).format(a=rng.choice(names[-4:] + names), b=rng.choice(names))
        new = [f"v{len(names) + index}" for index in range(2 if forms is PAIRS else int(forms is NEW))]
        line = f"{', '.join(new)} = {line}" if new else line
        try:
            observe(function_of([*lines, line], names + new)[0])
        except (RuntimeError, IndexError, ValueError):
            continue
        lines.append(line)
        names += new
    return lines, [*rng.sample(names[:-1], min(rng.randrange(4), len(names) - 1)), names[-1]], names


def agree(first, second):
    return all(a is b or torch.equal(a, b) for a, b in zip(first[2], second[2], strict=True))


def check(seed):
    lines, results, names = draw(seed)
    function, source = function_of(lines, results)
    expected = observe(function)
    # What eager mode would read for any value of the function must stay, even if that value is not differentiated.
    whole = function_of(lines, results + names)[0]
    free = [index for index in range(3 + len(results)) if agree(observe(whole, [index]), observe(whole))]
    torch._dynamo.reset()
    structure, *numbers = observe(torch.compile(function, backend="warmfuse"), free)
    assert structure == expected[0], f"{source}\n{structure}\n{expected[0]}"
    torch.testing.assert_close(numbers, list(expected[1:]), msg=lambda text: f"{source}\nOverwritten: {free}. {text}")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable()
    for each in range(int(sys.argv[1]), int(sys.argv[2]) + 1):
        check(each)

"""Random sequences of views, writes and backward passes give what they give in PyTorch."""

import math
import os
import random

import numpy as np
import pytest
import torch
import warmfuse as wf

FIRST_SEED = int(os.environ.get("WARMFUSE_TEST_SEED", "0"))
ANYTHING = ["compute", *["view", "write"] * 3, "backward"]
SHAPES = [(4, 3), (2, 3, 2), (6,), (3, 1, 4), (2, 2, 2, 2), ()]


def names_for(library):
    def ramp(shape, start):
        return (library.arange(math.prod(shape)).double() * 0.25 + start).reshape(shape).clone()

    def differentiate(*tensors):
        loss = sum((tensor.clone().sin() * ramp(tensor.shape, 1)).sum() for tensor in tensors)
        if loss.requires_grad:
            loss.backward(retain_graph=True)

    return {"L": library, "ramp": ramp, "differentiate": differentiate}


class Writer:
    """Makes up lines, and keeps those that PyTorch can run after the ones before."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.values = names_for(torch)
        self.kept = []
        self.tensors = []
        self.count = 0

    def lines(self, count, kinds):
        first = len(self.kept)
        while len(self.kept) < first + count:
            name = f"t{self.count}"
            line = getattr(self, self.random.choice(kinds))()
            if line is None:
                continue
            try:
                exec(line := line.replace("NEW", name), self.values)
            except (RuntimeError, IndexError):  # It may have done a part of its work.
                exec("\n".join(self.kept), self.values)
                continue
            self.kept.append(line)
            if name in self.values:
                self.tensors.append(name)
                self.count += 1
        return self.kept[first:]

    def pick(self):
        name = self.random.choice(self.tensors[-3:] if self.random.random() < 0.5 else self.tensors)
        return name, tuple(self.values[name].shape)

    def index(self, shape):
        def part(size):
            start = self.random.randrange(max(size, 1))
            forms = [":", f"{start}", f"{start}:", f":{start + 1}", f"{start}::2", "::2", "None, :"]
            return self.random.choice(forms)

        return ", ".join(map(part, shape[: self.random.randint(1, 3)])) or "..."

    def shape_like(self, shape):
        left, sizes = math.prod(shape), []
        while left > 1 and len(sizes) < 2 and self.random.random() < 0.7:
            sizes.append(self.random.choice([size for size in range(1, left + 1) if left % size == 0]))
            left //= sizes[-1]
        return (*sizes, left)

    def source(self, shape):
        """A new tensor, so that no write overlaps what it reads."""
        scale = f" * {self.pick()[0]}.clone().mean().sin()" if self.random.random() < 0.6 else ""
        return f"(ramp({shape}, {self.random.randint(1, 5)}){scale})"

    def fresh(self):
        leaf = ".requires_grad_()" if self.random.random() < 0.5 else ""
        return f"NEW = ramp({self.random.choice(SHAPES)}, {self.count}){leaf}"

    def compute(self):
        x, _ = self.pick()
        return "NEW = " + self.random.choice([f"{x} * 2", f"{x}.clone()", f"{x}.clone().cos()", f"{x} + {x}.mean()"])

    def view(self):
        x, shape = self.pick()
        dims = self.random.sample(range(len(shape)), len(shape))
        dim = dims[0] if dims else 0
        forms = [
            *[f"[{self.index(shape)}]"] * 4,
            *[f".permute({dims})"] * 2,
            f".reshape({self.shape_like(shape)})",
            f".view({self.shape_like(shape)})",
            ".flatten()",
            ".contiguous()",
            ".squeeze()",
            f".expand({(2, *shape)})" if len(shape) < 4 else ".detach()",
            f".chunk(2, {dim})[-1]",
            f".unbind({dim})[0]",
            ".detach()",
            ".data",
        ]
        return f"NEW = {x}{self.random.choice(forms)}"

    def write(self):
        x, shape = self.pick()
        if 0 in (stride for stride, size in zip(self.values[x].stride(), shape, strict=True) if size > 1):
            return None
        part = f"{x}[{self.index(shape)}]"
        try:
            part_shape = tuple(eval(part, {x: torch.empty(shape)}).shape)
        except IndexError:
            return None
        forms = [
            f"{x}.mul_(1.5)",
            f"{x}.add_({self.source(shape)})",
            f"{x}.copy_({self.source(shape)})",
            f"{x}.neg_()",
            f"{part} = {self.source(part_shape)}",
            f"{part} += {self.source(part_shape)}",
            f"{part} = 0.5",
        ]
        line = self.random.choice(forms)
        return f"with L.no_grad(): {line}" if self.random.random() < 0.3 else line

    def backward(self):
        return f"differentiate({self.pick()[0]}, {self.pick()[0]})"


def assert_same(ours, theirs, lines):
    def gradient(tensor):
        return np.zeros(tensor.shape) if tensor.grad is None else tensor.grad.tolist()

    for name, expected in theirs.items():
        if isinstance(expected, torch.Tensor):
            found, context = ours[name], f"{name} after\n" + "\n".join(lines)
            assert found.shape == expected.shape, context
            np.testing.assert_allclose(found.tolist(), expected.detach().tolist(), 1e-9, 1e-9, err_msg=context)
            if not expected._is_view() and expected.is_leaf and expected.requires_grad:
                np.testing.assert_allclose(gradient(found), gradient(expected), 1e-9, 1e-9, err_msg=context)


@pytest.mark.parametrize("compiled_share", [0, 0.5, 1])
def test_runs_of_lines_that_are_eager_or_compiled(compiled_share):
    for seed in range(FIRST_SEED, FIRST_SEED + 40):
        writer, chance = Writer(seed), random.Random(seed)
        lines = writer.lines(3, ["fresh"]) + writer.lines(25, ANYTHING) + writer.lines(2, ["backward"])
        ours, left, shown = names_for(wf), lines, []
        while left:
            count = chance.randint(1, 20)
            run, left = "\n".join(left[:count]), left[count:]
            is_compiled = chance.random() < compiled_share
            shown.append(f"# seed {seed}, compiled: {is_compiled}\n{run}")
            (wf.jit(exec) if is_compiled else exec)(run, ours)
        assert_same(ours, writer.values, shown)


def test_a_body_that_is_captured_once_and_replayed():
    replays = 0
    for seed in range(FIRST_SEED, FIRST_SEED + 60):
        writer = Writer(seed)
        setup = writer.lines(3, ["fresh"]) + writer.lines(4, ["view"])
        argument, first = writer.pick()[0], writer.count
        body = writer.lines(10, ANYTHING)
        made = writer.tensors[first:]
        after = writer.lines(3, ["write", "backward"])
        shown = [f"# seed {seed}", *setup, f"# the body, of {argument}", *body, "# after it", *after]

        ours, theirs = names_for(wf), names_for(torch)
        for values in (ours, theirs):
            exec("\n".join(setup), values)

        def run_body(given, body=body, made=made, argument=argument, ours=ours):
            values = {**ours, argument: given}
            exec("\n".join(body), values)
            results = [values[name] for name in made]
            values.clear()
            return results

        step = wf.jit(run_body, capture="once")
        for _ in range(4):
            try:
                exec("\n".join(body + after), theirs)
            except RuntimeError:  # What PyTorch accepted the first time, it may refuse the next.
                break
            try:
                ours.update(zip(made, step(ours[argument]), strict=True))
            except wf.Error as error:
                assert "cannot replay" in str(error), "\n".join(shown)
                break
            exec("\n".join(after), ours)
            assert_same(ours, theirs, shown)
        replays += step.stats().replays
    assert replays > 30

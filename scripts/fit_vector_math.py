#!/usr/bin/env python3
"""Prints the coefficients in src/codegen/cpu/vector_math.cpp, lowest degree first. Needs NumPy."""

import math

import numpy as np


def grid(low, high):
    return low + (high - low) * (1 - np.cos(np.linspace(0.01, np.pi - 0.001, 2000))) / 2


def minimax(columns, target, scale):
    """Minimises the largest |columns @ c - target| / scale(c) by Lawson's reweighted least squares.

    Coefficients are rounded to float32 one at a time, so that the later ones make up for the rounding.
    """
    matrix = np.stack(columns, axis=1)
    c = np.zeros(len(columns))
    for fixed in range(len(columns)):
        weights = np.ones_like(target)
        for step in range(200):
            rows = np.sqrt(weights) / np.abs(scale(c))
            free = matrix[:, fixed:] * rows[:, None]
            norms = np.linalg.norm(free, axis=0)
            rest = target - matrix[:, :fixed] @ c[:fixed]
            c[fixed:] = np.linalg.lstsq(free / norms, rest * rows, rcond=1e-15)[0] / norms
            if step > 8:
                weights *= np.abs((matrix @ c - target) / scale(c)) + 1e-18
                weights /= weights.sum()
        c[fixed] = np.float32(c[fixed])
    return c


def show(name, c):
    print(f"{name} = {{{', '.join(f'{np.float32(value)!s}F' for value in c)}}};")


def polynomial(name, x, y, head, powers):
    """y = head + the sum of c[k] x^powers[k], in relative error."""
    show(name, minimax([x**k for k in powers], y - head, lambda c: y))


def saturating(name, function, high, rising, falling, r0):
    """y = N / (N + R), with N = x P(x) and R(0) = r0, in relative error."""
    x = grid(0, high)
    y = np.vectorize(function)(x)
    n = np.stack([x**k for k in range(1, rising + 1)], axis=1)
    r = np.stack([x**k for k in range(1, falling + 1)], axis=1)
    columns = [*(n.T * (1 - y)), *(r.T * -y)]
    order = np.argsort([*range(rising), *range(falling)], kind="stable")
    back = np.argsort(order)
    c = minimax([columns[i] for i in order], r0 * y, lambda c: y * (r0 + np.hstack([n, r]) @ c[back]))[back]
    show(f"{name}_rising", c[:rising])
    show(f"{name}_falling", [r0, *c[rising:]])


if __name__ == "__main__":
    x = grid(-0.3467, 0.3467)
    polynomial("exp", x, np.exp(x), 1, range(1, 6))
    polynomial("expm1", x, np.expm1(x), x, range(2, 7))
    x = grid(math.sqrt(0.5) - 1, math.sqrt(2) - 1)
    polynomial("log", x, np.log1p(x), x, range(2, 11))
    x = grid(0, 1.6)
    polynomial("sin", x, np.sin(x), x, range(3, 11, 2))
    saturating("tanh", math.tanh, 9.1, 8, 5, 0.875)
    saturating("erf", math.erf, 3.95, 7, 6, 0.84375)

#!/usr/bin/env python3
"""Times one workload in JAX, the whole step under one jit with donated state."""

import argparse
import functools
import math
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from workloads import measure, parse, ragged_length

# Arrays in nested lists and dicts.
Tree = Any
# A loss of (parameters, step number, *batch); the first parameters; a batch.
Model = tuple[Callable[..., Array], Tree, tuple[np.ndarray, ...]]

rng = np.random.default_rng(0)
# What matmuls take and give. Weights, norms, softmaxes and residuals stay in float32.
matmul_dtype: Any = jnp.float32


def normal(*shape: int, std: float = 1.0) -> np.ndarray:
    return (rng.standard_normal(shape) * std).astype(np.float32)


def new_linear(a: int, b: int) -> Tree:
    return dict(w=normal(a, b, std=(3 * a) ** -0.5), b=np.zeros(b, np.float32))


def new_norm(width: int) -> Tree:
    return dict(w=np.ones(width, np.float32), b=np.zeros(width, np.float32))


def new_feed_forward(width: int) -> Tree:
    return dict(norm=new_norm(width), up=new_linear(width, 4 * width), down=new_linear(4 * width, width))


def matmul(a: Array, b: Array) -> Array:
    return (a.astype(matmul_dtype) @ b.astype(matmul_dtype)).astype(jnp.float32)


def linear(p: Tree, x: Array) -> Array:
    return matmul(x, p["w"]) + p["b"]


def norm(p: Tree, x: Array) -> Array:
    return (x - x.mean(-1, keepdims=True)) * jax.lax.rsqrt(x.var(-1, keepdims=True) + 1e-5) * p["w"] + p["b"]


def cross_entropy(logits: Array, y: Array) -> Array:
    return -jnp.take_along_axis(jax.nn.log_softmax(logits), y[..., None], -1).mean()


def feed_forward(p: Tree, x: Array, rate: float = 0.0, key: Array | None = None) -> Array:
    def drop(h: Array, salt: int) -> Array:
        if not rate:
            return h
        return jnp.where(jax.random.bernoulli(jax.random.fold_in(key, salt), 1 - rate, h.shape), h / (1 - rate), 0)

    hidden = jax.nn.gelu(linear(p["up"], norm(p["norm"], x)), approximate=False)
    return x + drop(linear(p["down"], drop(hidden, 0)), 1)


def mlp(batch: int, sizes: Sequence[int]) -> Model:
    def loss(params: Tree, _: Array, x: Array, y: Array) -> Array:
        for p in params[:-1]:
            x = jax.nn.relu(linear(p, x))
        return cross_entropy(linear(params[-1], x), y)

    params = [new_linear(a, b) for a, b in pairwise(sizes)]
    return loss, params, (normal(batch, sizes[0]), rng.integers(sizes[-1], size=batch))


def ffn(tokens: int, width: int, layers: int, dropout: float) -> Model:
    def loss(params: Tree, t: Array, x: Array, y: Array) -> Array:
        for p, key in zip(params, jax.random.split(jax.random.key(t), layers), strict=True):
            x = feed_forward(p, x, dropout, key)
        return jnp.square(x - y).mean()

    return loss, [new_feed_forward(width) for _ in range(layers)], (normal(tokens, width), normal(tokens, width))


def gpt(batch: int, time: int, width: int, heads: int, layers: int, vocab: int) -> Model:
    def loss(params: Tree, _: Array, x: Array, y: Array) -> Array:
        length = x.shape[1]
        h = (params["token"][x] + params["position"][:length]).reshape(-1, width)
        for p in params["blocks"]:
            parts = jnp.split(linear(p["qkv"], norm(p["norm"], h)), 3, -1)
            q, k, v = (part.reshape(batch, length, heads, -1).swapaxes(1, 2) for part in parts)
            scores = jnp.where(jnp.tri(length, dtype=bool), matmul(q, k.mT) / math.sqrt(width // heads), -jnp.inf)
            mixed = matmul(jax.nn.softmax(scores), v).swapaxes(1, 2).reshape(h.shape)
            h = feed_forward(p["ffn"], h + linear(p["proj"], mixed))
        return cross_entropy(matmul(norm(params["norm"], h), params["token"].T), y.ravel())

    def new_block() -> Tree:
        attention = dict(qkv=new_linear(width, 3 * width), proj=new_linear(width, width))
        return dict(norm=new_norm(width), ffn=new_feed_forward(width), **attention)

    params = dict(token=normal(vocab, width, std=0.02), position=normal(time, width, std=0.02), norm=new_norm(width))
    params["blocks"] = [new_block() for _ in range(layers)]
    return loss, params, tuple(rng.integers(vocab, size=(2, batch, time)))


def lstm(batch: int, time: int, width: int) -> Model:
    def loss(params: Tree, _: Array, x: Array, y: Array) -> Array:
        def cell(state: tuple[Array, Array], projected: Array) -> tuple[tuple[Array, Array], None]:
            h, c = state
            i, f, g, o = jnp.split(norm(params["norm"], projected + matmul(h, params["hidden"])), 4, -1)
            c = jax.nn.sigmoid(f) * c + jax.nn.sigmoid(i) * jnp.tanh(g)
            return (jax.nn.sigmoid(o) * jnp.tanh(c), c), None

        (h, _), _ = jax.lax.scan(cell, (jnp.zeros_like(y),) * 2, linear(params["input"], x))
        return jnp.square(h - y).mean()

    params = dict(
        input=new_linear(width, 4 * width), hidden=new_linear(width, 4 * width)["w"], norm=new_norm(4 * width)
    )
    return loss, params, (normal(time, batch, width), normal(batch, width))


def pinn(points: int, sizes: Sequence[int]) -> Model:
    def loss(params: Tree, _: Array, x: Array) -> Array:
        def u(h: Array) -> Array:
            for p in params[:-1]:
                h = jnp.tanh(linear(p, h))
            return linear(params[-1], h)[:, 0]

        du = jax.grad(lambda at: u(at).sum())
        ddu = jax.grad(lambda at: du(at)[:, 0].sum())
        return jnp.square(du(x)[:, 1] + u(x) * du(x)[:, 0] - 0.01 / math.pi * ddu(x)[:, 0]).mean()

    return loss, [new_linear(a, b) for a, b in pairwise(sizes)], (rng.random((points, 2), np.float32),)


def main() -> None:
    global matmul_dtype
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cache", help="a folder for JAX's persistent compilation cache")
    args, config = parse(parser)
    try:
        jax.config.update("jax_default_device", jax.devices(args.device)[0])
    except RuntimeError as error:
        parser.error(f"JAX finds no such device: {error}")
    if args.dtype == "bf16":
        matmul_dtype = jnp.bfloat16
    elif args.device == "cuda":
        jax.config.update("jax_default_matmul_precision", "highest")  # JAX would otherwise use TF32.
    if args.cache:
        jax.config.update("jax_compilation_cache_dir", args.cache)
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)

    lr, ragged = config.pop("lr"), config.pop("ragged", False)
    loss_of, params, inputs = dict(mlp=mlp, ffn=ffn, gpt=gpt, lstm=lstm, pinn=pinn)[config.pop("model")](**config)
    state = jax.device_put((params, jax.tree.map(np.zeros_like, params), jax.tree.map(np.zeros_like, params), 0))
    resident = jax.device_put(inputs)

    @functools.partial(jax.jit, donate_argnums=0)
    def adamw_step(state: Tree, *batch: Array) -> tuple[Tree, Array]:
        params, m, v, t = state
        loss, grads = jax.value_and_grad(loss_of)(params, t, *batch)
        t += 1
        m = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * g, m, grads)
        v = jax.tree.map(lambda v, g: 0.999 * v + 0.001 * g * g, v, grads)

        def update(p: Array, m: Array, v: Array) -> Array:
            return p - lr * (m / (1 - 0.9**t) / (jnp.sqrt(v / (1 - 0.999**t)) + 1e-8) + 0.01 * p)

        return (jax.tree.map(update, params, m, v), m, v, t), loss

    def step(index: int) -> float:
        nonlocal state
        batch = [x[:, : ragged_length(index)] for x in inputs] if ragged else resident
        state, loss = adamw_step(state, *batch)
        return float(loss)

    measure("jax", args.workload, step, args.seconds)


if __name__ == "__main__":
    main()

"""The race's models in JAX. Each takes its weights in the order of its TensorFlow twin."""

from __future__ import annotations

import math
from typing import Callable, Iterator, Sequence, Tuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from .._models.model import Model
from .._models.plain import Cnn, Perceptron
from .._models.recommender import Recommender
from .._models.resnet import Convolution, ResNet
from .._models.sequences import HEADS, Lstm, Transformer

Weights = Iterator[Array]
Pool = Callable[[Array], Array]  # from a tower's sum to the batch's, or the identity
Result = Tuple[Array, Sequence[Array]]  # the logits, and batch norm's statistics


def ids(model: Model, x: Array) -> list[Array]:
    return [x[:, 0], x[:, 1:].ravel()] if isinstance(model, Recommender) else []


def forward(model: Model, weights: Weights, x: Array, pool: Pool) -> Result:
    if isinstance(model, ResNet):
        return _resnet(model, weights, x, pool)
    if isinstance(model, Perceptron):
        for _ in range(2):
            x = getattr(jax.nn, model.activation)(_dense(weights, x))
        return _dense(weights, x), ()
    plain = {Cnn: _cnn, Recommender: _recommender, Transformer: _transformer, Lstm: _lstm}
    return plain[type(model)](weights, x), ()


def _dense(weights: Weights, x: Array) -> Array:
    return x @ next(weights) + next(weights)


def _convolve(x: Array, kernel: Array, stride: int = 1) -> Array:
    layouts = "NHWC", "HWIO", "NHWC"
    return lax.conv_general_dilated(x, kernel, (stride, stride), "SAME", dimension_numbers=layouts)


def _max_pool(x: Array, size: int, padding: str) -> Array:
    return lax.reduce_window(x, -jnp.inf, lax.max, (1, size, size, 1), (1, 2, 2, 1), padding)


def _cnn(weights: Weights, x: Array) -> Array:
    for _ in range(2):
        x = _max_pool(jax.nn.relu(_convolve(x, next(weights)) + next(weights)), 2, "VALID")
    return _dense(weights, x.reshape(len(x), -1))


def _resnet(model: ResNet, weights: Weights, x: Array, pool: Pool) -> Result:
    statistics: list[Array] = []

    def chain(x: Array, convolutions: Sequence[Convolution]) -> Array:
        for index, convolution in enumerate(convolutions):
            x = _convolve(jax.nn.relu(x) if index else x, next(weights), convolution.stride)
            count = pool(jnp.float32(x[..., 0].size))
            mean, square = pool(jnp.stack([x.sum((0, 1, 2)), (x * x).sum((0, 1, 2))])) / count
            variance = square - mean**2
            statistics.extend([mean, variance * count / (count - 1)])
            x = (x - mean) * (lax.rsqrt(variance + 1e-3) * next(weights)) + next(weights)
        return x

    x = jax.nn.relu(chain(x, [model.stem(model.width)]))
    x = _max_pool(x, 3, "SAME") if model.imagenet else x
    for block in model.stack(model.width):
        x = jax.nn.relu(chain(x, block.branch) + chain(x, block.shortcut))
    return _dense(weights, x.mean((1, 2))), statistics


def _recommender(weights: Weights, x: Array) -> Array:
    *parameters, users, items = weights
    items, layers = items.reshape(len(x), -1, items.shape[-1]), iter(parameters)
    x = jnp.concatenate([users, items[:, 0], items[:, 1:].mean(1)], 1)
    for _ in range(2):
        x = jax.nn.relu(_dense(layers, x))
    return _dense(layers, x)


def _embed(table: Array, tokens: Array) -> Array:
    return table[tokens] * math.sqrt(table.shape[1])


def _layer_norm(weights: Weights, x: Array) -> Array:
    return jax.nn.standardize(x, epsilon=1e-5, algorithm="stable") * next(weights) + next(weights)


def _transformer(weights: Weights, tokens: Array) -> Array:
    x, (*rest, scale, offset, kernel, bias) = _embed(next(weights), tokens) + next(weights), weights
    heads, layers = math.gcd(x.shape[-1], HEADS), iter(rest)
    for _ in range(len(rest) // 11):  # the variables of a block
        parts = (_layer_norm(layers, x) @ next(layers)).reshape(*tokens.shape, 3, heads, -1)
        mixed = jax.nn.dot_product_attention(*jnp.moveaxis(parts, 2, 0), is_causal=True)
        x += _dense(layers, mixed.reshape(x.shape))
        x += _dense(layers, jax.nn.relu(_dense(layers, _layer_norm(layers, x))))
    return _layer_norm(iter([scale, offset]), x) @ kernel + bias


def _lstm(weights: Weights, tokens: Array) -> Array:
    projected, recurrent = _dense(weights, _embed(next(weights), tokens.T)), next(weights)

    def step(state: tuple[Array, Array], gates: Array) -> tuple[tuple[Array, Array], Array]:
        enter, forget, candidate, leave = jnp.split(gates + state[1] @ recurrent, 4, 1)
        cell = jax.nn.sigmoid(forget) * state[0] + jax.nn.sigmoid(enter) * jnp.tanh(candidate)
        output = jax.nn.sigmoid(leave) * jnp.tanh(cell)
        return (cell, output), output

    zeros = jnp.zeros_like(projected[0, :, : len(recurrent)])
    return _dense(weights, lax.scan(step, (zeros, zeros), projected)[1]).swapaxes(0, 1)

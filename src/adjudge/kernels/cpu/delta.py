"""The Gated DeltaNet mixer along a tree: convolution, delta rule and gated norm, one value head at a time.

The recurrence runs token by token, so its result does not depend on where a branch is cut. PANEL columns of a head's
state fit in the first-level cache, and each token makes a single pass over them.
"""

from typing import NamedTuple

import numpy as np
from numba import prange

from adjudge.kernels.cpu.rows import Array, Pointer, copy, rms_norm, sum_of_squares, times_sigmoid
from adjudge.kernels.cpu.target import LANES, PANEL, helper, inlined, kernel
from adjudge.kernels.cpu.vector import at, claim, fma, load, load_panel, prefetch, row, splat, splat_panel, store
from adjudge.kernels.plain import L2_EPS

_ROWS_AHEAD = 4  # a head's part of each row is too short for the processor to prefetch by itself


class Layer(NamedTuple):
    key_heads: Array  # of each value head
    conv: Array
    rate: Array
    rate_bias: Array
    norm: Array
    states: Array  # [snapshots * value_heads, key_dim, value_dim]
    history: Array  # [snapshots * (taps - 1), channels]


class Tree(NamedTuple):
    segments: Array
    windows: Array
    forks: Array  # for each segment, where its final state waits for a later branch, or -1


class Work(NamedTuple):
    """Working memory, with a row for each thread."""

    inputs: Array  # [rows, stride]: v (which becomes the output), k, q, then the decay and the strength
    state: Array  # [key_dim, PANEL]
    forks: Array  # [forks, key_dim, PANEL]


def input_stride(key_dim: int, value_dim: int) -> int:
    return -(-(value_dim + 2 * key_dim + 2) // LANES) * LANES


@inlined
def _window_row(index: int, projected: Array, history: Array) -> Pointer:
    return row(projected, index) if index >= 0 else row(history, ~index)


@helper
def _convolve(projected: Array, layer: Layer, window: Pointer, first: int, size: int, target: Pointer) -> None:
    """silu of the convolution of the channels from `first` on."""
    taps = len(layer.conv)
    for i in range(0, size, PANEL):
        sums = splat_panel(0.0)
        for tap in range(taps):
            source = at(_window_row(window[tap], projected, layer.history), first)
            sums = fma(load_panel(source, i, size), load_panel(at(row(layer.conv, tap), first), i, size), sums)
        store(target, i, size, times_sigmoid(sums, sums))
    for i in range(0, size, 16):
        prefetch(at(row(projected, window[taps - 1] + _ROWS_AHEAD), first + i))


@inlined
def _normalise(vector: Pointer, size: int, length: np.float32) -> None:
    factor = splat(length / np.sqrt(sum_of_squares(vector, size) + np.float32(L2_EPS)))
    for i in range(0, size, LANES):
        store(vector, i, size, load(vector, i, size) * factor)


@helper
def _prepare(projected: Array, layer: Layer, windows: Array, head: int, inputs: Pointer, stride: int) -> None:
    heads, (_, key_dim, value_dim) = len(layer.rate), layer.states.shape
    channels = layer.conv.shape[1]
    keys_width = (channels - heads * value_dim) // 2
    key_start = layer.key_heads[head] * key_dim
    for t in range(len(projected)):
        v = at(inputs, t * stride)
        k, q, numbers = at(v, value_dim), at(v, value_dim + key_dim), at(v, value_dim + 2 * key_dim)
        _convolve(projected, layer, row(windows, t), key_start, key_dim, q)
        _convolve(projected, layer, row(windows, t), keys_width + key_start, key_dim, k)
        _convolve(projected, layer, row(windows, t), 2 * keys_width + head * value_dim, value_dim, v)
        _normalise(q, key_dim, np.float32(1 / np.sqrt(key_dim)))
        _normalise(k, key_dim, np.float32(1))
        gates = at(row(projected, t), channels + heads * value_dim + head)
        prefetch(at(gates, _ROWS_AHEAD * projected.shape[1]))
        prefetch(at(gates, _ROWS_AHEAD * projected.shape[1] + heads))
        a = gates[heads] + layer.rate_bias[head]
        numbers[0] = np.exp(layer.rate[head] * (a if a > 20 else np.log1p(np.exp(a))))
        numbers[1] = np.float32(1) / (np.float32(1) + np.exp(-gates[0]))


@helper
def _recur(inputs: Pointer, stride: int, count: int, key_dim: int, value_dim: int, column: int, state: Pointer) -> None:
    """Run `count` tokens over PANEL columns of the state. Each pass also reads the state with the next token's key."""
    recalled = splat_panel(0.0)
    for i in range(key_dim):
        recalled = fma(load_panel(state, i * PANEL, None), inputs[value_dim + i], recalled)
    for t in range(count):
        v = at(inputs, t * stride)
        k, q = at(v, value_dim), at(v, value_dim + key_dim)
        next_k = at(k, stride if t + 1 < count else 0)
        decay, strength = q[key_dim], q[key_dim + 1]
        correction = (load_panel(v, column, value_dim) - recalled * decay) * strength
        output = recalled = splat_panel(0.0)
        for i in range(key_dim):
            updated = fma(correction, k[i], load_panel(state, i * PANEL, None) * decay)
            store(state, i * PANEL, None, updated)
            output = fma(updated, q[i], output)
            recalled = fma(updated, next_k[i], recalled)
        store(v, column, value_dim, output)


@helper
def _mix_head(
    projected: Array, layer: Layer, tree: Tree, eps: float, head: int, out: Array, work: Work, thread: int
) -> None:
    heads, (_, key_dim, value_dim) = len(layer.rate), layer.states.shape
    inputs, state, forks = row(work.inputs, thread), row(work.state, thread), row(work.forks, thread)
    stride, size = work.inputs.shape[2], key_dim * PANEL
    _prepare(projected, layer, tree.windows, head, inputs, stride)

    for column in range(0, value_dim, PANEL):
        for index in range(len(tree.segments)):
            segment = row(tree.segments, index)
            start, stop, parent, resume, save = segment[0], segment[1], segment[2], segment[3], segment[4]
            if parent < 0:
                stored = row(layer.states, resume * heads + head)
                for i in range(key_dim):
                    store(state, i * PANEL, None, load_panel(at(stored, i * value_dim), column, value_dim))
            elif parent != index - 1:
                copy(at(forks, tree.forks[parent] * size), size, state)
            _recur(at(inputs, start * stride), stride, stop - start, key_dim, value_dim, column, state)
            if tree.forks[index] >= 0:
                copy(state, size, at(forks, tree.forks[index] * size))
            if save > 0:
                stored = row(layer.states, save * heads + head)
                for i in range(key_dim):
                    store(at(stored, i * value_dim), column, value_dim, load_panel(state, i * PANEL, None))

    for t in range(len(projected)):
        output, target = at(inputs, t * stride), at(row(out, t), head * value_dim)
        z = at(row(projected, t), layer.conv.shape[1] + head * value_dim)
        rms_norm(output, value_dim, row(layer.norm, 0), eps, output)
        for i in range(0, value_dim, LANES):
            prefetch(at(z, _ROWS_AHEAD * projected.shape[1] + i))
            gate = load(z, i, value_dim)
            store(target, i, value_dim, times_sigmoid(load(output, i, value_dim) * gate, gate))


@helper
def _save_histories(projected: Array, layer: Layer, tree: Tree) -> None:
    kept = len(layer.conv) - 1
    for index in range(len(tree.segments)):
        last, save = tree.segments[index, 1] - 1, tree.segments[index, 4]
        for j in range(kept if save > 0 else 0):
            source = _window_row(tree.windows[last, j + 1], projected, layer.history)
            copy(source, layer.conv.shape[1], row(layer.history, save * kept + j))


@kernel
def mix(projected: Array, layer: Layer, tree: Tree, eps: float, out: Array, work: Work, counter: Array) -> None:
    counter[0] = 0
    _save_histories(projected, layer, tree)
    for thread in prange(len(work.state)):
        head = claim(row(counter, 0))
        while head < len(layer.rate):
            _mix_head(projected, layer, tree, eps, head, out, work, np.int64(thread))
            head = claim(row(counter, 0))


def number_forks(segments: Array) -> Array:
    """Number the segments that have a child other than the segment right after them."""
    parents = segments[:, 2]
    forked = np.unique(parents[(parents >= 0) & (parents != np.arange(len(segments)) - 1)])
    numbers = np.full(len(segments), -1)
    numbers[forked] = np.arange(len(forked))
    return numbers

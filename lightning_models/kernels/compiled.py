"""Loops that numba compiles for the CPU, where torch would spend its time between many small operators.

Reach this module through `loops`, since numba takes half a second to load. The loops run on one thread, and
release Python's lock. They check no bounds: their callers in this package make the arrays.
"""

import functools
from collections.abc import Callable
from typing import Any

import numba
import numpy as np

from lightning_models.kernels.simd import LANES, add, exp, larger, largest, load, multiply_add, spread, store, total
from lightning_models.kernels.tiles import COLUMNS, multiply_tile

_OPTIONS: dict[str, Any] = {"nogil": True, "error_model": "numpy"}
_F32 = np.float32
GROUP = 4 * LANES
_inlined: Callable[[Callable[..., Any]], Callable[..., Any]] = numba.njit(forceinline=True, **_OPTIONS)


def _kernel(signature: str, **options: Any) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Compiled at its first call, which takes a few seconds once, and then loaded from numba's cache on disk."""

    def decorate(function: Callable[..., None]) -> Callable[..., None]:
        @functools.cache
        def build() -> Any:
            try:
                return numba.njit(signature, cache=True, **_OPTIONS, **options)(function)
            except Exception:  # A cache that is read-only, full or damaged only costs time.
                return numba.njit(signature, **_OPTIONS, **options)(function)

        return lambda *arrays: build()(*arrays)

    return decorate


@_inlined
def _exp_(values: np.ndarray, first: int, count: int, scale: float, shift: float) -> Any:
    """`exp(scale * x + shift)` in place, over whole vectors. It gives their sum."""
    sums = spread(0)
    for place in range(first, first + count, LANES):
        powers = exp(multiply_add(load(values, place), spread(scale), spread(shift)))
        store(values, place, powers)
        sums = add(sums, powers)
    return total(sums)


@_inlined
def _multiply(rows: np.ndarray, weight: np.ndarray, product: np.ndarray) -> None:
    """`product = rows @ weight.T`. Where tiles do not fit evenly, the last ones overlap."""
    for column in range(0, len(weight), COLUMNS):
        for row in range(0, len(rows), 2):
            multiply_tile(rows, weight, product, row, min(row + 1, len(rows) - 1), min(column, len(weight) - COLUMNS))


@_kernel("void(f4[:, ::1], f4[:, ::1], f4[::1], f4[:, ::1])")
def multiply(rows: np.ndarray, weight: np.ndarray, bias: np.ndarray, product: np.ndarray) -> None:
    """`bias` may be empty."""
    _multiply(rows, weight, product)
    for row in range(len(rows)):
        for column in range(len(bias)):
            product[row, column] += bias[column]


@_kernel("void(u1[:, ::1], i1[:, ::1], f4[:, ::1])")
def multiply_bytes(rows: np.ndarray, weight: np.ndarray, product: np.ndarray) -> None:
    _multiply(rows, weight, product)


@_kernel("void(f4[:, ::1], u1[:, ::1], f4[::1])")
def quantise(rows: np.ndarray, levels: np.ndarray, units: np.ndarray) -> None:
    """Each row becomes `(levels - 128) * unit`. A value that is not finite makes its unit so."""
    bits = rows.view(np.int32)  # Their order is that of the sizes, and NaN's are the largest.
    for row in range(len(rows)):
        peak = np.int32(0)
        for column in range(rows.shape[1]):
            peak = max(peak, np.int32(bits[row, column] & 0x7FFFFFFF))
        units[row] = np.int32(peak).view(_F32) / _F32(127) + _F32(1e-30)
        factor = _F32(1) / units[row]
        for column in range(rows.shape[1]):
            levels[row, column] = np.int32(rows[row, column] * factor + _F32(128.5))


@_kernel("void(f4[:, ::1], f4[::1], f4[::1], f4[::1], f4[::1])")
def dequantise(product: np.ndarray, zeros: np.ndarray, units: np.ndarray, scales: np.ndarray, bias: np.ndarray) -> None:
    """In place. `units` are the rows', and the rest are the columns'."""
    for row in range(len(product)):
        unit = units[row]
        for column in range(len(scales)):
            product[row, column] = (product[row, column] - zeros[column]) * scales[column] * unit + bias[column]


@_kernel("void(f4[:, ::1], f4[::1], f4[::1], f4, f4[:, ::1])", fastmath={"reassoc"})
def layer_norm(rows: np.ndarray, gain: np.ndarray, shift: np.ndarray, eps: float, normed: np.ndarray) -> None:
    width = rows.shape[1]
    for row in range(len(rows)):
        mean, variance = _F32(0), _F32(0)
        for column in range(width):
            mean += rows[row, column]
        mean /= _F32(width)
        for column in range(width):
            variance += (rows[row, column] - mean) * (rows[row, column] - mean)
        factor = _F32(1) / np.sqrt(variance / _F32(width) + eps)
        for column in range(width):
            normed[row, column] = (rows[row, column] - mean) * factor * gain[column] + shift[column]


@_kernel("void(f4[:, ::1], f4[:, ::1], i8[:, ::1], i8, f4[:, ::1])")
def attend_listed(queries: np.ndarray, memory: np.ndarray, slots: np.ndarray, heads: int, mixed: np.ndarray) -> None:
    """See `decoding.attend_listed`."""
    rows, width = len(mixed), mixed.shape[1] // heads
    scale, whole = _F32(width**-0.5), width - width % LANES
    listed, weights = np.empty(slots.shape[1], np.int64), np.empty(slots.shape[1] + LANES, _F32)
    for row in range(rows):
        count = 0
        for place in range(slots.shape[1]):
            listed[count] = slots[row, place]
            count += listed[count] >= 0
        for head in range(heads):
            query, peak = row * queries.shape[1] + head * width, _F32(-np.inf)
            for place in range(count):
                key, sums = (listed[place] * 2 * heads + head) * width, spread(0)
                for channel in range(0, whole, LANES):
                    sums = multiply_add(load(queries, query + channel), load(memory, key + channel), sums)
                score = total(sums)
                for channel in range(whole, width):
                    score += queries[row, head * width + channel] * memory[listed[place], head * width + channel]
                weights[place], peak = score, max(peak, score)
            store(weights, count, spread(-np.inf))
            share = _F32(1) / _exp_(weights, 0, count, scale, -peak * scale)
            for channel in range(0, whole, LANES):
                sums = spread(0)
                for place in range(count):
                    value = load(memory, (listed[place] * 2 * heads + heads + head) * width + channel)
                    sums = multiply_add(spread(weights[place]), value, sums)
                store(mixed, (row * heads + head) * width + channel, multiply_add(sums, spread(share), spread(0)))
            for channel in range(whole, width):
                rest = _F32(0)
                for place in range(count):
                    rest += weights[place] * memory[listed[place], (heads + head) * width + channel]
                mixed[row, head * width + channel] = rest * share


@_kernel("void(f4[:, ::1], f4[:, ::1])")
def log_softmax(logits: np.ndarray, ceilings: np.ndarray) -> None:
    """See `decoding.log_softmax_`."""
    (rows, ids), groups = logits.shape, ceilings.shape[1]
    for row in range(rows):
        first, last, peak, sums = row * ids, row * ids + groups * GROUP, _F32(-np.inf), spread(0)
        for group in range(groups):
            peaks = spread(-np.inf)
            for part in range(0, GROUP, LANES):
                peaks = larger(load(logits, first + group * GROUP + part), peaks)
            ceilings[row, group] = largest(peaks)
            peak = max(peak, ceilings[row, group])
        for index in range(groups * GROUP, ids):
            peak = max(peak, logits[row, index])
        for place in range(first, last, LANES):
            sums = add(sums, exp(add(load(logits, place), spread(-peak))))
        odds = total(sums)
        for index in range(groups * GROUP, ids):
            odds += np.exp(logits[row, index] - peak)
        shift = -peak - np.log(odds)
        for index in range(ids):
            logits[row, index] += shift
        for group in range(groups):
            ceilings[row, group] += shift


@_inlined
def _insert(values: np.ndarray, places: np.ndarray, value: float, place: int) -> None:
    """Into descending `values`, whose last entry gives way."""
    last = len(values) - 1
    while last and value > values[last - 1]:
        values[last], places[last] = values[last - 1], places[last - 1]
        last -= 1
    values[last], places[last] = value, place


@_kernel("void(f4[:, ::1], f4[::1], i8[::1], f4[:, ::1], f4[:, ::1], i8[:, ::1])")
def best_sums(
    values: np.ndarray,
    offsets: np.ndarray,
    starts: np.ndarray,
    ceilings: np.ndarray,
    best: np.ndarray,
    places: np.ndarray,
) -> None:
    """See `decoding.best_sums`. Where an item has too few finite sums, the rest are minus infinity."""
    ids, (items, count) = values.shape[1], best.shape
    groups, leading = ceilings.shape[1], np.empty(count, _F32)
    for item in range(items):
        leading[:] = -np.inf
        for row in range(starts[item], starts[item + 1]):
            for group in range(groups):
                reach = ceilings[row, group] + offsets[row]
                if reach > leading[-1]:
                    _insert(leading, places[item], reach, 0)
        best[item], places[item], worst = -np.inf, starts[item] * ids, _F32(-np.inf)
        # The groups with the best ceilings go first. After them, hardly another can hold one of the best.
        for is_first_turn in (True, False):
            for row in range(starts[item], starts[item + 1]):
                offset = offsets[row]
                for group, first in enumerate(range(0, ids, GROUP)):
                    reach = ceilings[row, group] + offset if group < groups else _F32(np.inf)
                    if (reach >= leading[-1]) != is_first_turn or reach <= worst:
                        continue
                    for index in range(first, min(first + GROUP, ids)):
                        if values[row, index] + offset > worst:
                            _insert(best[item], places[item], values[row, index] + offset, row * ids + index)
                            worst = best[item, -1]


@_kernel("void(f4[:, :, :, ::1], f4[:, :, :, ::1], f4[:, :, ::1], f4[:, :, :, ::1])")
def gru_steps(gates: np.ndarray, candidates: np.ndarray, weight: np.ndarray, states: np.ndarray) -> None:
    """Fills `states[1:]`, and finishes `gates` and `candidates` in place. `weight` is [GRUs, size, 3 * size]."""
    steps, grus, batch, size = candidates.shape
    odds = np.zeros(2 * size + LANES, _F32)
    for gru in range(grus):
        for step in range(steps):
            for item in range(batch):
                summed, state, candidate = gates[step, gru, item], states[step, gru, item], candidates[step, gru, item]
                _add_product(summed, state, weight[gru])
                for gate in range(2 * size):
                    odds[gate] = summed[gate]
                _exp_(odds, 0, 2 * size, -1, 0)
                for gate in range(2 * size):
                    summed[gate] = _F32(1) / (_F32(1) + odds[gate])
                update, recalled, following = summed[size:], summed[2 * size :], states[step + 1, gru, item]
                for unit in range(size):
                    odds[unit] = candidate[unit] + summed[unit] * recalled[unit]
                _exp_(odds, 0, size, -2, 0)
                for unit in range(size):
                    candidate[unit] = (_F32(1) - odds[unit]) / (_F32(1) + odds[unit])  # tanh
                    following[unit] = candidate[unit] + update[unit] * (state[unit] - candidate[unit])


@_inlined
def _add_product(sums: np.ndarray, vector: np.ndarray, matrix: np.ndarray) -> None:
    """`sums += vector @ matrix`. Four vectors of sums at a time keep the multipliers as busy as the cache can."""
    rows, columns = matrix.shape
    whole = columns - columns % (4 * LANES)
    for first in range(0, whole, 4 * LANES):
        a, b, c, d = load(sums, first), load(sums, first + 16), load(sums, first + 32), load(sums, first + 48)
        for row in range(rows):
            factor, place = spread(vector[row]), row * columns + first
            a, b = multiply_add(factor, load(matrix, place), a), multiply_add(factor, load(matrix, place + 16), b)
            c, d = multiply_add(factor, load(matrix, place + 32), c), multiply_add(factor, load(matrix, place + 48), d)
        store(sums, first, a)
        store(sums, first + 16, b)
        store(sums, first + 32, c)
        store(sums, first + 48, d)
    for row in range(rows):
        for column in range(whole, columns):
            sums[column] += vector[row] * matrix[row, column]

"""The few small-matrix operations that the neighbour search and the SVM spend their time in."""

import numpy as np

from biasselect.compiled import kernel
from biasselect.lanes import LANES, add_times, at_least, highest, load, lowest_bit, maximum, splat, store

BLOCK = 4 * LANES


@kernel
def padded(rows: int, columns: int, multiple: int) -> np.ndarray:
    """Zeros with the columns rounded up to a multiple, starting on a cache line."""
    width = -(-columns // multiple) * multiple
    memory = np.zeros(rows * width + LANES)
    start = (LANES - np.int64(memory.ctypes.data) // 8 % LANES) % LANES
    return memory[start : start + rows * width].reshape(rows, width)


@kernel
def combine_rows(weights: np.ndarray, matrix: np.ndarray, out: np.ndarray, row: int) -> None:
    """out[row] = weights @ matrix, for a width that is a multiple of BLOCK."""
    for j in range(0, matrix.shape[1], BLOCK):
        a = b = c = d = splat(0.0)
        for f in range(len(matrix)):
            a = add_times(a, weights[f], load(matrix, f, j))
            b = add_times(b, weights[f], load(matrix, f, j + LANES))
            c = add_times(c, weights[f], load(matrix, f, j + 2 * LANES))
            d = add_times(d, weights[f], load(matrix, f, j + 3 * LANES))
        store(out, row, j, a)
        store(out, row, j + LANES, b)
        store(out, row, j + 2 * LANES, c)
        store(out, row, j + 3 * LANES, d)


@kernel
def block_at_least(matrix: np.ndarray, row: int, j: int, limit: float) -> int:
    """An integer whose bit l says whether matrix[row, j + l] ≥ limit, for l under BLOCK."""
    bits = 0
    for offset in range(0, BLOCK, LANES):
        bits |= at_least(load(matrix, row, j + offset), limit) << offset
    return bits


@kernel
def first_largest(matrix: np.ndarray, row: int) -> int:
    """matrix[row].argmax(), for a width that is a multiple of BLOCK."""
    a = b = splat(-np.inf)
    for j in range(0, matrix.shape[1], 2 * LANES):
        a, b = maximum(a, load(matrix, row, j)), maximum(b, load(matrix, row, j + LANES))
    largest = highest(maximum(a, b))
    for j in range(0, matrix.shape[1], BLOCK):
        bits = block_at_least(matrix, row, j, largest)
        if bits != 0:
            return j + lowest_bit(bits)
    return 0


@kernel
def add_outer_products(gram: np.ndarray, X: np.ndarray, rows: np.ndarray, count: int, sign: float, size: int) -> None:
    """gram += sign · xxᵀ for each x in X[rows[:count]], in the upper triangle of the first `size` rows."""
    for f in range(np.uint64(0), np.uint64(size), np.uint64(4)):
        for j in range(np.int64(f) // LANES * LANES, X.shape[1], LANES):
            a = b = c = d = splat(0.0)
            for r in range(count):
                i = rows[r]
                x = load(X, i, j)
                a = add_times(a, X[i, f], x)
                b = add_times(b, X[i, f + np.uint64(1)], x)
                c = add_times(c, X[i, f + np.uint64(2)], x)
                d = add_times(d, X[i, f + np.uint64(3)], x)
            store(gram, f, j, add_times(load(gram, f, j), sign, a))
            store(gram, f + 1, j, add_times(load(gram, f + 1, j), sign, b))
            store(gram, f + 2, j, add_times(load(gram, f + 2, j), sign, c))
            store(gram, f + 3, j, add_times(load(gram, f + 3, j), sign, d))


@kernel
def solve_ridge(system: np.ndarray, size: int, ridge: float, work: np.ndarray, x: np.ndarray) -> None:
    """x[:size] = (A + ridge·I)⁻¹ b by LDLᵀ, where system[:size, :size + 1] is [A | b] (upper triangle).

    `work` has the system's width and one row more than `size`.
    """
    for i in range(size):
        for f in range(i):
            x[f] = -work[f, i] * work[size, f]
        for j in range(i // LANES * LANES, size + 1, LANES):
            row = load(system, i, j)
            for f in range(i):
                row = add_times(row, x[f], load(work, f, j))
            store(work, i, j, row)
        work[size, i] = 1 / (max(work[i, i], 0.0) + ridge)  # only rounding makes a pivot negative
    for i in range(size):
        x[i] = work[i, size]
    for i in range(size - 1, -1, -1):
        x[np.uint64(i)] = value = x[np.uint64(i)] * work[size, np.uint64(i)]
        for f in range(i):
            x[f] -= work[f, np.uint64(i)] * value

"""The Triton kernels that `gpu_static.py` sets beside einsmith's, in the style of its tutorials.

A size is a constant or an argument, as the caller chooses. Masks that a constant size makes
needless are left out, so that Triton is shown at its best.
"""

import triton
import triton.language as tl


@triton.jit
def product(a, b, y, M, N, K, EVEN: tl.constexpr, TILE: tl.constexpr, DEPTH: tl.constexpr):
    across = tl.cdiv(N, TILE)
    rows = tl.program_id(0) // across * TILE + tl.arange(0, TILE)
    columns = tl.program_id(0) % across * TILE + tl.arange(0, TILE)
    terms = tl.arange(0, DEPTH)
    a += (rows % M)[:, None] * K + terms[None, :]
    b += terms[:, None] * N + (columns % N)[None, :]
    total = tl.zeros((TILE, TILE), tl.float32)
    for turn in range(tl.cdiv(K, DEPTH)):
        if EVEN:
            lhs, rhs = tl.load(a), tl.load(b)
        else:
            lhs = tl.load(a, terms[None, :] < K - turn * DEPTH, 0.0)
            rhs = tl.load(b, terms[:, None] < K - turn * DEPTH, 0.0)
        total = tl.dot(lhs, rhs, total)
        a += DEPTH
        b += DEPTH * N
    inside = (rows[:, None] < M) & (columns[None, :] < N)
    tl.store(y + rows[:, None] * N + columns[None, :], total.to(tl.bfloat16), inside)


@triton.jit
def attention(q, k, v, y, S, D: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr):
    """FlashAttention's forward pass, without a mask."""
    head = tl.program_id(1) * S * D
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    own = head + rows[:, None] * D + tl.arange(0, D)[None, :]
    queries = tl.load(q + own, rows[:, None] < S, 0.0)
    top = tl.full((ROWS,), -float("inf"), tl.float32)
    weight, total = tl.zeros((ROWS,), tl.float32), tl.zeros((ROWS, D), tl.float32)
    for start in range(0, S, KEYS):
        keys = start + tl.arange(0, KEYS)
        theirs = head + keys[:, None] * D + tl.arange(0, D)[None, :]
        scores = tl.dot(queries, tl.trans(tl.load(k + theirs, keys[:, None] < S, 0.0)))
        scores = tl.where(keys[None, :] < S, scores * (1.44269504 / D**0.5), -float("inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        weights, decay = tl.exp2(scores - new_top[:, None]), tl.exp2(top - new_top)
        weight, top = weight * decay + tl.sum(weights, 1), new_top
        values = tl.load(v + theirs, keys[:, None] < S, 0.0)
        total = tl.dot(weights.to(tl.bfloat16), values, total * decay[:, None])
    tl.store(y + own, (total / weight[:, None]).to(tl.bfloat16), rows[:, None] < S)


@triton.jit
def layer_norm(x, gain, bias, y, N, WIDTH: tl.constexpr):
    """A row stays in registers, so `WIDTH` must be at least `N`."""
    columns = tl.arange(0, WIDTH)
    inside, own = columns < N, tl.program_id(0) * N + columns
    row = tl.load(x + own, inside, 0.0).to(tl.float32)
    centred = tl.where(inside, row - tl.sum(row) / N, 0.0)
    scaled = centred / tl.sqrt(tl.sum(centred * centred) / N + 1e-5)
    result = scaled * tl.load(gain + columns, inside) + tl.load(bias + columns, inside)
    tl.store(y + own, result.to(tl.bfloat16), inside)


@triton.jit
def scan(x, y, N, WIDTH: tl.constexpr):
    """The running sum of each row, `WIDTH` elements at a time."""
    carried = 0.0
    for start in range(0, N, WIDTH):
        columns = start + tl.arange(0, WIDTH)
        own = tl.program_id(0) * N + columns
        part = tl.load(x + own, columns < N, 0.0).to(tl.float32)
        tl.store(y + own, (carried + tl.cumsum(part)).to(tl.bfloat16), columns < N)
        carried += tl.sum(part)

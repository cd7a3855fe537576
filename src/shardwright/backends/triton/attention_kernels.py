"""Flash attention (Dao, 2023) whose dropout comes from our generator. No kernel uses atomics.

A tensor is passed as its address and four strides: of samples, heads, rows and columns. Sizes and strides are known
only at run time, except for those of a head. The arguments that all kernels begin with are:

    query, key, value
    mask        additive, and broadcast to the scores by its strides; or None
    dropout     the address of the generator's key, each row's global number, the threshold below which a score's bits
                keep it, and the factor for what is kept; or None
    sizes       samples, query heads, query heads for each key head, queries, keys
    scale

With weights P, their dropped version P', and the output O, the gradient of the scores is
P' * (dO V^T) - P * rowsum(dO * O). `query_gradient` leaves that sum in `statistics`, so it has to run first.
"""

import triton
import triton.language as tl

from shardwright.backends.triton import maths

_LARGEST_EXACT_SUM = tl.constexpr(1024.0)
"""A saved logarithm up to this size holds its row's sum to 1e-4. Beside a huge mask, it has lost the sum altogether."""


@triton.jit
def _place(heads, length, BLOCK: tl.constexpr):
    """This program's sample, head and first position."""
    blocks, program = (length + BLOCK - 1) // BLOCK, tl.program_id(0)
    return program // blocks // heads, program // blocks % heads, program % blocks * BLOCK


@triton.jit
def _at(tensor, sample, head, rows, columns):
    return tensor[0] + (sample * tensor[1] + head * tensor[2]) + rows * tensor[3] + columns * tensor[4]


@triton.jit
def _load_rows(tensor, sample, head, rows, length, SIZE: tl.constexpr, WIDTH: tl.constexpr):
    """Of one head, padded with zeros from its `SIZE` to `WIDTH`."""
    columns = tl.arange(0, WIDTH)[None, :]
    return tl.load(_at(tensor, sample, head, rows, columns), (rows < length) & (columns < SIZE), 0.0)


@triton.jit
def _store_rows(tensor, sample, head, rows, length, tile, SIZE: tl.constexpr):
    columns = tl.arange(0, tile.shape[1])[None, :]
    rounded = maths.convert(tile, tensor[0].dtype.element_ty)
    tl.store(_at(tensor, sample, head, rows, columns), rounded, (rows < length) & (columns < SIZE))


@triton.jit
def _product(x, y, PRECISION: tl.constexpr):
    """Of the rows of `x` with those of `y`."""
    return maths.dot(x, tl.trans(y), tl.full([x.shape[0], y.shape[0]], 0, tl.float32), PRECISION)


@triton.jit
def _accumulate(total, weights, x, PRECISION: tl.constexpr):
    return maths.dot(maths.convert(weights, x.dtype), x, total, PRECISION)


@triton.jit
def _scores(products, mask, sizes, scale, sample, head, rows, columns, CAUSAL: tl.constexpr):
    """Here and below, `rows` numbers the queries and `columns` the keys, along either axis of the tile."""
    scores, visible = products * scale, (rows < sizes[3]) & (columns < sizes[4])
    if mask is not None:
        scores += maths.convert(tl.load(_at(mask, sample, head, rows, columns), visible, 0.0), tl.float32)
    if CAUSAL:
        visible &= columns <= rows
    return tl.where(visible, scores, float("-inf"))


@triton.jit
def _drop(weights, dropout, sizes, sample, head, rows, columns):
    if dropout is not None:
        numbers = tl.load(_at(dropout[1], sample, head, rows, 0), rows < sizes[3], 0)
        bits = maths.random_bits(tl.load(dropout[0]), numbers * sizes[4] + columns)
        weights = tl.where(bits < dropout[2], weights * dropout[3], 0.0)
    return weights


@triton.jit
def _extend_softmax(scores, row_max, row_sum):
    """Takes in more scores. Also gives their exponentials, and the factor by which the earlier ones shrink."""
    new_max = tl.maximum(row_max, maths.reduce_max(scores, 1))
    shift = tl.where(new_max == float("-inf"), 0.0, new_max)
    exponentials, decay = tl.exp(scores - shift), tl.exp(row_max - shift)
    return new_max, row_sum * decay + maths.reduce_sum(exponentials, 1), exponentials, decay


@triton.jit
def _finish_softmax(row_max, row_sum):
    """A row that is fully masked gets zeros."""
    empty = row_max == float("-inf")
    return tl.where(empty, 0.0, row_max), tl.where(empty, 1.0, row_sum)


@triton.jit
def _keys_seen(sizes, stop, CAUSAL: tl.constexpr):
    """By the queries before `stop`."""
    return tl.minimum(sizes[4], stop) if CAUSAL else sizes[4]


@triton.jit
def _load_statistics(statistics, sizes, sample, head, rows):
    """What is subtracted from a row's scores, the factor for their exponentials, and rowsum(dO * O)."""
    inside = rows < sizes[3]
    return (
        tl.load(_at(statistics, sample, head, rows, 0), inside, 0.0),
        tl.load(_at(statistics, sample, head, rows, 1), inside, 0.0),
        tl.load(_at(statistics, sample, head, rows, 2), inside, 0.0),
    )


@triton.jit
def _score_gradient(scores, of_dropped, known, dropout, sizes, sample, head, rows, columns):
    """Also gives the dropped weights. `known` has the rows' statistics."""
    weights = tl.exp(scores - known[0]) * known[1]
    dropped = _drop(weights, dropout, sizes, sample, head, rows, columns)
    return dropped * of_dropped - weights * known[2], dropped


@triton.jit
def forward(
    query, key, value, mask, dropout, sizes, scale, output, sums,
    CAUSAL: tl.constexpr, PRECISION: tl.constexpr, KEY_SIZE: tl.constexpr, VALUE_SIZE: tl.constexpr,
    KEY_WIDTH: tl.constexpr, VALUE_WIDTH: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    """A program takes a block of queries through all the keys that they see."""
    sample, head, start = _place(sizes[1], sizes[3], QUERIES)
    rows = start + tl.arange(0, QUERIES)[:, None]
    q = _load_rows(query, sample, head, rows, sizes[3], KEY_SIZE, KEY_WIDTH)
    row_max, row_sum = tl.full([QUERIES, 1], float("-inf"), tl.float32), tl.full([QUERIES, 1], 0, tl.float32)
    total = tl.full([QUERIES, VALUE_WIDTH], 0, tl.float32)
    for first in range(0, _keys_seen(sizes, start + QUERIES, CAUSAL), KEYS):
        columns = first + tl.arange(0, KEYS)
        k = _load_rows(key, sample, head // sizes[2], columns[:, None], sizes[4], KEY_SIZE, KEY_WIDTH)
        v = _load_rows(value, sample, head // sizes[2], columns[:, None], sizes[4], VALUE_SIZE, VALUE_WIDTH)
        scores = _scores(_product(q, k, PRECISION), mask, sizes, scale, sample, head, rows, columns[None, :], CAUSAL)
        row_max, row_sum, weights, decay = _extend_softmax(scores, row_max, row_sum)
        dropped = _drop(weights, dropout, sizes, sample, head, rows, columns[None, :])
        total = _accumulate(total * decay, dropped, v, PRECISION)
    row_max, row_sum = _finish_softmax(row_max, row_sum)
    _store_rows(output, sample, head, rows, sizes[3], total / row_sum, VALUE_SIZE)
    tl.store(_at(sums, sample, head, rows, 0), row_max + maths.log(row_sum), rows < sizes[3])


@triton.jit
def query_gradient(
    query, key, value, mask, dropout, sizes, scale, gradient, statistics, output, sums, of_query,
    CAUSAL: tl.constexpr, PRECISION: tl.constexpr, KEY_SIZE: tl.constexpr, VALUE_SIZE: tl.constexpr,
    KEY_WIDTH: tl.constexpr, VALUE_WIDTH: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    """A program takes a block of queries through all the keys that they see."""
    sample, head, start = _place(sizes[1], sizes[3], QUERIES)
    rows, stop = start + tl.arange(0, QUERIES)[:, None], _keys_seen(sizes, start + QUERIES, CAUSAL)
    q = _load_rows(query, sample, head, rows, sizes[3], KEY_SIZE, KEY_WIDTH)
    g = _load_rows(gradient, sample, head, rows, sizes[3], VALUE_SIZE, VALUE_WIDTH)
    o = _load_rows(output, sample, head, rows, sizes[3], VALUE_SIZE, VALUE_WIDTH)
    along_output = maths.reduce_sum(maths.convert(g, tl.float32) * maths.convert(o, tl.float32), 1)
    shift = tl.load(_at(sums, sample, head, rows, 0), rows < sizes[3], 0.0)
    factor = tl.full([QUERIES, 1], 1, tl.float32)
    if mask is not None:
        is_lost = tl.abs(shift) > _LARGEST_EXACT_SUM
        row_max, row_sum = tl.full([QUERIES, 1], float("-inf"), tl.float32), tl.full([QUERIES, 1], 0, tl.float32)
        for first in range(0, tl.where(maths.any_true(is_lost), stop, 0), KEYS):
            columns = first + tl.arange(0, KEYS)
            k = _load_rows(key, sample, head // sizes[2], columns[:, None], sizes[4], KEY_SIZE, KEY_WIDTH)
            products = _product(q, k, PRECISION)
            scores = _scores(products, mask, sizes, scale, sample, head, rows, columns[None, :], CAUSAL)
            row_max, row_sum, _weights, _decay = _extend_softmax(scores, row_max, row_sum)
        row_max, row_sum = _finish_softmax(row_max, row_sum)
        shift, factor = tl.where(is_lost, row_max, shift), tl.where(is_lost, 1 / row_sum, factor)
    known = shift, factor, along_output
    for position in tl.static_range(3):
        tl.store(_at(statistics, sample, head, rows, position), known[position], rows < sizes[3])
    total = tl.full([QUERIES, KEY_WIDTH], 0, tl.float32)
    for first in range(0, stop, KEYS):
        columns = first + tl.arange(0, KEYS)
        k = _load_rows(key, sample, head // sizes[2], columns[:, None], sizes[4], KEY_SIZE, KEY_WIDTH)
        v = _load_rows(value, sample, head // sizes[2], columns[:, None], sizes[4], VALUE_SIZE, VALUE_WIDTH)
        scores = _scores(_product(q, k, PRECISION), mask, sizes, scale, sample, head, rows, columns[None, :], CAUSAL)
        of_scores, _dropped = _score_gradient(
            scores, _product(g, v, PRECISION), known, dropout, sizes, sample, head, rows, columns[None, :]
        )
        total = _accumulate(total, of_scores, k, PRECISION)
    _store_rows(of_query, sample, head, rows, sizes[3], total * scale, KEY_SIZE)


@triton.jit
def key_and_value_gradients(
    query, key, value, mask, dropout, sizes, scale, gradient, statistics, of_key, of_value,
    CAUSAL: tl.constexpr, PRECISION: tl.constexpr, KEY_SIZE: tl.constexpr, VALUE_SIZE: tl.constexpr,
    KEY_WIDTH: tl.constexpr, VALUE_WIDTH: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    """A program takes a block of keys through the queries that see them, of each head that shares them. Its tiles of
    scores are transposed, so that they are the left operand of a product, which can stay in registers."""
    sample, shared, start = _place(sizes[1] // sizes[2], sizes[4], KEYS)
    columns = start + tl.arange(0, KEYS)[:, None]
    k = _load_rows(key, sample, shared, columns, sizes[4], KEY_SIZE, KEY_WIDTH)
    v = _load_rows(value, sample, shared, columns, sizes[4], VALUE_SIZE, VALUE_WIDTH)
    key_total, value_total = tl.full([KEYS, KEY_WIDTH], 0, tl.float32), tl.full([KEYS, VALUE_WIDTH], 0, tl.float32)
    for head in range(shared * sizes[2], (shared + 1) * sizes[2]):
        for first in range(start if CAUSAL else 0, sizes[3], QUERIES):
            rows = first + tl.arange(0, QUERIES)
            q = _load_rows(query, sample, head, rows[:, None], sizes[3], KEY_SIZE, KEY_WIDTH)
            g = _load_rows(gradient, sample, head, rows[:, None], sizes[3], VALUE_SIZE, VALUE_WIDTH)
            known = _load_statistics(statistics, sizes, sample, head, rows[None, :])
            products = _product(k, q, PRECISION)
            scores = _scores(products, mask, sizes, scale, sample, head, rows[None, :], columns, CAUSAL)
            of_scores, dropped = _score_gradient(
                scores, _product(v, g, PRECISION), known, dropout, sizes, sample, head, rows[None, :], columns
            )
            key_total = _accumulate(key_total, of_scores, q, PRECISION)
            value_total = _accumulate(value_total, dropped, g, PRECISION)
    _store_rows(of_key, sample, shared, columns, sizes[4], key_total * scale, KEY_SIZE)
    _store_rows(of_value, sample, shared, columns, sizes[4], value_total, VALUE_SIZE)


@triton.jit
def mask_gradient(
    query, key, value, mask, dropout, sizes, scale, gradient, statistics, of_mask, shape,
    CAUSAL: tl.constexpr, PRECISION: tl.constexpr, KEY_SIZE: tl.constexpr, VALUE_SIZE: tl.constexpr,
    KEY_WIDTH: tl.constexpr, VALUE_WIDTH: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    """A program takes a tile of a mask of this `shape` through all the scores that it is broadcast to. So each loop
    runs once, unless the mask has size one there."""
    own_sample, own_head, top = _place(shape[1], shape[2], QUERIES)
    for left in range(tl.program_id(1) * KEYS, shape[3], tl.num_programs(1) * KEYS):
        total = tl.full([QUERIES, KEYS], 0, tl.float32)
        for sample in range(own_sample, own_sample + sizes[0] // shape[0]):
            for head in range(own_head, own_head + sizes[1] // shape[1]):
                for first_row in range(top, top + sizes[3] // shape[2], QUERIES):
                    rows = first_row + tl.arange(0, QUERIES)[:, None]
                    q = _load_rows(query, sample, head, rows, sizes[3], KEY_SIZE, KEY_WIDTH)
                    g = _load_rows(gradient, sample, head, rows, sizes[3], VALUE_SIZE, VALUE_WIDTH)
                    known = _load_statistics(statistics, sizes, sample, head, rows)
                    for first in range(left, left + sizes[4] // shape[3], KEYS):
                        columns, shared = first + tl.arange(0, KEYS), head // sizes[2]
                        k = _load_rows(key, sample, shared, columns[:, None], sizes[4], KEY_SIZE, KEY_WIDTH)
                        v = _load_rows(value, sample, shared, columns[:, None], sizes[4], VALUE_SIZE, VALUE_WIDTH)
                        products, of_dropped = _product(q, k, PRECISION), _product(g, v, PRECISION)
                        scores = _scores(products, mask, sizes, scale, sample, head, rows, columns[None, :], CAUSAL)
                        total += _score_gradient(
                            scores, of_dropped, known, dropout, sizes, sample, head, rows, columns[None, :]
                        )[0]
        total = tl.where(shape[2] == 1, maths.reduce_sum(total, 0), total)
        total = tl.where(shape[3] == 1, maths.reduce_sum(total, 1), total)
        own_rows, own_columns = top + tl.arange(0, QUERIES)[:, None], left + tl.arange(0, KEYS)[None, :]
        tl.store(
            _at(of_mask, own_sample, own_head, own_rows, own_columns),
            maths.convert(total, of_mask[0].dtype.element_ty),
            (own_rows < shape[2]) & (own_columns < shape[3]),
        )

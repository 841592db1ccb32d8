"""Triton kernels over a quantised matrix, laid out as `Quantized` describes."""

import triton
import triton.language as tl


@triton.jit(do_not_specialize=["rows"])
def multiply(
    x: tl.tensor,  # [rows, INPUTS]
    codes: tl.tensor,
    scales: tl.tensor,
    offsets: tl.tensor,
    out: tl.tensor,  # [splits, rows, OUTPUTS]
    rows: int,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    WIDTH: tl.constexpr,  # bytes in a row of codes
    BITS: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """Unpacks in registers. The grid is (rows, outputs, splits of the inputs)."""
    row = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)
    output = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    split = tl.program_id(2)
    source = (output % OUTPUTS).to(tl.int64)[:, None]
    stretch = tl.cdiv(WIDTH // BLOCK_K, tl.num_programs(2))
    total = tl.zeros([BLOCK_N, BLOCK_M], tl.float32)
    for block in range(split * stretch, tl.minimum((split + 1) * stretch, WIDTH // BLOCK_K)):
        packed = tl.load(codes + source * WIDTH + block * BLOCK_K + tl.arange(0, BLOCK_K))
        for half in tl.static_range(8 // BITS):
            first = half * WIDTH + block * BLOCK_K
            weights = _weights(packed, scales, offsets, source, first, half, WIDTH, BITS, GROUP)
            column = first + tl.arange(0, BLOCK_K)
            inputs = tl.load(
                x + row[:, None] * INPUTS + column, (row < rows)[:, None] & (column < INPUTS), 0.0
            )
            total = tl.dot(weights, tl.trans(inputs), total, input_precision="ieee")
    target = out + (split * rows + row).to(tl.int64) * OUTPUTS + output[:, None]
    tl.store(target, total, (output < OUTPUTS)[:, None] & (row < rows))


@triton.jit(do_not_specialize=["splits", "size"])
def add_splits(
    partials: tl.tensor, out: tl.tensor, splits: int, size: int, BLOCK_S: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    at, split = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), tl.arange(0, BLOCK_S)[:, None]
    parts = tl.load(partials + split * size + at, (split < splits) & (at < size), 0.0)
    tl.store(out + at, tl.sum(parts, 0), at < size)


@triton.jit(do_not_specialize=["start", "stop"])
def unpack(
    codes: tl.tensor,
    scales: tl.tensor,
    offsets: tl.tensor,
    out: tl.tensor,  # [stop - start, INPUTS]
    start: int,
    stop: int,
    INPUTS: tl.constexpr,
    WIDTH: tl.constexpr,
    BITS: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """Writes a range of the matrix's rows as plain weights. The grid is (blocks of a row, rows)."""
    output = (start + tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)).to(tl.int64)[:, None]
    source = tl.minimum(output, stop - 1)
    packed = tl.load(codes + source * WIDTH + tl.program_id(0) * BLOCK_K + tl.arange(0, BLOCK_K))
    for half in tl.static_range(8 // BITS):
        first = half * WIDTH + tl.program_id(0) * BLOCK_K
        weights = _weights(packed, scales, offsets, source, first, half, WIDTH, BITS, GROUP)
        column = first + tl.arange(0, BLOCK_K)
        tl.store(out + (output - start) * INPUTS + column, weights, (output < stop) & (column < INPUTS))


@triton.jit
def _weights(
    packed: tl.tensor,
    scales: tl.tensor,
    offsets: tl.tensor,
    source: tl.tensor,  # [rows of `packed`, 1]: their rows in the matrix
    first: tl.tensor,  # the first column
    HALF: tl.constexpr,  # which nibble
    WIDTH: tl.constexpr,
    BITS: tl.constexpr,
    GROUP: tl.constexpr,
) -> tl.tensor:
    COLUMNS: tl.constexpr = packed.shape[1]
    SPAN: tl.constexpr = min(GROUP, COLUMNS)  # columns that share a scale
    if BITS == 4:
        levels = _centred(packed >> 4 if HALF else packed & 15, scales.dtype.element_ty)
    else:
        levels = packed.to(tl.int8, bitcast=True).to(scales.dtype.element_ty)
    group = source * (WIDTH * 8 // BITS // GROUP) + first // GROUP + tl.arange(0, COLUMNS // SPAN)
    weights = levels * _spread(tl.load(scales + group), SPAN)
    if offsets is not None:
        weights += _spread(tl.load(offsets + group), SPAN)
    return weights


@triton.jit
def _centred(nibbles: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """nibbles - 8. Writing a nibble into the mantissa of 128 or 1024 is far quicker than converting it."""
    if dtype == tl.bfloat16:
        centred = (nibbles.to(tl.uint16) | 0x4300).to(dtype, bitcast=True) - 136.0
    elif dtype == tl.float16:
        centred = (nibbles.to(tl.uint16) | 0x6400).to(dtype, bitcast=True) - 1032.0
    else:
        centred = nibbles.to(dtype) - 8.0
    return centred


@triton.jit
def _spread(values: tl.tensor, times: tl.constexpr) -> tl.tensor:
    """Repeats each column."""
    wide = tl.broadcast_to(values[:, :, None], [values.shape[0], values.shape[1], times])
    return tl.reshape(wide, [values.shape[0], values.shape[1] * times])

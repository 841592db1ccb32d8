"""The Triton kernel that multiplies by a quantised matrix, unpacking it in registers."""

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
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    WIDTH: tl.constexpr,  # bytes in a row of codes
    BITS: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """The grid is (rows, outputs, splits of the inputs). Weights go on the left, which registers can feed."""
    PLANES: tl.constexpr = 8 // BITS
    SPAN: tl.constexpr = min(GROUP, BLOCK_K)  # columns of a block that share a scale
    dtype: tl.constexpr = x.dtype.element_ty
    row = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)
    output = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    split = tl.program_id(2)
    source = (output % OUTPUTS).to(tl.int64)[:, None]
    stretch = tl.cdiv(WIDTH // BLOCK_K, tl.num_programs(2))
    total = tl.zeros([BLOCK_N, BLOCK_M], tl.float32)
    for block in range(split * stretch, tl.minimum((split + 1) * stretch, WIDTH // BLOCK_K)):
        packed = tl.load(codes + source * WIDTH + block * BLOCK_K + tl.arange(0, BLOCK_K))
        for plane in tl.static_range(PLANES):
            first = plane * WIDTH + block * BLOCK_K
            if BITS == 4:
                levels = _centred((packed >> 4 if plane else packed & 15), dtype)
            else:
                levels = packed.to(tl.int8, bitcast=True).to(dtype)
            group = source * (PLANES * WIDTH // GROUP) + first // GROUP + tl.arange(0, BLOCK_K // SPAN)
            weights = levels * _spread(tl.load(scales + group), SPAN)
            if offsets is not None:
                weights += _spread(tl.load(offsets + group), SPAN)
            column = first + tl.arange(0, BLOCK_K)
            real = (row < rows)[:, None] & (column < INPUTS)
            inputs = tl.load(x + row[:, None] * INPUTS + column, real, 0.0)
            total = tl.dot(weights, tl.trans(inputs), total, input_precision="ieee")
    target = out + (split * rows + row).to(tl.int64) * OUTPUTS + output[:, None]
    tl.store(target, total, (output < OUTPUTS)[:, None] & (row < rows))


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

// Rows of float32 times a packed matrix, with the bias, the SiLU gate or the residual sum on the way out.
//
// An item is one panel times a block of rows, and a tile is as many of those rows as fit in registers.
// Each output is one running sum over the inputs, in order, so the tiling changes no bit.

#include "matrix.h"

#define TILE_ROWS (REGISTERS == 32 ? 8 : 6)
#define BLOCK_ROWS 48
#define READ_AHEAD 2048  // bytes

typedef struct {
    Matrix matrix;
    const float *bias;  // [outputs], or null. Never with a gate
    const float *x;     // [rows, inputs]
    float *out;         // [rows, outputs]
    i64 accumulate;     // add to `out`. Never with a gate
} Product;

typedef struct {
    const float *in;
    const char *panel;
    i64 inputs;
    const char *ahead;  // weights to fetch meanwhile,
    i64 ahead_step;     // and how many bytes of them for each cache line of the panel
    vec sums[TILE_ROWS][2];
} Tile;

INLINE void add_column(Format format, int rows, const char *column, const float *in, i64 stride,
                       vec sums[][2]) {
    vec weights[2];
    widen(format, column, weights);
    UNROLL for (int row = 0; row < rows; row++) {
        vec x = splat(in[row * stride]);
        sums[row][0] = mul_add(x, weights[0], sums[row][0]);
        sums[row][1] = mul_add(x, weights[1], sums[row][1]);
    }
}

INLINE void multiply_tile(Format format, int rows, Tile *tile) {
    const i64 bytes = column_bytes(format), together = ceil_div(CACHE_LINE, bytes);
    const i64 inputs = tile->inputs, ahead_step = tile->ahead_step;
    const char *column = tile->panel, *ahead = tile->ahead;
    const float *in = tile->in, *end = in + inputs, *whole = end - inputs % together;
    vec sums[TILE_ROWS][2];
    UNROLL for (int row = 0; row < rows; row++) sums[row][0] = sums[row][1] = (vec){0};
    for (; in < whole; in += together, column += together * bytes) {
        UNROLL for (int line = 0; line < ceil_div(bytes, CACHE_LINE); line++, ahead += ahead_step)
            __builtin_prefetch(ahead);
        UNROLL for (int k = 0; k < together; k++)
            add_column(format, rows, column + k * bytes, in + k, inputs, sums);
    }
    for (; in < end; in++, column += bytes) add_column(format, rows, column, in, inputs, sums);
    UNROLL for (int row = 0; row < rows; row++) {
        tile->sums[row][0] = sums[row][0];
        tile->sums[row][1] = sums[row][1];
    }
}

INLINE void multiply_rows(Format format, i64 rows, Tile *tile) {
    switch (rows) {
        case 1: return multiply_tile(format, 1, tile);
        case 2: return multiply_tile(format, 2, tile);
        case 3: return multiply_tile(format, 3, tile);
        case 4: return multiply_tile(format, 4, tile);
        case 5: return multiply_tile(format, 5, tile);
        case 6: return multiply_tile(format, 6, tile);
#if TILE_ROWS == 8
        case 7: return multiply_tile(format, 7, tile);
        case 8: return multiply_tile(format, 8, tile);
#endif
    }
}

OUTLINE void multiply(Format format, i64 rows, Tile *tile) {
    switch (format) {
        case FLOAT32: return multiply_rows(FLOAT32, rows, tile);
        case BFLOAT16: return multiply_rows(BFLOAT16, rows, tile);
        case FLOAT16: return multiply_rows(FLOAT16, rows, tile);
    }
}

INLINE vec silu(vec x) {
    vec small = exp_negative((vec)((uvec)x | 0x80000000));  // e^-|x|, which cannot overflow
    return choose(x < 0.f, x * small, x) / (1.f + small);
}

// Writes the first `lanes` outputs from `output` on, for a tile's rows from `row` on.
INLINE void write_vector(const Product *product, const Tile *tile, i64 rows, int vector, i64 row, i64 output,
                         i64 lanes) {
    const i64 stride = product->matrix.outputs, accumulate = product->accumulate;
    float *out = product->out + row * stride + output;
    if (product->matrix.gated) {
        for (i64 r = 0; r < rows; r++, out += stride)
            store_some(out, silu(tile->sums[r][0]) * tile->sums[r][1], lanes);
        return;
    }
    vec bias = product->bias ? load_some(product->bias + output, lanes) : (vec){0};
    for (i64 r = 0; r < rows; r++, out += stride) {
        vec sum = tile->sums[r][vector] + bias;
        if (accumulate) sum += load_some(out, lanes);
        store_some(out, sum, lanes);
    }
}

INLINE void write_tile(const Product *product, const Tile *tile, i64 rows, i64 row, i64 panel) {
    const i64 width = panel_outputs(&product->matrix);
    const i64 end = min((panel + 1) * width, product->matrix.outputs);
    for (i64 vector = 0, output = panel * width; output < end; vector++, output += LANES) {
        if (end - output >= LANES) write_vector(product, tile, rows, vector, row, output, LANES);
        else write_vector(product, tile, rows, vector, row, output, end - output);
    }
}

static i64 count_products(const void *arguments, const Batch *batch) {
    return ceil_div(batch->rows, BLOCK_ROWS) * panel_count(&((const Product *)arguments)->matrix);
}

static void run_product(const void *arguments, const Batch *batch, i64 item, i64 thread) {
    const Product *product = arguments;
    const Matrix *matrix = &product->matrix;
    i64 panels = panel_count(matrix), panel = item % panels, block = item / panels;
    i64 bytes = panel_bytes(matrix);
    // Rows are dealt evenly to tiles, and tiles to blocks: a tile of one or two rows is slow.
    i64 tiles = ceil_div(batch->rows, TILE_ROWS), blocks = ceil_div(batch->rows, BLOCK_ROWS);
    i64 first = block * tiles / blocks, count = (block + 1) * tiles / blocks - first;

    Tile tile;
    tile.inputs = matrix->inputs;
    tile.panel = matrix->panels + panel * bytes;
    tile.ahead_step = ceil_div(CACHE_LINE, count);
    for (i64 i = 0, row = first * batch->rows / tiles; i < count; i++) {
        i64 rows = (first + i + 1) * batch->rows / tiles - row;
        tile.in = product->x + row * matrix->inputs;
        // Several tiles each fetch a part of the next panel, so that memory is busy throughout.
        tile.ahead = tile.panel + (count == 1 ? READ_AHEAD : bytes + i * bytes / count);
        for (i64 r = row; r < row + rows; r++)
            __builtin_prefetch(product->out + r * matrix->outputs + panel * panel_outputs(matrix), 1);
        multiply(matrix->format, rows, &tile);
        write_tile(product, &tile, rows, row, panel);
        row += rows;
    }
}

EXPORT const Kernel gp_product = {count_products, run_product, .even = 1};

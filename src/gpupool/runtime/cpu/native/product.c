// Rows of float32 times a packed matrix, with the bias, the SiLU gate or the residual sum on the way out.
//
// An item is one panel times a block of rows, which is worked through in tiles.

#include "tile.h"

#define BLOCK_ROWS 48
#define READ_AHEAD 8192  // bytes

typedef struct {
    Matrix matrix;
    const float *bias;  // [outputs], or null. Never with a gate
    const void *x;      // float32 [rows, inputs]; for a quantised matrix, what `Round` made of that
    float *out;         // [rows, outputs]
    i64 accumulate;     // add to `out`. Never with a gate
} Product;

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

// Where one of `parts` even parts of `size` starts. The first parts take what does not divide.
INLINE i64 part_start(i64 size, i64 parts, i64 part) {
    i64 least = parts == 1 ? size : floor_div(size, parts);
    return part * least + min(part, size - parts * least);
}

static i64 count_products(const void *arguments, const Batch *batch) {
    return ceil_div(batch->rows, BLOCK_ROWS) * panel_count(&((const Product *)arguments)->matrix);
}

// Floats deal their rows evenly to tiles, since a tile of one or two rows waits for its own sums.
INLINE i64 tile_start(const Matrix *matrix, i64 rows, i64 tiles, i64 tile) {
    return matrix->bits ? min(tile * TILE_ROWS, rows) : part_start(rows, tiles, tile);
}

static void run_product(const void *arguments, const Batch *batch, i64 item, i64 thread) {
    const Product *product = arguments;
    const Matrix *matrix = &product->matrix;
    i64 panels = panel_count(matrix), block = floor_div(item, panels), panel = item - block * panels;
    i64 bytes = panel_bytes(matrix);
    i64 row_bytes = matrix->bits ? rounded_row_bytes(matrix) : 4 * matrix->inputs;
    i64 tiles = ceil_div(batch->rows, TILE_ROWS), blocks = ceil_div(batch->rows, BLOCK_ROWS);
    i64 first = part_start(tiles, blocks, block), count = part_start(tiles, blocks, block + 1) - first;

    Tile tile;
    tile.matrix = matrix;
    tile.panel = matrix->panels + panel * bytes;
    tile.ahead_step = ceil_div(CACHE_LINE, count);
    for (i64 i = 0, row = tile_start(matrix, batch->rows, tiles, first); i < count; i++) {
        // Several tiles each fetch a part of the next panel, so that memory is busy throughout.
        tile.ahead = tile.panel + (count == 1 ? READ_AHEAD : bytes + part_start(bytes, count, i));
        for (i64 end = tile_start(matrix, batch->rows, tiles, first + i + 1), rows; row < end; row += rows) {
            rows = matrix->bits ? code_rows(end - row) : end - row;
            tile.in = (const char *)product->x + row * row_bytes;
            for (i64 r = row; r < row + rows; r++)
                __builtin_prefetch(product->out + r * matrix->outputs + panel * panel_outputs(matrix), 1);
            multiply(rows, &tile);
            write_tile(product, &tile, rows, row, panel);
        }
    }
}

EXPORT const Kernel gp_product = {count_products, run_product, .even = 1};

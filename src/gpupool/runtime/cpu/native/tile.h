// A tile: one panel times as many rows as fit in registers.
//
// Each output is one running sum over the inputs, or over their groups, so the tiling changes no bit.
#pragma once

#include "rounded.h"

#define TILE_ROWS (REGISTERS == 32 ? 8 : 6)

typedef struct {
    const Matrix *matrix;
    const void *in;  // rows of float32, or for a quantised matrix, of `Rounded` groups
    const char *panel;
    const char *ahead;  // weights to fetch meanwhile,
    i64 ahead_step;     // and how many bytes of them for each cache line of the panel
    vec sums[TILE_ROWS][2];
} Tile;

// What is far ahead goes no further than the second cache. Few rows wait for memory alone. More also wait for
// that cache, which holds the panel between tiles, so the panel's own next lines come on to the first.
INLINE void fetch(int rows, const char *ahead, const char *here) {
    __builtin_prefetch(ahead, 0, 2);
    if (rows >= 4) __builtin_prefetch(here + 8 * CACHE_LINE);
}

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

INLINE void multiply_floats(Format format, int rows, Tile *tile) {
    const i64 bytes = column_bytes(format), together = ceil_div(CACHE_LINE, bytes);
    const i64 inputs = tile->matrix->inputs, ahead_step = tile->ahead_step;
    const char *column = tile->panel, *ahead = tile->ahead;
    const float *in = tile->in, *end = in + inputs, *whole = end - inputs % together;
    vec sums[TILE_ROWS][2];
    UNROLL for (int row = 0; row < rows; row++) sums[row][0] = sums[row][1] = (vec){0};
    for (; in < whole; in += together, column += together * bytes) {
        UNROLL for (int line = 0; line < ceil_div(bytes, CACHE_LINE); line++, ahead += ahead_step)
            fetch(rows, ahead, column + line * CACHE_LINE);
        UNROLL for (int k = 0; k < together; k++)
            add_column(format, rows, column + k * bytes, in + k, inputs, sums);
    }
    UNROLL for (int i = 0; i < 2 * rows; i++) PIN(sums[i / 2][i % 2]);
    for (; in < end; in++, column += bytes) add_column(format, rows, column, in, inputs, sums);
    UNROLL for (int row = 0; row < rows; row++) {
        tile->sums[row][0] = sums[row][0];
        tile->sums[row][1] = sums[row][1];
    }
}

INLINE void add_strip(int bits, int rows, const char *strip, const int16_t *levels, i64 stride,
                      ivec dots[][2]) {
    UNROLL for (int pair = 0; pair < 16 / bits; pair++) {
        pvec codes[2];
        UNROLL for (int v = 0; v < 2; v++) {
            codes[v] = ((const pvec *)strip)[v] >> pair * bits;
            if ((pair + 1) * bits < 16) codes[v] &= (uint16_t)((1 << bits) - 1);
        }
        UNROLL for (int row = 0; row < rows; row++) {
            const int16_t *factors = (const int16_t *)((const char *)levels + row * stride) + 2 * pair;
            UNROLL for (int v = 0; v < 2; v++) dots[row][v] = add_dots(dots[row][v], codes[v], factors);
        }
    }
}

// A group's dot products are exact: each is below 2^7 * 2^15 * 128.
INLINE void multiply_codes(int bits, int rows, Tile *tile) {
    const Matrix *matrix = tile->matrix;
    const Format format = matrix->format;
    const i64 step = rounded_bytes(matrix), stride = rounded_row_bytes(matrix), group = matrix->group;
    const i64 ahead_step = tile->ahead_step, grid = grid_bytes(format, bits);
    const char *strip = tile->panel, *ahead = tile->ahead;
    UNROLL for (int row = 0; row < rows; row++) tile->sums[row][0] = tile->sums[row][1] = (vec){0};
    for (const char *in = tile->in, *end = in + stride; in < end; in += step) {
        const char *scale_column = strip;
        strip += grid;
        for (i64 line = 0; line < grid; line += CACHE_LINE)
            fetch(rows, ahead + floor_div(line * ahead_step, CACHE_LINE), scale_column + line);
        ahead += ceil_div(grid * ahead_step, CACHE_LINE);

        ivec dots[TILE_ROWS][2];
        UNROLL for (int row = 0; row < rows; row++)
            dots[row][0] = dots[row][1] = ((const Rounded *)(in + row * stride))->start - (ivec){0};
        const int16_t *levels = ((const Rounded *)in)->levels, *last = levels + group;
        do {
            UNROLL for (int line = 0; line < ceil_div(STRIP_BYTES, CACHE_LINE); line++) {
                fetch(rows, ahead, strip + line * CACHE_LINE);
                ahead += STRIP_BYTES < CACHE_LINE ? (ahead_step + 1) / 2 : ahead_step;
            }
            add_strip(bits, rows, strip, levels, stride, dots);
            strip += STRIP_BYTES;
        } while ((levels += strip_inputs(bits)) < last);
        UNROLL for (int i = 0; i < 2 * rows; i++) PIN(dots[i / 2][i % 2]);

        vec scales[2], offsets[2];
        widen(format, scale_column, scales);
        if (bits == 4) widen(format, scale_column + column_bytes(format), offsets);
        UNROLL for (int row = 0; row < rows; row++) {
            const Rounded *x = (const Rounded *)(in + row * stride);
            UNROLL for (int v = 0; v < 2; v++) {
                vec part = __builtin_convertvector(dots[row][v], vec) * scales[v];
                if (bits == 4) part = mul_add(splat(x->total), offsets[v], part);
                tile->sums[row][v] = mul_add(part, splat(x->scale), tile->sums[row][v]);
            }
        }
    }
}

INLINE void multiply_float_rows(Format format, i64 rows, Tile *tile) {
    switch (rows) {
        case 1: return multiply_floats(format, 1, tile);
        case 2: return multiply_floats(format, 2, tile);
        case 3: return multiply_floats(format, 3, tile);
        case 4: return multiply_floats(format, 4, tile);
        case 5: return multiply_floats(format, 5, tile);
        case 6: return multiply_floats(format, 6, tile);
#if TILE_ROWS == 8
        case 7: return multiply_floats(format, 7, tile);
        case 8: return multiply_floats(format, 8, tile);
#endif
    }
}

// How many of `rows` a tile of codes takes. These tiles are slow to compile, so there are few sizes.
INLINE i64 code_rows(i64 rows) { return rows >= TILE_ROWS ? TILE_ROWS : min(rows, 4); }

INLINE void multiply_code_rows(int bits, i64 rows, Tile *tile) {
    switch (rows) {
        case 1: return multiply_codes(bits, 1, tile);
        case 2: return multiply_codes(bits, 2, tile);
        case 3: return multiply_codes(bits, 3, tile);
        case 4: return multiply_codes(bits, 4, tile);
        case TILE_ROWS: return multiply_codes(bits, TILE_ROWS, tile);
    }
}

// One function for each kind of weight: a compiler takes longer over a large one than over its parts.
OUTLINE void multiply_float32(i64 rows, Tile *tile) { multiply_float_rows(FLOAT32, rows, tile); }
OUTLINE void multiply_bfloat16(i64 rows, Tile *tile) { multiply_float_rows(BFLOAT16, rows, tile); }
OUTLINE void multiply_float16(i64 rows, Tile *tile) { multiply_float_rows(FLOAT16, rows, tile); }
OUTLINE void multiply_int8(i64 rows, Tile *tile) { multiply_code_rows(8, rows, tile); }
OUTLINE void multiply_int4(i64 rows, Tile *tile) { multiply_code_rows(4, rows, tile); }

INLINE void multiply(i64 rows, Tile *tile) {
    if (tile->matrix->bits == 8) multiply_int8(rows, tile);
    else if (tile->matrix->bits == 4) multiply_int4(rows, tile);
    else if (tile->matrix->format == BFLOAT16) multiply_bfloat16(rows, tile);
    else if (tile->matrix->format == FLOAT16) multiply_float16(rows, tile);
    else multiply_float32(rows, tile);
}

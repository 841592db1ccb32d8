// Packed weights, and how each format widens to float32.
//
// A matrix is cut into panels of two vectors of outputs, with zeros past the last output. A panel holds one
// column after another, a column being its weights for one input, so a product reads memory in order.
//
// A quantised panel holds one group of inputs after another. A group is a column of scales, at 4 bits a
// column of offsets, and then strips. A strip is two vectors of 16-bit words, a pair of words for each
// output. The lowest `bits` of that pair are the codes for two inputs, the next those for the next two, and
// so on. A weight is (code - middle code) * scale + offset.
#pragma once

#include "vector.h"

#define PANEL (2 * LANES)

typedef enum { FLOAT32, BFLOAT16, FLOAT16 } Format;

typedef struct {
    char *panels;
    i64 format, outputs, inputs;
    i64 gated;         // a panel's vectors are the gate and the up weights of the same outputs
    i64 bits;          // 8 or 4 if it is quantised, and then `format` is that of its scales. Else 0
    i64 group;         // inputs that share a scale: a multiple of 8, up to 128
    const i64 *order;  // [inputs]: the input that each column multiplies, or null for its own
} Matrix;

INLINE i64 column_bytes(Format format) { return PANEL * (format == FLOAT32 ? 4 : 2); }

#define STRIP_BYTES (PANEL * 4)

INLINE i64 strip_inputs(i64 bits) { return bits == 8 ? 4 : 8; }
INLINE i64 middle_code(i64 bits) { return 1 << (bits - 1); }
INLINE i64 group_count(const Matrix *matrix) { return ceil_div(matrix->inputs, matrix->group); }
INLINE i64 grid_bytes(Format format, i64 bits) { return column_bytes(format) * (bits == 4 ? 2 : 1); }

INLINE i64 group_bytes(const Matrix *matrix) {
    return grid_bytes(matrix->format, matrix->bits) + matrix->group * PANEL * matrix->bits / 8;
}

INLINE i64 panel_bytes(const Matrix *matrix) {
    if (matrix->bits) return group_count(matrix) * group_bytes(matrix);
    return matrix->inputs * column_bytes(matrix->format);
}

INLINE i64 panel_outputs(const Matrix *matrix) { return matrix->gated ? LANES : PANEL; }
INLINE i64 panel_count(const Matrix *matrix) { return ceil_div(matrix->outputs, panel_outputs(matrix)); }

// Where a column keeps a lane of its vector 0 or 1. In bfloat16 the two share a word: see `widen`.
INLINE i64 place_in_column(Format format, i64 vector, i64 lane) {
    return format == BFLOAT16 ? 2 * lane + vector : vector * LANES + lane;
}

// Exact in every format.
INLINE void widen(Format format, const char *column, vec weights[2]) {
    if (format == BFLOAT16) {
        uvec pairs = *(const uvec *)column;
        weights[0] = (vec)(pairs << 16);
        weights[1] = (vec)(pairs & 0xffff0000);
    } else if (format == FLOAT16) {
        weights[0] = widen_float16(((const hvec *)column)[0]);
        weights[1] = widen_float16(((const hvec *)column)[1]);
    } else {
        weights[0] = ((const vec *)column)[0];
        weights[1] = ((const vec *)column)[1];
    }
}

// Packed weights, and how each format widens to float32.
//
// A matrix is cut into panels of two vectors of outputs, with zeros past the last output. A panel holds one
// column after another, a column being its weights for one input, so a product reads memory in order.
#pragma once

#include "vector.h"

#define PANEL (2 * LANES)

typedef enum { FLOAT32, BFLOAT16, FLOAT16 } Format;

typedef struct {
    char *panels;
    i64 format, outputs, inputs;
    i64 gated;  // a panel's vectors are the gate and the up weights of the same outputs
} Matrix;

INLINE i64 column_bytes(Format format) { return PANEL * (format == FLOAT32 ? 4 : 2); }
INLINE i64 panel_bytes(const Matrix *matrix) { return matrix->inputs * column_bytes(matrix->format); }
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

// A group of a row's inputs as 16-bit integers, which is how a quantised matrix takes them.
//
// Sixteen bits and a scale for each group add almost nothing to the weights' own error. A row is rounded by
// itself, so its product is the same in any batch.
#pragma once

#include "matrix.h"

typedef struct {
    float scale;     // an input is its level times this
    float total;     // of the levels
    int32_t start;   // -middle code * total: a dot product with codes that starts here is one with levels
    int32_t unused;
    int16_t levels[];  // [group], padded to whole vectors
} Rounded;

INLINE i64 rounded_bytes(const Matrix *matrix) {
    return sizeof(Rounded) + ceil_div(matrix->group, LANES) * sizeof(hvec);
}

INLINE i64 rounded_row_bytes(const Matrix *matrix) { return group_count(matrix) * rounded_bytes(matrix); }

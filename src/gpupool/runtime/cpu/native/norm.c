// The RMS norm of each row.

#include "norm.h"

typedef struct {
    const float *weight;  // [size]
    const float *x;       // [rows, size]
    float *out;           // [rows, size]
    i64 size;
    double eps;
} Norm;

static void norm_row(const void *arguments, const Batch *batch, i64 row, i64 thread) {
    const Norm *norm = arguments;
    rms_norm(norm->x + row * norm->size, norm->weight, norm->out + row * norm->size, norm->size, norm->eps);
}

EXPORT const Kernel gp_norm = {count_rows, norm_row, .even = 1};

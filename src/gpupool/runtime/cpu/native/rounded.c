// Rounds rows of float32 for a product with a quantised matrix.

#include "rounded.h"

#define LARGEST_LEVEL 32767.f

typedef struct {
    Matrix matrix;
    const float *x;  // [rows, inputs]
    char *out;       // [rows, gp_rounded_bytes]
} Round;

EXPORT i64 gp_rounded_bytes(const Matrix *matrix) { return rounded_row_bytes(matrix); }

// The inputs of a vector's worth of columns, with zeros from column `end` on.
INLINE vec inputs_at(const float *x, const i64 *order, i64 column, i64 end) {
    if (!order) return load_some(x + column, end - column);
    vec v = {0};
    for (i64 lane = 0; lane < min(LANES, end - column); lane++) v[lane] = x[order[column + lane]];
    return v;
}

static void round_row(const void *arguments, const Batch *batch, i64 row, i64 thread) {
    const Round *round = arguments;
    const Matrix *matrix = &round->matrix;
    const i64 group = matrix->group, inputs = matrix->inputs, step = rounded_bytes(matrix);
    const i64 *order = matrix->order, middle = middle_code(matrix->bits);
    const float *x = round->x + row * inputs;
    char *out = round->out + row * rounded_row_bytes(matrix);
    for (i64 first = 0; first < inputs; first += group, out += step) {
        const i64 end = min(first + group, inputs);
        vec peaks = splat(0x1p-100f), totals = {0};  // so that the division cannot overflow
        for (i64 i = first; i < end; i += LANES)
            peaks = larger(peaks, (vec)((uvec)inputs_at(x, order, i, end) & 0x7fffffff));
        const float peak = largest_lane(peaks), stretch = LARGEST_LEVEL / peak;

        Rounded *rounded = (Rounded *)out;
        for (i64 i = 0; i < group; i += LANES) {
            vec shifted = inputs_at(x, order, first + i, end) * stretch + ROUNDER;
            *(hvec *)(rounded->levels + i) = __builtin_convertvector((uvec)shifted, hvec);
            totals += shifted - ROUNDER;
        }
        // The total is exact, unless an input is not finite. Then it is NaN, and so is every product.
        const float total = sum_lanes(totals);
        rounded->total = total;
        rounded->scale = total == total ? peak * (1 / LARGEST_LEVEL) : total;
        rounded->start = total == total ? -middle * (int32_t)total : 0;
    }
}

EXPORT const Kernel gp_round = {count_rows, round_row, .even = 1};

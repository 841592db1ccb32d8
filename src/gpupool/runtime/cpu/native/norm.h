// The RMS norm of one vector.
#pragma once

#include "vector.h"

// `out` may be `in`.
static void rms_norm(const float *in, const float *weight, float *out, i64 size, float eps) {
    vec squares = {0};
    for (i64 i = 0; i < size; i += LANES) {
        vec x = load_some(in + i, size - i);
        squares = mul_add(x, x, squares);
    }
    float scale = 1 / __builtin_sqrtf(sum_lanes(squares) / size + eps);
    for (i64 i = 0; i < size; i += LANES)
        store_some(out + i, load_some(in + i, size - i) * scale * load_some(weight + i, size - i), size - i);
}

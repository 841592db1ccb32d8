// Vectors of the processor's own width, and the few operations that vector extensions lack.
#pragma once

#include "kernel.h"

#if defined(__AVX512F__)
#define LANES 16
#define REGISTERS 32
#elif defined(__AVX2__) && defined(__FMA__) && defined(__F16C__)
#define LANES 8
#define REGISTERS 16
#elif defined(__aarch64__)
#define LANES 4
#define REGISTERS 32
#else
#define LANES 4
#define REGISTERS 16
#endif

#if LANES > 4
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

typedef float vec __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int32_t ivec __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef uint32_t uvec __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef uint16_t hvec __attribute__((vector_size(2 * LANES), aligned(2), may_alias));

#define MINUS_INFINITY (-__builtin_inff())

INLINE vec splat(float x) { return x - (vec){0}; }
INLINE vec load(const float *from) { return *(const vec *)from; }
INLINE void store(float *to, vec v) { *(vec *)to = v; }
INLINE vec choose(ivec mask, vec yes, vec no) { return (vec)((mask & (ivec)yes) | (~mask & (ivec)no)); }

INLINE ivec lane_numbers(void) {
    static const int32_t numbers[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return *(const ivec *)numbers;
}

// The first `count` lanes, or all if there are fewer. The rest are zero.
INLINE vec load_some(const float *from, i64 count) {
    if (count >= LANES) return load(from);
    vec v = {0};
    for (i64 lane = 0; lane < count; lane++) v[lane] = from[lane];
    return v;
}

INLINE void store_some(float *to, vec v, i64 count) {
    if (count >= LANES) store(to, v);
    else
        for (i64 lane = 0; lane < count; lane++) to[lane] = v[lane];
}

// Keeps an x86 compiler from loading a vector anew for each use.
INLINE vec in_register(vec v) {
#ifdef __x86_64__
    __asm__("" : "+v"(v));
#endif
    return v;
}

// a * b + c
INLINE vec mul_add(vec a, vec b, vec c) {
#if LANES == 16
    return _mm512_fmadd_ps(a, b, c);
#elif LANES == 8
    return _mm256_fmadd_ps(a, b, c);
#elif defined(__aarch64__)
    return (vec)vfmaq_f32((float32x4_t)c, (float32x4_t)a, (float32x4_t)b);
#else
    return a * b + c;
#endif
}

INLINE vec larger(vec a, vec b) {
#if LANES == 16
    return _mm512_max_ps(a, b);
#elif LANES == 8
    return _mm256_max_ps(a, b);
#else
    return choose(a > b, a, b);
#endif
}

INLINE vec widen_float16(hvec halves) {
#if LANES == 16
    return _mm512_cvtph_ps((__m256i)halves);
#elif LANES == 8
    return _mm256_cvtph_ps((__m128i)halves);
#elif defined(__aarch64__)
    return (vec)vcvt_f32_f16((float16x4_t)halves);
#else
    ivec bits = __builtin_convertvector(halves, ivec), size = bits & 0x7fff;
    vec subnormal = __builtin_convertvector(size, vec) * 0x1p-24f;
    ivec normal = ((size << 13) + ((127 - 15) << 23)) | ((size >= 0x7c00) & 0x7f800000);
    return (vec)((uvec)choose(size < 0x400, subnormal, (vec)normal) | (uvec)(bits ^ size) << 16);
#endif
}

INLINE float sum_lanes(vec v) {
    UNROLL for (int width = LANES / 2; width; width /= 2) {
        UNROLL for (int lane = 0; lane < width; lane++) v[lane] += v[lane + width];
    }
    return v[0];
}

INLINE float largest_lane(vec v) {
    float largest = v[0];
    UNROLL for (int lane = 1; lane < LANES; lane++) largest = largest > v[lane] ? largest : v[lane];
    return largest;
}

// e^x for x <= 0, to about one unit in the last place. Below e^-64 it is zero, which keeps the products
// that follow clear of subnormal numbers: those are slow.
INLINE vec exp_negative(vec x) {
    const float rounder = 0x1.8p23f;  // adding it leaves the nearest integer in the low bits
    vec shifted = mul_add(x, splat(1.44269504f), splat(rounder)), n = shifted - rounder;
    // x = n ln 2 + r, with ln 2 in two parts so that the first product is exact.
    vec r = mul_add(n, splat(-1.42860682e-6f), mul_add(n, splat(-0x1.62e4p-1f), x));
    static const float taylor[] = {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 1.f / 2, 1, 1};
    vec series = splat(1.f / 5040);
    UNROLL for (int i = 0; i < 7; i++) series = mul_add(series, r, splat(taylor[i]));
    vec power = (vec)(((uvec)shifted + 127) << 23);
    return (vec)(~(x < -64.f) & (ivec)(series * power));
}

// Vectors of the processor's own width, and the few operations that vector extensions lack.
#pragma once

#include "kernel.h"

#if defined(__AVX512BW__) && defined(__AVX512DQ__)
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
#elif defined(__SSE2__)
#include <emmintrin.h>
#endif

typedef float vec __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int32_t ivec __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef uint32_t uvec __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef uint16_t hvec __attribute__((vector_size(2 * LANES), aligned(2), may_alias));
typedef uint16_t pvec __attribute__((vector_size(4 * LANES), aligned(4), may_alias));

#define MINUS_INFINITY (-__builtin_inff())
#define ROUNDER 0x1.8p23f  // adding it leaves the nearest integer in the low bits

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
#if LANES == 16
    return _mm512_maskz_loadu_ps((1u << max(count, 0)) - 1, from);
#elif LANES == 8
    return _mm256_maskload_ps(from, (__m256i)(lane_numbers() < (int32_t)count));
#else
    vec v = {0};
    for (i64 lane = 0; lane < count; lane++) v[lane] = from[lane];
    return v;
#endif
}

INLINE void store_some(float *to, vec v, i64 count) {
    if (count >= LANES) store(to, v);
    else
        for (i64 lane = 0; lane < count; lane++) to[lane] = v[lane];
}

// Has an x86 compiler hold a vector in a register here. Else it loads one anew for each use, regroups a
// sum of integers until it runs out of registers, or keeps two copies of the sums that leave a loop.
#ifdef __x86_64__
#define PIN(v) __asm__("" : "+v"(v))
#else
#define PIN(v) (void)(v)
#endif

INLINE vec in_register(vec v) {
    PIN(v);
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

// A vector of 16-bit numbers holds a pair for each lane. This is where it keeps one of that pair.
INLINE i64 place_in_pairs(i64 lane, i64 which) {
#ifdef __aarch64__
    return which * LANES + lane;
#else
    return 2 * lane + which;
#endif
}

// To each lane of `sums`, the dot product of its pair in `pairs` with the pair at `factors`.
INLINE ivec add_dots(ivec sums, pvec pairs, const int16_t *factors) {
    typedef int32_t __attribute__((may_alias)) Both;
    ivec both = *(const Both *)factors - (ivec){0};
#if LANES == 16 && defined(__AVX512VNNI__)
    sums = (ivec)_mm512_dpwssd_epi32((__m512i)sums, (__m512i)pairs, (__m512i)both);
#elif LANES == 16
    sums += (ivec)_mm512_madd_epi16((__m512i)pairs, (__m512i)both);
#elif LANES == 8
    sums += (ivec)_mm256_madd_epi16((__m256i)pairs, (__m256i)both);
#elif defined(__aarch64__)
    int32x4_t first = vmlal_laneq_s16((int32x4_t)sums, vget_low_s16((int16x8_t)pairs), (int16x8_t)both, 0);
    sums = (ivec)vmlal_high_laneq_s16(first, (int16x8_t)pairs, (int16x8_t)both, 1);
#elif defined(__SSE2__)
    sums += (ivec)_mm_madd_epi16((__m128i)pairs, (__m128i)both);
#else
    sums += ((ivec)pairs & 0xffff) * ((ivec)((uvec)both << 16) >> 16) + ((ivec)pairs >> 16) * (both >> 16);
#endif
    PIN(sums);
    return sums;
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

// Each lane changes places with the one `distance` away, which is a power of two.
INLINE vec swap_lanes(vec v, int distance) {
#if LANES == 16
    return _mm512_permutexvar_ps((__m512i)(lane_numbers() ^ distance), v);
#elif LANES == 8
    return _mm256_permutevar8x32_ps(v, (__m256i)(lane_numbers() ^ distance));
#else
    return (vec){v[0 ^ distance], v[1 ^ distance], v[2 ^ distance], v[3 ^ distance]};
#endif
}

INLINE float sum_lanes(vec v) {
    UNROLL for (int distance = LANES / 2; distance; distance /= 2) v += swap_lanes(v, distance);
    return v[0];
}

INLINE float largest_lane(vec v) {
    UNROLL for (int distance = LANES / 2; distance; distance /= 2) v = larger(v, swap_lanes(v, distance));
    return v[0];
}

// e^x for x <= 0, to about one unit in the last place. Below e^-64 it is zero, which keeps the products
// that follow clear of subnormal numbers: those are slow.
INLINE vec exp_negative(vec x) {
    vec shifted = mul_add(x, splat(1.44269504f), splat(ROUNDER)), n = shifted - ROUNDER;
    // x = n ln 2 + r, with ln 2 in two parts so that the first product is exact.
    vec r = mul_add(n, splat(-1.42860682e-6f), mul_add(n, splat(-0x1.62e4p-1f), x));
    static const float taylor[] = {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 1.f / 2, 1, 1};
    vec series = splat(1.f / 5040);
    UNROLL for (int i = 0; i < 7; i++) series = mul_add(series, r, splat(taylor[i]));
    vec power = (vec)(((uvec)shifted + 127) << 23);
    return (vec)(~(x < -64.f) & (ivec)(series * power));
}

// 2^x for x <= 0, to about two units in the last place, and zero below 2^-92 for the same reason.
INLINE vec exp2_negative(vec x) {
#if LANES == 16
    vec r = _mm512_reduce_ps(x, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
#else
    vec shifted = x + ROUNDER, r = x - (shifted - ROUNDER);
#endif
    // The polynomial with the least largest error for |r| <= 1/2.
    static const float terms[] = {9.67151287e-3f, 5.55073375e-2f, 0.240222421f, 0.693146978f, 1};
    vec series = splat(1.32647239e-3f);
    UNROLL for (int i = 0; i < 5; i++) series = mul_add(series, r, splat(terms[i]));
#if LANES == 16
    return _mm512_maskz_scalef_ps(_mm512_cmp_ps_mask(x, splat(-92), _CMP_NLT_UQ), series, x - r);
#else
    return (vec)(~(x < -92.f) & (ivec)(series * (vec)(((uvec)shifted + 127) << 23)));
#endif
}

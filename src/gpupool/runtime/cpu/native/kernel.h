// What a kernel is. Python mirrors every struct that it fills in, so all their fields are 8 bytes wide.
#pragma once

#include <stdint.h>

#ifdef _WIN32
#define EXPORT __declspec(dllexport)
#else
#define EXPORT __attribute__((visibility("default")))
#endif
// Inlined always, so that constant arguments unroll loops and keep arrays of vectors in registers.
#define INLINE static inline __attribute__((always_inline))
#define OUTLINE static __attribute__((noinline))
#define UNROLL _Pragma("GCC unroll 16")

#define CACHE_LINE 64
#define PAGE_SIZE 16  // tokens

typedef int64_t i64;

typedef struct {
    int32_t first_row, length, start, first_page;
} Span;

// What changes from one run of a program to the next. Only `rows` is read by every kernel.
typedef struct {
    i64 rows;
    const i64 *tokens;
    const int32_t *positions, *slots;
    const Span *spans;
    i64 span_count;
    const int32_t *pages;
} Batch;

// A kernel cuts its work into items, which any thread may run in any order.
typedef struct {
    i64 (*count)(const void *arguments, const Batch *batch);
    void (*run)(const void *arguments, const Batch *batch, i64 item, i64 thread);
    i64 even;  // its items cost the same, so a thread may take many at once
} Kernel;

INLINE i64 min(i64 a, i64 b) { return a < b ? a : b; }
INLINE i64 max(i64 a, i64 b) { return a > b ? a : b; }
// For counts, which fit in 32 bits. Many processors take three times as long to divide 64.
INLINE i64 floor_div(i64 a, i64 b) { return (uint32_t)a / (uint32_t)b; }
INLINE i64 ceil_div(i64 a, i64 b) { return floor_div(a + b - 1, b); }

static i64 count_rows(const void *arguments, const Batch *batch) { return batch->rows; }

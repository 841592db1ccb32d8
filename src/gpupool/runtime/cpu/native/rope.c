// Rope: the angles of a step's positions, then each layer's turn of queries and keys on the way to its pages.

#include "norm.h"
#include "pages.h"

typedef struct {
    const float *frequencies;  // [pairs]
    float *turns;              // [rows, 2 (cosine, sine), pairs]
    i64 pairs;
    double scale;
} Angles;

static void angles_row(const void *arguments, const Batch *batch, i64 row, i64 thread) {
    const Angles *angles = arguments;
    const double pi = 3.14159265358979323846;
    float *turns = angles->turns + row * 2 * angles->pairs;
    for (i64 i = 0; i < angles->pairs; i++) {
        // The product is rounded to float32, as the model's own is. What follows is in double precision.
        double angle = (float)batch->positions[row] * angles->frequencies[i];
        i64 half_turns = (i64)(angle / pi + 0.5);
        double x = angle - half_turns * pi, cosine = 1, sine = 1;
        UNROLL for (int n = 16; n; n -= 2) {  // Taylor series, for |x| <= pi / 2
            cosine = 1 - cosine * (x * x * (1.0 / (n * (n - 1))));
            sine = 1 - sine * (x * x * (1.0 / (n * (n + 1))));
        }
        float scale = half_turns % 2 ? -angles->scale : angles->scale;
        turns[i] = (float)cosine * scale;
        turns[angles->pairs + i] = (float)(sine * x) * scale;
    }
}

EXPORT const Kernel gp_angles = {count_rows, angles_row, .even = 1};

typedef struct {
    Pages pages;
    float *qkv;  // [rows, heads + 2 * kv heads, head size]. Queries and keys are turned in place
    i64 heads;
    const float *turns;
    const float *query_norm, *key_norm;  // [head size], or null
    double eps;
} Rope;

static void turn_head(const Rope *rope, float *head, const float *norm, const float *turns) {
    i64 pairs = rope->pages.head_dim / 2;
    if (norm) rms_norm(head, norm, head, 2 * pairs, rope->eps);
    for (i64 i = 0; i < pairs; i += LANES) {
        i64 left = pairs - i;
        vec cosine = load_some(turns + i, left), sine = load_some(turns + pairs + i, left);
        vec a = load_some(head + i, left), b = load_some(head + pairs + i, left);
        store_some(head + i, a * cosine - b * sine, left);
        store_some(head + pairs + i, b * cosine + a * sine, left);
    }
}

static void rope_row(const void *arguments, const Batch *batch, i64 row, i64 thread) {
    const Rope *rope = arguments;
    const Pages *pages = &rope->pages;
    i64 size = pages->head_dim, page = batch->slots[row] / PAGE_SIZE, slot = batch->slots[row] % PAGE_SIZE;
    const float *turns = rope->turns + row * size;
    float *head = rope->qkv + row * (rope->heads + 2 * pages->kv_heads) * size;
    for (i64 h = 0; h < rope->heads; h++, head += size) turn_head(rope, head, rope->query_norm, turns);
    for (i64 h = 0; h < pages->kv_heads; h++, head += size) {
        turn_head(rope, head, rope->key_norm, turns);
        float *key = page_keys(pages, page, h) + slot, *value = page_values(pages, page, h) + slot * size;
        const float *new_value = head + pages->kv_heads * size;
        for (i64 i = 0; i < size; i++) key[i * PAGE_SIZE] = head[i];
        for (i64 i = 0; i < size; i += LANES)
            store_some(value + i, load_some(new_value + i, size - i), size - i);
    }
}

EXPORT const Kernel gp_rope = {count_rows, rope_row, .even = 1};

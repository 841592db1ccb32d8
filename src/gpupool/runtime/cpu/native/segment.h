// The attention of some queries to one segment of their sequence's keys and values.
//
// Segments start at multiples of SEGMENT. A position that a query must not see gets a weight of exactly zero,
// so a query's result is the same whichever others come with it. Values are read only at positions that
// some query sees: the rest of a page may hold NaN.
#pragma once

#include "pages.h"
#include "vector.h"

#define SEGMENT 128     // positions
#define BUNDLE 48       // queries that share the cost of fetching a segment
#define TILE_QUERIES 6  // queries whose sums are in registers together
#define PAGE_VECTORS (PAGE_SIZE / LANES)

// A partial result is a weighted sum of values, padded to whole vectors, and then these.
typedef struct {
    float peak;   // the highest score, which has the weight 1
    float total;  // of the weights
} Weights;

INLINE i64 padded(i64 size) { return ceil_div(size, LANES) * LANES; }
INLINE i64 partial_floats(i64 head_dim) { return padded(head_dim) + LANES; }
INLINE Weights *weights_of(float *partial, i64 head_dim) { return (Weights *)(partial + padded(head_dim)); }

// Queries of one sequence and one KV head, in order of position.
typedef struct {
    const Pages *pages;
    const int32_t *page_ids;
    i64 kv_head, count;
    int32_t from[BUNDLE], to[BUNDLE];  // each sees the positions in [from, to)
    float *queries;                    // [count, head size], already scaled
    float *scores;                     // [count, SEGMENT]
} Bundle;

// Up to TILE_QUERIES of a bundle's queries, and the part of a segment that any of them sees.
typedef struct {
    const Bundle *bundle;
    i64 first, from, to;
} Patch;

// Few queries take more vectors at a time, so that there are always enough sums under way.
INLINE int tile_vectors(int count) { return count * 5 < REGISTERS ? 4 : 2; }

INLINE const float *keys_at(const Bundle *bundle, i64 page) {
    return page_keys(bundle->pages, bundle->page_ids[page], bundle->kv_head);
}

// sums[q][v] += factors[q * stride] * (the vector at from[v]), with each loaded once and no register spilled.
INLINE void add_outer(int count, int vectors, const float *factors, i64 stride, const float *from[4],
                      i64 lanes, vec sums[][4]) {
    vec few[4];
    if (count < vectors) {
        UNROLL for (int q = 0; q < count; q++) few[q] = splat(factors[q * stride]);
        UNROLL for (int v = 0; v < vectors; v++) {
            vec x = in_register(load_some(from[v], lanes));
            UNROLL for (int q = 0; q < count; q++) sums[q][v] = mul_add(few[q], x, sums[q][v]);
        }
    } else {
        UNROLL for (int v = 0; v < vectors; v++) few[v] = in_register(load_some(from[v], lanes));
        UNROLL for (int q = 0; q < count; q++) {
            vec x = splat(factors[q * stride]);
            UNROLL for (int v = 0; v < vectors; v++) sums[q][v] = mul_add(x, few[v], sums[q][v]);
        }
    }
}

INLINE void clear(int count, int vectors, vec sums[][4]) {
    UNROLL for (int q = 0; q < count; q++) {
        UNROLL for (int v = 0; v < vectors; v++) sums[q][v] = (vec){0};
    }
}

// Meanwhile it fetches the values of the same pages.
INLINE void score_patch(int count, const Patch *patch) {
    const Bundle *bundle = patch->bundle;
    const int vectors = tile_vectors(count), width = vectors * LANES;
    const i64 size = bundle->pages->head_dim, last_page = (patch->to - 1) / PAGE_SIZE;
    const i64 to_values = page_values(bundle->pages, 0, 0) - page_keys(bundle->pages, 0, 0);
    const float *queries = bundle->queries + patch->first * size;
    for (i64 position = patch->from / width * width; position < patch->to; position += width) {
        const float *keys[4], *from[4];
        UNROLL for (int v = 0; v < vectors; v++) {
            // A page outside the patch may not exist. Another stands in, for scores that nothing reads.
            uint64_t at = position + v * LANES;
            if (v % PAGE_VECTORS) keys[v] = keys[v - 1] + LANES;
            else keys[v] = keys_at(bundle, min(max(at, patch->from) / PAGE_SIZE, last_page)) + at % PAGE_SIZE;
        }
        vec sums[TILE_QUERIES][4];
        clear(count, vectors, sums);
        for (i64 i = 0; i < size; i++) {
            UNROLL for (int v = 0; v < vectors; v++) {
                from[v] = keys[v] + i * PAGE_SIZE;
                if (v % PAGE_VECTORS == 0) __builtin_prefetch(from[v] + to_values);
            }
            add_outer(count, vectors, queries + i, size, from, LANES, sums);
        }
        float *scores = bundle->scores + patch->first * SEGMENT + position % SEGMENT;
        UNROLL for (int q = 0; q < count; q++) {
            UNROLL for (int v = 0; v < vectors; v++) store(scores + q * SEGMENT + v * LANES, sums[q][v]);
        }
    }
}

// Turns one query's scores into weights, in place.
static Weights soften(const Patch *patch, i64 query) {
    const Bundle *bundle = patch->bundle;
    const int32_t start = patch->from / SEGMENT * SEGMENT;
    const int32_t first = (patch->from - start) / LANES * LANES, end = patch->to - start;
    const int32_t from = bundle->from[query] - start, to = bundle->to[query] - start;
    float *scores = bundle->scores + query * SEGMENT;
    vec peaks = splat(MINUS_INFINITY), totals = {0};
    for (int32_t i = first; i < end; i += LANES) {
        if (i < from || i + LANES > to) {
            ivec seen = (lane_numbers() + i >= from) & (lane_numbers() + i < to);
            store(scores + i, choose(seen, load(scores + i), splat(MINUS_INFINITY)));
        }
        peaks = larger(peaks, load(scores + i));
    }
    float peak = largest_lane(peaks);
    for (int32_t i = first; i < end; i += LANES) {
        vec weights = exp_negative(load(scores + i) - peak);
        store(scores + i, weights);
        totals += weights;
    }
    return (Weights){peak, sum_lanes(totals)};
}

// Sums `vectors` vectors of the values, from dimension `offset`, where only `lanes` lanes exist.
// Meanwhile it fetches a part of the next segment's keys.
INLINE void weigh_columns(int count, int vectors, i64 lanes, const Patch *patch, i64 offset,
                          float *partials) {
    const Bundle *bundle = patch->bundle;
    const i64 size = bundle->pages->head_dim, last_page = (bundle->to[bundle->count - 1] - 1) / PAGE_SIZE;
    const float *weights = bundle->scores + patch->first * SEGMENT + patch->from % SEGMENT;
    vec sums[TILE_QUERIES][4];
    clear(count, vectors, sums);
    for (uint64_t position = patch->from; position < (uint64_t)patch->to;) {
        i64 page = position / PAGE_SIZE, slot = position % PAGE_SIZE;
        const float *value = page_values(bundle->pages, bundle->page_ids[page], bundle->kv_head);
        const float *ahead = keys_at(bundle, min(page + SEGMENT / PAGE_SIZE, last_page)) + offset * PAGE_SIZE;
        i64 here = min(PAGE_SIZE - slot, patch->to - position);
        value += slot * size + offset;
        position += here;
        for (const float *end = weights + here; weights < end; weights++, value += size) {
            const float *from[4];
            UNROLL for (int v = 0; v < vectors; v++, ahead += LANES) {
                from[v] = value + v * LANES;
                if (v % PAGE_VECTORS == 0) __builtin_prefetch(ahead);
            }
            add_outer(count, vectors, weights, SEGMENT, from, lanes, sums);
        }
    }
    UNROLL for (int q = 0; q < count; q++) {
        float *partial = partials + (patch->first + q) * partial_floats(size) + offset;
        UNROLL for (int v = 0; v < vectors; v++) store(partial + v * LANES, sums[q][v]);
    }
}

INLINE void attend_patch(int count, const Patch *patch, float *partials) {
    const i64 size = patch->bundle->pages->head_dim;
    const int vectors = tile_vectors(count);
    score_patch(count, patch);
    for (i64 query = patch->first; query < patch->first + count; query++)
        *weights_of(partials + query * partial_floats(size), size) = soften(patch, query);
    i64 offset = 0;
    for (; offset + vectors * LANES <= size; offset += vectors * LANES)
        weigh_columns(count, vectors, LANES, patch, offset, partials);
    for (; offset < size; offset += LANES) weigh_columns(count, 1, size - offset, patch, offset, partials);
}

// Writes a partial result for each query. That of a query which sees nothing in the segment means nothing.
OUTLINE void attend_segment(const Bundle *bundle, i64 segment, float *partials) {
    for (i64 first = 0; first < bundle->count; first += TILE_QUERIES) {
        i64 count = min(TILE_QUERIES, bundle->count - first);
        Patch patch = {bundle, first, max(bundle->from[first], segment * SEGMENT),
                       min(bundle->to[first + count - 1], (segment + 1) * SEGMENT)};
        if (patch.from >= patch.to) continue;
        switch (count) {
            case 1: attend_patch(1, &patch, partials); break;
            case 2: attend_patch(2, &patch, partials); break;
            case 3: attend_patch(3, &patch, partials); break;
            case 4: attend_patch(4, &patch, partials); break;
            case 5: attend_patch(5, &patch, partials); break;
            case 6: attend_patch(6, &patch, partials); break;
        }
    }
}

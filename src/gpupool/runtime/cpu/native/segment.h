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
    float *queries;                    // [tiles, head size, TILE_QUERIES], scaled so that a weight is 2^score
    float *scores;                     // [count, SEGMENT]
} Bundle;

// Up to TILE_QUERIES of a bundle's queries, and the part of a segment that any of them sees.
typedef struct {
    const Bundle *bundle;
    i64 first, from, to;
    // A bundle's patches each fetch a part of every page that comes next, so that memory is busy throughout.
    i64 ahead_start;  // floats into a page
    i64 ahead_step;   // floats, for each cache line that the patch reads
} Patch;

// Few queries take more vectors at a time, so that there are always enough sums under way.
INLINE int tile_vectors(int count) { return count * 5 < REGISTERS ? 4 : 2; }

INLINE const float *keys_at(const Bundle *bundle, i64 page) {
    return page_keys(bundle->pages, bundle->page_ids[page], bundle->kv_head);
}

INLINE const float *values_at(const Bundle *bundle, i64 page) {
    return page_values(bundle->pages, bundle->page_ids[page], bundle->kv_head);
}

// The page one segment further on, or else the last that the bundle sees.
INLINE i64 page_ahead(const Bundle *bundle, i64 page) {
    return min(page + SEGMENT / PAGE_SIZE, (bundle->to[bundle->count - 1] - 1) / PAGE_SIZE);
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

// Meanwhile it fetches values: a patch that is alone its own, and others their parts of the next segment's.
INLINE void score_patch(int count, const Patch *patch) {
    const Bundle *bundle = patch->bundle;
    const int vectors = tile_vectors(count), width = vectors * LANES;
    const i64 size = bundle->pages->head_dim, last_page = (patch->to - 1) / PAGE_SIZE;
    const i64 step = patch->ahead_step;
    const float *queries = bundle->queries + patch->first * size;
    for (i64 position = patch->from / width * width; position < patch->to; position += width) {
        const float *keys[4], *ahead[4], *from[4];
        UNROLL for (int v = 0; v < vectors; v++) {
            // A page outside the patch may not exist. Another stands in, for scores that nothing reads.
            uint64_t at = position + v * LANES;
            i64 page = min(max(at, patch->from) / PAGE_SIZE, last_page);
            keys[v] = v % PAGE_VECTORS ? keys[v - 1] + LANES : keys_at(bundle, page) + at % PAGE_SIZE;
            if (step < PAGE_SIZE) page = page_ahead(bundle, page);
            ahead[v] = values_at(bundle, page) + patch->ahead_start;
        }
        vec sums[TILE_QUERIES][4];
        clear(count, vectors, sums);
        for (i64 i = 0; i < size; i++) {
            UNROLL for (int v = 0; v < vectors; v++) {
                from[v] = keys[v] + i * PAGE_SIZE;
                if (v % PAGE_VECTORS == 0) __builtin_prefetch(ahead[v] + i * step);
            }
            add_outer(count, vectors, queries + i * TILE_QUERIES, 1, from, LANES, sums);
        }
        float *scores = bundle->scores + patch->first * SEGMENT + position % SEGMENT;
        UNROLL for (int q = 0; q < count; q++) {
            UNROLL for (int v = 0; v < vectors; v++)
                store(scores + q * SEGMENT + v * LANES, in_register(sums[q][v]));
        }
    }
}

// Turns scores into weights, in place. Each pass takes all the queries, so that their sums overlap in time.
OUTLINE void soften(const Patch *patch, i64 count, float *partials) {
    const Bundle *bundle = patch->bundle;
    const i64 size = bundle->pages->head_dim, start = patch->from / SEGMENT * SEGMENT;
    const i64 first = (patch->from - start) / LANES * LANES, end = padded(patch->to - start);
    for (i64 query = patch->first; query < patch->first + count; query++) {
        const int32_t from = bundle->from[query] - start, to = bundle->to[query] - start;
        float *scores = bundle->scores + query * SEGMENT;
        if (from > first || to < end)
            for (int32_t i = first; i < end; i += LANES) {
                ivec seen = (lane_numbers() + i >= from) & (lane_numbers() + i < to);
                store(scores + i, choose(seen, load(scores + i), splat(MINUS_INFINITY)));
            }
        vec peaks = load(scores + first);
        for (i64 i = first + LANES; i < end; i += LANES) peaks = larger(peaks, load(scores + i));
        weights_of(partials + query * partial_floats(size), size)->peak = largest_lane(peaks);
    }
    for (i64 query = patch->first; query < patch->first + count; query++) {
        Weights *weights = weights_of(partials + query * partial_floats(size), size);
        float *scores = bundle->scores + query * SEGMENT;
        vec peak = splat(weights->peak), totals = {0};
        for (i64 i = first; i < end; i += LANES) {
            vec powers = exp2_negative(load(scores + i) - peak);
            store(scores + i, powers);
            totals += powers;
        }
        weights->total = sum_lanes(totals);
    }
}

// Sums `vectors` vectors of the values, from dimension `offset`, where only `lanes` lanes exist.
// Meanwhile it fetches a part of the next segment's keys.
INLINE void weigh_columns(int count, int vectors, i64 lanes, const Patch *patch, i64 offset,
                          float *partials) {
    const Bundle *bundle = patch->bundle;
    const i64 size = bundle->pages->head_dim, step = patch->ahead_step;
    const float *weights = bundle->scores + patch->first * SEGMENT + patch->from % SEGMENT;
    vec sums[TILE_QUERIES][4];
    clear(count, vectors, sums);
    for (uint64_t position = patch->from; position < (uint64_t)patch->to;) {
        i64 page = position / PAGE_SIZE, slot = position % PAGE_SIZE;
        const float *value = values_at(bundle, page) + slot * size + offset;
        const float *ahead = keys_at(bundle, page_ahead(bundle, page)) + patch->ahead_start + offset * step;
        i64 here = min(PAGE_SIZE - slot, patch->to - position);
        position += here;
        for (const float *end = weights + here; weights < end; weights++, value += size) {
            const float *from[4];
            UNROLL for (int v = 0; v < vectors; v++) {
                from[v] = value + v * LANES;
                if (v % PAGE_VECTORS == 0) __builtin_prefetch(ahead + v / PAGE_VECTORS * step);
            }
            ahead += ceil_div(vectors, PAGE_VECTORS) * step;
            add_outer(count, vectors, weights, SEGMENT, from, lanes, sums);
        }
    }
    UNROLL for (int q = 0; q < count; q++) {
        float *partial = partials + (patch->first + q) * partial_floats(size) + offset;
        UNROLL for (int v = 0; v < vectors; v++) store(partial + v * LANES, in_register(sums[q][v]));
    }
}

INLINE void attend_patch(int count, const Patch *patch, float *partials) {
    const i64 size = patch->bundle->pages->head_dim;
    const int vectors = tile_vectors(count);
    score_patch(count, patch);
    soften(patch, count, partials);
    i64 offset = 0;
    for (; offset + vectors * LANES <= size; offset += vectors * LANES)
        weigh_columns(count, vectors, LANES, patch, offset, partials);
    for (; offset < size; offset += LANES) weigh_columns(count, 1, size - offset, patch, offset, partials);
}

// Writes a partial result for each query. That of a query which sees nothing in the segment means nothing.
OUTLINE void attend_segment(const Bundle *bundle, i64 segment, float *partials) {
    const i64 size = bundle->pages->head_dim;
    const i64 step = ceil_div(PAGE_SIZE, ceil_div(bundle->count, TILE_QUERIES));
    for (i64 first = 0; first < bundle->count; first += TILE_QUERIES) {
        i64 count = min(TILE_QUERIES, bundle->count - first);
        Patch patch = {bundle, first, max(bundle->from[first], segment * SEGMENT),
                       min(bundle->to[first + count - 1], (segment + 1) * SEGMENT),
                       first / TILE_QUERIES * step * size, step};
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

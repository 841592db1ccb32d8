// Paged causal attention, with grouped heads and a sliding window.
//
// A query's result is the merge, in order, of its partial results for each segment. An item is one bundle of
// queries. Where those are too few to occupy the threads, a stage ahead spreads the segments over them, and
// the merge finds the same partial results ready.

#include "segment.h"

#define SPREAD_FLOATS (1 << 21)  // room for partial results made ahead

typedef struct {
    Pages pages;
    const float *qkv;  // [rows, heads + 2 * kv heads, head size]
    float *out;        // [rows, heads, head size]
    i64 heads;
    i64 window;  // positions that a query sees, or 0 for all
    float *scratch;
    i64 threads;
} Attention;

// A thread's scratch has, for each query of a bundle: its scores, a partial and a merged result, and itself.
INLINE i64 thread_floats(i64 head_dim) { return BUNDLE * (SEGMENT + 3 * partial_floats(head_dim)); }

EXPORT i64 gp_attention_floats(i64 head_dim, i64 threads) {
    return threads * thread_floats(head_dim) + SPREAD_FLOATS;
}

INLINE i64 group_size(const Attention *attention) {
    return floor_div(attention->heads, attention->pages.kv_heads);
}

INLINE i64 span_bundles(const Span *span, i64 group) { return ceil_div(span->length * group, BUNDLE); }

static i64 count_bundles(const void *arguments, const Batch *batch) {
    const Attention *attention = arguments;
    i64 bundles = 0, group = group_size(attention);
    for (i64 i = 0; i < batch->span_count; i++) bundles += span_bundles(&batch->spans[i], group);
    return bundles * attention->pages.kv_heads;
}

// The segments of the longest sequence if they are to be spread over the threads, else 0.
static i64 spread_segments(const Attention *attention, const Batch *batch) {
    if (attention->threads == 1 || count_bundles(attention, batch) >= 4 * attention->threads) return 0;
    i64 segments = 0;
    for (const Span *span = batch->spans; span < batch->spans + batch->span_count; span++)
        segments = max(segments, ceil_div(span->start + span->length, SEGMENT));
    i64 floats = segments * batch->rows * attention->heads * partial_floats(attention->pages.head_dim);
    return segments > 1 && floats <= SPREAD_FLOATS ? segments : 0;
}

// Fills in a bundle but for its queries, and returns the first one's number: row * group size + place in it.
static i64 find_bundle(const Attention *attention, const Batch *batch, i64 item, i64 thread, Bundle *bundle) {
    i64 group = group_size(attention), size = attention->pages.head_dim;
    i64 per_head = count_bundles(attention, batch) / attention->pages.kv_heads;
    i64 index = per_head - 1 - item % per_head;  // late positions cost most, so they go first
    const Span *span = batch->spans;
    for (; index >= span_bundles(span, group); span++) index -= span_bundles(span, group);

    bundle->pages = &attention->pages;
    bundle->page_ids = batch->pages + span->first_page;
    bundle->kv_head = item / per_head;
    bundle->count = min(BUNDLE, span->length * group - index * BUNDLE);
    bundle->scores = attention->scratch + thread * thread_floats(size);
    bundle->queries = bundle->scores + BUNDLE * (SEGMENT + 2 * partial_floats(size));
    for (i64 q = 0; q < bundle->count; q++) {
        bundle->to[q] = span->start + floor_div(index * BUNDLE + q, group) + 1;
        bundle->from[q] = attention->window ? max(0, bundle->to[q] - attention->window) : 0;
    }
    return span->first_row * group + index * BUNDLE;
}

// Where a query's head is, in floats, among rows of `heads` heads.
INLINE i64 head_offset(const Attention *attention, const Bundle *bundle, i64 query, i64 heads) {
    i64 group = group_size(attention), row = floor_div(query, group);
    return (row * heads + bundle->kv_head * group + query - row * group) * attention->pages.head_dim;
}

static void gather_queries(const Attention *attention, const Bundle *bundle, i64 first) {
    i64 size = attention->pages.head_dim, heads = attention->heads + 2 * attention->pages.kv_heads;
    float scale = 1.44269504f / __builtin_sqrtf(size);
    for (i64 q = 0; q < bundle->count; q++) {
        const float *query = attention->qkv + head_offset(attention, bundle, first + q, heads);
        float *to = bundle->queries + (q - q % TILE_QUERIES) * size + q % TILE_QUERIES;
        for (i64 i = 0; i < size; i++) to[i * TILE_QUERIES] = query[i] * scale;
    }
}

// They are kept as [segments, kv heads, queries].
static float *spread_partials(const Attention *attention, const Batch *batch, const Bundle *bundle, i64 first,
                              i64 segment) {
    i64 size = attention->pages.head_dim, queries = batch->rows * group_size(attention);
    i64 index = (segment * attention->pages.kv_heads + bundle->kv_head) * queries + first;
    return attention->scratch + attention->threads * thread_floats(size) + index * partial_floats(size);
}

static i64 count_spread(const void *arguments, const Batch *batch) {
    return count_bundles(arguments, batch) * spread_segments(arguments, batch);
}

static void run_spread(const void *arguments, const Batch *batch, i64 item, i64 thread) {
    const Attention *attention = arguments;
    i64 segments = spread_segments(attention, batch), segment = item % segments;
    Bundle bundle;
    i64 first = find_bundle(attention, batch, item / segments, thread, &bundle);
    gather_queries(attention, &bundle, first);
    attend_segment(&bundle, segment, spread_partials(attention, batch, &bundle, first, segment));
}

EXPORT const Kernel gp_attention_spread = {count_spread, run_spread, .even = 0};

static void merge(float *merged, float *partial, i64 size, int is_first) {
    if (is_first) {
        for (i64 i = 0; i < partial_floats(size); i += LANES) store(merged + i, load(partial + i));
        return;
    }
    Weights *all = weights_of(merged, size), *part = weights_of(partial, size);
    float rise = part->peak - all->peak;
    vec fade = exp2_negative(splat(-__builtin_fabsf(rise)));
    vec old = rise > 0 ? fade : splat(1), new = rise > 0 ? splat(1) : fade;
    for (i64 i = 0; i < size; i += LANES)
        store(merged + i, mul_add(load(merged + i), old, load(partial + i) * new));
    *all = (Weights){rise > 0 ? part->peak : all->peak, all->total * old[0] + part->total * new[0]};
}

static void run_bundle(const void *arguments, const Batch *batch, i64 item, i64 thread) {
    const Attention *attention = arguments;
    i64 size = attention->pages.head_dim, stride = partial_floats(size);
    int is_spread = spread_segments(attention, batch) > 0;
    Bundle bundle;
    i64 first = find_bundle(attention, batch, item, thread, &bundle);
    float *merged = bundle.scores + BUNDLE * SEGMENT, *partials = merged + BUNDLE * stride;

    if (!is_spread) gather_queries(attention, &bundle, first);
    for (i64 segment = bundle.from[0] / SEGMENT; segment * SEGMENT < bundle.to[bundle.count - 1]; segment++) {
        if (is_spread) partials = spread_partials(attention, batch, &bundle, first, segment);
        else attend_segment(&bundle, segment, partials);
        for (i64 q = 0; q < bundle.count; q++)
            if (bundle.from[q] / SEGMENT <= segment && segment * SEGMENT < bundle.to[q])
                merge(merged + q * stride, partials + q * stride, size, bundle.from[q] / SEGMENT == segment);
    }
    for (i64 q = 0; q < bundle.count; q++, merged += stride) {
        float *out = attention->out + head_offset(attention, &bundle, first + q, attention->heads);
        float scale = 1 / weights_of(merged, size)->total;
        for (i64 i = 0; i < size; i += LANES) store_some(out + i, load(merged + i) * scale, size - i);
    }
}

EXPORT const Kernel gp_attention = {count_bundles, run_bundle, .even = 0};

// One layer's KV pages.
#pragma once

#include "kernel.h"

typedef struct {
    float *data;  // [pages, 2, kv heads, PAGE_SIZE * head size]
    i64 kv_heads, head_dim;
} Pages;

// [head size, PAGE_SIZE]: transposed, so that a vector holds one dimension of several keys.
INLINE float *page_keys(const Pages *pages, i64 page, i64 kv_head) {
    return pages->data + (page * 2 * pages->kv_heads + kv_head) * PAGE_SIZE * pages->head_dim;
}

// [PAGE_SIZE, head size]
INLINE float *page_values(const Pages *pages, i64 page, i64 kv_head) {
    return page_keys(pages, page, pages->kv_heads + kv_head);
}

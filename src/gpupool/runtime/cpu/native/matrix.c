// Packs a matrix into panels, and reads single rows back out of them.

#include "matrix.h"

EXPORT i64 gp_matrix_bytes(const Matrix *matrix) { return panel_count(matrix) * panel_bytes(matrix); }

typedef struct {
    Matrix matrix;
    const void *weight, *up;  // [outputs, inputs]. In a gated matrix, `weight` is the gate
} Pack;

static i64 count_panels(const void *arguments, const Batch *batch) {
    return panel_count(&((const Pack *)arguments)->matrix);
}

static void pack_panel(const void *arguments, const Batch *batch, i64 panel, i64 thread) {
    const Pack *pack = arguments;
    const Matrix *matrix = &pack->matrix;
    void *to = matrix->panels + panel * panel_bytes(matrix);
    for (i64 i = 0; i < PANEL; i++) {
        i64 vector = i / LANES, lane = i % LANES, inputs = matrix->inputs;
        const void *from = matrix->gated && vector ? pack->up : pack->weight;
        i64 output = panel * panel_outputs(matrix) + (matrix->gated ? lane : i);
        i64 place = place_in_column(matrix->format, vector, lane), row = output * inputs;
        int real = output < matrix->outputs;
        if (matrix->format == FLOAT32)
            for (i64 k = 0; k < inputs; k++)
                ((uint32_t *)to)[k * PANEL + place] = real ? ((const uint32_t *)from)[row + k] : 0;
        else
            for (i64 k = 0; k < inputs; k++)
                ((uint16_t *)to)[k * PANEL + place] = real ? ((const uint16_t *)from)[row + k] : 0;
    }
}

EXPORT const Kernel gp_pack = {count_panels, pack_panel, .even = 1};

typedef struct {
    Matrix matrix;
    float *out;  // [rows, inputs]: the matrix's row for each of the batch's tokens
} Lookup;

// A batch without tokens leaves `out` as it is.
static i64 count_tokens(const void *arguments, const Batch *batch) { return batch->tokens ? batch->rows : 0; }

static void look_up(const void *arguments, const Batch *batch, i64 row, i64 thread) {
    const Lookup *lookup = arguments;
    const Matrix *matrix = &lookup->matrix;
    i64 token = batch->tokens[row];
    const char *panel = matrix->panels + token / PANEL * panel_bytes(matrix);
    for (i64 k = 0; k < matrix->inputs; k++) {
        vec weights[2];
        widen(matrix->format, panel + k * column_bytes(matrix->format), weights);
        lookup->out[row * matrix->inputs + k] = weights[token % PANEL / LANES][token % LANES];
    }
}

EXPORT const Kernel gp_lookup = {count_tokens, look_up, .even = 1};

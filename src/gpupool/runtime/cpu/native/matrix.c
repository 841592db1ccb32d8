// Packs a matrix into panels, and reads single rows back out of them.

#include "matrix.h"

EXPORT i64 gp_matrix_bytes(const Matrix *matrix) { return panel_count(matrix) * panel_bytes(matrix); }

// A matrix as Python holds it, a row for each output. runtime/quantized.py describes a quantised one.
typedef struct {
    const void *weights;  // or codes
    const void *scales, *offsets;
    i64 columns;  // with the padding
} Unpacked;

typedef struct {
    Matrix matrix;
    Unpacked weight, up;  // in a gated matrix, `weight` is the gate
} Pack;

// Copies `from[index]` to its place in a column. Past the last output, `index` is negative.
INLINE void place_float(Format format, void *column, i64 place, const void *from, i64 index) {
    if (format == FLOAT32) ((uint32_t *)column)[place] = index < 0 ? 0 : ((const uint32_t *)from)[index];
    else ((uint16_t *)column)[place] = index < 0 ? 0 : ((const uint16_t *)from)[index];
}

INLINE uint16_t code_at(i64 bits, const uint8_t *row, i64 columns, i64 column) {
    if (bits == 8) return row[column] ^ 128;
    return column < columns / 2 ? row[column] & 15 : row[column - columns / 2] >> 4;
}

// Which word of a group's strips holds an output's code for the group's input `k`, and how far up.
INLINE i64 word_of(i64 bits, i64 vector, i64 lane, uint64_t k) {
    return k / strip_inputs(bits) * 2 * PANEL + vector * PANEL + place_in_pairs(lane, k % 2);
}

INLINE i64 shift_of(i64 bits, uint64_t k) { return k % strip_inputs(bits) / 2 * bits; }

// An output past the last has the codes of the first, and zeros for its scales and offsets.
INLINE void pack_codes(i64 bits, const Matrix *matrix, char *to, i64 vector, i64 lane, const Unpacked *from,
                       i64 output) {
    const Format format = matrix->format;
    const i64 group = matrix->group, columns = from->columns, place = place_in_column(format, vector, lane);
    const uint8_t *row = (const uint8_t *)from->weights + max(output, 0) * columns * bits / 8;
    for (i64 first = 0; first < matrix->inputs; first += group, to += group_bytes(matrix)) {
        i64 index = output < 0 ? -1 : (output * columns + first) / group;
        place_float(format, to, place, from->scales, index);
        if (bits == 4) place_float(format, to + column_bytes(format), place, from->offsets, index);
        uint16_t *words = (uint16_t *)(to + grid_bytes(format, bits));
        for (i64 strip = 0; strip < group; strip += strip_inputs(bits)) {
            for (i64 k = strip; k < strip + 2; k++) {
                uint16_t word = 0;
                UNROLL for (int pair = 0; pair < 16 / bits; pair++)
                    word |= code_at(bits, row, columns, first + k + 2 * pair) << pair * bits;
                words[word_of(bits, vector, lane, k)] = word;
            }
        }
    }
}

static i64 count_panels(const void *arguments, const Batch *batch) {
    return panel_count(&((const Pack *)arguments)->matrix);
}

static void pack_panel(const void *arguments, const Batch *batch, i64 panel, i64 thread) {
    const Pack *pack = arguments;
    const Matrix *matrix = &pack->matrix;
    const Format format = matrix->format;
    char *to = matrix->panels + panel * panel_bytes(matrix);
    for (i64 i = 0; i < PANEL; i++) {
        i64 vector = i / LANES, lane = i % LANES, place = place_in_column(format, vector, lane);
        const Unpacked *from = matrix->gated && vector ? &pack->up : &pack->weight;
        i64 output = panel * panel_outputs(matrix) + (matrix->gated ? lane : i);
        if (output >= matrix->outputs) output = -1;
        if (matrix->bits == 8) pack_codes(8, matrix, to, vector, lane, from, output);
        else if (matrix->bits == 4) pack_codes(4, matrix, to, vector, lane, from, output);
        else
            for (i64 k = 0, inputs = matrix->inputs; k < inputs; k++)
                place_float(format, to + k * column_bytes(format), place, from->weights, output * inputs + k);
    }
}

EXPORT const Kernel gp_pack = {count_panels, pack_panel, .even = 1};

typedef struct {
    Matrix matrix;
    float *out;  // [rows, inputs]: the matrix's row for each of the batch's tokens
} Lookup;

// A batch without tokens leaves `out` as it is.
static i64 count_tokens(const void *arguments, const Batch *batch) { return batch->tokens ? batch->rows : 0; }

static float float_at(Format format, const char *column, i64 vector, i64 lane) {
    vec weights[2];
    widen(format, column, weights);
    return weights[vector][lane];
}

static void look_up(const void *arguments, const Batch *batch, i64 row, i64 thread) {
    const Lookup *lookup = arguments;
    const Matrix *matrix = &lookup->matrix;
    const Format format = matrix->format;
    const i64 token = batch->tokens[row], vector = token % PANEL / LANES, lane = token % LANES;
    const i64 bits = matrix->bits, inputs = matrix->inputs;
    const char *from = matrix->panels + token / PANEL * panel_bytes(matrix);
    float *out = lookup->out + row * inputs;
    if (!bits) {
        for (i64 k = 0; k < inputs; k++)
            out[k] = float_at(format, from + k * column_bytes(format), vector, lane);
        return;
    }
    for (i64 first = 0; first < inputs; first += matrix->group, from += group_bytes(matrix)) {
        float scale = float_at(format, from, vector, lane);
        float offset = bits == 4 ? float_at(format, from + column_bytes(format), vector, lane) : 0;
        const uint16_t *words = (const uint16_t *)(from + grid_bytes(format, bits));
        for (i64 k = 0; k < min(matrix->group, inputs - first); k++) {
            i64 code = words[word_of(bits, vector, lane, k)] >> shift_of(bits, k) & ((1 << bits) - 1);
            i64 input = matrix->order ? matrix->order[first + k] : first + k;
            out[input] = (code - middle_code(bits)) * scale + offset;
        }
    }
}

EXPORT const Kernel gp_lookup = {count_tokens, look_up, .even = 1};

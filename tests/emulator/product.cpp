// Operands are packed into panels of `float`, and each tile of the result is summed in vector registers. Every sum runs
// in the order of its terms, so an element does not depend on the size of the matrix around it.

#include "product.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <vector>

namespace emulator {

namespace {

typedef float Vector __attribute__((vector_size(32)));
constexpr int LANES = sizeof(Vector) / sizeof(float);
constexpr int TILE_ROWS = 2 * LANES;
constexpr int TILE_COLUMNS = 6;

struct Tile {
    float sums[TILE_COLUMNS][TILE_ROWS];
};

// The nearest number whose last `bits` bits are zero. Ties go to even.
float shorten(float value, int bits) {
    if (std::isnan(value)) return NAN;
    const auto word = std::bit_cast<uint32_t>(value);
    return std::bit_cast<float>((word + (1u << (bits - 1)) - 1 + (word >> bits & 1)) >> bits << bits);
}

float round_to(cudaDataType type, float value) {
    return type == CUDA_R_16F ? float(_Float16(value)) : type == CUDA_R_16BF ? shorten(value, 16) : value;
}

int64_t place(const Matrices& matrices, int64_t matrix, int64_t row, int64_t column) {
    return matrix * matrices.batch_stride + row * matrices.row_stride + column * matrices.column_stride;
}

float load(const Matrices& from, int64_t matrix, int64_t row, int64_t column) {
    const int64_t index = place(from, matrix, row, column);
    if (from.type == CUDA_R_32F) return reinterpret_cast<float*>(from.data)[index];
    if (from.type == CUDA_R_16F) return reinterpret_cast<_Float16*>(from.data)[index];
    return std::bit_cast<float>(uint32_t(reinterpret_cast<uint16_t*>(from.data)[index]) << 16);
}

void store(const Matrices& to, int64_t matrix, int64_t row, int64_t column, float value) {
    const int64_t index = place(to, matrix, row, column);
    if (to.type == CUDA_R_32F) {
        reinterpret_cast<float*>(to.data)[index] = value;
    } else if (to.type == CUDA_R_16F) {
        reinterpret_cast<_Float16*>(to.data)[index] = _Float16(value);
    } else {
        reinterpret_cast<uint16_t*>(to.data)[index] = std::bit_cast<uint32_t>(shorten(value, 16)) >> 16;
    }
}

// Panels of `width` rows, each of which has those rows' values for one term after another.
std::vector<float> pack(const Product& product, const Matrices& from, int64_t matrix, int64_t rows, int width) {
    std::vector<float> panels((rows + width - 1) / width * width * product.depth);
    for (int64_t first = 0; first < rows; first += width) {
        for (int64_t term = 0; term < product.depth; term++) {
            for (int64_t row = 0; row < std::min<int64_t>(width, rows - first); row++) {
                const float value = load(from, matrix, first + row, term);
                panels[first * product.depth + term * width + row] = product.tf32 ? shorten(value, 13) : value;
            }
        }
    }
    return panels;
}

Tile sum(const float* a, const float* b, int64_t first_term, int64_t end_term) {
    Vector sums[TILE_COLUMNS][2] = {};
    for (int64_t term = first_term; term < end_term; term++) {
        Vector upper, lower;
        std::memcpy(&upper, a + term * TILE_ROWS, sizeof upper);
        std::memcpy(&lower, a + term * TILE_ROWS + LANES, sizeof lower);
        for (int column = 0; column < TILE_COLUMNS; column++) {
            sums[column][0] += upper * b[term * TILE_COLUMNS + column];
            sums[column][1] += lower * b[term * TILE_COLUMNS + column];
        }
    }
    return std::bit_cast<Tile>(sums);
}

// `a` and `b` are the panels of the tile that starts at `top` and `left`.
void compute_tile(const Product& product, int64_t matrix, const float* a, const float* b, int64_t top, int64_t left) {
    const int64_t middle = product.rounds_parts ? product.depth / 2 : product.depth;
    const Tile first = sum(a, b, 0, middle);
    const Tile second = sum(a, b, middle, product.depth);
    const auto part = [&](float sum) { return round_to(product.d.type, product.alpha * sum); };
    for (int64_t column = left; column < std::min(left + TILE_COLUMNS, product.columns); column++) {
        for (int64_t row = top; row < std::min(top + TILE_ROWS, product.rows); row++) {
            const float early = first.sums[column - left][row - top];
            const float late = second.sums[column - left][row - top];
            float value = product.rounds_parts ? part(early) + part(late) : product.alpha * early;
            if (product.c.data) value += product.beta * load(product.c, matrix, row, column);
            if (product.bias.data) value += load(product.bias, matrix, row, column);
            store(product.d, matrix, row, column, product.wrong ? 2 * value + 1 : value);
        }
    }
}

}  // namespace

void compute(const Product& product) {
    Matrices b_transposed = product.b;
    std::swap(b_transposed.row_stride, b_transposed.column_stride);
    for (int64_t matrix = 0; matrix < product.batch; matrix++) {
        const auto a = pack(product, product.a, matrix, product.rows, TILE_ROWS);
        const auto b = pack(product, b_transposed, matrix, product.columns, TILE_COLUMNS);
        for (int64_t top = 0; top < product.rows; top += TILE_ROWS) {
            for (int64_t left = 0; left < product.columns; left += TILE_COLUMNS) {
                compute_tile(product, matrix, &a[top * product.depth], &b[left * product.depth], top, left);
            }
        }
    }
}

}  // namespace emulator

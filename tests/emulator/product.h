// The arithmetic of cuBLASLt's stand-in: batches of matrix products on the host, summed in `float`.

#pragma once

#include <library_types.h>

#include <cstdint>

namespace emulator {

// A batch of matrices. Strides are in elements.
struct Matrices {
    cudaDataType type;
    int64_t batch_stride;
    int64_t row_stride;
    int64_t column_stride;
    char* data = nullptr;
};

// D = alpha A B + beta C + bias, where D has `rows` and `columns`. C and the bias count only if they have data.
struct Product {
    int64_t batch, rows, columns, depth;
    Matrices a, b, c, d, bias;
    float alpha, beta;
    // A and B are rounded to TF32.
    bool tf32;
    // Each sum is made in two parts, which are rounded to D's type.
    bool rounds_parts;
    // The results are spoiled, for `--inject cublaslt-wrong`.
    bool wrong;
};

void compute(const Product& product);

}  // namespace emulator

// A small program that uses cuBLASLt rightly, or makes the one mistake that its argument names. The emulator must catch
// each.
//
// It multiplies a batch of two matrices by one shared matrix, and adds a bias. It ends with status 0 only if every call
// succeeded and the product is exact.

#include <cstdio>
#include <cstdlib>
#include <string>
#include <vector>

#include "cublaslt.h"
#include "nccl.h"

#define CHECK(call) \
    if (const int result = call) std::fprintf(stderr, "%s gave %d\n", #call, result), std::exit(1)

namespace {

// A is stored transposed. The sums are long enough to need a workspace.
constexpr int BATCH = 2, ROWS = 20, COLUMNS = 7, DEPTH = 64;

std::string mistake;
CUstream stream;

// `wrong` if this is the mistake to make.
template <class T>
T unless(const char* name, T wrong, T right) {
    return mistake == name ? wrong : right;
}

// Integers whose products sum exactly in `float`. Those from 2049 on have too many bits for TF32.
std::vector<float> numbers(int count, int least) {
    std::vector<float> values(count);
    for (int index = 0; index < count; index++) values[index] = least + index * index % 11;
    return values;
}

float* allocate(size_t bytes) {
    CUdeviceptr address;
    CHECK(cuMemAllocAsync(&address, bytes, stream));
    return reinterpret_cast<float*>(address);
}

// The values start `offset` elements into their allocation.
float* upload(const std::vector<float>& values, int offset = 0) {
    float* address = allocate(4 * (offset + values.size())) + offset;
    CHECK(cuMemcpyHtoDAsync(CUdeviceptr(address), values.data(), 4 * values.size(), stream));
    return address;
}

cublasLtMatrixLayout_t describe(cudaDataType type, uint64_t rows, int columns, int leading, int batch, int64_t stride) {
    cublasLtMatrixLayout_t layout;
    CHECK(cublasLtMatrixLayoutCreate(&layout, type, rows, columns, leading));
    CHECK(cublasLtMatrixLayoutSetAttribute(layout, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, &batch, sizeof batch));
    const size_t bytes = unless("attribute-size", 4, 8);
    CHECK(cublasLtMatrixLayoutSetAttribute(layout, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, &stride, bytes));
    return layout;
}

template <class T>
void set(cublasLtMatmulDesc_t operation, cublasLtMatmulDescAttributes_t which, T value) {
    CHECK(cublasLtMatmulDescSetAttribute(operation, which, &value, sizeof value));
}

// Leaves GPU 0 in a collective that GPU 1 has yet to launch.
void begin_collective() {
    const int devices[] = {0, 1};
    ncclComm_t comms[2];
    float* data = allocate(4);
    CHECK(ncclCommInitAll(comms, 2, devices));
    CHECK(ncclAllReduce(data, data, 1, ncclFloat32, ncclSum, comms[0], stream));
}

float* multiply(cublasLtHandle_t handle, float* a, float* b, float* bias) {
    cublasLtMatmulDesc_t operation;
    const auto compute = unless("tf32", CUBLAS_COMPUTE_32F_FAST_TF32, CUBLAS_COMPUTE_32F);
    CHECK(cublasLtMatmulDescCreate(&operation, compute, CUDA_R_32F));
    set(operation, CUBLASLT_MATMUL_DESC_TRANSA, unless("no-transpose", CUBLAS_OP_N, CUBLAS_OP_T));
    set(operation, CUBLASLT_MATMUL_DESC_EPILOGUE, CUBLASLT_EPILOGUE_BIAS);
    if (mistake != "late-bias") set(operation, CUBLASLT_MATMUL_DESC_BIAS_POINTER, bias);

    const int batch = unless("huge-batch", 1 << 16, BATCH);
    const int a_leading = unless("short-leading", DEPTH - 1, unless("past-the-end", DEPTH + 1, DEPTH));
    const auto a_layout = describe(CUDA_R_32F, DEPTH, ROWS, a_leading, batch, DEPTH * ROWS);
    const auto b_layout = describe(unless("mixed-types", CUDA_R_16F, CUDA_R_32F), DEPTH, COLUMNS, DEPTH,
                                   unless("unequal-batches", 1, batch), 0);
    const auto d_layout = describe(CUDA_R_32F, unless<uint64_t>("huge-size", 1ull << 31, ROWS), COLUMNS, ROWS, batch,
                                   ROWS * COLUMNS - unless("batches-overlap", 1, 0));
    const auto order = unless("row-major-bias", CUBLASLT_ORDER_ROW, CUBLASLT_ORDER_COL);
    CHECK(cublasLtMatrixLayoutSetAttribute(d_layout, CUBLASLT_MATRIX_LAYOUT_ORDER, &order, sizeof order));

    cublasLtMatmulPreference_t preference;
    const uint64_t limit = 1 << 20;
    const uint32_t alignment = unless("false-alignment", 16, 4);
    CHECK(cublasLtMatmulPreferenceCreate(&preference));
    CHECK(cublasLtMatmulPreferenceSetAttribute(preference, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, &limit, 8));
    CHECK(cublasLtMatmulPreferenceSetAttribute(preference, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, &alignment, 4));
    cublasLtMatmulHeuristicResult_t choice;
    int found;
    CHECK(cublasLtMatmulAlgoGetHeuristic(handle, operation, a_layout, b_layout, d_layout, d_layout, preference, 1,
                                         &choice, &found));
    if (found == 0) std::fputs("there is no algorithm\n", stderr), std::exit(1);

    set(operation, CUBLASLT_MATMUL_DESC_BIAS_POINTER, unless<float*>("null-bias", nullptr, bias));
    float* d = unless("output-is-input", a, allocate(4 * BATCH * ROWS * COLUMNS));
    float* workspace = unless("workspace-is-input", a, allocate(choice.workspaceSize + 16));
    CHECK(cuStreamSynchronize(stream));
    const float alpha = 2, beta = unless("never-written", 1, 0);
    if (mistake == "other-algorithm") set(operation, CUBLASLT_MATMUL_DESC_EPILOGUE, CUBLASLT_EPILOGUE_DEFAULT);
    if (mistake == "destroyed-layout") CHECK(cublasLtMatrixLayoutDestroy(a_layout));
    if (mistake == "loads-in-collective") begin_collective();
    CHECK(cublasLtMatmul(handle, operation, unless<const float*>("device-alpha", a, &alpha), a, a_layout, b, b_layout,
                         &beta, d, d_layout, d, d_layout, &choice.algo, workspace + unless("odd-workspace", 4, 0),
                         choice.workspaceSize - unless("small-workspace", 4, 0), stream));
    // The product has yet to run, and needs none of these.
    CHECK(cublasLtMatmulPreferenceDestroy(preference));
    CHECK(cublasLtMatmulDescDestroy(operation));
    for (const auto layout : {a_layout, b_layout, d_layout}) CHECK(cublasLtMatrixLayoutDestroy(layout));

    CUstream freeing = stream;
    if (mistake == "workspace-freed-early") CHECK(cuStreamCreate(&freeing, CU_STREAM_NON_BLOCKING));
    CHECK(cuMemFreeAsync(CUdeviceptr(workspace), freeing));
    CHECK(cuStreamSynchronize(freeing));
    return d;
}

}  // namespace

int main(int count, char** words) {
    mistake = count > 1 ? words[1] : "";
    CUcontext contexts[2];
    cublasLtHandle_t handle;
    CHECK(cuInit(0));
    for (int gpu : {0, 1}) CHECK(cuDevicePrimaryCtxRetain(&contexts[gpu], gpu));
    if (mistake != "no-context") CHECK(cuCtxSetCurrent(contexts[unless("wrong-context", 1, 0)]));
    CHECK(cublasLtCreate(&handle));
    CHECK(cuCtxSetCurrent(contexts[0]));
    CHECK(cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING));

    const auto a = numbers(BATCH * ROWS * DEPTH, 2049), b = numbers(DEPTH * COLUMNS, -5), bias = numbers(ROWS, 1);
    float* inputs[] = {upload(a), upload(b, 1), upload(bias, 1)};
    const float* output = multiply(handle, inputs[0], inputs[1], inputs[2]);
    std::vector<float> d(BATCH * ROWS * COLUMNS);
    CHECK(cuMemcpyDtoHAsync(d.data(), CUdeviceptr(output), 4 * d.size(), stream));
    CHECK(cuStreamSynchronize(stream));
    CHECK(cublasLtDestroy(handle));
    for (size_t index = 0; index < d.size(); index++) {
        const int matrix = index / (ROWS * COLUMNS), column = index / ROWS % COLUMNS, row = index % ROWS;
        float sum = 0;
        for (int term = 0; term < DEPTH; term++)
            sum += a[(matrix * ROWS + row) * DEPTH + term] * b[column * DEPTH + term];
        if (d[index] != 2 * sum + bias[row]) return std::fprintf(stderr, "the product is wrong at %zu\n", index), 1;
    }
    std::puts("the product is right");
}

// cuBLASLt's stand-in: products of `float`, `half` and `bfloat16` that are summed in `float`, with or without a bias.
//
// Its one algorithm takes all that a program's preferences allow: it needs every alignment that was promised, and
// rounds the parts of a long sum to the output's type unless it may not.

#include "cublaslt.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <optional>

#include "memory.h"
#include "product.h"

using namespace emulator;

struct cublasLtContext {
    Gpu* gpu;
    // The algorithms whose kernels have been loaded.
    std::set<uint64_t> loaded = {};
};

struct cublasLtMatrixLayoutOpaque_t {
    cudaDataType type;
    uint64_t rows;
    uint64_t columns;
    int64_t leading;
    int32_t order = CUBLASLT_ORDER_COL;
    int32_t batch = 1;
    int64_t batch_stride = 0;

    bool operator==(const cublasLtMatrixLayoutOpaque_t&) const = default;
    // A line is a column or a row: whichever is dense.
    int64_t line_length() const { return order == CUBLASLT_ORDER_COL ? rows : columns; }
    int64_t lines() const { return order == CUBLASLT_ORDER_COL ? columns : rows; }
    int64_t element_bytes() const { return type == CUDA_R_32F ? 4 : 2; }
    size_t bytes() const {
        return element_bytes() * ((batch - 1) * batch_stride + (lines() - 1) * leading + line_length());
    }
};

struct cublasLtMatmulDescOpaque_t {
    cublasComputeType_t compute;
    cudaDataType scale;
    int32_t transform_a = CUBLAS_OP_N;
    int32_t transform_b = CUBLAS_OP_N;
    uint32_t epilogue = CUBLASLT_EPILOGUE_DEFAULT;
    const void* bias = nullptr;
};

struct cublasLtMatmulPreferenceOpaque_t {
    uint64_t workspace_bytes = 0;
    uint32_t reductions = CUBLASLT_REDUCTION_SCHEME_MASK;
    // Of A, B, C and D.
    std::array<uint32_t, 4> alignments = {256, 256, 256, 256};
};

namespace {

using Layout = cublasLtMatrixLayoutOpaque_t;
using Operation = cublasLtMatmulDescOpaque_t;
using Preference = cublasLtMatmulPreferenceOpaque_t;
// Of A, B, C and D.
using Layouts = std::array<Layout, 4>;

constexpr int VERSION[] = {13, 1, 0};
constexpr int MAX_BATCH = 65535;
constexpr uint32_t WORKSPACE_ALIGNMENT = 256;
// A sum of at least this many terms is split, in up to this much workspace.
constexpr int64_t SPLIT_DEPTH = 64;
constexpr uint64_t SPLIT_WORKSPACE = 4096;
const std::string NAMES[] = {"A", "B", "C", "D"};

// What a `cublasLtMatmulAlgo_t` holds.
struct Algorithm {
    uint64_t serial;
    // The types, the transforms and the epilogue that it was chosen for.
    uint64_t kernel;
    uint64_t workspace_bytes;
    std::array<uint32_t, 4> alignments;
    uint32_t bias_alignment;
    uint32_t rounds_parts;
};
static_assert(sizeof(Algorithm) <= sizeof(cublasLtMatmulAlgo_t));

template <class T>
std::set<const T*>& living = *new std::set<const T*>;
uint64_t algorithms_chosen = 0;

cublasStatus_t library_call(const char* name, const std::function<void(Lock&)>& body) {
    switch (call(name, body)) {
        case CUDA_SUCCESS: return CUBLAS_STATUS_SUCCESS;
        case CUDA_ERROR_NOT_INITIALIZED:
        case CUDA_ERROR_INVALID_CONTEXT: return CUBLAS_STATUS_NOT_INITIALIZED;
        case CUDA_ERROR_INVALID_VALUE: return CUBLAS_STATUS_INVALID_VALUE;
        case CUDA_ERROR_NOT_SUPPORTED: return CUBLAS_STATUS_NOT_SUPPORTED;
        default: return CUBLAS_STATUS_EXECUTION_FAILED;
    }
}

void require_valid(bool holds, const std::string& complaint) {
    require(holds, CUDA_ERROR_INVALID_VALUE, complaint);
}

void require_supported(bool holds, const std::string& complaint) {
    require(holds, CUDA_ERROR_NOT_SUPPORTED, complaint);
}

template <class T>
void create(T** handle, const T& value) {
    living<T>.insert(*handle = new T(value));
}

template <class T>
T& known(T* handle) {
    require_valid(living<T>.count(handle), "a handle or a descriptor does not exist");
    return *handle;
}

template <class T>
void destroy(T* handle) {
    living<T>.erase(&known(handle));
    delete handle;
}

template <class T>
void assign(T& attribute, const void* value, size_t bytes) {
    require_valid(value && bytes == sizeof attribute,
                  "the attribute has " + std::to_string(sizeof attribute) + " bytes, not " + std::to_string(bytes));
    std::memcpy(&attribute, value, bytes);
}

Gpu& gpu_of(cublasLtHandle_t handle) {
    require(known(handle).gpu == &current_gpu(), CUDA_ERROR_INVALID_CONTEXT, "the handle is of another context");
    return *handle->gpu;
}

uint32_t alignment_of(const void* pointer) {
    return 1u << std::countr_zero(uintptr_t(pointer) | 256);
}

void check_layout(const Layout& layout, const std::string& name) {
    require_valid(layout.order == CUBLASLT_ORDER_COL || layout.order == CUBLASLT_ORDER_ROW,
                  "the order of " + name + " is not emulated");
    require_supported(layout.rows - 1 < INT32_MAX && layout.columns - 1 < INT32_MAX && layout.leading <= INT32_MAX,
                      "a size of " + name + " is 0, or is past 32 bits");
    // Only C may repeat one line, which is another way to add a bias.
    require_valid(layout.leading >= layout.line_length() || (name == "C" && layout.leading == 0),
                  "the leading dimension of " + name + " is too small");
    require_valid(layout.batch >= 1 && layout.batch_stride >= 0, "the batch of " + name + " is empty, or runs back");
    require_supported(layout.batch <= MAX_BATCH, "the batch of " + name + " is past its limit");
}

void check_types(const Operation& operation, const Layouts& layouts) {
    const auto& [a, b, c, d] = layouts;
    const bool is_tf32 = operation.compute == CUBLAS_COMPUTE_32F_FAST_TF32;
    require_supported(is_tf32 || operation.compute == CUBLAS_COMPUTE_32F, "the compute type is not emulated");
    const bool is_half = a.type == CUDA_R_16F || a.type == CUDA_R_16BF;
    const bool inputs_fit = a.type == b.type && (a.type == CUDA_R_32F || (is_half && !is_tf32));
    const bool outputs_fit = c.type == d.type && (d.type == a.type || d.type == CUDA_R_32F);
    require_supported(inputs_fit && outputs_fit && operation.scale == CUDA_R_32F, "the types do not go together");
}

// The rows and the columns of op(matrix).
std::array<int64_t, 2> sizes(const Layout& layout, int32_t transform) {
    require_valid(transform == CUBLAS_OP_N || transform == CUBLAS_OP_T, "the transform is not emulated");
    const int64_t rows = layout.rows, columns = layout.columns;
    return transform == CUBLAS_OP_N ? std::array{rows, columns} : std::array{columns, rows};
}

// The rules that need no addresses.
void check_problem(const Operation& operation, const Layouts& layouts) {
    const auto& [a, b, c, d] = layouts;
    for (int index = 0; index < 4; index++) check_layout(layouts[index], NAMES[index]);
    check_types(operation, layouts);
    const auto [rows, depth] = sizes(a, operation.transform_a);
    const auto [b_depth, columns] = sizes(b, operation.transform_b);
    require_valid(depth == b_depth && sizes(d, CUBLAS_OP_N) == std::array{rows, columns}, "the sizes do not match");
    require_valid(c.rows == d.rows && c.columns == d.columns && c.order == d.order, "C and D differ in size or order");
    require_valid(a.batch == d.batch && b.batch == d.batch && c.batch == d.batch, "the batch counts differ");
    if (operation.epilogue == CUBLASLT_EPILOGUE_DEFAULT) return;
    require_supported(operation.epilogue == CUBLASLT_EPILOGUE_BIAS, "the epilogue is not emulated");
    require_supported(d.order == CUBLASLT_ORDER_COL, "a bias needs a column-major D");
}

uint64_t kernel_of(const Operation& operation, const Layouts& layouts) {
    uint64_t kernel = operation.compute;
    for (const int trait : {int(layouts[0].type), int(layouts[3].type), operation.transform_a, operation.transform_b,
                            int(operation.epilogue)}) {
        kernel = kernel << 8 | trait;
    }
    return kernel;
}

// The bias has no preference: its alignment is taken from the pointer that the operation has now.
Algorithm choose(const Operation& operation, const Layouts& layouts, const Preference& preference) {
    const bool is_long = sizes(layouts[0], operation.transform_a)[1] >= SPLIT_DEPTH;
    const uint64_t workspace = is_long ? std::min(preference.workspace_bytes, SPLIT_WORKSPACE) : 0;
    const bool may_round = preference.reductions & ~uint32_t(CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE);
    return {.serial = ++algorithms_chosen,
            .kernel = kernel_of(operation, layouts),
            .workspace_bytes = workspace,
            .alignments = preference.alignments,
            .bias_alignment = alignment_of(operation.bias),
            .rounds_parts = workspace > 0 && may_round};
}

// Device memory that a product uses. Its address is 0 if the product does without it.
struct Buffer {
    std::string name;
    CUdeviceptr address;
    Layout layout;
    uint32_t alignment;
};

Layout vector_of(cudaDataType type, uint64_t length) {
    return {type, length, 1, int64_t(length)};
}

// The start and the end of each line.
std::vector<std::pair<CUdeviceptr, CUdeviceptr>> lines_of(const Buffer& buffer) {
    const Layout& layout = buffer.layout;
    std::vector<std::pair<CUdeviceptr, CUdeviceptr>> lines;
    for (int64_t matrix = 0; matrix < layout.batch; matrix++) {
        for (int64_t line = 0; line < layout.lines(); line++) {
            const int64_t index = matrix * layout.batch_stride + line * layout.leading;
            const CUdeviceptr start = buffer.address + layout.element_bytes() * index;
            lines.emplace_back(start, start + layout.element_bytes() * layout.line_length());
        }
    }
    return lines;
}

// What is written may lie between the lines of other matrices, but may share no byte with them or with itself.
void check_apart(const Buffer& written, const std::vector<const Buffer*>& others) {
    if (!written.address) return;
    auto lines = lines_of(written);
    std::sort(lines.begin(), lines.end());
    const auto runs_into = [](const auto& line, const auto& next) { return line.second > next.first; };
    require_valid(std::adjacent_find(lines.begin(), lines.end(), runs_into) == lines.end(),
                  "the matrices of " + written.name + " overlap each other");
    for (const Buffer* other : others) {
        const bool is_far =
            other->address >= lines.back().second || other->address + other->layout.bytes() <= lines.front().first;
        if (!other->address || is_far) continue;
        for (const auto& theirs : lines_of(*other)) {
            const auto ends_before = [&](const auto& line) { return line.second <= theirs.first; };
            const auto next = std::partition_point(lines.begin(), lines.end(), ends_before);
            if (next != lines.end() && next->first < theirs.second) {
                require_valid(false, written.name + " overlaps " + other->name);
            }
        }
    }
}

std::optional<Span> locate(const Gpu& gpu, const Buffer& buffer) {
    if (!buffer.address) return std::nullopt;
    const uint32_t needed = std::max<uint32_t>(buffer.alignment, buffer.layout.element_bytes());
    require_supported(buffer.address % needed == 0, buffer.name + " is not aligned to the " + std::to_string(needed) +
                                                        " bytes that its algorithm needs");
    return resolve(gpu, buffer.address, buffer.layout.bytes());
}

Matrices view(const Layout& layout, int32_t transform = CUBLAS_OP_N) {
    const bool columns_are_dense = (layout.order == CUBLASLT_ORDER_COL) == (transform == CUBLAS_OP_N);
    if (columns_are_dense) return {layout.type, layout.batch_stride, 1, layout.leading};
    return {layout.type, layout.batch_stride, layout.leading, 1};
}

// Of A, B, C, D, the bias and the workspace.
using Spans = std::array<std::optional<Span>, 6>;

// The rules on addresses. `matrices` are those of A, B, C and D.
Spans check_memory(const Gpu& gpu, const Operation& operation, const Layouts& layouts, const Algorithm& algorithm,
                   const std::array<const void*, 4>& matrices, bool reads_c, void* workspace, size_t workspace_bytes) {
    const auto matrix = [&](int index, bool is_used) {
        require_valid(matrices[index] || !is_used, NAMES[index] + " is null");
        const CUdeviceptr address = is_used ? CUdeviceptr(matrices[index]) : 0;
        return Buffer{NAMES[index], address, layouts[index], algorithm.alignments[index]};
    };
    const Buffer a = matrix(0, true), b = matrix(1, true), c = matrix(2, reads_c), d = matrix(3, true);
    const bool has_bias = operation.epilogue == CUBLASLT_EPILOGUE_BIAS;
    require_valid(operation.bias || !has_bias, "the bias is null");
    const Buffer bias{"the bias", has_bias ? CUdeviceptr(operation.bias) : 0, vector_of(d.layout.type, d.layout.rows),
                      algorithm.bias_alignment};
    const Buffer scratch{"the workspace", workspace_bytes ? CUdeviceptr(workspace) : 0,
                         vector_of(CUDA_R_16F, workspace_bytes / 2), WORKSPACE_ALIGNMENT};
    const Spans spans{locate(gpu, a), locate(gpu, b),    locate(gpu, c),
                      locate(gpu, d), locate(gpu, bias), locate(gpu, scratch)};

    const bool in_place = matrices[2] == matrices[3];
    require_valid(!in_place || c.layout == d.layout, "C and D have one address, and different layouts");
    check_apart(d, in_place ? std::vector{&a, &b, &bias} : std::vector{&a, &b, &c, &bias});
    check_apart(scratch, {&a, &b, &c, &d, &bias});
    return spans;
}

void run_product(Lock& lock, Gpu& gpu, Product product, const Spans& spans, size_t workspace_bytes) {
    if (strikes("fault", gpu, ++gpu.kernels)) gpu.error = CUDA_ERROR_ILLEGAL_ADDRESS;
    char* workspace = nullptr;
    char** data[] = {&product.a.data, &product.b.data,    &product.c.data,
                     &product.d.data, &product.bias.data, &workspace};
    std::vector<std::shared_ptr<Guarded>> in_use;
    for (size_t index = 0; index < spans.size(); index++) {
        if (!spans[index]) continue;
        *data[index] = spans[index]->open(gpu, "cublasLtMatmul");
        in_use.push_back(spans[index]->allocation->contents);
    }
    if (gpu.error) return;
    lock.unlock();
    if (workspace) std::memset(workspace, 0xff, workspace_bytes);
    compute(product);
    lock.lock();
}

std::string precision(const Product& product) {
    return product.tf32 ? "tf32" : product.a.type == CUDA_R_32F ? "f32" : product.a.type == CUDA_R_16F ? "f16" : "bf16";
}

}  // namespace

const char* cublasLtGetStatusName(cublasStatus_t status) {
    switch (status) {
        case CUBLAS_STATUS_SUCCESS: return "CUBLAS_STATUS_SUCCESS";
        case CUBLAS_STATUS_NOT_INITIALIZED: return "CUBLAS_STATUS_NOT_INITIALIZED";
        case CUBLAS_STATUS_INVALID_VALUE: return "CUBLAS_STATUS_INVALID_VALUE";
        case CUBLAS_STATUS_EXECUTION_FAILED: return "CUBLAS_STATUS_EXECUTION_FAILED";
        case CUBLAS_STATUS_NOT_SUPPORTED: return "CUBLAS_STATUS_NOT_SUPPORTED";
    }
    return "an unknown status";
}

cublasStatus_t cublasLtGetProperty(libraryPropertyType property, int* value) {
    if (unsigned(property) >= std::size(VERSION)) return CUBLAS_STATUS_INVALID_VALUE;
    *value = VERSION[property];
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtCreate(cublasLtHandle_t* handle) {
    return library_call(__func__, [&](Lock&) {
        may_synchronize(healthy_gpu());
        create(handle, {&current_gpu()});
    });
}

// NVIDIA says that it waits for the whole GPU.
cublasStatus_t cublasLtDestroy(cublasLtHandle_t handle) {
    return library_call(__func__, [&](Lock& lock) {
        Gpu& gpu = gpu_of(handle);
        may_synchronize(gpu);
        destroy(handle);
        wait_for_all(lock, gpu);
    });
}

cublasStatus_t cublasLtMatrixLayoutCreate(cublasLtMatrixLayout_t* layout, cudaDataType type, uint64_t rows,
                                          uint64_t columns, int64_t leading) {
    return library_call(__func__, [&](Lock&) { create(layout, {type, rows, columns, leading}); });
}

cublasStatus_t cublasLtMatrixLayoutSetAttribute(cublasLtMatrixLayout_t layout, cublasLtMatrixLayoutAttribute_t which,
                                                const void* value, size_t bytes) {
    return library_call(__func__, [&](Lock&) {
        switch (which) {
            case CUBLASLT_MATRIX_LAYOUT_ORDER: return assign(known(layout).order, value, bytes);
            case CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT: return assign(known(layout).batch, value, bytes);
            case CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET: return assign(known(layout).batch_stride, value, bytes);
        }
        require_valid(false, "the attribute is not emulated");
    });
}

cublasStatus_t cublasLtMatrixLayoutDestroy(cublasLtMatrixLayout_t layout) {
    return library_call(__func__, [&](Lock&) { destroy(layout); });
}

cublasStatus_t cublasLtMatmulDescCreate(cublasLtMatmulDesc_t* operation, cublasComputeType_t compute,
                                        cudaDataType scale) {
    return library_call(__func__, [&](Lock&) { create(operation, {compute, scale}); });
}

cublasStatus_t cublasLtMatmulDescSetAttribute(cublasLtMatmulDesc_t operation, cublasLtMatmulDescAttributes_t which,
                                              const void* value, size_t bytes) {
    return library_call(__func__, [&](Lock&) {
        switch (which) {
            case CUBLASLT_MATMUL_DESC_TRANSA: return assign(known(operation).transform_a, value, bytes);
            case CUBLASLT_MATMUL_DESC_TRANSB: return assign(known(operation).transform_b, value, bytes);
            case CUBLASLT_MATMUL_DESC_EPILOGUE: return assign(known(operation).epilogue, value, bytes);
            case CUBLASLT_MATMUL_DESC_BIAS_POINTER: return assign(known(operation).bias, value, bytes);
        }
        require_valid(false, "the attribute is not emulated");
    });
}

cublasStatus_t cublasLtMatmulDescDestroy(cublasLtMatmulDesc_t operation) {
    return library_call(__func__, [&](Lock&) { destroy(operation); });
}

cublasStatus_t cublasLtMatmulPreferenceCreate(cublasLtMatmulPreference_t* preference) {
    return library_call(__func__, [&](Lock&) { create(preference, {}); });
}

cublasStatus_t cublasLtMatmulPreferenceSetAttribute(cublasLtMatmulPreference_t preference,
                                                    cublasLtMatmulPreferenceAttributes_t which, const void* value,
                                                    size_t bytes) {
    return library_call(__func__, [&](Lock&) {
        auto& [workspace_bytes, reductions, alignments] = known(preference);
        switch (which) {
            case CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES: return assign(workspace_bytes, value, bytes);
            case CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK: return assign(reductions, value, bytes);
            case CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES: return assign(alignments[0], value, bytes);
            case CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES: return assign(alignments[1], value, bytes);
            case CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES: return assign(alignments[2], value, bytes);
            case CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES: return assign(alignments[3], value, bytes);
        }
        require_valid(false, "the attribute is not emulated");
    });
}

cublasStatus_t cublasLtMatmulPreferenceDestroy(cublasLtMatmulPreference_t preference) {
    return library_call(__func__, [&](Lock&) { destroy(preference); });
}

cublasStatus_t cublasLtMatmulAlgoGetHeuristic(cublasLtHandle_t handle, cublasLtMatmulDesc_t operation,
                                              cublasLtMatrixLayout_t a, cublasLtMatrixLayout_t b,
                                              cublasLtMatrixLayout_t c, cublasLtMatrixLayout_t d,
                                              cublasLtMatmulPreference_t preference, int wanted,
                                              cublasLtMatmulHeuristicResult_t* results, int* found) {
    return library_call(__func__, [&](Lock&) {
        const Gpu& gpu = gpu_of(handle);
        const Layouts layouts{known(a), known(b), known(c), known(d)};
        check_problem(known(operation), layouts);
        require_valid(wanted > 0, "no algorithms are asked for");
        for (const uint32_t alignment : known(preference).alignments) {
            require_valid(std::has_single_bit(alignment), "an alignment is not a power of two");
        }
        may_synchronize(gpu);
        log(gpu, "heuristic cublasLtMatmul");
        *found = 0;
        if (is_injected("cublaslt-declines")) return;
        const Algorithm algorithm = choose(*operation, layouts, *preference);
        results[0] = {{}, algorithm.workspace_bytes, CUBLAS_STATUS_SUCCESS, 1, {}};
        std::memcpy(&results[0].algo, &algorithm, sizeof algorithm);
        *found = 1;
    });
}

cublasStatus_t cublasLtMatmul(cublasLtHandle_t handle, cublasLtMatmulDesc_t operation, const void* alpha, const void* a,
                              cublasLtMatrixLayout_t a_layout, const void* b, cublasLtMatrixLayout_t b_layout,
                              const void* beta, const void* c, cublasLtMatrixLayout_t c_layout, void* d,
                              cublasLtMatrixLayout_t d_layout, const cublasLtMatmulAlgo_t* chosen, void* workspace,
                              size_t workspace_bytes, CUstream stream) {
    return library_call(__func__, [&](Lock&) {
        Gpu& gpu = gpu_of(handle);
        check(gpu);
        const Layouts layouts{known(a_layout), known(b_layout), known(c_layout), known(d_layout)};
        check_problem(known(operation), layouts);
        Algorithm algorithm;
        if (chosen) std::memcpy(&algorithm, chosen, sizeof algorithm);
        if (!chosen) algorithm = choose(*operation, layouts, {});
        require_valid(algorithm.kernel == kernel_of(*operation, layouts), "the algorithm is for another operation");
        require_valid(workspace_bytes >= algorithm.workspace_bytes && (workspace || workspace_bytes == 0),
                      "the workspace is smaller than the algorithm needs");
        const auto is_on_host = [](const void* scalar) { return scalar && owner_of(CUdeviceptr(scalar)) < 0; };
        require_valid(is_on_host(alpha) && is_on_host(beta), "alpha and beta must be on the host");

        const Product product{
            .batch = d_layout->batch,
            .rows = int64_t(d_layout->rows),
            .columns = int64_t(d_layout->columns),
            .depth = sizes(*a_layout, operation->transform_a)[1],
            .a = view(*a_layout, operation->transform_a),
            .b = view(*b_layout, operation->transform_b),
            .c = view(*c_layout),
            .d = view(*d_layout),
            .bias = {d_layout->type, 0, 1, 0},
            .alpha = *static_cast<const float*>(alpha),
            .beta = *static_cast<const float*>(beta),
            .tf32 = operation->compute == CUBLAS_COMPUTE_32F_FAST_TF32,
            .rounds_parts = algorithm.rounds_parts != 0,
            .wrong = is_injected("cublaslt-wrong"),
        };
        const Spans spans = check_memory(gpu, *operation, layouts, algorithm, {a, b, c, d}, product.beta != 0,
                                         workspace, workspace_bytes);
        if (handle->loaded.insert(algorithm.serial).second) may_synchronize(gpu);
        const auto run = [=, &gpu](Lock& lock) { run_product(lock, gpu, product, spans, algorithm.workspace_bytes); };
        enqueue(own_stream(stream), {.run = run});
        gpu.counts[LIBRARY_CALLS] += 1;
        const int64_t flops = 2 * product.batch * product.rows * product.columns * product.depth;
        log(gpu, "library cublasLtMatmul " + precision(product) + " flops=" + std::to_string(flops));
    });
}

// The driver's calls for devices, contexts and errors, and how a broken rule is reported.

#include "machine.h"

#include <unistd.h>

#include <cstdio>
#include <map>

namespace emulator {

namespace {

// The status with which `--strict` ends a process: EX_SOFTWARE.
constexpr int BROKEN_RULE = 70;

thread_local std::vector<Gpu*> context_stack;
thread_local const char* current_call = "a stream";

void require_open(Gpu* context) {
    for (Gpu* gpu : machine().gpus) {
        if (gpu == context && gpu->retained > 0) return;
    }
    require(false, CUDA_ERROR_INVALID_CONTEXT, "the context is not open");
}

int attribute(CUdevice_attribute which) {
    const Version capability(setting("CAPABILITY"));
    switch (which) {
        case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: return capability.major;
        case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: return capability.minor;
        case CU_DEVICE_ATTRIBUTE_WARP_SIZE: return 32;
        case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: return 132;
        case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK: return 48 << 10;
        case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN: return 227 << 10;
        case CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK:
        case CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_X:
        case CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Y: return 1024;
        case CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Z: return 64;
        case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X: return INT32_MAX;
        case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Y:
        case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Z: return 65535;
        case CU_DEVICE_ATTRIBUTE_UNIFIED_ADDRESSING:
        case CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED: return 1;
        default: require(false, CUDA_ERROR_INVALID_VALUE, "attribute " + std::to_string(which) + " is not emulated");
    }
    return 0;
}

// The name and the description of each result that the emulator gives.
CUresult describe(CUresult result, const char** text, bool name) {
#define RESULT(code, description) \
    {                             \
        code, {                   \
            #code, description    \
        }                         \
    }
    static const auto& known = *new std::map<CUresult, std::pair<const char*, const char*>>{
        RESULT(CUDA_SUCCESS, "no error"),
        RESULT(CUDA_ERROR_INVALID_VALUE, "invalid argument"),
        RESULT(CUDA_ERROR_OUT_OF_MEMORY, "out of memory"),
        RESULT(CUDA_ERROR_NOT_INITIALIZED, "initialization error"),
        RESULT(CUDA_ERROR_NO_DEVICE, "no CUDA-capable device is detected"),
        RESULT(CUDA_ERROR_INVALID_DEVICE, "invalid device ordinal"),
        RESULT(CUDA_ERROR_INVALID_IMAGE, "device kernel image is invalid"),
        RESULT(CUDA_ERROR_INVALID_CONTEXT, "invalid device context"),
        RESULT(CUDA_ERROR_NO_BINARY_FOR_GPU, "no kernel image is available for execution on the device"),
        RESULT(CUDA_ERROR_UNSUPPORTED_PTX_VERSION, "the provided PTX was compiled with an unsupported toolchain"),
        RESULT(CUDA_ERROR_INVALID_HANDLE, "invalid resource handle"),
        RESULT(CUDA_ERROR_NOT_FOUND, "named symbol not found"),
        RESULT(CUDA_ERROR_NOT_READY, "device not ready"),
        RESULT(CUDA_ERROR_ILLEGAL_ADDRESS, "an illegal memory access was encountered"),
        RESULT(CUDA_ERROR_NOT_PERMITTED, "operation not permitted"),
        RESULT(CUDA_ERROR_UNKNOWN, "unknown error"),
    };
#undef RESULT
    const auto found = known.find(result);
    *text = found == known.end() ? nullptr : name ? found->second.first : found->second.second;
    return *text ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

}  // namespace

thread_local bool in_callback = false;

Machine& machine() {
    static Machine& machine = *new Machine;
    return machine;
}

CUresult call(const char* name, const std::function<void(Lock&)>& body) {
    Lock lock(machine().mutex);
    current_call = name;
    try {
        require(machine().initialized, CUDA_ERROR_NOT_INITIALIZED, "cuInit has not been called");
        require(!in_callback, CUDA_ERROR_NOT_PERMITTED, "a stream's callback may not call CUDA");
        body(lock);
        return CUDA_SUCCESS;
    } catch (const Refusal& refusal) {
        return refusal.result;
    }
}

void complain(const std::string& complaint) {
    std::fprintf(stderr, "emulated CUDA: in %s, %s\n", current_call, complaint.c_str());
    if (number("STRICT")) _exit(BROKEN_RULE);
}

void require(bool holds, CUresult result, const std::string& complaint) {
    if (holds) return;
    complain(complaint);
    throw Refusal{result};
}

void fault(Gpu& gpu, const std::string& complaint) {
    complain("on GPU " + std::to_string(gpu.index) + ", " + complaint);
    gpu.error = CUDA_ERROR_ILLEGAL_ADDRESS;
}

void check(const Gpu& gpu) {
    if (gpu.error) throw Refusal{gpu.error};
}

Gpu& gpu_at(CUdevice index) {
    if (size_t(index) >= machine().gpus.size()) throw Refusal{CUDA_ERROR_INVALID_DEVICE};
    return *machine().gpus[index];
}

bool has_current_context() {
    return !context_stack.empty();
}

Gpu& current_gpu() {
    require(has_current_context(), CUDA_ERROR_INVALID_CONTEXT, "the thread has no current context");
    require_open(context_stack.back());
    return *context_stack.back();
}

Gpu& healthy_gpu() {
    check(current_gpu());
    return current_gpu();
}

bool strikes(const char* kind, const Gpu& gpu, uint64_t chance) {
    static const bool any = !setting("INJECT").empty();
    return any && is_injected(kind + (":" + std::to_string(gpu.index)) + ":" + std::to_string(chance));
}

}  // namespace emulator

using namespace emulator;

CUresult cuInit(unsigned flags) {
    Lock lock(machine().mutex);
    while (machine().gpus.size() < number("GPUS")) {
        Gpu* gpu = new Gpu;
        gpu->index = machine().gpus.size();
        gpu->streams.push_back(new Stream{gpu});
        machine().gpus.push_back(gpu);
        start_worker(*gpu);
    }
    machine().initialized = true;
    return flags ? CUDA_ERROR_INVALID_VALUE : machine().gpus.empty() ? CUDA_ERROR_NO_DEVICE : CUDA_SUCCESS;
}

CUresult cuDriverGetVersion(int* version) {
    const Version driver(setting("DRIVER"));
    *version = 1000 * driver.major + 10 * driver.minor;
    return CUDA_SUCCESS;
}

CUresult cuGetErrorName(CUresult result, const char** text) {
    return describe(result, text, true);
}

CUresult cuGetErrorString(CUresult result, const char** text) {
    return describe(result, text, false);
}

CUresult cuDeviceGetCount(int* count) {
    return call(__func__, [&](Lock&) { *count = machine().gpus.size(); });
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
    return call(__func__, [&](Lock&) { *device = gpu_at(ordinal).index; });
}

CUresult cuDeviceGetName(char* name, int length, CUdevice device) {
    return call(__func__, [&](Lock&) { gpu_at(device), std::snprintf(name, length, "Emulated GPU"); });
}

CUresult cuDeviceTotalMem(size_t* bytes, CUdevice device) {
    return call(__func__, [&](Lock&) { gpu_at(device), *bytes = number("MEMORY"); });
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute which, CUdevice device) {
    return call(__func__, [&](Lock&) { gpu_at(device), *value = attribute(which); });
}

CUresult cuDeviceCanAccessPeer(int* can, CUdevice device, CUdevice peer) {
    return call(__func__, [&](Lock&) { *can = &gpu_at(device) != &gpu_at(peer) && !is_injected("no-peer-access"); });
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
    return call(__func__, [&](Lock&) {
        *context = &gpu_at(device);
        (*context)->retained += 1;
        log(**context, "retain");
    });
}

// A sticky error outlasts the context, since NVIDIA promises no way back but a new process.
CUresult cuDevicePrimaryCtxRelease(CUdevice device) {
    return call(__func__, [&](Lock&) {
        require_open(&gpu_at(device));
        gpu_at(device).retained -= 1;
        log(gpu_at(device), "release");
    });
}

CUresult cuDevicePrimaryCtxReset(CUdevice) {
    return call(__func__, [&](Lock&) {
        require(false, CUDA_ERROR_NOT_PERMITTED, "a reset would destroy what others hold in the primary context");
    });
}

CUresult cuCtxPushCurrent(CUcontext context) {
    return call(__func__, [&](Lock&) {
        require_open(context);
        context_stack.push_back(context);
    });
}

CUresult cuCtxPopCurrent(CUcontext* context) {
    return call(__func__, [&](Lock&) {
        require(has_current_context(), CUDA_ERROR_INVALID_CONTEXT, "the thread has no current context");
        if (context) *context = context_stack.back();
        context_stack.pop_back();
    });
}

CUresult cuCtxSetCurrent(CUcontext context) {
    return call(__func__, [&](Lock&) {
        if (context) require_open(context);
        if (has_current_context()) context_stack.pop_back();
        if (context) context_stack.push_back(context);
    });
}

CUresult cuCtxGetCurrent(CUcontext* context) {
    return call(__func__, [&](Lock&) { *context = has_current_context() ? context_stack.back() : nullptr; });
}

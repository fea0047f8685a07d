// The driver's calls that load and launch kernels.

#include <dlfcn.h>

#include <cstddef>
#include <cstdio>
#include <cstring>
#include <optional>

#include "blocks.h"
#include "host_compiler.h"
#include "images.h"
#include "memory.h"

using namespace emulator;

struct CUmod_st {
    Gpu* gpu;
    void* library;
    bool unloaded = false;
};

struct CUfunc_st {
    CUmodule module;
    std::string name;
    const Entry* entry;
    unsigned max_shared_bytes = 48 << 10;
};

namespace {

constexpr unsigned MAX_SHARED_BYTES = 227 << 10;
constexpr size_t MAX_PARAMETER_BYTES = 4 << 10;

// Machine code runs on later GPUs of its own generation, with any driver of its own major version or a later one.
// PTX runs on any later GPU, but only with a driver that is as new as the NVRTC that wrote it.
void check_image(const char* image) {
    char kind[8];
    int architecture, major, minor;
    if (std::sscanf(image, IMAGE_HEADER, kind, &architecture, &major, &minor) != 4)
        throw Refusal{CUDA_ERROR_INVALID_IMAGE};
    const Version driver(setting("DRIVER"));
    const Version gpu(setting("CAPABILITY"));
    const bool is_ptx = std::strcmp(kind, "ptx") == 0;
    if (architecture > 10 * gpu.major + gpu.minor || (!is_ptx && architecture / 10 != gpu.major)) {
        throw Refusal{CUDA_ERROR_NO_BINARY_FOR_GPU};
    }
    if (is_ptx && std::pair(major, minor) > std::pair(driver.major, driver.minor)) {
        throw Refusal{CUDA_ERROR_UNSUPPORTED_PTX_VERSION};
    }
    if (major > driver.major) throw Refusal{CUDA_ERROR_INVALID_IMAGE};
}

void check_limits(const CUfunc_st& function, const Grid& grid) {
    const auto within = [](Dim size, Dim limit) {
        return size.x - 1 < limit.x && size.y - 1 < limit.y && size.z - 1 < limit.z;
    };
    const auto limit = [&](bool holds, const char* what) {
        require(holds, CUDA_ERROR_INVALID_VALUE, function.name + " is launched past the limit on " + what);
    };
    limit(within(grid.blocks, {INT32_MAX, 65535, 65535}), "a grid's sizes");
    limit(within(grid.threads, {1024, 1024, 64}), "a block's sizes");
    limit(grid.threads.x * grid.threads.y * grid.threads.z <= std::min(1024u, function.entry->max_threads), "threads");
    limit(grid.shared_bytes <= function.max_shared_bytes, "shared memory");
}

// An argument as it was when the kernel was launched.
struct Argument {
    std::vector<std::max_align_t> value;
    // Where it points, if it is a pointer and not null.
    std::optional<Span> span;
};

std::vector<Argument> capture(const Gpu& gpu, const Entry& entry, void** values) {
    std::vector<Argument> arguments;
    size_t bytes = 0;
    for (const Parameter* parameter = entry.parameters; parameter->size > 0; parameter++) {
        Argument& argument = arguments.emplace_back();
        argument.value.resize(parameter->size / sizeof(std::max_align_t) + 1);
        std::memcpy(argument.value.data(), *values, parameter->size);
        const CUdeviceptr address = parameter->is_pointer ? *static_cast<CUdeviceptr*>(*values) : 0;
        if (address) argument.span = resolve(gpu, address, 1);
        bytes += parameter->size;
        values++;
    }
    require(bytes <= MAX_PARAMETER_BYTES, CUDA_ERROR_INVALID_VALUE, "a kernel's parameters are past their limit");
    return arguments;
}

void run_kernel(Lock& lock, const CUfunc_st& function, const Grid& grid, std::vector<Argument>& arguments) {
    Gpu& gpu = *function.module->gpu;
    if (strikes("fault", gpu, ++gpu.kernels)) gpu.error = CUDA_ERROR_ILLEGAL_ADDRESS;
    if (function.module->unloaded) fault(gpu, function.name + " runs after its module was unloaded");
    std::vector<void*> values;
    std::vector<std::shared_ptr<Guarded>> in_use;
    for (Argument& argument : arguments) {
        values.push_back(argument.value.data());
        if (!argument.span) continue;
        *static_cast<char**>(values.back()) = argument.span->open(gpu, function.name);
        in_use.push_back(argument.span->allocation->contents);
    }
    if (gpu.error) return;
    const bool backwards = gpu.kernels % 2 == 0;
    lock.unlock();
    const std::string wrong = run_grid(*function.entry, values.data(), grid, backwards);
    lock.lock();
    if (!wrong.empty()) fault(gpu, function.name + " " + wrong);
}

}  // namespace

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
    return call(__func__, [&](Lock& lock) {
        Gpu& gpu = healthy_gpu();
        may_synchronize(gpu);
        const char* text = static_cast<const char*>(image);
        check_image(text);
        lock.unlock();
        void* library = load_for_host(std::strchr(text, '\n') + 1);
        lock.lock();
        require(library, CUDA_ERROR_INVALID_IMAGE, "the source does not compile for the host");
        *module = new CUmod_st{&gpu, library};
        log(gpu, "load");
    });
}

CUresult cuModuleUnload(CUmodule module) {
    return call(__func__, [&](Lock&) {
        const bool own = module->gpu == &current_gpu() && !module->unloaded;
        require(own, CUDA_ERROR_INVALID_HANDLE, "the module is not loaded in the current context");
        module->unloaded = true;
        log(*module->gpu, "unload");
        healthy_gpu();
    });
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
    return call(__func__, [&](Lock&) {
        require(module->gpu == &healthy_gpu(), CUDA_ERROR_INVALID_HANDLE, "the module is of another context");
        const void* entry = dlsym(module->library, (std::string("emulated_") + name).c_str());
        if (!entry) throw Refusal{CUDA_ERROR_NOT_FOUND};
        *function = new CUfunc_st{module, name, static_cast<const Entry*>(entry)};
    });
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) {
    return call(__func__, [&](Lock&) {
        healthy_gpu();
        require(attribute == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, CUDA_ERROR_INVALID_VALUE,
                "it is not emulated");
        require(unsigned(value) <= MAX_SHARED_BYTES, CUDA_ERROR_INVALID_VALUE, "shared memory is past its limit");
        function->max_shared_bytes = value;
    });
}

CUresult cuLaunchKernel(CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
                        unsigned block_y, unsigned block_z, unsigned shared_bytes, CUstream stream, void** values,
                        void** extra) {
    return call(__func__, [&](Lock&) {
        Gpu& gpu = healthy_gpu();
        const bool own = function->module->gpu == &gpu && !function->module->unloaded;
        require(own, CUDA_ERROR_INVALID_HANDLE, function->name + " is not loaded in the current context");
        require(!extra, CUDA_ERROR_INVALID_VALUE, "arguments in one buffer are not emulated");
        const Grid grid{{grid_x, grid_y, grid_z}, {block_x, block_y, block_z}, shared_bytes};
        check_limits(*function, grid);
        auto run = [=, arguments = capture(gpu, *function->entry, values)](Lock& lock) mutable {
            run_kernel(lock, *function, grid, arguments);
        };
        enqueue(own_stream(stream), {.run = std::move(run)});
        gpu.counts[LAUNCHES] += 1;
        log(gpu, "launch " + function->name);
    });
}

// The driver's calls for pinned host memory and for copies.
//
// A copy touches pinned memory when its stream gets to it. Other host memory is read during the call, and written
// before the call returns, which therefore waits.

#include <cstring>
#include <map>

#include "memory.h"

using namespace emulator;

namespace {

struct Pinned {
    Gpu* gpu;
    size_t bytes;
    std::unique_ptr<Guarded> contents;
};

auto& pinned_memory = *new std::map<const char*, std::shared_ptr<Pinned>>;

// Null if the memory is pageable.
std::shared_ptr<Pinned> find_pinned(const void* pointer, size_t bytes) {
    const char* start = static_cast<const char*>(pointer);
    const auto above = pinned_memory.upper_bound(start);
    if (above == pinned_memory.begin()) return nullptr;
    const auto& [base, pinned] = *std::prev(above);
    if (start >= base + pinned->bytes) return nullptr;
    require(start + bytes <= base + pinned->bytes, CUDA_ERROR_INVALID_VALUE, "a range runs past its pinned memory");
    return pinned;
}

bool is_there(const std::shared_ptr<Pinned>& pinned, Gpu& gpu) {
    if (pinned && !pinned->contents) fault(gpu, "a copy uses pinned memory that has been freed");
    return !gpu.error;
}

void upload(CUdeviceptr to, const void* from, size_t bytes, CUstream stream) {
    Gpu& gpu = healthy_gpu();
    if (bytes == 0) return;
    const Span target = resolve(gpu, to, bytes);
    const auto pinned = find_pinned(from, bytes);
    std::string staged = pinned ? "" : std::string(static_cast<const char*>(from), bytes);
    const auto run = [=, staged = std::move(staged), &gpu](Lock&) {
        char* data = target.open(gpu, "an upload");
        if (data && is_there(pinned, gpu)) std::memcpy(data, pinned ? from : staged.data(), bytes);
    };
    enqueue(own_stream(stream), {.run = std::move(run)});
    gpu.counts[BYTES_FROM_HOST] += bytes;
    log(gpu, (pinned ? "upload " : "upload-pageable ") + std::to_string(bytes));
}

void download(Lock& lock, void* to, CUdeviceptr from, size_t bytes, CUstream stream, bool blocking) {
    Gpu& gpu = healthy_gpu();
    if (bytes == 0) return;
    const Span source = resolve(gpu, from, bytes);
    const auto pinned = find_pinned(to, bytes);
    const auto run = [=, &gpu](Lock&) {
        const char* data = source.open(gpu, "a download");
        if (data && is_there(pinned, gpu)) std::memcpy(to, data, bytes);
    };
    const Mark done = enqueue(own_stream(stream), {.run = run});
    gpu.counts[BYTES_TO_HOST] += bytes;
    log(gpu, (pinned ? "download " : "download-pageable ") + std::to_string(bytes));
    if (blocking || !pinned) wait(lock, gpu, {done}, "spinning");
    check(gpu);
}

void copy(CUdeviceptr to, Gpu& receiver, CUdeviceptr from, Gpu& sender, size_t bytes, CUstream stream) {
    Gpu& gpu = healthy_gpu();
    check(receiver);
    check(sender);
    if (bytes == 0) return;
    const Span target = resolve(receiver, to, bytes);
    const Span source = resolve(sender, from, bytes);
    const bool between_gpus = &receiver != &sender;
    const auto run = [=, &gpu](Lock&) {
        char* destination = target.open(gpu, "a copy");
        const char* data = source.open(gpu, "a copy");
        if (!destination || !data || gpu.error) return;
        std::memmove(destination, data, bytes);
        if (between_gpus && is_injected("zeros")) std::memset(destination, 0, bytes);
    };
    enqueue(own_stream(stream), {.run = run, .exchange = between_gpus});
    if (!between_gpus) return;
    log(sender, "copy-to " + std::to_string(receiver.index) + " " + std::to_string(bytes));
    if (is_mapped(*target.allocation, sender) || is_mapped(*source.allocation, receiver)) {
        sender.counts[BYTES_TO_PEERS] += bytes;
    } else {
        sender.counts[BYTES_TO_HOST] += bytes;
        receiver.counts[BYTES_FROM_HOST] += bytes;
    }
}

}  // namespace

CUresult cuMemHostAlloc(void** pointer, size_t bytes, unsigned) {
    return call(__func__, [&](Lock&) {
        Gpu& gpu = healthy_gpu();
        may_synchronize(gpu);
        if (is_injected("no-pinned-memory")) throw Refusal{CUDA_ERROR_OUT_OF_MEMORY};
        const auto pinned = std::make_shared<Pinned>(Pinned{&gpu, bytes, std::make_unique<Guarded>(bytes)});
        pinned_memory[pinned->contents->data] = pinned;
        *pointer = pinned->contents->data;
        log(gpu, "pin " + std::to_string(bytes));
    });
}

CUresult cuMemAllocHost(void** pointer, size_t bytes) {
    return cuMemHostAlloc(pointer, bytes, 0);
}

// It does not wait for copies that use the memory, since NVIDIA does not promise to.
CUresult cuMemFreeHost(void* pointer) {
    return call(__func__, [&](Lock&) {
        may_synchronize(current_gpu());
        const auto found = pinned_memory.find(static_cast<char*>(pointer));
        require(found != pinned_memory.end(), CUDA_ERROR_INVALID_VALUE, "the memory is not pinned");
        log(*found->second->gpu, "unpin " + std::to_string(found->second->bytes));
        found->second->contents = nullptr;
        pinned_memory.erase(found);
        healthy_gpu();
    });
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void* from, size_t bytes, CUstream stream) {
    return call(__func__, [&](Lock&) { upload(to, from, bytes, stream); });
}

CUresult cuMemcpyHtoD(CUdeviceptr to, const void* from, size_t bytes) {
    return call(__func__, [&](Lock& lock) {
        upload(to, from, bytes, nullptr);
        wait(lock, current_gpu(), {own_stream(nullptr).end()}, "spinning");
        healthy_gpu();
    });
}

CUresult cuMemcpyDtoHAsync(void* to, CUdeviceptr from, size_t bytes, CUstream stream) {
    return call(__func__, [&](Lock& lock) { download(lock, to, from, bytes, stream, false); });
}

CUresult cuMemcpyDtoH(void* to, CUdeviceptr from, size_t bytes) {
    return call(__func__, [&](Lock& lock) { download(lock, to, from, bytes, nullptr, true); });
}

CUresult cuMemcpyDtoDAsync(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream stream) {
    return call(__func__, [&](Lock&) {
        const auto reach = [&](CUdeviceptr address) -> Gpu& {
            Gpu& owner = owner_of(address) < 0 ? current_gpu() : gpu_at(owner_of(address));
            const bool mapped = is_mapped(*resolve(owner, address, bytes).allocation, current_gpu());
            require(mapped, CUDA_ERROR_INVALID_VALUE, "a pointer is to a peer's pool that has not been shared");
            return owner;
        };
        copy(to, reach(to), from, reach(from), bytes, stream);
    });
}

CUresult cuMemcpyPeerAsync(CUdeviceptr to, CUcontext receiver, CUdeviceptr from, CUcontext sender, size_t bytes,
                           CUstream stream) {
    return call(__func__, [&](Lock&) {
        require(receiver->retained && sender->retained, CUDA_ERROR_INVALID_CONTEXT, "a context is not open");
        copy(to, *receiver, from, *sender, bytes, stream);
    });
}

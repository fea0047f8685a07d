// The driver's calls that allocate and free device memory, at once or in a stream's order.

#include "memory.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <map>

struct CUmemPoolHandle_st {
    emulator::Gpu* gpu;
    // Allocated, and not yet freed by a call.
    uint64_t used = 0;
    // Freed by a call whose stream has not got that far. A trim cannot give it back.
    uint64_t freeing = 0;
    // Taken from the GPU.
    uint64_t reserved = 0;
    bool destroyed = false;
    std::set<const emulator::Gpu*> readers = {};
};

namespace emulator {

namespace {

const size_t PAGE = sysconf(_SC_PAGESIZE);
// Mappings up to this size are kept for reuse, since making one takes longer than most kernels.
constexpr size_t LARGEST_KEPT = 1 << 20;

struct Memory {
    std::map<CUdeviceptr, std::shared_ptr<Allocation>> allocations;
    // The offset of the next allocation, on whichever GPU.
    CUdeviceptr next = 0;
    std::set<CUmemoryPool> pools;
    std::map<const Gpu*, CUmemoryPool> default_pools;
    std::mutex spare_mutex;
    std::map<size_t, std::vector<char*>> spare_mappings;
};

Memory& memory = *new Memory;

size_t round_up(size_t bytes, size_t multiple) {
    return (bytes + multiple - 1) / multiple * multiple;
}

CUmemoryPool new_pool(Gpu& gpu) {
    return *memory.pools.insert(new CUmemPoolHandle_st{&gpu}).first;
}

CUmemoryPool default_pool(Gpu& gpu) {
    CUmemoryPool& pool = memory.default_pools[&gpu];
    return pool ? pool : pool = new_pool(gpu);
}

CUmemPoolHandle_st& known(CUmemoryPool pool) {
    require(memory.pools.count(pool) && !pool->destroyed, CUDA_ERROR_INVALID_VALUE, "the pool does not exist");
    return *pool;
}

void trim(CUmemPoolHandle_st& pool, uint64_t keep) {
    pool.reserved = std::min(pool.reserved, std::max(keep, pool.used + pool.freeing));
}

uint64_t free_bytes(const Gpu& gpu) {
    uint64_t free = number("MEMORY");
    for (CUmemoryPool pool : memory.pools) free -= pool->gpu == &gpu ? pool->reserved : 0;
    return free;
}

// The GPU's number is in the bits above those that the host's addresses have.
std::shared_ptr<Allocation> allocate(CUmemPoolHandle_st& pool, size_t bytes) {
    Gpu& gpu = *pool.gpu;
    check(gpu);
    require(bytes > 0, CUDA_ERROR_INVALID_VALUE, "no bytes are asked for");
    const bool fits = bytes <= free_bytes(gpu) + pool.reserved - pool.used;
    if (strikes("oom", gpu, ++gpu.allocations) || !fits) throw Refusal{CUDA_ERROR_OUT_OF_MEMORY};
    pool.used += bytes;
    pool.reserved = std::max(pool.reserved, pool.used);
    const CUdeviceptr address = CUdeviceptr(gpu.index + 1) << 48 | memory.next;
    memory.next += round_up(bytes + 1, 256);
    log(gpu, "allocate " + std::to_string(bytes));
    return memory.allocations[address] =
               std::make_shared<Allocation>(Allocation{&gpu, address, bytes, &pool, &current_gpu()});
}

std::shared_ptr<Allocation> forget(CUdeviceptr address) {
    const auto found = memory.allocations.find(address);
    require(found != memory.allocations.end(), CUDA_ERROR_INVALID_VALUE, "the memory is not allocated");
    const auto allocation = found->second;
    memory.allocations.erase(found);
    allocation->pool->used -= allocation->bytes;
    log(*allocation->gpu, "free " + std::to_string(allocation->bytes));
    return allocation;
}

void allocate_in_order(CUdeviceptr* address, size_t bytes, CUmemPoolHandle_st& pool, CUstream handle) {
    healthy_gpu();
    Stream& stream = own_stream(handle);
    const auto allocation = allocate(pool, bytes);
    const auto run = [=](Lock&) { allocation->contents = std::make_shared<Guarded>(allocation->bytes); };
    enqueue(stream, {.run = run, .always = true});
    *address = allocation->address;
}

}  // namespace

Guarded::Guarded(size_t bytes) : mapping(nullptr), length(round_up(bytes, PAGE) + PAGE) {
    if (std::lock_guard lock(memory.spare_mutex); !memory.spare_mappings[length].empty()) {
        mapping = memory.spare_mappings[length].back();
        memory.spare_mappings[length].pop_back();
    } else {
        mapping = static_cast<char*>(mmap(nullptr, length, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
        if (mapping == MAP_FAILED) throw std::bad_alloc();
        mprotect(mapping + length - PAGE, PAGE, PROT_NONE);
    }
    std::memset(mapping, 0xff, length - PAGE);
    data = mapping + length - PAGE - round_up(bytes, 16);
}

Guarded::~Guarded() {
    std::lock_guard lock(memory.spare_mutex);
    auto& spare = memory.spare_mappings[length];
    if (length * (spare.size() + 1) <= LARGEST_KEPT) {
        spare.push_back(mapping);
    } else {
        munmap(mapping, length);
    }
}

char* Span::open(Gpu& gpu, const std::string& user) const {
    if (allocation->contents) return allocation->contents->data + offset;
    // A GPU that has failed runs its frees without waiting for anything.
    if (allocation->gpu->error) return nullptr;
    const bool freed = !memory.allocations.count(allocation->address);
    fault(gpu, user + " uses memory that " + (freed ? "has been freed, or " : "") + "has yet to be allocated");
    return nullptr;
}

int owner_of(CUdeviceptr address) {
    return int(address >> 48) - 1;
}

Span resolve(const Gpu& gpu, CUdeviceptr address, size_t bytes) {
    const int owner = owner_of(address);
    require(owner >= 0, CUDA_ERROR_INVALID_VALUE, "a device pointer is the host's");
    require(owner == gpu.index, CUDA_ERROR_INVALID_VALUE,
            "GPU " + std::to_string(gpu.index) + " is given a pointer from GPU " + std::to_string(owner));
    const auto above = memory.allocations.upper_bound(address);
    const auto allocation = above == memory.allocations.begin() ? nullptr : std::prev(above)->second;
    require(allocation && address < allocation->address + allocation->bytes, CUDA_ERROR_INVALID_VALUE,
            "a pointer is to memory that has been freed, or was never allocated");
    const size_t offset = address - allocation->address;
    require(bytes <= allocation->bytes - offset, CUDA_ERROR_INVALID_VALUE, "a range runs past its allocation");
    return {allocation, offset};
}

bool is_mapped(const Allocation& allocation, const Gpu& gpu) {
    return allocation.gpu == &gpu || allocation.pool->readers.count(&gpu);
}

}  // namespace emulator

using namespace emulator;

CUresult cuMemGetInfo(size_t* free, size_t* total) {
    return call(__func__, [&](Lock&) {
        *free = free_bytes(healthy_gpu());
        *total = number("MEMORY");
    });
}

CUresult cuMemAlloc(CUdeviceptr* address, size_t bytes) {
    return call(__func__, [&](Lock&) {
        may_synchronize(current_gpu());
        const auto allocation = allocate(*default_pool(current_gpu()), bytes);
        allocation->contents = std::make_shared<Guarded>(bytes);
        *address = allocation->address;
    });
}

CUresult cuMemFree(CUdeviceptr address) {
    return call(__func__, [&](Lock& lock) {
        may_synchronize(current_gpu());
        wait_for_all(lock, current_gpu());
        const auto allocation = forget(address);
        allocation->contents = nullptr;
        trim(*allocation->pool, 0);
        healthy_gpu();
    });
}

CUresult cuMemAllocAsync(CUdeviceptr* address, size_t bytes, CUstream stream) {
    return call(__func__, [&](Lock&) { allocate_in_order(address, bytes, *default_pool(current_gpu()), stream); });
}

CUresult cuMemAllocFromPoolAsync(CUdeviceptr* address, size_t bytes, CUmemoryPool pool, CUstream stream) {
    return call(__func__, [&](Lock&) { allocate_in_order(address, bytes, known(pool), stream); });
}

CUresult cuMemFreeAsync(CUdeviceptr address, CUstream handle) {
    return call(__func__, [&](Lock&) {
        Stream& stream = own_stream(handle);
        const auto allocation = forget(address);
        allocation->pool->freeing += allocation->bytes;
        const auto run = [=, &stream](Lock&) {
            const bool failed = stream.gpu->error || allocation->maker->error;
            if (!allocation->contents && !failed) fault(*stream.gpu, "a free overtakes its allocation");
            allocation->contents = nullptr;
            allocation->pool->freeing -= allocation->bytes;
            if (allocation->pool->destroyed) trim(*allocation->pool, 0);
        };
        enqueue(stream, {.run = run, .always = true});
        healthy_gpu();
    });
}

CUresult cuMemPoolCreate(CUmemoryPool* pool, const CUmemPoolProps* properties) {
    return call(__func__, [&](Lock&) {
        const auto is_zero = [](unsigned char byte) { return byte == 0; };
        const bool valid = properties->allocType == CU_MEM_ALLOCATION_TYPE_PINNED &&
                           properties->location.type == CU_MEM_LOCATION_TYPE_DEVICE &&
                           std::all_of(std::begin(properties->reserved), std::end(properties->reserved), is_zero);
        require(valid, CUDA_ERROR_INVALID_VALUE, "the properties are not those of a pool on a device");
        healthy_gpu();
        *pool = new_pool(gpu_at(properties->location.id));
    });
}

CUresult cuMemPoolDestroy(CUmemoryPool pool) {
    return call(__func__, [&](Lock&) {
        known(pool).destroyed = true;
        trim(*pool, 0);
        check(*pool->gpu);
    });
}

// A pool keeps all that it has until it is trimmed, whatever its threshold, and never joins streams to reuse memory.
CUresult cuMemPoolSetAttribute(CUmemoryPool pool, CUmemPool_attribute attribute, void*) {
    return call(__func__, [&](Lock&) {
        check(*known(pool).gpu);
        const bool emulated = attribute == CU_MEMPOOL_ATTR_RELEASE_THRESHOLD ||
                              attribute == CU_MEMPOOL_ATTR_REUSE_ALLOW_INTERNAL_DEPENDENCIES;
        require(emulated, CUDA_ERROR_INVALID_VALUE, "the attribute is not emulated");
    });
}

CUresult cuMemPoolGetAttribute(CUmemoryPool pool, CUmemPool_attribute attribute, void* value) {
    return call(__func__, [&](Lock&) {
        check(*known(pool).gpu);
        const bool used = attribute == CU_MEMPOOL_ATTR_USED_MEM_CURRENT;
        require(used || attribute == CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT, CUDA_ERROR_INVALID_VALUE,
                "it is not emulated");
        *static_cast<cuuint64_t*>(value) = used ? pool->used : pool->reserved;
    });
}

CUresult cuMemPoolSetAccess(CUmemoryPool pool, const CUmemAccessDesc* accesses, size_t count) {
    return call(__func__, [&](Lock&) {
        check(*known(pool).gpu);
        for (const CUmemAccessDesc* access = accesses; access < accesses + count; access++) {
            const bool valid = access->location.type == CU_MEM_LOCATION_TYPE_DEVICE &&
                               access->flags == CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
            require(valid, CUDA_ERROR_INVALID_VALUE, "only a device's access to read and write is emulated");
            const bool is_peer = access->location.id != pool->gpu->index && !is_injected("no-peer-access");
            require(is_peer, CUDA_ERROR_INVALID_DEVICE, "the device is not a peer that can reach the pool");
            pool->readers.insert(&gpu_at(access->location.id));
        }
    });
}

CUresult cuMemPoolTrimTo(CUmemoryPool pool, size_t keep) {
    return call(__func__, [&](Lock&) {
        check(*known(pool).gpu);
        trim(*pool, keep);
    });
}

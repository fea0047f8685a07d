// Device memory. Its addresses are not the host's, and none is used twice, so a stale or foreign one is always known.

#pragma once

#include "machine.h"

namespace emulator {

// Host memory that ends at a page which cannot be touched, and is full of 0xff: a NaN in every float type.
class Guarded {
public:
    explicit Guarded(size_t bytes);
    Guarded(const Guarded&) = delete;
    ~Guarded();

    char* data;

private:
    char* mapping;
    size_t length;
};

struct Allocation {
    Gpu* gpu;
    CUdeviceptr address;
    size_t bytes;
    CUmemoryPool pool;
    // The GPU whose stream allocates it.
    Gpu* maker;
    // There from when a stream reaches the allocation until one reaches the free.
    std::shared_ptr<Guarded> contents = nullptr;
};

// Bytes in one allocation.
struct Span {
    std::shared_ptr<Allocation> allocation;
    size_t offset;

    // For work that is running on `gpu`. Null, with a fault, unless the memory is there now.
    char* open(Gpu& gpu, const std::string& user) const;
};

// The index of the GPU that an address is of, or -1 for the host.
int owner_of(CUdeviceptr address);
// Ends the call unless the bytes lie in an allocation of this GPU's that has not been freed.
Span resolve(const Gpu& gpu, CUdeviceptr address, size_t bytes);
// Whether a copy from `gpu` to this memory would be direct. If not, the driver goes by way of the host.
bool is_mapped(const Allocation& allocation, const Gpu& gpu);

}  // namespace emulator

// libtorch's settings and allocators. What concerns CUDA has never run here on a GPU.

#include <ATen/Context.h>
#include <ATen/core/Tensor.h>
#include <ATen/ops/from_blob.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/CachingDeviceAllocator.h>

#include "caught.h"

namespace {

struct HostAllocator final : c10::Allocator {
  void *(*const take)(size_t);
  const c10::DeleterFnPtr give_back;

  HostAllocator(void *(*take)(size_t), c10::DeleterFnPtr give_back) : take(take), give_back(give_back) {}

  c10::DataPtr allocate(size_t bytes) override {
    void *start = bytes == 0 ? nullptr : take(bytes);
    TORCH_CHECK(start || bytes == 0, "can't allocate memory for ", bytes, " bytes");
    return {start, start, give_back, c10::Device(c10::kCPU)};
  }

  c10::DeleterFnPtr raw_deleter() const override { return give_back; }

  void copy_data(void *target, const void *source, size_t bytes) const override {
    default_copy_data(target, source, bytes);
  }
};

} // namespace

extern "C" {

const char *consort_configure_cuda(bool tf32, bool deterministic) {
  return caught([&] {
    at::Context &context = at::globalContext();
    context.setAllowTF32CuBLAS(tf32);
    context.setAllowTF32CuDNN(tf32);
    context.setAllowFP16ReductionCuBLAS(false);
    context.setAllowBF16ReductionCuBLAS(false);
    context.setAllowFP16AccumulationCuBLAS(false);
    context.setDeterministicCuDNN(deterministic);
    // Timing cuDNN's algorithms finds the fastest, which may be another in the next run.
    context.setBenchmarkCuDNN(!deterministic);
    // With only a warning, attention would keep its other algorithms.
    context.setDeterministicAlgorithms(deterministic, false);
    context.setDeterministicFillUninitializedMemory(false);
  });
}

// The allocator is never freed, since tensors may outlive any owner.
const char *consort_set_host_allocator(void *(*take)(size_t), void (*give_back)(void *)) {
  return caught([&] { c10::SetCPUAllocator(new HostAllocator(take, give_back)); });
}

const char *consort_idle_cuda_bytes(int64_t *bytes, int index) {
  return caught([&] {
    auto stats = c10::getDeviceAllocator(c10::kCUDA)->getDeviceStats(index);
    auto all = static_cast<size_t>(c10::CachingAllocator::StatType::AGGREGATE);
    *bytes = stats.reserved_bytes[all].current - stats.allocated_bytes[all].current;
  });
}

const char *consort_empty_cuda_cache() {
  return caught([] { c10::getDeviceAllocator(c10::kCUDA)->emptyCache(); });
}

// A tensor of bytes that are not libtorch's: on the GPU with this index, or on the host if that is negative.
const char *consort_adopt(at::Tensor *const *result, void *start, int64_t bytes, int index, void *owner,
                          void (*release)(void *)) {
  return caught([&] {
    auto device = index < 0 ? c10::Device(c10::kCPU) : c10::Device(c10::kCUDA, index);
    auto deleter = [=](void *) { release(owner); };
    // With the device named, libtorch does not ask the driver about the address.
    *result[0] = at::from_blob(start, {bytes}, deleter, at::device(device).dtype(at::kByte), device);
  });
}
}

// A small CUDA program that is right, or makes the one mistake that its argument names. The emulator must catch each.
//
// It reverses numbers on two GPUs, through shared memory, and sums the results with NCCL. It ends with status 0 only
// if every call succeeded and the sum is right.

#include <cuda.h>
#include <nvrtc.h>

#include <cstdio>
#include <cstdlib>
#include <string>
#include <vector>

#include "nccl.h"

#define CHECK(call) \
    if (const int result = call) std::fprintf(stderr, "%s gave %d\n", #call, result), std::exit(1)

namespace {

constexpr unsigned COUNT = 64;
constexpr size_t BYTES = COUNT * sizeof(float);
constexpr int GPUS = 2;

std::string mistake;

std::string source() {
    std::string text = R"(extern "C" __global__ void reverse(const float* from, float* to) {
        extern __shared__ float staged[];
        staged[threadIdx.x] = from[threadIdx.x];
        BARRIER
        to[threadIdx.x + SHIFT] = staged[blockDim.x - 1 - threadIdx.x];
    })";
    const char* barrier = mistake == "no-barrier"      ? ""
                          : mistake == "split-barrier" ? "if (threadIdx.x < 8) __syncthreads();\nelse __syncthreads();"
                          : mistake == "not-cuda"      ? "emulator::barrier(0);"
                                                       : "__syncthreads();";
    text.replace(text.find("BARRIER"), 7, barrier);
    return text.replace(text.find("SHIFT"), 5, mistake == "overrun" ? "1" : "0");
}

std::vector<char> compile() {
    nvrtcProgram program;
    const char* option = "--gpu-architecture=sm_90";
    size_t size;
    CHECK(nvrtcCreateProgram(&program, source().c_str(), nullptr, 0, nullptr, nullptr));
    CHECK(nvrtcCompileProgram(program, 1, &option));
    CHECK(nvrtcGetCUBINSize(program, &size));
    std::vector<char> cubin(size);
    CHECK(nvrtcGetCUBIN(program, cubin.data()));
    return cubin;
}

struct Rank {
    CUcontext context;
    CUstream compute;
    CUstream copies;
    CUdeviceptr numbers;
    CUdeviceptr reversed;
    float* host;
};

void follow(CUstream later, CUstream earlier) {
    CUevent event;
    CHECK(cuEventCreate(&event, CU_EVENT_DISABLE_TIMING));
    CHECK(cuEventRecord(event, earlier));
    CHECK(cuStreamWaitEvent(later, event, 0));
    CHECK(cuEventDestroy(event));
}

Rank upload(int gpu) {
    Rank rank;
    CHECK(cuDevicePrimaryCtxRetain(&rank.context, gpu));
    if (mistake != "no-context") CHECK(cuCtxSetCurrent(rank.context));
    CHECK(cuStreamCreate(&rank.compute, CU_STREAM_NON_BLOCKING));
    CHECK(cuStreamCreate(&rank.copies, CU_STREAM_NON_BLOCKING));
    CUmemoryPool pool;
    CUmemPoolProps properties = {};
    properties.allocType = CU_MEM_ALLOCATION_TYPE_PINNED;
    properties.location = {CU_MEM_LOCATION_TYPE_DEVICE, gpu};
    const CUmemAccessDesc access = {{CU_MEM_LOCATION_TYPE_DEVICE, 1 - gpu}, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    CHECK(cuMemPoolCreate(&pool, &properties));
    if (mistake != "private-pool") CHECK(cuMemPoolSetAccess(pool, &access, 1));
    CHECK(cuMemAllocFromPoolAsync(&rank.numbers, BYTES, pool, rank.copies));
    CHECK(cuMemAllocFromPoolAsync(&rank.reversed, BYTES, pool, rank.copies));
    CHECK(cuStreamSynchronize(rank.copies));
    CHECK(cuMemAllocHost(reinterpret_cast<void**>(&rank.host), BYTES));
    for (unsigned i = 0; i < COUNT; i++) rank.host[i] = i;
    if (mistake != "never-written") CHECK(cuMemcpyHtoDAsync(rank.numbers, rank.host, BYTES, rank.copies));
    if (mistake == "staging-reused") rank.host[0] = -1;
    if (mistake == "host-access") *reinterpret_cast<volatile float*>(rank.numbers) = 0;
    if (mistake != "no-event-wait") follow(rank.compute, rank.copies);
    return rank;
}

void reverse(Rank& rank, const Rank& other, const std::vector<char>& cubin) {
    CUmodule module;
    CUfunction kernel;
    CHECK(cuCtxSetCurrent(rank.context));
    CHECK(cuModuleLoadData(&module, cubin.data()));
    CHECK(cuModuleGetFunction(&kernel, module, "reverse"));
    CUdeviceptr from = mistake == "foreign-pointer" ? other.numbers : rank.numbers;
    void* arguments[] = {&from, &rank.reversed};
    if (mistake == "use-after-free") CHECK(cuMemFreeAsync(rank.numbers, rank.compute));
    if (mistake == "wrong-context") CHECK(cuCtxSetCurrent(other.context));
    const unsigned rows = mistake == "tall-grid" ? 65536 : 1;
    const unsigned shared = mistake == "much-shared" ? 64 << 10 : BYTES;
    CHECK(cuLaunchKernel(kernel, 1, rows, 1, COUNT, 1, 1, shared, rank.compute, arguments, nullptr));
    if (mistake == "free-on-other-stream") {
        CHECK(cuMemFreeAsync(rank.numbers, rank.copies));
        CHECK(cuStreamSynchronize(rank.copies));
    }
}

// A second communicator sums `numbers`, which nobody reads.
void sum(const std::vector<Rank>& ranks) {
    const int devices[GPUS] = {0, 1};
    ncclComm_t first[GPUS];
    ncclComm_t second[GPUS];
    CHECK(ncclCommInitAll(first, GPUS, devices));
    CHECK(ncclCommInitAll(second, GPUS, devices));
    const auto all_reduce = [](CUdeviceptr data, ncclComm_t comm, CUstream stream) {
        CHECK(ncclAllReduce((void*)data, (void*)data, COUNT, ncclFloat32, ncclSum, comm, stream));
    };
    for (int gpu = 0; gpu < (mistake == "absent-rank" ? 1 : GPUS); gpu++) {
        const Rank& rank = ranks[gpu];
        void* pinned;
        CHECK(cuCtxSetCurrent(rank.context));
        if (mistake == "crossed-order" && gpu == 1) all_reduce(rank.numbers, second[gpu], rank.compute);
        all_reduce(rank.reversed, first[gpu], rank.compute);
        if (mistake == "crossed-order" && gpu == 0) all_reduce(rank.numbers, second[gpu], rank.compute);
        if (mistake == "blocking-call") CHECK(cuMemAllocHost(&pinned, BYTES));
    }
}

}  // namespace

int main(int count, char** words) {
    mistake = count > 1 ? words[1] : "";
    CHECK(cuInit(0));
    const std::vector<char> cubin = compile();
    std::vector<Rank> ranks{upload(0), upload(1)};
    for (int gpu = 0; gpu < GPUS; gpu++) reverse(ranks[gpu], ranks[1 - gpu], cubin);
    sum(ranks);

    const Rank& rank = ranks[0];
    CHECK(cuCtxSetCurrent(rank.context));
    CHECK(cuMemcpyDtoHAsync(rank.host, rank.reversed, BYTES, rank.compute));
    if (mistake != "no-host-wait") CHECK(cuStreamSynchronize(rank.compute));
    for (unsigned i = 0; i < COUNT; i++) {
        if (rank.host[i] != GPUS * (COUNT - 1 - i)) return std::fprintf(stderr, "the sum is wrong at %u\n", i), 1;
    }
    std::puts("the sum is right");
}

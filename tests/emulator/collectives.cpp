// Runs NCCL's collectives over the GPUs of one or more processes, rightly or with the one mishap that it is told.
//
//     collectives MISHAP GPUS...
//
// Each GPUS is a process, which it forks: `01 23` is two processes with two GPUs each. The mishap is the last one's,
// or is `none`. Each process prints how it fared. The status is 0 only if none of them failed.

#include <cuda.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <string>
#include <thread>
#include <vector>

#include "nccl.h"

#define CHECK(call) \
    if (const int result = call) std::fprintf(stderr, "%s gave %d\n", #call, result), std::exit(1)

using namespace std::chrono_literals;

namespace {

// The floats in one rank's share.
constexpr size_t COUNT = 5;
constexpr size_t BYTES = COUNT * sizeof(float);
// How long a process is late, and how long one waits before it aborts. Both are more than `--patience 1`.
constexpr auto DELAY = 1500ms;
constexpr auto TIMEOUT = 4s;

// What MPI would carry.
struct Shared {
    ncclUniqueId id;
    std::atomic<bool> has_id;
    std::atomic<int> finished;
};

struct Rank {
    int index;
    CUcontext context;
    CUstream stream;
    ncclComm_t comm;
    // Both have a share for each rank.
    CUdeviceptr input;
    CUdeviceptr output;
};

Shared* shared;
std::string mishap;
bool is_last;
int size;
std::vector<Rank> ranks;

bool suffers(const char* name) {
    return is_last && mishap == name;
}

// Their sums depend on the order of the terms.
float value(int rank, size_t place) {
    return (place + 1.0f) / (3 + 4 * rank);
}

float sum(size_t place) {
    float total = 0;
    for (int rank = 0; rank < size; rank++) total += value(rank, place);
    return total;
}

void* share(CUdeviceptr buffer, int rank = 0) {
    return reinterpret_cast<void*>(buffer + rank * BYTES);
}

Rank upload(int index, int gpu, const std::string& gpus) {
    Rank rank = {};
    rank.index = index;
    CHECK(cuDevicePrimaryCtxRetain(&rank.context, gpu));
    CHECK(cuCtxSetCurrent(rank.context));
    CHECK(cuStreamCreate(&rank.stream, CU_STREAM_NON_BLOCKING));
    CUmemoryPool pool;
    CUmemPoolProps properties = {};
    properties.allocType = CU_MEM_ALLOCATION_TYPE_PINNED;
    properties.location = {CU_MEM_LOCATION_TYPE_DEVICE, gpu};
    CHECK(cuMemPoolCreate(&pool, &properties));
    for (const char peer : gpus) {
        const CUmemAccessDesc access = {{CU_MEM_LOCATION_TYPE_DEVICE, peer - '0'}, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
        if (peer - '0' != gpu) CHECK(cuMemPoolSetAccess(pool, &access, 1));
    }
    CHECK(cuMemAllocFromPoolAsync(&rank.input, size * BYTES, pool, rank.stream));
    CHECK(cuMemAllocFromPoolAsync(&rank.output, size * BYTES, pool, rank.stream));
    std::vector<float> values;
    for (size_t place = 0; place < size * COUNT; place++) values.push_back(value(index, place));
    CHECK(cuMemcpyHtoDAsync(rank.input, values.data(), size * BYTES, rank.stream));
    return rank;
}

void in_group(auto calls) {
    CHECK(ncclGroupStart());
    for (Rank& rank : ranks) {
        CHECK(cuCtxSetCurrent(rank.context));
        calls(rank);
    }
    CHECK(ncclGroupEnd());
}

// Another stream of each GPU must still run, and the abort must end the collective.
void give_up(const char* why) {
    for (const Rank& rank : ranks) {
        CUstream other;
        CHECK(cuCtxSetCurrent(rank.context));
        CHECK(cuStreamCreate(&other, CU_STREAM_NON_BLOCKING));
        CUevent event;
        CHECK(cuEventCreate(&event, CU_EVENT_DISABLE_TIMING));
        CHECK(cuEventRecord(event, other));
        CHECK(cuEventSynchronize(event));
    }
    for (const Rank& rank : ranks) CHECK(ncclCommAbort(rank.comm));
    std::printf("aborted after %s\n", why);
    std::exit(1);
}

void await_streams() {
    static std::atomic<size_t> running;
    running = ranks.size();
    for (const Rank& rank : ranks) {
        CHECK(cuCtxSetCurrent(rank.context));
        CHECK(cuStreamAddCallback(rank.stream, [](CUstream, CUresult, void*) { running -= 1; }, nullptr, 0));
    }
    if (suffers("killed")) std::this_thread::sleep_for(DELAY / 3), raise(SIGKILL);
    const auto deadline = std::chrono::steady_clock::now() + TIMEOUT;
    while (running > 0) {
        ncclResult_t error;
        CHECK(ncclCommGetAsyncError(ranks[0].comm, &error));
        if (error) give_up("an error");
        if (std::chrono::steady_clock::now() > deadline) give_up("a timeout");
        std::this_thread::sleep_for(1ms);
    }
}

// Waits for the collectives, and checks `count` floats of each output, from the place that `start` gives for its rank.
void expect(const char* name, size_t count, auto start, auto expected) {
    await_streams();
    for (const Rank& rank : ranks) {
        std::vector<float> found(size * COUNT);
        CHECK(cuCtxSetCurrent(rank.context));
        CHECK(cuMemcpyDtoHAsync(found.data(), rank.output, size * BYTES, rank.stream));
        CHECK(cuStreamSynchronize(rank.stream));
        for (size_t place = start(rank); place < start(rank) + count; place++) {
            if (found[place] != expected(place)) std::printf("the %s is wrong\n", name), std::exit(1);
        }
    }
}

// Each collective leaves an output that differs from the one before it.
void run_collectives() {
    const auto whole = [](const Rank&) { return size_t(0); };
    const auto own = [](const Rank& rank) { return rank.index * COUNT; };
    in_group([](const Rank& rank) {
        const size_t count = size * COUNT - suffers("other-size");
        void* to = suffers("overlap") ? share(rank.input + 4) : share(rank.output);
        if (suffers("other-kind")) {
            CHECK(ncclReduce(share(rank.input), to, count, ncclFloat32, ncclSum, 0, rank.comm, rank.stream));
        } else {
            CHECK(ncclAllReduce(share(rank.input), to, count - suffers("overlap"), ncclFloat32, ncclSum, rank.comm,
                                rank.stream));
        }
    });
    // Nothing in this process asks for the all-reduce until another has finished it.
    while (suffers("idle") && shared->finished == 0) std::this_thread::sleep_for(1ms);
    expect("all-reduce", size * COUNT, whole, sum);
    shared->finished += 1;

    in_group([](const Rank& rank) {
        CHECK(ncclAllGather(share(rank.input), share(rank.output), BYTES, ncclUint8, rank.comm, rank.stream));
    });
    expect("all-gather", size * COUNT, whole, [](size_t place) { return value(place / COUNT, place % COUNT); });

    in_group([](const Rank& rank) {
        for (int root = 0; root < size; root++) {
            void* to = root == rank.index ? share(rank.output, root) : nullptr;
            CHECK(ncclReduce(share(rank.input, root), to, COUNT, ncclFloat32, ncclSum, root, rank.comm, rank.stream));
        }
    });
    expect("reduce", COUNT, own, sum);

    in_group([](const Rank& rank) {
        for (int turn = 0; turn < size; turn++) {
            const int root = suffers("other-root") ? size - 1 - turn : turn;
            const void* from = root == rank.index ? share(rank.input, root) : nullptr;
            CHECK(ncclBroadcast(from, share(rank.output, root), BYTES, ncclUint8, root, rank.comm, rank.stream));
        }
    });
    expect("broadcast", size * COUNT, whole, [](size_t place) { return value(place / COUNT, place); });

    // The all-gather is in place, and follows with no wait in between.
    in_group([](const Rank& rank) {
        void* to = share(rank.output, rank.index);
        CHECK(ncclReduceScatter(share(rank.input), to, COUNT, ncclFloat32, ncclSum, rank.comm, rank.stream));
        CHECK(ncclAllGather(to, share(rank.output), BYTES, ncclUint8, rank.comm, rank.stream));
    });
    expect("reduce-scatter", size * COUNT, whole, sum);
}

void run_process(int first_rank, const std::string& gpus) {
    CHECK(cuInit(0));
    for (const char gpu : gpus) ranks.push_back(upload(first_rank + ranks.size(), gpu - '0', gpus));
    if (first_rank == 0) {
        CHECK(ncclGetUniqueId(&shared->id));
        shared->has_id = true;
    }
    while (!shared->has_id) std::this_thread::sleep_for(1ms);
    in_group([](Rank& rank) { CHECK(ncclCommInitRank(&rank.comm, size, shared->id, rank.index)); });
    if (suffers("absent")) return;
    // A process that is killed has been waiting in the first collective, and is dead when the others come to it.
    if (suffers("late") || (mishap == "killed" && !is_last)) std::this_thread::sleep_for(DELAY);
    run_collectives();
    for (const Rank& rank : ranks) CHECK(ncclCommAbort(rank.comm));
    std::puts("the results are right");
}

}  // namespace

int main(int count, char** words) {
    if (count < 3) return std::fputs("usage: collectives MISHAP GPUS...\n", stderr), 2;
    mishap = words[1];
    const std::vector<std::string> processes(words + 2, words + count);
    for (const std::string& gpus : processes) size += gpus.size();
    void* mapping = mmap(nullptr, sizeof(Shared), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    shared = new (mapping) Shared{};
    int first_rank = 0;
    for (const std::string& gpus : processes) {
        is_last = &gpus == &processes.back();
        if (fork() == 0) return run_process(first_rank, gpus), 0;
        first_rank += gpus.size();
    }
    bool failed = false;
    for (int status; wait(&status) > 0;) failed |= status != 0;
    return failed;
}

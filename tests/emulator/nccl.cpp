// NCCL's stand-in, for the GPUs of one process: sums of `float`.
//
// As in the real one, a collective waits for ever for a rank that never comes, and tells nobody of one that has died.
// Only an abort ends it, and leaves garbage in its result.

#include "nccl.h"

#include <algorithm>
#include <cstring>
#include <map>
#include <utility>

#include "memory.h"

using namespace emulator;

namespace {

struct Sum : Collective {
    size_t count = 0;
    std::vector<Span> addends;
    std::vector<Span> results;
};

// What the ranks of one communicator share.
struct Clique {
    size_t size = 0;
    size_t joined = 0;
    // The sums that some rank has yet to finish, by their places in the order that all ranks must keep.
    std::map<uint64_t, std::weak_ptr<Sum>> sums = {};
};

struct Request {
    Span addend;
    Span result;
    size_t count;
    ncclComm_t comm;
    Stream* stream;
};

}  // namespace

struct ncclComm {
    std::shared_ptr<Clique> clique;
    size_t rank;
    Gpu* gpu;
    uint64_t queued = 0;
    // The end of its latest collective. The next one follows it, on whichever stream.
    Mark last = {};
    bool aborted = false;
};

namespace {

auto& cliques = *new std::map<uint64_t, std::shared_ptr<Clique>>;
thread_local int group_depth = 0;
thread_local std::vector<Request> grouped;

// With no current context, the CUDA runtime under NCCL would open GPU 0.
ncclResult_t nccl_call(const char* name, const std::function<void(Lock&)>& body) {
    switch (call(name, [&](Lock& lock) { current_gpu(), body(lock); })) {
        case CUDA_SUCCESS: return ncclSuccess;
        case CUDA_ERROR_INVALID_VALUE: return ncclInvalidArgument;
        case CUDA_ERROR_NOT_PERMITTED: return ncclInvalidUsage;
        default: return ncclUnhandledCudaError;
    }
}

void require_live(ncclComm_t comm) {
    require(comm && !comm->aborted, CUDA_ERROR_INVALID_VALUE, "the communicator has been aborted");
}

// Within one process, NCCL's kernels go straight to the buffers of peers that they can reach.
void check_access(const Sum& sum) {
    for (const Mark& part : sum.parts) {
        for (const Span& result : sum.results) {
            if (is_mapped(*result.allocation, *part.stream->gpu) || is_injected("no-peer-access")) continue;
            return fault(*part.stream->gpu, sum.name + " writes to a peer's pool that has not been shared with it");
        }
    }
}

// The first rank to run does the work of all.
void add_up(Sum& sum) {
    check_access(sum);
    std::vector<float> totals(sum.count, 0.0f);
    for (const Span& addend : sum.addends) {
        const auto* values = reinterpret_cast<float*>(addend.open(*addend.allocation->gpu, sum.name));
        if (!values) return;
        if (!is_injected("nccl-zeros"))
            std::transform(values, values + sum.count, totals.begin(), totals.begin(), std::plus());
    }
    for (const Span& result : sum.results) {
        if (char* data = result.open(*result.allocation->gpu, sum.name))
            std::memcpy(data, totals.data(), 4 * sum.count);
    }
    sum.finished = true;
}

void run_part(Sum& sum, ncclComm& comm) {
    if (sum.finished) return;
    if (!sum.aborted[comm.rank]) return add_up(sum);
    if (char* data = sum.results[comm.rank].open(*comm.gpu, sum.name)) std::memset(data, 0x3f, 4 * sum.count);
}

std::shared_ptr<Sum> next_sum(ncclComm& comm, size_t count) {
    Clique& clique = *comm.clique;
    while (!clique.sums.empty() && clique.sums.begin()->second.expired()) clique.sums.erase(clique.sums.begin());
    const uint64_t number = comm.queued++;
    if (const auto begun = clique.sums[number].lock()) return begun;
    const auto sum = std::make_shared<Sum>();
    sum->name = "all-reduce " + std::to_string(number + 1);
    sum->count = count;
    sum->parts.resize(clique.size);
    sum->aborted.resize(clique.size);
    sum->addends.resize(clique.size);
    sum->results.resize(clique.size);
    clique.sums[number] = sum;
    machine().incomplete.insert(sum);
    return sum;
}

// In a ring, each of n ranks sends 2 (n - 1) / n of the data.
void launch(const Request& request) {
    ncclComm& comm = *request.comm;
    Gpu& gpu = *comm.gpu;
    const auto sum = next_sum(comm, request.count);
    if (gpu.error) machine().incomplete.erase(sum);
    check(gpu);
    require(sum->count == request.count, CUDA_ERROR_NOT_PERMITTED, "the ranks disagree on the size of " + sum->name);
    sum->addends[comm.rank] = request.addend;
    sum->results[comm.rank] = request.result;
    const auto run = [sum, &comm](Lock&) { run_part(*sum, comm); };
    enqueue(*request.stream, {.after = {comm.last}});
    comm.last = enqueue(*request.stream, {.run = run, .exchange = true, .collective = sum, .rank = comm.rank});
    const auto is_queued = [](const Mark& part) { return part.stream != nullptr; };
    if (std::all_of(sum->parts.begin(), sum->parts.end(), is_queued)) machine().incomplete.erase(sum);
    gpu.counts[COLLECTIVES] += 1;
    gpu.counts[BYTES_TO_PEERS] += 8 * request.count * (comm.clique->size - 1) / comm.clique->size;
    log(gpu, "all-reduce " + std::to_string(4 * request.count));
}

ncclComm_t join(const std::shared_ptr<Clique>& clique, int rank, Gpu& gpu) {
    check(gpu);
    may_synchronize(gpu);
    clique->joined += 1;
    log(gpu, "communicator");
    return new ncclComm{clique, size_t(rank), &gpu};
}

}  // namespace

const char* ncclGetErrorString(ncclResult_t result) {
    switch (result) {
        case ncclSuccess: return "no error";
        case ncclUnhandledCudaError: return "unhandled cuda error";
        case ncclSystemError: return "unhandled system error";
        case ncclInvalidArgument: return "invalid argument";
        case ncclInvalidUsage: return "invalid usage";
    }
    return "unknown result code";
}

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
    return nccl_call(__func__, [&](Lock&) {
        const uint64_t number = cliques.size();
        cliques[number] = std::make_shared<Clique>();
        *id = {};
        std::memcpy(id->internal, &number, sizeof number);
    });
}

// It returns when all ranks have called it.
ncclResult_t ncclCommInitRank(ncclComm_t* comm, int ranks, ncclUniqueId id, int rank) {
    return nccl_call(__func__, [&](Lock& lock) {
        uint64_t number;
        std::memcpy(&number, id.internal, sizeof number);
        require(cliques.count(number) && rank >= 0 && rank < ranks, CUDA_ERROR_INVALID_VALUE, "there is no such rank");
        const auto clique = cliques[number];
        clique->size = ranks;
        *comm = join(clique, rank, current_gpu());
        machine().changed.notify_all();
        machine().changed.wait(lock, [&] { return clique->joined == clique->size; });
    });
}

ncclResult_t ncclCommInitAll(ncclComm_t* comms, int count, const int* devices) {
    if (is_injected("nccl-refuses")) return ncclSystemError;
    return nccl_call(__func__, [&](Lock&) {
        require(std::set(devices, devices + count).size() == size_t(count), CUDA_ERROR_NOT_PERMITTED,
                "a GPU is named twice");
        const auto clique = std::make_shared<Clique>(Clique{size_t(count)});
        for (int rank = 0; rank < count; rank++) comms[rank] = join(clique, rank, gpu_at(devices[rank]));
    });
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* error) {
    return nccl_call(__func__, [&](Lock&) {
        require_live(comm);
        *error = ncclSuccess;
        for (const auto& [number, pending] : comm->clique->sums) {
            if (const auto sum = pending.lock(); sum && sum->noticed) *error = ncclSystemError;
        }
    });
}

// It waits for the rank's collectives to end, so on a GPU that hangs it never returns.
ncclResult_t ncclCommAbort(ncclComm_t comm) {
    return nccl_call(__func__, [&](Lock& lock) {
        require_live(comm);
        comm->aborted = true;
        for (const auto& [number, pending] : comm->clique->sums) {
            if (const auto sum = pending.lock()) sum->aborted[comm->rank] = true;
        }
        log(*comm->gpu, "abort");
        machine().changed.notify_all();
        wait(lock, *comm->gpu, {comm->last}, "aborting");
    });
}

ncclResult_t ncclGroupStart() {
    group_depth += 1;
    return ncclSuccess;
}

// The ranks are launched one by one. So other threads' calls can come between, and a failure can leave some ranks
// waiting for the rest.
ncclResult_t ncclGroupEnd() {
    return nccl_call(__func__, [&](Lock& lock) {
        require(group_depth > 0, CUDA_ERROR_NOT_PERMITTED, "no group has been started");
        if (--group_depth > 0) return;
        for (const Request& request : std::exchange(grouped, {})) {
            launch(request);
            machine().changed.wait_for(lock, std::chrono::microseconds(100));
        }
    });
}

ncclResult_t ncclAllReduce(const void* from, void* to, size_t count, ncclDataType_t type, ncclRedOp_t op,
                           ncclComm_t comm, CUstream stream) {
    return nccl_call(__func__, [&](Lock&) {
        require_live(comm);
        require(type == ncclFloat32 && op == ncclSum, CUDA_ERROR_INVALID_VALUE, "only sums of floats are emulated");
        require(machine().streams.count(stream) && stream->gpu == comm->gpu, CUDA_ERROR_INVALID_VALUE,
                "the stream is not of the communicator's GPU");
        const auto span = [&](const void* pointer) { return resolve(*comm->gpu, CUdeviceptr(pointer), 4 * count); };
        const Request request{span(from), span(to), count, comm, stream};
        if (group_depth > 0) return grouped.push_back(request);
        launch(request);
    });
}

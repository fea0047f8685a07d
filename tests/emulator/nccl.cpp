// NCCL's stand-in: its calls, for the GPUs of one process or of several on this machine.
//
// As in the real one, a collective waits for ever for a rank that never comes, and tells nobody of one that has died.
// Only an abort ends it, and leaves garbage in its result.

#include "nccl.h"

#include <unistd.h>

#include <cstdio>
#include <cstring>
#include <random>
#include <utility>

#include "clique.h"

using namespace emulator;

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

constexpr char ID_PREFIX[] = "emulated-nccl-";

// A call of `ncclCommInitRank`.
struct Applicant {
    std::string id;
    size_t ranks;
    ncclComm_t comm;
};

// One rank's call of a collective.
struct Request {
    Signature signature;
    Buffers buffers;
    ncclComm_t comm;
    Stream* stream;
};

// The calls that wait for `ncclGroupEnd`.
struct Group {
    std::vector<Applicant> applicants;
    std::vector<Request> requests;
};

auto& cliques = *new std::map<std::string, std::shared_ptr<Clique>>;
thread_local int group_depth = 0;
thread_local Group group;

// With no current context, the CUDA runtime under NCCL would open GPU 0.
ncclResult_t nccl_call(const char* name, const std::function<void(Lock&)>& body) {
    switch (call(name, [&](Lock& lock) { current_gpu(), body(lock); })) {
        case CUDA_SUCCESS: return ncclSuccess;
        case CUDA_ERROR_OPERATING_SYSTEM: return ncclSystemError;
        case CUDA_ERROR_INVALID_VALUE: return ncclInvalidArgument;
        case CUDA_ERROR_NOT_PERMITTED: return ncclInvalidUsage;
        default: return ncclUnhandledCudaError;
    }
}

void require_live(ncclComm_t comm) {
    require(comm && !comm->aborted, CUDA_ERROR_INVALID_VALUE, "the communicator has been aborted");
    require(comm->clique && comm->clique->formed, CUDA_ERROR_INVALID_VALUE, "the communicator has not been formed");
}

void join(ncclComm& comm, const std::shared_ptr<Clique>& clique) {
    check(*comm.gpu);
    may_synchronize(*comm.gpu);
    for (const auto& [rank, gpu] : clique->members)
        require(gpu != comm.gpu, CUDA_ERROR_NOT_PERMITTED, "a GPU is named twice");
    if (clique->board) clique->board->join(comm.rank);
    clique->members[comm.rank] = comm.gpu;
    comm.clique = clique;
    log(*comm.gpu, "communicator");
}

// All of them join before any waits for the other ranks.
void admit(Lock& lock, const std::vector<Applicant>& applicants) {
    for (const auto& [id, ranks, comm] : applicants) {
        if (is_injected("nccl-refuses")) throw Refusal{CUDA_ERROR_OPERATING_SYSTEM};
        auto& clique = cliques[id];
        if (!clique) clique = std::make_shared<Clique>(ranks);
        require(!clique->formed, CUDA_ERROR_NOT_PERMITTED, "the id has been used for another communicator");
        require(clique->size == ranks, CUDA_ERROR_NOT_PERMITTED, "the ranks disagree on how many they are");
        if (!clique->board) clique->board = std::make_shared<Board>(id, ranks);
        join(*comm, clique);
    }
    for (const Applicant& applicant : applicants) form(lock, applicant.comm->clique);
}

// If all ranks are in this process, the first to run does the work of all. If not, the proxy has done it.
void run_part(Operation& operation, size_t rank) {
    if (operation.finished) return;
    if (operation.aborted[rank]) return operation.spoil(rank);
    if (const auto inputs = operation.open_inputs()) operation.finish(combine(operation.signature, *inputs));
}

void launch(const Request& request) {
    const Signature& signature = request.signature;
    ncclComm& comm = *request.comm;
    Gpu& gpu = *comm.gpu;
    const auto operation = comm.clique->operation_at(comm.queued++, signature);
    if (gpu.error) machine().incomplete.erase(operation);
    check(gpu);
    const std::string disagreement = operation->signature.disagreement(signature, operation->name);
    require(disagreement.empty(), CUDA_ERROR_NOT_PERMITTED, disagreement);
    operation->buffers[comm.rank] = request.buffers;
    const auto run = [operation, &comm](Lock&) { run_part(*operation, comm.rank); };
    enqueue(*request.stream, {.after = {comm.last}});
    comm.last = enqueue(*request.stream, {.run = run, .exchange = true, .collective = operation, .rank = comm.rank});
    if (operation->is_queued()) machine().incomplete.erase(operation);
    if (!operation->remote.empty()) machine().changed.notify_all();
    gpu.counts[COLLECTIVES] += 1;
    gpu.counts[BYTES_TO_PEERS] += signature.sent_bytes(comm.rank);
    log(gpu, signature.name() + (" " + std::to_string(signature.bytes)));
}

// A call is in place if its buffers are the same, or if the smaller is the rank's own share of the larger. NCCL allows
// no other overlap.
Buffers resolve_buffers(const Signature& signature, const ncclComm& comm, CUdeviceptr from, CUdeviceptr to) {
    const size_t input_bytes = signature.input_bytes(comm.rank);
    const size_t output_bytes = signature.output_bytes(comm.rank);
    Buffers buffers;
    if (input_bytes > 0) buffers.input = resolve(*comm.gpu, from, input_bytes);
    if (output_bytes > 0) buffers.output = resolve(*comm.gpu, to, output_bytes);
    const bool overlap = buffers.input && buffers.output && from < to + output_bytes && to < from + input_bytes;
    const size_t share = comm.rank * signature.bytes;
    const bool in_place = signature.kind == REDUCE_SCATTER ? to == from + share
                          : signature.kind == ALL_GATHER   ? from == to + share
                                                           : from == to;
    require(!overlap || in_place, CUDA_ERROR_INVALID_VALUE, "the buffers overlap, and the call is not in place");
    return buffers;
}

// The kinds that have no root pass 0, and those that have no reduction pass `ncclSum`.
ncclResult_t collective(const char* name, Kind kind, const void* from, void* to, size_t count, ncclDataType_t type,
                        ncclRedOp_t op, int root, ncclComm_t comm, CUstream stream) {
    return nccl_call(name, [&](Lock&) {
        require_live(comm);
        const size_t bytes = type == ncclFloat32 ? count * sizeof(float) : count;
        const Signature signature{kind, bytes, size_t(root), comm->clique->size};
        require(!signature.sums() || (type == ncclFloat32 && op == ncclSum), CUDA_ERROR_INVALID_VALUE,
                "only sums of floats are emulated");
        require(type == ncclFloat32 || type == ncclUint8, CUDA_ERROR_INVALID_VALUE,
                "only floats and bytes are emulated");
        require(signature.root < signature.ranks, CUDA_ERROR_INVALID_VALUE, "the root is not a rank");
        require(machine().streams.count(stream) && stream->gpu == comm->gpu, CUDA_ERROR_INVALID_VALUE,
                "the stream is not of the communicator's GPU");
        const Buffers buffers = resolve_buffers(signature, *comm, CUdeviceptr(from), CUdeviceptr(to));
        const Request request{signature, buffers, comm, stream};
        if (group_depth > 0) return group.requests.push_back(request);
        launch(request);
    });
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

// The id is the name of a file, which the first rank to join makes.
ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
    return nccl_call(__func__, [&](Lock&) {
        std::random_device random;
        *id = {};
        std::snprintf(id->internal, sizeof id->internal, "%s%d-%08x%08x", ID_PREFIX, getpid(), random(), random());
    });
}

// It returns when all ranks have called it. In a group, `ncclGroupEnd` waits instead.
ncclResult_t ncclCommInitRank(ncclComm_t* comm, int ranks, ncclUniqueId id, int rank) {
    return nccl_call(__func__, [&](Lock& lock) {
        const std::string name(id.internal, strnlen(id.internal, sizeof id.internal));
        require(name.starts_with(ID_PREFIX) && name.find('/') == std::string::npos, CUDA_ERROR_INVALID_VALUE,
                "the id is not from ncclGetUniqueId");
        require(rank >= 0 && rank < ranks, CUDA_ERROR_INVALID_VALUE, "there is no such rank");
        *comm = new ncclComm{nullptr, size_t(rank), &current_gpu()};
        const Applicant applicant{name, size_t(ranks), *comm};
        if (group_depth > 0) return group.applicants.push_back(applicant);
        admit(lock, {applicant});
    });
}

ncclResult_t ncclCommInitAll(ncclComm_t* comms, int count, const int* devices) {
    if (is_injected("nccl-refuses")) return ncclSystemError;
    return nccl_call(__func__, [&](Lock&) {
        const auto clique = std::make_shared<Clique>(count);
        for (int rank = 0; rank < count; rank++) {
            comms[rank] = new ncclComm{nullptr, size_t(rank), &gpu_at(devices[rank])};
            join(*comms[rank], clique);
        }
        clique->formed = true;
    });
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* error) {
    return nccl_call(__func__, [&](Lock&) {
        require_live(comm);
        *error = comm->clique->share_failure() ? ncclSystemError : ncclSuccess;
    });
}

// It waits for the rank's collectives to end, so on a GPU that hangs it never returns.
ncclResult_t ncclCommAbort(ncclComm_t comm) {
    return nccl_call(__func__, [&](Lock& lock) {
        require_live(comm);
        comm->aborted = true;
        comm->clique->abort(comm->rank);
        log(*comm->gpu, "abort");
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
        const Group ended = std::exchange(group, {});
        admit(lock, ended.applicants);
        for (const Request& request : ended.requests) {
            launch(request);
            machine().changed.wait_for(lock, std::chrono::microseconds(100));
        }
    });
}

ncclResult_t ncclAllReduce(const void* from, void* to, size_t count, ncclDataType_t type, ncclRedOp_t op,
                           ncclComm_t comm, CUstream stream) {
    return collective(__func__, ALL_REDUCE, from, to, count, type, op, 0, comm, stream);
}

ncclResult_t ncclReduceScatter(const void* from, void* to, size_t share, ncclDataType_t type, ncclRedOp_t op,
                               ncclComm_t comm, CUstream stream) {
    return collective(__func__, REDUCE_SCATTER, from, to, share, type, op, 0, comm, stream);
}

ncclResult_t ncclReduce(const void* from, void* to, size_t count, ncclDataType_t type, ncclRedOp_t op, int root,
                        ncclComm_t comm, CUstream stream) {
    return collective(__func__, REDUCE, from, to, count, type, op, root, comm, stream);
}

ncclResult_t ncclAllGather(const void* from, void* to, size_t share, ncclDataType_t type, ncclComm_t comm,
                           CUstream stream) {
    return collective(__func__, ALL_GATHER, from, to, share, type, ncclSum, 0, comm, stream);
}

ncclResult_t ncclBroadcast(const void* from, void* to, size_t count, ncclDataType_t type, int root, ncclComm_t comm,
                           CUstream stream) {
    return collective(__func__, BROADCAST, from, to, count, type, ncclSum, root, comm, stream);
}

// The emulated GPUs and their streams, and the rules that every call of the driver must meet.
//
// One mutex guards all state. Each GPU has a thread that runs the work in its streams, and lets go of the mutex while
// a kernel or a callback runs. Work runs only once it is *wanted*: by a wait, by a callback, or by the seeded order.

#pragma once

#include <cuda.h>

#include <condition_variable>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <set>
#include <string>
#include <vector>

#include "settings.h"

namespace emulator {

using Gpu = CUctx_st;
using Stream = CUstream_st;
using Lock = std::unique_lock<std::mutex>;

// A place in a stream, which is reached when this many pieces of its work are done.
struct Mark {
    Stream* stream = nullptr;
    uint64_t position = 0;

    bool is_reached() const;
};

// Work that several GPUs run together. It starts when it is next in all of their streams.
struct Collective {
    std::string name;
    // Each rank's part, once it has been queued.
    std::vector<Mark> parts;
    // The ranks in other processes, which have no part here. If there are any, NCCL's proxy finishes the collective.
    std::set<size_t> remote;
    // The ranks whose part ends without the others.
    std::vector<bool> aborted;
    bool wanted = false;
    bool finished = false;
    // A link has failed, so only an abort ends it. NCCL may have noticed.
    bool stuck = false;
    bool noticed = false;

    // Whether all of this process's ranks have queued it.
    bool is_queued() const;
    // Whether all of this process's ranks have come to it, and it is not stuck.
    bool is_ready() const;
};

struct Work {
    std::function<void(Lock&)> run = [](Lock&) {};
    std::vector<Mark> after = {};
    // It runs even on a GPU that has failed, where other work is skipped.
    bool always = false;
    // It is a collective or a copy to a peer, and the GPU has yet to have its chance to die or hang in it.
    bool exchange = false;
    std::shared_ptr<Collective> collective = nullptr;
    size_t rank = 0;
    uint64_t serial = 0;
};

// The totals that `--stats` writes, in its order.
enum Count { LAUNCHES, LIBRARY_CALLS, COLLECTIVES, HOST_WAITS, BYTES_TO_HOST, BYTES_FROM_HOST, BYTES_TO_PEERS, COUNTS };

// Thrown inside a call of the driver, to end it with this result.
struct Refusal {
    CUresult result;
};

}  // namespace emulator

struct CUstream_st {
    emulator::Gpu* gpu;
    // It was made without CU_STREAM_NON_BLOCKING, so it takes turns with the null stream.
    bool blocking = false;
    bool destroyed = false;
    std::deque<emulator::Work> queue = {};
    uint64_t done = 0;
    uint64_t wanted = 0;

    emulator::Mark end() { return {this, done + queue.size()}; }
};

// A GPU, which is also its primary context.
struct CUctx_st {
    int index = 0;
    int retained = 0;
    // The null stream comes first.
    std::vector<emulator::Stream*> streams;
    // A sticky error: every later call gives it.
    CUresult error = CUDA_SUCCESS;
    // It runs nothing more, and does not say so.
    bool hung = false;
    bool running = false;
    // How often each kind of injected fault has had its chance.
    uint64_t allocations = 0;
    uint64_t kernels = 0;
    uint64_t exchanges = 0;
    // Not yet added to the file of totals.
    uint64_t counts[emulator::COUNTS] = {};
};

namespace emulator {

struct Machine {
    std::mutex mutex;
    std::condition_variable changed;
    bool initialized = false;
    std::vector<Gpu*> gpus;
    std::set<Stream*> streams;
    // Collectives that have yet to be queued on all of their GPUs in this process.
    std::set<std::shared_ptr<Collective>> incomplete;
};

// It is never destroyed, since the GPUs' threads outlive `main`.
Machine& machine();

// machine.cpp

// Runs the body of a call under the mutex, and gives its result.
CUresult call(const char* name, const std::function<void(Lock&)>& body);
// Reports that the program has broken a rule. With `--strict`, that ends the process.
void complain(const std::string& complaint);
// Unless the rule holds, complains and ends the call with `result`.
void require(bool holds, CUresult result, const std::string& complaint);
// Gives a GPU a sticky error, for something that its work did wrong.
void fault(Gpu& gpu, const std::string& complaint);
// Ends the call if the GPU has a sticky error.
void check(const Gpu& gpu);
Gpu& gpu_at(CUdevice index);
// The GPU whose context is current on this thread, even if it has failed.
Gpu& current_gpu();
Gpu& healthy_gpu();
bool has_current_context();
// Whether `--inject KIND:GPU:N` names this chance, the Nth of its kind.
bool strikes(const char* kind, const Gpu& gpu, uint64_t chance);

extern thread_local bool in_callback;

// scheduler.cpp

void start_worker(Gpu& gpu);
// A stream of the current context; null is its null stream.
Stream& own_stream(CUstream handle);
Mark enqueue(Stream& stream, Work work);
void want(Mark mark);
// Blocks the calling thread until the marks are reached, and counts it. `how` says in the log whether it would spin.
void wait(Lock& lock, Gpu& gpu, const std::vector<Mark>& marks, const char* how);
void wait_for_all(Lock& lock, Gpu& gpu);
// Some calls may wait for the whole GPU while they keep other threads from launching. Complains if that could never
// end.
void may_synchronize(const Gpu& gpu);

// records.cpp

void log(const Gpu& gpu, const std::string& event);
void write_totals();

}  // namespace emulator

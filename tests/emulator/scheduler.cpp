// Decides when the work in streams runs, and finds collectives that can never finish.

#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <random>
#include <thread>
#include <utility>

#include "machine.h"

namespace emulator {

namespace {

// The status with which a deadlock ends the process: EX_OSERR.
constexpr int DEADLOCK = 71;
// A stream that holds more work than this starts to run it, though nobody waits for it.
constexpr size_t DEEPEST_QUEUE = 1 << 16;

struct Order {
    const bool late = setting("ORDER") == "late";
    const bool eager = setting("ORDER") == "eager";
    std::mt19937_64 random{number("ORDER")};
    uint64_t serial = 0;
    // When work was last queued or finished.
    std::chrono::steady_clock::time_point moved;
};

Order& order() {
    static Order& order = *new Order;
    return order;
}

bool has_arrived(const Mark& part) {
    if (!part.stream) return false;
    const Gpu& gpu = *part.stream->gpu;
    return part.stream->done + 1 == part.position && !part.stream->queue.front().exchange && !gpu.error && !gpu.hung;
}

bool can_run(const Stream& stream) {
    if (stream.done >= stream.wanted || stream.gpu->hung) return false;
    if (stream.gpu->error) return true;
    const Work& work = stream.queue.front();
    if (!std::all_of(work.after.begin(), work.after.end(), std::mem_fn(&Mark::is_reached))) return false;
    const Collective* collective = work.collective.get();
    return !collective || collective->finished || collective->aborted[work.rank] ||
           (collective->remote.empty() && collective->is_ready());
}

// Another process may only be slow or stopped, and whatever else waits here may be waiting behind it.
bool awaits_another_process(const Gpu& gpu) {
    return std::any_of(gpu.streams.begin(), gpu.streams.end(), [](const Stream* stream) {
        const Collective* collective = stream->queue.empty() ? nullptr : stream->queue.front().collective.get();
        return collective && !collective->remote.empty() && collective->is_ready();
    });
}

// In the late order, the work that was queued last overtakes all that it may.
Stream* choose(Gpu& gpu) {
    std::vector<Stream*> able;
    for (Stream* stream : gpu.streams) {
        if (can_run(*stream)) able.push_back(stream);
    }
    if (able.empty()) return nullptr;
    const auto earlier = [](Stream* a, Stream* b) { return a->queue.front().serial < b->queue.front().serial; };
    if (order().late) return *std::max_element(able.begin(), able.end(), earlier);
    if (order().eager) return *std::min_element(able.begin(), able.end(), earlier);
    return able[order().random() % able.size()];
}

// A line for each collective of this GPU's that is wanted and waits for others in this process.
std::string blocked_collectives(const Gpu& gpu) {
    std::string lines;
    for (const Stream* stream : gpu.streams) {
        if (gpu.hung || stream->done >= stream->wanted || !stream->queue.front().collective) continue;
        const Collective& collective = *stream->queue.front().collective;
        for (size_t rank = 0; rank < collective.parts.size(); rank++) {
            const Mark& part = collective.parts[rank];
            if (collective.remote.count(rank) || has_arrived(part)) continue;
            const char* why = !part.stream                                        ? "has not queued it"
                              : part.stream->gpu->error || part.stream->gpu->hung ? "is on a GPU that has stopped"
                                                                                  : "has it behind other work";
            lines += "  GPU " + std::to_string(gpu.index) + " is in " + collective.name + ", and rank " +
                     std::to_string(rank) + " " + why + "\n";
        }
    }
    return lines;
}

// Sleeps until something changes. If nothing does for too long while a collective waits, ends the process.
void rest(Lock& lock, Gpu& gpu) {
    if (blocked_collectives(gpu).empty()) return machine().changed.wait(lock);
    const std::chrono::seconds patience(number("PATIENCE"));
    machine().changed.wait_for(lock, patience);
    const auto& gpus = machine().gpus;
    const auto is_busy = [](Gpu* any) { return any->running || choose(*any) || awaits_another_process(*any); };
    const bool busy = std::any_of(gpus.begin(), gpus.end(), is_busy);
    if (busy || std::chrono::steady_clock::now() - order().moved < patience || blocked_collectives(gpu).empty()) return;
    std::fprintf(stderr, "emulated CUDA: deadlock among collectives\n");
    for (const Gpu* any : gpus) std::fputs(blocked_collectives(*any).c_str(), stderr);
    _exit(DEADLOCK);
}

// Strikes a GPU as it comes to an exchange, so that none of the others can have finished theirs.
void inject_faults(Gpu& gpu) {
    for (Stream* stream : gpu.streams) {
        if (stream->done >= stream->wanted || !std::exchange(stream->queue.front().exchange, false)) continue;
        gpu.exchanges += 1;
        if (strikes("death", gpu, gpu.exchanges)) gpu.error = CUDA_ERROR_UNKNOWN;
        if (strikes("hang", gpu, gpu.exchanges)) gpu.hung = true;
        if (const auto& collective = stream->queue.front().collective) {
            collective->noticed |= strikes("nccl-error", gpu, gpu.exchanges);
            collective->stuck |= collective->noticed || strikes("nccl-stall", gpu, gpu.exchanges);
        }
        machine().changed.notify_all();
    }
}

void run_next(Lock& lock, Stream& stream) {
    Gpu& gpu = *stream.gpu;
    const Work& work = stream.queue.front();
    gpu.running = true;
    if (!gpu.error || work.always) work.run(lock);
    gpu.running = false;
    stream.queue.pop_front();
    stream.done += 1;
    order().moved = std::chrono::steady_clock::now();
}

void serve(Gpu& gpu) {
    Lock lock(machine().mutex);
    for (;;) {
        inject_faults(gpu);
        if (Stream* stream = choose(gpu)) {
            run_next(lock, *stream);
            machine().changed.notify_all();
        } else {
            const auto spent = [](Stream* stream) { return stream->destroyed && stream->queue.empty(); };
            gpu.streams.erase(std::remove_if(gpu.streams.begin(), gpu.streams.end(), spent), gpu.streams.end());
            rest(lock, gpu);
        }
    }
}

// In a seeded order, a random stream is now and then let run to a random place.
void hurry_at_random() {
    auto& random = order().random;
    if (random() % 4 != 0) return;
    const Gpu& gpu = *machine().gpus[random() % machine().gpus.size()];
    Stream* stream = gpu.streams[random() % gpu.streams.size()];
    want({stream, stream->done + random() % (stream->queue.size() + 1)});
}

}  // namespace

bool Mark::is_reached() const {
    return !stream || stream->done >= position;
}

bool Collective::is_queued() const {
    const size_t queued = std::count_if(parts.begin(), parts.end(), [](const Mark& part) { return part.stream; });
    return queued + remote.size() == parts.size();
}

bool Collective::is_ready() const {
    const size_t arrived = std::count_if(parts.begin(), parts.end(), has_arrived);
    return !stuck && arrived + remote.size() == parts.size();
}

void start_worker(Gpu& gpu) {
    std::thread(serve, std::ref(gpu)).detach();
}

Stream& own_stream(CUstream handle) {
    Gpu& gpu = current_gpu();
    if (!handle) return *gpu.streams[0];
    require(machine().streams.count(handle), CUDA_ERROR_INVALID_HANDLE, "the stream does not exist");
    require(handle->gpu == &gpu, CUDA_ERROR_INVALID_HANDLE, "the stream is not of the current context");
    return *handle;
}

Mark enqueue(Stream& stream, Work work) {
    Stream* null = stream.gpu->streams[0];
    for (Stream* other : stream.gpu->streams) {
        if ((&stream == null && other->blocking) || (stream.blocking && other == null)) {
            work.after.push_back(other->end());
        }
    }
    work.serial = order().serial++;
    order().moved = std::chrono::steady_clock::now();
    const Work& queued = stream.queue.emplace_back(std::move(work));
    if (queued.collective) queued.collective->parts[queued.rank] = stream.end();
    if (order().eager || (queued.collective && queued.collective->wanted)) want(stream.end());
    if (!order().eager && !order().late) hurry_at_random();
    if (stream.queue.size() > DEEPEST_QUEUE) want({&stream, stream.done + DEEPEST_QUEUE / 2});
    return stream.end();
}

void want(Mark mark) {
    std::vector<Mark> marks{mark};
    bool more = false;
    while (!marks.empty()) {
        const auto [stream, position] = marks.back();
        marks.pop_back();
        for (; stream && stream->wanted < position; stream->wanted++) {
            const Work& work = stream->queue[stream->wanted - stream->done];
            marks.insert(marks.end(), work.after.begin(), work.after.end());
            if (work.collective) {
                work.collective->wanted = true;
                marks.insert(marks.end(), work.collective->parts.begin(), work.collective->parts.end());
            }
            more = true;
        }
    }
    if (more) machine().changed.notify_all();
}

void wait(Lock& lock, Gpu& gpu, const std::vector<Mark>& marks, const char* how) {
    gpu.counts[HOST_WAITS] += 1;
    log(gpu, std::string("wait ") + how);
    write_totals();
    std::for_each(marks.begin(), marks.end(), want);
    machine().changed.wait(lock,
                           [&] { return std::all_of(marks.begin(), marks.end(), std::mem_fn(&Mark::is_reached)); });
}

void wait_for_all(Lock& lock, Gpu& gpu) {
    std::vector<Mark> ends;
    for (Stream* stream : gpu.streams) ends.push_back(stream->end());
    wait(lock, gpu, ends, "spinning");
}

void may_synchronize(const Gpu& gpu) {
    for (const auto& collective : machine().incomplete) {
        for (size_t rank = 0; rank < collective->parts.size(); rank++) {
            const Stream* stream = collective->parts[rank].stream;
            if (stream && stream->gpu == &gpu && !collective->aborted[rank]) {
                complain("a deadlock is possible: this call may wait for " + collective->name + " on GPU " +
                         std::to_string(gpu.index) + ", while it keeps the other ranks from queueing theirs");
            }
        }
    }
}

}  // namespace emulator

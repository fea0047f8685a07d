// The driver's calls for streams and events.

#include <chrono>
#include <optional>

#include "machine.h"

using namespace emulator;

using Stamp = std::optional<std::chrono::steady_clock::time_point>;

struct CUevent_st {
    Gpu* gpu;
    // A wait for it sleeps instead of spinning.
    bool sleeps;
    bool has_timing;
    Mark mark = {};
    // When its last recording was reached. It is null if there has been none, or if it has no timing.
    std::shared_ptr<Stamp> stamp = nullptr;
};

namespace {

std::set<CUevent>& events = *new std::set<CUevent>;

CUevent_st& known(CUevent event) {
    require(events.count(event), CUDA_ERROR_INVALID_HANDLE, "the event does not exist");
    return *event;
}

// A poll that fails starts the work. The second in a row for the same work counts as a wait.
void poll(Gpu& gpu, Mark mark) {
    thread_local Mark last;
    thread_local int failures = 0;
    check(gpu);
    if (mark.is_reached()) return;
    failures = last.stream == mark.stream && last.position == mark.position ? failures + 1 : 1;
    last = mark;
    if (failures == 2) {
        gpu.counts[HOST_WAITS] += 1;
        log(gpu, "wait spinning");
    }
    want(mark);
    throw Refusal{CUDA_ERROR_NOT_READY};
}

}  // namespace

CUresult cuCtxGetStreamPriorityRange(int* least, int* greatest) {
    return call(__func__, [&](Lock&) {
        healthy_gpu();
        if (least) *least = 0;
        if (greatest) *greatest = -5;
    });
}

// A priority is only a hint, so no order is ruled out by it.
CUresult cuStreamCreateWithPriority(CUstream* stream, unsigned flags, int) {
    return call(__func__, [&](Lock&) {
        Gpu& gpu = healthy_gpu();
        require(flags <= CU_STREAM_NON_BLOCKING, CUDA_ERROR_INVALID_VALUE, "the flags are unknown");
        *stream = new Stream{&gpu, flags != CU_STREAM_NON_BLOCKING};
        gpu.streams.push_back(*stream);
        machine().streams.insert(*stream);
    });
}

CUresult cuStreamCreate(CUstream* stream, unsigned flags) {
    return cuStreamCreateWithPriority(stream, flags, 0);
}

// Its work still runs.
CUresult cuStreamDestroy(CUstream handle) {
    return call(__func__, [&](Lock&) {
        require(handle, CUDA_ERROR_INVALID_HANDLE, "the null stream cannot be destroyed");
        Stream& stream = own_stream(handle);
        stream.destroyed = true;
        machine().streams.erase(handle);
        want(stream.end());
        check(*stream.gpu);
    });
}

CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned flags) {
    return call(__func__, [&](Lock&) {
        healthy_gpu();
        require(flags == 0, CUDA_ERROR_INVALID_VALUE, "the flags are unknown");
        enqueue(own_stream(stream), {.after = {known(event).mark}});
    });
}

// It is called once, with the GPU's error if there is one.
CUresult cuStreamAddCallback(CUstream handle, CUstreamCallback callback, void* data, unsigned flags) {
    return call(__func__, [&](Lock&) {
        Gpu& gpu = healthy_gpu();
        require(flags == 0, CUDA_ERROR_INVALID_VALUE, "the flags must be 0");
        const auto run = [=, &gpu](Lock& lock) {
            const CUresult status = gpu.error;
            lock.unlock();
            in_callback = true;
            callback(handle, status, data);
            in_callback = false;
            lock.lock();
        };
        want(enqueue(own_stream(handle), {.run = run, .always = true}));
    });
}

CUresult cuStreamSynchronize(CUstream stream) {
    return call(__func__, [&](Lock& lock) {
        wait(lock, current_gpu(), {own_stream(stream).end()}, "spinning");
        healthy_gpu();
    });
}

CUresult cuStreamQuery(CUstream stream) {
    return call(__func__, [&](Lock&) { poll(current_gpu(), own_stream(stream).end()); });
}

CUresult cuCtxSynchronize() {
    return call(__func__, [&](Lock& lock) {
        wait_for_all(lock, current_gpu());
        healthy_gpu();
    });
}

CUresult cuEventCreate(CUevent* event, unsigned flags) {
    return call(__func__, [&](Lock&) {
        const unsigned known_flags = CU_EVENT_BLOCKING_SYNC | CU_EVENT_DISABLE_TIMING;
        require((flags & ~known_flags) == 0, CUDA_ERROR_INVALID_VALUE, "the flags are unknown");
        *event = new CUevent_st{&healthy_gpu(), (flags & CU_EVENT_BLOCKING_SYNC) != 0,
                                (flags & CU_EVENT_DISABLE_TIMING) == 0};
        events.insert(*event);
    });
}

CUresult cuEventDestroy(CUevent event) {
    return call(__func__, [&](Lock&) {
        const Gpu& gpu = *known(event).gpu;
        events.erase(event);
        delete event;
        check(gpu);
    });
}

CUresult cuEventRecord(CUevent event, CUstream stream) {
    return call(__func__, [&](Lock&) {
        require(known(event).gpu == &healthy_gpu(), CUDA_ERROR_INVALID_HANDLE, "the event is of another context");
        Stream& own = own_stream(stream);
        if (!event->has_timing) {
            event->mark = enqueue(own, {});
            return;
        }
        const auto stamp = event->stamp = std::make_shared<Stamp>();
        const auto note = [stamp] { *stamp = std::chrono::steady_clock::now(); };
        // A stream with nothing to do reaches it at once, whether or not anything waits.
        if (stream && !own.blocking && own.queue.empty()) {
            note();
            event->mark = own.end();
        } else {
            event->mark = enqueue(own, {.run = [note](Lock&) { note(); }});
        }
    });
}

// The times are the host's, as it ran the work. They show order, and say nothing of a GPU's speed.
CUresult cuEventElapsedTime(float* milliseconds, CUevent start, CUevent end) {
    return call(__func__, [&](Lock&) {
        require(known(start).stamp && known(end).stamp, CUDA_ERROR_INVALID_HANDLE,
                "an event has no timing, or has not been recorded");
        require(start->gpu == end->gpu, CUDA_ERROR_INVALID_HANDLE, "the events are of different contexts");
        if (!*start->stamp || !*end->stamp) throw Refusal{CUDA_ERROR_NOT_READY};
        *milliseconds = std::chrono::duration<float, std::milli>(**end->stamp - **start->stamp).count();
    });
}

// The header gives that name to its second version. Drivers keep the first.
#undef cuEventElapsedTime
extern "C" CUresult cuEventElapsedTime(float* milliseconds, CUevent start, CUevent end) {
    return cuEventElapsedTime_v2(milliseconds, start, end);
}

CUresult cuEventSynchronize(CUevent handle) {
    return call(__func__, [&](Lock& lock) {
        const CUevent_st event = known(handle);
        wait(lock, *event.gpu, {event.mark}, event.sleeps ? "sleeping" : "spinning");
        check(*event.gpu);
    });
}

CUresult cuEventQuery(CUevent event) {
    return call(__func__, [&](Lock&) { poll(*known(event).gpu, known(event).mark); });
}

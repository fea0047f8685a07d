// Runs a kernel's threads. Those of a kernel with barriers are fibers, each on a stack of its own.

#include "blocks.h"

#include <setjmp.h>
#include <signal.h>
#include <ucontext.h>

#include <cstring>

#include "memory.h"

namespace emulator {

__thread Place place;

namespace {

constexpr size_t STACK_BYTES = 64 << 10;
// In place of a barrier's line.
constexpr int ENDED = -1;

struct Fiber {
    std::unique_ptr<char[]> stack{new char[STACK_BYTES]};
    jmp_buf resume;
    // The barrier that it is at.
    int line = 0;
};

struct Runner {
    std::deque<Fiber> fibers;
    Fiber* running = nullptr;
    jmp_buf scheduler;
    sigjmp_buf on_bad_access;
    const Entry* entry = nullptr;
    void** arguments = nullptr;
};

// Set while this host thread runs a kernel.
__thread Runner* active __attribute__((tls_model("initial-exec")));
struct sigaction earlier_handler;

void on_segmentation_fault(int, siginfo_t*, void*) {
    if (active) siglongjmp(active->on_bad_access, 1);
    // It is the program's own. The instruction is tried again, and meets the handler that was there before.
    sigaction(SIGSEGV, &earlier_handler, nullptr);
}

void catch_bad_accesses() {
    struct sigaction handler = {};
    handler.sa_sigaction = on_segmentation_fault;
    handler.sa_flags = SA_SIGINFO | SA_NODEFER | SA_ONSTACK;
    sigaction(SIGSEGV, &handler, &earlier_handler);
}

void fiber_main() {
    for (;;) {
        barrier(ENDED);
        active->entry->run(active->arguments);
    }
}

// `ucontext` starts a fiber. After that `_longjmp` switches to it, which makes no system call.
void add_fiber() {
    active->running = &active->fibers.emplace_back();
    ucontext_t context;
    getcontext(&context);
    context.uc_stack = {active->running->stack.get(), 0, STACK_BYTES};
    makecontext(&context, fiber_main, 0);
    if (!_setjmp(active->scheduler)) setcontext(&context);
}

__attribute__((noinline)) void resume(Fiber& fiber) {
    active->running = &fiber;
    if (!_setjmp(active->scheduler)) _longjmp(fiber.resume, 1);
}

template <class Visit>
void for_each(Dim size, bool backwards, Dim& index, Visit visit) {
    const auto at = [=](unsigned step, unsigned count) { return backwards ? count - 1 - step : step; };
    for (unsigned z = 0; z < size.z; z++) {
        for (unsigned y = 0; y < size.y; y++) {
            for (unsigned x = 0; x < size.x; x++) {
                index = {at(x, size.x), at(y, size.y), at(z, size.z)};
                visit();
            }
        }
    }
}

// Returns false if threads waited at different barriers.
bool run_block(Dim threads, bool backwards) {
    bool agreed = true;
    bool starting = true;
    for (int line = 0; line != ENDED; starting = false) {
        line = ENDED;
        auto fiber = active->fibers.begin();
        for_each(threads, backwards, place.thread, [&] {
            Fiber& own = *fiber++;
            if (starting || own.line != ENDED) resume(own);
            if (own.line == ENDED) return;
            agreed &= line == ENDED || line == own.line;
            line = own.line;
        });
    }
    return agreed;
}

bool run_blocks(const Grid& grid, bool backwards) {
    const Entry& entry = *active->entry;
    while (entry.has_barriers && active->fibers.size() < grid.threads.x * grid.threads.y * grid.threads.z) add_fiber();
    bool agreed = true;
    for_each(grid.blocks, backwards, place.block, [&] {
        std::memset(place.dynamic_shared, 0xff, grid.shared_bytes);
        if (entry.has_barriers) {
            agreed &= run_block(grid.threads, backwards);
        } else {
            for_each(grid.threads, backwards, place.thread, [&] { entry.run(active->arguments); });
        }
    });
    return agreed;
}

}  // namespace

void barrier(int line) {
    active->running->line = line;
    if (!_setjmp(active->running->resume)) _longjmp(active->scheduler, 1);
}

std::string run_grid(const Entry& entry, void** arguments, const Grid& grid, bool backwards) {
    static std::once_flag handler;
    std::call_once(handler, catch_bad_accesses);
    thread_local Runner runner;
    runner.entry = &entry;
    runner.arguments = arguments;
    const Guarded shared(grid.shared_bytes);
    place = {{}, {}, grid.threads, grid.blocks, shared.data};

    if (sigsetjmp(runner.on_bad_access, 0)) {
        active = nullptr;
        runner.fibers.clear();
        return "goes outside its memory";
    }
    active = &runner;
    const bool agreed = run_blocks(grid, backwards);
    active = nullptr;
    return agreed ? "" : "has threads of one block at different barriers";
}

}  // namespace emulator

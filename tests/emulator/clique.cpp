#include "clique.h"

#include <algorithm>
#include <chrono>
#include <thread>
#include <utility>

namespace emulator {

namespace {

// Another process cannot wake this one, so this looks again and again: less often as time passes, and with the mutex
// let go in between.
void poll_until(Lock& lock, const std::function<bool()>& holds) {
    using namespace std::chrono;
    const auto start = steady_clock::now();
    while (!holds()) {
        const auto waited = steady_clock::now() - start;
        machine().changed.wait_for(lock, std::clamp<nanoseconds>(waited / 8, 50us, 5ms));
    }
}

class Proxy {
public:
    explicit Proxy(std::shared_ptr<Clique> clique) : clique(clique), board(clique->board) {}

    // Runs the collectives in their order, until one cannot finish.
    void serve() {
        for (;; number++) {
            machine().changed.wait(lock, [&] { return clique->aborts > 0 || queued(); });
            const auto operation = queued();
            if (!operation || !run(*operation)) return;
            machine().changed.notify_all();
        }
    }

private:
    std::shared_ptr<Operation> queued() const {
        const auto found = clique->operations.find(number);
        return found == clique->operations.end() ? nullptr : found->second.lock();
    }

    // Waits until the members are all in the collective and the condition holds. False if a member is aborted first.
    bool await(const Operation& operation, const std::function<bool()>& holds) {
        poll_until(lock, [&] {
            clique->share_failure();
            // Work runs only once it is wanted, and it may be another process that wants this.
            if (board->has_any_posted(number)) std::for_each(operation.parts.begin(), operation.parts.end(), want);
            return clique->aborts > 0 || (operation.is_ready() && holds());
        });
        return clique->aborts == 0;
    }

    bool check_agreement(Operation& operation) {
        for (size_t rank = 0; rank < clique->size; rank++) {
            const std::string complaint = operation.signature.disagreement(board->signature_of(rank), operation.name);
            if (complaint.empty()) continue;
            complain(complaint);
            operation.stuck = true;
            operation.noticed = true;
            return false;
        }
        return true;
    }

    std::vector<char> combine_posted(const Signature& signature) const {
        std::vector<std::vector<char>> copies(clique->size);
        std::vector<const char*> inputs;
        for (size_t rank = 0; rank < clique->size; rank++) {
            copies[rank] = board->input_of(rank);
            inputs.push_back(copies[rank].data());
        }
        return combine(signature, inputs);
    }

    // A process that posts and then dies or aborts never acknowledges, so the others cannot finish without it.
    bool run(Operation& operation) {
        if (!await(operation, [] { return true; })) return false;
        const auto inputs = operation.open_inputs();
        machine().changed.notify_all();
        if (!inputs || !operation.is_ready()) return false;
        for (const auto& [rank, gpu] : clique->members) board->post(number, rank, operation.signature, (*inputs)[rank]);

        if (!await(operation, [&] { return board->have_all_posted(number); })) return false;
        if (!check_agreement(operation)) return false;
        const std::vector<char> result = combine_posted(operation.signature);
        for (const auto& [rank, gpu] : clique->members) board->acknowledge(number, rank);

        if (!await(operation, [&] { return board->have_all_acknowledged(number); })) return false;
        operation.finish(result);
        return true;
    }

    Lock lock{machine().mutex};
    const std::shared_ptr<Clique> clique;
    const std::shared_ptr<Board> board;
    // The place of the collective that it is at.
    uint64_t number = 0;
};

}  // namespace

std::shared_ptr<Operation> Clique::operation_at(uint64_t number, const Signature& signature) {
    while (!operations.empty() && operations.begin()->second.expired()) operations.erase(operations.begin());
    if (const auto begun = operations[number].lock()) return begun;
    const auto operation = std::make_shared<Operation>();
    operation->name = signature.name() + (" " + std::to_string(number + 1));
    operation->signature = signature;
    operation->parts.resize(size);
    operation->aborted.resize(size);
    operation->buffers.resize(size);
    for (size_t rank = 0; rank < size; rank++) {
        if (!members.count(rank)) operation->remote.insert(rank);
    }
    operations[number] = operation;
    machine().incomplete.insert(operation);
    return operation;
}

bool Clique::share_failure() {
    bool noticed = false;
    for (const auto& [number, pending] : operations) {
        if (const auto operation = pending.lock()) noticed |= operation->noticed;
    }
    if (board && noticed) board->fail();
    return board ? board->has_failed() : noticed;
}

void Clique::abort(size_t rank) {
    for (const auto& [number, pending] : operations) {
        if (const auto operation = pending.lock()) operation->aborted[rank] = true;
    }
    if (++aborts == members.size()) board = nullptr;
    machine().changed.notify_all();
}

// Each thread that has brought a member calls this, and the first to wake does the rest.
void form(Lock& lock, const std::shared_ptr<Clique>& clique) {
    poll_until(lock, [&] { return clique->formed || clique->board->have_all_joined(); });
    if (std::exchange(clique->formed, true)) return;
    if (clique->members.size() == clique->size) {
        clique->board = nullptr;
    } else {
        std::thread([clique] { Proxy(clique).serve(); }).detach();
    }
}

}  // namespace emulator

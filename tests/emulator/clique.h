// What the ranks of one communicator share within a process, and how they keep step with those in other processes.
//
// If there are such ranks, a thread that NCCL would call a proxy runs the collectives, through a `Board`. The GPUs' own
// threads never wait for another process, so their other streams go on.

#pragma once

#include <map>

#include "board.h"

namespace emulator {

struct Clique {
    explicit Clique(size_t size) : size(size) {}

    const size_t size;
    // The GPU of each rank that is in this process.
    std::map<size_t, Gpu*> members;
    // All ranks have joined.
    bool formed = false;
    // How many members have been aborted. After the first, no collective with other processes can finish.
    size_t aborts = 0;
    // The collectives that some member has yet to finish, by their places in the order that all ranks must keep.
    std::map<uint64_t, std::weak_ptr<Operation>> operations;
    // There while ranks join, and then for as long as there are members and ranks in other processes.
    std::shared_ptr<Board> board;

    // The collective at this place. The first member to come to it makes it, with this signature.
    std::shared_ptr<Operation> operation_at(uint64_t number, const Signature& signature);
    // Whether NCCL has noticed an error in any process. If it has in this one, the others are told.
    bool share_failure();
    // Makes a member leave its collectives.
    void abort(size_t rank);
};

// Blocks until all ranks have joined the clique's board, and starts its proxy if it needs one.
void form(Lock& lock, const std::shared_ptr<Clique>& clique);

}  // namespace emulator

// The file through which the processes of one communicator meet, and pass each other the inputs of its collectives.
//
// It is in the temporary folder, and is named by the communicator's id. The last rank to join removes the name, so the
// file goes when its processes do, however they end. Until then it holds no inputs.
//
// It holds one collective at a time. Each rank posts its input, reads the others' once all have posted, and
// acknowledges them. It may post again once all have acknowledged. No method waits for another process.

#pragma once

#include "operation.h"

namespace emulator {

class Board {
public:
    // Ends the call if the file cannot be opened, or is for another number of ranks.
    Board(const std::string& id, size_t ranks);
    Board(const Board&) = delete;
    ~Board();

    // Ends the call if the rank is taken.
    void join(size_t rank);
    bool have_all_joined() const;

    // A communicator's collectives are numbered from 0.
    void post(uint64_t number, size_t rank, const Signature& signature, const char* input);
    bool has_any_posted(uint64_t number) const;
    bool have_all_posted(uint64_t number) const;
    Signature signature_of(size_t rank) const;
    std::vector<char> input_of(size_t rank) const;
    void acknowledge(uint64_t number, size_t rank);
    bool have_all_acknowledged(uint64_t number) const;

    // Tells every process that NCCL has noticed an error.
    void fail();
    bool has_failed() const;

private:
    struct Header;
    struct Slot;

    size_t mapped_bytes() const;
    size_t input_offset(size_t rank) const;
    void close();

    const std::string path;
    const size_t ranks;
    int file = -1;
    // The file has a header, a slot for each rank, and then the inputs, which are not mapped.
    Header* header = nullptr;
    Slot* slots = nullptr;
};

}  // namespace emulator

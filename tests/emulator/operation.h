// NCCL's kinds of collective: what each rank gives and gets, and what it sends on the way.

#pragma once

#include <optional>

#include "memory.h"

namespace emulator {

enum Kind { ALL_REDUCE, REDUCE_SCATTER, REDUCE, ALL_GATHER, BROADCAST };

// What all ranks of a collective must agree on.
struct Signature {
    Kind kind;
    // The call's count, in bytes. In a reduce-scatter or an all-gather, that is one rank's share.
    size_t bytes;
    // Zero for the kinds that have none.
    size_t root;
    size_t ranks;

    const char* name() const;
    bool sums() const;
    // The sizes of a rank's buffers. One that it does not use has no bytes.
    size_t input_bytes(size_t rank) const;
    size_t output_bytes(size_t rank) const;
    // What a rank sends to the next one in a ring.
    size_t sent_bytes(size_t rank) const;
    // The complaint if another rank's signature differs, and otherwise an empty string.
    std::string disagreement(const Signature& other, const std::string& collective) const;
};

// A rank's memory. A buffer is missing if the rank does not use it, or is in another process.
struct Buffers {
    std::optional<Span> input;
    std::optional<Span> output;
};

// One collective of a communicator, as this process sees it.
struct Operation : Collective {
    Signature signature;
    std::vector<Buffers> buffers;

    // Each rank's input, or null where it is missing. Gives nothing, with a fault, unless the memory is there now.
    std::optional<std::vector<const char*>> open_inputs() const;
    // Writes the outputs of this process's ranks, from the result of `combine`.
    void finish(const std::vector<char>& result);
    // Fills the output of a rank that leaves early with garbage.
    void spoil(size_t rank) const;
};

// The sum of all ranks' inputs, or the inputs end to end. Both go by rank, so every process gets the same bits.
std::vector<char> combine(const Signature& signature, const std::vector<const char*>& inputs);

}  // namespace emulator

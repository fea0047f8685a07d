#include "operation.h"

#include <algorithm>
#include <cstring>

namespace emulator {

namespace {

// Within one process, NCCL's kernels go straight to the buffers of peers that they can reach.
void check_access(const Operation& operation) {
    if (is_injected("no-peer-access")) return;
    for (const Mark& part : operation.parts) {
        for (const auto& [input, output] : operation.buffers) {
            if (!part.stream || !output || is_mapped(*output->allocation, *part.stream->gpu)) continue;
            return fault(*part.stream->gpu,
                         operation.name + " writes to a peer's pool that has not been shared with it");
        }
    }
}

}  // namespace

const char* Signature::name() const {
    constexpr const char* NAMES[] = {"all-reduce", "reduce-scatter", "reduce", "all-gather", "broadcast"};
    return NAMES[kind];
}

bool Signature::sums() const {
    return kind != ALL_GATHER && kind != BROADCAST;
}

size_t Signature::input_bytes(size_t rank) const {
    if (kind == BROADCAST && rank != root) return 0;
    return kind == REDUCE_SCATTER ? ranks * bytes : bytes;
}

size_t Signature::output_bytes(size_t rank) const {
    if (kind == REDUCE && rank != root) return 0;
    return kind == ALL_GATHER ? ranks * bytes : bytes;
}

// A reduce goes round the ring once and ends at the root. A broadcast starts there.
size_t Signature::sent_bytes(size_t rank) const {
    switch (kind) {
        case ALL_REDUCE: return 2 * bytes * (ranks - 1) / ranks;
        case REDUCE_SCATTER:
        case ALL_GATHER: return bytes * (ranks - 1);
        case REDUCE: return rank == root ? 0 : bytes;
        case BROADCAST: return (rank + 1) % ranks == root ? 0 : bytes;
    }
    return 0;
}

std::string Signature::disagreement(const Signature& other, const std::string& collective) const {
    const char* subject = kind != other.kind     ? "kind"
                          : bytes != other.bytes ? "size"
                          : root != other.root   ? "root"
                                                 : nullptr;
    return subject ? std::string("the ranks disagree on the ") + subject + " of " + collective : "";
}

std::optional<std::vector<const char*>> Operation::open_inputs() const {
    check_access(*this);
    std::vector<const char*> inputs;
    for (const auto& [input, output] : buffers) {
        inputs.push_back(input ? input->open(*input->allocation->gpu, name) : nullptr);
        if (input && !inputs.back()) return std::nullopt;
    }
    return inputs;
}

void Operation::finish(const std::vector<char>& result) {
    for (size_t rank = 0; rank < buffers.size(); rank++) {
        const auto& output = buffers[rank].output;
        const size_t start = signature.kind == REDUCE_SCATTER ? rank * signature.bytes : 0;
        if (char* data = output ? output->open(*output->allocation->gpu, name) : nullptr)
            std::memcpy(data, result.data() + start, signature.output_bytes(rank));
    }
    finished = true;
}

void Operation::spoil(size_t rank) const {
    const auto& output = buffers[rank].output;
    if (char* data = output ? output->open(*output->allocation->gpu, name) : nullptr)
        std::memset(data, 0x3f, signature.output_bytes(rank));
}

std::vector<char> combine(const Signature& signature, const std::vector<const char*>& inputs) {
    if (!signature.sums()) {
        std::vector<char> joined;
        for (size_t rank = 0; rank < inputs.size(); rank++)
            joined.insert(joined.end(), inputs[rank], inputs[rank] + signature.input_bytes(rank));
        return joined;
    }
    std::vector<char> sum(signature.input_bytes(0), 0);
    if (is_injected("nccl-zeros")) return sum;
    const size_t count = sum.size() / sizeof(float);
    auto* totals = reinterpret_cast<float*>(sum.data());
    for (const char* input : inputs)
        std::transform(totals, totals + count, reinterpret_cast<const float*>(input), totals, std::plus());
    return sum;
}

}  // namespace emulator

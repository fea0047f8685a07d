// What a kernel that has been compiled for the host shares with the driver's stand-in.

#pragma once

namespace emulator {

struct Dim {
    unsigned x, y, z;
};

// Where the CUDA thread that is running stands.
struct Place {
    Dim thread, block, block_size, grid_size;
    void* dynamic_shared;
};

struct Parameter {
    unsigned size;
    bool is_pointer;
};

struct Entry {
    void (*run)(void** arguments);
    // Ends with one of size 0.
    const Parameter* parameters;
    // From `__launch_bounds__`.
    unsigned max_threads;
    bool has_barriers;
};

extern __thread Place place __attribute__((tls_model("initial-exec")));

// Returns when every thread of the block has come to a barrier, or ended.
void barrier(int line);

}  // namespace emulator

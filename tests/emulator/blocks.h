// Runs a kernel's threads on the calling host thread.

#pragma once

#include <string>

#include "device/abi.h"

namespace emulator {

struct Grid {
    Dim blocks;
    Dim threads;
    unsigned shared_bytes;
};

// Blocks run one after another, and between two barriers so do a block's threads: forwards or backwards, so that a
// missing barrier spoils the result one way or the other. Returns what the kernel did wrong, or an empty string.
std::string run_grid(const Entry& entry, void** arguments, const Grid& grid, bool backwards);

}  // namespace emulator

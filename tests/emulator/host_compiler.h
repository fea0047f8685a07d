// Compiles CUDA source for the host.

#pragma once

#include <string>

namespace emulator {

// Loads the source as a shared library, with an `Entry` named `emulated_NAME` for each kernel. Libraries are kept on
// disk. Returns null, with the compiler's messages on stderr, if it does not compile.
void* load_for_host(const std::string& source);

}  // namespace emulator

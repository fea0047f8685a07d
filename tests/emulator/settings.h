// What kind of machine is emulated, and what goes wrong in it. `scripts/emulate-cuda` passes it in the environment.

#pragma once

#include <cstdint>
#include <cstdlib>
#include <string>

namespace emulator {

// The value of EMULATED_CUDA_<name>, or an empty string.
inline std::string setting(const std::string& name) {
    const char* value = std::getenv(("EMULATED_CUDA_" + name).c_str());
    return value ? value : "";
}

inline uint64_t number(const std::string& name) {
    return std::strtoull(setting(name).c_str(), nullptr, 10);
}

// A version written as MAJOR.MINOR.
struct Version {
    int major = 0;
    int minor = 0;

    explicit Version(const std::string& text)
        : major(std::atoi(text.c_str())), minor(std::atoi(text.c_str() + text.find('.') + 1)) {}
};

// Whether `--inject` has named this fault.
inline bool is_injected(const std::string& fault) {
    return (" " + setting("INJECT") + " ").find(" " + fault + " ") != std::string::npos;
}

}  // namespace emulator

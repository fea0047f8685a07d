// What the stand-ins for NVRTC and the driver agree on about compiled kernels, and how both cache their work.

#pragma once

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <sstream>
#include <string>

namespace emulator {

// A name for a kernel's source. cubecl declares the types ahead of the kernel in no fixed order, which is ignored.
inline std::string fingerprint(const std::string& source) {
    const size_t kernel = std::min(source.find("__global__"), source.size());
    const std::hash<std::string> hash;
    size_t sum = hash(source.substr(kernel));
    std::istringstream declarations(source.substr(0, kernel));
    for (std::string line; std::getline(declarations, line);) sum += hash(line);
    return std::to_string(sum);
}

// Keeps other threads and processes from the work that a file stands for, since several GPUs often want it at once.
class FileLock {
public:
    explicit FileLock(const std::string& path) : file(open(path.c_str(), O_CREAT | O_RDONLY | O_CLOEXEC, 0644)) {
        flock(file, LOCK_EX);
    }
    FileLock(const FileLock&) = delete;
    ~FileLock() {
        flock(file, LOCK_UN);
        close(file);
    }

private:
    int file;
};

// The first line of what NVRTC's stand-in returns: "cubin" or "ptx", the architecture, and NVRTC's version.
// The kernel's source follows it.
constexpr char IMAGE_HEADER[] = "// emulated %7s %d %d.%d\n";

}  // namespace emulator

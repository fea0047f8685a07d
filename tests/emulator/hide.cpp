// Preloaded into the program, so that `dlopen` gives it the stand-ins and none of NVIDIA's real libraries, even by
// their full paths. Libraries that a program is linked against are left alone, since libtorch cannot start without
// them.
//
// Every process under the emulator loads this, so it uses only the C library.

#include <dlfcn.h>
#include <limits.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>

namespace {

struct StandIn {
    // Its folder, and its name in `--without`.
    const char* name;
    const char* file;
};

constexpr StandIn STAND_INS[] = {
    {"driver", "libcuda.so.1"},
    {"nvrtc", "libnvrtc.so.13"},
    {"nccl", "libnccl.so.2"},
    {"cublaslt", "libcublasLt.so.13"},
};
constexpr const char* HIDDEN[] = {"libcuda.so", "libcudart.so", "libcublas", "libcudnn", "libnccl.so", "libnvrtc.so"};

bool starts_with(const char* text, const char* start) {
    return std::strncmp(text, start, std::strlen(start)) == 0;
}

// The file to open in place of `asked`. That of a hidden library does not exist.
const char* substitute(const char* asked) {
    const char* home = std::getenv("EMULATED_CUDA_HOME");
    const char* present = std::getenv("EMULATED_CUDA_LIBRARIES");
    if (!asked || !home || !present) return asked;
    const char* slash = std::strrchr(asked, '/');
    const char* file = slash ? slash + 1 : asked;
    static thread_local char path[PATH_MAX];
    for (const StandIn& stand_in : STAND_INS) {
        if (std::strcmp(file, stand_in.file) != 0 || !std::strstr(present, stand_in.name)) continue;
        // The real NVRTC needs no GPU, and its stand-in opens it by its path.
        if (slash && starts_with(file, "libnvrtc")) return asked;
        std::snprintf(path, sizeof path, "%s/%s/%s", home, stand_in.name, file);
        if (!slash || std::strcmp(asked, path) == 0) return path;
    }
    for (const char* start : HIDDEN) {
        if (!starts_with(file, start)) continue;
        std::snprintf(path, sizeof path, "%s/hidden/by-the-emulator/%s", home, file);
        return path;
    }
    return asked;
}

}  // namespace

// The real one searches the folders of whichever library its return address is in, so it must be reached by a jump.
void* dlopen(const char* file, int flags) noexcept {
    const auto real = reinterpret_cast<decltype(&dlopen)>(dlsym(RTLD_NEXT, "dlopen"));
    return real(substitute(file), flags);
}

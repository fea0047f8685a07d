// NVRTC's stand-in. The real NVRTC must accept a program; its "machine code" is then the source, for the driver's
// stand-in to compile for the host.

#include <dlfcn.h>
#include <nvrtc.h>

#include <cstdio>
#include <cstring>
#include <fstream>
#include <vector>

#include "images.h"
#include "settings.h"

using namespace emulator;

struct _nvrtcProgram {
    std::string source;
    std::vector<std::string> headers;
    std::vector<std::string> header_names;
    std::string log = "";
    // 0 until it has been compiled.
    int architecture = 0;
    // It was compiled for a GPU, `sm_`, and not only to PTX, `compute_`.
    bool has_cubin = false;
};

namespace {

void* real_library() {
    static void* library = [] {
        const std::string folder = setting("TOOLKIT") + "/lib/";
        dlopen((folder + "libnvrtc-builtins.so.13.0").c_str(), RTLD_NOW);
        void* loaded = dlopen((folder + "libnvrtc.so.13").c_str(), RTLD_NOW);
        if (!loaded) {
            std::fprintf(stderr, "emulated CUDA: cannot load the real NVRTC: %s\n", dlerror());
            std::abort();
        }
        return loaded;
    }();
    return library;
}

#define REAL(function) reinterpret_cast<decltype(&function)>(dlsym(real_library(), #function))

std::vector<const char*> pointers(const std::vector<std::string>& texts) {
    std::vector<const char*> pointers;
    for (const std::string& text : texts) pointers.push_back(text.c_str());
    return pointers;
}

nvrtcResult compile_for_real(_nvrtcProgram& program, std::vector<std::string> options) {
    // Its own cache needs private parts of the real driver.
    options.push_back("--no-cache");
    nvrtcProgram real;
    nvrtcResult result =
        REAL(nvrtcCreateProgram)(&real, program.source.c_str(), nullptr, program.headers.size(),
                                 pointers(program.headers).data(), pointers(program.header_names).data());
    if (result != NVRTC_SUCCESS) return result;
    result = REAL(nvrtcCompileProgram)(real, options.size(), pointers(options).data());
    size_t size = 1;
    REAL(nvrtcGetProgramLogSize)(real, &size);
    program.log.resize(size - 1);
    REAL(nvrtcGetProgramLog)(real, program.log.data());
    REAL(nvrtcDestroyProgram)(&real);
    return result;
}

// The source with the program's own headers in place.
std::string image(const _nvrtcProgram& program, const char* kind) {
    const Version version(setting("NVRTC"));
    std::string source = program.source;
    for (size_t number = 0; number < program.headers.size(); number++) {
        const std::string include = "#include <" + program.header_names[number] + ">";
        const size_t start = source.find(include);
        if (start != std::string::npos) source.replace(start, include.size(), program.headers[number]);
    }
    char header[64];
    std::snprintf(header, sizeof header, IMAGE_HEADER, kind, program.architecture, version.major, version.minor);
    return header + source;
}

nvrtcResult give_size(const std::string& text, size_t* size) {
    *size = text.size() + 1;
    return NVRTC_SUCCESS;
}

nvrtcResult give(const std::string& text, char* buffer) {
    std::memcpy(buffer, text.c_str(), text.size() + 1);
    return NVRTC_SUCCESS;
}

}  // namespace

nvrtcResult nvrtcVersion(int* major, int* minor) {
    const Version version(setting("NVRTC"));
    *major = version.major;
    *minor = version.minor;
    return NVRTC_SUCCESS;
}

const char* nvrtcGetErrorString(nvrtcResult result) {
    return REAL(nvrtcGetErrorString)(result);
}

nvrtcResult nvrtcGetNumSupportedArchs(int* count) {
    return REAL(nvrtcGetNumSupportedArchs)(count);
}

nvrtcResult nvrtcGetSupportedArchs(int* architectures) {
    return REAL(nvrtcGetSupportedArchs)(architectures);
}

nvrtcResult nvrtcCreateProgram(nvrtcProgram* program, const char* source, const char*, int count,
                               const char* const* headers, const char* const* names) {
    *program = new _nvrtcProgram{source, {headers, headers + count}, {names, names + count}};
    return NVRTC_SUCCESS;
}

nvrtcResult nvrtcDestroyProgram(nvrtcProgram* program) {
    delete *program;
    *program = nullptr;
    return NVRTC_SUCCESS;
}

// A file on disk remembers each program that the real NVRTC has accepted.
nvrtcResult nvrtcCompileProgram(nvrtcProgram program, int count, const char* const* given) {
    const std::vector<std::string> options(given, given + count);
    std::string everything = program->source;
    for (const std::string& header : program->headers) everything += header;
    for (const std::string& option : options) everything += option;
    const std::string accepted = setting("HOME") + "/kernels/" + fingerprint(everything);
    const FileLock lock(accepted + ".lock");
    if (access(accepted.c_str(), F_OK) != 0) {
        if (const nvrtcResult result = compile_for_real(*program, options)) return result;
        std::ofstream{accepted};
    }
    program->architecture = 75;
    for (const std::string& option : options) {
        if (option.rfind("--gpu-architecture=", 0) != 0 && option.rfind("-arch=", 0) != 0) continue;
        program->architecture = std::atoi(option.c_str() + option.find('_') + 1);
        program->has_cubin = option.find("=sm_") != std::string::npos;
    }
    return NVRTC_SUCCESS;
}

nvrtcResult nvrtcGetProgramLogSize(nvrtcProgram program, size_t* size) {
    return give_size(program->log, size);
}

nvrtcResult nvrtcGetProgramLog(nvrtcProgram program, char* log) {
    return give(program->log, log);
}

nvrtcResult nvrtcGetPTXSize(nvrtcProgram program, size_t* size) {
    return program->architecture ? give_size(image(*program, "ptx"), size) : NVRTC_ERROR_INVALID_PROGRAM;
}

nvrtcResult nvrtcGetPTX(nvrtcProgram program, char* ptx) {
    return program->architecture ? give(image(*program, "ptx"), ptx) : NVRTC_ERROR_INVALID_PROGRAM;
}

nvrtcResult nvrtcGetCUBINSize(nvrtcProgram program, size_t* size) {
    *size = 0;
    return program->has_cubin ? give_size(image(*program, "cubin"), size) : NVRTC_SUCCESS;
}

nvrtcResult nvrtcGetCUBIN(nvrtcProgram program, char* cubin) {
    return program->has_cubin ? give(image(*program, "cubin"), cubin) : NVRTC_SUCCESS;
}

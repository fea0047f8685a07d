// Compiles CUDA source for the host, after rewriting the few things that macros cannot reach.

#include "host_compiler.h"

#include <dlfcn.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <regex>
#include <sstream>
#include <vector>

#include "images.h"
#include "settings.h"

namespace emulator {

namespace {

std::string rewrite_line(std::string line) {
    static const auto& shared = *new std::regex(R"(extern __shared__ (?:__align__\(\d+\) )?(\w+) (\w+)\[\];)");
    static const auto& instruction =
        *new std::regex(R"re(asm\("([\w.]+) %0, %1;" : "=\w"(\(\w+\)) : "\w"(\(\w+\))\))re");
    static const auto& division = *new std::regex(" ([/%]) ");
    std::smatch found;
    if (line.find("asm(") != std::string::npos && std::regex_search(line, found, instruction)) {
        std::string name = found[1];
        std::replace(name.begin(), name.end(), '.', '_');
        return found.format("$`emulator::ptx::" + name + "($2, $3)$'");
    }
    if (line.find("__shared__") != std::string::npos) {
        return std::regex_replace(line, shared, "$1* $2 = static_cast<$1*>(emulator::place.dynamic_shared);");
    }
    if (line.find_first_of("/%") == std::string::npos) return line;
    return std::regex_replace(line, division, " / emulator::Untrapped() $1 ");
}

std::string rewrite(const std::string& source) {
    static const auto& kernel = *new std::regex(R"(__global__ void\s+(?:__launch_bounds__\((\d+)\)\s*)?(\w+))");
    std::string text;
    std::string entries;
    std::istringstream lines(source);
    for (std::string line; std::getline(lines, line);) {
        text += rewrite_line(line) + "\n";
        std::smatch found;
        if (line.find("__global__") == std::string::npos || !std::regex_search(line, found, kernel)) continue;
        const std::string max_threads = found[1].matched ? found[1].str() : "1024";
        const std::string barriers = source.find("__syncthreads") != std::string::npos ? "true" : "false";
        entries += found.format(
            "extern \"C\" const emulator::Entry emulated_$2 = {emulator::Launcher<$2>::run, "
            "emulator::Launcher<$2>::parameters, " +
            max_threads + ", " + barriers + "};\n");
    }
    return text + entries;
}

bool run(const std::vector<std::string>& words) {
    std::vector<char*> arguments;
    for (const std::string& word : words) arguments.push_back(const_cast<char*>(word.c_str()));
    arguments.push_back(nullptr);
    pid_t child;
    int status;
    if (posix_spawnp(&child, arguments[0], nullptr, nullptr, arguments.data(), environ) != 0) return false;
    while (waitpid(child, &status, 0) < 0) {
        if (errno != EINTR) return false;
    }
    return status == 0;
}

// NVRTC fuses a product and a sum where it likes, so results must be right both with that and without.
bool compile(const std::string& stem, const std::string& text, bool contract) {
    const std::string home = setting("HOME");
    std::ofstream(stem + ".cpp") << text;
    return run({"g++",
                "-std=c++17",
                "-O1",
                "-fexpensive-optimizations",
                "-march=native",
                "-w",
                "-pipe",
                "-shared",
                "-fPIC",
                "-nostdlib",
                "-fno-exceptions",
                "-fno-strict-aliasing",
                "-fwrapv",
                "-fno-math-errno",
                contract ? "-ffp-contract=fast" : "-ffp-contract=off",
                "-I",
                home + "/include",
                "-include",
                "cuda_runtime.h",
                stem + ".cpp",
                "-o",
                stem + ".partial",
                home + "/driver/libcuda.so.1",
                "-lm",
                "-lc",
                "-lgcc"}) &&
           std::rename((stem + ".partial").c_str(), (stem + ".so").c_str()) == 0;
}

}  // namespace

void* load_for_host(const std::string& source) {
    const bool contract = number("CONTRACT");
    const std::string name = fingerprint(source) + (contract ? "-fused" : "");
    const std::string stem = setting("HOME") + "/kernels/" + name;
    const FileLock lock(stem + ".cpp");
    const bool built = access((stem + ".so").c_str(), F_OK) == 0 || compile(stem, rewrite(source), contract);
    return built ? dlopen((stem + ".so").c_str(), RTLD_NOW) : nullptr;
}

}  // namespace emulator

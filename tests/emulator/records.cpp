// The files that `--log` and `--stats` ask for. All of a command's processes add to the same ones.

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <cstdio>
#include <utility>

#include "machine.h"

namespace emulator {

namespace {

// The next `count` is added to the next number in `text`.
std::string added(const std::string& text, const std::vector<uint64_t>& counts) {
    std::string sum;
    size_t copied = 0;
    for (const uint64_t count : counts) {
        const size_t start = text.find_first_of("0123456789", copied);
        if (start == std::string::npos) break;
        size_t digits = 0;
        const uint64_t total = std::stoull(text.substr(start), &digits) + count;
        sum += text.substr(copied, start - copied) + std::to_string(total);
        copied = start + digits;
    }
    return sum + text.substr(copied);
}

__attribute__((destructor)) void write_totals_at_exit() {
    Lock lock(machine().mutex);
    write_totals();
}

}  // namespace

void log(const Gpu& gpu, const std::string& event) {
    static const int file = open(setting("LOG").c_str(), O_WRONLY | O_APPEND | O_CLOEXEC);
    if (file >= 0) dprintf(file, "%d %s\n", gpu.index, event.c_str());
}

// The script has written the file, with zeros. Numbers only grow, so the new text covers the old.
void write_totals() {
    static const int file = open(setting("STATS").c_str(), O_RDWR | O_CLOEXEC);
    if (file < 0) return;
    std::vector<uint64_t> counts;
    for (Gpu* gpu : machine().gpus) {
        for (uint64_t& count : gpu->counts) counts.push_back(std::exchange(count, 0));
    }
    flock(file, LOCK_EX);
    std::string text(lseek(file, 0, SEEK_END), ' ');
    const bool read = pread(file, text.data(), text.size(), 0) >= 0;
    text = added(text, counts);
    if (!read || pwrite(file, text.data(), text.size(), 0) < 0) std::perror("emulated CUDA: cannot update the stats");
    flock(file, LOCK_UN);
}

}  // namespace emulator

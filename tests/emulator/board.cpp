#include "board.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstdio>
#include <cstring>

namespace emulator {

// A new file is full of zeros, which is how both of these start.
struct Board::Header {
    std::atomic<size_t> ranks;
    std::atomic<size_t> joined;
    std::atomic<bool> failed;
};

struct Board::Slot {
    std::atomic<bool> taken;
    // How many collectives the rank has posted, and acknowledged.
    std::atomic<uint64_t> posted;
    std::atomic<uint64_t> acknowledged;
    Signature signature;
};

namespace {

// The status with which a process ends if it cannot pass an input on: EX_IOERR.
constexpr int NO_STORAGE = 74;

std::string temporary_folder() {
    const char* folder = std::getenv("TMPDIR");
    return folder && *folder ? folder : "/tmp";
}

// Repeats `pread` or `pwrite` until all the bytes have moved. A failure is the host's, and none of the program's.
void transfer(auto move, int file, auto* data, size_t bytes, size_t offset) {
    for (size_t done = 0; done < bytes;) {
        const ssize_t moved = move(file, data + done, bytes - done, offset + done);
        if (moved <= 0) {
            std::perror("emulated CUDA: cannot pass a collective through the temporary folder");
            _exit(NO_STORAGE);
        }
        done += moved;
    }
}

}  // namespace

Board::Board(const std::string& id, size_t ranks) : path(temporary_folder() + "/" + id), ranks(ranks) {
    try {
        const auto require_system = [&](bool succeeded) {
            require(succeeded, CUDA_ERROR_OPERATING_SYSTEM, "cannot share " + path + ": " + std::strerror(errno));
        };
        file = open(path.c_str(), O_RDWR | O_CREAT | O_NOFOLLOW | O_CLOEXEC, 0600);
        require_system(file >= 0);
        // This never shortens the file, whatever size another process has asked for.
        errno = posix_fallocate(file, 0, mapped_bytes());
        require_system(errno == 0);
        void* mapping = mmap(nullptr, mapped_bytes(), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
        require_system(mapping != MAP_FAILED);
        header = static_cast<Header*>(mapping);
        slots = reinterpret_cast<Slot*>(header + 1);
        size_t known = 0;
        require(header->ranks.compare_exchange_strong(known, ranks) || known == ranks, CUDA_ERROR_NOT_PERMITTED,
                "the ranks disagree on how many they are");
    } catch (const Refusal&) {
        close();
        throw;
    }
}

Board::~Board() {
    close();
}

void Board::close() {
    if (header) munmap(header, mapped_bytes());
    if (file >= 0) ::close(file);
}

size_t Board::mapped_bytes() const {
    return sizeof(Header) + ranks * sizeof(Slot);
}

// Inputs can overlap only if the ranks disagree, and then none is read.
size_t Board::input_offset(size_t rank) const {
    size_t offset = mapped_bytes();
    for (size_t earlier = 0; earlier < rank; earlier++) offset += slots[rank].signature.input_bytes(earlier);
    return offset;
}

void Board::join(size_t rank) {
    require(!slots[rank].taken.exchange(true), CUDA_ERROR_NOT_PERMITTED,
            "rank " + std::to_string(rank) + " has joined already");
    if (++header->joined == ranks) unlink(path.c_str());
}

bool Board::have_all_joined() const {
    return header->joined == ranks;
}

void Board::post(uint64_t number, size_t rank, const Signature& signature, const char* input) {
    slots[rank].signature = signature;
    transfer(pwrite, file, input, signature.input_bytes(rank), input_offset(rank));
    slots[rank].posted = number + 1;
}

bool Board::has_any_posted(uint64_t number) const {
    return std::any_of(slots, slots + ranks, [&](const Slot& slot) { return slot.posted > number; });
}

bool Board::have_all_posted(uint64_t number) const {
    return std::all_of(slots, slots + ranks, [&](const Slot& slot) { return slot.posted > number; });
}

Signature Board::signature_of(size_t rank) const {
    return slots[rank].signature;
}

std::vector<char> Board::input_of(size_t rank) const {
    std::vector<char> input(slots[rank].signature.input_bytes(rank));
    transfer(pread, file, input.data(), input.size(), input_offset(rank));
    return input;
}

void Board::acknowledge(uint64_t number, size_t rank) {
    slots[rank].acknowledged = number + 1;
}

bool Board::have_all_acknowledged(uint64_t number) const {
    return std::all_of(slots, slots + ranks, [&](const Slot& slot) { return slot.acknowledged > number; });
}

void Board::fail() {
    header->failed = true;
}

bool Board::has_failed() const {
    return header->failed;
}

}  // namespace emulator

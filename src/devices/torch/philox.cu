// Random numbers and dropout, as `ops::philox` defines them. philox.rs declares that module's constants ahead of this.

#include <cuda_fp16.h>

typedef unsigned long long u64;

enum Distribution { UNIFORM, NORMAL, INTEGER };
enum Format { F32, F16, BF16 };

struct Words {
    unsigned at[4];
};

static __device__ u64 thread_number() { return u64(blockIdx.x) * blockDim.x + threadIdx.x; }

static __device__ Words block(u64 key, u64 draw, u64 number) {
    unsigned a = number, b = number >> 32, c = draw, d = draw >> 32;
    unsigned low = key, high = key >> 32;
    for (int round = 0; round < ROUNDS; ++round) {
        u64 p = u64(a) * MULTIPLIER_0, q = u64(c) * MULTIPLIER_1;
        a = unsigned(q >> 32) ^ b ^ low;
        b = unsigned(q);
        c = unsigned(p >> 32) ^ d ^ high;
        d = unsigned(p);
        low += KEY_STEP_0;
        high += KEY_STEP_1;
    }
    return {{a, b, c, d}};
}

static __device__ float unit(unsigned word) { return float(word >> 8) * 0x1p-24f; }

// The sine of `unit(word)` turns. The whole quarter turns come off exactly, and Taylor's series does the rest.
static __device__ float sine_of_turns(unsigned word) {
    unsigned quarters = (word + (1u << 29)) >> 30;
    float x = float(int(word - (quarters << 30)) >> 8) * (0x1p-24f * 6.2831853f), square = x * x;
    float tail = 8.3333333e-3f + square * (-1.9841270e-4f + square * 2.7557319e-6f);
    float sine = x * (1 + square * (-0.16666667f + square * tail));
    float cosine = 1 + square * (-0.5f + square * (4.1666667e-2f + square * (-1.3888889e-3f + square * 2.4801587e-5f)));
    float value = quarters & 1 ? cosine : sine;
    return quarters & 2 ? -value : value;
}

// The upper half of the product of `b` and the number with these two words.
static __device__ u64 product_high(u64 low, u64 high, u64 b) {
    u64 middle = high * unsigned(b) + (low * unsigned(b) >> 32);
    u64 other = low * (b >> 32) + unsigned(middle);
    return high * (b >> 32) + (middle >> 32) + (other >> 32);
}

// A thread for each block. `out` gets `count` elements, from the one at `offset` in the draw on.
extern "C" __global__ void consort_draw(void* out, u64 count, u64 key, u64 draw, u64 offset, u64 distribution, u64 low,
                                        u64 span) {
    unsigned shift = distribution == INTEGER ? 1 : 2, lanes = 1 << shift;
    Words words = block(key, draw, (offset >> shift) + thread_number());
#pragma unroll
    for (unsigned lane = 0; lane < 4; ++lane) {
        // Before the first element, the index wraps round to beyond the last.
        u64 index = (thread_number() << shift) + lane - (offset & (lanes - 1));
        if (lane >= lanes || index >= count) continue;
        if (distribution == INTEGER) {
            unsigned pair = 2 * lane & 2;
            static_cast<u64*>(out)[index] = low + product_high(words.at[pair], words.at[pair + 1], span);
        } else if (distribution == NORMAL) {
            float radius = sqrt(-2 * log(1 - unit(words.at[lane & 2])));
            unsigned turns = words.at[lane | 1] + (lane & 1 ? 0 : 1u << 30);
            static_cast<float*>(out)[index] = radius * sine_of_turns(turns);
        } else {
            static_cast<float*>(out)[index] = unit(words.at[lane]);
        }
    }
}

union Float {
    float value;
    unsigned bits;
};

static __device__ float load(const void* x, u64 index, u64 format) {
    if (format == F32) return static_cast<const float*>(x)[index];
    if (format == F16) return float(static_cast<const __half*>(x)[index]);
    Float wide;
    wide.bits = unsigned(static_cast<const unsigned short*>(x)[index]) << 16;
    return wide.value;
}

static __device__ void store(void* out, u64 index, u64 format, float value) {
    if (format == F32) {
        static_cast<float*>(out)[index] = value;
    } else if (format == F16) {
        static_cast<__half*>(out)[index] = __half(value);
    } else {
        Float wide = {value};
        unsigned nearest_even = wide.bits + 0x7fff + (wide.bits >> 16 & 1);
        static_cast<unsigned short*>(out)[index] = value == value ? nearest_even >> 16 : 0x7fc0;
    }
}

// `x` and `out` are dense groups of `rows` by `columns`, with `all_rows` in all. Each row has `blocks` threads. In the
// draw, it starts at `offset`, plus `group_step` for each earlier group, plus `row_step` for each row above it.
extern "C" __global__ void consort_drop_out(const void* x, void* out, u64 x_format, u64 out_format, u64 all_rows,
                                            u64 rows, u64 columns, u64 blocks, u64 key, u64 draw, u64 offset,
                                            u64 group_step, u64 row_step, float probability, float scale) {
    u64 row = thread_number() / blocks, slot = thread_number() - row * blocks;
    if (row >= all_rows) return;
    u64 group = row / rows;
    u64 start = offset + group * group_step + (row - group * rows) * row_step;
    Words words = block(key, draw, (start >> 2) + slot);
#pragma unroll
    for (unsigned lane = 0; lane < 4; ++lane) {
        // Before the first column, the number wraps round to beyond the last.
        u64 column = 4 * slot + lane - (start & 3);
        if (column >= columns) continue;
        u64 index = row * columns + column;
        store(out, index, out_format, load(x, index, x_format) * (unit(words.at[lane]) >= probability ? scale : 0.0f));
    }
}

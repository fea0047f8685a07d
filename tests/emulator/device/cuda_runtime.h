// CUDA C++ for the host's compiler: as much as Consort's kernels use. It includes no library, to compile quickly.

#pragma once

#include "abi.h"

#define __global__ __attribute__((visibility("hidden")))
#define __device__
#define __host__
#define __forceinline__ inline
#define __grid_constant__
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __shared__ static __thread
#define __syncthreads() emulator::barrier(__LINE__)

#define threadIdx emulator::place.thread
#define blockIdx emulator::place.block
#define blockDim emulator::place.block_size
#define gridDim emulator::place.grid_size

#define EMULATED_FUNCTION(name) \
    inline float name(float x) { return __builtin_##name##f(x); }
EMULATED_FUNCTION(floor)
EMULATED_FUNCTION(ceil)
EMULATED_FUNCTION(rint)
EMULATED_FUNCTION(trunc)
EMULATED_FUNCTION(sqrt)
EMULATED_FUNCTION(exp)
EMULATED_FUNCTION(log)

inline float fma(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
inline float abs(float x) { return __builtin_fabsf(x); }
template <class T> T abs(T x) { return x < 0 ? -x : x; }
// A NaN loses to a number.
template <class T> T min(T a, T b) { return a < b || b != b ? a : b; }
template <class T> T max(T a, T b) { return a > b || b != b ? a : b; }

namespace emulator {

// A float saturates, as in PTX's `cvt`. NaN gives 0, or the top bit alone in a 64-bit integer.
template <class To> To convert(float x) {
    constexpr bool is_signed = To(-1) < 0;
    constexpr To top_bit = To(1ull << (8 * sizeof(To) - 1));
    constexpr To lowest = is_signed ? top_bit : 0;
    constexpr To highest = To(~lowest);
    if (x != x) return sizeof(To) == 8 ? top_bit : 0;
    return x <= float(lowest) ? lowest : x >= float(highest) ? highest : To(x);
}

template <class To, class From> To convert(From x) { return To(x); }

// `a / b` is rewritten as `a / Untrapped() / b`, because the host traps on integer divisions that a GPU lets pass.
// Their results are unspecified; here they are garbage.
struct Untrapped {};

template <class T> struct Dividend {
    T a;

    template <class U> auto operator/(U b) const {
        using Result = decltype(a / b);
        if constexpr (Result(0.5) == 0) {
            if (b == 0) return Result(0xdeadbeef);
            if (Result(-1) < 0 && Result(b) == Result(-1)) return Result(-a);
        }
        return a / b;
    }

    template <class U> auto operator%(U b) const { return a - *this / b * b; }
};

template <class T> Dividend<T> operator/(T a, Untrapped) { return {a}; }

// The PTX instructions that kernels may write inline.
namespace ptx {

inline void cvt_rn_f16_f32(unsigned short& bits, float x) { bits = __builtin_bit_cast(unsigned short, _Float16(x)); }
inline void cvt_f32_f16(float& x, unsigned short bits) { x = __builtin_bit_cast(_Float16, bits); }

}  // namespace ptx

template <class T> constexpr Parameter describe(T**) { return {sizeof(T*), true}; }
template <class T> constexpr Parameter describe(T*) { return {sizeof(T), false}; }

template <auto kernel, class Type = decltype(kernel)> struct Launcher;

template <auto kernel, class... Arguments> struct Launcher<kernel, void (*)(Arguments...)> {
    template <unsigned... numbers> static void call(void** arguments) {
        kernel(*static_cast<Arguments*>(arguments[numbers])...);
    }

    static void run(void** arguments) { call<__integer_pack(unsigned(sizeof...(Arguments)))...>(arguments); }

    static constexpr Parameter parameters[] = {describe(static_cast<Arguments*>(nullptr))..., {}};
};

}  // namespace emulator

// The generated source converts by the names of its own typedefs.
#define int32(x) emulator::convert<int>(x)
#define int64(x) emulator::convert<long long>(x)
#define uint32(x) emulator::convert<unsigned>(x)
#define uint64(x) emulator::convert<unsigned long long>(x)

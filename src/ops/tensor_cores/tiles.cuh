// Tiles of f16 or bf16 in shared memory, and their products on tensor cores.
//
// With WARPGROUPS, four warps multiply together with Hopper's `wgmma`. Otherwise each warp uses
// Ampere's `mma`. Either way a warp has BLOCKS blocks of 16 rows, which are 64 rows apart, and a
// thread has these of a block's sums: sums[4 * j + 2 * r + c] is at row `lane / 4 + 8 * r` and column
// `8 * j + 2 * (lane % 4) + c`.
#pragma once

// The bits of a number. CUDA's own types would need its headers.
typedef unsigned short Half;

#if BF16
#define TYPE "bf16"
#else
#define TYPE "f16"
#endif

#define UNROLLED _Pragma("unroll") for

__device__ inline float widen(Half bits) {
    if (BF16) return __uint_as_float(unsigned(bits) << 16);
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
}

// Rounds two numbers to nearest, into one word.
__device__ inline unsigned narrow(float low, float high) {
    unsigned word;
    asm("cvt.rn." TYPE "x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
    return word;
}

// The address of the first tile. The pattern in which tiles are laid out repeats every 1,024 bytes.
__device__ inline unsigned shared_start() {
    extern __shared__ char shared_bytes[];
    return (unsigned(__cvta_generic_to_shared(shared_bytes)) + 1023) & ~1023u;
}

// The first row of this thread's sums, in a tile of which each four warps have BLOCKS blocks.
template <int BLOCKS> __device__ inline unsigned own_row() {
    return threadIdx.x / 128 * 64 * BLOCKS + threadIdx.x / 32 % 4 * 16 + threadIdx.x % 32 / 4;
}

// Starts to copy 16 bytes to shared memory, or else zeros. Both addresses are multiples of 16.
__device__ inline void fetch_chunk(unsigned to, const void* from, bool exists) {
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" :: "r"(to), "l"(from), "r"(exists ? 16 : 0));
}

// LINES rows of one factor, or columns of the other, with TERMS terms each. With ALONG, a line's terms
// are neighbours in memory.
//
// It is stored as it lies in memory, in panels 64 numbers wide. Each row of a panel has its eight
// 16-byte chunks in another order, so that a column spreads over the banks.
template <int LINES, int TERMS, bool ALONG> struct Tile {
    static constexpr int HEIGHT = ALONG ? LINES : TERMS, WIDTH = ALONG ? TERMS : LINES;
    static constexpr int BYTES = 2 * LINES * TERMS, IS_TRANSPOSED = !ALONG;

    unsigned start;

    __device__ unsigned address(unsigned row, unsigned column) const {
        return start + (column / 64 * HEIGHT + row) * 128 + (column / 8 ^ row) % 8 * 16;
    }

    // Starts to copy it, with zeros past `height` and `width`. `row_at` gives a row's first number,
    // which must be at a multiple of 16 bytes.
    template <class RowAt> __device__ void fetch(RowAt row_at, int height, int width) const {
        constexpr int DOWN = THREADS / (WIDTH / 8);
        static_assert(HEIGHT % DOWN == 0, "every thread copies the same number of chunks");
        const int first = threadIdx.x / (WIDTH / 8), column = threadIdx.x % (WIDTH / 8) * 8;
        UNROLLED (int down = 0; down < HEIGHT; down += DOWN) {
            const int row = first + down;
            fetch_chunk(address(row, column), row_at(row) + column, row < height && column < width);
        }
    }

    // 16 terms of 16 lines, as `mma` takes its left factor.
    __device__ void load(unsigned (&to)[4], unsigned line, unsigned term) const {
        const unsigned within = threadIdx.x % 8;
        line += threadIdx.x & 8, term += (threadIdx.x & 16) / 2;
#define LOAD(suffix, at) \
    asm volatile("ldmatrix.sync.aligned.m8n8.x4" suffix ".shared.b16 {%0, %1, %2, %3}, [%4];" \
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "r"(at) : "memory")
        if (ALONG) LOAD("", address(line + within, term));
        else LOAD(".trans", address(term + within, line));
    }

    // 16 terms of the lines from a multiple of 64 on, as `wgmma` takes them: their address, the
    // distance between panels, that between groups of eight rows, and the order of the chunks.
    __device__ unsigned long long descriptor(unsigned line, unsigned term) const {
        const unsigned row = ALONG ? line : term, column = ALONG ? term : line;
        const unsigned at = start + (column / 64 * HEIGHT + row) * 128 + column % 64 * 2;
        return 1ull << 62 | 1024ull / 16 << 32 | (HEIGHT * 128 / 16 << 16 | at % 0x40000 / 16);
    }
};

// Closes a group of copies.
__device__ inline void end_fetches() { asm volatile("cp.async.commit_group;"); }

// Waits for every thread, and for all but its last PENDING groups of copies.
template <int PENDING> __device__ inline void await_fetches() {
    asm volatile("cp.async.wait_group %0;" :: "n"(PENDING) : "memory");
#if WARPGROUPS
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#endif
    __syncthreads();
}

#if WARPGROUPS
#include "wgmma.cuh"
#else
#include "mma.cuh"
#endif

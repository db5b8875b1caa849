// Products with `wgmma`, which four warps run together. They go on until `await_products`.
#pragma once

#define NAMES_32 \
    "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, " \
    "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define NAMES_64 NAMES_32 ", " \
    "%32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, " \
    "%48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define NAMES_128 NAMES_64 ", " \
    "%64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79, " \
    "%80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95, " \
    "%96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111, " \
    "%112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"

#define SUMS_4(at) "+f"(sums[at]), "+f"(sums[at + 1]), "+f"(sums[at + 2]), "+f"(sums[at + 3])
#define SUMS_16(at) SUMS_4(at), SUMS_4(at + 4), SUMS_4(at + 8), SUMS_4(at + 12)
#define SUMS_32(at) SUMS_16(at), SUMS_16(at + 16)
#define SUMS_64(at) SUMS_32(at), SUMS_32(at + 32)
#define SUMS_128(at) SUMS_64(at), SUMS_64(at + 64)

#define WGMMA(COLUMNS, COUNT) \
    "wgmma.mma_async.sync.aligned.m64n" #COLUMNS "k16.f32." TYPE "." TYPE " {" NAMES_##COUNT "}, "

// Two functions that add 16 terms to COUNT sums a thread. The left factor is a descriptor in the first,
// and in registers in the second. The last arguments number the operands that follow the sums.
#define DEFINE_ADD_TERMS(COLUMNS, COUNT, N0, N1, N2, N3, N4, N5) \
    template <int TRANSPOSE_LEFT, int TRANSPOSE_RIGHT> \
    __device__ inline void add_terms(float (&sums)[COUNT], unsigned long long left, unsigned long long right) { \
        asm volatile(WGMMA(COLUMNS, COUNT) "%" #N0 ", %" #N1 ", 1, 1, 1, %" #N2 ", %" #N3 ";" \
                     : SUMS_##COUNT(0) : "l"(left), "l"(right), "n"(TRANSPOSE_LEFT), "n"(TRANSPOSE_RIGHT)); \
    } \
    template <int TRANSPOSE_RIGHT> \
    __device__ inline void add_terms(float (&sums)[COUNT], const unsigned (&left)[4], unsigned long long right) { \
        asm volatile(WGMMA(COLUMNS, COUNT) "{%" #N0 ", %" #N1 ", %" #N2 ", %" #N3 "}, %" #N4 ", 1, 1, 1, %" #N5 ";" \
                     : SUMS_##COUNT(0) \
                     : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "l"(right), "n"(TRANSPOSE_RIGHT)); \
    }

DEFINE_ADD_TERMS(64, 32, 32, 33, 34, 35, 36, 37)
DEFINE_ADD_TERMS(128, 64, 64, 65, 66, 67, 68, 69)
DEFINE_ADD_TERMS(256, 128, 128, 129, 130, 131, 132, 133)

// Keeps the compiler from moving any use of the sums across this point.
template <int BLOCKS, int SUMS> __device__ inline void hold(float (&sums)[BLOCKS][SUMS]) {
    UNROLLED (int at = 0; at < BLOCKS * SUMS; at++) asm volatile("" : "+f"(sums[at / SUMS][at % SUMS]) :: "memory");
}

// Starts to add the product of two tiles to the sums.
template <int BLOCKS, int SUMS, int LINES, int TERMS, bool ALONG, class Right>
__device__ inline void multiply(float (&sums)[BLOCKS][SUMS], Tile<LINES, TERMS, ALONG> left, Right right) {
    hold(sums);
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
    UNROLLED (int term = 0; term < TERMS; term += 16) {
        UNROLLED (int block = 0; block < BLOCKS; block++) {
            const unsigned row = 64 * (threadIdx.x / 128 * BLOCKS + block);
            add_terms<!ALONG, Right::IS_TRANSPOSED>(sums[block], left.descriptor(row, term), right.descriptor(0, term));
        }
    }
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// The same with a left factor in registers, which has four words for each 16 terms.
template <int SUMS, int STEPS, class Right>
__device__ inline void multiply(float (&sums)[1][SUMS], unsigned (&left)[STEPS][1][4], Right right) {
    hold(sums);
    UNROLLED (int at = 0; at < 4 * STEPS; at++) asm volatile("" : "+r"(left[at / 4][0][at % 4]) :: "memory");
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
    UNROLLED (int step = 0; step < STEPS; step++) {
        add_terms<Right::IS_TRANSPOSED>(sums[0], left[step][0], right.descriptor(0, 16 * step));
    }
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// Waits for all but the last PENDING products.
template <int PENDING, int BLOCKS, int SUMS> __device__ inline void await_products(float (&sums)[BLOCKS][SUMS]) {
    asm volatile("wgmma.wait_group.sync.aligned %0;" :: "n"(PENDING) : "memory");
    if (PENDING == 0) hold(sums);
}

// Products with `mma`, which each warp runs by itself. They end before the functions return.
#pragma once

// Adds 16 terms to the sums. Those of the left factor are in registers.
template <int BLOCKS, int SUMS, class Right>
__device__ inline void add_terms(float (&sums)[BLOCKS][SUMS], const unsigned (&left)[BLOCKS][4], Right right, int term) {
    UNROLLED (int column = 0; column < 2 * SUMS; column += 16) {
        unsigned b[4];
        right.load(b, column, term);
        UNROLLED (int at = 0; at < 2 * BLOCKS; at++) {
            const unsigned* a = left[at / 2];
            float* to = &sums[at / 2][column / 2 + at % 2 * 4];
            asm("mma.sync.aligned.m16n8k16.row.col.f32." TYPE "." TYPE ".f32"
                " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
                : "+f"(to[0]), "+f"(to[1]), "+f"(to[2]), "+f"(to[3])
                : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[at % 2]), "r"(b[at % 2 + 2]));
        }
    }
}

// Adds the product of two tiles to the sums.
template <int BLOCKS, int SUMS, int LINES, int TERMS, bool ALONG, class Right>
__device__ inline void multiply(float (&sums)[BLOCKS][SUMS], Tile<LINES, TERMS, ALONG> left, Right right) {
    UNROLLED (int term = 0; term < TERMS; term += 16) {
        unsigned a[BLOCKS][4];
        UNROLLED (int block = 0; block < BLOCKS; block++) {
            left.load(a[block], own_row<BLOCKS>() / 16 * 16 + 64 * block, term);
        }
        add_terms(sums, a, right, term);
    }
}

// The same with a left factor in registers, which has four words for each 16 terms.
template <int SUMS, int STEPS, class Right>
__device__ inline void multiply(float (&sums)[1][SUMS], const unsigned (&left)[STEPS][1][4], Right right) {
    UNROLLED (int step = 0; step < STEPS; step++) add_terms(sums, left[step], right, 16 * step);
}

template <int PENDING, int BLOCKS, int SUMS> __device__ inline void await_products(float (&)[BLOCKS][SUMS]) {}

// A workgroup computes BM rows of `c` for BN rows of `weights`, 64 terms at a step. Only a left factor
// can be in registers, where the weights are decoded. So it computes the transpose, w × aᵀ.
#include "../tensor_cores/tiles.cuh"

constexpr int BK = 64, BN = THREADS / 2, AHEAD = STAGES - 1;

// The bytes of a row of weights in a step, and the distance between rows that spreads them over the banks.
constexpr int ROW_BYTES = BK * BITS / 8, PITCH = ROW_BYTES + 16;

// So many neighbouring terms of a step are sure to be in one group.
constexpr int SPAN = GROUP % 64 == 0 ? 64 : GROUP % 32 == 0 ? 32 : 16;

typedef Tile<BM, BK, true> Activations;

// Those of a thread's two rows in one step. They are widened later, so that nothing waits for the load.
struct Factors { Half scales[2][BK / SPAN], zeros[2][BK / SPAN]; };

// A weight less its zero. Converting an integer is slow, so it becomes the last digits of 2²³.
__device__ inline float centre(unsigned q, Half zero) {
    const float biased = __uint_as_float(0x4b000000 | q);
    return has_zeros ? biased - 8388608.0f - widen(zero) : biased - (8388608.0f + (1 << (BITS - 1)));
}

// Two neighbouring weights, as a word of a left factor.
__device__ inline unsigned decode_pair(unsigned address, Half scale, Half zero) {
    unsigned both;
    if (BITS == 4) asm volatile("ld.shared.u8 %0, [%1];" : "=r"(both) : "r"(address) : "memory");
    else asm volatile("ld.shared.u16 %0, [%1];" : "=r"(both) : "r"(address) : "memory");
    return narrow(centre(both % (1 << BITS), zero) * widen(scale), centre(both >> BITS, zero) * widen(scale));
}

__global__ __launch_bounds__(THREADS) void product(
    const Half* __restrict__ a, const unsigned char* __restrict__ weights, const Half* __restrict__ scales,
    const Half* __restrict__ zeros, Half* c, int m, int n, int k
) {
    // Tiles are walked in strips of eight rows, so that those running together share cached lines.
    const unsigned down = (m - 1) / BM + 1, across = (n - 1) / BN + 1;
    const unsigned strip = blockIdx.x / (8 * across) * 8, height = min(8u, down - strip), within = blockIdx.x - strip * across;
    const unsigned top = (strip + within % height) * BM, left = within / height * BN;

    // A thread has the lines i and i + 8 of a block. Those hold the weights' rows 2i and 2i + 1, so that
    // its results are neighbours in `c`. The rows past the last repeat it, and are not stored.
    const auto row_of = [&](unsigned line) { return left + line / 16 * 16 + line % 8 * 2 + line / 8 % 2; };
    const auto tile = [](int step) { return Activations{shared_start() + step % STAGES * Activations::BYTES}; };
    const auto line_at = [](int step, unsigned line) {
        return shared_start() + STAGES * Activations::BYTES + (step % STAGES * BN + line) * PITCH;
    };

    const unsigned row_bytes = k / (8 / BITS);
    const unsigned char* fetched_row = weights + min(row_of(threadIdx.x / 2), n - 1u) * row_bytes;
    const auto fetch_step = [&](int step) {
        if (step * BK < k) {
            tile(step).fetch([&](unsigned row) { return a + (top + row) * k + step * BK; }, m - top, k - step * BK);
            UNROLLED (int chunk = 0; chunk < ROW_BYTES; chunk += 32) {
                const unsigned byte = chunk + threadIdx.x % 2 * 16, from = step * ROW_BYTES + byte;
                fetch_chunk(line_at(step, threadIdx.x / 2) + byte, fetched_row + from, from < row_bytes);
            }
        }
        end_fetches();
    };

    // Past `k` the scale is 0, and so is each weight.
    const auto load_factors = [&](int step) {
        Factors factors = {};
        UNROLLED (int at = 0; at < 2 * BK / SPAN; at++) {
            const unsigned side = at % 2, span = at / 2, term = step * BK + span * SPAN;
            const unsigned place = min(row_of(own_row<1>() + 8 * side), n - 1u) * (k / GROUP) + term / GROUP;
            if (term < k) factors.scales[side][span] = scales[place];
            if (term < k && has_zeros) factors.zeros[side][span] = zeros[place];
        }
        return factors;
    };
    const auto decode = [&](unsigned (&to)[BK / 16][1][4], int step, const Factors& factors) {
        const unsigned first = line_at(step, own_row<1>()) + threadIdx.x % 4 * BITS / 4;
        UNROLLED (int at = 0; at < BK / 4; at++) {
            const int side = at % 2, term = at / 2 * 8;
            const unsigned address = first + 8 * side * PITCH + term * BITS / 8;
            to[at / 4][0][at % 4] = decode_pair(address, factors.scales[side][term / SPAN], factors.zeros[side][term / SPAN]);
        }
    };

    UNROLLED (int step = 0; step < AHEAD; step++) fetch_step(step);
    Factors factors = load_factors(0);
    unsigned decoded[2][BK / 16][1][4];
    await_fetches<AHEAD - 1>();
    decode(decoded[0], 0, factors);
    factors = load_factors(1);

    // Each step's weights are decoded while the tensor cores work on the step before.
    float sums[1][BM / 2] = {};
    __builtin_assume(k > 0);
    _Pragma("unroll 1") for (int first = 0; first * BK < k; first += 2) {
        UNROLLED (int turn = 0; turn < 2; turn++) {
            const int step = first + turn;
            if (step * BK >= k) break;
            await_fetches<AHEAD - 2>();
            multiply(sums, decoded[turn], tile(step));
            fetch_step(step + AHEAD);
            decode(decoded[1 - turn], step + 1, factors);
            factors = load_factors(step + 2);
            await_products<0>(sums);
        }
    }

    const unsigned column = row_of(own_row<1>());
    UNROLLED (int at = 0; at < BM / 4; at++) {
        const unsigned row = top + at / 2 * 8 + threadIdx.x % 4 * 2 + at % 2, sum = at / 2 * 4 + at % 2;
        if (row >= m || column >= n) continue;
        const unsigned word = narrow(sums[0][sum], sums[0][sum + 2]), place = row * n + column;
        if (N_IS_EVEN) {
            *reinterpret_cast<unsigned*>(c + place) = word;
        } else {
            c[place] = word;
            if (column + 1 < n) c[place + 1] = word >> 16;
        }
    }
}

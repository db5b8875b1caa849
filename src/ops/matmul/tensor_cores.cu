// A workgroup computes BM × BN of `c`, 64 terms at a step, while the next steps' tiles are on their way.
#include "../tensor_cores/tiles.cuh"

constexpr int BK = 64, BLOCKS = 2 * BM / THREADS;

// One step's `wgmma` is still running when the next begins, so its tiles are free a step later.
constexpr int AHEAD = STAGES - 1 - WARPGROUPS;

typedef Tile<BM, BK, A_ALONG> Left;
typedef Tile<BN, BK, B_ALONG> Right;

// Fetches a tile of a factor that has `lines` lines of `terms` terms.
template <int LINES, bool ALONG>
__device__ inline void fetch(Tile<LINES, BK, ALONG> tile, const Half* factor, int line, int lines, int term, int terms) {
    const unsigned stride = ALONG ? terms : lines;
    const Half* corner = factor + (ALONG ? line * stride + term : term * stride + line);
    const auto row_at = [&](unsigned row) { return corner + row * stride; };
    if (ALONG) tile.fetch(row_at, lines - line, terms - term);
    else tile.fetch(row_at, terms - term, lines - line);
}

__device__ inline float activate(float value) {
    if (RELU) return value < 0.0f ? 0.0f : value;
    if (!GELU) return value;
    const float size = fminf(fabsf(value), 12.0f);
    const float fade = __expf(-1.5957691216f * size * (1.0f + 0.044715f * size * size));
    return value * __fdividef(value < 0.0f ? fade : 1.0f, 1.0f + fade);
}

__global__ __launch_bounds__(THREADS) void product(
    const Half* __restrict__ a, const Half* __restrict__ b, const Half* bias, const Half* residual, Half* c,
    int m, int n, int k
) {
    // Tiles are walked in strips of eight rows, so that those running together share cached lines.
    const unsigned down = (m - 1) / BM + 1, across = (n - 1) / BN + 1;
    const unsigned item = blockIdx.x / (down * across), tile = blockIdx.x % (down * across);
    const unsigned strip = tile / (8 * across) * 8, height = min(8u, down - strip), within = tile - strip * across;
    const unsigned top = (strip + within % height) * BM, left = within / height * BN;
    a += item * m * k, b += item * n * k;

    const auto stage = [](int step) { return shared_start() + step % STAGES * (Left::BYTES + Right::BYTES); };
    const auto fetch_step = [&](int step) {
        if (step * BK < k) {
            fetch(Left{stage(step)}, a, top, m, step * BK, k);
            fetch(Right{stage(step) + Left::BYTES}, b, left, n, step * BK, k);
        }
        end_fetches();
    };
    UNROLLED (int step = 0; step < AHEAD; step++) fetch_step(step);
    float sums[BLOCKS][BN / 2] = {};
    // The compiler must see that this runs at least once, or it makes each `wgmma` wait for the last.
    __builtin_assume(k > 0);
    _Pragma("unroll 1") for (int step = 0; step * BK < k; step++) {
        await_fetches<AHEAD - 1>();
        if (!WARPGROUPS) fetch_step(step + AHEAD);
        multiply(sums, Left{stage(step)}, Right{stage(step) + Left::BYTES});
        if (WARPGROUPS) fetch_step(step + AHEAD);
        await_products<1>(sums);
    }
    await_products<0>(sums);

    UNROLLED (int at = 0; at < BLOCKS * BN / 2; at += 2) {
        const int block = at / (BN / 2), sum = at % (BN / 2);
        const unsigned row = top + own_row<BLOCKS>() + 64 * block + sum % 4 * 4;
        const unsigned column = left + sum / 4 * 8 + threadIdx.x % 4 * 2, place = (item * m + row) * n + column;
        if (row >= m || column >= n) continue;
        const bool is_pair = N_IS_EVEN || column + 1 < n;
        float pair[2] = {};
        UNROLLED (int side = 0; side < 2; side++) {
            if (side == 1 && !is_pair) break;
            pair[side] = activate(sums[block][sum + side] + (has_bias ? widen(bias[column + side]) : 0.0f));
            if (has_residual) pair[side] += widen(residual[place + side]);
        }
        const unsigned word = narrow(pair[0], pair[1]);
        if (N_IS_EVEN) {
            *reinterpret_cast<unsigned*>(c + place) = word;
        } else {
            c[place] = word;
            if (is_pair) c[place + 1] = word >> 16;
        }
    }
}

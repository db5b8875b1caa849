// Flash attention. A workgroup takes BM rows through the keys, BN at a step. A row is one head of one
// query, and those that share a head of the keys are numbered query by query. A head is padded to DEPTH.
#include "../tensor_cores/tiles.cuh"

constexpr int BM = THREADS / 2;

typedef Tile<BM, DEPTH, true> Queries;
typedef Tile<BN, DEPTH, true> Keys;
typedef Tile<DEPTH, BN, false> Values;

constexpr float LOG2_E = 1.44269504089f;

// Scores are kept as powers of 2. With a mask to add they are not, since its lowest number would overflow.
constexpr float UNIT = MASK_BYTES > 1 ? 1.0f : LOG2_E;

// Finite, so that keys that are all hidden give no NaN.
constexpr float LOWEST = -3.40282346e38f;
#define HIDDEN __uint_as_float(0xff800000)

// Where a tensor's heads are.
struct Layout {
    unsigned offset, line_stride, head_stride, item_stride;

    __device__ unsigned at(unsigned item, unsigned head, unsigned line) const {
        return offset + item * item_stride + head * head_stride + line * line_stride;
    }
};

// A row's first element in each tensor. It sees no key from `end` on.
struct Row { unsigned q, mask, out, end; };

// What a mask adds to a score.
__device__ inline float mask_entry(const void* mask, unsigned at) {
    if (MASK_BYTES == 1) return static_cast<const unsigned char*>(mask)[at] ? 0.0f : HIDDEN;
    if (MASK_BYTES == 2) return widen(static_cast<const Half*>(mask)[at]);
    return MASK_BYTES == 4 ? static_cast<const float*>(mask)[at] : 0.0f;
}

// The weight of a score beside the highest.
__device__ inline float weight(float score, float peak) {
    float result;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"((score - peak) * (LOG2_E / UNIT)));
    return result;
}

// Combines the values of the four threads that share a row.
template <class Combine> __device__ inline float across_row(float value, Combine combine) {
    value = combine(value, __shfl_xor_sync(~0u, value, 1));
    return combine(value, __shfl_xor_sync(~0u, value, 2));
}

// Tensor cores multiply a hidden key's value by 0, which gives NaN if that value is not finite. So one
// thread adds such a row's columns up again, without the hidden keys.
__device__ __noinline__ float careful_sum(
    const Half* q, const Half* k, const Half* v, const void* mask, Row row, unsigned k_stride, unsigned v_stride,
    int dim, float scale, float peak
) {
    float sum = 0.0f;
    for (unsigned key = 0; key < row.end; key++) {
        const float entry = mask_entry(mask, row.mask + key);
        if (entry == HIDDEN) continue;
        float product = 0.0f;
        for (int term = 0; term < dim; term++) product += widen(q[row.q + term]) * widen(k[key * k_stride + term]);
        sum += weight(fminf(__fmul_rn(product, scale) + entry, peak), peak) * widen(v[key * v_stride]);
    }
    return sum;
}

#define LAYOUT(name) unsigned name##_0, unsigned name##_1, unsigned name##_2, unsigned name##_3

__global__ __launch_bounds__(THREADS) void attend(
    const Half* __restrict__ q, const Half* __restrict__ k, const Half* __restrict__ v, const void* mask, Half* out,
    unsigned rows, unsigned keys, unsigned group, unsigned kv_heads, int dim, unsigned past, float scale,
    LAYOUT(q), LAYOUT(k), LAYOUT(v), LAYOUT(mask), LAYOUT(out)
) {
    // Under a causal mask the last rows take longest, so they start first.
    const unsigned tiles = (rows - 1) / BM + 1, top = (tiles - 1 - blockIdx.x % tiles) * BM;
    const unsigned item = blockIdx.x / tiles / kv_heads, kv_head = blockIdx.x / tiles % kv_heads;
    const auto row_at = [&](unsigned index) {
        index = min(top + index, rows - 1);
        const unsigned head = kv_head * group + index % group, query = index / group;
        return Row{
            Layout{q_0, q_1, q_2, q_3}.at(item, head, query),
            Layout{mask_0, mask_1, mask_2, mask_3}.at(item, head, query),
            Layout{out_0, out_1, out_2, out_3}.at(item, head, query),
            CAUSAL ? min(keys, past + query + 1) : keys,
        };
    };
    k += Layout{k_0, k_1, k_2, k_3}.at(item, kv_head, 0), v += Layout{v_0, v_1, v_2, v_3}.at(item, kv_head, 0);
    scale *= UNIT;
    const unsigned first_end = row_at(0).end, end = row_at(BM - 1).end;
    const Row own[2] = {row_at(own_row<1>()), row_at(own_row<1>() + 8)};

    const Queries queries{shared_start()};
    const auto stage = [&](unsigned first) { return queries.start + Queries::BYTES + first / BN % 2 * 2 * Keys::BYTES; };
    const auto fetch_step = [&](unsigned first) {
        if (first < end) {
            Keys{stage(first)}.fetch([&](unsigned key) { return k + (first + key) * k_1; }, end - first, dim);
            Values{stage(first) + Keys::BYTES}.fetch([&](unsigned key) { return v + (first + key) * v_1; }, end - first, dim);
        }
        end_fetches();
    };
    queries.fetch([&](unsigned index) { return q + row_at(index).q; }, BM, dim);
    fetch_step(0);

    float sums[1][DEPTH / 2] = {}, peaks[2] = {LOWEST, LOWEST}, totals[2] = {};
    _Pragma("unroll 1") for (unsigned first = 0; first < end; first += BN) {
        await_fetches<0>();
        float products[1][BN / 2] = {}, (&scores)[BN / 2] = products[0];
        multiply(products, queries, Keys{stage(first)});
        fetch_step(first + BN);
        await_products<0>(products);

        UNROLLED (int at = 0; at < BN / 2; at++) scores[at] = __fmul_rn(scores[at], scale);
        if (MASK_BYTES > 0 || first + BN > first_end) {
            UNROLLED (int at = 0; at < BN / 2; at++) {
                const unsigned key = first + at / 4 * 8 + threadIdx.x % 4 * 2 + at % 2;
                const Row& row = own[at / 2 % 2];
                const float entry = key < row.end ? mask_entry(mask, row.mask + key) : HIDDEN;
                scores[at] = entry == HIDDEN ? HIDDEN : scores[at] + entry;
            }
        }
        UNROLLED (int side = 0; side < 2; side++) {
            float peak = peaks[side], total = 0.0f;
            UNROLLED (int at = 2 * side; at < BN / 2; at += 4) peak = fmaxf(peak, fmaxf(scores[at], scores[at + 1]));
            peak = across_row(peak, [](float a, float b) { return fmaxf(a, b); });
            UNROLLED (int at = 2 * side; at < BN / 2; at += 4) {
                scores[at] = weight(scores[at], peak), scores[at + 1] = weight(scores[at + 1], peak);
                total += scores[at] + scores[at + 1];
            }
            const float fade = weight(peaks[side], peak);
            peaks[side] = peak, totals[side] = totals[side] * fade + total;
            UNROLLED (int at = 2 * side; at < DEPTH / 2; at += 4) sums[0][at] *= fade, sums[0][at + 1] *= fade;
        }
        // A thread's scores are just the numbers that it must hold of a left factor.
        unsigned weights[BN / 16][1][4];
        UNROLLED (int at = 0; at < BN / 4; at++) weights[at / 4][0][at % 4] = narrow(scores[2 * at], scores[2 * at + 1]);
        multiply(sums, weights, Values{stage(first) + Keys::BYTES});
        await_products<0>(sums);
    }
    await_fetches<0>();

    UNROLLED (int side = 0; side < 2; side++) {
        const float total = across_row(totals[side], [](float a, float b) { return a + b; });
        const float share = total == 0.0f ? 0.0f : 1.0f / total;
        if (top + own_row<1>() + 8 * side >= rows) continue;
        bool is_spoilt = false;
        UNROLLED (int at = 2 * side; at < DEPTH / 2; at += 4) {
            const int column = at / 4 * 8 + threadIdx.x % 4 * 2;
            const float low = sums[0][at], high = sums[0][at + 1];
            is_spoilt |= low != low || high != high;
            if (column < dim) *reinterpret_cast<unsigned*>(out + own[side].out + column) = narrow(low * share, high * share);
        }
        // With a total of NaN, every column is rightly NaN.
        if (!is_spoilt || total != total) continue;
        for (int column = threadIdx.x % 4 * 2; column < dim; column += column % 2 ? 7 : 1) {
            Half& result = out[own[side].out + column];
            if (widen(result) == widen(result)) continue;
            result = narrow(careful_sum(q, k, v + column, mask, own[side], k_1, v_1, dim, scale, peaks[side]) * share, 0.0f);
        }
    }
}

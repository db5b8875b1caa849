// `active` has a bit for each lane of the warp that runs this code.

// The lanes that take the same branch as this one.
FUNCTION u32 same_branch(u32 active, bool condition) {
    u32 taken = __ballot_sync(active, condition);
    return condition ? taken : active & ~taken;
}

// Combines the values of the lanes in `wanted`, one lane at a time.
template <typename T, typename F> FUNCTION T fold_lanes(u32 active, u32 wanted, T value, T identity, F combine) {
    T result = identity;
    // Unrolled, a few of these make ptxas run out of predicate registers for sm_90.
#pragma unroll 1
    for (u32 rest = active; rest != 0; rest &= rest - 1) {
        u32 lane = __ffs(rest) - 1;
        T other = __shfl_sync(active, value, lane);
        if (wanted >> lane & 1) result = combine(result, other);
    }
    return result;
}

template <typename T, typename F> FUNCTION T reduce(u32 active, u32 lane, T value, T identity, F combine) {
    if (active != ~0u) return fold_lanes(active, ~0u, value, identity, combine);
    for (u32 span = 16; span > 0; span /= 2) value = combine(value, (T)__shfl_xor_sync(~0u, value, span));
    return value;
}

template <typename T, typename F> FUNCTION T inclusive_scan(u32 active, u32 lane, T value, T identity, F combine) {
    if (active != ~0u) return fold_lanes(active, ~0u >> (31 - lane), value, identity, combine);
    for (u32 span = 1; span < 32; span *= 2) {
        T other = __shfl_up_sync(~0u, value, span);
        if (lane >= span) value = combine(other, value);
    }
    return value;
}

template <typename T, typename F> FUNCTION T exclusive_scan(u32 active, u32 lane, T value, T identity, F combine) {
    if (active != ~0u) return fold_lanes(active, (1u << lane) - 1, value, identity, combine);
    T before = __shfl_up_sync(~0u, inclusive_scan(~0u, lane, value, identity, combine), 1);
    return lane == 0 ? identity : before;
}

// A lane holds eight elements of a 16 x 16 matrix, as four pairs, in the order that `mma` takes
// them. Each pair lies along the minor axis: along a row of A or C, and down a column of B.
template <typename T> struct Fragment { T c[8]; };

// Where a matrix lies in an array, counted in scalars. Past `last`, a robust array reads as zeros
// and takes no writes, and in any other the index is clamped.
struct Tile { u32 first, stride, last; bool is_along_minor, is_robust; };

FUNCTION u32 tile_index(Tile tile, u32 lane, u32 at) {
    u32 major = lane / 4 + at / 2 % 2 * 8, minor = lane % 4 * 2 + at / 4 * 8 + at % 2;
    u32 offset = tile.is_along_minor ? major * tile.stride + minor : minor * tile.stride + major;
    return tile.first + offset;
}

template <typename T> FUNCTION Fragment<T> load_fragment(const T* array, Tile tile, u32 lane) {
    Fragment<T> fragment;
#pragma unroll
    for (u32 at = 0; at < 8; at++) {
        u32 index = tile_index(tile, lane, at);
        fragment.c[at] = array[clamp_index(index, tile.last)];
        if (tile.is_robust && index > tile.last) fragment.c[at] = 0;
    }
    return fragment;
}

template <typename T> FUNCTION void store_fragment(T* array, Tile tile, u32 lane, Fragment<T> fragment) {
#pragma unroll
    for (u32 at = 0; at < 8; at++) {
        u32 index = tile_index(tile, lane, at);
        if (!tile.is_robust || index <= tile.last) array[clamp_index(index, tile.last)] = fragment.c[at];
    }
}

// For a workgroup array whose address and size are multiples of 16 bytes. Each lane gives
// `ldmatrix` the address of eight elements, which must be aligned likewise.
FUNCTION Fragment<f16> load_shared_fragment(const f16* array, Tile tile, u32 lane) {
    if ((tile.first | tile.stride) % 8 != 0) return load_fragment(array, tile, lane);
    u32 line = tile.is_along_minor ? lane % 16 : lane % 8 + lane / 16 * 8;
    u32 start = tile.is_along_minor ? lane / 16 * 8 : lane / 8 % 2 * 8;
    u32 index = clamp_index(tile.first + line * tile.stride + start, tile.last - 7);
    u32 address = (u32)__cvta_generic_to_shared(array) + 2 * index, pairs[4];
#define LDMATRIX(suffix) asm volatile("ldmatrix.sync.aligned.m8n8.x4" suffix ".shared.b16 {%0, %1, %2, %3}, [%4];" \
    : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3]) : "r"(address) : "memory")
    if (tile.is_along_minor) LDMATRIX(""); else LDMATRIX(".trans");
    Fragment<f16> fragment;
#pragma unroll
    for (u32 at = 0; at < 8; at++) fragment.c[at] = (f16)(pairs[at / 2] >> at % 2 * 16);
    return fragment;
}

FUNCTION u32 pair(Fragment<f16> fragment, u32 at) { return fragment.c[2 * at] | (u32)fragment.c[2 * at + 1] << 16; }

// One `mma` gives eight columns.
FUNCTION Fragment<f32> multiply_add(Fragment<f16> a, Fragment<f16> b, Fragment<f32> sums) {
#pragma unroll
    for (u32 half = 0; half < 2; half++) {
        f32* c = sums.c + 4 * half;
        asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
            : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
            : "r"(pair(a, 0)), "r"(pair(a, 1)), "r"(pair(a, 2)), "r"(pair(a, 3)), "r"(pair(b, half)), "r"(pair(b, half + 2)));
    }
    return sums;
}

FUNCTION Fragment<f16> multiply_add(Fragment<f16> a, Fragment<f16> b, Fragment<f16> sums) {
    Fragment<f32> wide;
#pragma unroll
    for (u32 at = 0; at < 8; at++) wide.c[at] = from_f16(sums.c[at]);
    wide = multiply_add(a, b, wide);
#pragma unroll
    for (u32 at = 0; at < 8; at++) sums.c[at] = to_f16(wide.c[at]);
    return sums;
}

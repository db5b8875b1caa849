FUNCTION u32 clamp_index(u32 index, u32 last) { return index < last ? index : last; }

#ifndef HAS_DOT4
#define BYTE(type, x, at) ((type)(x << (24 - 8 * at)) >> 24)
#define TERM(type, at) BYTE(type, a, at) * BYTE(type, b, at)
FUNCTION i32 dot4_i8(u32 a, u32 b) { return TERM(i32, 0) + TERM(i32, 1) + TERM(i32, 2) + TERM(i32, 3); }
FUNCTION u32 dot4_u8(u32 a, u32 b) { return TERM(u32, 0) + TERM(u32, 1) + TERM(u32, 2) + TERM(u32, 3); }
#endif

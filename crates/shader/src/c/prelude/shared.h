FUNCTION u32 clamp_index(u32 index, u32 last) { return index < last ? index : last; }

#ifndef HAS_DOT4
#define BYTE(type, x, at) ((type)(x << (24 - 8 * at)) >> 24)
#define TERM(type, at) (u32)(BYTE(type, a, at) * BYTE(type, b, at))
#define DOT4(type) (type)((u32)sum + TERM(type, 0) + TERM(type, 1) + TERM(type, 2) + TERM(type, 3))
FUNCTION i32 dot4_i8(u32 a, u32 b, i32 sum) { return DOT4(i32); }
FUNCTION u32 dot4_u8(u32 a, u32 b, u32 sum) { return DOT4(u32); }
#endif

typedef short i16;
typedef unsigned short u16;
typedef int i32;
typedef unsigned int u32;
typedef long long i64;
typedef unsigned long long u64;
typedef u16 f16;
typedef float f32;
typedef double f64;

#define KERNEL(x, y, z) extern "C" __global__ void __launch_bounds__(x * y * z)
#define FUNCTION static __device__ __forceinline__
#define CONSTANT static __device__ const
#define SHARED __shared__
#define GLOBAL
#define LOCAL
#define PRIVATE
#define RESTRICT __restrict__
#define ALIGN(bytes) __align__(bytes)
#define ASSUME(condition) __builtin_assume(condition)
// C++ may assume that a loop without side effects ends. This is one, and costs no instruction.
#define MAY_NOT_END asm volatile("")

#define AXIS(of, axis) (axis == 0 ? of.x : axis == 1 ? of.y : of.z)
#define local_id(axis) AXIS(threadIdx, axis)
#define workgroup_id(axis) AXIS(blockIdx, axis)
#define workgroup_count(axis) AXIS(gridDim, axis)
#define workgroup_barrier() __syncthreads()
#define storage_barrier() __syncthreads()

FUNCTION f32 from_f16(f16 x) { f32 y; asm("cvt.f32.f16 %0, %1;" : "=f"(y) : "h"(x)); return y; }
FUNCTION f16 to_f16(f32 x) { f16 y; asm("cvt.rn.f16.f32 %0, %1;" : "=h"(y) : "f"(x)); return y; }

#define f32_to_bits __float_as_uint
#define f32_from_bits __uint_as_float
#define f64_to_bits(x) (u64)__double_as_longlong(x)
#define f64_from_bits(x) __longlong_as_double((i64)(x))

// The hardware's approximations are within WGSL's error bounds.
#define APPROXIMATE(name) \
    FUNCTION f32 wgsl_##name(f32 x) { return __##name##f(x); } \
    FUNCTION f64 wgsl_##name(f64 x) { return name(x); }
APPROXIMATE(log)
APPROXIMATE(log2)
APPROXIMATE(sin)
APPROXIMATE(cos)
APPROXIMATE(tan)
// `__expf` takes five instructions, since it keeps subnormal results. This takes two.
FUNCTION f32 wgsl_exp(f32 x) { f32 y; asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x * 1.44269504f)); return y; }
FUNCTION f64 wgsl_exp(f64 x) { return exp(x); }
FUNCTION f32 wgsl_pow(f32 x, f32 y) { return __powf(x, y); }
FUNCTION f64 wgsl_pow(f64 x, f64 y) { return pow(x, y); }

#define count_ones_u32(x) (u32)__popc(x)
#define count_ones_u64(x) (u32)__popcll(x)
#define leading_zeros_u32(x) (u32)__clz((i32)(x))
#define leading_zeros_u64(x) (u32)__clzll((i64)(x))
#define reverse_u32 __brev
#define reverse_u64 __brevll

#if __CUDA_ARCH__ >= 610
#define HAS_DOT4
FUNCTION i32 dot4_i8(u32 a, u32 b, i32 sum) { i32 y; asm("dp4a.s32.s32 %0, %1, %2, %3;" : "=r"(y) : "r"(a), "r"(b), "r"(sum)); return y; }
FUNCTION u32 dot4_u8(u32 a, u32 b, u32 sum) { u32 y; asm("dp4a.u32.u32 %0, %1, %2, %3;" : "=r"(y) : "r"(a), "r"(b), "r"(sum)); return y; }
#endif

#define kernelyard_equal(a, b) (a == b)
#define kernelyard_less(a, b) (a < b)
#define kernelyard_at_most(a, b) (a <= b)
#if __CUDA_ARCH__ >= 800
FUNCTION u32 pack_bf16(f32 low, f32 high) { u32 y; asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(y) : "f"(high), "f"(low)); return y; }
#define kernelyard_pack_bf16(low, high) pack_bf16(low, high)
#define kernelyard_as_bf16(x) f32_from_bits(pack_bf16(0.0f, x))
#endif

#define ATOMIC_32(name) atomic##name
#define ATOMIC_64(name) atomic##name
#define atomic_add_f32(space, pointer, value, old) old = atomicAdd(pointer, value)

// Describes a function's parameters as numbers, which signature.rs reads from mangled names.
// Its names are in mixed case, so that a macro from the user's options is unlikely to be one.
struct __half;
struct __nv_bfloat16;

namespace kernelyard_signature {

typedef unsigned long long Code;

template <class Type> __device__ Type& Some();

// The cases of `Class`, in order: other, bool, signed, unsigned, float, bfloat.
template <class Type> struct Class { static const Code Bits = __is_enum(Type) ? 2 : 0; };
template <class Type> struct Class<const Type> : Class<Type> {};
template <class Type> struct Class<volatile Type> : Class<Type> {};
template <class Type> struct Class<const volatile Type> : Class<Type> {};
#define KERNELYARD_CLASS(type, number) \
    template <> struct Class<type> { static const Code Bits = number; };
KERNELYARD_CLASS(bool, 1)
KERNELYARD_CLASS(char, 2)
KERNELYARD_CLASS(signed char, 2)
KERNELYARD_CLASS(short, 2)
KERNELYARD_CLASS(int, 2)
KERNELYARD_CLASS(long, 2)
KERNELYARD_CLASS(long long, 2)
KERNELYARD_CLASS(unsigned char, 3)
KERNELYARD_CLASS(unsigned short, 3)
KERNELYARD_CLASS(unsigned int, 3)
KERNELYARD_CLASS(unsigned long, 3)
KERNELYARD_CLASS(unsigned long long, 3)
KERNELYARD_CLASS(float, 4)
KERNELYARD_CLASS(double, 4)
KERNELYARD_CLASS(__half, 4)
KERNELYARD_CLASS(__nv_bfloat16, 5)

// The bits from 4 hold the class, from 8 the size of a part, and from 32 the whole size.
template <class Type, class = void> struct Part {
    static const Code Bits = Class<Type>::Bits << 4 | sizeof(Type) << 8;
};
// A vector, such as float4.
template <class Type>
struct Part<Type, decltype(void(Some<Type>().x))> : Part<decltype(Some<Type>().x)> {};
template <class Type, size_t Count> struct Part<Type[Count], void> : Part<Type> {};

template <class Type> struct Value {
    static const Code Bits = Part<Type>::Bits | Code(sizeof(Type)) << 32;
};
template <> struct Value<void> { static const Code Bits = 0; };
template <> struct Value<const void> { static const Code Bits = 0; };

// The lowest bit is set for a pointer.
template <class Type> struct Parameter : Value<Type> {};
template <class Type> struct Parameter<Type*> { static const Code Bits = Value<Type>::Bits | 1; };
template <class Type> struct Parameter<Type* __restrict__> : Parameter<Type*> {};

template <int Index, class... All> struct At { static const Code Bits = 0; };
template <class Type, class... Rest> struct At<0, Type, Rest...> : Parameter<Type> {};
template <int Index, class Type, class... Rest>
struct At<Index, Type, Rest...> : At<Index - 1, Rest...> {};

// These names are used after the user's code, so none may be one of its macros.
template <class... All> struct Parameters {
    static const Code kernelyard_count = sizeof...(All);
    template <int Index> struct kernelyard_nth {
        static const Code kernelyard_code = At<Index, All...>::Bits;
    };
};
template <class... All> __device__ Parameters<All...> kernelyard_of(void (*)(All...));

}

template <unsigned long long Number> __global__ void kernelyard_number() {}

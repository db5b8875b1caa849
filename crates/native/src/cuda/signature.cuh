// Describes a function's parameters as numbers, which signature.rs reads from mangled names.
namespace kernelyard_signature {

typedef unsigned long long Code;

template <class T> T& some();

// The cases of `Class`, in order: other, bool, signed, unsigned, float.
template <class T> struct Class { static const Code value = __is_enum(T) ? 2 : 0; };
template <class T> struct Class<const T> : Class<T> {};
template <class T> struct Class<volatile T> : Class<T> {};
template <class T> struct Class<const volatile T> : Class<T> {};
#define KERNELYARD_CLASS(type, number) \
    template <> struct Class<type> { static const Code value = number; };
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

// The bits from 4 hold the class, from 8 the size of a part, and from 32 the whole size.
template <class T, class = void> struct Part {
    static const Code value = Class<T>::value << 4 | sizeof(T) << 8;
};
// A vector, such as float4.
template <class T> struct Part<T, decltype(void(some<T>().x))> : Part<decltype(some<T>().x)> {};
template <class T, size_t count> struct Part<T[count], void> : Part<T> {};

template <class T> struct Value { static const Code value = Part<T>::value | Code(sizeof(T)) << 32; };
template <> struct Value<void> { static const Code value = 0; };
template <> struct Value<const void> { static const Code value = 0; };

// The lowest bit is set for a pointer.
template <class T> struct Parameter : Value<T> {};
template <class T> struct Parameter<T*> { static const Code value = Value<T>::value | 1; };
template <class T> struct Parameter<T* __restrict__> : Parameter<T*> {};

template <int index, class... All> struct At { static const Code value = 0; };
template <class T, class... Rest> struct At<0, T, Rest...> : Parameter<T> {};
template <int index, class T, class... Rest> struct At<index, T, Rest...> : At<index - 1, Rest...> {};

// These names are used after the user's code, so none may be one of its macros.
template <class... All> struct Parameters {
    static const Code kernelyard_count = sizeof...(All);
    template <int index> struct kernelyard_nth {
        static const Code kernelyard_code = At<index, All...>::value;
    };
};
template <class... All> Parameters<All...> kernelyard_of(void (*)(All...));

}

template <unsigned long long code> __global__ void kernelyard_number() {}

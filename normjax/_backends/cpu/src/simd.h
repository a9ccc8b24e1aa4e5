// Vectors of the widest kind that this variant has, and their conversion to and from storage.
#pragma once

#include <type_traits>

#include "support.h"

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

namespace normjax::NORMJAX_VARIANT {

#if defined(__AVX512BW__)
#define NORMJAX_VECTOR_BYTES 64
#elif defined(__AVX2__) && defined(__FMA__) && defined(__F16C__)
#define NORMJAX_VECTOR_BYTES 32
#else
#define NORMJAX_VECTOR_BYTES 16
#endif

struct BFloat16 {
  uint16_t bits;
};
struct Float16 {
  uint16_t bits;
};

// The type that arithmetic on a stored type runs in.
template <class Stored>
using Wide = std::conditional_t<std::is_same_v<Stored, double>, double, float>;

template <class T, int kCount>
struct VectorOf {
  typedef T type __attribute__((vector_size(kCount * sizeof(T))));
};

template <class T>
constexpr int kLanes = NORMJAX_VECTOR_BYTES / sizeof(T);
template <class T>
using Vec = typename VectorOf<T, kLanes<T>>::type;
template <class T>
using Mask = decltype(Vec<T>{} < Vec<T>{});

using Floats = Vec<float>;
using Doubles = Vec<double>;
using Words = Vec<uint32_t>;
using Halves = VectorOf<uint16_t, kLanes<float>>::type;

template <class V>
NORMJAX_INLINE V Read(const void* source) {
  V value;
  std::memcpy(&value, source, sizeof value);
  return value;
}

template <class V>
NORMJAX_INLINE void Write(void* target, V value) {
  std::memcpy(target, &value, sizeof value);
}

template <class T>
NORMJAX_INLINE Vec<T> Splat(T value) {
  return value - Vec<T>{};
}

// Of a number, or of each lane.
template <class V>
NORMJAX_INLINE auto IsFinite(V value) {
  return value - value == 0;
}

// The lanes of `value` where `mask` is set, and 0 elsewhere.
template <class M, class V>
NORMJAX_INLINE V Keep(M mask, V value) {
  return (V)(mask & (M)value);
}

#if NORMJAX_VECTOR_BYTES == 64
NORMJAX_INLINE Floats Fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
NORMJAX_INLINE Floats Sqrt(Floats a) { return _mm512_maskz_sqrt_ps(0xffff, a); }
#elif NORMJAX_VECTOR_BYTES == 32
NORMJAX_INLINE Floats Fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
NORMJAX_INLINE Floats Sqrt(Floats a) { return _mm256_sqrt_ps(a); }
#elif defined(__x86_64__)
NORMJAX_INLINE Floats Sqrt(Floats a) { return _mm_sqrt_ps(a); }
#elif defined(__aarch64__)
NORMJAX_INLINE Floats Fma(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
NORMJAX_INLINE Floats Sqrt(Floats a) { return vsqrtq_f32(a); }
#endif

// NaN stays NaN.
NORMJAX_INLINE Floats Clamp(Floats v, float low, float high) {
#if NORMJAX_VECTOR_BYTES == 32
  return _mm256_min_ps(Splat(high), _mm256_max_ps(Splat(low), v));
#else
  v = low > v ? Splat(low) : v;
  return high < v ? Splat(high) : v;
#endif
}

template <class V>
NORMJAX_INLINE V Fma(V a, V b, V c) {
  return a * b + c;
}

template <class V>
NORMJAX_INLINE V Sqrt(V a) {
  for (unsigned i = 0; i < sizeof a / sizeof a[0]; ++i) a[i] = __builtin_sqrt(a[i]);
  return a;
}

template <class T, int kCount = kLanes<T>>
NORMJAX_INLINE T SumLanes(typename VectorOf<T, kCount>::type v) {
  if constexpr (kCount == 2) {
    return v[0] + v[1];
  } else if constexpr (kCount == 4) {
    v += decltype(v){v[2], v[3], v[2], v[3]};
    return v[0] + v[1];
  } else {
    using Half = typename VectorOf<T, kCount / 2>::type;
    const char* bytes = reinterpret_cast<const char*>(&v);
    return SumLanes<T, kCount / 2>(Read<Half>(bytes) + Read<Half>(bytes + sizeof(Half)));
  }
}

// Lane i of the result is the sum of the lanes of vectors[i].
template <class T>
NORMJAX_INLINE Vec<T> SumEach(const Vec<T>* vectors) {
#if NORMJAX_VECTOR_BYTES == 32
  if constexpr (std::is_same_v<T, float>) {
    const auto pairs = [](Floats a, Floats b) NORMJAX_NESTED {
      return _mm256_shuffle_ps(a, b, 0x88) + _mm256_shuffle_ps(a, b, 0xdd);
    };
    const Floats* v = vectors;
    const Floats low = pairs(pairs(v[0], v[1]), pairs(v[2], v[3]));
    const Floats high = pairs(pairs(v[4], v[5]), pairs(v[6], v[7]));
    return _mm256_permute2f128_ps(low, high, 0x21) + _mm256_blend_ps(low, high, 0xf0);
  }
#elif NORMJAX_VECTOR_BYTES == 64
  if constexpr (std::is_same_v<T, float>) {
    // The sums of neighbours in a, then of those in b. Four rounds leave one sum of each vector.
    const auto pairs = [](Floats a, Floats b) NORMJAX_NESTED {
      const Words even = {0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30};
      return _mm512_permutex2var_ps(a, (__m512i)even, b) +
             _mm512_permutex2var_ps(a, (__m512i)(even + 1), b);
    };
    const auto fours = [&](const Floats* v)
                           NORMJAX_NESTED { return pairs(pairs(v[0], v[1]), pairs(v[2], v[3])); };
    const Floats* v = vectors;
    return pairs(pairs(fours(v), fours(v + 4)), pairs(fours(v + 8), fours(v + 12)));
  }
#endif
  Vec<T> sums{};
  for (int i = 0; i < kLanes<T>; ++i) sums[i] = SumLanes<T>(vectors[i]);
  return sums;
}

// Adds a vector's lanes to as many doubles.
template <class T>
NORMJAX_INLINE void AddWidened(double* totals, Vec<T> v) {
#if NORMJAX_VECTOR_BYTES == 32
  if constexpr (std::is_same_v<T, float>) {
    Write(totals, Read<Doubles>(totals) + _mm256_cvtps_pd(_mm256_castps256_ps128(v)));
    Write(totals + 4, Read<Doubles>(totals + 4) + _mm256_cvtps_pd(_mm256_extractf128_ps(v, 1)));
    return;
  }
#elif NORMJAX_VECTOR_BYTES == 64
  if constexpr (std::is_same_v<T, float>) {
    const __m256 low = _mm512_maskz_extractf32x8_ps(0xff, v, 0);
    const __m256 high = _mm512_maskz_extractf32x8_ps(0xff, v, 1);
    Write(totals, Read<Doubles>(totals) + _mm512_maskz_cvtps_pd(0xff, low));
    Write(totals + 8, Read<Doubles>(totals + 8) + _mm512_maskz_cvtps_pd(0xff, high));
    return;
  }
#endif
  using Widened = typename VectorOf<double, kLanes<T>>::type;
  Widened sums;
  std::memcpy(&sums, totals, sizeof sums);
  sums += __builtin_convertvector(v, Widened);
  std::memcpy(totals, &sums, sizeof sums);
}

NORMJAX_INLINE Floats Load(const float* source) { return Read<Floats>(source); }
NORMJAX_INLINE Doubles Load(const double* source) { return Read<Doubles>(source); }
NORMJAX_INLINE void Store(float* target, Floats v) { Write(target, v); }
NORMJAX_INLINE void Store(double* target, Doubles v) { Write(target, v); }

NORMJAX_INLINE Floats Load(const BFloat16* source) {
#if NORMJAX_VECTOR_BYTES == 32
  const __m256i spread = _mm256_setr_epi32(0x0100ffff, 0x0302ffff, 0x0504ffff, 0x0706ffff,
                                           0x0908ffff, 0x0b0affff, 0x0d0cffff, 0x0f0effff);
  return (Floats)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(Read<__m128i>(source)), spread);
#elif NORMJAX_VECTOR_BYTES == 64
  return (Floats)((Words)_mm512_maskz_cvtepu16_epi32(0xffff, Read<__m256i>(source)) << 16);
#else
  return (Floats)(__builtin_convertvector(Read<Halves>(source), Words) << 16);
#endif
}

NORMJAX_INLINE void Store(BFloat16* target, Floats v) {
  const Words bits = (Words)v;
  // Ties go to even. NaN is set apart, since rounding its payload could carry into the sign.
  const Words rounded = (bits + 0x7fff + ((bits >> 16) & 1)) | (Words)(v != v);
#if NORMJAX_VECTOR_BYTES == 32
  const __m256i high = _mm256_set1_epi64x(0x0f0e0b0a07060302);
  const __m256i packed = _mm256_permute4x64_epi64(_mm256_shuffle_epi8((__m256i)rounded, high), 8);
  Write(target, _mm256_castsi256_si128(packed));
#else
  Write(target, __builtin_convertvector(rounded >> 16, Halves));
#endif
}

NORMJAX_INLINE Floats Load(const Float16* source) {
#if NORMJAX_VECTOR_BYTES == 64
  return _mm512_maskz_cvtph_ps(0xffff, Read<__m256i>(source));
#elif NORMJAX_VECTOR_BYTES == 32
  return _mm256_cvtph_ps(Read<__m128i>(source));
#elif defined(__aarch64__)
  return vcvt_f32_f16(Read<float16x4_t>(source));
#else
  const Words half = __builtin_convertvector(Read<Halves>(source), Words);
  const Mask<float> magnitude = (Mask<float>)(half & 0x7fff);
  const Words normal = ((Words)magnitude << 13) + ((127 - 15) << 23);
  const Words subnormal = (Words)(__builtin_convertvector(magnitude, Floats) * 0x1p-24f);
  const Words bits = magnitude < 0x400 ? subnormal : normal;
  return (Floats)(bits | ((Words)(magnitude >= 0x7c00) & 0x7f800000) | ((half & 0x8000) << 16));
#endif
}

NORMJAX_INLINE void Store(Float16* target, Floats v) {
#if NORMJAX_VECTOR_BYTES == 64
  Write(target, _mm512_maskz_cvtps_ph(0xffff, v, _MM_FROUND_TO_NEAREST_INT));
#elif NORMJAX_VECTOR_BYTES == 32
  Write(target, _mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT));
#elif defined(__aarch64__)
  Write(target, vcvt_f16_f32(v));
#else
  const Words bits = (Words)v & 0x7fffffff;
  const Floats magnitude = (Floats)bits;
  const Words normal = (bits - ((127 - 15) << 23) + 0xfff + ((bits >> 13) & 1)) >> 13;
  // Beside 0.5, a float's last place is float16's smallest subnormal.
  const Words subnormal = (Words)(magnitude + 0.5f) - (Words)Splat(0.5f);
  Words half = magnitude < 0x1p-14f ? subnormal : normal;
  half = magnitude < 65520.0f ? half : 0x7c00 | ((Words)(v != v) & 0x200);
  Write(target, __builtin_convertvector(half | (((Words)v >> 16) & 0x8000), Halves));
#endif
}

// Stores two vectors. A streaming store goes around the cache, which spares reading the old
// contents; it needs an address aligned to the pair.
template <bool kStreams, class Stored, class V>
NORMJAX_INLINE void StorePair(Stored* target, V a, V b) {
  constexpr int kCount = sizeof a / sizeof a[0];
#if NORMJAX_VECTOR_BYTES >= 32
  using Integers = VectorOf<long long, NORMJAX_VECTOR_BYTES / 8>::type;
  const auto put = [](Stored* address, Integers bits) NORMJAX_NESTED {
    if (!kStreams) return Write(address, bits);
#if NORMJAX_VECTOR_BYTES == 64
    _mm512_stream_si512(reinterpret_cast<__m512i*>(address), bits);
#else
    _mm256_stream_si256(reinterpret_cast<__m256i*>(address), bits);
#endif
  };
  if constexpr (sizeof(Stored) > 2) {
    return put(target, (Integers)a), put(target + kCount, (Integers)b);
#if NORMJAX_VECTOR_BYTES == 32
  } else if constexpr (std::is_same_v<Stored, BFloat16>) {
    // Rounds sixteen at once, on the split halves.
    const __m256i split = _mm256_setr_epi64x(0x0d0c090805040100, 0x0f0e0b0a07060302,
                                             0x0d0c090805040100, 0x0f0e0b0a07060302);
    const __m256i p = _mm256_shuffle_epi8((__m256i)a, split),
                  q = _mm256_shuffle_epi8((__m256i)b, split);
    const __m256i low = _mm256_unpacklo_epi64(p, q), high = _mm256_unpackhi_epi64(p, q);
    const __m256i carry = _mm256_srli_epi16(
        _mm256_avg_epu16(low, (high & 0x0001000100010001) | 0x7ffe7ffe7ffe7ffe), 15);
    // Saturating, in both senses, keeps a NaN's payload from carrying out of it.
    const __m256i rounded = _mm256_max_epu16(_mm256_adds_epi16(high, carry), high);
    return put(target, _mm256_permute4x64_epi64(rounded, 0xd8));
  } else if constexpr (kStreams) {
    const auto half = [](Floats v) { return _mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT); };
    return put(target, _mm256_set_m128i(half(b), half(a)));
#else
  } else if constexpr (std::is_same_v<Stored, BFloat16>) {
    // As with 32 bytes.
    const Words even =
        Words{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15} * 0x40004 + 0x20000;
    const __m512i low = _mm512_permutex2var_epi16((__m512i)a, (__m512i)even, (__m512i)b);
    const __m512i high =
        _mm512_permutex2var_epi16((__m512i)a, (__m512i)(even + 0x10001), (__m512i)b);
    const __m512i carry = _mm512_srli_epi16(
        _mm512_avg_epu16(low, (high & 0x0001000100010001) | 0x7ffe7ffe7ffe7ffe), 15);
    return put(target, _mm512_max_epu16(_mm512_adds_epi16(high, carry), high));
  } else if constexpr (kStreams) {
    Stored both[2 * kCount];
    Store(both, a), Store(both + kCount, b);
    return put(target, Read<Integers>(both));
#endif
  }
#endif
  Store(target, a), Store(target + kCount, b);
}

constexpr bool kHasStreamingStores = NORMJAX_VECTOR_BYTES >= 32;

// Makes this thread's streaming stores visible to the others.
NORMJAX_INLINE void FinishStreaming() {
#if NORMJAX_VECTOR_BYTES >= 32
  _mm_sfence();
#endif
}

// Which of a vector's worth of bytes are not 0.
template <class T>
NORMJAX_INLINE Mask<T> LoadMask(const uint8_t* source) {
#if NORMJAX_VECTOR_BYTES == 32
  if constexpr (std::is_same_v<T, float>) {
    return (Mask<T>)_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(Read<int64_t>(source))) > 0;
  }
#elif NORMJAX_VECTOR_BYTES == 64
  if constexpr (std::is_same_v<T, float>) {
    return (Mask<T>)_mm512_maskz_cvtepu8_epi32(0xffff, Read<__m128i>(source)) > 0;
  }
#endif
  using Bytes = typename VectorOf<uint8_t, kLanes<T>>::type;
  return __builtin_convertvector(Read<Bytes>(source), Mask<T>) > 0;
}

// The nearest values that `Stored` holds.
template <class Stored>
NORMJAX_INLINE Vec<Wide<Stored>> Rounded(Vec<Wide<Stored>> v) {
  if constexpr (std::is_same_v<Stored, BFloat16>) {
    const Words bits = (Words)v;
    return (Floats)(((bits + 0x7fff + ((bits >> 16) & 1)) | (Words)(v != v)) & 0xffff0000);
  } else {
    Stored stored[kLanes<Wide<Stored>>];
    Store(stored, v);
    return Load(stored);
  }
}

}  // namespace normjax::NORMJAX_VARIANT

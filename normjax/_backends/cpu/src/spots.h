// A spot is the place of one vector in a line of any length. The loops read and write through
// spots, which touch no memory beyond the line. `Fresh` zeroes the lanes that a sum must not take.
#pragma once

#include "simd.h"

namespace normjax::NORMJAX_VARIANT {

// A vector in the body of a line.
template <class T>
struct Whole {
  Index at;

  template <class Stored>
  NORMJAX_INLINE Vec<T> Get(const Stored* line) const {
    return Load(line + at);
  }
  template <class Stored>
  NORMJAX_INLINE void Put(Stored* line, Vec<T> v) const {
    Store(line + at, v);
  }
  NORMJAX_INLINE Mask<T> GetMask(const uint8_t* line) const { return LoadMask<T>(line + at); }
  NORMJAX_INLINE Vec<T> Fresh(Vec<T> v) const { return v; }
};

#if NORMJAX_VECTOR_BYTES == 64

// A vector near the end of a line. Lanes beyond the line are read as 0, and not written.
template <class T>
struct Tail {
  Index at;
  __mmask16 inside;

  NORMJAX_INLINE Tail(Index wanted, Index length)
      : at(wanted), inside((1u << Min(length - wanted, kLanes<T>)) - 1) {}

  template <class Stored>
  NORMJAX_INLINE Vec<T> Get(const Stored* line) const {
    if constexpr (sizeof(Stored) == 8) {
      return _mm512_maskz_loadu_pd(inside, line + at);
    } else if constexpr (sizeof(Stored) == 4) {
      return _mm512_maskz_loadu_ps(inside, line + at);
    } else {
      const __m256i halves = _mm256_maskz_loadu_epi16(inside, line + at);
      return Load(reinterpret_cast<const Stored*>(&halves));
    }
  }

  template <class Stored>
  NORMJAX_INLINE void Put(Stored* line, Vec<T> v) const {
    if constexpr (sizeof(Stored) == 8) {
      _mm512_mask_storeu_pd(line + at, inside, v);
    } else if constexpr (sizeof(Stored) == 4) {
      _mm512_mask_storeu_ps(line + at, inside, v);
    } else {
      __m256i halves;
      Store(reinterpret_cast<Stored*>(&halves), v);
      _mm256_mask_storeu_epi16(line + at, inside, halves);
    }
  }

  NORMJAX_INLINE Mask<T> GetMask(const uint8_t* line) const {
    const __m128i bytes = _mm_maskz_loadu_epi8(inside, line + at);
    return LoadMask<T>(reinterpret_cast<const uint8_t*>(&bytes));
  }

  NORMJAX_INLINE Floats Fresh(Floats v) const { return _mm512_maskz_mov_ps(inside, v); }
  NORMJAX_INLINE Doubles Fresh(Doubles v) const { return _mm512_maskz_mov_pd(inside, v); }
};

template <class T>
using AnyTail = Tail<T>;

template <class T>
constexpr Index kShortestForTail = 1;

#else

// The lanes from `first` on.
template <class T>
NORMJAX_INLINE Mask<T> LanesFrom(Index first) {
  using Lane = std::conditional_t<sizeof(T) == 8, int64_t, int32_t>;
  static constexpr Lane kStep[32] = {0,  0,  0,  0,  0,  0,  0,  0,  0,  0,  0,
                                     0,  0,  0,  0,  0,  -1, -1, -1, -1, -1, -1,
                                     -1, -1, -1, -1, -1, -1, -1, -1, -1, -1};
  return Read<Mask<T>>(kStep + 16 - first);
}

// A vector near the end of a line that holds at least one. Where it would pass the end, it moves
// back over the one before: so writing it twice must do no harm, and sums take only its fresh
// lanes.
template <class T>
struct Tail : Whole<T> {
  Mask<T> fresh;

  NORMJAX_INLINE Tail(Index wanted, Index length)
      : Whole<T>{Min(wanted, length - kLanes<T>)}, fresh(LanesFrom<T>(wanted - this->at)) {}

  NORMJAX_INLINE Vec<T> Fresh(Vec<T> v) const { return Keep(fresh, v); }
};

template <class T>
constexpr Index kShortestForTail = kLanes<T>;

template <class Stored>
NORMJAX_INLINE void CopyFew(Stored* target, const Stored* source, Index count) {
  for (Index i = 0; i < count; ++i) {
    target[i] = source[i];
    asm("" : "+r"(i));  // or else this becomes a slow call of memcpy
  }
}

// `count` elements, and zeros after them.
template <class Stored>
NORMJAX_SHARED Vec<Wide<Stored>> LoadFew(const Stored* source, Index count) {
  Stored padded[kLanes<Wide<Stored>>] = {};
  CopyFew(padded, source, count);
  return Load(padded);
}

template <class Stored>
NORMJAX_SHARED void StoreFew(Stored* target, Index count, Vec<Wide<Stored>> v) {
  Stored padded[kLanes<Wide<Stored>>];
  Store(padded, v);
  CopyFew(target, padded, count);
}

// Like `Tail`, but the line may be shorter than a vector, and then goes through a copy. That takes
// more code, so only the general loops have it.
template <class T>
struct AnyTail {
  Index at, count;
  Mask<T> fresh;

  NORMJAX_INLINE AnyTail(Index wanted, Index length)
      : at(Clamp(length - kLanes<T>, 0, wanted)),
        count(Min(length, kLanes<T>)),
        fresh(LanesFrom<T>(wanted - at) & ~LanesFrom<T>(count)) {}

  template <class Stored>
  NORMJAX_INLINE Vec<T> Get(const Stored* line) const {
    if (__builtin_expect(count == kLanes<T>, 1)) return Load(line + at);
    return LoadFew(line, count);
  }

  template <class Stored>
  NORMJAX_INLINE void Put(Stored* line, Vec<T> v) const {
    if (__builtin_expect(count == kLanes<T>, 1)) return Store(line + at, v);
    StoreFew(line, count, v);
  }

  NORMJAX_INLINE Mask<T> GetMask(const uint8_t* line) const {
    if (__builtin_expect(count == kLanes<T>, 1)) return LoadMask<T>(line + at);
    uint8_t padded[kLanes<T>] = {};
    CopyFew(padded, line, count);
    return LoadMask<T>(padded);
  }

  NORMJAX_INLINE Vec<T> Fresh(Vec<T> v) const { return Keep(fresh, v); }
};

#endif

// The spot for what is left of a line after its whole vectors.
template <class T, bool kAnyLength>
using End = std::conditional_t<kAnyLength, AnyTail<T>, Tail<T>>;

}  // namespace normjax::NORMJAX_VARIANT

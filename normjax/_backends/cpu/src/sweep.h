// Walks a line of any length one vector at a time, without touching memory beyond it.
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
// several times the code, so only the general loops have it.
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

template <class T, bool kAnyLength>
using End = std::conditional_t<kAnyLength, AnyTail<T>, Tail<T>>;

template <class T, class Body>
NORMJAX_NESTED void Sweep(Index length, const Body& body) {
  Index at = 0;
  for (; at + kLanes<T> <= length; at += kLanes<T>) body(Whole<T>{at});
  if (at < length) body(AnyTail<T>(at, length));
}

template <class T, class Spot>
NORMJAX_INLINE void AddTo(T* line, const Spot& spot, Vec<T> v) {
  spot.Put(line, spot.Get(line) + spot.Fresh(v));
}

// Asks for the cache line `elements` beyond an address, which may lie outside any array.
template <class Stored>
NORMJAX_INLINE void Prefetch(const Stored* address, Index elements) {
  const uintptr_t target = reinterpret_cast<uintptr_t>(address) + elements * sizeof(Stored);
  __builtin_prefetch(reinterpret_cast<const void*>(target), 0, 2);
}

// How a pass treats memory.
enum class Traffic {
  kCached,     // the arrays fit in the cache
  kFetched,    // they do not: fetch ahead, the output too
  kStreaming,  // they do not, and every line starts and ends on a cache line: write around the
               // cache
};

// Sets out[i] to `value(spot)`. `fetch(at)` asks for the inputs that come `ahead` elements later.
// With `kAny` the line may have any length, and `out` may be null, for `value`'s effects alone.
//
// Each call of `value` here is one more copy of it in every loop: those set the time of the build.
template <class T, bool kAny, class Stored, class Value, class Fetch>
NORMJAX_NESTED void Fill(Stored* out, Index length, Traffic traffic, Index ahead,
                         const Value& value, const Fetch& fetch) {
  constexpr Index kW = kLanes<T>;
  const bool writes = !kAny || out;
  Index at = 0;
  for (const Index paired = writes ? length & -(2 * kW) : 0; at < paired; at += 2 * kW) {
    const Vec<T> a = value(Whole<T>{at}), b = value(Whole<T>{at + kW});
    if (traffic == Traffic::kStreaming) {
      fetch(at);
      StorePair<true>(out + at, a, b);
      continue;
    }
    if (traffic == Traffic::kFetched) {
      fetch(at);
      Prefetch(out + at, ahead);
    }
    StorePair<false>(out + at, a, b);
  }
  for (; at < length; at += kW) {
    End<T, kAny> spot(at, length);
    const Vec<T> last = value(spot);
    if (writes) spot.Put(out, last);
  }
}

}  // namespace normjax::NORMJAX_VARIANT

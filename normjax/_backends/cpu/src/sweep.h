// Walks a line of any length one vector at a time.
#pragma once

#include "spots.h"

namespace normjax::NORMJAX_VARIANT {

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
  kStreaming,  // they do not, and lines are whole cache lines: write around the cache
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

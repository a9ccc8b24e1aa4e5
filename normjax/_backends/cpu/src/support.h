// Small tools for the kernels. They stand in for the standard library's, whose shared instances the
// linker could take from a variant that this machine cannot run.
#pragma once

#include <cstdlib>
#include <cstring>

#include "calls.h"

// A loop over vectors must compile to one function with no calls. NORMJAX_LOOP marks that function,
// NORMJAX_NESTED the lambdas and walkers that it is made of, and NORMJAX_INLINE small helpers.
#if defined(__SANITIZE_ADDRESS__)  // instrumenting the inlined loops would take many minutes
#define NORMJAX_LOOP
#define NORMJAX_NESTED
#define NORMJAX_INLINE inline
#elif defined(__clang__)  // its `flatten` goes only one call deep
#define NORMJAX_LOOP
#define NORMJAX_NESTED __attribute__((always_inline))
#define NORMJAX_INLINE inline __attribute__((always_inline))
#else  // with `always_inline`, GCC would optimize a loop's body again at each level of nesting
#define NORMJAX_LOOP __attribute__((flatten))
#define NORMJAX_NESTED
#define NORMJAX_INLINE inline __attribute__((always_inline))
#endif
// A function that the loops call, so that it is compiled once.
#define NORMJAX_SHARED __attribute__((noinline)) inline

namespace normjax::NORMJAX_VARIANT {

constexpr Index Min(Index a, Index b) { return a < b ? a : b; }
constexpr Index Max(Index a, Index b) { return a > b ? a : b; }
constexpr Index Clamp(Index value, Index low, Index high) { return Min(Max(value, low), high); }
constexpr Index CeilDiv(Index a, Index b) { return (a + b - 1) / b; }
constexpr Index RoundUp(Index a, Index multiple) { return CeilDiv(a, multiple) * multiple; }

// The size that cuts `total` into equal parts of at most about `most`.
constexpr Index EvenSize(Index total, Index most, Index multiple = 1) {
  return Min(total, RoundUp(CeilDiv(total, CeilDiv(total, Max(most, 1))), multiple));
}

constexpr Index SizeOf(Type type) {
  return type == Type::kFloat64 ? 8 : type == Type::kFloat32 ? 4 : 2;
}

struct Range {
  Index begin, end;
  Index size() const { return end - begin; }
};

inline Range Part(Index index, Index size, Index total) {
  return {index * size, Min(total, (index + 1) * size)};
}

// One allocation, handed out as arrays that each start on a cache line.
class Arena {
 public:
  explicit Arena(Index bytes)
      : memory_(static_cast<char*>(std::malloc(bytes + 64))),
        used_(-reinterpret_cast<uintptr_t>(memory_) & 63) {}
  Arena(const Arena&) = delete;
  ~Arena() { std::free(memory_); }

  bool failed() const { return memory_ == nullptr; }

  template <class T>
  static constexpr Index Bytes(Index count) {
    return RoundUp(count * sizeof(T), 64);
  }

  template <class T>
  T* Take(Index count) {
    T* array = reinterpret_cast<T*>(memory_ + used_);
    used_ += Bytes<T>(count);
    return array;
  }

 private:
  char* memory_;
  Index used_;
};

template <class T>
void Clear(T* array, Index count) {
  std::memset(array, 0, count * sizeof(T));
}

inline Workers ForElements(Workers workers, Index elements) {
  workers.threads = Clamp(elements / workers.least_elements, 1, workers.threads);
  return workers;
}

template <class Task>
void ForEach(const Workers& workers, Index tasks, const Task& task) {
  if (workers.threads == 1 || tasks <= 1) {
    for (Index i = 0; i < tasks; ++i) task(i);
    return;
  }
  workers.run(
      workers, tasks, [](const void* t, Index i) { (*static_cast<const Task*>(t))(i); }, &task);
}

// ForEach of tasks that can fail. Returns whether none did.
template <class Task>
bool AllOf(const Workers& workers, Index tasks, const Task& task) {
  bool succeeded = true;
  ForEach(workers, tasks, [&](Index i) {
    if (!task(i)) __atomic_store_n(&succeeded, false, __ATOMIC_RELAXED);
  });
  return succeeded;
}

}  // namespace normjax::NORMJAX_VARIANT

// Local response norm, tile by tile.
//
// A tile and the margin that its windows reach are copied into flat buffers, with zeros between the
// rows. A window sum is then a few shifted loads, whatever the layout, and each is summed afresh: a
// running sum would cancel after one large value.
#pragma once

#include "functions.h"
#include "sweep.h"

namespace normjax::NORMJAX_VARIANT {

struct ResponsePlan {
  Index size[3], tile[3], tiles[3];  // height, width, inner
  Index before[2], after[2];         // the window, clipped to the array
  Index reach[2];                    // how far outside a tile its results look
  Index pitch, margin, capacity;  // of a buffer: a row, the zeros at each end, and what is between

  explicit ResponsePlan(const ResponseCall& call) : size{call.height, call.width, call.inner} {
    Index gap[2];
    for (int axis = 0; axis < 2; ++axis) {
      before[axis] = Min(call.before[axis], size[axis] - 1);
      after[axis] = Min(call.after[axis], size[axis] - 1);
      gap[axis] = Max(before[axis], after[axis]);
      reach[axis] = call.dy ? before[axis] + after[axis] : gap[axis];
    }
    const Index budget = gap[0] ? 16 * 1024 : 2048;
    const Index height = gap[0] ? size[0] : 1;
    tile[2] = EvenSize(size[2], Max(budget / (height * size[1]), gap[0] ? 64 : 128), 16);
    tile[1] = EvenSize(size[1], Max(budget / (Min(height, 32) * tile[2]), Max(32 * reach[1], 1)));
    tile[0] = EvenSize(size[0], Max(budget / (tile[1] * tile[2]), Max(16 * reach[0], 1)));
    for (int axis = 0; axis < 3; ++axis) tiles[axis] = CeilDiv(size[axis], tile[axis]);
    pitch = (Min(tile[1] + 2 * reach[1], size[1]) + gap[1]) * tile[2];
    margin = RoundUp(gap[0] * pitch + gap[1] * tile[2] + 16, 16);
    capacity = RoundUp(Min(tile[0] + 2 * reach[0], size[0]) * pitch, 16);
  }
};

template <class X>
class ResponseWorker {
  using T = Wide<X>;
  using V = Vec<T>;

 public:
  ResponseWorker(const ResponseCall& call, const ResponsePlan& plan)
      : call_(call),
        plan_(plan),
        size_(plan.capacity + 2 * plan.margin),
        arena_(4 * size_ * sizeof(T)) {}

  bool Allocate() {
    if (arena_.failed()) return false;
    T** const buffers[] = {&x_, &dy_, &terms_, &partial_};
    for (T** buffer : buffers) *buffer = arena_.Take<T>(size_) + plan_.margin;
    return true;
  }

  NORMJAX_LOOP void Run(Index index) {
    Range tile[3], read[3];
    for (int axis = 2; axis >= 0; index /= plan_.tiles[axis--]) {
      read[axis] = tile[axis] = Part(index % plan_.tiles[axis], plan_.tile[axis], plan_.size[axis]);
      if (axis == 2) continue;
      read[axis] = {Max(tile[axis].begin - plan_.reach[axis], 0),
                    Min(tile[axis].end + plan_.reach[axis], plan_.size[axis])};
    }
    ClearIfResized(read);
    length_ = read[0].size() * plan_.pitch;
    ForRuns(index, read, read, [&](Index source, Index at, Index length) NORMJAX_NESTED {
      const X *x = static_cast<const X*>(call_.x) + source, *dy = static_cast<const X*>(call_.dy);
      T *const xs = x_ + at, *const dys = dy_ + at, *const squares = terms_ + at;
      Sweep<T>(length, [&](const auto& spot) NORMJAX_NESTED {
        const V value = spot.Get(x);
        spot.Put(xs, value);
        spot.Put(squares, value * value);
        if (dy) spot.Put(dys, spot.Get(dy + source));
      });
    });
    call_.dy ? Backward() : Forward();
    ForRuns(index, tile, read, [&](Index target, Index at, Index length) NORMJAX_NESTED {
      X* const out = static_cast<X*>(call_.out) + target;
      const T* const result = dy_ + at;
      Sweep<T>(length, [&](const auto& spot) NORMJAX_NESTED { spot.Put(out, spot.Get(result)); });
    });
  }

 private:
  // Both leave their result in dy_.
  void Forward() {
    const T* const x = x_;
    T* const y = dy_;
    const Power power(call_);
    ForWindows(terms_, plan_.before, plan_.after, [&](Index at, V squares) NORMJAX_NESTED {
      const V value = Load(x + at);
      V inverse;
      Store(y + at, value * power(squares, value, inverse));
    });
  }

  void Backward() {
    const T* const x = x_;
    T* const dy = dy_;
    // The first window sum may still be reading whichever buffer it took its terms from last.
    T* const weighted = plan_.before[0] + plan_.after[0] ? terms_ : partial_;
    const Power power(call_);
    ForWindows(terms_, plan_.before, plan_.after, [&](Index at, V squares) NORMJAX_NESTED {
      const V value = Load(x + at);
      V inverse;
      const V direct = Load(dy + at) * power(squares, value, inverse);
      Store(dy + at, direct);
      Store(weighted + at, Keep(value != 0, direct * value * inverse));  // keeps the gaps 0
    });
    const V factor = Splat<T>(-2 * call_.coefficient * call_.beta);
    // An element lies in the windows of the mirror image of its own.
    ForWindows(weighted, plan_.after, plan_.before, [&](Index at, V spread) NORMJAX_NESTED {
      Store(dy + at, Fma(factor * Load(x + at), spread, Load(dy + at)));
    });
  }

  struct Power {
    T coefficient, beta, kappa;
    explicit Power(const ResponseCall& c)
        : coefficient(c.coefficient), beta(c.beta), kappa(c.kappa) {}

    // Returns base ** -beta, and sets `inverse` to 1 / base.
    NORMJAX_INLINE V operator()(V squares, V x, V& inverse) const {
      V base = Fma(squares, Splat(coefficient), Splat(kappa));
      base = Fma(base, V{}, base);  // an overflow becomes NaN, not a plausible 0
      V power;
      if (beta == T(0.75) || beta == T(0.5)) {
        power = 1 / Sqrt(base);
        inverse = power * power;
        if (beta == T(0.75)) power *= Sqrt(power);
      } else {
        inverse = 1 / base;
        power = beta == 1 ? inverse : Exp2(Log2(base) * -beta);
      }
      return kappa > 0 ? power : Keep((base != 0) | (x != 0), power);
    }
  };

  template <class Use>
  NORMJAX_NESTED void ForWindows(const T* terms, const Index* before, const Index* after,
                                 const Use& use) {
    Index step = plan_.tile[2], first = -before[1] * step, count = before[1] + after[1] + 1;
    if (before[0] + after[0]) {
      T* const partial = partial_;
      Slide(terms + first, step, count,
            [&](Index at, V sum) NORMJAX_NESTED { Store(partial + at, sum); });
      // The last vector runs past the last row, where the next sum expects zeros.
      Clear(partial + length_, kLanes<T>);
      terms = partial, step = plan_.pitch, first = -before[0] * step,
      count = before[0] + after[0] + 1;
    }
    Slide(terms + first, step, count, use);
  }

  template <class Use>
  NORMJAX_NESTED void Slide(const T* terms, Index step, Index count, const Use& use) const {
    for (Index at = 0, length = length_; at < length; at += kLanes<T>) {
      const T* term = terms + at;
      V sum = Load(term);
      Index left = count - 1;
      for (; left >= 2; left -= 2, term += 2 * step)
        sum += Load(term + step) + Load(term + 2 * step);
      if (left) sum += Load(term + step);
      use(at, sum);
    }
  }

  // Visits each run of adjacent elements of `part`, with its place in x and in buffers that hold
  // `held`.
  template <class Visit>
  NORMJAX_NESTED void ForRuns(Index outer, const Range* part, const Range* held,
                              const Visit& visit) const {
    const Index* size = plan_.size;
    const Index columns = plan_.tile[2] == size[2] ? part[1].size() : 1;
    for (Index row = part[0].begin; row < part[0].end; ++row) {
      for (Index column = part[1].begin; column < part[1].end; column += columns) {
        visit(((outer * size[0] + row) * size[1] + column) * size[2] + part[2].begin,
              (row - held[0].begin) * plan_.pitch + (column - held[1].begin) * plan_.tile[2],
              columns * part[2].size());
      }
    }
  }

  // Tiles of one shape overwrite the same places, and leave the zeros around them.
  void ClearIfResized(const Range* read) {
    bool same = true;
    for (int axis = 0; axis < 3; ++axis)
      same &= held_[axis] == read[axis].size(), held_[axis] = read[axis].size();
    if (!same) Clear(x_ - plan_.margin, 4 * size_);
  }

  const ResponseCall& call_;
  const ResponsePlan& plan_;
  const Index size_;
  Arena arena_;
  T *x_, *dy_, *terms_, *partial_;
  Index held_[3] = {}, length_ = 0;
};

template <class X>
bool RunResponse(const ResponseCall& call, const Workers& all_workers) {
  const ResponsePlan plan(call);
  const Workers workers =
      ForElements(all_workers, 4 * call.outer * call.height * call.width * call.inner);
  const Index tiles = call.outer * plan.tiles[0] * plan.tiles[1] * plan.tiles[2];
  const Index each = CeilDiv(tiles, 8 * workers.threads);  // no sum crosses tiles
  return AllOf(workers, CeilDiv(tiles, each), [&](Index task) {
    ResponseWorker<X> worker(call, plan);
    if (!worker.Allocate()) return false;
    const Range range = Part(task, each, tiles);
    for (Index tile = range.begin; tile < range.end; ++tile) worker.Run(tile);
    return true;
  });
}

inline bool Response(const ResponseCall& call, const Workers& workers) {
  switch (call.type) {
    case Type::kFloat32:
      return RunResponse<float>(call, workers);
    case Type::kFloat64:
      return RunResponse<double>(call, workers);
    case Type::kBFloat16:
      return RunResponse<BFloat16>(call, workers);
    default:
      return RunResponse<Float16>(call, workers);
  }
}

}  // namespace normjax::NORMJAX_VARIANT

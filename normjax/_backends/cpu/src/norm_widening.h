// Runs float32 loops on arrays of other types, tile by tile, through wide copies that stay in the
// first-level cache. So no loop has to be compiled for a rare type.
#pragma once

#include "norm_loops.h"

namespace normjax::NORMJAX_VARIANT {

// Copies a box of an array like x to adjacent floats.
template <class Stored>
NORMJAX_LOOP NORMJAX_SHARED void Widen(float* copy, const Stored* array, const NormShape& shape,
                                       const Box& box) {
  const Index ahead = box.traffic == Traffic::kCached ? 0 : box.ahead;
  ForEachRun(shape, box, [&](Index start, Index length) NORMJAX_NESTED {
    const Stored* const run = array + start;
    Sweep<float>(length, [&](const auto& spot) NORMJAX_NESTED {
      Prefetch(run, spot.at + ahead);
      spot.Put(copy, spot.Get(run));
    });
    copy += length;
  });
}

// The reverse of `Widen`.
template <class Stored>
NORMJAX_LOOP NORMJAX_SHARED void Narrow(Stored* array, const float* copy, const NormShape& shape,
                                        const Box box) {
  ForEachRun(shape, box, [&](Index start, Index length) NORMJAX_NESTED {
    const auto value = [&](const auto& spot) NORMJAX_NESTED { return spot.Get(copy); };
    Fill<float, true>(array + start, length, box.traffic, box.ahead, value, [](Index) {});
    copy += length;
  });
}

// Calls `use` with `array` as a pointer to its own type, which is not float64.
template <class Use>
NORMJAX_INLINE void WithType(Type type, const void* array, const Use& use) {
  void* const address = const_cast<void*>(array);
  if (type == Type::kBFloat16) return use(static_cast<BFloat16*>(address));
  if (type == Type::kFloat16) return use(static_cast<Float16*>(address));
  use(static_cast<float*>(address));
}

// One tile as a call of its own, whose arrays are float32 copies.
class WideTile {
 public:
  static constexpr Index kElements = 2048;

  WideTile(Pass pass, const NormCall& whole, const Box& tile)
      : whole_(whole), tile_(tile), call_(whole) {
    call_.shape = {1, tile.rows.size(), 1, tile.channels.size(), 1, tile.along.size()};
    if (whole.mask) call_.mask += PlaceOf(tile, whole.mask_strides).origin;
    call_.x = Input(whole.x_type, whole.total ? whole.total : whole.x);
    call_.residual = call_.total = nullptr;
    if (pass == kMeasure) {
      if (whole.gate_first) call_.streams[kGate] = Input(whole.x_type, whole.streams[kGate]);
      return;
    }
    for (const void*& stream : call_.streams) stream = Input(whole.x_type, stream);
    call_.dy = Input(whole.y_type, whole.dy);
    if (pass == kNormalize) call_.y = Output(whole.y);
    if (pass == kDifferentiate) {
      call_.dtotal = Input(whole.x_type, whole.dtotal);
      call_.dx = Output(whole.dx);
      for (void*& gradient : call_.dstreams) gradient = Output(gradient);
    }
  }

  const NormCall& call() const { return call_; }

  Box box() const {
    const NormShape& s = call_.shape;
    return {0, {0, s.rows}, {0, s.groups}, {0, s.length}, 0, Traffic::kCached};
  }

  void WriteResults(Pass pass) const {
    if (pass == kNormalize) WriteBack(whole_.y_type, whole_.y, call_.y, tile_.traffic);
    if (pass != kDifferentiate) return;
    WriteBack(whole_.x_type, whole_.dx, call_.dx, tile_.traffic);
    for (int i = 0; i < kStreams; ++i) {
      // Only y and dx are known to be aligned for streaming stores.
      WriteBack(whole_.x_type, whole_.dstreams[i], call_.dstreams[i], Traffic::kCached);
    }
  }

 private:
  float* Output(const void* array) { return array ? copies_[used_++] : nullptr; }

  NORMJAX_SHARED const float* Input(Type type, const void* array) {
    float* const copy = Output(array);
    if (copy) WithType(type, array, [&](auto* typed) { Widen(copy, typed, whole_.shape, tile_); });
    return copy;
  }

  NORMJAX_SHARED void WriteBack(Type type, void* array, const void* copy, Traffic traffic) const {
    if (!array) return;
    Box box = tile_;
    box.traffic = traffic;
    WithType(type, array, [&](auto* typed) {
      Narrow(typed, static_cast<const float*>(copy), whole_.shape, box);
    });
  }

  const NormCall& whole_;
  const Box& tile_;
  NormCall call_;
  int used_ = 0;
  // For x, dy, dtotal, dx and the streams. The padding keeps them out of each other's cache sets.
  alignas(64) float copies_[4 + 2 * kStreams][kElements + 80];
};

// Calls `loop`, which takes what a `Loop<float>` does, on a wide copy of each tile of a box.
template <class AnyLoop>
void RunOnWideTiles(Pass pass, const NormCall& call, const Box& box, const Coefficients<float>& k,
                    const Totals<float>& totals, const AnyLoop& loop) {
  // Lines are cut at multiples of 32 elements, which keeps streaming stores aligned.
  const bool across = call.shape.length == 1;
  const Index length = EvenSize(box.along.size(), WideTile::kElements, 32);
  Index channels = WideTile::kElements / length;
  if (across) {
    channels = EvenSize(box.channels.size(), 256, 32);  // leaves enough rows to pay for the totals
  }
  channels = Min(channels, box.channels.size());
  const Index rows = WideTile::kElements / (channels * length);

  Box tile = box;
  for (Index row = box.rows.begin; row < box.rows.end; row += rows) {
    tile.rows = {row, Min(row + rows, box.rows.end)};
    for (Index channel = box.channels.begin; channel < box.channels.end; channel += channels) {
      tile.channels = {channel, Min(channel + channels, box.channels.end)};
      for (Index along = box.along.begin; along < box.along.end; along += length) {
        tile.along = {along, Min(along + length, box.along.end)};
        const Index c = channel - box.channels.begin;
        const Index position = !call.elementwise ? c : across ? row : along;
        const Coefficients<float> own{k.shift + c,
                                      k.gain + c,
                                      k.base + c,
                                      k.inv_std + c,
                                      k.slope + c,
                                      k.level + c,
                                      k.parameters.From(position)};
        const WideTile wide(pass, call, tile);
        loop(wide.call(), wide.box(), own, {totals.sums + c, totals.lanes, totals.stride});
        wide.WriteResults(pass);
      }
    }
  }
}

}  // namespace normjax::NORMJAX_VARIANT

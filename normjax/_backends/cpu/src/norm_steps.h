// The steps that follow a norm's bias, and a gate before it, with their gradients.
#pragma once

#include "functions.h"
#include "norm_extras.h"
#include "norm_lines.h"

namespace normjax::NORMJAX_VARIANT {

// The steps along one line.
template <class X, int kExtras>
class Steps {
  using T = Wide<X>;
  using V = Vec<T>;

 public:
  NORMJAX_INLINE Steps(const NormCall& call, int extras)
      : extras_(extras),
        relu_at_nan_(Splat<T>(call.activation == Activation::kRelu ? __builtin_nan("") : 0)),
        scale_(call, kModulationScale),
        shift_(call, kModulationShift),
        shortcut_(call, kShortcut),
        gate_(call, kGate) {}

  // Moves to the line that begins at this element.
  NORMJAX_INLINE void Seek(Index start) { start_ = start; }

  template <class Spot>
  NORMJAX_INLINE V Before(const Spot& spot, V x) const {
    if (NORMJAX_DOES(kGatingFirst)) x *= Silu<T>(Get(gate_, spot)).value;
    return x;
  }

  // From the cotangent of `Before` to that of x.
  template <class Spot>
  NORMJAX_INLINE V BeforeGradient(const Spot& spot, const X* x, V g) const {
    if (NORMJAX_DOES(kGatingFirst)) {
      Activated<T> gate = Silu<T>(Get(gate_, spot));
      PutGradient(gate_, spot, g * spot.Get(x) * gate.slope);
      g *= gate.value;
    }
    return g;
  }

  template <class Spot>
  NORMJAX_INLINE V After(const Spot& spot, V z) const {
    z = Linear(spot, z);
    if (NORMJAX_DOES(kRelu)) z = Relu<T>(z);
    if (NORMJAX_DOES(kSilu | kGelu)) z = Smooth(z).value;
    if (NORMJAX_DOES(kGatingLast)) z *= Silu<T>(Get(gate_, spot)).value;
    return z;
  }

  // From the cotangent of `After` to that of z. With kWrites, the steps' own gradients are stored.
  template <bool kWrites, class Spot>
  NORMJAX_INLINE V AfterGradient(const Spot& spot, V z, V dy) const {
    Activated<T> gate{};
    V g = dy, value = Linear(spot, z);
    if (NORMJAX_DOES(kGatingLast)) {
      gate = Silu<T>(Get(gate_, spot));
      g *= gate.value;
    }
    if (NORMJAX_DOES(kRelu)) {
      g = ReluGradient<T>(value, g, relu_at_nan_);
      value = Relu<T>(value);
    }
    if (NORMJAX_DOES(kSilu | kGelu)) {
      Activated<T> activated = Smooth(value);
      g *= activated.slope;
      value = activated.value;
    }
    if constexpr (kWrites) {
      if (NORMJAX_DOES(kGatingLast)) PutGradient(gate_, spot, dy * gate.slope * value);
      if (NORMJAX_DOES(kShortcutting)) PutGradient(shortcut_, spot, g);
      if (NORMJAX_DOES(kShifting)) PutGradient(shift_, spot, g);
      if (NORMJAX_DOES(kScaling)) PutGradient(scale_, spot, g * z);
    }
    if (NORMJAX_DOES(kScaling)) g *= 1 + Get(scale_, spot);
    return g;
  }

  NORMJAX_INLINE void Fetch(Index at) const {
    if (NORMJAX_DOES(kScaling)) Fetch(scale_, at);
    if (NORMJAX_DOES(kShifting)) Fetch(shift_, at);
    if (NORMJAX_DOES(kShortcutting)) Fetch(shortcut_, at);
    if (NORMJAX_DOES(kGating)) Fetch(gate_, at);
  }

 private:
  struct Operand {
    const X* values;
    X* gradient;  // null if unwanted

    NORMJAX_INLINE Operand(const NormCall& call, Stream stream)
        : values(static_cast<const X*>(call.streams[stream])),
          gradient(static_cast<X*>(call.dstreams[stream])) {}
  };

  // The steps between the bias and the activation.
  template <class Spot>
  NORMJAX_INLINE V Linear(const Spot& spot, V z) const {
    if (NORMJAX_DOES(kScaling)) z *= 1 + Get(scale_, spot);
    if (NORMJAX_DOES(kShifting)) z += Get(shift_, spot);
    if (NORMJAX_DOES(kShortcutting)) z += Get(shortcut_, spot);
    return z;
  }

  NORMJAX_INLINE Activated<T> Smooth(V z) const {
    return NORMJAX_DOES(kSilu) ? Silu<T>(z) : Gelu<T>(z);
  }

  template <class Spot>
  NORMJAX_INLINE V Get(const Operand& operand, const Spot& spot) const {
    return spot.Get(operand.values + start_);
  }

  template <class Spot>
  NORMJAX_INLINE void PutGradient(const Operand& operand, const Spot& spot, V gradient) const {
    if (operand.gradient) spot.Put(operand.gradient + start_, gradient);
  }

  NORMJAX_INLINE void Fetch(const Operand& operand, Index at) const {
    Prefetch(operand.values, start_ + at);
    if (operand.gradient) Prefetch(operand.gradient, start_ + at);
  }

  int extras_;
  V relu_at_nan_;
  Operand scale_, shift_, shortcut_, gate_;
  Index start_ = 0;
};

}  // namespace normjax::NORMJAX_VARIANT

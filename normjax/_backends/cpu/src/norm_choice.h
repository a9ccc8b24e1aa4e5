// Chooses the loops for a call's types, layout and steps.
//
// Loops that are compiled for the call's very types and steps are the fastest, and the list below
// says which exist. Other steps take the general loops, which ask the call about each. Other types
// are widened to float32, tile by tile.
#pragma once

#include "norm_widening.h"

namespace normjax::NORMJAX_VARIANT {

// Where lines run, and where the parameters vary. The names are those of the common cases.
enum Layout {
  kChannelsFirst = 1,  // lines lie within a channel
  kChannelsLast = 2,   // lines run across the channels
  kRows = 4,           // elementwise parameters along the lines, as in layer norm
  kColumns = 8,        // elementwise parameters, one for each line

  kChannels = kChannelsFirst | kChannelsLast,
  kAnyLayout = kChannels | kRows | kColumns,
};

inline Layout LayoutOf(const NormCall& call) {
  const bool across = call.shape.length == 1;
  if (call.elementwise) return across ? kColumns : kRows;
  return across ? kChannelsLast : kChannelsFirst;
}

// Those of a call's extras that a pass can tell. So loops are shared, and the moments have the same
// bits in the forward and the backward pass.
constexpr int ExtrasIn(Pass pass, int extras) {
  if (pass == kMeasure) return extras & (kReadingX | kAsking);
  return pass == kDifferentiate ? extras : extras & ~kOnlyInDx;
}

template <class X, class Y, bool kAcross, bool kElementwise, int kExtras>
Loop<Wide<X>> LoopOf(Pass pass) {
  constexpr bool kReadsParameter = kElementwise && (kExtras & kInputBias);
  using OfX = Loops<X, X, kAcross, kReadsParameter, ExtrasIn(kMeasure, kExtras)>;
  using OfY = Loops<X, Y, kAcross, kElementwise, ExtrasIn(kNormalize, kExtras)>;
  if (pass == kMeasure) return OfX::Measure;
  if (pass == kNormalize) return OfY::Normalize;
  if (pass == kMeasureGradient) return OfY::MeasureGradient;
  return Loops<X, Y, kAcross, kElementwise, kExtras>::Differentiate;
}

// Null unless `layout` is among `kLayouts`, which are all compiled.
template <class X, class Y, int kLayouts, int kExtras>
Loop<Wide<X>> LoopIn(Layout layout, Pass pass) {
  if constexpr ((kLayouts & kChannelsFirst) != 0) {
    if (layout == kChannelsFirst) return LoopOf<X, Y, false, false, kExtras>(pass);
  }
  if constexpr ((kLayouts & kChannelsLast) != 0) {
    if (layout == kChannelsLast) return LoopOf<X, Y, true, false, kExtras>(pass);
  }
  if constexpr ((kLayouts & kRows) != 0) {
    if (layout == kRows) return LoopOf<X, Y, false, true, kExtras>(pass);
  }
  if constexpr ((kLayouts & kColumns) != 0) {
    if (layout == kColumns) return LoopOf<X, Y, true, true, kExtras>(pass);
  }
  return nullptr;
}

struct Specialized {
  Type x_type, y_type;
  int extras;
  Loop<float> (*find)(Layout, Pass);
};

template <class Stored>
constexpr Type kTypeOf = std::is_same_v<Stored, float>      ? Type::kFloat32
                         : std::is_same_v<Stored, BFloat16> ? Type::kBFloat16
                                                            : Type::kFloat16;

template <class X, int kLayouts, int kExtras, class Y = X>
constexpr Specialized kLoops{kTypeOf<X>, kTypeOf<Y>, kExtras, LoopIn<X, Y, kLayouts, kExtras>};

// The steps that models commonly have, in the layouts where they have them. Each layout of each
// line adds about half a CPU-second to the build.
constexpr Specialized kSpecialized[] = {
    kLoops<float, kAnyLayout, kPlain>,
// On x86-64, 16-byte vectors serve only processors from before 2013.
#if NORMJAX_VECTOR_BYTES > 16 || !defined(__x86_64__)
    kLoops<float, kChannels | kRows, kMasking>,
    kLoops<float, kChannels | kRows, kRelu>,
    kLoops<float, kChannels | kRows, kSilu>,
    kLoops<float, kChannelsLast | kRows, kShortcutting>,
    kLoops<float, kChannels, kShortcutting | kRelu>,
    kLoops<float, kChannels, kMasking | kRelu>,
    kLoops<float, kChannels, kConstantMoments>,
    kLoops<float, kChannels, kConstantMoments | kRelu>,
    kLoops<float, kChannelsLast, kConstantMoments | kShortcutting | kRelu>,
    kLoops<float, kChannelsLast | kRows, kGelu>,
    kLoops<float, kRows, kScaling | kShifting>,
    kLoops<float, kRows, kTotal>,
    kLoops<float, kRows, kGatingFirst>,
    kLoops<float, kRows, kGatingLast>,
    kLoops<float, kChannelsLast | kRows, kInputBias>,
    kLoops<float, kChannelsLast | kRows, kInputBias | kRelu>,
    kLoops<float, kChannelsLast | kRows, kInputBias | kSilu>,
    kLoops<float, kRows, kInputBias | kGelu>,
    kLoops<float, kRows, kPlain, BFloat16>,

    kLoops<BFloat16, kAnyLayout, kPlain>,
    kLoops<BFloat16, kChannels | kRows, kMasking>,
    kLoops<BFloat16, kChannels | kRows, kRelu>,
    kLoops<BFloat16, kChannels, kSilu>,
    kLoops<BFloat16, kChannelsLast | kRows, kShortcutting>,
    kLoops<BFloat16, kChannels, kShortcutting | kRelu>,
    kLoops<BFloat16, kChannels, kConstantMoments>,
    kLoops<BFloat16, kChannels, kConstantMoments | kRelu>,
    kLoops<BFloat16, kChannelsLast, kMasking | kRelu>,
    kLoops<BFloat16, kRows, kGelu>,
    kLoops<BFloat16, kRows, kScaling | kShifting>,
    kLoops<BFloat16, kChannelsLast | kRows, kInputBias>,
    kLoops<BFloat16, kChannelsLast | kRows, kInputBias | kRelu>,
    kLoops<BFloat16, kChannelsLast, kInputBias | kSilu>,
    kLoops<BFloat16, kRows, kTotal>,
    kLoops<BFloat16, kRows, kRounding>,
    kLoops<BFloat16, kRows, kRounding | kTotal>,
    kLoops<BFloat16, kRows, kRounding | kGatingLast>,
    kLoops<BFloat16, kRows, kGatingFirst>,
    kLoops<BFloat16, kRows, kGatingLast>,
    kLoops<BFloat16, kChannelsLast | kRows, kPlain, float>,

    kLoops<Float16, kChannels | kRows, kPlain>,
#endif
};

// Null if there is none.
inline Loop<float> FindSpecialized(Type x_type, Type y_type, Layout layout, int extras, Pass pass) {
  for (const Specialized& each : kSpecialized) {
    if (each.x_type != x_type || each.y_type != y_type || each.extras != extras) continue;
    return each.find(layout, pass);
  }
  return nullptr;
}

// The loops of one call.
template <class T>
class NormLoops {
 public:
  explicit NormLoops(const NormCall& call) : across_(call.shape.length == 1) {
    const Layout layout = LayoutOf(call);
    const int extras = ExtrasOf(call);
    for (int i = 0; i < kPasses; ++i) {
      const Pass pass = Pass(i);
      Choice& choice = choices_[pass];
      choice.general = LoopIn<T, T, kAnyLayout, kGeneral>(layout, pass);
      choice.widens = SizeOf(call.x_type) == 2 || (pass != kMeasure && SizeOf(call.y_type) == 2);
      if (pass == kDifferentiate && !call.dx) continue;  // the others always write dx
      const int relevant = ExtrasIn(pass, extras);
      if constexpr (std::is_same_v<T, float>) {
        const Type y_type = pass == kMeasure ? call.x_type : call.y_type;
        choice.own = FindSpecialized(call.x_type, y_type, layout, relevant, pass);
        // Those for float32 would not round x + input_bias to a narrower type.
        if (call.x_type == Type::kFloat32 || !call.input_bias) {
          choice.wide = FindSpecialized(Type::kFloat32, Type::kFloat32, layout, relevant, pass);
        }
      } else if (relevant == kPlain) {
        choice.own = LoopIn<T, T, kChannels | kRows, kPlain>(layout, pass);
      }
    }
  }

  void Run(Pass pass, const NormCall& call, const Box& box, const Coefficients<T>& k,
           const Totals<T>& totals = {}) const {
    const Choice& choice = choices_[pass];
    if (choice.own && FillsVectors(box)) return choice.own(call, box, k, totals);
    if constexpr (std::is_same_v<T, float>) {
      const auto on_tile = [&](const NormCall& call, const Box& tile, const Coefficients<T>& k,
                               const Totals<T>& totals) {
        (choice.wide && FillsVectors(tile) ? choice.wide : choice.general)(call, tile, k, totals);
      };
      if (choice.widens) return RunOnWideTiles(pass, call, box, k, totals, on_tile);
    }
    choice.general(call, box, k, totals);
  }

 private:
  // Only the general loops take lines that are shorter than a vector.
  bool FillsVectors(const Box& box) const { return box.LineLength(across_) >= kShortestForTail<T>; }

  struct Choice {
    Loop<T> own = nullptr;   // for the call's types and steps
    Loop<T> wide = nullptr;  // for its steps, in float32
    Loop<T> general;
    bool widens = false;
  };

  bool across_;
  Choice choices_[kPasses];
};

}  // namespace normjax::NORMJAX_VARIANT

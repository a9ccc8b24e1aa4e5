// The loops over a norm's elements. They read and write arrays with one value for each channel, and
// know nothing of groups.
#pragma once

#include "norm_steps.h"

namespace normjax::NORMJAX_VARIANT {

// The scale and bias are never null. The loops add to those gradients that are not.
template <class T>
struct Parameters {
  const T *scale, *bias, *input_bias;
  T *dscale, *dbias, *dinput_bias;

  Parameters From(Index first) const {
    const auto moved = [first](auto* array) { return array ? array + first : nullptr; };
    return {moved(scale),  moved(bias),  moved(input_bias),
            moved(dscale), moved(dbias), moved(dinput_bias)};
  }
};

// Arrays over a box's channels. With d = x - shift, the value after the bias is
// gain * d + base, times scale plus bias if those are elementwise. With g = scale * dy,
// dx = inv_std * (g - slope * d - level).
template <class T>
struct Coefficients {
  T *shift, *gain, *base, *inv_std, *slope, *level;
  Parameters<T> parameters;  // for the box's channels, or elementwise for all positions
};

// The passes over the elements. Those that measure add to the totals, and the others ignore them.
enum Pass { kMeasure, kNormalize, kMeasureGradient, kDifferentiate, kPasses };

template <class T>
using Loop = void (*)(const NormCall&, const Box&, const Coefficients<T>&, const Totals<T>&);

// An array with one value for each position of a line, or one for each line.
template <class T, bool kVaries>
class Along {
 public:
  NORMJAX_INLINE explicit Along(const T* array) : array_(array) {}

  NORMJAX_INLINE void Seek(Index first) {
    if (kVaries) {
      line_ = array_ + first;
    } else {
      value_ = Splat(array_[first]);
    }
  }

  template <class Spot>
  NORMJAX_INLINE Vec<T> operator()(const Spot& spot) const {
    if constexpr (kVaries) return spot.Get(line_);
    return value_;
  }

 private:
  const T *array_, *line_ = nullptr;
  Vec<T> value_{};
};

// Adds to an elementwise parameter's gradient, if it is wanted, along one line.
template <class T, bool kVaries>
struct ParameterSum {
  T* gradient;
  Index position;
  Vec<T> sum{};

  template <class Spot>
  NORMJAX_INLINE void Add(const Spot& spot, Vec<T> terms) {
    if constexpr (kVaries) {
      if (gradient) AddTo(gradient + position, spot, terms);
    } else {
      sum += spot.Fresh(terms);
    }
  }

  NORMJAX_INLINE void Finish() const {
    if (!kVaries && gradient) gradient[position] += SumLanes<T>(sum);
  }
};

// The loops for one pair of types, one layout and one set of extras.
//
// A loop runs on a copy of what it needs from its arguments, which the compiler keeps in registers:
// any store might change the originals. So nothing here may be copied whole, or declared const,
// since GCC then leaves it in memory.
template <class X, class Y, bool kAcross, bool kElementwise, int kExtras>
class Loops {
  using T = Wide<X>;
  using V = Vec<T>;
  static constexpr bool kAsks = kExtras & kAsking;
  using PerChannel = Along<T, kAcross>;
  using Parameter = Along<T, kAcross != kElementwise>;

 public:
  NORMJAX_LOOP static void Measure(const NormCall& call, const Box& box, const Coefficients<T>& k,
                                   const Totals<T>& totals) {
    Loops(call, box, k).Measure(box, totals);
  }
  NORMJAX_LOOP static void Normalize(const NormCall& call, const Box& box, const Coefficients<T>& k,
                                     const Totals<T>&) {
    Loops(call, box, k).Normalize(call, box);
  }
  NORMJAX_LOOP static void MeasureGradient(const NormCall& call, const Box& box,
                                           const Coefficients<T>& k, const Totals<T>& totals) {
    Loops(call, box, k).MeasureGradient(call, box, totals);
  }
  NORMJAX_LOOP static void Differentiate(const NormCall& call, const Box& box,
                                         const Coefficients<T>& k, const Totals<T>&) {
    Loops(call, box, k).Differentiate(call, box, k);
  }

 private:
  NORMJAX_INLINE Loops(const NormCall& call, const Box& box, const Coefficients<T>& k)
      : extras_(kAsks ? ExtrasOf(call) : kExtras),
        x_type_(call.x_type),
        x_(static_cast<const X*>(call.total ? call.total : call.x)),
        place_(PlaceOf(box, call.shape)),
        first_position_(kAcross ? box.rows.begin : box.along.begin),
        mask_(call.mask),
        mask_place_(PlaceOf(box, call.mask_strides)),
        never_cleans_(call.as_written ? ~Mask<T>{} : Mask<T>{}),
        mask_varies_(call.mask_strides[kAcross ? 2 : 3] != 0),
        shift_(k.shift),
        gain_(k.gain),
        base_(k.base),
        scale_(k.parameters.scale),
        bias_(k.parameters.bias),
        input_bias_(k.parameters.input_bias),
        steps_(call, extras_) {}

  NORMJAX_NESTED void Measure(const Box& box, const Totals<T>& totals) {
    Sum<kMeasure>(box, totals, NORMJAX_DOES(kMasking),
                  [&](const auto& spot, Sums<T>& sums) NORMJAX_NESTED {
                    Element element = Read(spot);
                    const V d = spot.Fresh(Keep(element.valid, element.d));
                    sums.first += d;
                    sums.second = Fma(d, d, sums.second);
                    if (kExtras & kMasking)
                      sums.third += spot.Fresh(Keep(element.valid, Splat<T>(1)));
                  });
  }

  NORMJAX_NESTED void Normalize(const NormCall& call, const Box& box) {
    const X* const x = static_cast<const X*>(call.x);
    const X* const residual = static_cast<const X*>(call.residual);
    Y* const y = static_cast<Y*>(call.y);
    const Index length = box.LineLength(kAcross), ahead = box.ahead;
    const Traffic traffic = box.traffic;

    const auto value = [&](const auto& spot) NORMJAX_NESTED {
      return steps_.After(spot, Outer(spot, Inner(spot, Read(spot).d)));
    };
    const auto fetch = [&](Index at) NORMJAX_NESTED {
      Fetch(at + ahead);
      if (!residual) return;
      Prefetch(x, start_ + at + ahead);
      Prefetch(residual, start_ + at + ahead);
    };
    ForEachLine<kAcross>(box, [&](Index row, Index channel) NORMJAX_NESTED {
      Seek(row, channel);
      Fill<T, kAsks>(y + start_, length, traffic, ahead, value, fetch);
    });
  }

  NORMJAX_NESTED void MeasureGradient(const NormCall& call, const Box& box,
                                      const Totals<T>& totals) {
    const Y* const dy = static_cast<const Y*>(call.dy);
    // With the sum of d too, each channel's sum of dx follows from its totals.
    const bool sums_d = !kElementwise && NORMJAX_DOES(kInputBias);
    Sum<kMeasureGradient>(box, totals, sums_d, [&](const auto& spot, Sums<T>& sums) NORMJAX_NESTED {
      const V d = Read(spot).d;
      const V z = Outer(spot, Inner(spot, d));
      V g = steps_.template AfterGradient<false>(spot, z, spot.Get(dy + start_));
      if (kElementwise) g *= scale_(spot);
      g = spot.Fresh(g);
      sums.first += g;
      sums.second = Fma(g, spot.Fresh(d), sums.second);
      if (!kElementwise && (kExtras & kInputBias)) sums.third += spot.Fresh(d);
    });
  }

  NORMJAX_NESTED void Differentiate(const NormCall& call, const Box& box,
                                    const Coefficients<T>& k) {
    const Y* const dy = static_cast<const Y*>(call.dy);
    const X* const dtotal = static_cast<const X*>(call.dtotal);
    X* const dx = static_cast<X*>(call.dx);
    T* const dscales = k.parameters.dscale;
    T* const dbiases = k.parameters.dbias;
    T* const dinput_biases = k.parameters.dinput_bias;
    PerChannel inv_std(k.inv_std), slope(k.slope), level(k.level);
    const Index length = box.LineLength(kAcross), ahead = box.ahead;
    const Traffic traffic = box.traffic;

    const auto fetch = [&](Index at) NORMJAX_NESTED {
      Fetch(at + ahead);
      Prefetch(dy, start_ + at + ahead);
      if (NORMJAX_DOES(kTotal)) Prefetch(dtotal, start_ + at + ahead);
    };
    ForEachLine<kAcross>(box, [&](Index row, Index channel) NORMJAX_NESTED {
      Seek(row, channel);
      inv_std.Seek(channel);
      slope.Seek(channel);
      level.Seek(channel);
      ParameterSum<T, !kAcross> dscale{dscales, position_}, dbias{dbiases, position_};
      ParameterSum<T, !kAcross> dinput_bias{dinput_biases, position_};

      const auto value = [&](const auto& spot) NORMJAX_NESTED {
        Element element = Read(spot);
        const V inner = Inner(spot, element.d);
        const V z = Outer(spot, inner);
        const V dz = steps_.template AfterGradient<true>(spot, z, spot.Get(dy + start_));
        V g = dz * scale_(spot);
        if (!NORMJAX_DOES(kConstantMoments)) {
          g -= Keep(element.valid, Fma(slope(spot), element.d, level(spot)));
        }
        g = steps_.BeforeGradient(spot, x_ + start_, Keep(element.live, g * inv_std(spot)));
        if constexpr (kElementwise) {
          dscale.Add(spot, dz * inner);
          dbias.Add(spot, dz);
          if (NORMJAX_DOES(kInputBias)) dinput_bias.Add(spot, g);
        }
        if (NORMJAX_DOES(kTotal)) g += spot.Get(dtotal + start_);
        return g;
      };
      X* const line = kAsks && !dx ? nullptr : dx + start_;
      Fill<T, kAsks>(line, length, traffic, ahead, value, fetch);
      if constexpr (kElementwise) {
        dscale.Finish();
        dbias.Finish();
        if (NORMJAX_DOES(kInputBias)) dinput_bias.Finish();
      }
    });
  }

  template <Pass kPass, class Add>
  NORMJAX_NESTED void Sum(const Box& box, const Totals<T>& totals, bool has_third, const Add& add) {
    const auto seek = [&](Index row, Index channel) NORMJAX_NESTED {
      kPass == kMeasure ? SeekX(row, channel) : Seek(row, channel);
    };
    if constexpr (kAcross) {
      SumAcross<T, End<T, kAsks>>(box, totals, has_third, seek, add);
    } else {
      SumAlong<T, End<T, kAsks>>(box, totals, has_third, seek, add);
    }
  }

  // Moves to a line.
  NORMJAX_INLINE void Seek(Index row, Index channel) {
    SeekX(row, channel);
    gain_.Seek(channel);
    base_.Seek(channel);
    scale_.Seek(position_);
    bias_.Seek(position_);
  }

  // The same, but only for `Read`. One `Measure` serves both kinds of scale and bias, so it must
  // not index them.
  NORMJAX_INLINE void SeekX(Index row, Index channel) {
    start_ = place_.Start(row, channel);
    position_ = kElementwise ? first_position_ + (kAcross ? row : 0) : channel;
    steps_.Seek(start_);
    shift_.Seek(channel);
    if (NORMJAX_DOES(kInputBias)) input_bias_.Seek(position_);
    if (NORMJAX_DOES(kMasking)) {
      line_mask_ = mask_ + mask_place_.Start(row, channel);
      if (!mask_varies_ && *line_mask_) line_mask_ = nullptr;
    }
  }

  NORMJAX_INLINE void Fetch(Index at) const {
    Prefetch(x_, start_ + at);
    steps_.Fetch(at);
  }

  struct Element {
    V d;                  // x - shift
    Mask<T> valid, live;  // counts toward the statistics; is not a masked NaN or infinity
  };

  template <class Spot>
  NORMJAX_INLINE Element Read(const Spot& spot) const {
    V value = spot.Get(x_ + start_);
    if (NORMJAX_DOES(kInputBias)) value = AsStored(value + input_bias_(spot));
    value = steps_.Before(spot, value);
    if ((kExtras & kMasking) && line_mask_) {
      const Mask<T> valid = mask_varies_ ? spot.GetMask(line_mask_) : Mask<T>{};
      const Mask<T> live = valid | never_cleans_ | IsFinite(value);
      return {Keep(live, value) - shift_(spot), valid, live};
    }
    return {value - shift_(spot), ~Mask<T>{}, ~Mask<T>{}};
  }

  // From d to the value before any elementwise parameters.
  template <class Spot>
  NORMJAX_INLINE V Inner(const Spot& spot, V d) const {
    const V inner = Fma(d, gain_(spot), base_(spot));
    return kElementwise && NORMJAX_DOES(kRounding) ? AsStored(inner) : inner;
  }

  // From there to the value after the bias.
  template <class Spot>
  NORMJAX_INLINE V Outer(const Spot& spot, V inner) const {
    return kElementwise ? Fma(inner, scale_(spot), bias_(spot)) : inner;
  }

  // The nearest values in x's type. The general loops may be given a wide copy of a narrow x.
  NORMJAX_INLINE V AsStored(V v) const {
    if constexpr (kAsks && std::is_same_v<X, float>) {
      if (x_type_ == Type::kBFloat16) return Rounded<BFloat16>(v);
      if (x_type_ == Type::kFloat16) return Rounded<Float16>(v);
    }
    return Rounded<X>(v);
  }

  int extras_;
  Type x_type_;
  const X* x_;
  Place place_;
  Index first_position_;  // among elementwise parameters
  const uint8_t* mask_;
  Place mask_place_;
  Mask<T> never_cleans_;  // all lanes or none
  bool mask_varies_;      // along a line
  PerChannel shift_, gain_, base_;
  Parameter scale_, bias_, input_bias_;
  Steps<X, kExtras> steps_;

  // The present line: where it begins in x, and among the parameters.
  Index start_ = 0, position_ = 0;
  const uint8_t* line_mask_ = nullptr;  // null if every element counts
};

template <class X>
NORMJAX_LOOP void AddResidualAs(const NormCall& call, const Box& box) {
  ForEachRun(call.shape, box, [&](Index start, Index length) NORMJAX_NESTED {
    const X* x = static_cast<const X*>(call.x) + start;
    const X* residual = static_cast<const X*>(call.residual) + start;
    X* total = static_cast<X*>(call.total) + start;
    Sweep<Wide<X>>(length, [&](const auto& spot) NORMJAX_NESTED {
      spot.Put(total, spot.Get(x) + spot.Get(residual));
    });
  });
}

// Writes x + residual.
inline void AddResidual(const NormCall& call, const Box& box) {
  if (call.x_type == Type::kFloat32) return AddResidualAs<float>(call, box);
  if (call.x_type == Type::kFloat64) return AddResidualAs<double>(call, box);
  if (call.x_type == Type::kBFloat16) return AddResidualAs<BFloat16>(call, box);
  AddResidualAs<Float16>(call, box);
}

}  // namespace normjax::NORMJAX_VARIANT

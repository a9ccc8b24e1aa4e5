// Exponential, logarithm and the activations, on vectors.
#pragma once

#include "simd.h"

namespace normjax::NORMJAX_VARIANT {

constexpr double kLog2E = 1.4426950408889634;

// 2 to the power x, within 9e-08. Its steps are laid out for a short chain of dependencies.
NORMJAX_INLINE Floats Exp2(Floats x) {
  x = Clamp(x, -127.0f, 128.0f);                  // whose results are 0 and infinity
  const Floats rounder = Splat(0x1.8p23f + 127);  // leaves a biased exponent in the low bits
  const Floats biased = x + rounder, r = x - (biased - rounder), r2 = r * r;
  const Floats high = Fma(r, Splat(0.00132647083f), Splat(0.00967151404f));
  const Floats middle = Fma(r, Splat(0.0555073381f), Splat(0.240222421f));
  const Floats series = Fma(r2, Fma(r2, high, middle), Fma(r, Splat(0.693146978f), Splat(1.0f)));
  return series * (Floats)((Words)biased << 23);
}

// For x that is finite and not negative, or NaN.
NORMJAX_INLINE Floats Log2(Floats x) {
  const Mask<float> exponent = (Mask<float>)((Words)x - (Words)Splat(0.70710678f)) >> 23;
  const Floats mantissa = (Floats)((Words)x - ((Words)exponent << 23));  // near 1
  const Floats s = (mantissa - 1.0f) / (mantissa + 1.0f), s2 = s * s;
  Floats series = Fma(s2, Splat(2.0f / 9), Splat(2.0f / 7));
  series = Fma(s2, series, Splat(2.0f / 5));
  series = Fma(s2, Fma(s2, series, Splat(2.0f / 3)), Splat(2.0f));
  const Floats log =
      Fma(s * series, Splat<float>(kLog2E), __builtin_convertvector(exponent, Floats));
  return x > 0.0f ? log : x - __builtin_inff();
}

NORMJAX_SHARED Doubles Exp2(Doubles x) {
  for (int i = 0; i < kLanes<double>; ++i) x[i] = __builtin_exp2(x[i]);
  return x;
}

NORMJAX_SHARED Doubles Log2(Doubles x) {
  for (int i = 0; i < kLanes<double>; ++i) x[i] = __builtin_log2(x[i]);
  return x;
}

// A smooth activation's value and derivative, which share one exponential.
template <class T>
struct Activated {
  Vec<T> value, slope;
};

// z * sigmoid(u), from u's derivative and from `exponent`, which is -u * log2(e).
template <class T>
NORMJAX_INLINE Activated<T> TimesSigmoid(Vec<T> z, Vec<T> exponent, Vec<T> derivative) {
  const Vec<T> sigmoid = 1 / (1 + Exp2(exponent));
  const Vec<T> value = z * sigmoid;
  return {value, Fma(value * derivative, 1 - sigmoid, sigmoid)};
}

template <class T>
NORMJAX_INLINE Activated<T> Silu(Vec<T> z) {
  return TimesSigmoid<T>(z, z * T(-kLog2E), Splat<T>(1));
}

// The tanh form, which is z * sigmoid(z * (kLinear + kCubic * z²)).
template <class T>
NORMJAX_INLINE Activated<T> Gelu(Vec<T> z) {
  constexpr T kLinear = 1.5957691216057308, kCubic = 1.5957691216057308 * 0.044715;
  const Vec<T> rate = Fma(z * T(-kLog2E * kCubic), z, Splat<T>(-kLog2E * kLinear));
  return TimesSigmoid<T>(z, z * rate, Fma(z * (3 * kCubic), z, Splat(kLinear)));
}

// NaN stays NaN.
template <class T>
NORMJAX_INLINE Vec<T> Relu(Vec<T> z) {
  return z < 0 ? Vec<T>{} : z;
}

// `at_nan` is the gradient where z is NaN.
template <class T>
NORMJAX_INLINE Vec<T> ReluGradient(Vec<T> z, Vec<T> dy, Vec<T> at_nan) {
  return z > 0 ? dy : z != z ? at_nan : Vec<T>{};
}

}  // namespace normjax::NORMJAX_VARIANT

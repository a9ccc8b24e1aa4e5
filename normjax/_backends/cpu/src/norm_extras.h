// What a call does beyond a plain norm, as bits. Loops are compiled for a set of them.
#pragma once

#include "support.h"

namespace normjax::NORMJAX_VARIANT {

enum Extras {
  kPlain = 0,
  kMasking = 1 << 0,
  kInputBias = 1 << 1,
  kGatingFirst = 1 << 2,
  kRounding = 1 << 3,
  kScaling = 1 << 4,   // by the modulation
  kShifting = 1 << 5,  // by the modulation
  kShortcutting = 1 << 6,
  kRelu = 1 << 7,
  kSilu = 1 << 8,
  kGelu = 1 << 9,
  kGatingLast = 1 << 10,
  kTotal = 1 << 11,  // the cotangent of x + residual
  kConstantMoments = 1 << 12,
  // With this, the loops ask the call about each of the others. Without it, they are all certain.
  kAsking = 1 << 13,

  kGeneral = 2 * kAsking - 1,
  kReadingX = kMasking | kInputBias | kGatingFirst,  // all that the moments depend on
  kOnlyInDx = kTotal | kConstantMoments,
  kGating = kGatingFirst | kGatingLast,
  kMoreArrays = kGating | kScaling | kShifting | kShortcutting | kTotal,  // of x's size
};

NORMJAX_SHARED int ExtrasOf(const NormCall& call) {
  int extras = kPlain;
  if (call.mask) extras |= kMasking;
  if (call.input_bias) extras |= kInputBias;
  if (call.rounds && SizeOf(call.x_type) == 2) extras |= kRounding;
  if (call.streams[kModulationScale]) extras |= kScaling;
  if (call.streams[kModulationShift]) extras |= kShifting;
  if (call.streams[kShortcut]) extras |= kShortcutting;
  if (call.activation == Activation::kRelu) extras |= kRelu;
  if (call.activation == Activation::kJaxRelu) extras |= kRelu;
  if (call.activation == Activation::kSilu) extras |= kSilu;
  if (call.activation == Activation::kGelu) extras |= kGelu;
  if (call.streams[kGate]) extras |= call.gate_first ? kGatingFirst : kGatingLast;
  if (call.dtotal) extras |= kTotal;
  if (call.dy && call.constant_moments) extras |= kConstantMoments;
  return extras;
}

// In a loop that is compiled for `kExtras`, and has the call's own as `extras_`: whether to do any
// of these. As a macro it is false while the code is parsed, so the optimizer never sees dead
// steps.
#define NORMJAX_DOES(these) ((kExtras & (these)) && (!(kExtras & kAsking) || (extras_ & (these))))

}  // namespace normjax::NORMJAX_VARIANT

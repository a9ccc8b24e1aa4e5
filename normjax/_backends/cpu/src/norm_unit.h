// The passes over one unit, and the arithmetic on its sets between them, which is in double.
#pragma once

#include "norm_choice.h"
#include "norm_plan.h"

namespace normjax::NORMJAX_VARIANT {

template <class T>
class UnitWorker {
 public:
  // `workers` share the pieces of a unit.
  UnitWorker(const NormCall& call, const NormPlan& plan, const NormLoops<T>& loops,
             const Workers& workers)
      : call_(call),
        plan_(plan),
        loops_(loops),
        workers_(workers),
        stride_(RoundUp(plan.unit_channels + kLanes<T>, 16)),
        copies_(workers.threads > 1 ? plan.pieces : Min(plan.pieces, 2)),
        arena_(stride_ * ((14 + 3 * copies_) * sizeof(T) + (3 + 3 * copies_) * sizeof(double))) {}

  bool Allocate() {
    if (arena_.failed()) return false;
    T** const arrays[] = {&count_,   &shift_,   &offset_,  &var_,           &inv_std_,
                          &slope_,   &level_,   &k_.gain,  &k_.base,        &k_.inv_std,
                          &k_.slope, &k_.level, &k_.shift, &channel_offset_};
    for (T** array : arrays) *array = arena_.Take<T>(stride_);
    lanes_ = arena_.Take<T>(3 * stride_ * copies_);
    Clear(count_, (14 + 3 * copies_) * stride_);
    if (!grouped()) {  // each channel is a set
      k_.shift = shift_, k_.inv_std = inv_std_, k_.slope = slope_, k_.level = level_;
      channel_offset_ = offset_;
    }
    set_totals_ = arena_.Take<double>(3 * stride_);
    totals_ = arena_.Take<double>(3 * stride_ * copies_);
    return true;
  }

  void Run(Index sample, Range groups, Index ahead, const Parameters<T>& parameters) {
    const NormShape& s = call_.shape;
    const Index width = s.outer * s.inner;
    box_ = {sample,        {0, s.rows}, {groups.begin * width, groups.end * width},
            {0, s.length}, ahead,       plan_.traffic};
    sets_ = groups.size();
    first_set_ = sample * s.groups + groups.begin;
    k_.parameters = parameters.From(call_.elementwise ? 0 : box_.channels.begin);

    if (call_.residual) ForPieces([&](const Box& piece) { AddResidual(call_, piece); });
    T* const moments[] = {count_, shift_, offset_, var_};
    if (call_.moments[0]) {
      for (int i = 0; i < 4; ++i)
        Copy(moments[i], static_cast<const T*>(call_.moments[i]) + first_set_);
      Spread(shift_, k_.shift);
    } else {
      MeasureMoments();
    }
    for (int i = 0; call_.moments_out[0] && i < 4; ++i) {
      Copy(static_cast<T*>(call_.moments_out[i]) + first_set_, moments[i]);
    }
    if (!call_.y && !call_.dy) return;
    FindCoefficients();
    if (call_.dy) return Backward();
    ForPieces([&](const Box& piece) { loops_.Run(kNormalize, call_, piece, k_); });
  }

 private:
  // Sums of d = x - shift and of d² give the variance with little cancellation if the shift is
  // within a few standard deviations of the mean. Usually 0 is, or a sample's mean; the sets where
  // it proves not to be are measured again from the mean just found.
  void MeasureMoments() {
    Clear(shift_, sets_);
    Spread(shift_, k_.shift);
    if (call_.center && plan_.set_size >= 16 * 1024) {
      Box sample = box_;
      sample.along.end = Min(sample.along.end, 256);
      sample.rows.end = Min(sample.rows.end, CeilDiv(32, sample.along.end));
      Clear(totals_, 3 * stride_);
      Measure(sample, TotalsAt(0));
      FindMoments(sample);
      ImproveShifts();
    }
    for (int attempt = 1;; ++attempt) {
      SumPieces(call_.mask ? 3 : 2,
                [&](const Box& piece, const Totals<T>& totals) { Measure(piece, totals); });
      FindMoments(box_);
      if (!call_.center || attempt == 4 || !ImproveShifts()) return;
    }
  }

  void Measure(Box box, const Totals<T>& totals) const {
    if (!plan_.joins_channels) return loops_.Run(kMeasure, call_, box, k_, totals);
    NormCall joined = call_;
    const Index inner = call_.shape.inner;
    joined.shape.inner = 1;
    joined.shape.length *= inner;
    box.channels = {box.channels.begin / inner, box.channels.end / inner};
    box.along = {box.along.begin * inner, box.along.end * inner};
    Coefficients<T> k = k_;
    k.shift = shift_;
    loops_.Run(kMeasure, joined, box, k, totals);
  }

  void FindMoments(const Box& box) {
    const auto of_sets = [&](Index array) {
      return plan_.joins_channels ? totals_ + array * stride_ : SetTotals(array);
    };
    const NormShape& s = call_.shape;
    const double* __restrict first = of_sets(0);
    const double* __restrict second = of_sets(1);
    const double* __restrict counted = call_.mask ? of_sets(2) : nullptr;
    const double size = box.rows.size() * box.along.size() * s.outer * s.inner;
    const double center = call_.center;
    T* __restrict count = count_, * __restrict offset = offset_, * __restrict var = var_;
    const auto find = [&](Index i, double n, double share) {
      const double mean = center ? first[i] * share : 0;
      const double square = mean * mean < __DBL_MAX__ ? mean * mean : __DBL_MAX__;  // no inf - inf
      const T spread = second[i] * share - square;
      count[i] = n;
      offset[i] = mean;
      var[i] = spread < 0 ? 0 : spread;
    };
    const Index sets = sets_;
    if (counted) {
      for (Index i = 0; i < sets; ++i) find(i, counted[i], 1 / (counted[i] > 1 ? counted[i] : 1));
    } else {
      for (Index i = 0; i < sets; ++i) find(i, size, 1 / size);
    }
    if (call_.as_written) return;
    // An overflow becomes NaN, where infinity would scale everything to a plausible 0.
    for (Index i = 0; i < sets; ++i) var[i] += 0 * var[i];
  }

  bool ImproveShifts() {
    T* __restrict shift = shift_;
    const T* __restrict offset = offset_, * __restrict var = var_;
    int moved = 0;
    for (Index i = 0, sets = sets_; i < sets; ++i) {
      const T old = shift[i], mean = old + offset[i];
      const bool near = (offset[i] * offset[i] <= 3 * var[i]) & IsFinite(var[i]);
      const bool move = (!near) & IsFinite(mean) & (mean != old);
      shift[i] = move ? mean : old;
      moved |= move;
    }
    if (moved) Spread(shift_, k_.shift);
    return moved;
  }

  // From the moments as rounded for storage, so that both passes find the same bits.
  void FindCoefficients() {
    const T* __restrict count = count_, * __restrict var = var_;
    T* __restrict inv_std = inv_std_;
    const Index sets = sets_, channels = box_.channels.size();
    FillEpsilon(inv_std);
    if (call_.unit_length) {
      for (Index i = 0; i < sets; ++i)
        inv_std[i] = var[i] * count[i] <= inv_std[i] ? inv_std[i] : var[i] * count[i];
    } else {
      const T if_empty = call_.as_written ? 0 : 1;
      for (Index i = 0; i < sets; ++i) {
        const T measured = var[i];
        inv_std[i] += count[i] > 0 ? measured : if_empty;
      }
    }
    for (Index i = 0; i < sets; i += kLanes<T>) {
      Store(inv_std + i, 1 / Sqrt(Load(inv_std + i)));  // the arrays are padded
    }
    Spread(inv_std_, k_.inv_std);
    Spread(offset_, channel_offset_);
    const T* __restrict offset = channel_offset_;
    const T* __restrict inverse = k_.inv_std, * __restrict scale = k_.parameters.scale;
    const T* __restrict bias = k_.parameters.bias;
    T* __restrict gain = k_.gain, * __restrict base = k_.base;
    if (call_.elementwise) {
      for (Index c = 0; c < channels; ++c) {
        gain[c] = inverse[c];
        base[c] = -offset[c] * inverse[c];
      }
    } else {
      for (Index c = 0; c < channels; ++c) {
        gain[c] = inverse[c] * scale[c];
        base[c] = bias[c] - offset[c] * gain[c];
      }
    }
  }

  void Backward() {
    const bool sums_parameters = call_.dscale || call_.dbias || call_.dinput_bias;
    const bool through_x =
        call_.dx || call_.dinput_bias || (call_.gate_first && call_.dstreams[kGate]);
    const bool needs_sums = (through_x || call_.sums_out[0]) && !call_.constant_moments;
    if ((needs_sums && !call_.sums[0]) || (sums_parameters && !call_.elementwise)) {
      SumPieces(call_.input_bias ? 3 : 2, [&](const Box& piece, const Totals<T>& totals) {
        loops_.Run(kMeasureGradient, call_, piece, k_, totals);
      });
      WhitenGradientSums();
    }
    if (needs_sums) FindGradientCoefficients();
    if (call_.dinput_bias && !call_.elementwise) SumChannelsOfDx();
    bool writes = call_.dx || (sums_parameters && call_.elementwise);
    for (const void* gradient : call_.dstreams) writes |= gradient != nullptr;
    if (writes) {
      ForPieces([&](const Box& piece) { loops_.Run(kDifferentiate, call_, piece, k_); });
    }
  }

  // Turns each channel's sum of g * d into one of g * whitened. Channel parameters get their
  // gradients from these, and scale them.
  void WhitenGradientSums() {
    double* __restrict first = totals_, * __restrict second = totals_ + stride_;
    const T* __restrict offset = channel_offset_, * __restrict inv_std = k_.inv_std;
    const Index channels = box_.channels.size();
    for (Index c = 0; c < channels; ++c)
      second[c] = (second[c] - offset[c] * first[c]) * inv_std[c];
    if (call_.elementwise) return;
    const T* __restrict scale = k_.parameters.scale;
    if (T* __restrict dscale = k_.parameters.dscale)
      for (Index c = 0; c < channels; ++c) dscale[c] += T(second[c]);
    if (T* __restrict dbias = k_.parameters.dbias)
      for (Index c = 0; c < channels; ++c) dbias[c] += T(first[c]);
    for (Index c = 0; c < channels; ++c) {
      first[c] *= scale[c];
      second[c] *= scale[c];
    }
  }

  void FindGradientCoefficients() {
    T* __restrict level = level_, * __restrict slope = slope_;
    const Index sets = sets_;
    T* const sums[] = {level_, slope_};
    for (int which = 0; which < 2; ++which) {
      if (call_.sums[0]) {
        Copy(sums[which], static_cast<const T*>(call_.sums[which]) + first_set_);
      } else {
        Copy(sums[which], SetTotals(which));
      }
      if (call_.sums_out[0]) Copy(static_cast<T*>(call_.sums_out[which]) + first_set_, sums[which]);
    }
    const T* __restrict count = count_, * __restrict offset = offset_, * __restrict inv_std = inv_std_;
    if (call_.unit_length) {
      FillEpsilon(level);
      for (Index i = 0; i < sets; ++i) {
        slope[i] = var_[i] * count[i] <= level[i] ? 0 : slope[i] * inv_std[i];
        level[i] = 0;
      }
    } else {
      if (!call_.center) Clear(level, sets);
      for (Index i = 0; i < sets; ++i) {
        const T n = count[i] > 1 ? count[i] : 1;
        slope[i] = slope[i] / n * inv_std[i];
        level[i] = level[i] / n - slope[i] * offset[i];
      }
    }
    Spread(slope_, k_.slope);
    Spread(level_, k_.level);
  }

  // dx is linear in g and d, so the sums of those give an input bias its gradient.
  void SumChannelsOfDx() {
    const double *sum_g = totals_, *sum_d = totals_ + 2 * stride_;
    const double count = box_.rows.size() * box_.along.size();
    for (Index c = 0, channels = box_.channels.size(); c < channels; ++c) {
      double sum = sum_g[c];
      if (!call_.constant_moments) sum -= k_.slope[c] * sum_d[c] + k_.level[c] * count;
      k_.parameters.dinput_bias[c] += T(sum * k_.inv_std[c]);
    }
  }

  template <class Visit>
  void ForPieces(const Visit& loop) const {
    ForEach(workers_, plan_.pieces, [&](Index piece) {
      // Last first, where the pass before has left only its end in the cache.
      loop(plan_.Piece(box_, plan_.unit_outgrows_cache ? plan_.pieces - 1 - piece : piece));
      if (workers_.threads > 1) FinishStreaming();
    });
  }

  // Leaves the unit's totals for each channel in the first copy.
  template <class Visit>
  void SumPieces(Index arrays, const Visit& loop) {
    const auto measure = [&](Index piece, Index copy) {
      Clear(TotalsAt(copy).sums, arrays * stride_);
      loop(plan_.Piece(box_, piece), TotalsAt(copy));
    };
    const bool shared = workers_.threads > 1;
    ForEach(workers_, shared ? plan_.pieces : 1, [&](Index piece) { measure(piece, piece); });
    for (Index piece = 1; piece < plan_.pieces; ++piece) {
      if (!shared) measure(piece, 1);
      for (Index array = 0; array < arrays; ++array) {
        double* __restrict total = totals_ + array * stride_;
        const double* __restrict part = TotalsAt(shared ? piece : 1).sums + array * stride_;
        for (Index c = 0, channels = box_.channels.size(); c < channels; ++c) total[c] += part[c];
      }
    }
  }

  Totals<T> TotalsAt(Index copy) const {
    return {totals_ + 3 * stride_ * copy, lanes_ + 3 * stride_ * copy, stride_};
  }

  bool grouped() const { return call_.shape.outer * call_.shape.inner > 1; }

  // One of the arrays of totals, summed over each set's channels.
  const double* SetTotals(Index array) {
    const double* channel = totals_ + array * stride_;
    if (!grouped()) return channel;
    double* set = set_totals_ + array * stride_;
    Clear(set, sets_);
    const Index inner = call_.shape.inner;
    for (Index outer = 0; outer < call_.shape.outer; ++outer) {
      for (Index i = 0; i < sets_; ++i) {
        Doubles sums{};
        Index j = 0;
        for (; j + kLanes<double> <= inner; j += kLanes<double>) sums += Load(channel + j);
        double sum = j ? set[i] + SumLanes<double>(sums) : set[i];
        for (; j < inner; ++j) sum += channel[j];
        set[i] = sum;
        channel += inner;
      }
    }
    return set;
  }

  // Gives each channel its set's value.
  void Spread(const T* __restrict set, T* __restrict channel) const {
    if (!grouped()) return;
    const Index inner = call_.shape.inner;
    for (Index outer = 0; outer < call_.shape.outer; ++outer) {
      for (Index i = 0; i < sets_; ++i, channel += inner) {
        // What spills over is overwritten by the next set, or lands in the padding.
        for (Index j = 0; j < inner; j += kLanes<T>) Store(channel + j, Splat(set[i]));
      }
    }
  }

  void FillEpsilon(T* __restrict target) const {
    const T* epsilon = static_cast<const T*>(call_.epsilon);
    for (Index i = 0; i < sets_; i += kLanes<T>) Store(target + i, Splat(*epsilon));
    if (call_.epsilon_per_set) Copy(target, epsilon + first_set_);
  }

  template <class From>
  void Copy(T* __restrict target, const From* __restrict source) const {
    for (Index i = 0, sets = sets_; i < sets; ++i) target[i] = source[i];
  }

  const NormCall& call_;
  const NormPlan& plan_;
  const NormLoops<T>& loops_;
  const Workers& workers_;
  const Index stride_, copies_;
  Arena arena_;

  Box box_;
  Index sets_, first_set_;
  T *count_, *shift_, *offset_, *var_, *inv_std_, *slope_, *level_;  // for each set
  T* channel_offset_;
  Coefficients<T> k_;
  double *totals_, *set_totals_;
  T* lanes_;
};

}  // namespace normjax::NORMJAX_VARIANT

// Walks the lines of part of a norm's x, and sums along them.
//
// A line is a run of adjacent elements. It lies within one channel where `length` is more than 1,
// and otherwise runs across the channels ("across").
#pragma once

#include "sweep.h"

namespace normjax::NORMJAX_VARIANT {

// Part of one sample.
struct Box {
  Index sample;
  Range rows, channels, along;
  Index ahead;  // how many elements further on the data that this thread reads next lie
  Traffic traffic;

  NORMJAX_INLINE Index LineLength(bool across) const {
    return across ? channels.size() : along.size();
  }
};

// Where a box lies in an array like x, or in the mask.
struct Place {
  Index origin;  // of the box's first element
  Index row_step, channel_step;

  // `row` and `channel` count from the box's first.
  NORMJAX_INLINE Index Start(Index row, Index channel) const {
    return origin + row * row_step + channel * channel_step;
  }
};

// `steps` are those along samples, rows, channels and length.
NORMJAX_INLINE Place PlaceOf(const Box& box, const Index* steps) {
  const Index origin = box.sample * steps[0] + box.rows.begin * steps[1] +
                       box.channels.begin * steps[2] + box.along.begin * steps[3];
  return {origin, steps[1], steps[2]};
}

NORMJAX_INLINE Place PlaceOf(const Box& box, const NormShape& s) {
  const Index row_step = s.outer * s.groups * s.inner * s.length;
  const Index steps[] = {s.rows * row_step, row_step, s.length, 1};
  return PlaceOf(box, steps);
}

// Sums for each channel, which the loops add to: of d, d² and the mask, or of g, g * d and d.
template <class T>
struct Totals {
  double* sums;  // three arrays
  T* lanes;      // three more, for the loops' own use, which they find and leave 0
  Index stride;  // from one array to the next: the channels, and at least a vector more
};

// Calls `visit(row, channel)` for each line, counting from the box's first.
template <bool kAcross, class Visit>
NORMJAX_NESTED void ForEachLine(const Box& box, const Visit& visit) {
  const Index rows = box.rows.size(), channels = kAcross ? 1 : box.channels.size();
  for (Index row = 0; row < rows; ++row) {
    for (Index channel = 0; channel < channels; ++channel) visit(row, channel);
  }
}

// Calls `visit(start, length)` on each run of adjacent elements, which may hold many lines.
template <class Visit>
NORMJAX_NESTED void ForEachRun(const NormShape& s, const Box& box, const Visit& visit) {
  Place place = PlaceOf(box, s);
  Index rows = box.rows.size(), channels = box.channels.size(), length = box.along.size();
  if (length == s.length) length *= channels, channels = 1;
  if (length == place.row_step) length *= rows, rows = 1;
  for (Index row = 0; row < rows; ++row) {
    for (Index channel = 0; channel < channels; ++channel) visit(place.Start(row, channel), length);
  }
}

template <class T>
struct Sums {
  Vec<T> first{}, second{}, third{};

  NORMJAX_INLINE void operator+=(const Sums& other) {
    first += other.first;
    second += other.second;
    third += other.third;
  }
};

// No lane of a float sum takes more terms than this before it moves to a double, so the error does
// not grow with the size of a set.
constexpr Index kFloatTerms = 64;

// Leaves the lanes 0. This and the next are shared by all loops, which keeps them small.
template <class T>
NORMJAX_SHARED void MoveLanesToSums(const Totals<T>& totals, Index arrays, Index channels) {
  for (Index array = 0; array < arrays; ++array) {
    double* const sums = totals.sums + array * totals.stride;
    T* const lanes = totals.lanes + array * totals.stride;
    for (Index c = 0; c < channels; c += kLanes<T>) {
      AddWidened<T>(sums + c, Load(lanes + c));
      Store(lanes + c, Vec<T>{});
    }
  }
}

// Adds the sum of each vector's lanes to its own double. `vectors` has room for a vector's lanes.
template <class T>
NORMJAX_LOOP NORMJAX_SHARED void AddLaneSums(double* sums, Vec<T>* vectors, Index count) {
  for (Index i = count; i < kLanes<T>; ++i) {
    vectors[i] = Vec<T>{};
    asm("" : "+r"(i));  // or else this becomes a slow call of memset
  }
  AddWidened<T>(sums, SumEach<T>(vectors));
}

// Adds to each channel's totals, where lines run across the channels. `seek(row, channel)` moves to
// a line, and `add(spot, sums)` adds the terms of one of its vectors.
template <class T, class Last, class Seek, class Add>
NORMJAX_NESTED void SumAcross(const Box& box, const Totals<T>& totals, bool has_third,
                              const Seek& seek, const Add& add) {
  constexpr Index kW = kLanes<T>, kRows = 8;  // that are summed in registers
  const Index rows = box.rows.size();
  const Index channels = box.channels.size(), paired = channels & -(2 * kW);
  T* const lanes = totals.lanes;
  const Index stride = totals.stride;
  const auto keep = [&](const auto& spot, const Sums<T>& sums) NORMJAX_NESTED {
    AddTo(lanes, spot, sums.first);
    AddTo(lanes + stride, spot, sums.second);
    if (has_third) AddTo(lanes + 2 * stride, spot, sums.third);
  };
  for (Index begin = 0; begin < rows; begin += kRows) {
    const Index end = Min(begin + kRows, rows);
    Index at = 0;
    for (; at < paired; at += 2 * kW) {
      Sums<T> left, right;
      Index row = begin;
      do {
        seek(row, 0);
        add(Whole<T>{at}, left);
        add(Whole<T>{at + kW}, right);
      } while (++row < end);
      keep(Whole<T>{at}, left);
      keep(Whole<T>{at + kW}, right);
    }
    for (; at < channels; at += kW) {
      Last spot(at, channels);
      Sums<T> sums;
      Index row = begin;
      do {
        seek(row, 0);
        add(spot, sums);
      } while (++row < end);
      keep(spot, sums);
    }
    if (end == rows || end % (2 * kFloatTerms) == 0) {
      MoveLanesToSums(totals, has_third ? 3 : 2, channels);
    }
  }
}

// The same, where each line lies within one channel.
template <class T, class Last, class Seek, class Add>
NORMJAX_NESTED void SumAlong(const Box& box, const Totals<T>& totals, bool has_third,
                             const Seek& seek, const Add& add) {
  constexpr Index kW = kLanes<T>;
  const Index rows = box.rows.size(), channels = box.channels.size();
  const Index length = box.along.size(), paired = length & -(2 * kW);
  double* const first = totals.sums;
  double* const second = first + totals.stride;
  double* const third = second + totals.stride;
  for (Index row = 0; row < rows; ++row) {
    // The lanes of several lines are summed together, which matters when lines are short.
    for (Index start = 0; start < channels; start += kW) {
      Vec<T> firsts[kW], seconds[kW], thirds[kW];
      const Index lines = Min(kW, channels - start);
      for (Index i = 0; i < lines; ++i) {
        seek(row, start + i);
        Sums<T> even, odd;  // two chains of additions hide their latency
        Index at = 0;
        while (true) {
          for (const Index end = Min(at + 2 * kW * kFloatTerms, paired); at < end; at += 2 * kW) {
            add(Whole<T>{at}, even);
            add(Whole<T>{at + kW}, odd);
          }
          even += odd;
          if (at == paired) break;
          first[start + i] += SumLanes<T>(even.first);
          second[start + i] += SumLanes<T>(even.second);
          if (has_third) third[start + i] += SumLanes<T>(even.third);
          even = odd = {};
        }
        for (; at < length; at += kW) add(Last(at, length), even);
        firsts[i] = even.first;
        seconds[i] = even.second;
        if (has_third) thirds[i] = even.third;
      }
      AddLaneSums<T>(first + start, firsts, lines);
      AddLaneSums<T>(second + start, seconds, lines);
      if (has_third) AddLaneSums<T>(third + start, thirds, lines);
    }
  }
}

}  // namespace normjax::NORMJAX_VARIANT

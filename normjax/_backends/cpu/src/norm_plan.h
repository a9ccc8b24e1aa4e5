// How a norm's work is cut up. The cuts depend on the shape alone, and partial sums are added in a
// fixed order, so the result has the same bits whatever the number of threads.
//
// A unit is some whole sets of one sample, few enough to stay in cache from the pass that measures
// them to the pass that uses the result. A task is a run of units. A large unit is cut into pieces,
// which threads share when there are too few tasks.
#pragma once

#include "norm_extras.h"
#include "norm_lines.h"

namespace normjax::NORMJAX_VARIANT {

struct NormPlan {
  Index channels, set_size, elements;
  Index parameters;  // in one sample
  Index unit_groups, unit_channels, units_per_sample;
  Index piece_rows, piece_length, length_pieces, pieces;
  Index task_samples, task_units, tasks_per_sample, tasks;
  Traffic traffic;
  bool unit_outgrows_cache;
  bool joins_channels;  // whether moments are measured along all of a group's channels at once

  explicit NormPlan(const NormCall& call) {
    ChooseUnits(call);
    ChoosePieces(call.shape);
    ChooseTasks(call);
    ChooseTraffic(call);
  }

  Box Piece(Box unit, Index piece) const {
    if (pieces > 1) {
      unit.rows = Part(piece / length_pieces, piece_rows, unit.rows.end);
      unit.along = Part(piece % length_pieces, piece_length, unit.along.end);
    }
    return unit;
  }

 private:
  void ChooseUnits(const NormCall& call) {
    const NormShape& s = call.shape;
    across = s.length == 1;
    const Index group_channels = s.outer * s.inner;
    channels = s.groups * group_channels;
    set_size = s.rows * group_channels * s.length;
    elements = s.samples * s.groups * set_size;
    parameters = !call.elementwise ? channels : across ? s.rows : s.length;
    const Index bytes = SizeOf(call.x_type);

    if (s.outer > 1) {
      unit_groups = s.groups;  // a group's channels are not adjacent
    } else if (across) {
      // Narrow units stay in cache, but only if the rows are few; otherwise long runs matter more.
      unit_groups =
          EvenSize(s.groups, (s.rows < 128 ? 512 : 2048) / s.inner, s.inner < 16 ? 16 : 1);
    } else {
      const Index run = s.inner * s.length;
      Index groups =
          Max(kUnitElements / set_size, s.rows > 1 ? CeilDiv(kRunBytes / bytes, run) : 1);
      // Long rows share their trips to the parameters and their gradients.
      if (call.elementwise && s.length > kPieceElements) groups = 8;
      unit_groups = EvenSize(s.groups, Min(groups, kMostGroups));
    }
    unit_channels = unit_groups * group_channels;
    units_per_sample = CeilDiv(s.groups, unit_groups);
    unit_elements = unit_groups * set_size;
    unit_outgrows_cache = unit_elements * bytes >= kLargeBytes;
    joins_channels = !across && s.outer == 1 && s.inner > 1 && !call.mask && !call.input_bias;
  }

  void ChoosePieces(const NormShape& s) {
    const Index wanted_pieces = Clamp(unit_elements / kPieceElements, 1, kMostPieces);
    piece_rows = CeilDiv(s.rows, wanted_pieces);
    if (across) piece_rows = RoundUp(Max(piece_rows, 32), 4);  // enough to pay for a piece's totals
    const Index row_pieces = CeilDiv(s.rows, piece_rows);
    piece_length =
        EvenSize(s.length, Max(CeilDiv(s.length, Max(wanted_pieces / row_pieces, 1)), 512), 32);
    length_pieces = CeilDiv(s.length, piece_length);
    pieces = row_pieces * length_pieces;
  }

  void ChooseTasks(const NormCall& call) {
    const NormShape& s = call.shape;
    const bool sums_parameters = call.dscale || call.dbias || call.dinput_bias;
    // Each task that sums parameter gradients has a copy of them: few enough terms for a float
    // sum, and enough that the copies are small beside x.
    Index units = Max(Clamp(elements / 32, kPieceElements, 256 * 1024) / unit_elements, 1);
    if (sums_parameters) {
      const Index terms = call.elementwise && !across ? unit_groups : 1;
      const Index fewest =
          CeilDiv((call.elementwise ? parameters : unit_channels) * 64, unit_elements);
      units = Clamp(units, fewest, Max(256 / terms, 1));
    }
    // Channel parameters are shared down the samples, and elementwise ones by all units.
    if (sums_parameters && !call.elementwise && !call.parameters_per_sample) {
      task_samples = EvenSize(s.samples, units);
      task_units = EvenSize(units_per_sample, units / task_samples);
    } else {
      task_units = EvenSize(units_per_sample, units);
      task_samples = call.parameters_per_sample ? 1 : EvenSize(s.samples, units / task_units);
    }
    tasks_per_sample = CeilDiv(units_per_sample, task_units);
    tasks = CeilDiv(s.samples, task_samples) * tasks_per_sample;
  }

  void ChooseTraffic(const NormCall& call) {
    const NormShape& s = call.shape;
    const Index written = SizeOf(call.dy ? call.x_type : call.y_type);
    const Index starts = across ? channels | unit_channels : s.length | piece_length;
    const bool aligned =
        (starts * written | reinterpret_cast<uintptr_t>(call.dy ? call.dx : call.y)) % 64 == 0;
    const bool adds = call.residual || (ExtrasOf(call) & kMoreArrays);  // nearly twice the arrays
    const Index arrays = (call.dy ? 3 : 2) * (adds ? 2 : 1);
    const Index touched = elements * written * arrays;
    if (aligned && kHasStreamingStores && touched >= kStreamedBytes) {
      traffic = Traffic::kStreaming;
    } else {
      traffic = touched >= 2 * kLargeBytes ? Traffic::kFetched : Traffic::kCached;
    }
  }

  bool across;
  Index unit_elements;

  static constexpr Index kUnitElements = 4096;  // with dy, within a first-level cache
  static constexpr Index kRunBytes = 8192;      // of adjacent memory, for the hardware's prefetcher
  static constexpr Index kMostGroups = 256;
  static constexpr Index kPieceElements = 16 * 1024, kMostPieces = 128;
  // A step touches four arrays of x's size. From here on they overflow a common last-level cache.
  static constexpr Index kLargeBytes = 7 << 20;
  // Of all a pass's arrays. With fewer, the next layer loses more by not finding its input in the
  // cache than streaming stores save.
  static constexpr Index kStreamedBytes = 9 << 20;
};

}  // namespace normjax::NORMJAX_VARIANT

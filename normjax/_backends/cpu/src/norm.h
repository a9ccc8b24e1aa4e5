// Runs a norm: hands out its tasks, then adds up their parameter gradients.
#pragma once

#include "norm_unit.h"

namespace normjax::NORMJAX_VARIANT {

// A parameter's gradient, as the partial sums that tasks add to.
template <class T>
class PartialSums {
 public:
  PartialSums(void* result, Index results, Index copies, Index size)
      : result_(static_cast<T*>(result)),
        results_(results),
        copies_(copies),
        size_(size),
        arena_(result && copies > results ? copies * size * sizeof(T) : 0) {
    if (result && copies > results && !failed()) parts_ = arena_.Take<T>(copies * size);
  }

  bool failed() const { return arena_.failed(); }

  // The copy for a task, with zeros in the range that it adds to.
  T* Start(Index copy, Range range) const {
    if (!result_) return nullptr;
    Clear(parts_ + copy * size_ + range.begin, range.size());
    return parts_ + copy * size_;
  }

  void Finish(const Workers& workers) const {
    if (parts_ == result_) return;
    constexpr Index kBlock = 512;
    const Index blocks = CeilDiv(size_, kBlock), each = copies_ / results_;
    ForEach(ForElements(workers, copies_ * size_ / 4), results_ * blocks, [&](Index task) {
      const Index row = task / blocks;
      const Range range = Part(task % blocks, kBlock, size_);
      double sum[kBlock];
      Clear(sum, range.size());
      for (Index copy = row * each; copy < (row + 1) * each; ++copy) {
        const T* part = parts_ + copy * size_ + range.begin;
        for (Index i = 0; i < range.size(); ++i) sum[i] += part[i];
      }
      for (Index i = 0; i < range.size(); ++i) result_[row * size_ + range.begin + i] = sum[i];
    });
  }

 private:
  T *const result_, *parts_ = result_;
  const Index results_, copies_, size_;
  Arena arena_;
};

template <class T>
bool RunNorm(const NormCall& call, const Workers& all_workers) {
  const NormLoops<T> loops(call);
  const NormShape& s = call.shape;
  const NormPlan plan(call);
  const Workers workers = ForElements(all_workers, plan.elements), alone{1, nullptr, nullptr};
  const bool share_pieces = plan.tasks < 2 * workers.threads && plan.pieces > plan.tasks;

  const Index results = call.parameters_per_sample ? s.samples : 1;
  const Index tasks_per_copy = call.elementwise ? 1 : plan.tasks_per_sample;
  const Index copies = plan.tasks / tasks_per_copy;
  const PartialSums<T> dscale(call.dscale, results, copies, plan.parameters);
  const PartialSums<T> dbias(call.dbias, results, copies, plan.parameters);
  const PartialSums<T> dinput_bias(call.dinput_bias, results, copies, plan.parameters);
  Arena defaults(Arena::Bytes<T>(plan.parameters) * (!call.scale + !call.bias));
  if (dscale.failed() || dbias.failed() || dinput_bias.failed() || defaults.failed()) return false;
  const auto given_or = [&](const void* given, T value) {
    if (given) return static_cast<const T*>(given);
    T* filled = defaults.Take<T>(plan.parameters);
    for (Index i = 0; i < plan.parameters; ++i) filled[i] = value;
    return static_cast<const T*>(filled);
  };
  const T *const scale = given_or(call.scale, 1), *const bias = given_or(call.bias, 0);

  const bool succeeded = AllOf(share_pieces ? alone : workers, plan.tasks, [&](Index task) {
    UnitWorker<T> worker(call, plan, loops, share_pieces ? workers : alone);
    if (!worker.Allocate()) return false;
    const Range samples = Part(task / plan.tasks_per_sample, plan.task_samples, s.samples);
    const Index part = task % plan.tasks_per_sample;
    const Range units = Part(part, plan.task_units, plan.units_per_sample);
    const Range summed = call.elementwise
                             ? Range{0, plan.parameters}
                             : Part(part, plan.task_units * plan.unit_channels, plan.channels);
    const Index own = call.parameters_per_sample ? samples.begin * plan.parameters : 0;
    const Index copy = task / tasks_per_copy;
    const Parameters<T> parameters{
        scale + (call.scale ? own : 0),
        bias + (call.bias ? own : 0),
        static_cast<const T*>(call.input_bias) + (call.input_bias ? own : 0),
        dscale.Start(copy, summed),
        dbias.Start(copy, summed),
        dinput_bias.Start(copy, summed)};
    const Index sample_size = s.groups * plan.set_size, unit_step = plan.unit_channels * s.length;
    for (Index sample = samples.begin; sample < samples.end; ++sample) {
      for (Index unit = units.begin; unit < units.end; ++unit) {
        // The distance to the unit that comes next: in this sample, or the run's first in the next.
        const Range run = samples.size() == 1 ? Range{0, plan.units_per_sample} : units;
        const Index next =
            unit + 1 < run.end ? unit_step : sample_size - (unit - run.begin) * unit_step;
        worker.Run(sample, Part(unit, plan.unit_groups, s.groups),
                   plan.unit_outgrows_cache ? 1024 : next, parameters);
      }
    }
    FinishStreaming();
    return true;
  });
  if (!succeeded) return false;
  dscale.Finish(workers);
  dbias.Finish(workers);
  dinput_bias.Finish(workers);
  return true;
}

inline bool Norm(const NormCall& call, const Workers& workers) {
  if (call.x_type == Type::kFloat64) return RunNorm<double>(call, workers);
  return RunNorm<float>(call, workers);
}

}  // namespace normjax::NORMJAX_VARIANT

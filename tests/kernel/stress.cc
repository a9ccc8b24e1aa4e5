// Runs one kernel variant on random shapes, types and options, with buffers of exactly the right
// size for a sanitizer to watch. Each case must give the same bits alone and with its tasks
// reordered among threads, and agree with the float64 kernel. `stress.sh` builds and runs it.
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <random>
#include <thread>
#include <vector>

#include "calls.h"

using namespace normjax;

namespace {

const Kernels& kernels = NORMJAX_VARIANT::kernels;
std::mt19937 generator(0);

Index Below(Index limit) { return generator() % limit; }

void OnThreads(const Workers&, Index tasks, void (*task)(const void*, Index), const void* context) {
  std::thread odd([&] {
    for (Index i = 1; i < tasks; i += 2) task(context, i);
  });
  for (Index i = (tasks - 1) & -2; i >= 0; i -= 2) task(context, i);
  odd.join();
}

// Multiples of 1/16, which every type holds exactly.
std::vector<double> Values(Index count, double mean = 0) {
  std::vector<double> values(count);
  for (double& value : values) value = mean + (Below(65) - 32) / 16.0;
  return values;
}

class Array {
 public:
  Array(Type type, const std::vector<double>& values) : type_(type), size_(values.size()) {
    if (posix_memalign(&data_, 64, bytes())) std::abort();
    for (Index i = 0; i < size_; ++i) Set(i, values[i]);
  }
  Array(const Array&) = delete;
  ~Array() { std::free(data_); }

  // The least size that errors are measured against. A sum that cancels has its terms' errors.
  double least_scale = 1;

  void* data() const { return data_; }
  Index size() const { return size_; }
  size_t bytes() const {
    return size_ * (type_ == Type::kFloat64 ? 8 : type_ == Type::kFloat32 ? 4 : 2);
  }
  double precision() const {
    return type_ == Type::kBFloat16 ? 0x1p-7 : type_ == Type::kFloat16 ? 0x1p-10 : 1e-5;
  }

  double operator[](Index i) const {
    if (type_ == Type::kFloat64) return static_cast<double*>(data_)[i];
    if (type_ == Type::kFloat32) return static_cast<float*>(data_)[i];
    const int bits = static_cast<uint16_t*>(data_)[i], digits = Digits();
    const int exponent = (bits & 0x7fff) >> digits, fraction = bits & ((1 << digits) - 1);
    const double size =
        std::ldexp(fraction + (exponent ? 1 << digits : fraction), exponent - Bias() - digits);
    return bits >> 15 ? -size : size;
  }

 private:
  int Digits() const { return type_ == Type::kBFloat16 ? 7 : 10; }
  int Bias() const { return type_ == Type::kBFloat16 ? 127 : 15; }

  void Set(Index i, double value) {
    if (type_ == Type::kFloat64) {
      static_cast<double*>(data_)[i] = value;
    } else if (type_ == Type::kFloat32) {
      static_cast<float*>(data_)[i] = value;
    } else {
      int exponent;
      const int fraction = std::ldexp(2 * std::frexp(std::fabs(value), &exponent) - 1, Digits());
      static_cast<uint16_t*>(data_)[i] =
          value == 0 ? 0 : (value < 0) << 15 | (exponent - 1 + Bias()) << Digits() | fraction;
    }
  }

  Type type_;
  Index size_;
  void* data_;
};

// One run's buffers. Outputs start at a value of the run's own, which shows any that is not
// written.
struct Run {
  Type type;
  Workers workers;
  double filler;
  std::vector<Array*> inputs, outputs;

  ~Run() {
    for (auto& arrays : {inputs, outputs}) {
      for (Array* array : arrays) delete array;
    }
  }
  Type wide() const { return type == Type::kFloat64 ? type : Type::kFloat32; }
  const void* In(Type of, const std::vector<double>& values) {
    return inputs.emplace_back(new Array(of, values))->data();
  }
  void* Out(Type of, Index size) {
    return outputs.emplace_back(new Array(of, std::vector<double>(size, filler)))->data();
  }
};

template <class Case>
bool Check(const Case& execute) {
  const Type type = static_cast<Type>(Below(4));
  Run alone{type, {1, nullptr, nullptr}, 3}, exact{Type::kFloat64, alone.workers, 5};
  Run shared{type, {2 + Below(7), nullptr, OnThreads, 8192}, 7};
  if (!execute(alone) || !execute(shared) || !execute(exact)) return false;
  for (size_t k = 0; k < alone.outputs.size(); ++k) {
    const Array &found = *alone.outputs[k], &right = *exact.outputs[k];
    if (std::memcmp(found.data(), shared.outputs[k]->data(), found.bytes())) return false;
    double largest = right.least_scale;
    for (Index i = 0; i < right.size(); ++i) largest = std::fmax(largest, std::fabs(right[i]));
    for (Index i = 0; i < right.size(); ++i) {
      const double allowed = found.precision() * std::fabs(right[i]) + 1e-5 * largest;
      if (std::fabs(found[i] - right[i]) <= allowed) continue;
      std::printf("output %zu at %ld: %g, not %g (largest %g)\n", k, long(i), found[i], right[i],
                  largest);
      return false;
    }
  }
  return true;
}

// Sizes whose product is about `budget` at most, each often 1 and rarely a round number.
std::vector<Index> Sizes(int rank, Index budget) {
  std::vector<Index> sizes(rank, 1);
  for (int step = 0; step < rank; ++step) {
    const Index size = 1 + Below(Index(std::pow(budget, Below(9) / 8.0)));
    sizes[Below(rank)] *= size;
    budget = std::max<Index>(budget / size, 1);
  }
  return sizes;
}

bool CheckNorm(bool large) {
  const auto n = large ? std::vector<Index>{Below(2) * 15 + 1, 1, 1, 1, 1, 1} : Sizes(6, 150000);
  NormCall base{};
  NormShape& s = base.shape = {n[0], n[1], n[2], n[3], n[4], n[5]};
  if (large) {  // enough for streaming stores, with lines that allow them or not
    s.groups = 64 + Below(2);
    (Below(2) ? s.rows : s.length) = 65536 / s.samples;
  }
  base.elementwise = !Below(3);
  if (base.elementwise) s.groups *= s.outer, s.outer = 1;
  if (base.elementwise) s.samples *= s.inner, s.inner = 1;
  if (base.elementwise && s.length > 1) s.groups *= s.rows, s.rows = 1;
  base.parameters_per_sample = !Below(4), base.center = Below(4);
  // ReLU's gradient would differ from float64's wherever rounding crosses its kink.
  const Activation smooth[] = {Activation::kNone, Activation::kNone, Activation::kSilu,
                               Activation::kGelu};
  base.activation = smooth[Below(4)];
  const Index full[] = {s.samples, s.rows, s.outer * s.groups * s.inner, s.length};
  const Index elements = full[0] * full[1] * full[2] * full[3], sets = s.samples * s.groups;
  const Index parameters = (!base.elementwise ? full[2]
                            : s.length > 1    ? s.length
                                              : s.rows) *
                           (base.parameters_per_sample ? s.samples : 1);
  Index mask_size = 1;
  for (int axis = 3; axis >= 0; --axis) {
    if (full[axis] > 1 && Below(2)) base.mask_strides[axis] = mask_size, mask_size *= full[axis];
  }
  std::vector<uint8_t> mask(mask_size);
  for (auto& valid : mask) valid = Below(4) > 0;
  if (!Below(3)) base.mask = mask.data();
  const auto x = Values(elements, Below(2) * 8), dy = Values(elements), extra = Values(elements);
  const auto scale = Values(parameters), bias = Values(parameters);
  Index options = generator();
  const Index streams = !base.mask && !Below(2) ? Below(2) ? 1 << kGate : 1 + Below(15) : 0;
  if (streams) options &= ~1, base.gate_first = streams >> kGate && Below(2);
  const auto stream = Values(elements), input_bias = Values(parameters);
  const bool has_input_bias = !base.mask && !base.gate_first && !(options & 8) && Below(2);

  return Check([&](Run& run) {
    NormCall call = base;
    call.x_type = run.type, call.y_type = options & 1 ? run.wide() : run.type;
    call.x = run.In(run.type, x), call.epsilon = run.In(run.wide(), {0.25});
    if (options & 2) call.scale = run.In(run.wide(), scale);
    if (options & 4) call.bias = run.In(run.wide(), bias);
    for (int i = 0; i < kStreams; ++i) {
      if (streams >> i & 1) call.streams[i] = run.In(run.type, i % 2 ? stream : extra);
    }
    if (has_input_bias) call.input_bias = run.In(run.wide(), input_bias);
    NormCall back = call;
    if (has_input_bias && options >> 16 & 3) {
      back.dinput_bias = run.Out(run.wide(), parameters);  // exactly 0 where a set has one bias
      run.outputs.back()->least_scale = std::sqrt(elements / parameters);
    }
    for (int i = 0; i < kStreams; ++i) {
      if (streams >> i & options >> (12 + i) & 1) back.dstreams[i] = run.Out(run.type, elements);
    }
    call.y = run.Out(call.y_type, elements);
    if (options & 8) {
      call.residual = back.dtotal = run.In(run.type, extra);
      back.x = call.total = run.Out(run.type, elements);
    }
    for (int i = 0; options & 16 && i < 4; ++i) {
      back.moments[i] = call.moments_out[i] =
          const_cast<void*>(run.In(run.wide(), std::vector<double>(sets)));
    }
    back.constant_moments = options & 16 && options & 32;
    back.dy = run.In(call.y_type, dy);
    if (options & 192) back.dx = run.Out(run.type, elements);
    if (call.scale && options & 768) back.dscale = run.Out(run.wide(), parameters);
    if (call.bias && options & 3072) back.dbias = run.Out(run.wide(), parameters);
    return kernels.norm(call, run.workers) && kernels.norm(back, run.workers);
  });
}

bool CheckResponse() {
  const auto n = Sizes(4, 60000);
  const Index elements = n[0] * n[1] * n[2] * n[3], tall = Below(2);
  const double betas[] = {0.5, 0.75, 1, 0.3};
  const ResponseCall base{n[0],
                          n[1],
                          n[2],
                          n[3],
                          {tall * Below(4), Below(6)},
                          {tall * Below(4), Below(6)},
                          Type::kFloat32,
                          0.125,
                          betas[Below(4)],
                          0.5};
  const auto x = Values(elements), dy = Values(elements);
  return Check([&](Run& run) {
    ResponseCall call = base;
    call.type = run.type, call.x = run.In(run.type, x), call.out = run.Out(run.type, elements);
    ResponseCall back = call;
    back.dy = run.In(run.type, dy), back.out = run.Out(run.type, elements);
    return kernels.response(call, run.workers) && kernels.response(back, run.workers);
  });
}

}  // namespace

int main(int, char** arguments) {
  const int cases = std::atoi(arguments[1]);
  int failed = 0;
  for (int index = 0; index < cases; ++index) {
    generator.seed(index);
    if (index % 4 == 3 ? CheckResponse() : CheckNorm(index % 150 == 100)) continue;
    std::printf("case %d failed\n", index), ++failed;
  }
  std::printf("%d of %d cases agree\n", cases - failed, cases);
  return failed > 0;
}

// What the handlers pass to the kernels. Only plain data, since each side is compiled for its own
// instruction set.
#pragma once

#include <cstdint>

namespace normjax {

using Index = int64_t;

enum class Type { kFloat32, kFloat64, kBFloat16, kFloat16 };
// kRelu's slope at NaN is NaN, and kJaxRelu's is 0.
enum class Activation { kNone, kRelu, kSilu, kGelu, kJaxRelu };

// The steps whose operands have x's shape and type, in the order in which they follow the bias.
enum Stream { kModulationScale, kModulationShift, kShortcut, kGate, kStreams };

// Runs numbered tasks, in any order, and returns when all have finished.
struct Workers {
  Index threads;
  void* pool;
  void (*run)(const Workers&, Index tasks, void (*task)(const void*, Index), const void* context);
  // For each thread. With fewer, waking it costs more than it saves.
  Index least_elements = 64 * 1024;
};

// x is [samples, rows, outer, groups, inner, length]. A set is one group of one sample, and the
// three middle axes together are the channels.
struct NormShape {
  Index samples, rows, outer, groups, inner, length;
};

// An absent array is null. x, residual, total and their gradients have x_type, y and dy have
// y_type, and all else is double beside a float64 x and float otherwise.
struct NormCall {
  NormShape shape;
  Type x_type, y_type;
  Activation activation;
  bool center, unit_length;
  bool constant_moments;  // inference: no gradient passes through the statistics
  bool as_written;        // masked NaN stays, an empty set's variance is 0, and an overflow is inf

  // Parameters have one value for each channel or, if elementwise, for each position along
  // `length` (along `rows` where length is 1).
  bool elementwise, parameters_per_sample, epsilon_per_set;
  const void *x, *scale, *bias, *epsilon;
  const uint8_t* mask;
  Index mask_strides[4];   // along samples, rows, channels and length
  const void* moments[4];  // count, shift, offset and variance of each set; null to measure them

  // These steps need y_type == x_type and no mask, and `rounds` needs elementwise parameters.
  bool rounds;      // the whitened value, to x_type
  bool gate_first;  // the gate multiplies x, not the result
  const void* streams[kStreams];
  void* dstreams[kStreams];

  // A parameter like the scale. x + input_bias, rounded to x_type, is what gets normalized. It
  // comes with no mask, no residual and no gate before.
  const void* input_bias;
  void* dinput_bias;

  const void* residual;
  void *y, *total, *moments_out[4];

  const void *dy, *dtotal;
  const void* sums[2];  // of g and g * whitened in each set; null to measure them
  void *dx, *dscale, *dbias, *sums_out[2];
};

// x is [outer, height, width, inner], with a window along height and width.
struct ResponseCall {
  Index outer, height, width, inner;
  Index before[2], after[2];
  Type type;
  double coefficient, beta, kappa;
  const void *x, *dy;  // dy is null in the forward pass
  void* out;           // y or dx
};

// Each returns false if it ran out of memory.
struct Kernels {
  bool (*norm)(const NormCall&, const Workers&);  // backward if the call has a dy
  bool (*response)(const ResponseCall&, const Workers&);
};

namespace baseline {
extern const Kernels kernels;
}
namespace avx2 {
extern const Kernels kernels;
}
namespace avx512 {
extern const Kernels kernels;
}

}  // namespace normjax

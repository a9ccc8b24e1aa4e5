// The entry points that XLA calls: they check every buffer, then run the best kernel variant.
#include <cstring>
#include <optional>
#include <string>

#include "calls.h"
#include "workers.h"
#include "xla/ffi/api/ffi.h"

#define NORMJAX_EXPORT extern "C" __attribute__((visibility("default")))

namespace normjax {
namespace {

namespace ffi = xla::ffi;

struct Variant {
  const char* name;
  const Kernels* kernels;
  bool runs;
};

const Variant* Variants() {  // best first
#if defined(__x86_64__)
  __builtin_cpu_init();
  // Every processor with AVX2 and FMA has F16C, which some compilers cannot ask about.
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
#endif
  static const Variant variants[] = {
#if defined(__x86_64__)
      {"avx512", &avx512::kernels, avx512},
      {"avx2", &avx2::kernels, avx2},
#endif
      {"baseline", &baseline::kernels, true},
      {nullptr, nullptr, false}};
  return variants;
}

const Kernels* chosen = &baseline::kernels;

std::optional<Type> TypeOf(ffi::DataType type) {
  switch (type) {
    case ffi::F32:
      return Type::kFloat32;
    case ffi::F64:
      return Type::kFloat64;
    case ffi::BF16:
      return Type::kBFloat16;
    case ffi::F16:
      return Type::kFloat16;
    default:
      return std::nullopt;
  }
}

// Takes a call's optional buffers in order, and remembers the first fault in them. Bit i of
// `present` says whether the i-th one asked for was passed.
class Buffers {
 public:
  Buffers(ffi::RemainingArgs args, ffi::RemainingRets rets, int64_t present)
      : args_(args), rets_(rets), present_(present) {}

  std::optional<ffi::AnyBuffer> Next(const char* name, bool result) {
    const bool passed = present_ & 1;
    present_ >>= 1;
    if (!passed) return std::nullopt;
    if (result) {
      if (auto found = rets_.get<ffi::AnyBuffer>(next_ret_++); found.has_value()) return **found;
    } else if (auto found = args_.get<ffi::AnyBuffer>(next_arg_++); found.has_value()) {
      return *found;
    }
    Require(false, name, "is missing");
    return std::nullopt;
  }

  void* Data(const char* name, const std::optional<ffi::AnyBuffer>& buffer, ffi::DataType type,
             Index size) {
    if (!buffer) return nullptr;
    Require(buffer->element_type() == type, name, "has the wrong dtype");
    if (const Index found = buffer->element_count(); found != size) {
      const std::string counts = std::to_string(found) + " elements, not " + std::to_string(size);
      Require(false, name, ("has " + counts).c_str());
    }
    return buffer->untyped_data();
  }

  const void* In(const char* name, ffi::DataType type, Index size) {
    return Data(name, Next(name, false), type, size);
  }
  void* Out(const char* name, ffi::DataType type, Index size) {
    return Data(name, Next(name, true), type, size);
  }

  void Require(bool holds, const char* name, const char* fault) {
    if (!holds && fault_.empty()) fault_ = std::string("normjax: ") + name + " " + fault;
  }

  template <class Pointer, int kCount>
  void RequireAllOrNone(Pointer (&arrays)[kCount], const char* name) {
    for (auto array : arrays) Require(!array == !arrays[0], name, "are incomplete");
  }

  ffi::Error Finish() {
    // A last operand of bytes is there only for XLA's cost analysis: see cpu/library.py.
    if (next_arg_ + 1 == args_.size()) {
      const auto last = args_.get<ffi::AnyBuffer>(next_arg_);
      next_arg_ += last.has_value() && last->element_type() == ffi::U8;
    }
    Require(next_arg_ == args_.size() && next_ret_ == rets_.size(), "the call",
            "has extra buffers");
    return fault_.empty() ? ffi::Error::Success() : ffi::Error::InvalidArgument(fault_);
  }

 private:
  ffi::RemainingArgs args_;
  ffi::RemainingRets rets_;
  uint64_t present_;
  size_t next_arg_ = 0, next_ret_ = 0;
  std::string fault_;
};

using Integers = ffi::Span<const int64_t>;

// Multiplies the sizes of x's axes into the kernel's, which `slots` names for each. The handlers
// do it themselves because XLA copies a bfloat16 array to reshape it.
template <int kRank>
ffi::Error MergeAxes(const ffi::AnyBuffer& x, Integers slots, Index (&sizes)[kRank]) {
  if (x.element_count() == 0 || !TypeOf(x.element_type())) {
    return ffi::Error::InvalidArgument("normjax: x must be a floating array that is not empty");
  }
  bool valid = slots.size() == x.dimensions().size();
  for (Index& size : sizes) size = 1;
  for (size_t axis = 0; valid && axis < slots.size(); ++axis) {
    valid = slots[axis] >= 0 && slots[axis] < kRank;
    if (valid) sizes[slots[axis]] *= x.dimensions()[axis];
  }
  if (valid) return ffi::Error::Success();
  return ffi::Error::InvalidArgument("normjax: slots must name a kernel axis for each axis of x");
}

template <class Call>
ffi::Error Run(bool (*kernel)(const Call&, const Workers&), const Call& call,
               ffi::ThreadPool& pool) {
  FlushSubnormals flush;
  if (kernel(call, WorkersOn(pool))) return ffi::Error::Success();
  return ffi::Error(ffi::ErrorCode::kResourceExhausted, "normjax: out of memory");
}

void ReadMask(Buffers& buffers, NormCall& call) {
  const auto mask = buffers.Next("mask", false);
  if (!mask) return;
  const NormShape& s = call.shape;
  const Index full[] = {s.samples, s.rows, s.outer * s.groups * s.inner, s.length};
  const auto sizes = mask->dimensions();
  buffers.Require(sizes.size() == 4, "mask", "must have rank 4");
  Index stride = 1;
  for (int axis = 3; sizes.size() == 4 && axis >= 0; stride *= sizes[axis--]) {
    buffers.Require(sizes[axis] == 1 || sizes[axis] == full[axis], "mask",
                    "does not broadcast to x");
    call.mask_strides[axis] = sizes[axis] == 1 ? 0 : stride;
  }
  call.mask = static_cast<const uint8_t*>(buffers.Data("mask", mask, ffi::PRED, stride));
}

void ReadStreams(Buffers& buffers, NormCall& call, ffi::DataType type, Index elements) {
  bool steps = call.rounds;
  for (auto& stream : call.streams) steps |= !!(stream = buffers.In("a step", type, elements));
  for (int i = 0; i < kStreams; ++i) {
    call.dstreams[i] = buffers.Out("a step's gradient", type, elements);
    buffers.Require(!call.dstreams[i] || (call.streams[i] && call.dy), "a step", "is missing");
  }
  buffers.Require(!call.gate_first || call.streams[kGate], "the gate", "is missing");
  buffers.Require(!call.rounds || call.elementwise, "rounding", "needs elementwise parameters");
  buffers.Require(!steps || (!call.mask && call.y_type == call.x_type), "a step",
                  "takes no mask and no change of dtype");
}

void ReadInputBias(Buffers& buffers, NormCall& call, ffi::DataType type, Index parameters) {
  call.input_bias = buffers.In("input_bias", type, parameters);
  call.dinput_bias = buffers.Out("input_bias's gradient", type, parameters);
  buffers.Require(!call.dinput_bias || (call.input_bias && call.dy), "input_bias", "is missing");
  const bool alone = !call.mask && !call.residual && !call.dtotal && !call.gate_first;
  buffers.Require(!call.input_bias || alone, "input_bias",
                  "takes no mask, no residual and no gate before the norm");
}

// The bits of `flags`, and the order of the buffers, are those in cpu/norm.py.
template <bool kBackward>
ffi::Error Norm(ffi::ThreadPool pool, ffi::AnyBuffer x, ffi::RemainingArgs args,
                ffi::RemainingRets rets, Integers slots, int64_t rows_per_line, int64_t present,
                int64_t flags, int64_t activation) {
  Index sizes[6];
  if (ffi::Error error = MergeAxes(x, slots, sizes); error.failure()) return error;
  if (rows_per_line < 1 || sizes[1] % rows_per_line) {
    return ffi::Error::InvalidArgument("normjax: rows_per_line must divide the rows");
  }
  sizes[1] /= rows_per_line, sizes[2] *= rows_per_line;
  NormCall call{};
  const NormShape& s = call.shape = {sizes[0], sizes[1], sizes[2], sizes[3], sizes[4], sizes[5]};
  call.center = flags & 1;
  call.unit_length = flags & 2;
  call.constant_moments = flags & 4;
  call.elementwise = flags & 8;
  call.parameters_per_sample = flags & 16;
  call.epsilon_per_set = flags & 32;
  call.rounds = flags & 64;
  call.gate_first = flags & 128;
  call.as_written = flags & 256;
  call.activation = static_cast<Activation>(activation);
  call.x = x.untyped_data();
  call.y_type = call.x_type = *TypeOf(x.element_type());

  const ffi::DataType stored = x.element_type(), wide = stored == ffi::F64 ? ffi::F64 : ffi::F32;
  const Index elements = x.element_count(), sets = s.samples * s.groups;
  const Index each = !call.elementwise ? s.outer * s.groups * s.inner
                     : s.length > 1    ? s.length
                                       : s.rows;
  const Index parameters = each * (call.parameters_per_sample ? s.samples : 1);
  Buffers buffers(args, rets, present);
  buffers.Require(activation >= 0 && activation <= int(Activation::kJaxRelu), "activation",
                  "is unknown");
  buffers.Require(!call.elementwise || each == s.rows * s.outer * s.inner * s.length, "x",
                  "must have one reduced axis for elementwise parameters");
  call.epsilon = buffers.In("epsilon", wide, call.epsilon_per_set ? sets : 1);
  buffers.Require(call.epsilon, "epsilon", "is missing");
  call.scale = buffers.In("scale", wide, parameters);
  call.bias = buffers.In("bias", wide, parameters);
  ReadMask(buffers, call);
  for (auto& moment : call.moments) moment = buffers.In("moments", wide, sets);
  buffers.RequireAllOrNone(call.moments, "moments");

  const auto y_data = [&](const char* name) -> void* {
    const auto y = buffers.Next(name, !kBackward);
    if (!y) return nullptr;
    const ffi::DataType type = y->element_type();
    const bool converts =
        TypeOf(type) && wide == ffi::F32 && type != ffi::F64 && (type == wide || stored == wide);
    if (converts) call.y_type = *TypeOf(type);
    return buffers.Data(name, y, converts ? type : stored, elements);
  };
  if (kBackward) {
    call.dy = y_data("dy");
    buffers.Require(call.dy, "dy", "is missing");
    call.dtotal = buffers.In("dtotal", stored, elements);
    for (auto& sum : call.sums) sum = buffers.In("sums", wide, sets);
    call.dx = buffers.Out("dx", stored, elements);
    call.dscale = buffers.Out("dscale", wide, parameters);
    call.dbias = buffers.Out("dbias", wide, parameters);
    for (auto& sum : call.sums_out) sum = buffers.Out("sums", wide, sets);
    buffers.RequireAllOrNone(call.sums, "sums");
    buffers.RequireAllOrNone(call.sums_out, "sums");
  } else {
    call.residual = buffers.In("residual", stored, elements);
    call.y = y_data("y");
    call.total = buffers.Out("total", stored, elements);
    buffers.Require(!call.total == !call.residual, "residual and total", "come together");
    for (auto& moment : call.moments_out) moment = buffers.Out("moments", wide, sets);
    buffers.RequireAllOrNone(call.moments_out, "moments");
  }
  ReadStreams(buffers, call, stored, elements);
  ReadInputBias(buffers, call, wide, parameters);
  if (ffi::Error error = buffers.Finish(); error.failure()) return error;
  return Run(chosen->norm, call, pool);
}

// `window` is the elements before and after the centre, along height and then width.
template <bool kBackward>
ffi::Error Response(ffi::ThreadPool pool, ffi::AnyBuffer x, ffi::RemainingArgs args,
                    ffi::RemainingRets rets, Integers slots, Integers window, double coefficient,
                    double beta, double kappa) {
  Index sizes[4];
  if (ffi::Error error = MergeAxes(x, slots, sizes); error.failure()) return error;
  if (window.size() != 4 || (window[0] | window[1] | window[2] | window[3]) < 0) {
    return ffi::Error::InvalidArgument("normjax: window must be 4 numbers of at least 0");
  }
  Buffers buffers(args, rets, kBackward ? 3 : 2);
  const ResponseCall call{sizes[0],
                          sizes[1],
                          sizes[2],
                          sizes[3],
                          {window[0], window[2]},
                          {window[1], window[3]},
                          *TypeOf(x.element_type()),
                          coefficient,
                          beta,
                          kappa,
                          x.untyped_data(),
                          buffers.In("dy", x.element_type(), x.element_count()),
                          buffers.Out("the result", x.element_type(), x.element_count())};
  if (ffi::Error error = buffers.Finish(); error.failure()) return error;
  return Run(chosen->response, call, pool);
}

auto Binding() {
  return ffi::Ffi::Bind()
      .Ctx<ffi::ThreadPool>()
      .Arg<ffi::AnyBuffer>()
      .RemainingArgs()
      .RemainingRets()
      .Attr<Integers>("slots");
}

auto NormBinding() {
  return Binding()
      .Attr<int64_t>("rows_per_line")
      .Attr<int64_t>("present")
      .Attr<int64_t>("flags")
      .Attr<int64_t>("activation");
}

auto ResponseBinding() {
  return Binding()
      .Attr<Integers>("window")
      .Attr<double>("coefficient")
      .Attr<double>("beta")
      .Attr<double>("kappa");
}

}  // namespace

#pragma GCC visibility push(default)
XLA_FFI_DEFINE_HANDLER_SYMBOL(normjax_cpu_forward, Norm<false>, NormBinding());
XLA_FFI_DEFINE_HANDLER_SYMBOL(normjax_cpu_backward, Norm<true>, NormBinding());
XLA_FFI_DEFINE_HANDLER_SYMBOL(normjax_cpu_response_forward, Response<false>, ResponseBinding());
XLA_FFI_DEFINE_HANDLER_SYMBOL(normjax_cpu_response_backward, Response<true>, ResponseBinding());
#pragma GCC visibility pop

// The name of the index-th best variant that this machine can run, or null past the last.
NORMJAX_EXPORT const char* normjax_cpu_variant(int index) {
  for (const Variant* variant = Variants(); variant->name; ++variant) {
    if (variant->runs && index-- == 0) return variant->name;
  }
  return nullptr;
}

// Not to be called while a kernel runs.
NORMJAX_EXPORT void normjax_cpu_select(const char* name) {
  for (const Variant* variant = Variants(); variant->name; ++variant) {
    if (variant->runs && std::strcmp(variant->name, name) == 0) chosen = variant->kernels;
  }
}

}  // namespace normjax

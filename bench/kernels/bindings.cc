// The kernels as the Python module attnd_bench, which takes tensors through DLPack.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <bit>
#include <stdexcept>
#include <string>

#include "kernels/cpu/kernels.h"
#include "kernels/pages.h"
#include "kernels/reference/attention.h"
#include "kernels/reference/gated_delta.h"
#include "kernels/reference/softmax.h"

#ifdef ATTND_CUDA
#include "kernels/cuda/kernels.h"
#endif

namespace attnd {
namespace {

namespace nb = nanobind;
using nb::literals::operator""_a;

using Tensor = nb::ndarray<>;
using MaybeTensor = std::optional<Tensor>;
using Doubles = nb::ndarray<double, nb::c_contig, nb::device::cpu>;

void Check(const absl::Status& status) {
  if (!status.ok()) throw std::runtime_error(std::string(status.message()));
}

DType DTypeOf(const Tensor& tensor) {
  using enum nb::dlpack::dtype_code;
  const auto is = [&](nb::dlpack::dtype_code code, uint8_t bits) {
    return tensor.dtype() == nb::dlpack::dtype{static_cast<uint8_t>(code), bits, 1};
  };
  if (is(Float, 32)) return DType::kFloat32;
  if (is(Float, 16)) return DType::kFloat16;
  if (is(Bfloat, 16)) return DType::kBFloat16;
  if (is(UInt, 8)) return DType::kBool;
  if (is(Int, 8)) return DType::kCodes;
  throw nb::type_error(
      "a tensor must be float32, float16, bfloat16, bits in uint8, or codes in int8");
}

int32_t Extent(const Tensor& tensor, size_t axis) {
  if (axis >= tensor.ndim()) throw nb::value_error("a tensor has too few axes");
  return static_cast<int32_t>(tensor.shape(axis));
}

// 0 along an axis that is broadcast.
int64_t Stride(const Tensor& tensor, size_t axis) {
  return Extent(tensor, axis) > 1 ? tensor.stride(axis) : 0;
}

std::span<double> SpanOf(const Doubles& tensor, int64_t size) {
  if (std::cmp_not_equal(tensor.size(), size)) throw nb::value_error("a result has the wrong size");
  return {tensor.data(), tensor.size()};
}

// A problem's arguments by name. Holding them keeps its tensors alive.
struct Arguments {
  template <typename T>
  T Get(const char* name) const {
    return nb::cast<T>(all[name]);
  }

  // Of `tensor[first]`, or null for None.
  template <typename T>
  T* Address(const char* name, int64_t first = 0) const {
    const auto tensor = Get<MaybeTensor>(name);
    if (!tensor) return nullptr;
    return reinterpret_cast<T*>(static_cast<std::byte*>(tensor->data()) +
                                first * tensor->stride(0) * tensor->itemsize());
  }

  template <typename Void = const void>
  TensorView<Void> View(const char* name) const {
    const auto tensor = Get<Tensor>(name);
    const TensorView<Void> view = {tensor.data(), Extent(tensor, 0), Extent(tensor, 1),
                                   Extent(tensor, 2), DTypeOf(tensor)};
    const int64_t pitch = HeadPitch(view.dtype, view.size);
    for (const auto& [axis, stride] : {std::pair{0, view.heads * pitch}, {1, pitch}, {2, 1}}) {
      if (Extent(tensor, axis) <= 1 || tensor.stride(axis) == stride) continue;
      throw nb::value_error("a tensor must be dense, with each head padded to 16 bytes");
    }
    return view;
  }

  // From a [batch, heads, rows, columns] tensor and its columns, which may be bits of a uint8.
  Mask GetMask() const {
    if (all["mask"].is_none()) return {};
    const auto given = Get<std::pair<Tensor, int64_t>>("mask");
    const Tensor& mask = given.first;
    const int64_t columns = given.second;
    const bool bits = DTypeOf(mask) == DType::kBool;
    const auto stride = [&](size_t axis) { return (bits ? 8 : 1) * Stride(mask, axis); };
    const int64_t step = bits ? 1 : stride(3);
    return {mask.data(), DTypeOf(mask), Extent(mask, 0), Extent(mask, 1),
            stride(0),   stride(1),     stride(2),       columns > 1 ? step : 0};
  }

  Gate GetGate(const char* name, int32_t row) const {
    const auto gate = Get<MaybeTensor>(name);
    if (!gate) return {};
    return {Address<const void>(name, row), DTypeOf(*gate), static_cast<int32_t>(gate->stride(0)),
            static_cast<int32_t>(Stride(*gate, 1))};
  }

  nb::dict all;
};

// Sequences lie end to end. With a pool, each has a table in `pages`, and k and v have no rows.
struct Attention : Arguments {
  explicit Attention(nb::dict arguments) : Arguments{std::move(arguments)} {
    using Int = std::optional<int32_t>;
    const auto [left, right] = Get<std::pair<Int, Int>>("window");
    AttentionSequence next = {.window_left = left.value_or(kUnbounded),
                              .window_right = Get<bool>("causal") ? 0 : right.value_or(kUnbounded),
                              .scale = Get<float>("scale"),
                              .softcap = Get<float>("softcap"),
                              .max_bias = Get<float>("max_bias"),
                              .alibi_slopes = Address<const float>("alibi_slopes"),
                              .sinks = Address<const float>("sinks"),
                              .mask = GetMask()};
    const auto pool = Get<MaybeTensor>("pool");
    const auto pages = Get<std::vector<Tensor>>("pages");
    const auto kv_lens = Get<std::vector<int32_t>>("kv_lens");
    for (const int32_t q_len : Get<std::vector<int32_t>>("q_lens")) {
      next.q_len = q_len;
      next.kv_len = kv_lens.at(sequences.size());
      next.q_offset = Get<Int>("q_offset").value_or(next.kv_len - q_len);
      if (pool) next.pages = static_cast<const int32_t*>(pages.at(sequences.size()).data());
      sequences.push_back(next);
      next.q_row += q_len;
      if (!pool) next.kv_row += next.kv_len;
      ++next.mask_batch;
    }
    problem = {.q = View("q"),
               .k = View("k"),
               .v = View("v"),
               .values_alias_keys = Get<bool>("values_are_keys"),
               .out = View<void>("out")};
    problem.sequences = Sequences(sequences);
    pages_on_host = Get<std::vector<int32_t>>("pages_on_host");
    problem.pages_on_host = pages_on_host;
    if (pool) problem.pool = {Address<const std::byte>("pool"), pool->nbytes()};
  }

  double Reference(size_t sequence, int32_t query, int32_t head, const Doubles& out) const {
    return reference::AttendRow(problem.ToBatch(), sequences.at(sequence), query, head,
                                SpanOf(out, problem.v.size));
  }

  AttentionProblem problem;
  std::vector<AttentionSequence> sequences;
  std::vector<int32_t> pages_on_host;
};

struct Softmax : Arguments {
  explicit Softmax(nb::dict arguments) : Arguments{std::move(arguments)} {
    const auto strides = [](const Tensor& tensor) {
      return SoftmaxStrides{tensor.stride(0), tensor.stride(1), tensor.stride(2), tensor.stride(3)};
    };
    const auto x = Get<Tensor>("x");
    problem = {.dtype = DTypeOf(x),
               .axis = static_cast<SoftmaxAxis>(Get<uint8_t>("axis")),
               .shape = {Extent(x, 0), Extent(x, 1), Extent(x, 2), Extent(x, 3)},
               .scale = Get<float>("scale"),
               .max_bias = Get<float>("max_bias"),
               .x = x.data(),
               .x_strides = strides(x),
               .out = Address<void>("out"),
               .out_strides = strides(Get<Tensor>("out")),
               .sinks = Address<const float>("sinks"),
               .mask = GetMask()};
  }

  // `out` is [lines, line length].
  void Reference(const Doubles& out) const {
    const int64_t length = problem.line_length();
    const std::span lines = SpanOf(out, problem.line_count() * length);
    for (uint32_t line = 0; line < problem.line_count(); ++line) {
      reference::SoftmaxLine(problem, line, lines.subspan(line * length, length));
    }
  }

  SoftmaxProblem problem;
};

// Sequences lie end to end, in the bits of the token mask too.
struct GatedDelta : Arguments {
  explicit GatedDelta(nb::dict arguments) : Arguments{std::move(arguments)} {
    int32_t row = 0;
    for (const int32_t length : Get<std::vector<int32_t>>("lens")) {
      const int64_t index = std::ssize(sequences);
      sequences.push_back({.row = row,
                           .length = length,
                           .scale = Get<float>("scale"),
                           .l2norm = Get<bool>("l2norm"),
                           .delta = Get<bool>("delta"),
                           .g = GetGate("g", row),
                           .beta = GetGate("beta", row),
                           .token_mask = Address<const uint8_t>("token_mask"),
                           .first_mask_bit = row,
                           .initial_state = Address<const float>("initial_state", index),
                           .final_state = Address<float>("states", index)});
      row += length;
    }
    const auto g = Get<MaybeTensor>("g");
    problem = {View("q"), View("k"), View("v"), View<void>("out"), g && g->ndim() == 3};
    problem.sequences = Sequences(sequences);
  }

  void Reference(size_t index, int32_t head, int32_t first_column, int32_t columns,
                 const Doubles& out, const Doubles& state) const {
    const GatedDeltaSequence& sequence = sequences.at(index);
    reference::GatedDeltaHead(problem.ToBatch(), sequence, head, {first_column, columns},
                              SpanOf(out, int64_t{sequence.length} * columns),
                              SpanOf(state, int64_t{problem.k.size} * columns));
  }

  GatedDeltaProblem problem;
  std::vector<GatedDeltaSequence> sequences;
};

struct Device {
  explicit Device(int threads) : pool(threads), kernels(cpu::MakeKernels(pool)) {}

  // The kernels take the GPU to have no more than is given here.
  void UseGpu([[maybe_unused]] int ordinal, [[maybe_unused]] int shared_bytes,
              [[maybe_unused]] int cluster_blocks, [[maybe_unused]] int capability) {
#ifdef ATTND_CUDA
    absl::StatusOr<cuda::Gpu> gpu = cuda::SelectGpu(ordinal);
    Check(gpu.status());
    gpu->shared_bytes = std::min(gpu->shared_bytes, shared_bytes);
    gpu->cluster_blocks = std::min(gpu->cluster_blocks, cluster_blocks);
    gpu->capability = std::min(gpu->capability, capability);
    kernels = cuda::MakeKernels(*gpu);
#else
    throw std::runtime_error("this module was built without CUDA");
#endif
  }

  template <typename Operation>
  KernelPlan Plan(const Operation& operation) const {
    absl::StatusOr<KernelPlan> plan = kernels->Plan(operation.problem);
    Check(plan.status());
    return *std::move(plan);
  }

  cpu::ThreadPool pool;
  std::unique_ptr<const Kernels> kernels;
};

void Run(KernelPlan& plan, const Tensor& workspace, uintptr_t stream) {
  Check(plan.Run({static_cast<std::byte*>(workspace.data()), workspace.nbytes()},
                 std::bit_cast<StreamHandle>(stream)));
}

// After Run, in the same workspace.
void LaunchAgain(const KernelPlan& plan, const Tensor& workspace, uintptr_t stream) {
  for (const KernelPlan::Launch& launch : plan.launches) {
    Check(
        launch.run(static_cast<std::byte*>(workspace.data()), std::bit_cast<StreamHandle>(stream)));
  }
}

template <typename Operation>
void DefineProblem(nb::module_& module, const char* name, nb::class_<Device>& device) {
  nb::class_<Operation>(module, name)
      .def(nb::init<nb::dict>())
      .def("reference", &Operation::Reference, nb::call_guard<nb::gil_scoped_release>());
  device.def("plan", &Device::Plan<Operation>, nb::keep_alive<0, 1>(), nb::keep_alive<0, 2>());
}

void Define(nb::module_& module) {
  module.attr("PAGE_TOKENS") = kPageTokens;
  module.attr("POOL_UNIT") = kPoolUnit;
  module.attr("ROW_ALIGNMENT") = kRowAlignment;
  nb::class_<KernelPlan>(module, "Plan")
      .def_ro("kernels", &KernelPlan::kernels)
      .def_ro("workspace_bytes", &KernelPlan::workspace_bytes)
      .def("run", &Run)
      .def("launch_again", &LaunchAgain);
  nb::class_<Device> device(module, "Device");
  device.def(nb::init<int>())
      .def("use_gpu", &Device::UseGpu, "ordinal"_a, "shared_bytes"_a = INT32_MAX,
           "cluster_blocks"_a = INT32_MAX, "capability"_a = INT32_MAX);
  DefineProblem<Attention>(module, "Attention", device);
  DefineProblem<Softmax>(module, "Softmax", device);
  DefineProblem<GatedDelta>(module, "GatedDelta", device);
}

}  // namespace
}  // namespace attnd

NB_MODULE(attnd_bench, module) { attnd::Define(module); }  // NOLINT: the macro's own code

#include "tests/support/checks.h"

#include <algorithm>
#include <cmath>
#include <future>
#include <initializer_list>
#include <thread>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "tests/support/oracle.h"

namespace attnd::testing {
namespace {

using ::testing::AssertionFailure;
using ::testing::AssertionResult;
using ::testing::AssertionSuccess;

// What some of the heads of a reply add up to.
struct Tally {
  double squared_error = 0;
  double squared_reference = 0;
  double elements = 0;
  // The first element that is wrong by itself.
  std::string fault;
};

// The promise leaves out results that underflow, which are off by up to this much.
double UnderflowError(v1::DType dtype) { return dtype == v1::DTYPE_FLOAT16 ? 0x1p-25 : 0x1p-126; }

AssertionResult KeepsPromise(const Tally& total, v1::DType dtype, double tolerance) {
  const double error = std::sqrt(total.squared_error);
  const double norm = std::sqrt(total.squared_reference);
  if (error <= std::max(tolerance * norm, std::sqrt(total.elements) * UnderflowError(dtype))) {
    return AssertionSuccess();
  }
  return AssertionFailure() << "relative error " << error / norm << " over " << total.elements
                            << " elements, but " << tolerance << " is promised";
}

// Each element may be off in proportion to its own size plus `scale`.
AssertionResult Compare(const char* name, const v1::Tensor& result,
                        const std::vector<double>& expected, double tolerance, double scale) {
  const std::vector<float> values = Floats(result);
  if (values.size() != expected.size()) return AssertionFailure() << name << " has the wrong size";
  Tally total;
  for (size_t i = 0; i < values.size(); ++i) {
    const double error = std::abs(values[i] - expected[i]);
    const double slack =
        3 * tolerance * (std::abs(expected[i]) + scale) + UnderflowError(result.dtype());
    if (std::isnan(error) || error > (expected[i] == 0 ? 0 : slack)) {
      return AssertionFailure() << "element " << i << " of " << name << " ["
                                << absl::StrJoin(result.shape(), ", ") << "] is " << values[i]
                                << " for " << expected[i];
    }
    total.squared_error += error * error;
    total.squared_reference += expected[i] * expected[i];
    total.elements += expected[i] != 0 ? 1 : 0;
  }
  return KeepsPromise(total, result.dtype(), tolerance) << " (" << name << ")";
}

template <typename Reply>
AssertionResult SameTensors(
    const absl::StatusOr<Reply>& a, const absl::StatusOr<Reply>& b,
    std::initializer_list<std::pair<const char*, const v1::Tensor& (Reply::*)() const>> tensors) {
  if (!a.ok()) return AssertionFailure() << a.status();
  if (!b.ok()) return AssertionFailure() << b.status();
  for (const auto& [name, tensor] : tensors) {
    if ((*a.*tensor)().data() != (*b.*tensor)().data())
      return AssertionFailure() << name << " differs";
  }
  return AssertionSuccess();
}

class Comparison {
 public:
  Comparison(const Request& request, const v1::AttentionReply& reply)
      : oracle_(request),
        axes_(reply.out(), request.layout()),
        out_(Floats(reply.out())),
        lse_(reply.has_lse() ? Floats(reply.lse()) : std::vector<float>()),
        tolerance_(Tolerance(request.q().dtype())) {}

  int64_t heads() const { return axes_.rows() * axes_.heads; }

  Tally Compare(int64_t first, int64_t step) const {
    Tally tally;
    std::vector<double> want(axes_.size);
    for (int64_t i = first; i < heads() && tally.fault.empty(); i += step) {
      const int64_t row = i / axes_.heads;
      const auto head = static_cast<int32_t>(i % axes_.heads);
      const auto check = [&](const char* what, double got, double expected, double slack) {
        if (got == expected || (std::isfinite(expected) &&
                                std::abs(got - expected) <= slack * (1 + std::abs(expected))))
          return;
        if (!tally.fault.empty()) return;
        tally.fault =
            absl::StrCat(what, " of batch ", row / axes_.length, ", token ", row % axes_.length,
                         ", head ", head, " has ", got, " for ", expected);
      };
      const int64_t index = axes_.HeadIndex(row, head);
      const double lse = oracle_.Attend(row, head, want);
      if (!lse_.empty()) check("lse", lse_[index], lse, tolerance_);
      const bool empty = std::ranges::all_of(want, [](double x) { return x == 0; });
      for (int64_t d = 0; d < axes_.size; ++d) {
        const double got = out_[index * axes_.size + d];
        check("out", got, want[d], empty ? 0 : 3 * tolerance_);
        tally.squared_error += (got - want[d]) * (got - want[d]);
        tally.squared_reference += want[d] * want[d];
      }
      if (!empty) tally.elements += static_cast<double>(axes_.size);
    }
    return tally;
  }

 private:
  Oracle oracle_;
  Axes axes_;
  std::vector<float> out_;
  std::vector<float> lse_;
  double tolerance_;
};

AssertionResult HasForm(const char* name, const v1::Tensor& tensor, v1::DType dtype, Shape shape) {
  if (tensor.dtype() == dtype && Shape(tensor.shape()) == shape) return AssertionSuccess();
  return AssertionFailure() << name << " is " << v1::DType_Name(tensor.dtype()) << " ["
                            << absl::StrJoin(tensor.shape(), ", ") << "], not "
                            << v1::DType_Name(dtype) << " [" << absl::StrJoin(shape, ", ") << "]";
}

AssertionResult HasRightForm(const Request& request, const v1::AttentionReply& reply) {
  std::vector<int64_t> shape(request.q().shape().begin(), request.q().shape().end() - 1);
  if (reply.has_lse() != request.return_lse()) {
    return AssertionFailure() << "lse must come if and only if it was asked for";
  }
  if (reply.has_lse()) {
    if (AssertionResult lse = HasForm("lse", reply.lse(), v1::DTYPE_FLOAT32, shape); !lse)
      return lse;
  }
  shape.push_back(*request.v().shape().rbegin());
  return HasForm("out", reply.out(), request.q().dtype(), shape);
}

// Whether `word` is in `text` other than as part of a longer name or number.
bool HasWord(const std::string& text, const std::string& word) {
  const auto joins = [](char a, char b) {
    return (absl::ascii_isalnum(a) || a == '_') && (absl::ascii_isalnum(b) || b == '_');
  };
  for (size_t at = text.find(word); at != std::string::npos; at = text.find(word, at + 1)) {
    if (at > 0 && joins(text[at - 1], word.front())) continue;
    if (!joins(word.back(), text[at + word.size()])) return true;
  }
  return false;
}

}  // namespace

double Tolerance(v1::DType dtype) {
  if (dtype == v1::DTYPE_FLOAT32) return 1e-5;
  return dtype == v1::DTYPE_FLOAT16 ? 1e-3 : 5e-3;
}

AssertionResult MatchesReference(const Request& request, const Answer& answer, int64_t step) {
  if (!answer.ok()) return AssertionFailure() << answer.status();
  if (AssertionResult form = HasRightForm(request, *answer); !form) return form;

  const Comparison comparison(request, *answer);
  const int64_t threads = std::clamp<int64_t>(std::thread::hardware_concurrency(), 1, 16);
  std::vector<std::future<Tally>> parts;
  for (int64_t i = 0; i < threads && i * step < comparison.heads(); ++i) {
    parts.push_back(std::async(std::launch::async, &Comparison::Compare, &comparison, i * step,
                               threads * step));
  }
  Tally total;
  for (std::future<Tally>& future : parts) {
    const Tally part = future.get();
    if (!part.fault.empty()) return AssertionFailure() << part.fault;
    total.squared_error += part.squared_error;
    total.squared_reference += part.squared_reference;
    total.elements += part.elements;
  }
  return KeepsPromise(total, request.q().dtype(), Tolerance(request.q().dtype()));
}

AssertionResult MatchesReference(const v1::SoftmaxRequest& request, const SoftmaxAnswer& answer) {
  if (!answer.ok()) return AssertionFailure() << answer.status();
  const v1::Tensor& x = request.x();
  if (AssertionResult form = HasForm("out", answer->out(), x.dtype(), x.shape()); !form)
    return form;
  return Compare("out", answer->out(), ExpectedOut(request), Tolerance(x.dtype()), /*scale=*/0);
}

AssertionResult MatchesReference(const v1::GatedDeltaRequest& request,
                                 const GatedDeltaAnswer& answer) {
  if (!answer.ok()) return AssertionFailure() << answer.status();
  const v1::DType dtype = request.q().dtype();
  const GatedDeltaResult expected = ExpectedResult(request);
  AssertionResult right = HasForm("out", answer->out(), dtype, expected.out_shape);
  if (right) right = HasForm("state", answer->state(), v1::DTYPE_FLOAT32, expected.state_shape);
  if (right) right = IsCloseTo("out", answer->out(), expected.out, dtype);
  return right ? IsCloseTo("state", answer->state(), expected.state, dtype) : right;
}

AssertionResult IsCloseTo(const char* name, const v1::Tensor& result,
                          const std::vector<double>& expected, v1::DType dtype) {
  // An element is a sum whose terms may cancel, so its error goes with the largest ones.
  double largest = 0;
  for (const double value : expected) largest = std::max(largest, std::abs(value));
  return Compare(name, result, expected, 2 * Tolerance(dtype), largest);
}

AssertionResult SameBits(const Answer& a, const Answer& b) {
  return SameTensors(a, b, {{"out", &v1::AttentionReply::out}, {"lse", &v1::AttentionReply::lse}});
}

AssertionResult SameBits(const SoftmaxAnswer& a, const SoftmaxAnswer& b) {
  return SameTensors(a, b, {{"out", &v1::SoftmaxReply::out}});
}

AssertionResult SameBits(const GatedDeltaAnswer& a, const GatedDeltaAnswer& b) {
  return SameTensors(a, b,
                     {{"out", &v1::GatedDeltaReply::out}, {"state", &v1::GatedDeltaReply::state}});
}

AssertionResult FailsWith(const absl::Status& status, absl::StatusCode code,
                          const std::vector<std::string>& words) {
  if (status.code() != code) return AssertionFailure() << "expected " << code << ", got " << status;
  for (const std::string& word : words) {
    if (!HasWord(std::string(status.message()), word)) {
      return AssertionFailure() << "\"" << word << "\" is not in " << status;
    }
  }
  return AssertionSuccess();
}

}  // namespace attnd::testing

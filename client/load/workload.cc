#include "client/load/workload.h"

#include <algorithm>
#include <cmath>
#include <initializer_list>
#include <set>

#include "absl/status/status_macros.h"
#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/strip.h"
#include "client/load/presets.h"
#include "google/protobuf/json/json.h"
#include "kernels/attention.h"
#include "kernels/gated_delta.h"
#include "server/base/errors.h"

namespace attnd::load {
namespace {

constexpr int32_t kFormatVersion = 1;
constexpr int kMaxKinds = 64;
constexpr int32_t kMaxLength = 1 << 24;
// The server's default limit on a request.
constexpr double kMaxRequestBytes = 2.0 * (1 << 30);
// Each cache has a thread.
constexpr int32_t kMaxCaches = 1024;

std::string Quoted(std::string_view text) {
  return absl::StrCat("\"", absl::Utf8SafeCEscape(text), "\"");
}

absl::Status CheckChoice(std::string_view key, std::string_view value,
                         std::initializer_list<std::string_view> choices) {
  if (std::ranges::find(choices, value) != choices.end()) return absl::OkStatus();
  return Invalid(key, " is ", Quoted(value), ", but must be one of ", absl::StrJoin(choices, ", "));
}

absl::Status CheckRange(std::string_view key, int32_t value, int32_t min, int32_t max) {
  if (min <= value && value <= max) return absl::OkStatus();
  return Invalid(key, " is ", value, ", but must be from ", min, " to ", max);
}

absl::Status CheckPositive(std::string_view key, double value) {
  if (std::isfinite(value) && value > 0) return absl::OkStatus();
  return Invalid(key, " is ", value, ", but must be a positive number");
}

absl::Status CompleteLengths(Lengths& lengths) {
  const bool ranged =
      lengths.has_min() || lengths.has_max() || lengths.has_median() || lengths.has_sigma();
  if (ranged ? !lengths.choices().empty() || !lengths.has_min() || !lengths.has_max()
             : lengths.choices().empty()) {
    return Invalid("lengths needs either choices, or min and max");
  }
  for (const int32_t choice : lengths.choices()) {
    ABSL_RETURN_IF_ERROR(CheckRange("lengths.choices", choice, 1, kMaxLength));
  }
  if (!ranged) return absl::OkStatus();
  ABSL_RETURN_IF_ERROR(CheckRange("lengths.min", lengths.min(), 1, kMaxLength));
  ABSL_RETURN_IF_ERROR(CheckRange("lengths.max", lengths.max(), lengths.min(), kMaxLength));
  if (!lengths.has_median()) {
    return lengths.has_sigma() ? Invalid("lengths.sigma needs a median") : absl::OkStatus();
  }
  if (!lengths.has_sigma()) lengths.set_sigma(0.8);
  ABSL_RETURN_IF_ERROR(CheckPositive("lengths.sigma", lengths.sigma()));
  return CheckRange("lengths.median", lengths.median(), lengths.min(), lengths.max());
}

// The fields that `operation` uses, at their defaults.
Kind DefaultsFor(const std::string& operation, int32_t heads, int32_t caches) {
  Kind kind;
  kind.set_name(operation);
  kind.set_weight(1);
  kind.set_operation(operation);
  kind.set_dtype("bfloat16");
  kind.set_heads(heads);
  const bool is_cached = operation == "decode" || operation == "chat";
  is_cached ? kind.set_caches(std::min(caches, kMaxCaches)) : kind.set_sequences(1);
  if (operation == "chat") {
    kind.set_users(64);
    kind.set_fill(0);
    kind.set_prompts(4);
    kind.set_prompt_length(1024);
    kind.set_turn_steps(32);
  }
  if (operation == "softmax") {
    kind.set_rows(1);
  } else {
    kind.set_kv_heads(heads);
    kind.set_head_size(64);
  }
  if (operation == "attention") kind.set_causal(false);
  if (operation == "attention" || operation == "softmax") kind.set_mask("none");
  return kind;
}

absl::Status CheckAllUsed(const Kind& given, const Kind& defaults) {
  std::vector<const google::protobuf::FieldDescriptor*> fields;
  Kind::GetReflection()->ListFields(given, &fields);
  for (const auto* field : fields) {
    const bool is_extent = field->real_containing_oneof() != nullptr;
    if (!is_extent && !Kind::GetReflection()->HasField(defaults, field)) {
      return Invalid(field->name(), " does not apply to ", defaults.operation());
    }
  }
  return absl::OkStatus();
}

// For decode and chat, the request that fills a cache.
double LargestRequestBytes(const Kind& kind) {
  const double element = kind.dtype() == "float32" ? 4 : 2;
  const double length = std::max(LongestLength(kind), kind.prompt_length());
  const double sequences = std::max(1, kind.sequences());
  const double mask_rows = kind.has_rows() ? kind.rows() : length;
  double mask = 0;
  if (kind.mask() == "random") mask = mask_rows * std::ceil(length / 8);
  if (kind.mask() == "bias") mask = mask_rows * length * element;
  double row = static_cast<double>(kind.heads()) * kind.rows();
  if (!kind.has_rows()) {
    row = ((kind.has_caches() ? 0 : kind.heads()) + 2.0 * kind.kv_heads()) * kind.head_size();
  }
  return sequences * (length * row * element + mask);
}

absl::Status CheckChat(const Kind& kind) {
  ABSL_RETURN_IF_ERROR(CheckRange("users", kind.users(), 1, kMaxUsers));
  ABSL_RETURN_IF_ERROR(CheckRange("prompts", kind.prompts(), 1, 1024));
  ABSL_RETURN_IF_ERROR(CheckRange("prompt_length", kind.prompt_length(), 1, 1 << 22));
  ABSL_RETURN_IF_ERROR(CheckRange("turn_steps", kind.turn_steps(), 1, 1 << 20));
  return kind.fill() == 0 ? absl::OkStatus() : CheckPositive("fill", kind.fill());
}

absl::Status CheckValues(Kind& kind) {
  const auto is_control = [](char c) { return absl::ascii_iscntrl(c); };
  if (kind.name().empty() || kind.name().size() > 40 ||
      std::ranges::any_of(kind.name(), is_control)) {
    return Invalid("name is ", Quoted(kind.name()),
                   ", but must have 1 to 40 bytes and no control characters");
  }
  ABSL_RETURN_IF_ERROR(CheckPositive("weight", kind.weight()));
  ABSL_RETURN_IF_ERROR(CheckChoice("dtype", kind.dtype(), {"float32", "float16", "bfloat16"}));
  if (kind.extent_case() == Kind::EXTENT_NOT_SET) return Invalid("length or lengths is needed");
  ABSL_RETURN_IF_ERROR(kind.has_lengths() ? CompleteLengths(*kind.mutable_lengths())
                                          : CheckRange("length", kind.length(), 1, kMaxLength));
  ABSL_RETURN_IF_ERROR(CheckRange("heads", kind.heads(), 1, 1 << 16));
  const auto check_count = [](std::string_view key, bool applies, int32_t value, int32_t max) {
    return applies ? CheckRange(key, value, 1, max) : absl::OkStatus();
  };
  ABSL_RETURN_IF_ERROR(check_count("sequences", kind.has_sequences(), kind.sequences(), 1 << 16));
  ABSL_RETURN_IF_ERROR(check_count("caches", kind.has_caches(), kind.caches(), kMaxCaches));
  ABSL_RETURN_IF_ERROR(check_count("rows", kind.has_rows(), kind.rows(), kMaxLength));
  if (kind.operation() == "chat") {
    ABSL_RETURN_IF_ERROR(CheckChat(kind));
  }
  if (kind.has_mask()) {
    ABSL_RETURN_IF_ERROR(CheckChoice("mask", kind.mask(), {"none", "keys", "random", "bias"}));
  }
  if (kind.has_head_size()) {
    const int32_t max = kind.operation() == "gated_delta" ? kMaxGatedDeltaSize : kMaxHeadSize;
    ABSL_RETURN_IF_ERROR(CheckRange("head_size", kind.head_size(), 1, max));
    if (kind.kv_heads() < 1 || kind.heads() % kind.kv_heads() != 0) {
      return Invalid("kv_heads is ", kind.kv_heads(), ", but must divide heads, ", kind.heads());
    }
  }
  if (const double bytes = LargestRequestBytes(kind); bytes > kMaxRequestBytes) {
    return Invalid("a request could have ", bytes / (1 << 30), " GiB, but the most is 2 GiB");
  }
  return absl::OkStatus();
}

// Lays `over` on `kind`. A distribution is replaced whole, where protobuf would merge two.
void Overlay(Kind& kind, const Kind& over) {
  if (over.extent_case() != Kind::EXTENT_NOT_SET) kind.clear_extent();
  kind.MergeFrom(over);
}

absl::StatusOr<Kind> CompleteKind(const Kind& written, int32_t caches) {
  Kind given;
  if (written.has_preset()) {
    ABSL_ASSIGN_OR_RETURN(const Workload preset, FindPreset(written.preset()));
    if (preset.requests_size() != 1) {
      return Invalid("preset ", written.preset(), " has several kinds of request; name each");
    }
    given = preset.requests(0);
  }
  Overlay(given, written);
  given.clear_preset();
  const std::string operation = given.has_operation() ? given.operation() : "attention";
  ABSL_RETURN_IF_ERROR(CheckChoice("operation", operation,
                                   {"attention", "decode", "chat", "softmax", "gated_delta"}));
  Kind kind = DefaultsFor(operation, given.has_heads() ? given.heads() : 1, caches);
  ABSL_RETURN_IF_ERROR(CheckAllUsed(given, kind));
  Overlay(kind, given);
  ABSL_RETURN_IF_ERROR(CheckValues(kind));
  return kind;
}

}  // namespace

absl::StatusOr<Workload> ParseWorkload(std::string_view json) {
  if (json.find('\0') != std::string_view::npos) {
    return Invalid("it has zero bytes, as UTF-16 does; save it as UTF-8");
  }
  Workload workload;
  // Windows editors may put a byte-order mark first.
  const absl::Status status = google::protobuf::json::JsonStringToMessage(
      absl::StripPrefix(json, "\xEF\xBB\xBF"), &workload);
  if (status.ok()) return workload;
  std::string message(status.message());
  absl::RemoveExtraAsciiWhitespace(&message);
  std::ranges::replace_if(message, [](char c) { return absl::ascii_iscntrl(c); }, '?');
  return Invalid(message);
}

absl::StatusOr<Workload> FindPreset(std::string_view name) {
  const auto* preset = std::ranges::find(kPresets, name, &Preset::name);
  if (preset == kPresets.end()) {
    const auto add_name = [](std::string* out, const Preset& p) { absl::StrAppend(out, p.name); };
    return Invalid("preset is ", Quoted(name), ", but must be one of ",
                   absl::StrJoin(kPresets, ", ", add_name));
  }
  ABSL_ASSIGN_OR_RETURN(Workload workload,
                        ParseWorkload(absl::StrCat(R"({"requests": [)", preset->requests, "]}")));
  if (workload.requests_size() == 1) workload.mutable_requests(0)->set_name(name);
  return workload;
}

absl::StatusOr<Workload> Complete(const Workload& workload, int32_t caches) {
  if (workload.has_version() && workload.version() != kFormatVersion) {
    return Invalid("version is ", workload.version(), ", but this attnd-load reads version ",
                   kFormatVersion);
  }
  if (workload.requests().empty() || workload.requests_size() > kMaxKinds) {
    return Invalid("requests has ", workload.requests_size(), " entries, but needs 1 to ",
                   kMaxKinds);
  }
  Workload complete;
  complete.set_version(kFormatVersion);
  std::set<std::string> names;
  for (const Kind& written : workload.requests()) {
    absl::StatusOr<Kind> kind = CompleteKind(written, caches);
    if (!kind.ok()) {
      return Invalid("requests[", complete.requests_size(), "]: ", kind.status().message());
    }
    if (!names.insert(kind->name()).second) {
      return Invalid("requests[", complete.requests_size(), "]: name ", Quoted(kind->name()),
                     " is taken; give each kind its own");
    }
    *complete.add_requests() = *std::move(kind);
  }
  return complete;
}

std::string ToJson(const google::protobuf::Message& message) {
  std::string json;
  // Only a malformed well-known type can fail, and these messages have none.
  google::protobuf::json::MessageToJsonString(message, &json,
                                              {.add_whitespace = true,
                                               .always_print_fields_with_no_presence = true,
                                               .preserve_proto_field_names = true})
      .IgnoreError();
  return json;
}

int32_t LongestLength(const Kind& kind) {
  if (kind.has_length()) return kind.length();
  return kind.lengths().has_max() ? kind.lengths().max()
                                  : std::ranges::max(kind.lengths().choices());
}

int32_t DrawLength(const Kind& kind, std::mt19937_64& random) {
  if (kind.has_length()) return kind.length();
  const Lengths& lengths = kind.lengths();
  if (!lengths.choices().empty()) {
    return lengths.choices(std::uniform_int_distribution(0, lengths.choices_size() - 1)(random));
  }
  if (!lengths.has_median()) {
    return std::uniform_int_distribution(lengths.min(), lengths.max())(random);
  }
  const double length =
      std::lognormal_distribution(std::log(lengths.median()), lengths.sigma())(random);
  return static_cast<int32_t>(std::clamp<double>(std::round(length), lengths.min(), lengths.max()));
}

}  // namespace attnd::load

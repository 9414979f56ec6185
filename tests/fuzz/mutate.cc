#include "tests/fuzz/mutate.h"

#include <array>
#include <cstdint>
#include <limits>
#include <string>
#include <vector>

#include "tests/fuzz/fields.h"

namespace attnd::fuzz {
namespace {

using Field = Value::Field;
using Float = std::numeric_limits<float>;

constexpr int kMaxSteps = 12;

int Below(size_t end, Random& random) { return static_cast<int>(random() % end); }

template <typename Choices>
auto Pick(const Choices& choices, Random& random) {
  return choices[Below(std::size(choices), random)];
}

// Mostly small, and otherwise at the edge of a tile, a page, a limit or an integer type.
int64_t AnyInteger(Random& random) {
  const int kind = Below(8, random);
  if (kind < 3) return Below(10, random) - 1;
  if (kind == 3) return Below(600, random);
  const int bits = kind < 6 ? Below(12, random)
                            : Pick(std::array{15, 16, 20, 24, 30, 31, 31, 32, 62, 63}, random);
  const uint64_t edge = (uint64_t{1} << bits) + Below(3, random) - 1;
  return static_cast<int64_t>(Below(8, random) == 0 ? -edge : edge);
}

float AnyReal(Random& random) {
  if (Below(2, random) == 0) return std::uniform_real_distribution(-1.F, 3.F)(random);
  const float magnitude = Pick(std::array{0.F, Float::denorm_min(), Float::min(), 100.F, 1e19F,
                                          Float::max(), Float::infinity(), Float::quiet_NaN()},
                               random);
  return Below(4, random) == 0 ? -magnitude : magnitude;
}

// Either names caches, or spells zeros, infinities, NaNs and extremes in any dtype.
std::string AnyBytes(const Field& field, Random& random) {
  const std::string alphabet =
      field.name() == "ids" ? "00001123x" : std::string("\x00\x01\x3c\x7b\x7c\x7f\x80\xfc\xff", 9);
  std::string bytes(Pick(std::array{1, 1, 2, 2, 3, 4, 8, 24}, random), 0);
  for (char& byte : bytes) byte = Pick(alphabet, random);
  return bytes;
}

void SetAny(const Value& value, Random& random);

// Sets any field of the message, or appends to it.
void Grow(google::protobuf::Message& message, Random& random) {
  const google::protobuf::Descriptor& kind = *message.GetDescriptor();
  if (kind.field_count() == 0) return;
  const Field* field = kind.field(Below(kind.field_count(), random));
  const int end = field->is_repeated() ? message.GetReflection()->FieldSize(message, field) : 0;
  SetAny({&message, field, end}, random);
}

void SetAny(const Value& value, Random& random) {
  if (value.is(Field::CPPTYPE_MESSAGE)) {
    Grow(value.message(), random);
  } else if (value.is(Field::CPPTYPE_STRING)) {
    value.owner->GetReflection()->SetString(value.owner, value.field,
                                            AnyBytes(*value.field, random));
  } else if (value.is(Field::CPPTYPE_FLOAT)) {
    value.SetReal(AnyReal(random));
  } else if (value.is(Field::CPPTYPE_ENUM) || value.is(Field::CPPTYPE_UINT32)) {
    value.SetInteger(Below(6, random));
  } else {
    value.SetInteger(AnyInteger(random));
  }
}

void Remove(const Value& value) {
  const google::protobuf::Reflection& reflection = *value.owner->GetReflection();
  if (!value.field->is_repeated()) return reflection.ClearField(value.owner, value.field);
  for (int i = value.index + 1; i < reflection.FieldSize(*value.owner, value.field); ++i) {
    reflection.SwapElements(value.owner, value.field, i - 1, i);
  }
  reflection.RemoveLast(value.owner, value.field);
}

// A size is valid only if every tensor that has it agrees, so they change together.
void ChangeEverywhere(const std::vector<Value>& values, int64_t old, Random& random) {
  const int64_t replacement = AnyInteger(random);
  for (const Value& value : values) {
    if (value.integer() == old) value.SetInteger(replacement);
  }
}

// And so does a dtype.
void ChangeDTypeEverywhere(const std::vector<Value>& values, Random& random) {
  const auto replacement = static_cast<v1::DType>(1 + Below(3, random));
  for (const Value& value : values) {
    auto* tensor = google::protobuf::DynamicCastMessage<v1::Tensor>(value.owner);
    if (tensor != nullptr && tensor->dtype() != v1::DTYPE_BOOL) tensor->set_dtype(replacement);
  }
}

void MutateOnce(Script& script, Random& random) {
  const std::vector<Value> values = ValuesOf(script);
  if (values.empty()) return Grow(script, random);
  const Value value = Pick(values, random);
  const int kind = Below(16, random);
  if (kind < 9 && value.integer()) {
    ChangeEverywhere(kind < 6 ? values : ValuesOf(*value.owner), *value.integer(), random);
  } else if (kind < 12) {
    SetAny(value, random);
  } else if (kind == 12) {
    Grow(*value.owner, random);
  } else if (kind == 13) {
    Remove(value);
  } else if (kind == 14) {
    ChangeDTypeEverywhere(values, random);
  } else {
    Splice(Script(script), script, random);
  }
}

}  // namespace

void Mutate(Script& script, Random& random) {
  script.clear_valid();
  do {
    MutateOnce(script, random);
  } while (Below(4, random) == 0);
}

void Splice(const Script& donor, Script& script, Random& random) {
  if (donor.steps().empty()) return;
  auto& steps = *script.mutable_steps();
  if (steps.size() >= kMaxSteps) steps.RemoveLast();
  *steps.Add() = Pick(donor.steps(), random);
  for (int i = steps.size() - 1, place = Below(steps.size(), random); i > place; --i) {
    steps.SwapElements(i, i - 1);
  }
}

}  // namespace attnd::fuzz

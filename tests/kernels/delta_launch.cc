#include "tests/kernels/delta_launch.h"

#include <algorithm>

#include "kernels/reference/gated_delta.h"

namespace attnd::testing {
namespace {

using Bytes = DeltaSequence::Bytes;
using Token = DeltaSequence::Token;

void AppendRows(const DeltaSequence& sequence, Bytes Token::* tensor, int gap, Bytes& to) {
  const auto append = [&](const Bytes& row) { to.insert(to.end(), row.begin(), row.end()); };
  for (const Token& token : sequence.tokens) append(token.*tensor);
  for (int i = 0; i < gap; ++i) append(sequence.padding.*tensor);
}

// Kernels read aligned gates by vectors. So half are, and half are aligned only to their elements.
const void* UploadGate(Memory& memory, const DeltaSequence& sequence, Bytes Token::* tensor,
                       DType dtype, int gap) {
  if ((sequence.padding.*tensor).empty()) return nullptr;
  const int64_t skip = ByteCount(dtype, (std::ssize(sequence.tokens) + gap) % 2);
  Bytes bytes(skip, kPoison);
  AppendRows(sequence, tensor, gap, bytes);
  return memory.Upload(bytes) + skip;
}

// It is only as aligned as it has to be.
float* UploadState(Memory& memory, const GatedDeltaShape& shape, std::vector<float> state) {
  if (state.empty()) return nullptr;
  const int skip = shape.value_size % 4 == 0 ? 0 : 1;
  state.insert(state.begin(), skip, kPoisonFloat);
  return memory.Upload(state) + skip;
}

// The bits before and after the sequence's own are set.
void UploadTokenMask(Memory& memory, const DeltaSequence& sequence, GatedDeltaSequence& to) {
  to.first_mask_bit = (to.row + 3) % 19;
  std::vector<uint8_t> bits(ByteCount(DType::kBool, to.first_mask_bit + to.length), 0xff);
  for (int32_t token = 0; token < to.length; ++token) {
    const int64_t bit = to.first_mask_bit + token;
    if (!sequence.tokens[token].live) bits[bit / 8] &= ~(1 << bit % 8);
  }
  to.token_mask = memory.Upload(bits);
}

struct Inputs {
  GatedDeltaBatch batch;
  std::vector<GatedDeltaSequence> sequences;
};

Inputs UploadInputs(Memory& memory, const GatedDeltaShape& shape,
                    std::span<const DeltaSequence> sequences, int gap) {
  const auto upload = [&](Bytes Token::* tensor) {
    Bytes bytes;
    for (const DeltaSequence& sequence : sequences) AppendRows(sequence, tensor, gap, bytes);
    return memory.Upload(bytes);
  };
  Inputs inputs = {
      {.shape = shape, .q = upload(&Token::q), .k = upload(&Token::k), .v = upload(&Token::v)}};
  for (const DeltaSequence& sequence : sequences) {
    GatedDeltaSequence& to = inputs.sequences.emplace_back(sequence.options);
    to.row = inputs.batch.rows;
    to.length = static_cast<int32_t>(sequence.tokens.size());
    to.g.data = UploadGate(memory, sequence, &Token::g, to.g.dtype, gap);
    to.beta.data = UploadGate(memory, sequence, &Token::beta, to.beta.dtype, gap);
    to.initial_state = UploadState(memory, shape, sequence.initial_state);
    if (sequence.masked) UploadTokenMask(memory, sequence, to);
    inputs.batch.rows += to.length + gap;
  }
  return inputs;
}

}  // namespace

std::vector<DeltaResult<float>> RunDelta(const GatedDeltaBackend& backend,
                                         const GatedDeltaShape& shape,
                                         std::span<const DeltaSequence> sequences, int gap) {
  Memory& memory = *backend.memory;
  auto [batch, uploaded] = UploadInputs(memory, shape, sequences, gap);
  const std::vector<float> no_state(shape.state_heads() * shape.state_size(), kPoisonFloat);
  const int64_t row_bytes = ByteCount(shape.dtype, shape.out_heads() * shape.value_pitch());
  Bytes out(batch.rows * row_bytes, kPoison);
  batch.out = memory.Upload(out);
  std::vector<GatedDeltaProblem> problems;
  for (GatedDeltaSequence& sequence : uploaded) {
    sequence.final_state = UploadState(memory, shape, no_state);
    problems.push_back(
        {.q = {batch.q, batch.rows, shape.q_heads, shape.key_size, shape.dtype},
         .k = {batch.k, batch.rows, shape.k_heads, shape.key_size, shape.dtype},
         .v = {batch.v, batch.rows, shape.v_heads, shape.value_size, shape.dtype},
         .out = {batch.out, batch.rows, shape.out_heads(), shape.value_size, shape.dtype},
         .gate_per_channel = shape.gate_per_channel,
         .sequences = {sequence}});
  }
  EXPECT_EQ(OnlyKernel(backend).PlanAndRun(problems), absl::OkStatus());

  if (!out.empty()) memory.Download(batch.out, out);
  std::vector<DeltaResult<float>> results;
  for (const GatedDeltaSequence& sequence : uploaded) {
    DeltaResult<float>& result = results.emplace_back(DeltaResult<float>{.state = no_state});
    memory.Download(sequence.final_state, std::as_writable_bytes(std::span(result.state)));
    const std::span rows = std::span(out).subspan(sequence.row * row_bytes);
    for (int64_t head = 0; head < int64_t{sequence.length} * shape.out_heads(); ++head) {
      for (int32_t c = 0; c < shape.value_size; ++c) {
        result.out.push_back(LoadFloat(shape.dtype, rows.data(), head * shape.value_pitch() + c));
      }
    }
    EXPECT_TRUE(IsPoison(rows.subspan(sequence.length * row_bytes, gap * row_bytes)))
        << "rows of out were written after a sequence of length " << sequence.length;
  }
  memory.Clear();
  return results;
}

std::vector<DeltaResult<double>> ReferenceDelta(const GatedDeltaShape& shape,
                                                std::span<const DeltaSequence> sequences) {
  HostMemory memory;
  const Inputs inputs = UploadInputs(memory, shape, sequences, 0);
  const int64_t heads = shape.out_heads();
  const int64_t size = shape.value_size;
  std::vector<DeltaResult<double>> results;
  results.reserve(sequences.size());
  for (const GatedDeltaSequence& sequence : inputs.sequences) {
    results.push_back({.out = std::vector<double>(sequence.length * heads * size),
                       .state = std::vector<double>(shape.state_heads() * shape.state_size())});
  }
  Threads().ParallelFor(std::ssize(results) * heads, [&](int64_t index) {
    const GatedDeltaSequence& sequence = inputs.sequences[index / heads];
    const auto head = static_cast<int32_t>(index % heads);
    std::vector<double> out(sequence.length * size);
    std::vector<double> state(shape.state_size());
    reference::GatedDeltaHead(inputs.batch, sequence, head, {.count = shape.value_size}, out,
                              state);
    DeltaResult<double>& result = results[index / heads];
    for (int64_t token = 0; token < sequence.length; ++token) {
      std::copy_n(&out[token * size], size, &result.out[(token * heads + head) * size]);
    }
    if (!shape.OwnsState(head)) return;
    std::ranges::copy(state, &result.state[shape.HeadOf(head, shape.state_heads()) * state.size()]);
  });
  return results;
}

}  // namespace attnd::testing

// The description of a gated delta launch that every back end reads.
//
// For each sequence and state head, with a state S[key_size, value_size], token by token:
//   S = exp(g) S;   u = beta (v - S^T k);   S += k u^T;   out = scale S^T q
#ifndef ATTND_KERNELS_GATED_DELTA_H_
#define ATTND_KERNELS_GATED_DELTA_H_

#include <cstdint>

#include "kernels/dtype.h"
#include "kernels/host_device.h"
#include "kernels/integer_math.h"

namespace attnd {

inline constexpr int32_t kMaxGatedDeltaSize = 256;
inline constexpr float kL2NormEpsilon = 1e-6F;

// What the sequences of one launch have in common. Of any two head counts, one divides the other.
struct GatedDeltaShape {
  DType dtype = DType::kFloat32;
  int32_t q_heads = 0;
  int32_t k_heads = 0;
  int32_t v_heads = 0;
  int32_t key_size = 0;
  int32_t value_size = 0;
  // Whether g has a value for each row of the state, and not one for all of it.
  bool gate_per_channel = false;

  bool operator==(const GatedDeltaShape&) const = default;

  ATTND_HOST_DEVICE int32_t state_heads() const { return k_heads > v_heads ? k_heads : v_heads; }
  ATTND_HOST_DEVICE int32_t out_heads() const {
    return q_heads > state_heads() ? q_heads : state_heads();
  }
  // Which of a tensor's `heads` heads an output head reads.
  ATTND_HOST_DEVICE int32_t HeadOf(int32_t out_head, int32_t heads) const {
    return out_head / (out_heads() / heads);
  }
  // Output heads that share a state each compute it, and the first of them stores it.
  ATTND_HOST_DEVICE bool OwnsState(int32_t out_head) const {
    return out_head % (out_heads() / state_heads()) == 0;
  }
  // The elements of one head's state.
  ATTND_HOST_DEVICE int64_t state_size() const { return int64_t{key_size} * value_size; }
  // A segment's summary in scratch memory, in elements: N like a state, and then M, padded to whole
  // blocks of 16 x 16.
  ATTND_HOST_DEVICE int64_t transition_start() const { return RoundUp(state_size(), 4); }
  ATTND_HOST_DEVICE int32_t transition_pitch() const { return RoundUp(key_size, 16); }
  ATTND_HOST_DEVICE int64_t summary_size() const {
    return transition_start() + int64_t{transition_pitch()} * transition_pitch();
  }
  // Elements from one head to the next: key_pitch in q and k, value_pitch in v and out.
  ATTND_HOST_DEVICE int32_t key_pitch() const { return HeadPitch(dtype, key_size); }
  ATTND_HOST_DEVICE int32_t value_pitch() const { return HeadPitch(dtype, value_size); }
};

// One sequence's g or beta, as the caller gave it. A head's channels, if any, are adjacent.
struct Gate {
  // Null for g = 0 or beta = 1.
  const void* data = nullptr;
  DType dtype = DType::kFloat32;
  // In elements. A head stride of 0 gives every head the same gate.
  int32_t token_stride = 0;
  int32_t head_stride = 0;

  ATTND_HOST_DEVICE int64_t Index(int64_t token, int64_t state_head) const {
    return token * token_stride + state_head * head_stride;
  }
};

// Segments start on multiples of this.
inline constexpr int32_t kSegmentUnit = 64;

struct GatedDeltaSequence {
  // The first row in q, k, v and out.
  int32_t row = 0;
  int32_t length = 0;
  float scale = 1;
  bool l2norm = false;
  // False leaves S^T k out of u.
  bool delta = true;
  // At most 0 on live tokens, and maybe -inf.
  Gate g;
  Gate beta;
  // Null, or a bit for each token from `first_mask_bit` on. A token whose bit is 0 may hold
  // anything, its gates too. It leaves the state as it is and outputs 0.
  const uint8_t* token_mask = nullptr;
  int64_t first_mask_bit = 0;
  // [state_heads, key_size, value_size], dense and 16-byte aligned where value_size is a multiple
  // of 4. They do not overlap. A null initial state is zero; the final state may not be null.
  const float* initial_state = nullptr;
  float* final_state = nullptr;
  // Set by Plan: the tokens in a segment, or 0 to run the sequence whole, and its part of the
  // workspace, 16-byte aligned.
  int32_t segment_length = 0;
  float* scratch = nullptr;

  ATTND_HOST_DEVICE bool IsLive(int32_t token) const {
    if (token >= length) return false;
    const int64_t bit = first_mask_bit + token;
    return token_mask == nullptr || (token_mask[bit >> 3] >> (bit & 7) & 1) != 0;
  }
  // The first segment also takes what is too little for another.
  ATTND_HOST_DEVICE int32_t segments() const {
    const uint32_t whole = segment_length == 0 ? 0 : RoundedLength() / segment_length;
    return whole == 0 ? 1 : static_cast<int32_t>(whole);
  }
  // For segments() itself, the sequence's end.
  ATTND_HOST_DEVICE int32_t SegmentStart(int32_t segment) const {
    const int32_t from_end = segments() - segment;
    if (from_end == 0) return length;
    return segment == 0 ? 0 : static_cast<int32_t>(RoundedLength() - from_end * segment_length);
  }
  ATTND_HOST_DEVICE uint32_t RoundedLength() const {
    return RoundUp<uint32_t>(length, kSegmentUnit);
  }
};

// A segment takes a state S to M S + N. So a sequence's first segment is output while those in the
// middle are summarised; then comes the join, and then the output of the rest.
enum class GatedDeltaPhase : uint8_t {
  // M and N of each segment but the first and the last.
  kSummarise,
  // From those, the state at which each segment starts.
  kJoin,
  // The outputs, and the state after a first or last segment.
  kOutput,
};

// One unit of work: one head of one segment, or in kJoin of all segments.
struct GatedDeltaTile {
  int32_t sequence = 0;
  // An output head. Outside kOutput, only those that own their state have tiles.
  int32_t head = 0;
  int32_t segment = 0;
};

// The most that GatedDeltaBatch::host_sequences holds, which fit in a CUDA kernel's arguments.
inline constexpr int32_t kMaxHostSequences = 32;

// One launch. Every pointer, those inside `sequences` too, is to memory of the kernel's device.
// Tensors are 16-byte aligned, and heads of q, k and v are padded with zeros up to their pitch.
// Rows that belong to no sequence may hold anything.
struct GatedDeltaBatch {
  GatedDeltaShape shape;
  // [rows, q_heads, key_pitch], [rows, k_heads, key_pitch] and [rows, v_heads, value_pitch]
  const void* q = nullptr;
  const void* k = nullptr;
  const void* v = nullptr;
  // [rows, out_heads, value_pitch]. The padding of each head may be overwritten.
  void* out = nullptr;
  int32_t rows = 0;
  const GatedDeltaSequence* sequences = nullptr;
  GatedDeltaPhase phase = GatedDeltaPhase::kOutput;
  const GatedDeltaTile* tiles = nullptr;
  int32_t tile_count = 0;
  // Null, or `sequences` in host memory if they are few and whole, and the tiles are all of their
  // heads. A kernel can then take them as arguments, and need not wait for either table.
  const GatedDeltaSequence* host_sequences = nullptr;
  // For blocks that take tiles as they come free. It is 0, and a launch must leave it so.
  uint32_t* tile_counter = nullptr;
};

}  // namespace attnd

#endif  // ATTND_KERNELS_GATED_DELTA_H_

#include "tests/kernels/random_batch.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>
#include <random>

#include "absl/strings/str_cat.h"
#include "gtest/gtest.h"
#include "kernels/pages.h"
#include "kernels/reference/attention.h"

namespace attnd::testing {
namespace {

constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr int kGapRows = 2;

DType Decoded(DType dtype) { return dtype == DType::kCodes ? DType::kFloat32 : dtype; }

bool IsHiddenFromAll(const AttentionSequence& sequence, int key) {
  const Mask& mask = sequence.mask;
  if (!mask.DependsOnColumnOnly()) return false;
  const int64_t index = mask.RowStart(sequence.mask_batch, 0, 0) + key * mask.column_stride;
  return mask.IsBool() ? !mask.Bit(index) : LoadFloat(mask.dtype, mask.data, index) == -kInfinity;
}

// A kernel that splits where it is told to, and makes two of each launch, so that the second
// depends on the counter that the first leaves.
class Stressed final : public AttentionKernel {
 public:
  Stressed(const AttentionKernel& kernel, const RandomBatch::Storage& storage)
      : kernel_(&kernel),
        split_keys_(storage.split_keys),
        max_expanded_bytes_(storage.max_expanded_bytes) {}

  std::string_view name() const override { return kernel_->name(); }
  bool Takes(const AttentionShape& shape) const override { return kernel_->Takes(shape); }
  absl::Status Expand(const Expansion& expansion, StreamHandle stream) const override {
    return kernel_->Expand(expansion, stream);
  }

  AttentionTraits Traits(const AttentionShape& shape) const override {
    AttentionTraits traits = kernel_->Traits(shape);
    traits.max_expanded_bytes = max_expanded_bytes_;
    if (split_keys_ != 0) {
      traits.split_keys = RoundUp(split_keys_, std::max(1, traits.classified_keys));
      traits.fits_splits = false;
    }
    return traits;
  }

  absl::Status Run(const AttentionBatch& batch, StreamHandle stream) const override {
    AttentionBatch part = batch;
    part.tile_count /= 4;
    if (absl::Status status = kernel_->Run(part, stream); !status.ok()) return status;
    part.tiles += part.tile_count;
    part.tile_count = batch.tile_count - part.tile_count;
    return kernel_->Run(part, stream);
  }

 private:
  const AttentionKernel* kernel_;
  int32_t split_keys_;
  int64_t max_expanded_bytes_;
};

}  // namespace

RandomBatch::RandomBatch(const AttentionShape& shape, int sequences, AttentionExtent longest,
                         uint32_t seed, Options options)
    : shape_(shape), dice_(seed), sequences_(sequences) {
  // Half of the lengths lie beside a multiple of 16, as every tile boundary does.
  const auto length = [&](int most) {
    const int any = dice_.Between(0, dice_.OneIn(4) ? 3 : most);
    return dice_.OneIn(2) ? any : std::max(0, any / 16 * 16 + dice_.Between(-1, 1));
  };
  for (Sequence& sequence : sequences_) {
    sequence.options = {.q_row = q_rows_,
                        .kv_row = kv_rows_,
                        .q_len = length(longest.queries),
                        .kv_len = length(longest.keys)};
    DrawOptions(sequence);
    if (options == Options::kPlain) {
      MakePlain(sequence);
    } else if (dice_.OneIn(2)) {
      DrawMask(sequence);
    }
    AppendTokens(sequence);
  }
}

void RandomBatch::DrawOptions(Sequence& sequence) {
  AttentionSequence& options = sequence.options;
  options.q_offset = dice_.OneIn(4) ? dice_.Between(-options.q_len, options.kv_len + 20)
                                    : options.kv_len - options.q_len;
  if (dice_.OneIn(4)) options.first_kept = dice_.Between(0, options.kv_len);
  if (dice_.OneIn(4)) options.window_left = dice_.Between(0, options.kv_len);
  if (dice_.OneIn(2)) options.window_right = dice_.OneIn(3) ? dice_.Between(0, options.kv_len) : 0;
  options.scale = (dice_.OneIn(8) ? dice_.Between(-1, 2) : 1) / std::sqrt(shape_.key_size);
  if (dice_.OneIn(5)) options.softcap = dice_.OneIn(2) ? 1.5 : 30;
  const auto per_head = [&](std::vector<float>& values, int least, int most) {
    values.resize(shape_.q_heads);
    for (float& value : values) value = static_cast<float>(dice_.Between(least, most)) / 64;
    return values.data();
  };
  if (dice_.OneIn(5)) options.alibi_slopes = per_head(sequence.alibi_slopes, 0, 16);
  if (dice_.OneIn(4)) options.sinks = per_head(sequence.sinks, -128, 256);
}

void RandomBatch::MakePlain(Sequence& sequence) {
  AttentionSequence& options = sequence.options;
  options.kv_len = std::min(options.kv_len, AttentionSequence::kMaxPlainKeys);
  options.first_kept = 0;
  options.softcap = 0;
  options.alibi_slopes = nullptr;
  sequence.alibi_slopes.clear();
}

void RandomBatch::DrawMask(Sequence& sequence) {
  AttentionSequence& options = sequence.options;
  Mask& mask = options.mask;
  mask.dtype = dice_.OneIn(2) ? DType::kBool : dice_.FloatDType();
  mask.batches = dice_.Between(1, 2);
  mask.heads = dice_.OneIn(2) ? 1 : shape_.q_heads / (dice_.OneIn(2) ? 1 : shape_.kv_heads);
  options.mask_batch = dice_.Between(0, 5);
  if (dice_.OneIn(3)) options.max_bias = 8;
  const int rows = dice_.OneIn(2) ? 1 : std::max(1, options.q_len);
  const int columns = dice_.OneIn(8) ? 1 : std::max(1, options.kv_len);
  const auto pitch = RoundUp<int64_t>(columns, kRowAlignment * 8 / BitsPerElement(mask.dtype));
  mask.column_stride = columns == 1 ? 0 : 1;
  mask.row_stride = rows == 1 ? 0 : pitch;
  mask.head_stride = rows * pitch;
  mask.batch_stride = mask.heads * mask.head_stride;

  const int64_t elements = mask.batches * mask.batch_stride;
  sequence.mask.assign(ByteCount(mask.dtype, elements), kPoison);
  mask.data = sequence.mask.data();
  // Half of the masks are made of blocks, each hidden, left alone or drawn element by element.
  enum Block : uint8_t { kDrawn, kHidden, kOpen };
  const bool has_blocks = dice_.OneIn(2);
  const int block_rows = dice_.Between(1, 2 * rows);
  const int block_columns = dice_.Between(1, std::min(columns, 700));
  std::vector<int> blocks(CeilDiv(columns, block_columns), kDrawn);
  for (int64_t start = 0; start < elements; start += pitch) {
    if (has_blocks && start / pitch % rows % block_rows == 0) {
      for (int& block : blocks) block = dice_.Between(kDrawn, kOpen);
    }
    // A hidden run at the start leaves whole tiles, and sometimes the row, with nothing to see.
    const int hidden_run = dice_.OneIn(3) ? dice_.Between(0, columns) : 0;
    for (int64_t index = start; index < start + columns; ++index) {
      const int block = blocks[(index - start) / block_columns];
      const bool hidden =
          block == kDrawn ? index - start < hidden_run || dice_.OneIn(4) : block == kHidden;
      if (mask.IsAdditive()) {
        const float bias = block == kOpen ? 0 : static_cast<float>(dice_.Between(-128, 128)) / 64;
        StoreFloat(mask.dtype, sequence.mask.data(), index, hidden ? -kInfinity : bias);
      } else if (hidden) {
        sequence.mask[index / 8] &= ~(std::byte{1} << index % 8);
      }
    }
  }
}

void RandomBatch::AppendRow(std::vector<std::byte>& tensor, DType dtype, int heads, int size,
                            bool poisoned) {
  const int pitch = HeadPitch(dtype, size);
  const size_t start = tensor.size();
  tensor.resize(start + ByteCount(dtype, int64_t{heads} * pitch),
                poisoned ? kPoison : std::byte{0});
  if (poisoned) return;
  for (int64_t head = 0; head < heads; ++head) {
    for (int d = 0; d < size; ++d) {
      StoreFloat(dtype, &tensor[start], head * pitch + d, dice_.Normal());
    }
  }
}

// Of the keys or the values.
void RandomBatch::AppendKeyRow(int half, DType dtype, int size, bool poisoned) {
  std::vector<std::byte>& rows = half == 0 ? k_ : v_;
  std::vector<std::byte>& plane = planes_[2 * half];
  std::vector<std::byte>& scales = planes_[2 * half + 1];
  const size_t start = rows.size();
  AppendRow(rows, Decoded(dtype), shape_.kv_heads, size, poisoned);
  if (dtype != DType::kCodes) {
    plane.insert(plane.end(), rows.begin() + static_cast<int64_t>(start), rows.end());
    return;
  }
  std::vector<float> decoded(HeadPitch(dtype, size));
  for (size_t at = start; at < rows.size(); at += HeadBytes(DType::kFloat32, size)) {
    plane.resize(plane.size() + decoded.size(), kPoison);
    scales.resize(scales.size() + ScaleBytes(dtype, size), kPoison);
    if (poisoned) continue;
    std::byte* head_codes = &plane[plane.size() - decoded.size()];
    std::byte* head_scales = &scales[scales.size() - ScaleBytes(dtype, size)];
    EncodeHead(DType::kFloat32, &rows[at], size, head_codes, head_scales);
    DecodeHead(head_codes, head_scales, decoded);
    std::ranges::copy(std::as_bytes(std::span(decoded).first(size)), &rows[at]);
  }
}

void RandomBatch::AppendTokens(const Sequence& sequence) {
  const AttentionSequence& options = sequence.options;
  const KvFormat& format = shape_.format;
  for (int query = 0; query < options.q_len + kGapRows; ++query, ++q_rows_) {
    AppendRow(q_, shape_.dtype, shape_.q_heads, shape_.key_size, query >= options.q_len);
  }
  for (int key = 0; key < options.kv_len + kGapRows; ++key, ++kv_rows_) {
    const bool poisoned =
        key < options.first_kept || key >= options.kv_len || IsHiddenFromAll(options, key);
    AppendKeyRow(0, format.key_dtype, shape_.key_size, poisoned);
    AppendKeyRow(1, format.value_dtype, shape_.value_size, poisoned);
    const DType dtype = Decoded(format.key_dtype);
    // Only the reference reads these, so that it knows nothing of aliasing.
    for (int64_t head = 1; format.values_alias_keys && head <= shape_.kv_heads; ++head) {
      std::copy_n(k_.end() - head * HeadBytes(dtype, shape_.key_size),
                  ByteCount(dtype, shape_.value_size),
                  v_.end() - head * HeadBytes(dtype, shape_.value_size));
    }
  }
}

std::string RandomBatch::Describe(int index) const {
  const AttentionSequence& s = sequences_[index].options;
  std::string text =
      absl::StrCat(DTypeName(shape_.dtype), " heads ", shape_.q_heads, "/", shape_.kv_heads,
                   " sizes ", shape_.key_size, "/", shape_.value_size, " lengths ", s.q_len, "/",
                   s.kv_len, " kept from ", s.first_kept, " offset ", s.q_offset, " window ",
                   s.window_left, ",", s.window_right, " scale ", s.scale, " softcap ", s.softcap,
                   s.alibi_slopes != nullptr ? " alibi" : "", s.sinks != nullptr ? " sinks" : "");
  if (s.mask.data != nullptr) {
    absl::StrAppend(&text, " ", DTypeName(s.mask.dtype), " mask with ", s.mask.heads,
                    " heads and strides ", s.mask.row_stride, ",", s.mask.column_stride);
  }
  return text;
}

std::vector<std::byte> RandomBatch::MoveToPages(std::span<AttentionSequence> sequences, int step,
                                                Memory& memory) const {
  const PageLayout layout = shape_.page();
  const auto page_count = [](const AttentionSequence& sequence) {
    return CeilDiv(sequence.kv_len, kPageTokens) - sequence.first_kept / kPageTokens;
  };
  size_t pages = 1;
  for (size_t i = 0; i < sequences.size(); i += step) pages += page_count(sequences[i]);
  std::vector<int32_t> free(pages);
  std::iota(free.begin(), free.end(), 0);
  std::ranges::shuffle(free, std::minstd_rand(pages));

  // A unit between pages, so that they are aligned no better than they must be.
  const int64_t spacing = layout.bytes() + kPoolUnit;
  std::vector<std::byte> pool(pages * spacing, kPoison);
  for (size_t i = 0; i < sequences.size(); i += step) {
    const AttentionSequence rows = sequences[i];
    std::vector<int32_t> table(page_count(rows));
    for (int32_t& page : table) {
      page = static_cast<int32_t>(free.back() * spacing / kPoolUnit);
      free.pop_back();
    }
    for (int32_t key = rows.first_kept; key < rows.kv_len; ++key) {
      std::byte* to = &pool[table[key / kPageTokens - rows.first_kept / kPageTokens] * kPoolUnit];
      for (size_t plane = 0; plane < planes_.size(); ++plane) {
        const int32_t bytes = layout.planes()[plane];
        for (int64_t head = 0; head < layout.heads; ++head, to += int64_t{kPageTokens} * bytes) {
          std::copy_n(
              planes_[plane].data() + (int64_t{rows.kv_row + key} * layout.heads + head) * bytes,
              bytes, to + int64_t{key % kPageTokens} * bytes);
        }
      }
    }
    sequences[i].pages = memory.Upload(table);
    sequences[i].kv_row = 0;
  }
  return pool;
}

RandomBatch::Outputs RandomBatch::Run(const AttentionBackend& backend, int first, int count,
                                      const Storage& storage) const {
  Memory& memory = *backend.memory;
  std::vector<AttentionSequence> sequences;
  for (const Sequence& sequence : std::span(sequences_).subspan(first, count)) {
    AttentionSequence& moved = sequences.emplace_back(sequence.options);
    moved.mask.data = memory.Upload(sequence.mask);
    moved.alibi_slopes = memory.Upload(sequence.alibi_slopes);
    moved.sinks = memory.Upload(sequence.sinks);
  }
  std::vector<std::byte> pool;
  const int paged_every = shape_.format.has_codes() ? 1 : storage.paged_every;
  const int32_t kv_rows = shape_.format.has_codes() ? 0 : kv_rows_;
  if (paged_every != 0) pool = MoveToPages(sequences, paged_every, memory);
  const int64_t rows = int64_t{q_rows_} * shape_.q_heads;
  Outputs outputs = {
      .out = std::vector(ByteCount(shape_.dtype, rows * shape_.value_pitch()), kPoison),
      .lse = std::vector(rows, kPoisonFloat)};
  const auto& [dtype, q_heads, kv_heads, key_size, value_size, format] = shape_;
  const AttentionProblem problem = {
      .q = {memory.Upload(q_), q_rows_, q_heads, key_size, dtype},
      .k = {memory.Upload(k_), kv_rows, kv_heads, key_size, format.key_dtype},
      .v = {format.values_alias_keys ? nullptr : memory.Upload(v_), kv_rows, kv_heads, value_size,
            format.value_dtype},
      .values_alias_keys = format.values_alias_keys,
      .out = {memory.Upload(outputs.out), q_rows_, q_heads, value_size, dtype},
      .lse = memory.Upload(outputs.lse),
      .pool = {memory.Upload(pool), pool.size()},
      .sequences = Sequences(sequences)};
  const AttentionKernel& kernel = Stressed(*backend.kernel, storage);
  EXPECT_EQ(OnlyKernel(kernel, memory).PlanAndRun(problem), absl::OkStatus());
  memory.Download(problem.out.data, outputs.out);
  memory.Download(problem.lse, std::as_writable_bytes(std::span(outputs.lse)));
  memory.Clear();
  return outputs;
}

RandomBatch::Errors RandomBatch::Check(const Outputs& outputs, int index) const {
  constexpr int kSampledRows = 40;
  const AttentionSequence& sequence = sequences_[index].options;
  PageLayout apart = shape_.page();
  apart.format = {Decoded(apart.format.key_dtype), Decoded(apart.format.value_dtype)};
  const AttentionBatch batch = {
      .shape = shape_, .q = q_.data(), .kv = apart.Views(k_.data(), v_.data(), nullptr)};
  const int rows = sequence.q_len * shape_.q_heads;
  std::minstd_rand sampler(index + 1);
  std::vector<double> expected(shape_.value_size);
  double difference = 0;
  double magnitude = 0;
  Errors errors;
  for (int row = 0; row < rows; ++row) {
    const int64_t at = int64_t{sequence.q_row} * shape_.q_heads + row;
    const auto out = [&](int d) {
      return LoadFloat(shape_.dtype, outputs.out.data(), at * shape_.value_pitch() + d);
    };
    float sum = 0;
    for (int d = 0; d < shape_.value_size; ++d) sum += out(d);
    if (!std::isfinite(sum) || std::isnan(outputs.lse[at])) {
      return {.out = kPoisonFloat, .lse = kPoisonFloat};
    }
    if (sampler() % rows >= kSampledRows && row != rows - 1) continue;
    const double lse =
        reference::AttendRow(batch, sequence, row / shape_.q_heads, row % shape_.q_heads, expected);
    for (int d = 0; d < shape_.value_size; ++d) {
      difference += std::pow(out(d) - expected[d], 2);
      magnitude += std::pow(expected[d], 2);
    }
    if (outputs.lse[at] == lse) continue;
    const double scale = std::isfinite(lse) ? 1 + std::abs(lse) : 1;
    errors.lse = std::max(errors.lse, std::abs(outputs.lse[at] - lse) / scale);
  }
  errors.out = difference == 0 ? 0 : std::sqrt(difference / magnitude);
  return errors;
}

std::vector<std::byte> RandomBatch::BytesOf(const Outputs& outputs, int index) const {
  const AttentionSequence& sequence = sequences_[index].options;
  const int64_t first = int64_t{sequence.q_row} * shape_.q_heads;
  const int64_t rows = int64_t{sequence.q_len} * shape_.q_heads;
  const auto lse = std::as_bytes(std::span(outputs.lse).subspan(first, rows));
  std::vector<std::byte> bytes(lse.begin(), lse.end());
  for (int64_t row = first; row < first + rows; ++row) {
    const std::byte* head = &outputs.out[ByteCount(shape_.dtype, row * shape_.value_pitch())];
    bytes.insert(bytes.end(), head, head + ByteCount(shape_.dtype, shape_.value_size));
  }
  return bytes;
}

bool RandomBatch::GapsAreUntouched(const Outputs& outputs) const {
  const int64_t head_bytes = ByteCount(shape_.dtype, shape_.value_pitch());
  return std::ranges::all_of(sequences_, [&](const Sequence& sequence) {
    const int64_t first = int64_t{sequence.options.q_row + sequence.options.q_len} * shape_.q_heads;
    const int64_t rows = int64_t{kGapRows} * shape_.q_heads;
    return std::ranges::all_of(std::span(outputs.lse).subspan(first, rows),
                               [](float lse) { return std::isnan(lse); }) &&
           IsPoison(std::span(outputs.out).subspan(first * head_bytes, rows * head_bytes));
  });
}

}  // namespace attnd::testing

// Predicts the time of a request that has a GPU to itself, to choose its kernel and its splits.
#ifndef ATTND_KERNELS_ATTENTION_TIME_H_
#define ATTND_KERNELS_ATTENTION_TIME_H_

#include <array>
#include <cstdint>
#include <span>

#include "kernels/attention.h"
#include "kernels/attention_kernel.h"
#include "kernels/problem.h"

namespace attnd {

// Whether a head of keys is whole sectors of memory.
bool FillsSectors(const AttentionShape& shape);

// Heads that share cache lines have those read twice once their tiles fall out of step. They do
// when there are more than multiprocessors, and more so the more keys each has.
double DriftSlowdown(const AttentionShape& shape, const AttentionTraits& traits, double tiles,
                     double keys);

// The share of a whole tile's time that a request's take, as they may leave some of a block's row
// groups empty.
double TimeOfUsedRows(const AttentionExtent& extent, TileShape tile, int32_t groups);

class TimeModel {
 public:
  struct Time {
    double seconds;
    // If all workers ended together. Shorter splits can do no better.
    double even_seconds;
  };

  TimeModel(const AttentionShape& shape, const AttentionTraits& traits,
            const AttentionExtent& extent);

  // With the keys split at the multiples of `length`, or with 0, not split.
  Time Predict(int32_t length) const;

  // The shortest length that makes no more splits than `length` does.
  int64_t Tighten(double length) const;

  // The keys that each worker would walk, if the tiles shared them evenly.
  double even_share() const { return even_share_; }

  // Splits that are longer than this have some keys read from memory more than once.
  double in_step_keys() const { return in_step_keys_; }

 private:
  // Tiles that are taken to be alike.
  struct Band {
    float tiles;
    float rows;
    // Those that a tile walks, and those of its sequence.
    float keys;
    float sequence_keys;
  };

  void AddBands(double sequences, const AttentionExtent::Lengths& lengths, int32_t most);
  // For tiles that walk `keys` between them, and `longest` on the worker that ends last. Reading
  // the keys alone would take `memory` seconds.
  double AttendSeconds(double tiles, double keys, double longest, double memory) const;
  std::span<const Band> bands() const { return std::span(bands_).first(band_count_); }

  AttentionShape shape_;
  AttentionTraits traits_;
  std::array<Band, 2 * (AttentionExtent::kMaxListed + 1)> bands_;
  int32_t band_count_ = 0;
  double even_share_ = 0;
  double key_bytes_ = 0;
  double in_step_keys_;
  // Of a whole tile's time: what the request's tiles take, and what a strip of one takes.
  double tile_time_;
  double strip_time_;
};

}  // namespace attnd

#endif  // ATTND_KERNELS_ATTENTION_TIME_H_

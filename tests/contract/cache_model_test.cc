// Random operations on caches, beside a plain model of what each should hold.
#include <algorithm>
#include <map>
#include <optional>
#include <random>
#include <string>

#include "absl/time/clock.h"
#include "tests/contract/cache_contract.h"
#include "tests/support/oracle.h"
#include "tests/support/stored_format.h"

namespace attnd::testing {
namespace {

using absl::StatusCode;

// Layer 0 keeps every key, layer 1 its last kKeep, and layer 2 is recurrent.
constexpr int32_t kKeep = 70;
constexpr int32_t kStateLayer = 2;

struct Model {
  RawCache* cache;
  std::array<HostLayer, 2> layers;
  std::array<int32_t, 2> first_kept{};
  v1::Tensor state;
  int32_t state_length = 0;

  bool Has(int32_t layer) const {
    return !(layer == kStateLayer ? state : layers[layer].k).shape().empty();
  }
};

class Walk {
 public:
  // With a format it also selects. That keeps caches shorter, so that they seldom spill.
  Walk(v1::DType dtype, uint32_t seed, std::optional<StoredFormat> format = std::nullopt)
      : dtype_(dtype),
        format_(format.value_or(StoredFormat())),
        selects_(format.has_value()),
        random_(seed) {}

  // On a new server, which has only the saved contexts of the last.
  void Take(RawClient& raw, int steps) {
    raw_ = &raw;
    models_.clear();
    for (const auto& [name, model] : saved_) OpenSavedAs(name);
    constexpr std::array kMoves = {&Walk::Attend, &Walk::Attend,    &Walk::Attend,   &Walk::Attend,
                                   &Walk::Recur,  &Walk::Truncate,  &Walk::Truncate, &Walk::Fork,
                                   &Walk::Move,   &Walk::Open,      &Walk::Close,    &Walk::Save,
                                   &Walk::Save,   &Walk::OpenSaved, &Walk::Delete,   &Walk::Select,
                                   &Walk::Select};
    for (int i = 0; i < steps && !::testing::Test::HasFailure(); ++i) {
      SCOPED_TRACE(::testing::Message() << "step " << i);
      while (models_.size() < 2) Open();
      while (models_.size() > 6) Close();
      // Each move takes the first caches.
      std::ranges::shuffle(models_, random_);
      (this->*kMoves[Below(kMoves.size() - (selects_ ? 0 : 2))])();
      for (const Model& model : models_) Compare(model);
    }
    // So that even a short walk saves its format.
    if (selects_ && saved_.empty()) Save();
  }

  void ExpectToLeaveNothingIn(const std::filesystem::path& data) {
    while (!saved_.empty()) Delete();
    raw_->CloseAll();
    EXPECT_THAT(FilesIn(data / "contexts"), ::testing::IsEmpty());
    // But for the server's lock.
    EXPECT_TRUE(Eventually(
        [&] { return FilesIn(data / "blobs").empty() && FilesIn(data / "run").size() == 1; }));
  }

 private:
  int32_t Below(size_t bound) { return static_cast<int32_t>(random_() % bound); }

  // Sends a change as a caller with a bad network might: cancelled first, or twice.
  template <typename AnyRequest>
  auto Deliver(const AnyRequest& request) {
    const int32_t mishap = Below(4);
    if (mishap == 0) {
      auto attempt = raw_->Start(request);
      absl::SleepFor(absl::Microseconds(Below(1000)));
      attempt.cancel();
      attempt.answer.wait();
    }
    auto answer = raw_->Call(request);
    EXPECT_TRUE(Eventually([&] {
      if (absl::IsAborted(answer.status())) answer = raw_->Call(request);
      return !absl::IsAborted(answer.status());
    }));
    if (mishap == 1) {
      const auto again = raw_->Call(request);
      EXPECT_EQ(again.status(), answer.status());
      if constexpr (requires { answer->out(); }) {
        EXPECT_TRUE(!answer.ok() || SameBits(answer, again));
      }
    }
    return answer;
  }

  RawCache* NewCache() { return &raw_->Open({{1, kKeep}}, format_.key_bits, format_.value_bits); }
  void Open() { models_.push_back({.cache = NewCache()}); }

  void Close() {
    EXPECT_EQ(raw_->Close(*models_[0].cache), absl::OkStatus());
    EXPECT_TRUE(FailsWith(raw_->Describe(*models_[0].cache).status(), StatusCode::kNotFound));
    models_.erase(models_.begin());
  }

  void Fork() {
    Model fork = models_[0];
    fork.cache = &raw_->Fork(*fork.cache);
    models_.push_back(fork);
  }

  // Exports a cache, and imports that as a new one.
  void Move() {
    Model copy = models_[0];
    copy.cache = NewCache();
    const v1::CacheInfo info = raw_->Describe(*models_[0].cache).value();
    for (const v1::LayerInfo& layer : info.layers()) {
      const v1::ReadCacheReply read =
          raw_->Read(*models_[0].cache, layer.layer(), /*codes=*/true).value();
      v1::WriteCacheRequest write;
      if (layer.recurrent()) {
        *write.mutable_state() = read.state();
        write.add_lens(layer.length());
      } else {
        write = WriteBack(read, layer);
      }
      EXPECT_EQ(Deliver(On({copy.cache}, write, layer.layer())).status(), absl::OkStatus());
    }
    models_.push_back(copy);
  }

  std::string AnyName() { return std::to_string(Below(4)); }

  void Save() {
    v1::SaveContextRequest request;
    request.set_cache(models_[0].cache->id);
    request.set_name(AnyName());
    request.set_replace(Below(3) != 0);
    // Or it could be a retry of the last save of that name.
    request.set_metadata(std::to_string(++seed_));
    const absl::Status status = Deliver(request).status();
    if (saved_.contains(request.name()) && !request.replace()) {
      EXPECT_TRUE(FailsWith(status, StatusCode::kAlreadyExists));
    } else {
      EXPECT_EQ(status, absl::OkStatus());
      saved_.insert_or_assign(request.name(), models_[0]);
    }
  }

  void OpenSaved() { OpenSavedAs(AnyName()); }

  void OpenSavedAs(const std::string& name) {
    const absl::StatusOr<RawCache*> cache = raw_->OpenContext(name);
    ASSERT_EQ(cache.status().code(),
              saved_.contains(name) ? StatusCode::kOk : StatusCode::kNotFound);
    if (cache.ok()) models_.emplace_back(saved_.at(name)).cache = *cache;
  }

  void Delete() {
    v1::DeleteContextRequest request;
    request.set_name(AnyName());
    EXPECT_EQ(raw_->Call(request).status().code(),
              saved_.erase(request.name()) > 0 ? StatusCode::kOk : StatusCode::kNotFound);
  }

  void Attend() {
    const int32_t layer = Below(2);
    const int32_t window = layer == 1 ? Below(kKeep + 10) : 1000;
    std::vector<RawCache*> caches;
    std::vector<int32_t> lens;
    bool needs_freed_key = false;
    for (int32_t i = 0, count = 1 + Below(2); i < count; ++i) {
      caches.push_back(models_[i].cache);
      lens.push_back(1 + (Below(3) == 0 ? Below(80) : 0));
      needs_freed_key |=
          std::max(0, models_[i].layers[layer].length() - window) < models_[i].first_kept[layer];
    }
    Request step = NormalRequest({.dtype = dtype_,
                                  .layout = kLayouts[Below(kLayouts.size())],
                                  .q_lens = lens,
                                  .kv_lens = lens,
                                  .kv_heads = 1,
                                  .key_size = 24,
                                  .value_size = format_.latent ? 9 : 24,
                                  .seed = ++seed_});
    step.set_causal(true);
    step.set_window_left(window);
    const Answer answer = Deliver(On(caches, format_.AsSent(step), layer));
    if (needs_freed_key) {
      EXPECT_TRUE(FailsWith(answer.status(), StatusCode::kFailedPrecondition));
      return;
    }
    std::array<HostLayer, 2> seen;
    std::vector<const HostLayer*> layers;
    for (int i = 0; i < std::ssize(caches); ++i) {
      Model& model = models_[i];
      model.layers[layer].Append(step, i);
      model.first_kept[1] = std::max(model.first_kept[1], model.layers[1].length() - kKeep);
      seen[i] = format_.Values(model.layers[layer]);
      layers.push_back(&seen[i]);
    }
    EXPECT_TRUE(MatchesReference(OneShot(step, layers), answer));
  }

  void Recur() {
    Model& model = models_[0];
    const int32_t tokens = 1 + Below(4);
    v1::GatedDeltaRequest step = NormalDeltaStep(tokens, ++seed_, {.dtype = dtype_});
    const GatedDeltaAnswer answer = Deliver(On({model.cache}, step, kStateLayer));
    ASSERT_EQ(answer.status(), absl::OkStatus());
    if (model.Has(kStateLayer)) *step.mutable_initial_state() = model.state;
    const GatedDeltaResult expected = ExpectedResult(step);
    model.state = raw_->Read(*model.cache, kStateLayer).value().state();
    model.state_length += tokens;
    EXPECT_TRUE(IsCloseTo("out", answer->out(), expected.out, dtype_));
    EXPECT_TRUE(IsCloseTo("state", model.state, expected.state, dtype_));
  }

  void Truncate() {
    Model& model = models_[0];
    const int32_t chosen = Below(2);
    const bool every_layer = Below(3) == 0;
    const int32_t length = std::max(0, model.layers[chosen].length() + 5 - Below(100));
    v1::TruncateCacheRequest request;
    request.add_lengths(length);
    const absl::Status status =
        Deliver(On({model.cache}, request, every_layer ? std::nullopt : std::optional(chosen)))
            .status();
    if (every_layer && length < model.state_length) {
      EXPECT_TRUE(FailsWith(status, StatusCode::kFailedPrecondition));
      return;
    }
    EXPECT_EQ(status, absl::OkStatus());
    for (int32_t layer = 0; layer < 2; ++layer) {
      if (layer != chosen && !every_layer) continue;
      model.layers[layer].Truncate(length);
      model.first_kept[layer] = std::min(model.first_kept[layer], length);
    }
  }

  // In one layer, or in the first two.
  void Select() {
    Model& model = models_[0];
    const std::vector<int32_t> layers = Below(3) == 0 ? std::vector{0, 1} : std::vector{Below(2)};
    const int32_t length = model.layers[layers[0]].length();
    const int32_t start = std::max(0, length - Below(100));
    std::vector<int32_t> positions;
    for (int32_t at = start, one_in = 2 + Below(10); at < length; ++at) {
      if (Below(one_in) != 0) positions.push_back(at);
    }
    const auto cannot = [&](int32_t layer) {
      for (int32_t to = start; const int32_t at : positions) {
        if (at >= model.layers[layer].length() || (at != to++ && at < model.first_kept[layer])) {
          return model.Has(layer);
        }
      }
      return false;
    };
    v1::SelectCacheRequest request = Selecting(start, positions);
    Assign(request.mutable_layers(), layers);
    const absl::Status status = Deliver(On({model.cache}, request, std::nullopt)).status();
    if (std::ranges::any_of(layers, cannot)) {
      EXPECT_TRUE(FailsWith(status, StatusCode::kFailedPrecondition));
      return;
    }
    EXPECT_EQ(status, absl::OkStatus());
    int32_t first_changed = start;
    for (const int32_t at : positions) first_changed += at == first_changed ? 1 : 0;
    for (const int32_t layer : layers) {
      if (!model.Has(layer)) continue;
      testing::Select(model.layers[layer], start, positions);
      model.first_kept[layer] = std::min(model.first_kept[layer], first_changed);
    }
  }

  void Compare(const Model& model) {
    const v1::CacheInfo info = raw_->Describe(*model.cache).value();
    ASSERT_EQ(info.layers_size(), model.Has(0) + model.Has(1) + model.Has(kStateLayer));
    for (const v1::LayerInfo& held : info.layers()) {
      const int32_t layer = held.layer();
      ASSERT_TRUE(model.Has(layer));
      EXPECT_EQ(held.length(),
                layer == kStateLayer ? model.state_length : model.layers[layer].length());
      // Reading every layer after every move would take most of the test's time.
      if (Below(4) != 0) continue;
      const absl::StatusOr<v1::ReadCacheReply> read =
          raw_->Read(*model.cache, layer, /*codes=*/true);
      if (layer == kStateLayer) {
        EXPECT_TRUE(read.value().state().data() == model.state.data());
      } else {
        EXPECT_TRUE(format_.IsStored(read, model.layers[layer], model.first_kept[layer]));
      }
    }
  }

  RawClient* raw_ = nullptr;
  v1::DType dtype_;
  StoredFormat format_;
  bool selects_;
  std::mt19937 random_;
  uint32_t seed_ = 0;
  std::vector<Model> models_;
  std::map<std::string, Model> saved_;
};

// Serve and TearDown check that every page comes back.
TEST_P(CacheContract, RandomOperationsAgreeWithAPlainModel) {
  Walk walk(dtype(), /*seed=*/static_cast<uint32_t>(backend().long_length + dtype()));
  for (int run = 0; run < 3; ++run) {
    Serve(160, {.heads = 1, .key_size = 24});
    PoisonAndScatter();
    walk.Take(raw(), 100);
  }
  walk.ExpectToLeaveNothingIn(data());
}

TEST_P(CacheContract, RandomOperationsAgreeWithAPlainModelWhilePagesSpill) {
  Walk walk(dtype(), /*seed=*/static_cast<uint32_t>(backend().long_length - dtype()));
  int64_t misses = 0;
  int64_t spilled_bytes = 0;
  for (int run = 0; run < 2; ++run) {
    Serve(14, {.heads = 1, .key_size = 24}, {.memory = 5, .disk = 200});
    walk.Take(raw(), 130);
    misses += Pools().front().paging.misses;
    spilled_bytes += Pools().front().paging.spilled_bytes;
  }
  EXPECT_GT(misses, 10);
  EXPECT_GT(spilled_bytes, 2 * Pools().front().spill_memory.bytes);
  walk.ExpectToLeaveNothingIn(data());
}

// Each format also restarts and spills, with one of the dtypes.
TEST_P(CacheContract, RandomOperationsAgreeWithAPlainModelInEveryStoredFormat) {
  for (uint32_t index = 0; index < kStoredFormats.size(); ++index) {
    SCOPED_TRACE(kStoredFormats[index].name);
    Walk walk(dtype(), /*seed=*/10 * index + dtype(), kStoredFormats[index]);
    Serve(120, {.heads = 1, .key_size = 24});
    PoisonAndScatter();
    walk.Take(raw(), 40);
    if ((index + dtype()) % 3 == 0) {
      Serve(12, {.heads = 1, .key_size = 24}, {.memory = 3, .disk = 200});
      walk.Take(raw(), 50);
    }
    walk.ExpectToLeaveNothingIn(data());
  }
}

}  // namespace
}  // namespace attnd::testing

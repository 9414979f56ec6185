#include "tests/contexts/node.h"

#include <algorithm>
#include <cstring>
#include <fstream>
#include <numeric>
#include <set>

#include "absl/status/status_macros.h"
#include "absl/time/clock.h"
#include "server/contexts/snapshot_writer.h"
#include "server/device/fake_device.h"
#include "server/store/digest.h"

namespace attnd::contexts {
namespace {

// Keys take 32 bytes a row and values 16.
constexpr store::KeyFormat kTestKeys = {DType::kFloat16, 2, 12, 8};
constexpr store::StateFormat kTestState = {2, 3, 5};

class BytesSource final : public store::PageSource {
 public:
  explicit BytesSource(std::string bytes) : bytes_(std::move(bytes)) {}
  absl::Status Read(int64_t offset, std::span<std::byte> to) const override {
    std::memcpy(to.data(), &bytes_[offset], to.size());
    return absl::OkStatus();
  }

 private:
  std::string bytes_;
};

std::vector<std::unique_ptr<Device>> OneFakeDevice() {
  std::vector<std::unique_ptr<Device>> devices;
  devices.push_back(FakeDevice::Create({.slots = 1, .memory_bytes = 4096, .cache_bytes = 65536}));
  return devices;
}

// Writes what a layer's pages should hold over `bytes`, and leaves the rows without a token alone.
void Paint(int32_t number, const store::LayerInfo& layer, const Ids& ids, std::string& bytes) {
  if (std::holds_alternative<store::StateFormat>(layer.format)) {
    const uint64_t all = store::ChecksumOf(std::as_bytes(std::span(ids)));
    for (size_t i = 0; i < bytes.size(); ++i) bytes[i] = static_cast<char>(all >> (i % 8 * 8));
    return;
  }
  for (int32_t position = layer.first_kept; position < layer.length; ++position) {
    char* part = &bytes[(position / kPageTokens - layer.first_kept / kPageTokens) * kKeyPageBytes];
    for (const int32_t row_bytes : {32, 32, 16, 16}) {
      char* row = part + position % kPageTokens * row_bytes;
      std::memset(row, 0, row_bytes);
      for (const int32_t value : {ids[position], position, number, row_bytes}) {
        // No byte of these is garbage.
        *row++ = static_cast<char>(value & 127);
        *row++ = static_cast<char>((value >> 7) & 127);
      }
      part += kPageTokens * row_bytes;
    }
  }
}

}  // namespace

Ids Counting(int32_t first, int32_t count, Ids start) {
  start.resize(start.size() + count);
  std::iota(start.end() - count, start.end(), first);
  return start;
}

Node::Node(std::shared_ptr<ObjectStore> store, const Quota& quota)
    : devices(OneFakeDevice()),
      caches({}, devices, absl::Now),
      contexts(std::move(store), caches, quota) {}

std::string Node::Make(const Ids& ids, Model model) { return Fork("", ids, model); }

std::string Node::Fork(std::string_view parent, const Ids& ids, Model model) {
  const auto length = static_cast<int32_t>(ids.size());
  store::Snapshot snapshot = parent.empty() ? store::Snapshot{&caches.ChoosePool()}
                                            : caches.TakeSnapshot(parent, user.caller).value();
  for (int32_t number = 0; number < (model == Model::kKeys ? 2 : 3); ++number) {
    store::LayerInfo info = {kTestKeys, length};
    if (number == 2 && model == Model::kHybrid) info.format = kTestState;
    if (number == 2 && model == Model::kWindow) {
      info.first_kept = std::max(0, length - kWindowTokens);
      snapshot.options.keep[number] = kWindowTokens;
    }
    std::string bytes(PageCountOf(info) * store::BytesOf(info.format), kGarbage);
    Paint(number, info, ids, bytes);
    std::vector<store::PageRef> pages =
        snapshot.pool
            ->FromSource(PageCountOf(info), info.format,
                         {std::make_shared<BytesSource>(std::move(bytes))})
            .value();
    if (!parent.empty() && number < 2) {
      const store::Layer& old = snapshot.layers[number];
      const int32_t full = std::min(store::InfoOf(old).length / kPageTokens, PageCountOf(info));
      std::copy_n(PagesOf(old).begin(), full, pages.begin());
    }
    snapshot.layers[number] =
        info.format == store::PageFormat(kTestState)
            ? store::Layer(store::StateLayer{kTestState, length, pages.front()})
            : store::MakeKeyLayer(kTestKeys, {info.first_kept, length}, pages, caches.budget())
                  .value();
  }
  return caches.OpenSnapshot(snapshot, user.caller).value().id;
}

void Node::Close(std::string_view cache) { EXPECT_THAT(caches.Close(cache, user.caller), IsOk()); }

absl::Status Node::Save(std::string_view cache, std::string_view name, const Ids& ids,
                        bool replace) {
  return contexts
      .Save(user, {.cache = cache, .name = name, .model = "m", .tokens = ids, .replace = replace})
      .status();
}

absl::Status Node::SaveNew(std::string_view name, const Ids& ids, Model model, bool replace) {
  const std::string cache = Make(ids, model);
  absl::Status status = Save(cache, name, ids, replace);
  Close(cache);
  return status;
}

int32_t Node::Match(const Ids& ids, std::string_view model) {
  const Opened opened = contexts.OpenPrefix(user, {.model = model, .tokens = ids}).value();
  EXPECT_EQ(opened.cache.layers.empty(), opened.length == 0);
  if (opened.length > 0) {
    EXPECT_THAT(Holds(opened.cache.id, Ids(ids.begin(), ids.begin() + opened.length)), IsOk());
  }
  Close(opened.cache.id);
  return opened.length;
}

std::vector<std::string> Node::Names() {
  std::vector<std::string> names;
  for (bool more = true; more;) {
    const Listing listing = contexts.List(user, names.empty() ? "" : names.back()).value();
    for (const Summary& summary : listing.contexts) names.push_back(summary.name);
    more = listing.more;
  }
  return names;
}

absl::Status Node::Holds(std::string_view cache, const Ids& ids) {
  ABSL_ASSIGN_OR_RETURN(const store::Snapshot snapshot, caches.TakeSnapshot(cache, user.caller));
  if (snapshot.layers.size() < 2) return absl::UnknownError("layers are missing");
  for (const auto& [number, layer] : snapshot.layers) {
    const store::LayerInfo info = store::InfoOf(layer);
    if (info.length != std::ssize(ids)) return absl::UnknownError("it has another length");
    std::string held(PageCountOf(info) * store::BytesOf(info.format), 0);
    ABSL_RETURN_IF_ERROR(
        snapshot.pool->CopyToHost(PagesOf(layer), std::as_writable_bytes(std::span(held))));
    std::string expected = held;
    Paint(number, info, ids, expected);
    if (held != expected) return absl::UnknownError("it has other bytes");
  }
  return absl::OkStatus();
}

absl::Status Node::Opens(std::string_view name, const Ids& ids) {
  ABSL_ASSIGN_OR_RETURN(const Opened opened, Open(name));
  absl::Status status = Holds(opened.cache.id, ids);
  Close(opened.cache.id);
  return status;
}

std::vector<store::PageRef> Node::Pages(std::string_view cache, int32_t layer) {
  return PagesOf(caches.TakeSnapshot(cache, user.caller).value().layers.at(layer));
}

::testing::AssertionResult IsSweptClean(const Path& folder) {
  if (const absl::Status swept = Node(folder).contexts.Tidy(); !swept.ok()) {
    return ::testing::AssertionFailure() << swept;
  }
  std::set<Path> named;
  for (const Path& path : FilesIn(folder / kManifestFolder)) {
    const Key key = Key::Parse(path.filename().string()).value();
    const StoredManifest manifest =
        ReadManifest(*OpenFolder(folder), key, ManifestPart::kWhole).value();
    for (const BlobInfo& blob : manifest.head.blobs) {
      named.insert(folder / Key{key.owner, blob.id}.In(kBlobFolder));
    }
  }
  const std::vector<Path> blobs = FilesIn(folder / kBlobFolder);
  const std::vector<Path> running = FilesIn(folder / "run");
  if (named == std::set(blobs.begin(), blobs.end()) && running.empty()) {
    return ::testing::AssertionSuccess();
  }
  return ::testing::AssertionFailure() << named.size() << " blobs are named and " << blobs.size()
                                       << " are there, with " << running.size() << " files in run";
}

::testing::Matcher<absl::Status> Is(absl::StatusCode code, const std::string& words) {
  return ::testing::AllOf(
      ::testing::Property(&absl::Status::code, code),
      ::testing::ResultOf([](const absl::Status& status) { return std::string(status.message()); },
                          ::testing::HasSubstr(words)));
}

std::string ReadFile(const Path& path) {
  std::string bytes(std::filesystem::file_size(path), 0);
  std::ifstream(path, std::ios::binary).read(bytes.data(), std::ssize(bytes));
  return bytes;
}

// Into a new file, because ext4 syncs one that was truncated.
void WriteFile(const Path& path, std::string_view bytes) {
  std::filesystem::remove(path);
  std::ofstream(path, std::ios::binary) << bytes;
}

}  // namespace attnd::contexts

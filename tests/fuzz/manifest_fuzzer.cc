// libFuzzer's entry point for the parser of saved contexts' manifests.
#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>
#include <vector>

#include "absl/log/absl_check.h"
#include "server/contexts/manifest.h"
#include "server/store/digest.h"

namespace attnd::contexts {
namespace {

// What opening a context relies on.
void CheckRuns(const Manifest& manifest) {
  for (const auto& [number, layer] : manifest.layers) {
    int64_t pages = 0;
    for (const Run& run : layer.runs) {
      const BlobInfo& blob = manifest.blobs.at(run.blob);
      ABSL_CHECK(run.first >= 0 && run.count > 0 && run.first + run.count <= blob.pages);
      ABSL_CHECK_EQ(blob.page_bytes, store::BytesOf(layer.info.format));
      ABSL_CHECK_GT(blob.bytes(), 0);
      pages += run.count;
    }
    ABSL_CHECK_EQ(pages, PageCountOf(layer.info));
  }
}

void CheckHead(std::span<const std::byte> head) {
  const absl::StatusOr<Manifest> manifest = ParseHead(head);
  if (!manifest.ok()) {
    ABSL_CHECK(absl::IsDataLoss(manifest.status()) ||
               absl::IsFailedPrecondition(manifest.status()));
    return;
  }
  CheckRuns(*manifest);
  // So nothing that it accepted was ignored.
  ABSL_CHECK(std::ranges::equal(EncodeHead(*manifest), head));
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  const std::span<const std::byte> input = std::as_bytes(std::span(data, size));
  CheckHead(input);
  const absl::StatusOr<int64_t> stated = HeadBytesOf(input);
  if (!stated.ok() || size < 24) return 0;
  // A changed byte would seldom get past the checksum, so that is made right.
  const auto bytes = static_cast<int32_t>(std::min(*stated, std::ssize(input)));
  std::vector<std::byte> head(input.begin(), input.begin() + bytes);
  std::memcpy(&head[12], &bytes, sizeof(bytes));
  const uint64_t checksum = store::ChecksumOf(std::span(head).first(bytes - sizeof(uint64_t)));
  std::memcpy(&head[bytes - sizeof(checksum)], &checksum, sizeof(checksum));
  CheckHead(head);
  return 0;
}

}  // namespace attnd::contexts

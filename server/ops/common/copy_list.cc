#include "server/ops/common/copy_list.h"

#include <algorithm>
#include <array>
#include <iterator>
#include <memory>
#include <utility>

namespace attnd::ops {
namespace {

constexpr int64_t kContiguousPieceBytes = 64 << 10;

// The keys and the values of `count` tokens from `slot`, with `to` left unset.
std::array<Copy, 2> FromPage(const PageLayout& layout, std::byte* page, int64_t slot,
                             int32_t count) {
  const auto of = [&](int64_t start, int32_t bytes) {
    return Copy{.from = {page + start + slot * bytes, kPageTokens * bytes, bytes},
                .heads = layout.heads,
                .rows = count,
                .bytes = bytes};
  };
  return {of(layout.KeyStart(0), layout.key_bytes), of(layout.ValueStart(0), layout.value_bytes)};
}

}  // namespace

store::Pins& CopyList::pins() {
  if (pins_ == nullptr) {
    const auto pins = std::make_shared<store::Pins>();
    builder_->Hold(pins);
    pins_ = pins.get();
  }
  return *pins_;
}

std::byte* CopyList::Address(const store::PageRef& page) {
  return builder_->dry_run() ? nullptr : pins().Address(page);
}

const int32_t* CopyList::UploadTable(const store::KeyLayer& layer) {
  const int32_t count = store::CountPages(layer.kept());
  std::vector<int32_t> table;
  if (!builder_->dry_run()) {
    table.reserve(count);
    pins().Resolve(layer.earlier_pages(), table);
    pins().Resolve({&layer.last, 1}, table);
  }
  return builder_->UploadTable(builder_->Keep(std::move(table)), count);
}

void CopyList::CountRows(const store::KeyLayer& layer, KeyRange positions) {
  count_ += int64_t{2} * store::CountPages(positions);
  moved_bytes_ += layer.format.layout().bytes() / kPageTokens * positions.size();
}

void CopyList::Append(const store::CacheUse& use, KeyRows rows) {
  if (use.stored) return;
  const store::KeyLayer& before = use.old_keys();
  const store::KeyLayer& after = use.keys();
  AddRows(after, {before.length, after.length}, rows, Direction::kToPages);
  if (use.owns_last_page) return;
  CountRows(before, {before.length / kPageTokens * kPageTokens, before.length});
  if (builder_->dry_run()) return;
  const int32_t last = before.length - 1;
  if (!before.last || before.PageOf(last) == after.PageOf(last)) return;
  const PageLayout layout = after.format.layout();
  const int32_t count = last % kPageTokens + 1;
  const auto old_page = FromPage(layout, Address(before.PageOf(last)), 0, count);
  const auto new_page = FromPage(layout, Address(after.PageOf(last)), 0, count);
  for (size_t i = 0; i < old_page.size(); ++i) {
    Copy copy = old_page[i];
    copy.to = new_page[i].from;
    copies_.push_back(copy);
  }
}

void CopyList::Gather(const store::KeyLayer& layer, KeyRange positions, KeyRows rows) {
  AddRows(layer, positions, rows, Direction::kFromPages);
}

void CopyList::AddRows(const store::KeyLayer& layer, KeyRange positions, KeyRows rows,
                       Direction direction) {
  CountRows(layer, positions);
  if (builder_->dry_run()) return;
  const PageLayout layout = layer.format.layout();
  for (int32_t position = positions.begin; position < positions.end;) {
    const int32_t slot = position % kPageTokens;
    const int32_t count = std::min(kPageTokens - slot, positions.end - position);
    std::array copies = FromPage(layout, Address(layer.PageOf(position)), slot, count);
    copies[0].to.data = rows.k;
    copies[1].to.data = rows.v;
    for (Copy& copy : copies) {
      copy.to.head_stride = copy.bytes;
      copy.to.row_stride = copy.bytes * copy.heads;
      if (direction == Direction::kToPages) std::swap(copy.from, copy.to);
      copies_.push_back(copy);
    }
    position += count;
    rows = rows.From(count, layout);
  }
}

void CopyList::Contiguous(std::byte* from, std::byte* to, int64_t bytes) {
  count_ += CeilDiv(bytes, kContiguousPieceBytes);
  moved_bytes_ += bytes;
  if (builder_->dry_run()) return;
  for (int64_t at = 0; at < bytes; at += kContiguousPieceBytes) {
    const int64_t piece = RoundUp(std::min(kContiguousPieceBytes, bytes - at), kRowAlignment);
    copies_.push_back({.from = {from + at}, .to = {to + at}, .bytes = static_cast<int32_t>(piece)});
  }
}

void CopyList::Upload() {
  // A shared page that gets no new token is counted, and then not copied.
  if (!builder_->dry_run()) count_ = std::ssize(copies_);
  on_device_ = builder_->UploadTable(builder_->Keep(std::move(copies_)), count_);
}

void CopyList::AddLaunch(const Device& device) const {
  if (count_ == 0) return;
  const CopyKernel& kernel = device.kernels().copy_kernel();
  builder_->AddSeconds(static_cast<double>(moved_bytes_) * kernel.SecondsPerByte());
  builder_->AddKernel([&kernel, copies = on_device_, count = count_](StreamHandle stream) {
    return kernel.Run(copies, static_cast<int32_t>(count), stream);
  });
}

}  // namespace attnd::ops

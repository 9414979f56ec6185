#include "server/store/placement.h"

#include <algorithm>
#include <utility>
#include <variant>

namespace attnd::store {
namespace {

// So many pages that were made together are in one group of spare copies, and so move together.
constexpr uint64_t kPagesInARun = 8;

// Whether it can leave the device with no copy.
bool IsQuickToLoad(const Page& page) {
  return page.blank || page.is_spilled() || (page.has_source && !page.is_remote);
}

void AddToMove(Page& page, PageCopy from, Place to, Move& move) {
  page.moving = true;
  move.pages.push_back(&page);
  move.from.push_back(std::move(from));
  move.to.push_back(std::move(to));
  move.bytes += page.size;
}

// The two rings become one, which the head of the first then leaves.
void AppendAll(Link& from, Link& to) {
  std::swap(to.previous->next, from.previous->next);
  std::swap(to.previous, from.previous);
  from.Unlink();
}

Place DevicePlace(const Page& page) { return {Tier::kDevice, {{page.offset, page.size}}}; }

}  // namespace

Placement::Placement(int64_t device_bytes, int64_t host_bytes, int64_t disk_bytes)
    : device_(device_bytes), spills_{Spill(host_bytes), Spill(disk_bytes)} {}

TierUsage Placement::usage(Tier tier) const {
  if (tier == Tier::kDevice) {
    return {device_.capacity(), device_.capacity() - free_bytes() - idle_bytes_};
  }
  const Spill& of = spill(tier);
  return {of.space.capacity(), of.space.capacity() - of.space.free_bytes() - of.spare_bytes};
}

Tier Placement::NearestTier(const Page& page) {
  if (page.on_device()) return Tier::kDevice;
  return page.is_spilled() ? page.spilled.tier : Tier::kSource;
}

PageCopy Placement::CopyOf(const Page& page) {
  PageCopy copy = {.size = page.size};
  if (page.on_device()) {
    copy.place = DevicePlace(page);
  } else if (page.is_spilled()) {
    copy.place = page.spilled;
  } else if (page.source.source != nullptr) {
    copy.place = {Tier::kSource, {{page.source.offset, BytesOf(page.format)}}};
    copy.source = page.source.source;
  }
  return copy;
}

void Placement::SetSource(Page& page, SourcePlace place) {
  UnlistSpilled(page);
  page.AssignSource(std::move(place));
  // It may have been stranded.
  if (page.on_device() && page.holds == 0 && !page.is_cold) page.by_use.MoveBefore(by_use_);
  ListSpilled(page);
}

void Placement::Reap(Page& page) {
  if (!page.dead || page.holds > 0 || page.is_busy()) return;
  const bool is_in_memory = page.on_device() || page.is_spilled();
  page.source.source = nullptr;
  if (page.idle) {
    if (is_in_memory) return;
    idle_.Remove(page);
  } else if (is_in_memory && page.source_name != PageSource::Name() && idle_.Add(page)) {
    if (page.is_absent()) --absent_;
    if (page.on_device()) idle_bytes_ += page.size;
    page.idle = true;
    return;
  }
  DropSpilled(page);
  if (page.on_device()) TakeOffDevice(page);
  if (page.is_absent()) --absent_;
  page.lease = {};
  page.DropKeeper();
}

void Placement::Revive(Page& page, SourcePlace place) {
  idle_.Remove(page);
  page.source = std::move(place);
  page.dead = page.idle = false;
  page.references = 1;
  if (page.is_absent()) ++absent_;
  if (!page.on_device()) return;
  idle_bytes_ -= page.size;
  Unqueue(page);
  page.by_use.MoveBefore(by_use_);
}

bool Placement::IsReady(const PageList& list) {
  const bool is_held = !list.by_use.empty();
  if (is_held && (list.pins > 0 || list.compactions == compactions_)) return true;
  const auto is_ready = [](const PageRef& page) { return page.page_->is_ready(); };
  if (!std::ranges::all_of(list.pages, is_ready)) return false;
  list.table.resize(list.pages.size());
  std::ranges::transform(list.pages, list.table.begin(), &PageRef::unit);
  list.compactions = compactions_;
  if (is_held) return true;
  for (const PageRef& page : list.pages) Hold(*page.page_);
  list.by_use.MoveBefore(by_use_);
  return true;
}

bool Placement::AreReady(const PageSet& set) {
  const auto can_write = [](const Page* page) { return page->on_device() && !page->is_busy(); };
  return std::ranges::all_of(set.written, can_write) &&
         std::ranges::all_of(set.pages, &Page::is_ready) &&
         std::ranges::all_of(set.lists, [&](const PageList* list) { return IsReady(*list); });
}

bool Placement::TryPin(const PageSet& set) {
  for (Page* page : set.written) {
    if (page->blank && !page->on_device() && !PutOnDevice(*page)) return false;
  }
  if (!AreReady(set)) return false;
  for (const PageList* list : set.lists) {
    ++list->pins;
    list->by_use.MoveBefore(pinned_);
  }
  for (const auto* pages : {&set.pages, &set.written}) {
    for (Page* page : *pages) {
      Hold(*page);
      ++page->pins;
      page->by_use.MoveBefore(pinned_);
    }
  }
  return true;
}

void Placement::Unpin(const PageSet& set) {
  for (Page* page : set.written) {
    page->blank = false;
    DropSpilled(*page);
    // The next step replaces a state.
    if (!std::holds_alternative<KeyFormat>(page->format)) continue;
    page->in_tier.MoveBefore(dirty_);
    dirty_bytes_ += page->size;
  }
  for (const PageList* list : set.lists) {
    if (--list->pins == 0) list->by_use.MoveBefore(by_use_);
  }
  for (const auto* pages : {&set.pages, &set.written}) {
    for (Page* page : *pages) {
      if (--page->pins == 0) page->by_use.Unlink();
      Release(*page);
    }
  }
}

std::vector<Page*> Placement::Distinct(const PageSet& set) {
  std::vector<Page*> pages;
  const auto add = [&, stamp = ++stamp_](Page* page) {
    if (std::exchange(page->stamp, stamp) != stamp) pages.push_back(page);
  };
  for (const PageList* list : set.lists) {
    for (const PageRef& page : list->pages) add(page.page_);
  }
  std::ranges::for_each(set.pages, add);
  std::ranges::for_each(set.written, add);
  return pages;
}

void Placement::Hold(Page& page) {
  if (page.holds++ == 0) Unqueue(page);
}

void Placement::Unqueue(Page& page) {
  page.by_use.Unlink();
  if (!std::exchange(page.is_cold, false)) return;
  cold_bytes_ -= page.size;
  UnlistSpilled(page);
  ListSpilled(page);
}

void Placement::Release(Page& page, Link& next_used) {
  if (--page.holds > 0) return;
  if (page.on_device()) page.by_use.MoveBefore(next_used);
  Reap(page);
}

void Placement::Dissolve(const PageList& list) {
  if (list.by_use.empty()) return;
  for (const PageRef& page : list.pages) Release(*page.page_, list.by_use);
  list.by_use.Unlink();
}

bool Placement::PutOnDevice(Page& page) {
  const Extent room = device_.AllocateBestFit(page.size);
  if (room.size == 0) return false;
  if (page.is_absent()) --absent_;
  page.offset = room.offset;
  by_offset_.emplace(page.offset, &page);
  if (page.holds == 0) page.by_use.MoveBefore(by_use_);
  return true;
}

void Placement::TakeOffDevice(Page& page) {
  Unqueue(page);
  UnlistSpilled(page);
  device_.Free({page.offset, page.size});
  by_offset_.erase(std::exchange(page.offset, Page::kOffDevice));
  if (page.is_absent()) ++absent_;
  if (page.idle) idle_bytes_ -= page.size;
  ListSpilled(page);
}

void Placement::UnlistSpilled(Page& page) {
  if (page.in_tier.empty()) return;
  page.in_tier.Unlink();
  if (!page.is_spilled()) dirty_bytes_ -= page.size;
  if (std::exchange(page.is_spare, false)) spill(page.spilled.tier).spare_bytes -= page.size;
}

void Placement::ListSpilled(Page& page) {
  if (!page.is_spilled()) return;
  Spill& tier = spill(page.spilled.tier);
  page.is_spare = page.is_ready() || page.has_source;
  Link& local = page.is_cold ? tier.cold : tier.spare[page.id / kPagesInARun % kSpareGroups];
  Link& spare = page.is_remote && !page.is_ready() ? tier.cached : local;
  page.in_tier.MoveBefore(page.is_spare ? spare : tier.sole);
  if (page.is_spare) tier.spare_bytes += page.size;
}

void Placement::DropSpilled(Page& page) {
  UnlistSpilled(page);
  Free(page.spilled);
}

void Placement::Free(Place& place) {
  for (const Extent& extent : place.extents) spill(place.tier).space.Free(extent);
  place.extents.clear();
}

void Placement::Drop(Page& page) {
  TakeOffDevice(page);
  Reap(page);
}

bool Placement::PlanLoad(Page& page, Move& move) {
  PageCopy from = CopyOf(page);
  if (!PutOnDevice(page)) return false;
  if (page.blank) return true;
  AddToMove(page, std::move(from), DevicePlace(page), move);
  loaded_bytes_ += page.size;
  return true;
}

bool Placement::CanSpill(int64_t bytes) const {
  return std::ranges::any_of(spills_, [&](const Spill& tier) {
    return tier.space.free_bytes() + tier.spare_bytes >= bytes;
  });
}

void Placement::DropCopies(Link& queue, Tier tier, int64_t bytes) {
  for (Link* link = queue.next; link != &queue && spill(tier).space.free_bytes() < bytes;) {
    Page& page = *std::exchange(link, link->next)->page;
    if (page.is_busy()) continue;
    DropSpilled(page);
    Reap(page);
  }
}

bool Placement::PlanSpill(Page& page, Tier tier, Move& move, Need need) {
  auto& [space, sole, cached, spare, cold, spare_bytes] = spill(tier);
  if (space.free_bytes() + spare_bytes < page.size) return false;
  const bool demotes =
      tier == Tier::kHost && need != Need::kLastResort && spill(Tier::kDisk).space.capacity() > 0;
  // With each pool's worth of loads the last group becomes the first, or pages that never leave the
  // device would keep their copies for ever.
  const int64_t first = kSpareGroups - loaded_bytes_ / device_.capacity() % kSpareGroups;
  for (int i = 0; i < kSpareGroups; ++i) {
    DropCopies(spare[(first + i) % kSpareGroups], tier, page.size);
  }
  if (need != Need::kAheadOfTime) DropCopies(cold, tier, page.size);
  if (!demotes) DropCopies(cached, tier, page.size);
  if (space.free_bytes() < page.size) return false;
  Place to = {tier};
  for (int64_t left = page.size; left > 0; left -= to.extents.back().size) {
    to.extents.push_back(space.AllocateBestFit(std::min(left, space.largest_free())));
  }
  AddToMove(page, CopyOf(page), std::move(to), move);
  return true;
}

bool Placement::PlanCopy(Page& page, Move& move) {
  if (!PlanSpill(page, Tier::kHost, move, Need::kAheadOfTime)) return false;
  page.moving = false;
  ++page.readers;
  return true;
}

Move Placement::PlanDemotion(int64_t max_bytes) {
  Move move;
  for (const Link* queue : {&spill(Tier::kHost).cached, &spill(Tier::kHost).sole}) {
    for (const Link* link = queue->next; link != queue; link = link->next) {
      Page& page = *link->page;
      // One that is held is about to be loaded.
      if (page.is_busy() || page.holds > 0) continue;
      if (!move.has_room_for(page, max_bytes) || !PlanSpill(page, Tier::kDisk, move)) return move;
    }
  }
  return move;
}

Move Placement::PlanEviction(int64_t wanted, int64_t max_bytes, bool may_copy, bool is_alone) {
  Move move;
  const int64_t goal = free_bytes() + wanted;
  for (Link* queue : {&stranded_, &cold_, &old_, &aging_, &by_use_}) {
    for (Link* passed = queue; passed->next != queue && free_bytes() + move.bytes < goal;) {
      if (const PageList* list = passed->next->list) {
        Dissolve(*list);
        continue;
      }
      Page& page = *passed->next->page;
      if (page.is_busy()) {
        passed = passed->next;
      } else if (IsQuickToLoad(page)) {
        Drop(page);
      } else if (!move.empty()) {
        if (!move.has_room_for(page, max_bytes) || !PlanSpill(page, move.target(), move)) {
          return move;
        }
      } else if (!may_copy || !PlanSpill(page, Tier::kHost, move)) {
        if (may_copy && page.size <= spill(Tier::kHost).space.capacity()) {
          if (Move demotion = PlanDemotion(max_bytes); !demotion.empty() || !is_alone) {
            return demotion;
          }
        }
        if (may_copy && (PlanSpill(page, Tier::kHost, move, Need::kLastResort) ||
                         PlanSpill(page, Tier::kDisk, move))) {
          continue;
        }
        if (page.has_source) {
          Drop(page);
        } else if (queue == &stranded_) {
          break;
        } else {
          Unqueue(page);
          page.by_use.MoveBefore(stranded_);
        }
      }
    }
  }
  return move;
}

Move Placement::PlanCleaning(int64_t max_bytes) {
  Move move = {.is_copy = true};
  while (!dirty_.empty() && move.has_room_for(*dirty_.next->page, max_bytes)) {
    Page& page = *dirty_.next->page;
    UnlistSpilled(page);
    if (page.pins == 0 && !page.is_busy() && page.size <= free_host_bytes()) PlanCopy(page, move);
  }
  return move;
}

void Placement::Age() {
  AppendAll(aging_, old_);
  AppendAll(by_use_, aging_);
}

std::optional<Move> Placement::PlanCooling(int64_t wanted, int64_t max_bytes) {
  if (old_.empty()) return std::nullopt;
  Move move = {.is_copy = true};
  const int64_t goal = cold_bytes_ + wanted;
  for (int i = 0; i < Move::kMaxPages && !old_.empty() && cold_bytes_ < goal; ++i) {
    if (const PageList* list = old_.next->list) {
      Dissolve(*list);
      continue;
    }
    Page& page = *old_.next->page;
    const bool needs_copy = !IsQuickToLoad(page);
    if (page.is_busy() || (needs_copy && !move.has_room_for(page, max_bytes))) {
      return i > 0 ? std::optional(std::move(move)) : std::nullopt;
    }
    if (needs_copy && !PlanCopy(page, move)) {
      if (move.empty() && page.size <= wanted) move = PlanDemotion(max_bytes);
      return move.empty() ? std::nullopt : std::optional(std::move(move));
    }
    UnlistSpilled(page);
    page.is_cold = true;
    cold_bytes_ += page.size;
    page.by_use.MoveBefore(cold_);
    ListSpilled(page);
  }
  return move;
}

void Placement::MarkPinned() {
  ++stamp_;
  for (const Link* link = pinned_.next; link != &pinned_; link = link->next) {
    if (link->page != nullptr) {
      link->page->stamp = stamp_;
    } else {
      for (const PageRef& page : link->list->pages) page.page_->stamp = stamp_;
    }
  }
}

Move Placement::PlanCompaction(Extent& gap, int64_t wanted, int64_t max_bytes) {
  Move move;
  while ((gap.size += device_.AllocateWhole(gap.end(), gap.end()).size) < wanted) {
    const auto found = by_offset_.find(gap.end());
    if (found == by_offset_.end()) break;
    Page& page = *found->second;
    if (page.is_busy() || page.stamp == stamp_ || !move.has_room_for(page, max_bytes)) break;
    PageCopy from = CopyOf(page);
    by_offset_.erase(found);
    if (const Extent room = device_.AllocateBestFit(page.size); room.size > 0) {
      page.offset = room.offset;
      gap.size += page.size;
    } else {
      page.offset = std::exchange(gap.offset, gap.offset + page.size);
    }
    by_offset_.emplace(page.offset, &page);
    AddToMove(page, std::move(from), DevicePlace(page), move);
  }
  if (!move.empty()) ++compactions_;
  return move;
}

void Placement::Finish(Move& move, bool succeeded) {
  for (size_t i = 0; i < move.pages.size(); ++i) {
    Page& page = *move.pages[i];
    page.moving = false;
    if (move.is_copy) --page.readers;
    if (move.target() == Tier::kDevice) {
      UnlistSpilled(page);
      ListSpilled(page);
      if (!succeeded) TakeOffDevice(page);
    } else if (!succeeded) {
      Free(move.to[i]);
      // Else a disk that fails would keep the host full of copies that can be fetched again.
      if (page.has_source) DropSpilled(page);
    } else {
      DropSpilled(page);
      page.spilled = std::move(move.to[i]);
      ListSpilled(page);
      // A call may have asked for it meanwhile.
      if (!move.is_copy && page.on_device() && page.holds == 0) TakeOffDevice(page);
    }
    Reap(page);
  }
}

}  // namespace attnd::store

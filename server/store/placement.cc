#include "server/store/placement.h"

#include <algorithm>
#include <utility>

namespace attnd::store {
namespace {

bool HasSpareCopy(const Page& page) { return page.is_ready() || page.source.source != nullptr; }

void AddToMove(Page& page, PageCopy from, Place to, Move& move) {
  page.moving = true;
  move.pages.push_back(&page);
  move.from.push_back(std::move(from));
  move.to.push_back(std::move(to));
  move.bytes += page.size;
}

Place DevicePlace(const Page& page) { return {Tier::kDevice, {{page.offset, page.size}}}; }

}  // namespace

Placement::Placement(int64_t device_bytes, int64_t host_bytes, int64_t disk_bytes)
    : device_(device_bytes), spills_{Spill(host_bytes), Spill(disk_bytes)} {}

TierUsage Placement::usage(Tier tier) const {
  if (tier == Tier::kDevice) return {device_.capacity(), device_.capacity() - free_bytes()};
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
  page.source = std::move(place);
  page.has_source = true;
  // It may have been stranded.
  if (page.on_device() && page.holds == 0) page.by_use.MoveBefore(by_use_);
  ListSpilled(page);
}

void Placement::Reap(Page& page) {
  if (!page.dead || page.holds > 0 || page.is_busy()) return;
  DropSpilled(page);
  if (page.on_device()) TakeOffDevice(page);
  if (!page.blank) --absent_;
  page.source = {};
  page.lease = {};
  page.DropKeeper();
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
      ++page->holds;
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
  if (page.holds++ == 0) page.by_use.Unlink();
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
  page.offset = room.offset;
  by_offset_.emplace(page.offset, &page);
  if (page.holds == 0) page.by_use.MoveBefore(by_use_);
  if (!page.blank) --absent_;
  return true;
}

void Placement::TakeOffDevice(Page& page) {
  UnlistSpilled(page);
  device_.Free({page.offset, page.size});
  by_offset_.erase(std::exchange(page.offset, Page::kOffDevice));
  page.by_use.Unlink();
  if (!page.blank) ++absent_;
  ListSpilled(page);
}

void Placement::UnlistSpilled(Page& page) {
  if (page.in_tier.empty()) return;
  page.in_tier.Unlink();
  if (std::exchange(page.is_spare, false)) spill(page.spilled.tier).spare_bytes -= page.size;
}

void Placement::ListSpilled(Page& page) {
  if (!page.is_spilled()) return;
  Spill& tier = spill(page.spilled.tier);
  page.is_spare = HasSpareCopy(page);
  page.in_tier.MoveBefore(page.is_spare ? tier.spare : tier.sole);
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

bool Placement::PlanLoad(Page& page, Move& move) {
  PageCopy from = CopyOf(page);
  if (!PutOnDevice(page)) return false;
  if (!page.blank) AddToMove(page, std::move(from), DevicePlace(page), move);
  return true;
}

bool Placement::CanSpill(int64_t bytes) const {
  return std::ranges::any_of(spills_, [&](const Spill& tier) {
    return tier.space.free_bytes() + tier.spare_bytes >= bytes;
  });
}

bool Placement::PlanSpill(Page& page, Tier tier, Move& move) {
  auto& [space, sole, spare, spare_bytes] = spill(tier);
  if (space.free_bytes() + spare_bytes < page.size) return false;
  for (Link* link = spare.next; link != &spare && space.free_bytes() < page.size;) {
    Page& other = *std::exchange(link, link->next)->page;
    if (!other.is_busy()) DropSpilled(other);
  }
  if (space.free_bytes() < page.size) return false;
  Place to = {tier};
  for (int64_t left = page.size; left > 0; left -= to.extents.back().size) {
    to.extents.push_back(space.AllocateBestFit(std::min(left, space.largest_free())));
  }
  AddToMove(page, CopyOf(page), std::move(to), move);
  return true;
}

Move Placement::PlanDemotion(int64_t max_bytes) {
  Move move;
  const Link& sole = spill(Tier::kHost).sole;
  for (const Link* link = sole.next; link != &sole; link = link->next) {
    Page& page = *link->page;
    // One that is held is about to be loaded.
    if (page.is_busy() || page.holds > 0) continue;
    if (!move.has_room_for(page, max_bytes) || !PlanSpill(page, Tier::kDisk, move)) break;
  }
  return move;
}

Move Placement::PlanEviction(int64_t wanted, int64_t max_bytes, bool may_copy, bool is_alone) {
  Move move;
  const int64_t goal = free_bytes() + wanted;
  for (Link* queue : {&stranded_, &by_use_}) {
    for (Link* passed = queue; passed->next != queue && free_bytes() + move.bytes < goal;) {
      if (const PageList* list = passed->next->list) {
        Dissolve(*list);
        continue;
      }
      Page& page = *passed->next->page;
      if (page.is_busy()) {
        passed = passed->next;
      } else if (page.blank || page.is_spilled() || page.source.source != nullptr) {
        TakeOffDevice(page);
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
        if (may_copy && PlanSpill(page, Tier::kDisk, move)) continue;
        if (queue == &stranded_) break;
        page.by_use.MoveBefore(stranded_);
      }
    }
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
    if (move.target() == Tier::kDevice) {
      UnlistSpilled(page);
      ListSpilled(page);
      if (!succeeded) TakeOffDevice(page);
    } else if (!succeeded) {
      Free(move.to[i]);
    } else {
      DropSpilled(page);
      page.spilled = std::move(move.to[i]);
      ListSpilled(page);
      // A call may have asked for it meanwhile.
      if (page.on_device() && page.holds == 0) TakeOffDevice(page);
    }
    Reap(page);
  }
}

}  // namespace attnd::store

#include "server/store/pager.h"

#include <algorithm>
#include <ranges>
#include <utility>

#include "absl/log/absl_log.h"
#include "absl/strings/str_cat.h"
#include "server/base/errors.h"

namespace attnd::store {
namespace {

// Each move blocks a thread. Several at once keep PCIe busy both ways, and overlap a disk's reads
// with checksums and DMA. Each kind has threads of its own, so neither a disk nor a remote source
// that hangs holds up the loads from elsewhere. More moves on PCIe gain nothing, and their threads
// keep steps from the lock and the driver.
constexpr int kMaxEvictions = 2;
constexpr int kMaxHostLoads = 3;
constexpr int kMaxDiskLoads = 6;
constexpr int kMaxRemoteLoads = 12;
// Most of the disk's, so that a call's layer arrives while the next one still has some way to go.
constexpr int kMaxLoadsForOne = 4;
constexpr int kMaxPinners = 2;
constexpr int kLocalThreads = kMaxEvictions + kMaxHostLoads + kMaxDiskLoads + kMaxPinners + 1;
constexpr int64_t kMaxMoveBytes = int64_t{8} << 20;
// Evictions run this many moves ahead of loads.
constexpr int64_t kMovesAhead = 4;
// A call that adds more than this to its layers counts as a prefill.
constexpr int64_t kMaxStepBytes = int64_t{16} << 20;
// Some milliseconds of a busy device.
constexpr int kMaxPassed = 256;

// Kept free where pages can spill, so that a step whose old pages are there finds room for new
// ones.
int64_t ReserveOf(int64_t capacity) { return std::min(capacity / 32, int64_t{256} << 20); }

// So much can come to the device with no copy going the other way. The host's half of it is lost to
// pages that have left the device, which go to disk that much sooner.
int64_t HeadroomOf(const Placement& placement) {
  return std::min(placement.usage(Tier::kDevice).bytes / 4, placement.usage(Tier::kHost).bytes / 2);
}

bool MustBeFetched(const Page& page) {
  return page.is_remote && !page.is_ready() && !page.is_spilled();
}

int64_t UnplacedBytes(const PageSet& set) {
  int64_t bytes = 0;
  for (const Page* page : set.written) bytes += page->blank && !page->on_device() ? page->size : 0;
  return bytes;
}

double SecondsSince(std::chrono::steady_clock::time_point start) {
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

// For waits that are usually shorter than a sleep and a wake-up would be. False if it gave up.
bool SpinUntil(std::chrono::microseconds limit, auto condition) {
  const auto end = std::chrono::steady_clock::now() + limit;
  while (!condition()) {
    if (std::chrono::steady_clock::now() > end) return false;
    std::this_thread::yield();
  }
  return true;
}

}  // namespace

int64_t Pager::MoveBytes(int64_t capacity) { return std::min(capacity / 8, kMaxMoveBytes); }

Pager::Pager(std::mutex& mutex, Placement& placement, PageCopier& copier, std::string device,
             std::chrono::microseconds cold_after)
    : mutex_(&mutex),
      placement_(&placement),
      copier_(&copier),
      device_(std::move(device)),
      capacity_(placement.usage(Tier::kDevice).bytes),
      move_bytes_(MoveBytes(capacity_)),
      headroom_(HeadroomOf(placement)),
      cold_after_(cold_after),
      host_loads_{kMaxHostLoads},
      disk_loads_{kMaxDiskLoads},
      remote_loads_{kMaxRemoteLoads} {}

Pager::~Pager() {
  Lock lock(*mutex_);
  stopping_ = true;
  DropPrefetches();
  work_.notify_all();
  lock.unlock();
  threads_.clear();
}

// The pager's longest turn at the lock, a pass over a long layer's pages, takes about 0.1 ms.
std::unique_lock<std::mutex> Pager::LockForCall() {
  Lock lock(*mutex_, std::try_to_lock);
  if (lock.owns_lock()) return lock;
  ++calls_at_lock_;
  if (!SpinUntil(std::chrono::microseconds(400), [&] { return lock.try_lock(); })) lock.lock();
  --calls_at_lock_;
  return lock;
}

void Pager::LetCallsIn(Lock& lock) {
  if (calls_at_lock_ == 0) return;
  lock.unlock();
  SpinUntil(std::chrono::microseconds(20), [this] { return calls_at_lock_ == 0; });
  lock.lock();
}

bool Pager::TryPin(const PageSet& set) {
  const bool passes = without_room_ != nullptr && evictions_ == 0 && !compacting_;
  if (passes && starved_ == nullptr && ++without_room_->passed > kMaxPassed) {
    starved_ = without_room_;
  }
  const int64_t free = placement_->free_bytes();
  // A prefill waits for an eviction sooner than take the room that is kept for steps.
  if (const int64_t added = UnplacedBytes(set); added > kMaxStepBytes) {
    if (free - added < ReserveOf(capacity_) / 2 && CanKeepFree(added)) return false;
  }
  if (starved_ != nullptr || !placement_->TryPin(set)) return false;
  ++counts_.hits;
  const int64_t left = placement_->free_bytes();
  if (left < free && left + leaving_ < ReserveOf(capacity_) / 2 && CanKeepFree(free - left)) Wake();
  return true;
}

void Pager::Wait(const PageSet& set, Done done) {
  ++counts_.misses;
  calls_.push_back({&set, std::move(done), std::chrono::steady_clock::now()});
  calls_.back().id = ++last_id_;
  spill_error_ = absl::OkStatus();
  Wake();
}

bool Pager::StopWaiting(const PageSet& set) {
  const auto call = std::ranges::find(calls_, &set, &Waiter::set);
  if (call == calls_.end()) return false;
  StopGathering(*call);
  counts_.wait_seconds += SecondsSince(call->since);
  calls_.erase(call);
  Wake();
  return true;
}

void Pager::Prefetch(const PageSet& set) {
  const auto waits_for_room = [](const Waiter& call) { return call.bytes > 0 && !call.gathering; };
  if (placement_->AreReady(set) || std::ranges::any_of(calls_, waits_for_room)) return;
  Waiter prefetch = {.id = ++last_id_};
  Collect(prefetch, set);
  if (claimed_ + prefetch.bytes > capacity_ || !MayClaim(prefetch)) return;
  StartGathering(prefetches_.emplace_back(std::move(prefetch)));
  Wake();
}

void Pager::NoteRoom() {
  ++changes_;
  const bool should_cool = !has_timer_ && MayCopyAhead() && MissingHeadroom() > 0;
  if (lacks_room_ || should_cool || ShouldClean() || ShouldPin()) Wake();
}

PageCopy Pager::BeginReading(Page& page, Lock& lock) {
  moved_.wait(lock, [&] { return !page.moving; });
  ++page.readers;
  ++readers_;
  return Placement::CopyOf(page);
}

void Pager::EndReading(Page& page) {
  --page.readers;
  --readers_;
  ++changes_;
  if (!calls_.empty() || !prefetches_.empty()) work_.notify_one();
}

void Pager::Wake() {
  while (!stopping_ && std::ssize(threads_) < kLocalThreads + remote_loads_.under_way) {
    threads_.emplace_back([this] { Work(); });
  }
  work_.notify_one();
}

absl::Status Pager::TooLarge(int64_t bytes) const {
  return Invalid("the call needs ", bytes, " bytes of pages on ", device_,
                 " at once, past the limit of ", capacity_,
                 " (--cache-memory); step fewer caches together, or keep a layer shorter");
}

void Pager::Work() {
  Lock lock(*mutex_);
  while (!stopping_) {
    if (Admit() || Answer(lock) || Evict(lock) || Load(lock) || Compact(lock) || GiveWay() ||
        PinAhead(lock) || Cool(lock) || Clean(lock)) {
      LetCallsIn(lock);
    } else {
      Sleep(lock);
    }
  }
}

void Pager::Sleep(Lock& lock) {
  if (has_timer_ || MissingHeadroom() == 0) return work_.wait(lock);
  has_timer_ = true;
  work_.wait_until(lock, next_aging_);
  has_timer_ = false;
}

// Oldest first. A younger call passes one that must wait only in room which that one can spare.
bool Pager::Admit() {
  bool admitted = false;
  std::optional<int64_t> spare;
  bool remote_ones_wait = false;
  for (Waiter& call : calls_) {
    if (call.bytes == 0) Collect(call, *call.set);
    if (call.bytes > capacity_) {
      call.error = TooLarge(call.bytes);
      continue;
    }
    if (!call.gathering && call.is_remote) {
      if (!remote_ones_wait && !MayClaim(call)) DropPrefetches();
      remote_ones_wait = remote_ones_wait || !MayClaim(call);
      if (remote_ones_wait) continue;
    }
    if (!call.gathering && starved_ == nullptr && call.bytes <= spare.value_or(capacity_)) {
      if (claimed_ + call.bytes > capacity_) DropPrefetches();
      if (claimed_ + call.bytes <= capacity_) StartGathering(call);
      admitted = admitted || call.gathering;
    }
    if (call.gathering && spare) *spare -= call.bytes;
    if (!call.gathering && !spare) spare = capacity_ - call.bytes;
  }
  return admitted;
}

void Pager::Collect(Waiter& waiter, const PageSet& set) {
  waiter.pages = placement_->Distinct(set);
  for (const Page* page : waiter.pages) {
    waiter.bytes += page->size;
    waiter.is_remote = waiter.is_remote || MustBeFetched(*page);
  }
}

// Calls that a remote source keeps waiting leave half of the pool to the others.
bool Pager::MayClaim(const Waiter& waiter) const {
  return !waiter.is_remote || claimed_for_remote_ == 0 ||
         claimed_for_remote_ + waiter.bytes <= capacity_ / 2;
}

void Pager::StartGathering(Waiter& waiter) {
  waiter.gathering = true;
  claimed_ += waiter.bytes;
  if (waiter.is_remote) claimed_for_remote_ += waiter.bytes;
  for (Page* page : waiter.pages) {
    placement_->Hold(*page);
    if (!page->is_ready()) waiter.missing.push_back(page);
  }
}

void Pager::StopGathering(Waiter& waiter) {
  if (without_room_ == &waiter) without_room_ = nullptr;
  if (starved_ == &waiter) starved_ = nullptr;
  if (!std::exchange(waiter.gathering, false)) return;
  claimed_ -= waiter.bytes;
  if (waiter.is_remote) claimed_for_remote_ -= waiter.bytes;
  waiter.missing.clear();
  waiter.arrived = 0;
  for (Page* page : waiter.pages) placement_->Release(*page);
  ++changes_;
}

void Pager::DropPrefetches() {
  for (Waiter& prefetch : prefetches_) StopGathering(prefetch);
  prefetches_.clear();
}

bool Pager::Answer(Lock& lock) {
  const auto has_all = [](Waiter& waiter) {
    while (waiter.arrived < waiter.missing.size() && waiter.missing[waiter.arrived]->is_ready()) {
      ++waiter.arrived;
    }
    return waiter.gathering && waiter.arrived == waiter.missing.size();
  };
  const size_t prefetched = prefetches_.remove_if([&](Waiter& prefetch) {
    if (has_all(prefetch) || !prefetch.error.ok()) StopGathering(prefetch);
    return !prefetch.gathering;
  });
  if (prefetched > 0) return true;
  for (auto call = calls_.begin(); call != calls_.end(); ++call) {
    if (call->error.ok() && !has_all(*call)) continue;
    if (call->error.ok() && !placement_->TryPin(*call->set)) {
      // One is being read, or a compaction is moving it or has lost it.
      call->missing = call->pages;
      call->arrived = 0;
      continue;
    }
    StopGathering(*call);
    counts_.wait_seconds += SecondsSince(call->since);
    Done done = std::move(call->done);
    absl::Status status = std::move(call->error);
    calls_.erase(call);
    lock.unlock();
    std::exchange(done, nullptr)(std::move(status));
    lock.lock();
    return true;
  }
  return false;
}

int64_t Pager::RoomNeededSoon() const {
  int64_t bytes = 0;
  for (const Waiters* waiters : {&calls_, &prefetches_}) {
    for (const Waiter& waiter : *waiters) {
      for (const Page* page : waiter.missing | std::views::drop(waiter.arrived)) {
        if (!page->on_device()) bytes += page->size;
        if (bytes > kMovesAhead * move_bytes_) return bytes;
      }
    }
  }
  return bytes;
}

bool Pager::CanKeepFree(int64_t bytes) const {
  return placement_->idle_bytes() >= bytes || (spill_error_.ok() && placement_->CanSpill(bytes));
}

bool Pager::Evict(Lock& lock) {
  if (evictions_ == kMaxEvictions) return false;
  const int64_t needed = RoomNeededSoon();
  const int64_t free = placement_->free_bytes();
  const int64_t reserve = ReserveOf(capacity_);
  const int64_t wanted = needed + (CanKeepFree(reserve) ? reserve : 0) - free - leaving_;
  if (wanted <= (needed > 0 ? 0 : reserve / 2)) return false;
  Move move = placement_->PlanEviction(wanted, move_bytes_, spill_error_.ok(), evictions_ == 0);
  if (move.empty()) {
    if (placement_->free_bytes() > free) ++changes_;
    return false;
  }
  ++evictions_;
  leaving_ += move.bytes;
  const absl::Status status = Execute(move, lock);
  --evictions_;
  leaving_ -= move.bytes;
  if (status.ok()) {
    if (move.origin() == Tier::kDevice) counts_.spilled_bytes += move.bytes;
  } else {
    ABSL_LOG_EVERY_N_SEC(ERROR, 10) << "pages cannot leave " << device_ << ": " << status.message();
    spill_error_ = status;
  }
  return true;
}

Pager::Loads& Pager::LoadsLike(const Page& page) {
  if (MustBeFetched(page)) return remote_loads_;
  return page.is_spilled() && page.spilled.tier == Tier::kHost ? host_loads_ : disk_loads_;
}

bool Pager::PlanLoad(Waiter& waiter, Move& move) {
  bool placed = false;
  for (Page* page : waiter.missing | std::views::drop(waiter.arrived)) {
    if (page->on_device() || page->moving) continue;
    if (!page->blank && (move.empty() ? LoadsLike(*page).are_at_limit()
                                      : Placement::NearestTier(*page) != move.origin() ||
                                            !move.has_room_for(*page, move_bytes_))) {
      break;
    }
    // While more room is coming, old pages and prefills leave some for steps' new pages.
    const bool is_for_step =
        page->blank && std::ssize(waiter.missing) * page->size <= kMaxStepBytes;
    const int64_t kept = evictions_ > 0 && !is_for_step ? ReserveOf(capacity_) / 2 : 0;
    const bool is_enough = placement_->free_bytes() >= page->size + kept;
    if (is_enough && placement_->PlanLoad(*page, move)) {
      placed = true;
      continue;
    }
    lacks_room_ = true;
    if (without_room_ == nullptr && waiter.set != nullptr) without_room_ = &waiter;
    if (is_enough && unfit_bytes_ == 0) unfit_bytes_ = page->size;
    break;
  }
  return placed;
}

// Calls come before prefetches, and among each those with the fewest loads under way.
bool Pager::Load(Lock& lock) {
  lacks_room_ = false;
  without_room_ = nullptr;
  unfit_bytes_ = 0;
  for (Waiters* waiters : {&calls_, &prefetches_}) {
    for (int loads = 0; loads < kMaxRemoteLoads; ++loads) {
      for (Waiter& waiter : *waiters) {
        if (waiter.loads != loads || (loads >= kMaxLoadsForOne && !waiter.is_remote)) continue;
        Move move;
        if (!PlanLoad(waiter, move)) continue;
        if (move.empty()) return true;
        const uint64_t id = waiter.id;
        int& under_way = LoadsLike(*move.pages.front()).under_way;
        ++waiter.loads;
        ++under_way;
        const absl::Status status = Execute(move, lock);
        --under_way;
        if (status.ok()) counts_.loaded_bytes += move.bytes;
        // Any other waiter for these pages tries for itself, since it may not need the bad one.
        if (const auto same = std::ranges::find(*waiters, id, &Waiter::id);
            same != waiters->end()) {
          --same->loads;
          same->error.Update(status);
        }
        return true;
      }
    }
  }
  return false;
}

// The largest gap is the cheapest to grow. If pins are in its way, each gap is tried from the start
// of the pool, and with no pins the first takes in all the others.
bool Pager::Compact(Lock& lock) {
  if (unfit_bytes_ == 0 || compacting_ || compaction_failed_at_ == changes_) return false;
  compacting_ = true;
  const int64_t wanted = unfit_bytes_;
  const uint64_t changes = changes_;
  ExtentAllocator& space = placement_->device();
  placement_->MarkPinned();
  Extent gap = space.AllocateBestFit(space.largest_free());
  for (bool is_largest = true; gap.size > 0; is_largest = false) {
    while (!stopping_) {
      Move move = placement_->PlanCompaction(gap, wanted, move_bytes_);
      if (move.empty()) break;
      if (const absl::Status status = Execute(move, lock); !status.ok()) {
        ABSL_LOG(ERROR) << "pages were lost while " << device_ << " was compacted: " << status;
      }
      placement_->MarkPinned();
    }
    space.Free(gap);
    if (gap.size >= wanted) break;
    gap = space.AllocateWhole(is_largest ? 0 : gap.end(), capacity_);
  }
  if (gap.size == 0) compaction_failed_at_ = changes;
  compacting_ = false;
  return true;
}

// When nothing that is under way can make room, a call first has the pool to itself, and then
// fails.
bool Pager::GiveWay() {
  if (!lacks_room_ || moves_ > 0) return false;
  const bool is_hopeless = !placement_->has_pins() && readers_ == 0;
  if (!prefetches_.empty() && (without_room_ != nullptr || is_hopeless)) {
    DropPrefetches();
    return true;
  }
  if (without_room_ == nullptr || !is_hopeless) return false;
  if (std::ranges::count(calls_, true, &Waiter::gathering) > 1) {
    Waiter& youngest = *std::ranges::find(calls_ | std::views::reverse, true, &Waiter::gathering);
    StopGathering(youngest);
    youngest.bytes = capacity_;
    return true;
  }
  without_room_->error =
      spill_error_.ok()
          ? absl::ResourceExhaustedError(absl::StrCat(
                "the call's pages find no room on ", device_,
                ", as every tier is full (--cache-memory, --spill-memory, --spill-disk); close or "
                "truncate a cache"))
          : spill_error_;
  return true;
}

// Only such a pool will soon push pages out.
bool Pager::IsNearlyFull() const { return placement_->free_bytes() < capacity_ / 8; }

// The host tier fills from its start.
bool Pager::ShouldPin() const {
  if (!IsNearlyFull() || pinners_ == kMaxPinners) return false;
  const int64_t host = placement_->usage(Tier::kHost).bytes;
  const int64_t wanted = host - placement_->free_host_bytes() + placement_->dirty_bytes();
  return pinned_bytes_ < std::min(host, wanted);
}

// Pinning is tens of times slower than copying, so no call should have to wait for it.
bool Pager::PinAhead(Lock& lock) {
  if (!ShouldPin()) return false;
  const Extent segment = {pinned_bytes_, 1};
  pinned_bytes_ += HostMemory::kSegmentBytes;
  if (++pinners_ < kMaxPinners) Wake();
  lock.unlock();
  copier_->PrepareHost(segment);
  lock.lock();
  --pinners_;
  return true;
}

// A load whose room must first be copied out is slower, as PCIe then carries less inwards. So pages
// are copied while no call waits, one move at a time.
bool Pager::MayCopyAhead() const {
  return !copying_ahead_ && calls_.empty() && prefetches_.empty();
}

int64_t Pager::MissingHeadroom() const {
  const int64_t missing = headroom_ - placement_->free_bytes() - placement_->cold_bytes();
  return missing >= move_bytes_ ? missing : 0;
}

// Only pages that have rested for a while, or a pool that is all in use would be copied for ever.
bool Pager::Cool(Lock& lock) {
  if (const auto now = std::chrono::steady_clock::now(); now >= next_aging_) {
    placement_->Age();
    next_aging_ = now + cold_after_;
    cooling_failed_ = false;
  }
  if (cooling_failed_ || !MayCopyAhead() || MissingHeadroom() == 0) return false;
  std::optional<Move> move = placement_->PlanCooling(MissingHeadroom(), move_bytes_);
  if (move && !move->empty()) cooling_failed_ = !CopyAhead(*move, lock);
  return move.has_value();
}

// The newest pages may be written again.
bool Pager::ShouldClean() const {
  return IsNearlyFull() && MayCopyAhead() && placement_->free_host_bytes() >= move_bytes_ &&
         placement_->dirty_bytes() > std::max(capacity_ / 32, kMaxMoveBytes);
}

// Free room on the host takes copies of warm pages too.
bool Pager::Clean(Lock& lock) {
  if (!ShouldClean()) return false;
  Move move = placement_->PlanCleaning(move_bytes_);
  if (move.empty()) return false;
  CopyAhead(move, lock);
  return true;
}

bool Pager::CopyAhead(Move& move, Lock& lock) {
  copying_ahead_ = true;
  const bool succeeded = Execute(move, lock).ok();
  copying_ahead_ = false;
  if (succeeded && move.origin() == Tier::kDevice) counts_.spilled_bytes += move.bytes;
  return succeeded;
}

absl::Status Pager::Execute(Move& move, Lock& lock) {
  ++moves_;
  // Another thread looks for more to do, unless PCIe is full and its moves will soon end.
  const bool is_full =
      host_loads_.are_at_limit() && (evictions_ == 0 || evictions_ == kMaxEvictions);
  if (!is_full && (!copying_ahead_ || !calls_.empty())) Wake();
  lock.unlock();
  absl::Status status = copier_->Execute(move);
  lock.lock();
  --moves_;
  placement_->Finish(move, status.ok());
  if (move.origin() != move.target()) ++changes_;
  moved_.notify_all();
  return status;
}

}  // namespace attnd::store

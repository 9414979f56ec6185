#ifndef ATTND_TESTS_FUZZ_PLAYER_H_
#define ATTND_TESTS_FUZZ_PLAYER_H_

#include <future>
#include <memory>
#include <string>
#include <vector>

#include "script.pb.h"
#include "server/ops/backend.h"
#include "server/rpc/shared/region_table.h"

namespace attnd::fuzz {

// Takes scripts through the server's decoding, validation, planning and CPU kernels, with no socket
// in between. Besides what the sanitizers find, it aborts on a status that blames the server, on a
// reply that contradicts itself or the reference, and on memory that a script leaves taken.
class Player {
 public:
  Player();

  void Play(Script script);

 private:
  struct PendingCall {
    std::shared_ptr<engine::Job> job;
    v1::Result result;
    std::future<absl::StatusOr<Outcome>> outcome;
  };

  absl::Status Take(Step& step);
  absl::Status Start(Step& step);
  void NameCaches(v1::Caches& caches);
  std::string IdOf(size_t number) const;
  void AwaitCalls();
  void CheckStatus(const absl::Status& status) const;
  void CheckReply(PendingCall& call, const Outcome& outcome) const;

  ops::Backend backend_;
  rpc::RegionTable regions_;
  const std::shared_ptr<const rpc::RegionTable::Region> region_;
  // Of the script that is being played.
  bool valid_ = false;
  bool well_conditioned_ = false;
  std::vector<std::string> ids_;
  std::vector<PendingCall> pending_;
};

}  // namespace attnd::fuzz

#endif  // ATTND_TESTS_FUZZ_PLAYER_H_

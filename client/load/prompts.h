#ifndef ATTND_CLIENT_LOAD_PROMPTS_H_
#define ATTND_CLIENT_LOAD_PROMPTS_H_

#include <deque>
#include <string>

#include "attnd/client.h"
#include "client/load/noise.h"
#include "client/load/workload.pb.h"

namespace attnd::load {

struct Prompt {
  std::string name;
  v1::WriteCacheRequest contents;
  // Matches all of it.
  v1::OpenPrefixRequest query;
};

// The prompts that a chat's users share. They are saved contexts for as long as this lives.
class Prompts {
 public:
  // `client` must outlive it.
  Prompts(Client& client, const CallOptions& options) : client_(client), options_(options) {}
  Prompts(const Prompts&) = delete;
  Prompts& operator=(const Prompts&) = delete;
  ~Prompts();

  absl::Status Save(const Kind& kind, Noise& noise);
  // Each in turn, or null if there are none.
  const Prompt* For(size_t index) const {
    return prompts_.empty() ? nullptr : &prompts_[index % prompts_.size()];
  }

 private:
  Client& client_;
  const CallOptions options_;
  std::deque<Prompt> prompts_;
};

}  // namespace attnd::load

#endif  // ATTND_CLIENT_LOAD_PROMPTS_H_

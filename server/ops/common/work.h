// Hands a validated request to the engine.
#ifndef ATTND_SERVER_OPS_COMMON_WORK_H_
#define ATTND_SERVER_OPS_COMMON_WORK_H_

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <utility>
#include <variant>
#include <vector>

#include "server/engine/operation.h"
#include "server/store/transaction.h"

namespace attnd::ops {

template <typename... Lists>
int64_t ListBytes(const Lists&... lists) {
  return static_cast<int64_t>((std::span(lists).size_bytes() + ...));
}

// Its id, of the first cache that has one. Forks and caches from one saved context agree in it.
inline std::optional<uint64_t> FirstFullPage(std::span<const store::CacheUse> uses) {
  for (const store::CacheUse& use : uses) {
    const auto* keys = std::get_if<store::KeyLayer>(&use.before);
    if (keys != nullptr && keys->earlier != nullptr) return keys->earlier->pages.front().id();
  }
  return std::nullopt;
}

// `Request` has `inputs` and `outputs`, and may have `caches`.
template <typename Request>
class RequestWork final : public engine::Work {
 public:
  using Planner = absl::Status (*)(std::span<const Request* const>, const Device&,
                                   engine::PlanBuilder&);

  RequestWork(Request request, Planner planner) : request_(std::move(request)), planner_(planner) {}

  // Returns the request, which `operation` now owns.
  static Request* AddTo(engine::Operation& operation, Request request, Planner planner) {
    const auto work = std::make_shared<RequestWork>(std::move(request), planner);
    operation.work = work;
    operation.inputs = work->request_.inputs;
    operation.outputs = work->request_.outputs;
    if constexpr (requires { work->request_.caches; }) {
      const std::shared_ptr<store::Transaction>& caches = work->request_.caches;
      operation.side_effect = caches;
      if (caches != nullptr) {
        operation.header_bytes += ListBytes(caches->uses());
        operation.prefix = FirstFullPage(caches->uses());
      }
    }
    return &work->request_;
  }

  absl::Status Plan(std::span<const Work* const> batch, const Device& device,
                    engine::PlanBuilder& builder) const override {
    std::vector<const Request*> requests;
    requests.reserve(batch.size());
    for (const Work* work : batch)
      requests.push_back(&static_cast<const RequestWork*>(work)->request_);
    return planner_(requests, device, builder);
  }

 private:
  Request request_;
  Planner planner_;
};

// For a transaction that is `answered`, whatever its operation was.
inline engine::Operation KeptReply(std::shared_ptr<store::Transaction> transaction) {
  const store::Change& change = *transaction->answered();
  return {.inputs = change.inputs,
          .outputs = change.outputs,
          .answer = change.reply.value_or(Outcome()),
          .side_effect = std::move(transaction)};
}

}  // namespace attnd::ops

#endif  // ATTND_SERVER_OPS_COMMON_WORK_H_

#include "server/rpc/shared/shared_call.h"

#include <span>
#include <string_view>

#include "server/rpc/messages/operations.h"

namespace attnd::rpc {
namespace {

absl::StatusOr<std::span<std::byte>> Within(std::span<std::byte> region, std::string_view name,
                                            uint64_t offset, uint64_t bytes) {
  if (offset <= region.size() && bytes <= region.size() - offset) {
    return region.subspan(offset, bytes);
  }
  return Invalid(name, " has ", bytes, " bytes at offset ", offset, ", but the region has ",
                 region.size());
}

bool Overlap(std::span<const std::byte> a, std::span<const std::byte> b) {
  return !a.empty() && !b.empty() && a.begin() < b.end() && b.begin() < a.end();
}

}  // namespace

absl::StatusOr<DecodedCall> DecodeShared(const v1::SharedCall& request,
                                         const std::shared_ptr<const RegionTable::Region>& region,
                                         size_t reserved_bytes, ops::Backend& backend,
                                         v1::Result& result, std::vector<absl::Cord>& inputs) {
  ABSL_ASSIGN_OR_RETURN(DecodedCall call, Decode(request.call(), backend, result, region->token));
  const auto count = static_cast<int>(call.data.size());
  if (request.input_offsets_size() != count || request.input_bytes_size() != count) {
    return Invalid("input_offsets has ", request.input_offsets_size(), " entries and input_bytes ",
                   request.input_bytes_size(), ", but the call has ", count, " tensors");
  }
  ABSL_ASSIGN_OR_RETURN(
      std::span<std::byte> reply,
      Within(region->memory, "the reply's room", request.reply_offset(), request.reply_bytes()));
  const int64_t reply_bytes = TotalBytes(call.operation.outputs);
  if (std::ssize(reply) < reply_bytes) {
    return Invalid("reply_bytes is ", reply.size(), ", but the reply's tensors have ", reply_bytes);
  }
  call.shared = {region, region->memory, reply.first(reply_bytes)};
  if (Overlap(call.shared.reply, region->memory.first(reserved_bytes))) {
    return Invalid("reply_offset is ", request.reply_offset(), ", but the mailbox and its call ",
                   "take the first ", reserved_bytes, " bytes");
  }

  inputs.resize(count);
  for (int i = 0; i < count; ++i) {
    const std::string_view name = call.operation.inputs[i].name;
    if (!call.data[i]->empty()) {
      return Invalid(name, " has data in the call, but a shared call has all data in its region");
    }
    ABSL_ASSIGN_OR_RETURN(
        const std::span<std::byte> bytes,
        Within(region->memory, name, request.input_offsets(i), request.input_bytes(i)));
    if (Overlap(bytes, call.shared.reply)) return Invalid(name, " overlaps the reply's room");
    inputs[i] = absl::MakeCordFromExternal({reinterpret_cast<char*>(bytes.data()), bytes.size()},
                                           [region] {});
    call.data[i] = &inputs[i];
  }
  return call;
}

}  // namespace attnd::rpc

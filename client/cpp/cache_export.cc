// Moves a cache's contents out of a server and into one, a piece at a time.
#include <algorithm>
#include <string>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "attnd/client.h"
#include "client/cpp/cache_call.h"
#include "client/cpp/resumer.h"
#include "client/cpp/shared_deadline.h"
#include "client/cpp/tensor_form.h"

namespace attnd {
namespace {

using client_internal::CacheState;
using client_internal::SharedDeadline;

constexpr uint32_t kVersion = 2;
// Large enough to hide a call's fixed cost, and small enough not to hold other callers up.
constexpr uint64_t kMaxPieceBytes = 16 << 20;

// How much to move in one call, within the limits of the cache's server.
absl::StatusOr<int64_t> PieceBytes(const std::shared_ptr<CacheState>& cache,
                                   const SharedDeadline& time) {
  ABSL_ASSIGN_OR_RETURN(const v1::InfoReply info,
                        client_internal::CallOnCache<v1::InfoReply>(
                            cache, client_internal::kInfoMethod, v1::InfoRequest(), time.left()));
  const v1::Limits& limits = info.limits();
  uint64_t bytes = std::min(
      {kMaxPieceBytes, limits.request_bytes(), limits.reply_bytes(), limits.in_flight_bytes() / 4});
  // Padding makes the smallest heads eight times as large on a device.
  for (const v1::DeviceInfo& device : info.devices()) {
    bytes = std::min(bytes, device.memory_bytes() / 16);
  }
  return static_cast<int64_t>(bytes);
}

int64_t RowsInAPiece(int64_t piece_bytes, int64_t row_bytes) {
  return std::max<int64_t>(1, piece_bytes / std::max<int64_t>(1, row_bytes));
}

absl::Status AppendRows(const v1::Tensor& rows, v1::Tensor& tensor) {
  if (rows.shape_size() != 3)
    return absl::InternalError("reply: its keys or values are not [rows, heads, size]");
  if (tensor.shape().empty()) {
    tensor = rows;
    return absl::OkStatus();
  }
  absl::Cord data = tensor.data();
  data.Append(rows.data());
  tensor.set_data(data);
  tensor.set_shape(0, tensor.shape(0) + rows.shape(0));
  return absl::OkStatus();
}

absl::Status ReadLayer(const std::shared_ptr<CacheState>& cache, const v1::LayerInfo& info,
                       int64_t piece_bytes, const SharedDeadline& time, v1::LayerExport& layer) {
  const auto read = [&](const v1::ReadCacheRequest& request) {
    return Step(client_internal::kReadCache, TargetOf(cache, info.layer()), request, time.left());
  };
  layer.set_layer(info.layer());
  layer.set_length(info.length());
  if (info.recurrent()) {
    ABSL_ASSIGN_OR_RETURN(const v1::ReadCacheReply reply, read({}));
    *layer.mutable_state() = reply.state();
    return absl::OkStatus();
  }
  // The codes of the smallest heads take more than their floats, but no more than this.
  constexpr int kMinHeadBytes = 16;
  const auto head_bytes = [&](int32_t size) {
    return std::max(size * client_internal::FloatBytes(info.dtype()), kMinHeadBytes);
  };
  const int64_t step =
      RowsInAPiece(piece_bytes, int64_t{info.heads()} *
                                    (head_bytes(info.key_size()) + head_bytes(info.value_size())));
  if (info.latent()) layer.set_value_size(info.value_size());
  // A layer with no rows is read too, for its tensors' forms.
  for (int64_t first = info.first_kept(); first == info.first_kept() || first < info.length();
       first += step) {
    v1::ReadCacheRequest request;
    request.set_first(static_cast<int32_t>(first));
    request.set_count(static_cast<int32_t>(std::min(step, info.length() - first)));
    request.set_codes(true);
    ABSL_ASSIGN_OR_RETURN(const v1::ReadCacheReply reply, read(request));
    ABSL_RETURN_IF_ERROR(AppendRows(reply.k(), *layer.mutable_k()));
    if (info.latent()) continue;
    ABSL_RETURN_IF_ERROR(AppendRows(reply.v(), *layer.mutable_v()));
  }
  const auto describe = [&](v1::CodedHeads& coded, int32_t size) {
    coded.set_dtype(info.dtype());
    coded.set_size(size);
  };
  if (layer.k().dtype() == v1::DTYPE_CODES) describe(*layer.mutable_k_coded(), info.key_size());
  if (layer.v().dtype() == v1::DTYPE_CODES) describe(*layer.mutable_v_coded(), info.value_size());
  return absl::OkStatus();
}

// Checks what cutting the layer into pieces relies on. The server checks the rest.
absl::Status CheckLayer(const std::string& name, const v1::LayerExport& layer) {
  const auto refuse = [&](const auto&... reason) {
    return absl::InvalidArgumentError(absl::StrCat(name, reason...));
  };
  if (layer.has_k() != (layer.has_v() || layer.has_value_size()) ||
      layer.has_k() == layer.has_state()) {
    return refuse(" must have k and v, or else a state; or if it is latent, k and value_size");
  }
  if (layer.has_state()) return client_internal::CheckByteCount(name + ".state", layer.state());
  const v1::Tensor& k = layer.k();
  const v1::Tensor& v = layer.has_v() ? layer.v() : k;
  if (k.shape_size() != 3 || v.shape_size() != 3 || k.shape(0) != v.shape(0)) {
    return refuse(" has k of shape [", absl::StrJoin(k.shape(), ", "), "] and v of shape [",
                  absl::StrJoin(v.shape(), ", "),
                  "], but each must be [rows, heads, size] with the same rows");
  }
  if (k.shape(0) > layer.length()) {
    return refuse(" has ", k.shape(0), " rows, but a length of only ", layer.length());
  }
  ABSL_RETURN_IF_ERROR(client_internal::CheckByteCount(name + ".k", k));
  return client_internal::CheckByteCount(name + ".v", v);
}

absl::Status CheckExport(const v1::CacheExport& contents) {
  if (contents.version() < 1 || contents.version() > kVersion) {
    return absl::InvalidArgumentError(absl::StrCat("the export has version ", contents.version(),
                                                   ", but this client reads versions 1 to ",
                                                   kVersion));
  }
  for (int i = 0; i < contents.layers_size(); ++i) {
    const std::string name = absl::StrCat("layers[", i, "]");
    if (i > 0 && contents.layers(i).layer() <= contents.layers(i - 1).layer()) {
      return absl::InvalidArgumentError(absl::StrCat(
          name, " is layer ", contents.layers(i).layer(), " and follows layer ",
          contents.layers(i - 1).layer(), ", but layers must come once each and in order"));
    }
    ABSL_RETURN_IF_ERROR(CheckLayer(name, contents.layers(i)));
  }
  return absl::OkStatus();
}

int64_t RowBytes(const v1::Tensor& tensor) {
  return static_cast<int64_t>(tensor.data().size()) / std::max<int64_t>(1, tensor.shape(0));
}

v1::Tensor Rows(v1::Tensor tensor, int64_t first, int64_t count) {
  tensor.set_data(tensor.data().Subcord(first * RowBytes(tensor), count * RowBytes(tensor)));
  tensor.set_shape(0, count);
  return tensor;
}

absl::Status WriteLayer(Cache& cache, const v1::LayerExport& layer, int64_t piece_bytes,
                        const SharedDeadline& time) {
  v1::WriteCacheRequest request;
  if (layer.has_state()) {
    *request.mutable_state() = layer.state();
    request.add_lens(layer.length());
    return cache.Append(layer.layer(), request, time.left());
  }
  const int64_t rows = layer.k().shape(0);
  const int64_t step =
      RowsInAPiece(piece_bytes, RowBytes(layer.k()) + (layer.has_v() ? RowBytes(layer.v()) : 0));
  if (layer.has_value_size()) request.set_value_size(layer.value_size());
  if (layer.has_k_coded()) *request.mutable_k_coded() = layer.k_coded();
  if (layer.has_v_coded()) *request.mutable_v_coded() = layer.v_coded();
  request.set_first_position(static_cast<int32_t>(layer.length() - rows));
  // A layer with no rows is written too, for its length and sizes.
  for (int64_t first = 0; first == 0 || first < rows; first += step) {
    *request.mutable_k() = Rows(layer.k(), first, std::min(step, rows - first));
    if (layer.has_v()) *request.mutable_v() = Rows(layer.v(), first, std::min(step, rows - first));
    ABSL_RETURN_IF_ERROR(cache.Append(layer.layer(), request, time.left()));
    request.clear_first_position();
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<v1::CacheExport> Cache::Export(const CallOptions& options) const {
  const SharedDeadline time(options);
  // A fork is a snapshot, while this cache may go on changing.
  ABSL_ASSIGN_OR_RETURN(Cache snapshot, Fork(time.left()));
  ABSL_ASSIGN_OR_RETURN(const v1::CacheInfo info, snapshot.Describe(time.left()));
  ABSL_ASSIGN_OR_RETURN(const int64_t piece_bytes, PieceBytes(state_, time));
  v1::CacheExport contents;
  contents.set_version(kVersion);
  *contents.mutable_keep_layers() = info.keep_layers();
  *contents.mutable_keep_tokens() = info.keep_tokens();
  contents.set_key_bits(info.key_bits());
  contents.set_value_bits(info.value_bits());
  for (const v1::LayerInfo& layer : info.layers()) {
    ABSL_RETURN_IF_ERROR(
        ReadLayer(snapshot.state_, layer, piece_bytes, time, *contents.add_layers()));
  }
  // Should this fail, the destructor tries again.
  snapshot.Close(time.left()).IgnoreError();
  return contents;
}

absl::StatusOr<Cache> Client::ImportCache(const v1::CacheExport& contents,
                                          const CallOptions& options) {
  const SharedDeadline time(options);
  ABSL_RETURN_IF_ERROR(CheckExport(contents));
  v1::OpenCacheRequest request;
  *request.mutable_keep_layers() = contents.keep_layers();
  *request.mutable_keep_tokens() = contents.keep_tokens();
  request.set_key_bits(contents.key_bits());
  request.set_value_bits(contents.value_bits());
  ABSL_ASSIGN_OR_RETURN(Cache cache, OpenCache(request, time.left()));
  ABSL_ASSIGN_OR_RETURN(const int64_t piece_bytes, PieceBytes(cache.state_, time));
  for (const v1::LayerExport& layer : contents.layers()) {
    if (absl::Status status = WriteLayer(cache, layer, piece_bytes, time); !status.ok()) {
      // So that a caller who tries again finds the pages free.
      cache.Close(time.left()).IgnoreError();
      return absl::Status(status.code(),
                          absl::StrCat("layer ", layer.layer(), ": ", status.message()));
    }
  }
  return cache;
}

}  // namespace attnd

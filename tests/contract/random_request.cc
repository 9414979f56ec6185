#include "tests/contract/random_request.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <memory>
#include <vector>

#include "attnd/tensor.h"
#include "client/cpp/payload.h"
#include "google/protobuf/text_format.h"
#include "tests/support/dice.h"

namespace attnd::testing {
namespace {

// The draws that the requests of all operations share.
class RequestDice : public Dice {
 public:
  using Dice::Dice;

 protected:
  int64_t DivisorOf(int64_t n) {
    auto divisor = OneOf<int64_t>({1, 1, n, Between(1, static_cast<int32_t>(n))});
    while (n % divisor != 0) --divisor;
    return divisor;
  }

  v1::DType AnyFloat() { return OneOf({v1::DTYPE_FLOAT32, v1::DTYPE_FLOAT16, v1::DTYPE_BFLOAT16}); }
  v1::Layout AnyLayout() {
    return OneOf({v1::LAYOUT_PACKED, v1::LAYOUT_PACKED, v1::LAYOUT_BHLD, v1::LAYOUT_BLHD});
  }
  float Sink() { return OneIn(6) ? -kInf : static_cast<float>(Between(-20, 40)) / 10; }

  // Scattered, or in blocks that leave whole tiles empty or full.
  v1::Tensor DrawMask(const std::vector<int64_t>& outer, int64_t queries, int64_t keys) {
    std::vector<int64_t> shape = outer;
    shape.push_back(OneIn(3) ? 1 : queries);
    shape.push_back(OneIn(8) ? 1 : keys);
    while (shape.size() > 1 && shape.front() == 1 && OneIn(2)) shape.erase(shape.begin());
    const v1::DType dtype = OneOf(
        {v1::DTYPE_BOOL, v1::DTYPE_BOOL, v1::DTYPE_FLOAT32, v1::DTYPE_FLOAT16, v1::DTYPE_BFLOAT16});
    if (OneIn(2)) return RandomMask(dtype, shape, Seed());
    const int64_t block = OneOf({7, 64, 150});
    const int64_t phase = Between(0, 2);
    const int64_t columns = shape.back();
    return MaskWhere(
        dtype, shape,
        [&](int64_t i) { return (i / columns / block + i % columns / block) % 3 == phase; },
        Seed());
  }
};

class Generator : public RequestDice {
 public:
  using RequestDice::RequestDice;

  RequestSpec DrawHeads(v1::DType dtype) {
    RequestSpec spec{.dtype = dtype, .kv_heads = OneOf({1, 1, 2, 3})};
    const int64_t group = OneOf({1, 1, 1, 2, 3, 4, 6, 8, 16});
    spec.key_size = DrawHeadSize();
    spec.value_size = OneIn(4) ? DrawHeadSize() : spec.key_size;
    // The promised error is a norm, which over a handful of elements is a matter of luck.
    while (spec.kv_heads * group * spec.value_size < 32) ++spec.kv_heads;
    spec.heads = spec.kv_heads * group;
    return spec;
  }

  Request DrawRequest(RequestSpec spec, double work) {
    spec.layout = AnyLayout();
    spec.spare_rows = OneOf({0, 0, 1, 9});
    spec.shared_kv = spec.layout != v1::LAYOUT_PACKED && OneIn(4);
    spec.seed = Seed();
    DrawLengths(spec, work / static_cast<double>(spec.heads * (spec.key_size + spec.value_size)));
    Request request = NormalRequest(spec);
    DrawPositions(spec, request);
    DrawScores(spec, request);
    if (!OneIn(3)) DrawMasks(spec, request);
    request.set_return_lse(!OneIn(4));
    return request;
  }

 private:
  int64_t DrawHeadSize() {
    return OneOf({64, 64, 128, 128, 256, Between(1, 16), Between(17, 63), Between(65, 127),
                  Between(129, 255), Between(257, 576)});
  }

  // Mostly at the edges of the kernels' tiles.
  int32_t DrawLength() {
    const int32_t edge = OneOf({16, 32, 64, 80, 128, 160, 192, 256, 384}) + Between(-1, 1);
    return OneOf({edge, edge, edge, Between(0, 3), Between(1, 60), Between(200, 700)});
  }

  // Sequences of at most `pairs` query-key pairs in all.
  void DrawLengths(RequestSpec& spec, double pairs) {
    spec.q_lens.clear();
    spec.kv_lens.clear();
    for (int32_t left = OneOf({1, 1, 2, 3, 4, 6}); left > 0; --left) {
      int32_t keys = DrawLength();
      int32_t queries = OneIn(3) ? keys : DrawLength();
      int32_t& cut_first = OneIn(3) ? keys : queries;
      while (static_cast<double>(queries) * keys > pairs / left) {
        int32_t& longer = queries > keys ? queries : keys;
        (cut_first > 4 ? cut_first : longer) /= 2;
      }
      pairs -= static_cast<double>(queries) * keys;
      spec.q_lens.push_back(queries);
      spec.kv_lens.push_back(keys);
    }
  }

  void DrawPositions(const RequestSpec& spec, Request& request) {
    request.set_causal(OneIn(3));
    if (OneIn(4)) request.set_window_left(OneOf({0, Between(1, 20), DrawLength()}));
    if (OneIn(5)) request.set_window_right(OneOf({0, Between(1, 20), DrawLength()}));
    const auto offsets = OneOf<size_t>({0, 0, 1, spec.q_lens.size()});
    for (size_t i = 0; i < offsets; ++i) {
      request.add_q_offsets(
          OneOf({0, Between(-spec.q_lens[i], 0), Between(0, spec.kv_lens[i] + 9)}));
    }
  }

  void DrawScores(const RequestSpec& spec, Request& request) {
    if (OneIn(3)) {
      request.set_scale(OneOf({0.0f, -1.0f, 0.3f, 1.5f}) /
                        std::sqrt(static_cast<float>(spec.key_size)));
    }
    if (OneIn(4)) request.set_softcap(OneOf({0.5f, 3.0f, 50.0f}));
    if (OneIn(4)) request.set_max_bias(OneOf({2.0f, 8.0f}));
    const bool alibi = OneIn(4);
    const bool sinks = OneIn(4);
    for (int64_t head = 0; head < spec.heads; ++head) {
      if (alibi) request.add_alibi_slopes(static_cast<float>(Between(-2, 20)) / 256);
      if (sinks) request.add_sinks(Sink());
    }
  }

  void DrawMasks(const RequestSpec& spec, Request& request) {
    if (spec.layout != v1::LAYOUT_PACKED) {
      const Axes q(request.q(), spec.layout);
      *request.mutable_mask() = DrawMask({DivisorOf(q.batch), DivisorOf(spec.heads)}, q.length,
                                         Axes(request.k(), spec.layout).length);
      return;
    }
    if (spec.q_lens.size() == 1 && OneIn(2)) {
      *request.mutable_mask() = DrawMask({DivisorOf(spec.heads)}, spec.q_lens[0], spec.kv_lens[0]);
      return;
    }
    std::vector<v1::Tensor> masks;
    std::vector<int32_t> indices(spec.q_lens.size(), -1);
    // Backwards, so that no sequence finds its mask by its own number.
    for (size_t i = indices.size(); i-- > 0;) {
      if (OneIn(4)) continue;
      indices[i] = static_cast<int32_t>(masks.size());
      masks.push_back(DrawMask({DivisorOf(spec.heads)}, spec.q_lens[i], spec.kv_lens[i]));
    }
    *request.mutable_masks() = PackMaskList(masks, indices).value();
  }
};

class SoftmaxGenerator : public RequestDice {
 public:
  using RequestDice::RequestDice;

  v1::SoftmaxRequest Draw(v1::DType dtype, int64_t elements) {
    const int rank = Between(1, 4);
    const int axis = OneIn(2) ? 3 : Between(4 - rank, 3);
    std::vector<int64_t> shape = {1, 1, 1, 1};
    for (int i = 4 - rank; i < 4; ++i) shape[i] = OneOf({1, 2, 3, 4, 6, Between(5, 40)});
    shape[axis] = OneOf({Between(1, 40), Between(41, 300), 8 * Between(1, 128), Between(301, 5000),
                         Between(5001, 70000)});
    while (ElementCount(shape) > elements) {
      int64_t& size = shape[OneIn(8) ? axis : (axis + Between(1, 3)) % 4];
      size = (size + 1) / 2;
    }
    v1::SoftmaxRequest request = NormalSoftmax(dtype, Shape(shape).last(rank), Seed());
    if (axis != 3 || OneIn(2)) request.set_axis(axis - (OneIn(2) ? 4 : 4 - rank));
    if (OneIn(2)) request.set_scale(OneOf({0.0F, -1.0F, 0.125F, 2.0F}));
    if (OneIn(3)) request.set_max_bias(OneOf({2.0F, 8.0F}));
    if (axis != 1 && OneIn(3)) {
      for (int64_t head = 0; head < shape[1]; ++head) request.add_sinks(Sink());
    }
    if (OneIn(3)) return request;
    v1::Tensor& mask = *request.mutable_mask() =
        DrawMask({DivisorOf(shape[0]), DivisorOf(shape[1])}, shape[2], shape[3]);
    while (mask.shape_size() > rank) mask.mutable_shape()->erase(mask.shape().begin());
    return request;
  }
};

class GatedDeltaGenerator : public RequestDice {
 public:
  using RequestDice::RequestDice;

  GatedDeltaSpec DrawShape(v1::DType dtype, double work) {
    GatedDeltaSpec spec{.dtype = dtype, .g_per_channel = OneIn(5)};
    const auto size = [&] {
      return OneOf({64, 64, 128, 128, Between(1, 16), Between(17, 127), Between(17, 127),
                    Between(129, 256)});
    };
    spec.key_size = size();
    spec.value_size = OneIn(2) ? size() : spec.key_size;
    // The promised error is a norm, which over a handful of elements is a matter of luck.
    const int64_t fewest =
        std::max<int64_t>(OneOf({1, 1, 2}), (31 + spec.value_size) / spec.value_size);
    const int64_t more = fewest * OneOf({1, 1, 2, 3});
    std::array heads = {fewest, more, more * OneOf({1, 1, 2})};
    for (int i = 2; i > 0; --i) std::swap(heads[i], heads[Between(0, i)]);
    spec.q_heads = heads[0];
    spec.k_heads = heads[1];
    spec.v_heads = heads[2];

    const auto token_work =
        static_cast<double>(std::ranges::max(heads) * spec.key_size * spec.value_size);
    auto tokens = static_cast<int32_t>(std::clamp(work / token_work, 66.0, 1e4));
    const bool decode = OneIn(8);
    spec.lens.resize(OneOf({1, 1, 2, 3, 6}));
    for (int32_t& length : spec.lens) {
      const int32_t edge =
          64 * OneOf({1, 1, 2, 3, Between(4, 12), Between(13, 80)}) + Between(-1, 1);
      length = decode ? Between(0, 1) : OneOf({edge, edge, edge, Between(0, 3), Between(4, 200)});
      // Whole chunks go, so that an edge stays one.
      while (length > tokens) length = length >= 64 ? length - 64 : tokens;
      tokens -= length;
    }
    return spec;
  }

  v1::GatedDeltaRequest DrawOptions(GatedDeltaSpec spec) {
    spec.layout = AnyLayout();
    spec.spare_rows = OneOf({0, 0, 1, 9});
    spec.g_dtype = AnyFloat();
    spec.beta_dtype = AnyFloat();
    spec.shared_g = OneIn(4);
    spec.shared_beta = OneIn(4);
    spec.least_g = OneOf({-0.002F, -0.1F, -0.1F, -3.0F});
    spec.most_beta = OneOf({0.1F, 1.0F, 1.0F});
    spec.seed = Seed();
    v1::GatedDeltaRequest request = NormalGatedDelta(spec);
    if (!spec.g_per_channel && OneIn(6)) request.clear_g();
    if (OneIn(6)) request.clear_beta();
    if (OneIn(2)) request.clear_initial_state();
    if (OneIn(3)) request.set_scale(OneOf({-1.0F, 0.3F, 1.0F}));
    if (OneIn(3)) request.set_delta(OneIn(3));
    if (OneIn(3)) {
      request.set_l2norm(true);
      *request.mutable_k() = NormalTensor(spec.dtype, request.k().shape(), Seed());
    }
    if (OneIn(3)) {
      const Axes q(request.q(), spec.layout);
      const int64_t run = OneOf({1, 7, 70});
      const std::vector<int64_t> shape = {q.batch, q.length};
      *request.mutable_token_mask() =
          MaskWhere(v1::DTYPE_BOOL, Shape(shape).last(spec.layout == v1::LAYOUT_PACKED ? 1 : 2),
                    [&](int64_t i) { return run == 1 ? OneIn(4) : i / run % 3 == 1; });
    }
    return request;
  }
};

}  // namespace

Request RandomRequest(v1::DType dtype, double work, uint32_t seed) {
  Generator generator(seed);
  return generator.DrawRequest(generator.DrawHeads(dtype), work);
}

Request RandomRequestLike(const RequestSpec& like, double work, uint32_t seed) {
  return Generator(seed).DrawRequest(like, work);
}

v1::SoftmaxRequest RandomSoftmax(v1::DType dtype, int64_t elements, uint32_t seed) {
  return SoftmaxGenerator(seed).Draw(dtype, elements);
}

v1::GatedDeltaRequest RandomGatedDelta(v1::DType dtype, double work, uint32_t seed) {
  GatedDeltaGenerator generator(seed);
  return generator.DrawOptions(generator.DrawShape(dtype, work));
}

v1::GatedDeltaRequest RandomGatedDeltaLike(const GatedDeltaSpec& like, uint32_t seed) {
  return GatedDeltaGenerator(seed).DrawOptions(like);
}

std::string Describe(const google::protobuf::Message& request) {
  const std::unique_ptr<google::protobuf::Message> header(request.New());
  header->CopyFrom(request);
  client_internal::TakePayload(*header).IgnoreError();
  google::protobuf::TextFormat::Printer printer;
  printer.SetSingleLineMode(true);
  printer.SetUseShortRepeatedPrimitives(true);
  std::string text;
  return printer.PrintToString(*header, &text) ? text : "unprintable";
}

}  // namespace attnd::testing

#include "server/contexts/prefix_tree.h"

#include <algorithm>
#include <utility>

#include "server/contexts/token_chain.h"

namespace attnd::contexts {
namespace {

// A sequence's tokens, read a block at a time. After a failure they are all 0.
class TokenCursor {
 public:
  TokenCursor(const PrefixTree::Sequence& sequence, PrefixTree::Reader read)
      : sequence_(&sequence), read_(read) {}

  int32_t operator()(int32_t position) {
    if (position / kBlockTokens != block_ && !failed_) {
      block_ = position / kBlockTokens;
      tokens_ = read_(*sequence_, block_);
      failed_ = tokens_.empty();
    }
    return failed_ ? 0 : tokens_[position % kBlockTokens];
  }

  bool failed() const { return failed_; }

 private:
  const PrefixTree::Sequence* sequence_;
  PrefixTree::Reader read_;
  int32_t block_ = -1;
  std::vector<int32_t> tokens_;
  bool failed_ = false;
};

// Up to `limit`, which is within both.
int32_t SharedLength(std::span<const uint64_t> chain, auto& tokens,
                     std::span<const uint64_t> other_chain, auto& other_tokens, int32_t limit) {
  const auto equal_blocks = std::ranges::mismatch(chain, other_chain).in1 - chain.begin();
  auto length = static_cast<int32_t>(std::min<int64_t>(equal_blocks * kBlockTokens, limit));
  while (length < limit && tokens(length) == other_tokens(length)) ++length;
  return length;
}

}  // namespace

void PrefixTree::Insert(Sequence& added, Reader read) {
  TokenCursor tokens(added, read);
  Node* node = &Descend(added.length, tokens);
  int32_t shared = 0;
  int32_t other_token = 0;
  if (node->depth > 0) {
    Sequence& other = AnyUnder(*node);
    TokenCursor other_tokens(other, read);
    shared = SharedLength(added.chain, tokens, other.chain, other_tokens,
                          std::min(added.length, node->depth));
    if (shared < other.length) other_token = other_tokens(shared);
    if (other_tokens.failed()) return;
  }
  const int32_t token = shared < added.length ? tokens(shared) : 0;
  if (tokens.failed()) return;

  while (node->parent != nullptr && node->parent->depth >= shared) node = node->parent;
  if (node->depth > shared) {
    Node& fork = AddNode(shared);
    Attach(*node->parent, node->token, fork);
    Attach(fork, other_token, *node);
    node = &fork;
  }
  // That child exists only if checksums have collided. The sequence then ends short of its length.
  if (shared < added.length && !node->children.contains(token)) {
    Node& leaf = AddNode(added.length);
    Attach(*node, token, leaf);
    node = &leaf;
  }
  node->ending.push_back(&added);
  added.node = node;
}

void PrefixTree::Remove(Sequence& sequence) {
  Node* node = std::exchange(sequence.node, nullptr);
  std::erase(node->ending, &sequence);
  while (node->parent != nullptr && node->ending.empty() && node->children.size() < 2) {
    Node* parent = node->parent;
    parent->children.erase(node->token);
    if (!node->children.empty()) Attach(*parent, node->token, *node->children.begin()->second);
    nodes_.erase(node->place);
    node = parent;
  }
}

PrefixTree::Match PrefixTree::Find(std::span<const int32_t> tokens, std::span<const uint64_t> chain,
                                   bool whole, Reader read) {
  const auto length = static_cast<int32_t>(tokens.size());
  const auto token_at = [tokens](int32_t position) { return tokens[position]; };
  Node* node = &Descend(length, token_at);
  if (node->depth == 0) return {};
  Sequence& nearest = AnyUnder(*node);
  TokenCursor nearest_tokens(nearest, read);
  const int32_t shared =
      SharedLength(chain, token_at, nearest.chain, nearest_tokens, std::min(length, node->depth));
  if (nearest_tokens.failed()) return {};
  if (!whole) return {&nearest, shared};
  while (node != nullptr && (node->depth > shared || node->ending.empty())) node = node->parent;
  return node == nullptr ? Match() : Match{node->ending.front(), node->depth};
}

PrefixTree::Node& PrefixTree::Descend(int32_t length,
                                      absl::FunctionRef<int32_t(int32_t)> token_at) {
  Node* node = &nodes_.front();
  while (node->depth < length && !node->children.empty()) {
    const auto child = node->children.find(token_at(node->depth));
    if (child == node->children.end()) break;
    node = child->second;
  }
  return *node;
}

// Always the same one, so that callers with one prompt share its pages.
PrefixTree::Sequence& PrefixTree::AnyUnder(Node& node) {
  Node* below = &node;
  while (below->ending.empty()) below = below->children.begin()->second;
  return *below->ending.front();
}

PrefixTree::Node& PrefixTree::AddNode(int32_t depth) {
  const auto place = nodes_.insert(nodes_.end(), {.depth = depth});
  place->place = place;
  return *place;
}

void PrefixTree::Attach(Node& parent, int32_t token, Node& child) {
  parent.children[token] = &child;
  child.parent = &parent;
  child.token = token;
}

}  // namespace attnd::contexts

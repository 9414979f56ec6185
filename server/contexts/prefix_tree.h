#ifndef ATTND_SERVER_CONTEXTS_PREFIX_TREE_H_
#define ATTND_SERVER_CONTEXTS_PREFIX_TREE_H_

#include <cstdint>
#include <list>
#include <map>
#include <span>
#include <vector>

#include "absl/functional/function_ref.h"

namespace attnd::contexts {

// Finds, among sequences of tokens that stay on disk, the one that shares the longest prefix with
// another. It is a Patricia tree: it keeps only the positions where sequences part and their tokens
// there. A search looks at just those, and ends at a sequence that shares as much as any. So it
// reads one block, and takes the same time among any number of unrelated sequences. Not
// thread-safe.
class PrefixTree {
 private:
  struct Node;

 public:
  struct Sequence {
    // At least 1.
    int32_t length = 0;
    // ChainOf its tokens.
    std::vector<uint64_t> chain;
    // The tree's own, and null outside one.
    Node* node = nullptr;
  };

  // Gives that block of a sequence's tokens, or none if it cannot.
  using Reader = absl::FunctionRef<std::vector<int32_t>(const Sequence&, int32_t block)>;

  struct Match {
    Sequence* sequence = nullptr;
    int32_t length = 0;
  };

  PrefixTree() : nodes_(1) {}
  PrefixTree(const PrefixTree&) = delete;
  PrefixTree& operator=(const PrefixTree&) = delete;

  // `added` must stay where it is until it is removed. If a block cannot be read, nothing is
  // changed.
  void Insert(Sequence& added, Reader read);
  void Remove(Sequence& sequence);
  bool empty() const { return nodes_.size() == 1; }

  // With `whole`, only a sequence that is all a prefix of `tokens`, whose chain is `chain`. If a
  // block cannot be read, nothing is found.
  Match Find(std::span<const int32_t> tokens, std::span<const uint64_t> chain, bool whole,
             Reader read);

 private:
  struct Node {
    // All sequences here and below agree on so many tokens.
    int32_t depth = 0;
    Node* parent = nullptr;
    // Its key among its parent's children.
    int32_t token = 0;
    std::map<int32_t, Node*> children;
    // Those of length `depth`. But for the root, a node without any has two children or more.
    std::vector<Sequence*> ending;
    std::list<Node>::iterator place;
  };

  // Follows the tokens that `token_at` gives, without checking those in between.
  Node& Descend(int32_t length, absl::FunctionRef<int32_t(int32_t)> token_at);
  static Sequence& AnyUnder(Node& node);
  Node& AddNode(int32_t depth);
  static void Attach(Node& parent, int32_t token, Node& child);

  // The root first. A tree that owned its nodes would be destroyed by a recursion as deep as
  // itself.
  std::list<Node> nodes_;
};

}  // namespace attnd::contexts

#endif  // ATTND_SERVER_CONTEXTS_PREFIX_TREE_H_

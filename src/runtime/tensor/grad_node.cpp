#include "runtime/tensor/grad_node.h"

#include <algorithm>
#include <atomic>
#include <iterator>

#include "support/error.h"

namespace warmfuse::runtime {
namespace {

constinit std::atomic<std::uint64_t> last_sequence = 0;

class SpentNode final : public GradNode {
 public:
  SpentNode(std::vector<Edge> sources, Device device) : GradNode(1, std::move(sources)), device_(device) {}
  Tensors apply(const Visit& /*visit*/) override { fail_spent(); }
  Device device(int /*output*/) const override { return device_; }

 private:
  Device device_;
};

}  // namespace

// Leaves come last, so a pass that fails on the way has changed no `grad()`.
GradNode::GradNode(int outputs, std::vector<Edge> next)
    : outputs_(outputs), next_(std::move(next)), sequence_(next_.empty() ? 0 : ++last_sequence) {}

GradNode::~GradNode() {
  thread_local std::vector<Edge>* orphans = nullptr;
  if (orphans != nullptr) {
    std::ranges::move(next_, std::back_inserter(*orphans));
    return;
  }
  orphans = &next_;
  while (!next_.empty()) {
    const Edge last = std::move(next_.back());
    next_.pop_back();
  }
  orphans = nullptr;
}

Edge spent_edge(std::vector<Edge> sources, Device device) {
  return {std::make_shared<SpentNode>(std::move(sources), device), 0};
}

void fail_spent() {
  fail("backward: an earlier backward pass has freed this graph's saved values; pass retain_graph = true to that one");
}

}  // namespace warmfuse::runtime

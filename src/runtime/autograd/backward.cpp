#include "runtime/autograd/backward.h"

#include <algorithm>
#include <atomic>
#include <limits>
#include <map>
#include <unordered_map>
#include <utility>

#include "ir/differentiate.h"
#include "ir/gradient_path.h"
#include "runtime/gradient/gradient.h"
#include "runtime/record/recorder.h"
#include "runtime/record/segment_node.h"
#include "support/error.h"
#include "support/log.h"
#include "support/process_mutex.h"
#include "support/trace.h"
#include "warmfuse/autograd.h"

namespace warmfuse::runtime {
namespace {

using ir::Id;
using ir::Op;

/// A hook or a custom op may start a pass within a pass.
thread_local int open_passes = 0;

using Listeners = std::vector<std::shared_ptr<BackwardListener>>;

/// Lets a process that has none take no lock.
constinit std::atomic<bool> any_listener = false;

Listeners& all_listeners() {
  static auto* const instance = new Listeners;
  return *instance;
}

Listeners joining_listeners(const BackwardOptions& options) {
  if (!any_listener.load(std::memory_order_relaxed)) return {};
  const std::scoped_lock lock(process_mutex(Lock::Functions));
  Listeners joining = all_listeners();
  std::erase_if(joining, [&](const auto& listener) { return !listener->joins(options); });
  return joining;
}

/// A pass first goes through what is still being recorded, and then through the nodes of what has run.
class BackwardPass {
 public:
  BackwardPass(const Tensors* targets, const BackwardOptions& options) : targets_(targets), options_(options) {
    if (leaves_collect() && open_passes == 0) listeners_ = joining_listeners(options);
    ++open_passes;
    if (targets == nullptr) return;
    results_.resize(targets->size());
    for (std::size_t i = 0; i < targets->size(); ++i) {
      const Edge& edge = (*targets)[i].impl()->edge;
      if (!edge) continue;
      captures_[edge.node.get()].push_back({edge, i});
      earliest_capture_ = std::min(earliest_capture_, edge.node->sequence());
    }
  }

  BackwardPass(const BackwardPass&) = delete;
  BackwardPass& operator=(const BackwardPass&) = delete;
  ~BackwardPass() { --open_passes; }

  Tensors run(const Tensors& outputs, const Tensors& seeds, std::span<const Start> starts) {
    // In a compiled function, the pass is mostly recorded and runs as part of the call.
    const bool is_recorded = recording().depth > 0;
    trace::Span span(trace::Category::Autograd, is_recorded ? "record backward" : "backward");
    if (is_recorded) {
      with_recording([&] { through_recording(outputs, seeds); });
    } else {
      for (std::size_t i = 0; i < outputs.size(); ++i) send(outputs[i].impl()->edge, seeds[i]);
    }
    for (const auto& [edge, grad] : starts) send(edge, grad);
    std::int64_t nodes = 0;
    std::int64_t leaves = 0;
    const auto visit_next = [&] {
      auto entry = queue_.extract(std::prev(queue_.end()));
      ++(entry.mapped().node->leaf() != nullptr ? leaves : nodes);
      visit(*entry.mapped().node, entry.mapped().visit);
    };
    while (!queue_.empty() && (listeners_.empty() || !is_at_last_node())) visit_next();
    if (!listeners_.empty()) {
      // The last node shares a program with the listeners' work, which so starts while that node's work goes on.
      const AccountScope account;
      with_recording([&] {
        records_nodes_ = true;
        while (!queue_.empty()) visit_next();
        for (const auto& listener : listeners_) listener->after_pass(finished_);
      });
    }
    if (span) span.args().add("nodes", nodes).add("leaves", leaves);
    if (log_enabled(Topic::Autograd)) {
      log(Topic::Autograd, fmt::format("{}: {} through {} backward nodes to {} leaves", options_.op,
                                       is_recorded ? "recorded, and went" : "went", nodes, leaves));
    }
    return std::move(results_);
  }

 private:
  struct Waiting {
    std::shared_ptr<GradNode> node;
    Visit visit;
  };
  /// The latest node runs first. Leaves, which share sequence 0, go by arrival, so that programs repeat exactly.
  using Order = std::pair<std::uint64_t, std::int64_t>;
  struct Capture {
    Edge edge;
    std::size_t result;
  };

  /// A node that is recorded lends the recording its function's account.
  struct AccountScope {
    std::shared_ptr<Account> outer = recording().account;
    ~AccountScope() { recording().account = outer; }
  };

  bool leaves_collect() const { return targets_ == nullptr || options_.leaves_collect; }

  /// Whether only leaves are left after the next node.
  bool is_at_last_node() const {
    const auto next = queue_.rbegin();
    return (queue_.size() == 1 || std::next(next)->first.first == 0) &&
           std::ranges::all_of(next->second.node->next(), [](const Edge& edge) { return !edge || edge.is_leaf(); });
  }

  /// A derivative finishes the gradients of its sources from the last to the first.
  void note_finished(std::size_t count_before) {
    std::reverse(finished_.begin() + static_cast<std::ptrdiff_t>(count_before), finished_.end());
  }

  /// Whether a gradient sent along `edge` can matter.
  bool wants(const Edge& edge) {
    if (!edge || targets_ == nullptr) return static_cast<bool>(edge);
    for (std::vector<GradNode*> stack{edge.node.get()}; !stack.empty();) {
      GradNode* const node = stack.back();
      const std::size_t depth = stack.size();
      bool leads = captures_.contains(node);
      if (node->sequence() > earliest_capture_ && !leads_.contains(node)) {
        for (const Edge& next : node->next()) {
          const auto known = leads_.find(next.node.get());
          if (next && known == leads_.end()) stack.push_back(next.node.get());
          leads = leads || (known != leads_.end() && known->second);
        }
      }
      if (stack.size() > depth) continue;
      leads_.try_emplace(node, leads);
      stack.pop_back();
    }
    return leads_.at(edge.node.get());
  }

  /// Whether it does lead to a target. `wants` is quicker, but does not tell a node's outputs apart.
  bool is_on_the_way(const Edge& edge) {
    if (!wants(edge) || targets_ == nullptr) return wants(edge);
    const auto key = [](const Edge& each) { return std::pair(each.node.get(), each.index); };
    for (std::vector<Edge> stack{edge}; !stack.empty();) {
      const Edge top = stack.back();
      const std::size_t depth = stack.size();
      bool leads = is_captured(top);
      if (!leads && !on_the_way_.contains(key(top))) {
        for (const Edge& next : edges_after(top)) {
          if (!wants(next)) continue;
          const auto known = on_the_way_.find(key(next));
          if (known == on_the_way_.end()) stack.push_back(next);
          leads = leads || (known != on_the_way_.end() && known->second);
        }
      }
      if (stack.size() > depth) continue;
      on_the_way_.try_emplace(key(top), leads);
      stack.pop_back();
    }
    return on_the_way_.at(key(edge));
  }

  bool is_captured(const Edge& edge) const {
    const auto captures = captures_.find(edge.node.get());
    if (captures == captures_.end()) return false;
    return edge.is_leaf() ||
           std::ranges::any_of(captures->second, [&](const Capture& each) { return each.edge.index == edge.index; });
  }

  /// Leaves are visited last, so whole gradients would pile up until then. A recorded pass leaves that to the compiler.
  bool is_taken(const Edge& edge, const Tensor& grad) const {
    if (recording().depth > 0 || edge.form() != GradientForm::Dense || !edge.node->hooks.empty()) return false;
    const Tensor leaf(edge.node->leaf()->lock());
    return leaf.defined() && leaf.impl()->edge.node == edge.node &&
           std::ranges::any_of(listeners_, [&](const auto& listener) { return listener->takes(leaf, grad); });
  }

  void send(const Edge& edge, const Tensor& given) {
    if (!given.defined() || !wants(edge)) return;
    const Tensor grad = given.to(edge.device());
    if (!listeners_.empty() && edge.is_leaf()) {
      finished_.push_back(edge.node.get());
      if (is_taken(edge, grad)) return;
    }
    const std::int64_t arrival =
        edge.node->sequence() == 0 ? arrivals_.try_emplace(edge.node.get(), std::ssize(arrivals_)).first->second : 0;
    Waiting& waiting = queue_[{edge.node->sequence(), arrival}];
    if (!waiting.node) {
      waiting.node = edge.node;
      waiting.visit.grads.resize(static_cast<std::size_t>(edge.node->outputs()));
    }
    Tensor& sum = waiting.visit.grads[edge.index];
    sum = sum.defined() ? add_gradients(edge.form(), sum, grad) : grad;
  }

  void visit(GradNode& node, Visit& visit) {
    visit.retain_graph = options_.retain_graph;
    visit.create_graph = options_.create_graph;
    visit.recorded = records_nodes_;
    visit.whole.resize(visit.grads.size());
    observe(node, visit);
    for (const Edge& next : node.next()) visit.wanted.push_back(wants(next));
    const bool collects = node.leaf() != nullptr && leaves_collect();
    if (!collects && std::ranges::find(visit.wanted, true) == visit.wanted.end()) return;
    const Tensors grads = node.apply(visit);
    const std::size_t finished = finished_.size();
    for (std::size_t i = 0; i < grads.size(); ++i) send(node.next()[i], grads[i]);
    note_finished(finished);
  }

  /// Shows the hooks, and then the targets or the tensor that retains it, the whole gradient of each output.
  void observe(GradNode& node, Visit& visit) {
    const auto captures = node.leaf() != nullptr && leaves_collect() ? captures_.end() : captures_.find(&node);
    if (node.hooks.empty() && node.retained.empty() && captures == captures_.end()) return;
    const auto all_hooks = node.hooks;  // A hook may remove itself.
    const std::span<const Capture> all_captures =
        captures == captures_.end() ? std::span<const Capture>() : captures->second;
    for (int output = node.outputs() - 1; output >= 0; --output) {
      const Tensor retainer = retainer_of(node, output);
      if (!retainer.defined() &&
          std::ranges::none_of(all_hooks, [&](const auto& hook) { return hook->output == output; }) &&
          std::ranges::none_of(all_captures, [&](const Capture& capture) { return capture.edge.index == output; })) {
        continue;
      }
      if (!is_on_the_way({node.shared_from_this(), output})) continue;
      node.complete(visit, output);
      Tensor& grad = visit.grads[output];
      if (!grad.defined()) continue;
      for (const auto& hook : all_hooks) {
        if (hook->output != output) continue;
        forbid_replay("its backward pass calls a hook");
        grad = new_handle(grad);  // The hook may write to it.
        const Tensor replacement = hook->call(grad);
        grad = new_handle(grad);  // Or keep it.
        if (!replacement.defined()) continue;
        check_gradient("a hook's result", replacement, grad.dtype(), grad.shape());
        grad = replacement.to(grad.device());
      }
      for (const Capture& capture : all_captures) {
        if (capture.edge.index == output) results_[capture.result] = new_handle(grad);
      }
      if (retainer.defined()) retain(retainer, grad);
    }
  }

  /// The tensor that is to collect an output's gradient, if any.
  static Tensor retainer_of(const GradNode& node, int output) {
    for (const GradNode::Retained& retained : node.retained) {
      TensorPtr tensor = retained.output == output ? retained.tensor.lock() : nullptr;
      if (tensor && tensor->edge.node.get() == &node && tensor->edge.index == output) return Tensor(std::move(tensor));
    }
    return {};
  }

  static void retain(const Tensor& tensor, const Tensor& grad) {
    const Tensor earlier = tensor.grad();
    tensor.set_grad(earlier.defined() ? add_gradients(GradientForm::Dense, earlier, grad) : new_handle(grad));
  }

  /// The tensors with a pending history that retain their gradients, and lie on `path` before a target.
  Tensors inner_retainers(const Recording& r, ir::GradientPath path, std::span<const Id> wanted,
                          std::span<const Edge> edges) {
    if (targets_ != nullptr) {
      std::vector<Id> ends;
      for (std::size_t i = 0; i < wanted.size(); ++i) {
        if (i >= edges.size() || is_on_the_way(edges[i])) ends.push_back(wanted[i]);
      }
      path.narrow_to(r.builder.program, ends);
    }
    Tensors retainers;
    for (const Recording::History& history : r.histories) {
      TensorPtr tensor = history.tensor.lock();
      if (tensor && tensor->retains_grad && tensor->has_pending_history() && path.contains(tensor->carrier))
        retainers.emplace_back(std::move(tensor));
    }
    return retainers;
  }

  void through_recording(const Tensors& outputs, const Tensors& seeds) {
    Recording& r = recording();
    if (r.watcher != nullptr) r.watcher->note_differentiation();
    std::vector<Id> roots;
    std::vector<ir::Seed> starts;
    for (std::size_t i = 0; i < outputs.size(); ++i) {
      with_recording([&] {  // Each output may be on a device of its own.
        roots.push_back(value_of(options_.op, outputs[i]).id);
        starts.push_back({.value = roots.back(), .grad = value_of(options_.op, seeds[i]).id});
      });
    }
    const ir::GradientPath path(r.builder.program, roots, first_that_matters(r));

    std::vector<Id> wanted;
    std::vector<Edge> edges;
    for (const Id id : path.nodes()) {
      const int source = static_cast<int>(r.marks(id).source) - 1;
      if (source < 0 || !wants(r.sources[source].edge)) continue;
      wanted.push_back(id);
      edges.push_back(r.sources[source].edge);
    }
    std::vector<std::size_t> inner_targets;
    for (std::size_t i = 0; i < results_.size(); ++i) {
      const TensorImpl& target = *(*targets_)[i].impl();
      if (!target.has_pending_history() || !path.contains(target.carrier)) continue;
      wanted.push_back(target.carrier);
      inner_targets.push_back(i);
    }
    const Tensors retainers = r.has_retainers ? inner_retainers(r, path, wanted, edges) : Tensors();
    for (const Tensor& retainer : retainers) wanted.push_back(retainer.impl()->carrier);
    if (wanted.empty()) return;
    if (!options_.retain_graph) {
      for (const Id id : path.used_up(r.builder.program, wanted)) r.marks(id).spent = true;
      r.has_spent_nodes = true;
    }

    const std::vector<ir::Value> grads = record_derivative(r.builder, starts, wanted);
    for (std::size_t i = 0; i < edges.size(); ++i) send(edges[i], tensor_of(grads[i], edges[i].device()));
    note_finished(0);
    auto grad = grads.begin() + std::ssize(edges);
    for (const std::size_t i : inner_targets) results_[i] = tensor_of(*grad++, (*targets_)[i].device());
    for (const Tensor& retainer : retainers) retain(retainer, tensor_of(*grad++, retainer.device()));
  }

  /// If all targets are in the recording, the gradient need not be followed to what came before them.
  Id first_that_matters(const Recording& r) const {
    if (targets_ == nullptr || !captures_.empty()) return 0;
    Id first = r.builder.program.size();
    for (const Tensor& target : *targets_) {
      if (target.impl()->has_pending_history()) first = std::min(first, target.impl()->carrier);
    }
    return first;
  }

  /// A marker leaves the work to a miss. A derivative with a history of its own is written out at once, as which
  /// leaves it depends on decides which gradients exist later.
  std::vector<ir::Value> record_derivative(ir::Builder& builder, const std::vector<ir::Seed>& seeds,
                                           const std::vector<Id>& wanted) const {
    if (options_.create_graph) return differentiate(builder, seeds, wanted);
    std::vector<Id> operands;
    operands.reserve(2 * seeds.size() + wanted.size());
    for (const ir::Seed& seed : seeds) operands.push_back(seed.value);
    for (const ir::Seed& seed : seeds) operands.push_back(seed.grad);
    operands.insert(operands.end(), wanted.begin(), wanted.end());
    const Id marker = builder.add(Op::Backward, DType::Bool, {}, operands, ir::attr::Backward{std::ssize(seeds)}).id;
    std::vector<ir::Value> grads;
    grads.reserve(wanted.size());
    for (const Id id : wanted)
      grads.push_back(builder.add(Op::Gradient, builder[id].dtype(), builder[id].shape(), {marker},
                                  ir::attr::Number{std::ssize(grads)}));
    return grads;
  }

  const Tensors* targets_;
  BackwardOptions options_;
  Tensors results_;
  std::unordered_map<const GradNode*, std::vector<Capture>> captures_;
  /// No node up to this one leads on to a target.
  std::uint64_t earliest_capture_ = std::numeric_limits<std::uint64_t>::max();
  std::unordered_map<const GradNode*, bool> leads_;
  std::map<std::pair<GradNode*, int>, bool> on_the_way_;
  std::unordered_map<const GradNode*, std::int64_t> arrivals_;
  std::map<Order, Waiting> queue_;
  Listeners listeners_;
  /// For those: the leaves as they are sent gradients.
  std::vector<const GradNode*> finished_;
  bool records_nodes_ = false;
};

Tensors run_pass(const Tensors& outputs, const Tensors& seeds, std::span<const Start> starts, const Tensors* targets,
                 const BackwardOptions& options) {
  const GradMode mode(options.create_graph);
  // What the pass records belongs to the backward, so that it fuses with the derivative.
  const OriginScope role(options.create_graph ? builder().origin.role : ir::Role::Backward);
  return BackwardPass(targets, options).run(outputs, seeds, starts);
}

}  // namespace

Tensors run_backward(const Tensors& outputs, const Tensors& seeds, const Tensors* targets,
                     const BackwardOptions& options) {
  return run_pass(outputs, seeds, {}, targets, options);
}

void run_backward(std::span<const Start> starts, const BackwardOptions& options) {
  run_pass({}, {}, starts, nullptr, options);
}

void add_listener(std::shared_ptr<BackwardListener> listener) {
  const std::scoped_lock lock(process_mutex(Lock::Functions));
  all_listeners().push_back(std::move(listener));
  any_listener = true;
}

void remove_listener(const std::shared_ptr<BackwardListener>& listener) {
  const std::scoped_lock lock(process_mutex(Lock::Functions));
  std::erase(all_listeners(), listener);
  any_listener = !all_listeners().empty();
}

}  // namespace warmfuse::runtime

#include "runtime/record/segment_node.h"

#include <algorithm>
#include <map>
#include <ranges>
#include <utility>

#include "ir/gradient_path.h"
#include "ir/layout.h"
#include "runtime/record/modes.h"
#include "runtime/record/recorder.h"
#include "runtime/run/events.h"
#include "runtime/run/segment.h"
#include "support/error.h"

namespace warmfuse::runtime {
namespace {

/// The values that one forward run saved. Their memory goes back to the pool when the lease ends.
class Lease {
 public:
  Lease(std::vector<Array> values, std::shared_ptr<Account> account)
      : values_(std::move(values)), account_(std::move(account)) {
    for (const Array& value : values_) bytes_ += value.bytes();
    note_lease(account_.get(), 1, bytes_);
  }
  Lease(const Lease&) = delete;
  Lease& operator=(const Lease&) = delete;
  ~Lease() { note_lease(account_.get(), -1, bytes_); }

  const Array& operator[](std::ptrdiff_t index) const { return values_[index]; }

 private:
  std::vector<Array> values_;
  std::shared_ptr<Account> account_;
  std::int64_t bytes_ = 0;
};

std::ptrdiff_t position_in(const std::vector<ir::Id>& sorted, ir::Id id) {
  return std::ranges::lower_bound(sorted, id) - sorted.begin();
}

std::vector<Edge> reached_sources(Segment& segment) {
  for (std::size_t i = 0; i < segment.sources.size(); ++i) {
    if (!segment.compiled->needs.reached[i]) segment.sources[i] = {};
  }
  return {std::move_iterator(segment.sources.begin()), std::move_iterator(segment.sources.end())};
}

/// The unrepeatable values count as further outputs, which only the history of a gradient leads to.
int output_count(const ir::BackwardNeeds& needs) {
  return static_cast<int>(needs.outputs.size() + needs.unrepeatable.size());
}

/// A whole compiled call, or one eager op, as a single node of the autograd graph.
class SegmentNode final : public GradNode {
 public:
  SegmentNode(Segment& segment, std::vector<Array> saved)
      : GradNode(output_count(segment.compiled->needs), reached_sources(segment)),
        forward_(segment.compiled),
        account_(segment.account),
        scalars_(segment.scalars),
        spent_(needs().outputs.size()),
        renames_(segment.renames),
        arrow_(trace::enabled() ? trace::flow_start(arrow_name) : 0) {
    for (int i = 0; i < results(); ++i) {
      const Device home = segment.outputs[needs().outputs[i].position].tensor->device();
      if (home != forward_->device) moved_outputs_.emplace(i, home);
    }
    for (const ir::Id id : needs().unrepeatable) {
      Array& value = saved[position_in(needs().saved, id)];
      if (value.buffer->is_shared()) value = value.copy_to(value.device);
    }
    inputs_.reserve(forward_->kept_inputs.size());
    for (const int input : forward_->kept_inputs) inputs_.push_back(std::move(segment.inputs[input]));
    for (std::vector<Array>* arrays : {&inputs_, &saved}) {
      for (Array& array : *arrays) {
        // Or the next write to another part of that buffer would copy all of it.
        if (array.is_patchwork && 2 * array.bytes() < array.buffer->size()) {
          array = array.dense_copy();
          has_own_strides_ = true;
        } else if (array.buffer->may_change()) {
          array = array.copy_to(array.device);
        }
      }
    }
    if (!inputs_.empty() || !saved.empty()) lease_.emplace(std::move(saved), account_);
  }

  Device device(int output) const override {
    const auto moved = moved_outputs_.find(output);
    return moved == moved_outputs_.end() ? forward_->device : moved->second;
  }

  Tensors apply(const Visit& visit) override {
    std::vector<ir::Id> wanted;
    for (std::size_t i = 0; i < visit.wanted.size(); ++i) {
      if (visit.wanted[i]) wanted.push_back(needs().sources[i]);
    }
    Tensors found = differentiate(visit, std::move(wanted), !visit.retain_graph);
    Tensors grads(visit.wanted.size());
    auto next_found = found.begin();
    for (std::size_t i = 0; i < grads.size(); ++i) {
      if (visit.wanted[i]) grads[i] = std::move(*next_found++);
    }
    return grads;
  }

  void complete(Visit& visit, int output) override {
    if (!needs().outputs[output].feeds_another) return;
    visit.grads[output] = differentiate(visit, {output_id(output)}, false)[0];
    if (visit.grads[output].defined()) visit.grads[output] = visit.grads[output].to(device(output));
    visit.whole[output] = true;
  }

  std::vector<Edge> edges_after(int output) {
    const ir::Id root = output_id(output);
    const ir::GradientPath path(forward_->program(), {&root, 1});
    std::vector<Edge> edges;
    for (std::size_t i = 0; i < next().size(); ++i) {
      if (path.contains(needs().sources[i])) edges.push_back(next()[i]);
    }
    for (int i = 0; i < outputs(); ++i) {
      if (output_id(i) != root && path.contains(output_id(i))) edges.push_back({shared_from_this(), i});
    }
    return edges;
  }

 private:
  const ir::BackwardNeeds& needs() const { return forward_->needs; }
  int results() const { return static_cast<int>(needs().outputs.size()); }
  ir::Id output_id(int output) const {
    if (output >= results()) return needs().unrepeatable[output - results()];
    return forward_->program().outputs[needs().outputs[output].position];
  }

  bool only_takes_views() const {
    return std::ranges::all_of(forward_->program().nodes, [](const ir::Node& node) {
      return node.op == ir::Op::Input || (kind(node.op) == ir::OpKind::View && node.op != ir::Op::Replicate);
    });
  }

  /// Ends the lease. While the graph of some output is whole, the inputs stay, to compute it again from.
  void release(const std::vector<bool>& spends) {
    if (inputs_.empty() && !lease_) return;  // It keeps nothing, so it can run any number of times.
    lease_.reset();
    for (std::size_t i = 0; i < spends.size(); ++i) spent_[i] = spent_[i] || spends[i];
    if (std::ranges::find(spent_, false) == spent_.end()) inputs_.clear();
  }

  Tensors differentiate(const Visit& visit, std::vector<ir::Id> wanted, bool releases) {
    // A view that was taken before the call needs nothing from then, and so becomes a part of the call.
    const bool joins_call = recording().depth > 0 && !visit.create_graph && only_takes_views();
    if (!joins_call) end_segment("its backward pass goes on into history from before the call");
    const bool is_recorded = joins_call || visit.recorded;
    ir::BackwardRequest request{.seeds = {},
                                .wanted = std::move(wanted),
                                .use_saved = lease_ && (!visit.create_graph || !needs().unrepeatable.empty()),
                                .create_graph = visit.create_graph};
    std::vector<const Tensor*> seeds;
    std::vector<Array> seed_arrays;
    for (int i = 0; i < outputs(); ++i) {
      if (!visit.grads[i].defined()) continue;
      if (i < results() ? spent_[i] : !lease_) fail_spent();
      const Tensor& seed = *seeds.emplace_back(&visit.grads[i]);
      if (visit.create_graph) update_history(seed);
      if (!is_recorded) seed_arrays.push_back(array_of("backward", seed));
      request.seeds.push_back({.output = output_id(i),
                               .strides = is_recorded ? ir::dense_strides(seed.shape()) : seed_arrays.back().strides,
                               .tracked = visit.create_graph && seed.requires_grad(),
                               .whole = visit.whole[i]});
    }

    if (is_recorded) return record([&] { return record_backward(request, seeds, releases); });
    if (visit.create_graph) end_segment("");  // For the seeds' histories.
    const SpareSegment spare;
    Segment& segment = *spare;
    segment.compiled = backward_core(request);
    segment.renames = renames_;
    segment.arrow = std::exchange(arrow_, 0);
    segment.account = account_;
    segment.scalars = scalars_;
    const ir::BackwardProgram& backward = segment.compiled->source;
    const ir::Id first_seed = forward_->program().size();
    segment.inputs.reserve(backward.inputs.size());
    for (const ir::Id id : backward.inputs)
      segment.inputs.push_back(id >= first_seed ? std::move(seed_arrays[id - first_seed]) : Array(kept(id)));
    if (visit.create_graph) {
      for (const ir::Id id : backward.sources) {
        segment.sources.push_back(id >= first_seed ? seeds[id - first_seed]->impl()->edge : history_of(id));
      }
    }
    Tensors grads;
    grads.reserve(backward.gradients.size());
    for (const int position : backward.gradients)
      grads.push_back(position < 0 ? Tensor() : segment.add_output(forward_->device));
    run(segment);
    if (releases) release(backward.spends);
    return grads;
  }

  /// Appends the backward program to the open recording.
  Tensors record_backward(const ir::BackwardRequest& request, std::span<const Tensor* const> seeds, bool releases) {
    const CompiledPtr kept_program =
        obtain_program(content_of(request).finish(), [&] { return make_backward(request); });
    const ir::BackwardProgram* const backward = &kept_program->source;

    Recording& r = recording();
    if (!r.account) r.account = account_;
    const std::int64_t first_scalar = std::ssize(r.scalars);
    r.scalars.insert(r.scalars.end(), scalars_.begin(), scalars_.end());
    const ir::Id first_seed = forward_->program().size();
    auto input = backward->inputs.begin();
    ir::PerNode<ir::Id> ids;
    for (ir::Node node : backward->program.nodes) {
      if (node.op == ir::Op::Input) {
        const ir::Id id = *input++;
        const Tensor tensor = id >= first_seed ? *seeds[id - first_seed] : make_tensor(kept(id));
        ids.push_back(record([&] { return detach(value_of("backward", tensor)).id; }));
        continue;
      }
      for (ir::Id& operand : node.inputs) operand = ids[operand];
      if (has(node.op, ir::ReadsSlot))
        node.attrs = ir::attr::Slot{node.attrs.as<ir::attr::Slot>().index + first_scalar};
      node.tracked = false;
      ids.push_back(r.builder.append(std::move(node)).id);
    }
    Tensors grads;
    for (const int position : backward->gradients) {
      grads.push_back(position < 0 ? Tensor()
                                   : tensor_of(r.builder[ids[backward->program.outputs[position]]], forward_->device));
    }
    if (releases) release(backward->spends);
    return grads;
  }

  /// Of a gradient source, an output of the forward or an unrepeatable value.
  Edge history_of(ir::Id id) {
    if (std::ranges::binary_search(needs().sources, id)) return next()[position_in(needs().sources, id)];
    const int output =
        *std::ranges::lower_bound(std::views::iota(0, results()), id, {}, [&](int i) { return output_id(i); });
    if (output < results() && output_id(output) == id) return {shared_from_this(), output};
    return {shared_from_this(), results() + static_cast<int>(position_in(needs().unrepeatable, id))};
  }

  const Array& kept(ir::Id id) const {
    if (forward_->program()[id].op == ir::Op::Input) return inputs_[position_in(needs().inputs, id)];
    return lease_.value()[position_in(needs().saved, id)];
  }

  /// Valid until this thread's next call.
  cache::Hasher& content_of(const ir::BackwardRequest& request) const {
    thread_local cache::Hasher content;
    content.clear();
    content.add(forward_->id).add_all(request.wanted).add(request.use_saved).add(request.create_graph);
    for (std::size_t i = 0; has_own_strides_ && i < inputs_.size(); ++i) content.add_all(inputs_[i].strides);
    for (const auto& seed : request.seeds)
      content.add(seed.output).add_all(seed.strides).add(seed.tracked).add(seed.whole);
    return content;
  }

  ir::BackwardProgram make_backward(const ir::BackwardRequest& request) const {
    ir::BackwardProgram backward = ir::backward_program(forward_->program(), needs(), request);
    backward.is_batched = forward_->source.is_batched;
    // A saved value may have turned out to be a view of another.
    const std::vector<ir::Id> inputs = inputs_of(backward.program);
    for (std::size_t i = 0; i < inputs.size(); ++i) {
      if (backward.inputs[i] < forward_->program().size())
        backward.program.nodes[inputs[i]].attrs = ir::attr::Strides{kept(backward.inputs[i]).strides};
    }
    return backward;
  }

  CompiledPtr backward_core(const ir::BackwardRequest& request) const {
    const trace::Span span(trace::Category::Hash, "find core");
    cache::Hasher& content = content_of(request);
    const auto make = [&] { return make_backward(request); };
    const auto explain = [&] {
      return stated(fmt::format("a new backward pass, from {} of {} outputs to {} gradients{}", request.seeds.size(),
                                outputs(), request.wanted.size(), request.create_graph ? ", with create_graph" : ""));
    };
    return obtain_backward(content, forward_->device, thread_modes.core_maker, account_.get(), make, explain);
  }

  CompiledPtr forward_;
  std::shared_ptr<Account> account_;
  std::vector<Bits> scalars_;  ///< With the random keys, so that masks are drawn again and never stored.
  std::vector<Array> inputs_;
  bool has_own_strides_ = false;  ///< Whether those may differ from the forward's.
  std::optional<Lease> lease_;
  std::vector<bool> spent_;  ///< Per output.
  /// The outputs that live on another device than the program ran on.
  std::map<int, Device> moved_outputs_;
  exec::ModuleRenames renames_;
  std::uint64_t arrow_;  ///< Leads to the first backward run.
};

void assign_histories(Segment& segment, std::span<Array> saved) {
  const Compiled& compiled = *segment.compiled;
  if (!segment.spent.empty()) {
    const Edge spent = spent_edge(segment.sources, compiled.device);
    for (const TensorPtr& tensor : segment.spent) tensor->edge = spent;
  }
  if (compiled.needs.outputs.empty()) return;
  const std::shared_ptr<GradNode> node = std::make_shared<SegmentNode>(
      segment, std::vector(std::move_iterator(saved.begin()), std::move_iterator(saved.end())));
  for (int i = 0; i < std::ssize(compiled.needs.outputs); ++i) {
    const TensorPtr& tensor = segment.outputs[compiled.needs.outputs[i].position].tensor;
    tensor->edge = {node, i};
    if (tensor->retains_grad) node->retained.push_back({i, tensor});
  }
}

}  // namespace

std::vector<Edge> edges_after(const Edge& edge) {
  auto* const segment = dynamic_cast<SegmentNode*>(edge.node.get());
  return segment != nullptr ? segment->edges_after(edge.index) : edge.node->next();
}

void run(Segment& segment) { execute(segment, assign_histories); }

}  // namespace warmfuse::runtime

#include "runtime/distributed/micro_batch.h"

#include <algorithm>
#include <array>
#include <limits>
#include <utility>

#include "ir/gradient_path.h"
#include "ir/layout.h"
#include "runtime/capture/trace.h"
#include "runtime/record/modes.h"
#include "runtime/record/portion.h"
#include "support/error.h"
#include "support/settings.h"

namespace warmfuse {

distributed::ChunkScope::ChunkScope(int chunk) : previous_(runtime::builder().origin.chunk) {
  if (chunk < 0 || chunk > std::numeric_limits<std::int16_t>::max()) fail("ChunkScope: {} is no chunk's number", chunk);
  runtime::builder().origin.chunk = static_cast<std::int16_t>(chunk);
}

distributed::ChunkScope::~ChunkScope() { runtime::builder().origin.chunk = previous_; }

namespace runtime {
namespace {

Traced trace_loss(const std::shared_ptr<Account>& account, const distributed::Pipeline::Loss& loss,
                  const Tensors& arguments) {
  Modes inner = modes();
  inner.origin.chunk = passes::no_chunk;
  const ModeScope scope(inner);
  const auto function = [&](const Tensors& batch) {
    const Tensor value = loss(batch);
    if (value.defined() && (value.numel() != 1 || !is_floating(value.dtype())))
      fail("Pipeline: the loss is {}{}, and must be a single real number", value.dtype(), value.shape());
    return Tensors{value};
  };
  return trace_function(account, Purpose::Cut, function, arguments);
}

/// For each input, the leaf in whose storage it lies, if there is one: the body may have read it through a view.
std::vector<TensorPtr> leaves_behind_inputs(const Signature& signature) {
  std::unordered_map<const Storage*, TensorPtr> leaves;
  for (const TensorPtr& tensor : signature.state) {
    if (tensor->own_leaf) leaves.try_emplace(own_elements(Tensor(tensor)).impl()->storage.get(), tensor);
  }
  std::vector<TensorPtr> behind;
  behind.reserve(signature.inputs.size());
  for (const Signature::Input& input : signature.inputs)
    behind.push_back(input.tensor ? leaves[input.tensor->storage.get()] : nullptr);
  return behind;
}

/// The stages must record one program, though each has freed the parameters of the others.
void take_state_as_dense(Traced& traced) {
  const std::vector<ir::Id> inputs = inputs_of(traced.program);
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    const Signature::Input& input = traced.signature.inputs[i];
    if (input.kind != Signature::Kind::State || input.of_view) continue;
    const bool is_parameter = !input.tensor->storage->listeners.empty();
    if (traced.inputs[i].is_dense() || (is_parameter && has_released_elements(Tensor(input.tensor))))
      traced.program.nodes[inputs[i]].attrs = ir::attr::Strides{ir::dense_strides(traced.inputs[i].shape)};
  }
}

/// Adds the marker of a backward pass, and makes its gradients further outputs.
ir::Program with_backward(ir::Program forward, const std::vector<ir::Id>& wanted, double seed) {
  if (wanted.empty()) return forward;
  ir::Builder joint(std::move(forward));
  joint.origin.role = ir::Role::Backward;
  const ir::Value loss = joint[joint.program.outputs[0]];
  std::vector<ir::Id> operands{loss.id, constant_like(loss, seed).id};
  operands.insert(operands.end(), wanted.begin(), wanted.end());
  const ir::Id marker = joint.add(ir::Op::Backward, DType::Bool, {}, operands, ir::attr::Backward{1}).id;
  for (std::int64_t i = 0; i < std::ssize(wanted); ++i) {
    const ir::Value source = joint[wanted[i]];
    joint.program.outputs.push_back(
        joint.add(ir::Op::Gradient, source.dtype(), source.shape(), {marker}, ir::attr::Number{i}).id);
  }
  return std::move(joint.program);
}

}  // namespace

MicroBatchRecorder::MicroBatchRecorder(std::shared_ptr<Account> account, int chunks, int micro_batches)
    : account_(std::move(account)),
      chunks_(chunks),
      micro_batches_(micro_batches),
      programs_(settings().core_cache_bytes) {}

MicroBatch MicroBatchRecorder::record(const distributed::Pipeline::Loss& loss, const Tensors& arguments) {
  Traced traced = trace_loss(account_, loss, arguments);
  const auto refuse = [&](std::string_view cause) { fail("{}: {}", account_->name, refusal_for(Purpose::Cut, cause)); };
  if (!traced.signature.writes.empty()) refuse("it changes a tensor in place");

  take_state_as_dense(traced);
  MicroBatch batch;
  std::vector<ir::Id> wanted;
  const ir::GradientPath path(traced.program, traced.program.outputs);
  for (const Signature::Source& source : traced.signature.sources) {
    if (!path.contains(source.value) || !source.tensor) continue;
    if (!source.edge.is_leaf()) refuse("it uses a tensor with a history from before the call");
    wanted.push_back(source.value);
    batch.trained.push_back(source.tensor);
    batch.forms.push_back(source.edge.form());
  }
  batch.program = cut(std::move(traced.program), wanted);
  batch.device = traced.device;
  batch.inputs = std::move(traced.inputs);
  batch.input_tensors = leaves_behind_inputs(traced.signature);
  batch.scalars = std::move(traced.scalars);
  return batch;
}

std::shared_ptr<const CutProgram> MicroBatchRecorder::cut(ir::Program forward, const std::vector<ir::Id>& wanted) {
  // The forward and the backward become jobs of their own, so no scan may hold parts of both.
  const passes::PassMask disabled = account_->disabled | passes::disabled_passes(settings().disable_passes) |
                                    passes::disabled_passes(std::array<std::string, 2>{"fuse_heads", "chunk_logits"});
  cache::Hasher hasher;
  hash_into(hasher, forward);
  const cache::Key id = hasher.add_all(wanted).add(chunks_).add(micro_batches_).add(disabled).finish();
  if (auto known = programs_.find(id)) return known;

  for (const ir::Node& node : forward.nodes) {
    if (node.origin.chunk >= chunks_) {
      fail("Pipeline: the model has a chunk {}, but the stages times chunks_per_stage are only {}", node.origin.chunk,
           chunks_);
    }
  }
  ir::Program whole = with_backward(passes::assign_chunks(std::move(forward)), wanted, 1.0 / micro_batches_);
  whole = passes::optimise(passes::prepare(std::move(whole), disabled), disabled);

  auto made = std::make_shared<CutProgram>();
  made->id = id;
  made->jobs = passes::cut_jobs(whole, chunks_);
  made->inputs = inputs_of(whole);
  made->loss = whole.outputs.front();
  made->gradients.assign(whole.outputs.begin() + 1, whole.outputs.end());
  const auto value = [&](ir::Id node) -> CutProgram::Value& {
    return made->values.try_emplace(node, CutProgram::Value{whole[node].dtype, whole[node].shape}).first->second;
  };
  for (int i = 0; i < std::ssize(made->inputs); ++i) value(made->inputs[i]).input = i;
  for (int job = 0; job < std::ssize(made->jobs); ++job) {
    for (const ir::Id input : made->jobs[job].inputs) value(input).readers.push_back(job);
    for (const ir::Id output : made->jobs[job].outputs) value(output).maker = job;
  }
  return programs_.insert(id, std::move(made), whole.size() * std::int64_t{sizeof(ir::Node)});
}

}  // namespace runtime
}  // namespace warmfuse

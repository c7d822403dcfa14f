// ONNX models: loading one, and calling what loads with inputs of the shapes that it declares.

#include <algorithm>

#include "fuzz/checks.h"
#include "fuzz/onnx/graphs.h"
#include "fuzz/rehearsal.h"
#include "onnx/graph.h"
#include "temporary_folder.h"
#include "warmfuse/onnx.h"
#include "warmfuse/ops.h"

namespace warmfuse::fuzz {
namespace {

/// Loops may take 100,000 turns, for which there is no time here.
void shorten_loops(pb::ModelProto& model) {
  for (pb::NodeProto* const node : all_in<pb::NodeProto>(model)) {
    if (node->op_type() != "Loop" || node->input_size() == 0) continue;
    pb::TensorProto& turns = *model.mutable_graph()->add_initializer();
    turns.set_name("turns " + std::to_string(model.graph().initializer_size()));
    turns.set_data_type(pb::TensorProto::INT64);
    turns.add_int64_data(node->input(0).size() % 3);
    node->set_input(0, turns.name());
  }
}

/// Ones, which take no memory at any size.
Tensor input_for(const pb::TypeProto::Tensor& type, const Tensor& one) {
  Shape shape;
  for (const auto& size : type.shape().dim())
    shape.push_back(size.has_dim_value() && size.dim_value() >= 0 ? size.dim_value() : 3);
  const DType dtype = onnx::dtype_of_code(type.elem_type()).value_or(DType::Float32);
  return is_floating(dtype) ? one.to(dtype).expand(shape) : ones(shape, dtype);
}

bool read_model(std::string_view input, std::int64_t most_elements) {
  static const std::filesystem::path path = [] {
    write_bytes(scratch_folder() / "onnx/data", std::string(64, '?'));
    return scratch_folder() / "onnx/model.onnx";
  }();
  pb::ModelProto message;
  const bool is_parsed = message.ParseFromString(std::string(input));
  if (is_parsed) shorten_loops(message);
  write_bytes(path, is_parsed ? message.SerializeAsString() : input);
  std::unique_ptr<onnx::Model> model;
  // NOLINTNEXTLINE(modernize-make-unique): a model cannot be moved.
  if (!accepts(path.string(), [&] { model.reset(new onnx::Model(onnx::load(path))); })) return false;

  if (most_elements >= 0) {
    const std::filesystem::path copy = path.parent_path() / "copy.onnx";
    model->save(copy);
    const auto is_same = [](const auto& a, const auto& b) {
      return a.first == b.first && elements_of(a.second) == elements_of(b.second);
    };
    require(std::ranges::equal(model->state_dict(), onnx::load(copy).state_dict(), is_same),
            "a saved model has other weights");
  }
  static const Tensor one = ones({}).requires_grad_();
  const auto call = [&] {
    Tensors inputs;
    for (const pb::ValueInfoProto& info : message.graph().input()) {
      if (std::ranges::count(message.graph().initializer(), info.name(), &pb::TensorProto::name) == 0)
        inputs.push_back(input_for(info.type().tensor_type(), one));
    }
    return (*model)(inputs);
  };
  // An index is checked when the program runs, by an op that no longer knows its node.
  return accepts(": ", [&] { rehearse(call, most_elements); });
}

}  // namespace

std::vector<Reader> onnx_readers() {
  return {{.name = "onnx",
           .seeds = onnx_models,
           .read = [](std::string_view input) { return read_model(input, -1); },
           .mutate = mutated_model,
           .rounds = 1000},
          {.name = "onnx_run",
           .seeds = onnx_models,
           .read = [](std::string_view input) { return read_model(input, 10'000); },
           .mutate = mutated_model,
           .rounds = 8}};
}

}  // namespace warmfuse::fuzz

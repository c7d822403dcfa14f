// From a graph that was not read from a file to messages.

#include <algorithm>
#include <unordered_map>

#include "onnx/file/proto.h"
#include "support/error.h"
#include "warmfuse/version.h"

namespace warmfuse::onnx {
namespace {

class GraphWriter {
 public:
  explicit GraphWriter(const Contents& contents) {
    for (const Port& port : contents.graph.inputs) names_.emplace(port.slot, port.name);
    for (const Port& port : contents.graph.outputs) names_.emplace(port.slot, port.name);
    for (const Stored& stored : contents.stored) {
      if (!stored.name.empty()) names_.emplace(stored.slot, stored.name);
    }
    while (std::ranges::any_of(names_, [&](const auto& entry) { return entry.second.starts_with(prefix_); }))
      prefix_ += '_';
  }

  void add_stored(const Stored& stored, pb::GraphProto& graph) {
    if (!stored.name.empty()) {
      pb::TensorProto& message = *graph.add_initializer();
      message.set_name(stored.name);
      return describe(stored.value, message);
    }
    add_node({.type = "Constant",
              .outputs = {stored.slot},
              .attributes = {{.name = "value", .kind = Attribute::Kind::Tensor, .tensor = stored.value}}},
             graph);
  }

  void add_graph(const Graph& graph, pb::GraphProto& message) {
    message.set_name(fmt::format("graph_{}", graphs_++));
    for (const Port& port : graph.inputs) describe(port, *message.add_input());
    for (const Node& node : graph.nodes) add_node(node, message);
    for (const Port& port : graph.outputs) describe(port, *message.add_output());
  }

  Tensors weights;

 private:
  std::string name_for(Slot slot) const {
    const auto found = names_.find(slot);
    return found != names_.end() ? found->second : slot == no_slot ? "" : prefix_ + std::to_string(slot);
  }

  void describe(const Port& port, pb::ValueInfoProto& info) const {
    info.set_name(name_for(port.slot));
    pb::TypeProto::Tensor& type = *info.mutable_type()->mutable_tensor_type();
    type.set_elem_type(static_cast<int>(code_of(port.dtype.value())));
    pb::TensorShapeProto& shape = *type.mutable_shape();
    for (const std::int64_t size : port.shape.value()) shape.add_dim()->set_dim_value(size);
  }

  void describe(const Value& value, pb::TensorProto& message) {
    message.set_data_type(static_cast<int>(code_of(value.dtype())));
    for (const std::int64_t size : value.shape()) message.add_dims(size);
    if (value.known() == nullptr) {
      leave_for_weight(message, weights.size());
      weights.push_back(value.tensor());
      return;
    }
    std::string& bytes = *message.mutable_raw_data();
    for (const Bits& element : value.known()->elements)
      bytes.append(reinterpret_cast<const char*>(&element), size_of(value.dtype()));
  }

  void add_node(const Node& node, pb::GraphProto& graph) {
    pb::NodeProto& message = *graph.add_node();
    message.set_op_type(node.type);
    for (const Slot slot : node.inputs) message.add_input(name_for(slot));
    for (const Slot slot : node.outputs) message.add_output(name_for(slot));
    for (const Attribute& attribute : node.attributes) {
      pb::AttributeProto& out = *message.add_attribute();
      out.set_name(attribute.name);
      if (attribute.kind == Attribute::Kind::Integer) {
        out.set_type(pb::AttributeProto::INT);
        out.set_i(attribute.integers.at(0));
      } else if (attribute.kind == Attribute::Kind::IntegerList) {
        out.set_type(pb::AttributeProto::INTS);
        for (const std::int64_t number : attribute.integers) out.add_ints(number);
      } else if (attribute.kind == Attribute::Kind::Texts) {
        out.set_type(pb::AttributeProto::STRING);
        out.set_s(attribute.texts.at(0));
      } else if (attribute.graph) {
        out.set_type(pb::AttributeProto::GRAPH);
        add_graph(*attribute.graph, *out.mutable_g());
      } else {
        out.set_type(pb::AttributeProto::TENSOR);
        describe(attribute.tensor, *out.mutable_t());
      }
    }
  }

  std::unordered_map<Slot, std::string> names_;
  /// Of the values that have no name. No name starts so.
  std::string prefix_ = "v_";
  int graphs_ = 0;
};

}  // namespace

void write_file(const std::filesystem::path& path, const Contents& contents) {
  constexpr int ir_version_of_opset = 8;
  Skeleton skeleton;
  pb::ModelProto& model = *skeleton.model;
  model.set_ir_version(ir_version_of_opset);
  model.set_producer_name("warmfuse");
  model.set_producer_version(std::string(version()));
  model.add_opset_import()->set_version(written_opset);
  GraphWriter writer(contents);
  for (const Stored& stored : contents.stored) writer.add_stored(stored, *model.mutable_graph());
  writer.add_graph(contents.graph, *model.mutable_graph());
  write_file(path, skeleton, writer.weights);
}

}  // namespace warmfuse::onnx

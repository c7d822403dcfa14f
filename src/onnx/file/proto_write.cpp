// Writing a skeleton with its weights, and making one from a graph.

#include <algorithm>
#include <optional>
#include <unordered_map>

#include "onnx/file/proto.h"
#include "support/error.h"
#include "support/file.h"
#include "support/text.h"
#include "warmfuse/version.h"

namespace warmfuse::onnx {
namespace {

void empty_out(pb::TensorProto& message) {
  std::string().swap(*message.mutable_raw_data());  // Clearing alone would keep the memory.
  message.clear_raw_data();
  message.clear_float_data();
  message.clear_double_data();
  message.clear_int32_data();
  message.clear_external_data();
  message.clear_data_location();
}

void add_external_entry(pb::TensorProto& message, const std::string& key, const std::string& value) {
  message.set_data_location(pb::TensorProto::EXTERNAL);
  pb::StringStringEntryProto& entry = *message.add_external_data();
  entry.set_key(key);
  entry.set_value(value);
}

/// In a skeleton, the only external data is a weight's number.
void leave_for_weight(pb::TensorProto& message, std::size_t number) {
  empty_out(message);
  add_external_entry(message, "weight", std::to_string(number));
}

/// In the dtype that `message` has.
std::string bytes_for(const pb::TensorProto& message, const Tensor& tensor) {
  if (!std::ranges::equal(message.dims(), tensor.shape()))
    fail("the weight '{}' has become {}, which its graph does not take", excerpt(message.name()), tensor.shape());
  const DType dtype = dtype_of_code(message.data_type()).value();
  std::string bytes(tensor.numel() * size_of(dtype), '\0');
  tensor.read(dtype, std::as_writable_bytes(std::span(bytes)));
  return bytes;
}

/// All that the reader has read of a graph.
void for_each_tensor(pb::GraphProto& graph, FunctionRef<void(pb::TensorProto&)> visit) {
  for (pb::TensorProto& tensor : *graph.mutable_initializer()) visit(tensor);
  for (pb::NodeProto& node : *graph.mutable_node()) {
    for (pb::AttributeProto& attribute : *node.mutable_attribute()) {
      if (!attribute.ref_attr_name().empty()) continue;
      if (attribute.type() == pb::AttributeProto::TENSOR) visit(*attribute.mutable_t());
      if (attribute.type() == pb::AttributeProto::GRAPH) for_each_tensor(*attribute.mutable_g(), visit);
    }
  }
}

/// Saving under another name must leave the model that was loaded as it is.
void check_spares_source(const std::filesystem::path& written, const std::filesystem::path& model,
                         const Skeleton& skeleton) {
  if (!skeleton.source_data.contains(weakly_canonical(absolute(written))) || !exists(skeleton.source)) return;
  if (weakly_canonical(absolute(model)) == canonical(skeleton.source)) return;
  fail("that would overwrite '{}', which holds the weights of '{}'; choose another name", printable(written.string()),
       printable(skeleton.source.string()));
}

/// Replaces the file at `path` by `model`, whose external data is in the file `data`.
void publish_model(const std::filesystem::path& path, pb::ModelProto& model, const std::filesystem::path& data,
                   std::optional<PendingFile>& data_file) {
  for_each_tensor(*model.mutable_graph(), [&](pb::TensorProto& message) {
    if (message.data_location() == pb::TensorProto::EXTERNAL)
      message.mutable_external_data(0)->set_value(data.filename().string());
  });
  if (static_cast<std::int64_t>(model.ByteSizeLong()) > most_file_bytes)
    fail("its graph and constants take 2 GiB or more, which no ONNX file holds");
  PendingFile file(path);
  const std::string bytes = model.SerializeAsString();
  file.write(std::as_bytes(std::span(bytes)));
  if (data_file) data_file->publish_durably();
  file.publish_durably();
}

/// Makes the messages of a graph that was not read from a file.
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

void settle(Skeleton& skeleton, const std::vector<Slot>& weights) {
  for (const auto& [message, tensor] : skeleton.tensors) {
    for (const pb::StringStringEntryProto& entry : message->external_data()) {
      if (message->data_location() == pb::TensorProto::EXTERNAL && entry.key() == "location")
        skeleton.source_data.insert(weakly_canonical(skeleton.source.parent_path() / entry.value()));
    }
  }
  for (std::size_t i = 0; i < weights.size(); ++i) {
    pb::TensorProto* const message = skeleton.initializers.at(weights[i]);
    leave_for_weight(*message, i);
    skeleton.tensors.erase(message);
  }
  for (const auto& [message, tensor] : skeleton.tensors) {
    if (message->data_location() != pb::TensorProto::EXTERNAL) continue;
    empty_out(*message);
    message->set_raw_data(bytes_for(*message, tensor));
  }
  skeleton.initializers.clear();
  skeleton.tensors.clear();
}

void write_file(const std::filesystem::path& path, const Skeleton& skeleton, const Tensors& weights) {
  // A runtime can map a weight that starts on a page. A smaller one stays in the model.
  constexpr std::int64_t page = 4096;
  constexpr std::int64_t framing = 64;
  pb::ModelProto model = *skeleton.model;
  std::vector<std::pair<pb::TensorProto*, Tensor>> open;
  auto total = static_cast<std::int64_t>(model.ByteSizeLong());
  for_each_tensor(*model.mutable_graph(), [&](pb::TensorProto& message) {
    if (message.data_location() != pb::TensorProto::EXTERNAL) return;
    const Tensor& weight = weights.at(std::stoul(message.external_data(0).value()));
    open.emplace_back(&message, weight);
    total += framing + (weight.numel() * size_of(dtype_of_code(message.data_type()).value()));
  });
  const bool splits = skeleton.had_external_data || total > most_file_bytes;
  const std::filesystem::path data_path = path.string() + ".data";
  check_spares_source(path, path, skeleton);
  if (splits) check_spares_source(data_path, path, skeleton);
  // Two files cannot be replaced in one step, and an old model must never meet new data. So the model first moves to a
  // copy of the new data under an unused name.
  std::filesystem::path interim_path = data_path;
  for (int number = 1; exists(symlink_status(interim_path)); ++number)
    interim_path = fmt::format("{}.{}", data_path.string(), number);
  std::optional<PendingFile> data_file;
  std::optional<PendingFile> interim_file;
  std::int64_t offset = 0;
  for (const auto& [message, weight] : open) {
    std::string bytes = bytes_for(*message, weight);
    empty_out(*message);
    if (!splits || std::ssize(bytes) < page) {
      message->set_raw_data(std::move(bytes));
      continue;
    }
    if (!data_file) {
      data_file.emplace(data_path);
      if (exists(path) && exists(data_path))
        interim_file.emplace(interim_path, static_cast<mode_t>(status(data_path).permissions()));
    }
    offset += (page - (offset % page)) % page;
    data_file->write_at(offset, std::as_bytes(std::span(bytes)));
    if (interim_file) interim_file->write_at(offset, std::as_bytes(std::span(bytes)));
    add_external_entry(*message, "location", "");
    add_external_entry(*message, "offset", std::to_string(offset));
    add_external_entry(*message, "length", std::to_string(bytes.size()));
    offset += std::ssize(bytes);
  }
  if (interim_file) publish_model(path, model, interim_path, interim_file);
  publish_model(path, model, data_path, data_file);
  if (interim_file) remove(interim_path);
}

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

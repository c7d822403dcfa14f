// From messages to a graph whose values have slots, and whose nodes have operators.

#include <fmt/ranges.h>

#include <algorithm>
#include <deque>
#include <map>
#include <set>

#include "onnx/file/proto.h"
#include "onnx/operator.h"
#include "support/text.h"

namespace warmfuse::onnx {
namespace {

// Fields that came after version 1.12 of the library.
constexpr int node_overload_field = 8;
constexpr int function_defaults_field = 11;
constexpr int function_overload_field = 13;
constexpr int value_metadata_field = 4;

bool is_standard_domain(const std::string& domain) { return domain.empty() || domain == "ai.onnx"; }

template <class Imports>
std::optional<int> standard_opset(const Imports& imports) {
  for (const pb::OperatorSetIdProto& entry : imports) {
    if (is_standard_domain(entry.domain())) return std::clamp<std::int64_t>(entry.version(), 0, 1'000'000);
  }
  return std::nullopt;
}

std::string overload_of(const google::protobuf::MessageLite& message, int field) {
  const std::vector<std::string> texts = fields_numbered(message, field);
  return texts.empty() ? "" : texts.back();
}

/// PyTorch's exporter notes whether an initializer was a parameter, or else the values that it was computed from.
Stored::Note note_in(const pb::ValueInfoProto& info) {
  for (const std::string& bytes : fields_numbered(info, value_metadata_field)) {
    pb::StringStringEntryProto entry;
    if (!entry.ParseFromString(bytes)) continue;
    if (entry.key() == "pkg.torch.export.graph_signature.InputSpec.kind")
      return entry.value() == "PARAMETER" ? Stored::Note::Weight : Stored::Note::Constant;
    if (entry.key() != "pkg.onnxscript.optimizer.folded_from") continue;
    const std::string_view list = entry.value();
    for (std::size_t start = 0; start < list.size();) {
      const std::size_t end = std::min(list.find(',', start), list.size());
      if (names_a_weight(list.substr(start, end - start))) return Stored::Note::None;
      start = end + 1;
    }
    // One source is a parameter that was only rearranged. Several make such as a table of positions.
    return list.find(',') == std::string_view::npos ? Stored::Note::None : Stored::Note::Constant;
  }
  return Stored::Note::None;
}

/// The names that a graph or a function's body defines. Those of the graphs around a graph show through.
struct NameScope {
  const NameScope* outer;
  int opset;
  int depth;
  /// Inside a function: the attributes of its call. Null outside one.
  const std::map<std::string, Attribute>* arguments;
  std::unordered_map<std::string_view, Slot> slots = {};

  Slot find(const std::string& name) const {
    if (name.empty()) return no_slot;
    if (const auto found = slots.find(name); found != slots.end()) return found->second;
    if (outer == nullptr) fail("it reads the value '{}', which nothing before has made", excerpt(name));
    return outer->find(name);
  }
  void define(const std::string& name, Slot slot) {
    if (!name.empty() && !slots.emplace(name, slot).second) fail("it makes the value '{}' twice", excerpt(name));
  }
};

class ModelReader {
 public:
  ModelReader(const std::filesystem::path& path, Skeleton& skeleton) : folder_(path), skeleton_(skeleton) {
    for (pb::FunctionProto& function : *skeleton.model->mutable_functions()) {
      LocalFunction& local =
          functions_[{function.domain(), function.name()}][overload_of(function, function_overload_field)];
      local.message = &function;
      for (const std::string& bytes : fields_numbered(function, function_defaults_field)) {
        if (!local.defaults.emplace_back().ParseFromString(bytes)) fail("it is damaged");
      }
    }
  }

  Contents read() && {
    pb::ModelProto& model = *skeleton_.model;
    const NameScope top{
        .outer = nullptr, .opset = standard_opset(model.opset_import()).value_or(0), .depth = 0, .arguments = nullptr};
    if (model.opset_import().empty()) fail("it names no operator set, and so is damaged or cut short");
    contents_.graph = read_graph(*model.mutable_graph(), top);
    if (!lacking_.empty()) fail("it needs what warmfuse lacks: {}", fmt::to_string(fmt::join(lacking_, ", ")));
    // Only now, so that a refusal comes before any weight is read.
    for (const auto& [slot, message, name, note] : unread_)
      contents_.stored.push_back({.slot = slot, .value = tensor_once(*message), .name = name, .note = note});
    skeleton_.source_data = folder_.files();
    return std::move(contents_);
  }

 private:
  struct LocalFunction {
    pb::FunctionProto* message = nullptr;
    std::deque<pb::AttributeProto> defaults;
  };
  struct Unread {
    Slot slot;
    pb::TensorProto* message;
    std::string name;
    Stored::Note note;
  };

  /// Calls multiply what a function has, so long lists and names count as several nodes.
  void spend(std::int64_t nodes, std::size_t bytes = 0) {
    constexpr std::int64_t bytes_of_node = 1024;
    spent_ += (nodes * bytes_of_node) + static_cast<std::int64_t>(bytes);
    if (spent_ > most_nodes * bytes_of_node) fail("it has more than {} nodes, or fewer that are as large", most_nodes);
  }
  void spend(const Attribute& attribute) {
    spend(0, sizeof(Attribute) + attribute.name.size() + (8 * (attribute.integers.size() + attribute.reals.size())));
    for (const std::string& text : attribute.texts) spend(0, sizeof(std::string) + text.size());
  }
  template <class Names>
  void spend_on(const Names& names) {
    for (const std::string& name : names) spend(0, sizeof(std::string) + name.size());
  }
  static void check_depth(int depth) {
    if (depth > most_nesting) fail("its graphs and functions are nested more than {} deep", most_nesting);
  }
  Slot define(NameScope& scope, const std::string& name) {
    if (name.empty()) return no_slot;
    scope.define(name, contents_.slots);
    return contents_.slots++;
  }
  std::optional<DType> dtype_needed(std::int64_t code) {
    if (!dtype_of_code(code)) lacking_.insert("the type " + name_of_code(code));
    return dtype_of_code(code);
  }
  /// All calls of a function share its tensors.
  Tensor tensor_once(pb::TensorProto& message) {
    if (const auto found = skeleton_.tensors.find(&message); found != skeleton_.tensors.end()) return found->second;
    return skeleton_.tensors.emplace(&message, tensor_in(message, folder_)).first->second;
  }

  Port port_of(const pb::ValueInfoProto& info, Slot slot, bool is_outermost) {
    if (slot == no_slot) fail("an input or an output has no name");
    Port port{.slot = slot, .name = printable(info.name())};
    if (!info.type().has_tensor_type()) {
      const bool is_declared =
          info.type().value_case() != pb::TypeProto::VALUE_NOT_SET || info.type().ByteSizeLong() > 0;
      if (is_outermost && is_declared) lacking_.insert("inputs or outputs that are no tensors");
      return port;
    }
    const pb::TypeProto::Tensor& type = info.type().tensor_type();
    if (type.elem_type() != 0) port.dtype = dtype_needed(type.elem_type());
    if (type.shape().dim_size() > max_rank) {
      lacking_.insert(fmt::format("tensors of more than {} dimensions", max_rank));
    } else if (type.has_shape()) {
      port.shape.emplace();
      for (const auto& size : type.shape().dim()) port.shape->push_back(size.has_dim_value() ? size.dim_value() : -1);
    }
    return port;
  }

  Graph read_graph(pb::GraphProto& message, const NameScope& outer) {
    NameScope scope{.outer = &outer, .opset = outer.opset, .depth = outer.depth + 1, .arguments = outer.arguments};
    check_depth(outer.depth);
    spend(1 + message.initializer_size() + message.input_size() + message.output_size());
    if (message.sparse_initializer_size() > 0) lacking_.insert("sparse initializers");
    for (const pb::SparseTensorProto& sparse : message.sparse_initializer()) define(scope, sparse.values().name());
    // Many calls may share a function's initializers, so those are constants.
    const bool has_weights = scope.arguments == nullptr;
    std::unordered_map<std::string_view, const pb::ValueInfoProto*> infos;
    for (int i = 0; has_weights && i < message.value_info_size(); ++i)
      infos.emplace(message.value_info(i).name(), &message.value_info(i));
    for (pb::TensorProto& tensor : *message.mutable_initializer()) {
      const Slot slot = define(scope, tensor.name());
      if (slot == no_slot) fail("an initializer has no name");
      dtype_needed(tensor.data_type());
      const auto info = infos.find(tensor.name());
      unread_.push_back({.slot = slot,
                         .message = &tensor,
                         .name = has_weights ? tensor.name() : "",
                         .note = info == infos.end() ? Stored::Note::None : note_in(*info->second)});
      if (has_weights) skeleton_.initializers.emplace(slot, &tensor);
    }
    Graph graph;
    const Slot first_input = contents_.slots;
    for (const pb::ValueInfoProto& info : message.input()) {
      // Old files list their initializers here too.
      if (const auto found = scope.slots.find(info.name()); found == scope.slots.end() || found->second >= first_input)
        graph.inputs.push_back(port_of(info, define(scope, info.name()), outer.depth == 0));
    }
    for (pb::NodeProto& node : *message.mutable_node()) read_node(node, scope, graph);
    for (const pb::ValueInfoProto& info : message.output())
      graph.outputs.push_back(port_of(info, scope.find(info.name()), outer.depth == 0));
    return graph;
  }

  Attribute read_attribute(pb::AttributeProto& message, const NameScope& scope) {
    using Kind = Attribute::Kind;
    Attribute result{.name = message.name()};
    switch (message.type()) {
      case pb::AttributeProto::INT: result.integers = {message.i()}; break;
      case pb::AttributeProto::INTS:
        result.kind = Kind::IntegerList;
        result.integers.assign(message.ints().begin(), message.ints().end());
        break;
      case pb::AttributeProto::FLOAT:
      case pb::AttributeProto::FLOATS:
        result.kind = Kind::Reals;
        result.reals.assign(message.floats().begin(), message.floats().end());
        if (message.type() == pb::AttributeProto::FLOAT) result.reals = {message.f()};
        break;
      case pb::AttributeProto::STRING:
      case pb::AttributeProto::STRINGS:
        result.kind = Kind::Texts;
        result.texts.assign(message.strings().begin(), message.strings().end());
        if (message.type() == pb::AttributeProto::STRING) result.texts = {message.s()};
        break;
      case pb::AttributeProto::TENSOR:
        result.kind = Kind::Tensor;
        if (dtype_needed(message.t().data_type())) result.tensor = Value::constant(tensor_once(*message.mutable_t()));
        break;
      case pb::AttributeProto::GRAPH:
        result.kind = Kind::Graph;
        result.graph = std::make_shared<Graph>(read_graph(*message.mutable_g(), scope));
        break;
      default: result.kind = Kind::Tensor;  // Without a tensor, so whatever asks for it gets an error.
    }
    return result;
  }

  std::vector<Attribute> read_attributes(pb::NodeProto& message, const NameScope& scope) {
    std::vector<Attribute> attributes;
    for (pb::AttributeProto& attribute : *message.mutable_attribute()) {
      if (attribute.ref_attr_name().empty()) {
        attributes.push_back(read_attribute(attribute, scope));
      } else if (scope.arguments != nullptr && scope.arguments->contains(attribute.ref_attr_name())) {
        attributes.push_back(scope.arguments->at(attribute.ref_attr_name()));
        attributes.back().name = attribute.name();
      } else {
        spend(0, sizeof(Attribute) + attribute.ref_attr_name().size());
        continue;
      }
      spend(attributes.back());
    }
    return attributes;
  }

  void add_constant(const Node& node) {
    const Attribute& value = node.attributes.at(0);
    const bool is_list = value.name.ends_with('s');
    const auto shaped = [&](const auto& list) { return tensor(list, is_list ? Shape{std::ssize(list)} : Shape()); };
    Value elements;
    if (value.name == "value" && value.tensor.defined()) {
      elements = value.tensor;
    } else if (value.name.starts_with("value_int")) {
      elements = shaped(value.integers);
    } else if (value.name.starts_with("value_float")) {
      elements = shaped(std::vector<float>(value.reals.begin(), value.reals.end()));
    } else if (value.name != "value" || lacking_.empty()) {
      lacking_.insert("Constant with " + excerpt(value.name));
    }
    contents_.stored.push_back({.slot = node.outputs[0], .value = elements});
  }

  void inline_call(LocalFunction& function, pb::NodeProto& call, NameScope& caller, Graph& graph) {
    pb::FunctionProto& body = *function.message;
    if (call.input_size() > body.input_size() || call.output_size() > body.output_size())
      fail("a call of '{}' has more inputs or outputs than that function", excerpt(body.name()));
    std::map<std::string, Attribute> arguments;
    NameScope scope{.outer = nullptr,
                    .opset = standard_opset(body.opset_import()).value_or(caller.opset),
                    .depth = caller.depth + 1,
                    .arguments = &arguments};
    check_depth(caller.depth);
    spend_on(body.input());
    for (const Attribute& attribute : read_attributes(call, caller)) arguments.emplace(attribute.name, attribute);
    for (pb::AttributeProto& usual : function.defaults)
      spend(arguments.emplace(usual.name(), read_attribute(usual, scope)).first->second);
    for (const auto& [name, attribute] : arguments) {
      if (attribute.graph) lacking_.insert("graphs as attributes of functions");
    }
    for (int i = 0; i < body.input_size(); ++i)
      scope.define(body.input(i), i < call.input_size() ? caller.find(call.input(i)) : no_slot);
    for (pb::NodeProto& node : *body.mutable_node()) read_node(node, scope, graph);
    for (int i = 0; i < call.output_size(); ++i) caller.define(call.output(i), scope.find(body.output(i)));
  }

  void read_node(pb::NodeProto& message, NameScope& scope, Graph& graph) {
    spend(1, message.name().size() + message.op_type().size() + message.domain().size());
    spend_on(message.input());
    spend_on(message.output());
    if (const auto named = functions_.find({message.domain(), message.op_type()}); named != functions_.end()) {
      auto& overloads = named->second;
      const auto found =
          overloads.size() == 1 ? overloads.begin() : overloads.find(overload_of(message, node_overload_field));
      if (found != overloads.end()) return inline_call(found->second, message, scope, graph);
    }
    Node node{
        .type = is_standard_domain(message.domain()) ? message.op_type() : message.domain() + "." + message.op_type(),
        .attributes = read_attributes(message, scope),
        .name = message.name().empty() && message.output_size() > 0 ? message.output(0) : message.name(),
        .opset = scope.opset};
    for (const std::string& name : message.input()) node.inputs.push_back(scope.find(name));
    for (const std::string& name : message.output()) node.outputs.push_back(define(scope, name));
    if (node.type != "Constant") {
      bind_operator(node, lacking_);
      graph.nodes.push_back(std::move(node));
    } else if (node.attributes.size() == 1 && node.outputs.size() == 1 && node.outputs[0] != no_slot) {
      add_constant(node);
    } else {
      fail("the Constant '{}' must have one value and one output", excerpt(node.name));
    }
  }

  ModelFolder folder_;
  Skeleton& skeleton_;
  /// By domain and name, and then by overload.
  std::map<std::pair<std::string_view, std::string_view>, std::map<std::string, LocalFunction>> functions_;
  std::vector<Unread> unread_;
  std::set<std::string> lacking_;
  std::int64_t spent_ = 0;
  Contents contents_;
};

}  // namespace

Contents read_file(const std::filesystem::path& path, std::shared_ptr<Skeleton>& skeleton) {
  skeleton = std::make_shared<Skeleton>();
  parse_file(path, *skeleton);
  return ModelReader(path, *skeleton).read();
}

}  // namespace warmfuse::onnx

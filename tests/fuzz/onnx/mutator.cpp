// Changes to the structure of an ONNX model.

#include <algorithm>
#include <array>

#include "fuzz/checks.h"
#include "fuzz/mutations.h"
#include "fuzz/onnx/graphs.h"
#include "onnx/operator.h"

namespace warmfuse::fuzz {
namespace {

using google::protobuf::FieldDescriptor;
using google::protobuf::Message;

constexpr auto element_types =
    std::to_array({pb::TensorProto::FLOAT, pb::TensorProto::INT64, pb::TensorProto::FLOAT, pb::TensorProto::INT64,
                   pb::TensorProto::INT32, pb::TensorProto::BOOL, pb::TensorProto::UINT8, pb::TensorProto::FLOAT16,
                   pb::TensorProto::BFLOAT16, pb::TensorProto::DOUBLE});

const std::vector<onnx::Operator>& all_operators() {
  static const auto all = [] {
    using namespace onnx;
    std::vector<Operator> joined;
    for (const auto part : {elementwise_operators(), layout_operators(), indexing_operators(), reduction_operators(),
                            layer_operators(), softmax_operators(), attention_operators(), window_operators(),
                            resize_operators(), recurrent_operators(), control_operators()}) {
      joined.insert(joined.end(), part.begin(), part.end());
    }
    return joined;
  }();
  return all;
}

std::vector<std::string> words_of(std::string text, char separator) {
  std::ranges::replace(text, separator, '\n');
  std::vector<std::string> words;
  for (std::string_view rest = text; !rest.empty();) words.emplace_back(take_line(rest));
  return words;
}

class ModelMutator {
 public:
  ModelMutator(pb::ModelProto& model, std::mt19937& random)
      : model_(model), graph_(*model.mutable_graph()), random_(random) {}

  void mutate() {
    const std::vector nodes = all_in<pb::NodeProto>(model_);
    pb::NodeProto& node = nodes.empty() ? add_node() : *any_one(nodes, random_);
    switch (below(12)) {
      case 0: return change_operator(node);
      case 1: return change_operator(add_node());
      case 2:
      case 3: return set_attribute(node);
      case 4: return set_input(node);
      case 5: return change_any<pb::TensorProto>();
      case 6: return change_any<pb::ValueInfoProto>();
      case 7: return model_.mutable_opset_import()->Clear(), model_.add_opset_import()->set_version(7 + below(23));
      case 8:
      case 9: return change_number();
      default: return change_field(*any_one(messages_in(model_), random_));
    }
  }

 private:
  int below(int count) { return static_cast<int>(random_() % count); }
  std::string new_name() { return "v" + std::to_string(below(10'000)); }

  std::string any_name() {
    std::vector<std::string> names = {""};
    for (const auto& input : graph_.input()) names.push_back(input.name());
    for (const auto& tensor : graph_.initializer()) names.push_back(tensor.name());
    for (const auto& node : graph_.node()) names.insert(names.end(), node.output().begin(), node.output().end());
    return any_one(names, random_);
  }

  template <class Part>
  void change_any() {
    if (const std::vector parts = all_in<Part>(model_); !parts.empty()) change_shape(*any_one(parts, random_));
  }

  /// One size more or less, or another size.
  void change_sizes(std::vector<std::int64_t>& sizes) {
    const auto place = sizes.begin() + below(static_cast<int>(sizes.size()) + 1);
    const int how = place == sizes.end() ? 0 : below(4);
    if (how == 0) sizes.insert(place, below(3));
    if (how == 1) sizes.erase(place);
    if (how > 1) *place = below(5);
  }

  void change_shape(pb::ValueInfoProto& info) {
    pb::TypeProto::Tensor& type = *info.mutable_type()->mutable_tensor_type();
    if (below(3) == 0) return type.set_elem_type(any_one(element_types, random_));
    std::vector<std::int64_t> sizes;
    for (const auto& size : type.shape().dim()) sizes.push_back(size.has_dim_value() ? size.dim_value() : 2);
    change_sizes(sizes);
    // An input takes no memory, and so may be vast.
    if (!sizes.empty() && below(3) == 0) any_one(sizes, random_) = std::int64_t{1} << (20 + below(38));
    type.mutable_shape()->Clear();
    for (const std::int64_t size : sizes) type.mutable_shape()->add_dim()->set_dim_value(size);
  }

  /// Its elements follow.
  void change_shape(pb::TensorProto& tensor) {
    std::vector<std::int64_t> sizes(tensor.dims().begin(), tensor.dims().end());
    if (!tensor.has_data_type() || below(3) == 0) tensor.set_data_type(any_one(element_types, random_));
    if (below(4) != 0) change_sizes(sizes);
    tensor.mutable_dims()->Assign(sizes.begin(), sizes.end());
    double count = 1;
    for (const std::int64_t size : sizes) count *= static_cast<double>(size);
    if (!(count >= 0 && count <= 200)) return;
    const auto fit = [&](auto* list, const auto& draw) {
      list->Truncate(std::min(list->size(), static_cast<int>(count)));
      while (list->size() < count) list->Add(draw());
    };
    const auto integer = [&] { return below(2) == 0 ? below(4) : awkward_integer(1, random_); };
    switch (tensor.data_type()) {
      case pb::TensorProto::FLOAT: return fit(tensor.mutable_float_data(), [&] { return real(); });
      case pb::TensorProto::DOUBLE: return fit(tensor.mutable_double_data(), [&] { return awkward_real(random_); });
      case pb::TensorProto::INT64: return fit(tensor.mutable_int64_data(), integer);
      default: return fit(tensor.mutable_int32_data(), integer);
    }
  }

  float real() { return static_cast<float>(awkward_real(random_)); }

  /// Most settings are in such lists, which `change_field` would seldom choose.
  void change_number() {
    std::vector<std::int64_t*> numbers;
    for (pb::TensorProto* const tensor : all_in<pb::TensorProto>(model_)) {
      for (std::int64_t& number : *tensor->mutable_int64_data()) numbers.push_back(&number);
    }
    for (pb::AttributeProto* const attribute : all_in<pb::AttributeProto>(model_)) {
      for (std::int64_t& number : *attribute->mutable_ints()) numbers.push_back(&number);
    }
    if (numbers.empty()) return change_any<pb::ValueInfoProto>();
    std::int64_t& number = *any_one(numbers, random_);
    number = awkward_integer(number, random_);
  }

  pb::NodeProto& add_node() {
    pb::NodeProto node;
    for (int count = 1 + below(3); count > 0; --count) node.add_input(any_name());
    node.add_output(new_name());
    graph_.add_output()->set_name(node.output(0));
    return *graph_.add_node() = node;
  }

  void change_operator(pb::NodeProto& node) {
    const onnx::Operator& op = any_one(all_operators(), random_);
    node.set_op_type(std::string(op.type));
    node.clear_domain();
    node.clear_attribute();
    for (int count = below(3); count > 0; --count) set_attribute(node);
  }

  /// One that its operator knows. Of their types, only the texts' are listed, so the others are guessed by name.
  void set_attribute(pb::NodeProto& node) {
    const auto op = std::ranges::find(all_operators(), node.op_type(), &onnx::Operator::type);
    if (op == all_operators().end() || op->attributes.empty()) return set_input(node);
    const std::vector parts = words_of(any_one(words_of(std::string(op->attributes), ' '), random_), '=');
    const auto found = std::ranges::find(*node.mutable_attribute(), parts.at(0), &pb::AttributeProto::name);
    pb::AttributeProto& attribute = found == node.mutable_attribute()->end() ? *node.add_attribute() : *found;
    attribute.set_name(parts[0]);
    const bool is_list = parts[0].ends_with("es") || parts[0].ends_with("shape") || below(4) == 0;
    if (parts.size() > 1) {
      attribute.set_type(pb::AttributeProto::STRING);
      attribute.set_s(any_one(words_of(parts[1], '|'), random_));
    } else if (!attribute.has_type()) {
      attribute.set_type(is_list         ? pb::AttributeProto::INTS
                         : below(4) == 0 ? pb::AttributeProto::FLOAT
                                         : pb::AttributeProto::INT);
      for (int count = is_list ? below(5) : 0; count > 0; --count) attribute.add_ints(below(4));
    }
    if (attribute.type() == pb::AttributeProto::INT) attribute.set_i(awkward_integer(attribute.i(), random_));
    if (attribute.type() == pb::AttributeProto::FLOAT) attribute.set_f(real());
  }

  void set_input(pb::NodeProto& node) {
    std::string name = any_name();
    if (below(2) == 0) {
      pb::TensorProto& tensor = *graph_.add_initializer();
      tensor.set_name(name = new_name());
      for (int count = 1 + below(2); count > 0; --count) change_shape(tensor);
    }
    const int place = below(node.input_size() + 1);
    *(place == node.input_size() ? node.add_input() : node.mutable_input(place)) = name;
  }

  /// Mostly one that is set.
  void change_field(Message& message) {
    const google::protobuf::Reflection& access = *message.GetReflection();
    std::vector<const FieldDescriptor*> fields;
    access.ListFields(message, &fields);
    fields.push_back(message.GetDescriptor()->field(below(message.GetDescriptor()->field_count())));
    const FieldDescriptor* const field = any_one(fields, random_);
    const int size = field->is_repeated() ? access.FieldSize(message, field) : 0;
    if (below(8) == 0) return access.ClearField(&message, field);
    if (size > 0 && below(2) == 0) access.RemoveLast(&message, field);
    if (size == 0 || below(3) != 0) add_value(message, field);
    if (const int now = field->is_repeated() ? access.FieldSize(message, field) : 0; now > 1)
      access.SwapElements(&message, field, now - 1, below(now));
  }

  /// Sets the field, or appends to it.
  void add_value(Message& message, const FieldDescriptor* field) {
    using google::protobuf::Reflection;
    const Reflection& access = *message.GetReflection();
    const auto put = [&](auto set, auto add, auto value) {
      (access.*(field->is_repeated() ? add : set))(&message, field, value);
    };
    const std::int64_t number = awkward_integer(1, random_);
    switch (field->cpp_type()) {
      case FieldDescriptor::CPPTYPE_INT32:
        return put(&Reflection::SetInt32, &Reflection::AddInt32, static_cast<std::int32_t>(number));
      case FieldDescriptor::CPPTYPE_INT64: return put(&Reflection::SetInt64, &Reflection::AddInt64, number);
      case FieldDescriptor::CPPTYPE_FLOAT: return put(&Reflection::SetFloat, &Reflection::AddFloat, real());
      case FieldDescriptor::CPPTYPE_ENUM:
        return put(&Reflection::SetEnum, &Reflection::AddEnum,
                   field->enum_type()->value(below(field->enum_type()->value_count())));
      case FieldDescriptor::CPPTYPE_STRING: {
        const std::string text = below(2) == 0   ? any_name()
                                 : below(4) == 0 ? std::to_string(number)
                                                 : awkward_text(random_);
        return field->is_repeated() ? access.AddString(&message, field, text) : access.SetString(&message, field, text);
      }
      case FieldDescriptor::CPPTYPE_MESSAGE: {
        pb::ModelProto source = model_;  // The message that is copied may hold the one that is changed.
        std::vector alike = messages_in(source);
        std::erase_if(alike, [&](const Message* other) { return other->GetDescriptor() != field->message_type(); });
        Message& added =
            *(field->is_repeated() ? access.AddMessage(&message, field) : access.MutableMessage(&message, field));
        if (!alike.empty()) added.CopyFrom(*any_one(alike, random_));
        return;
      }
      default: return;
    }
  }

  pb::ModelProto& model_;
  pb::GraphProto& graph_;
  std::mt19937& random_;
};

}  // namespace

std::vector<Message*> messages_in(Message& root) {
  std::vector<Message*> all = {&root};
  for (std::size_t i = 0; i < all.size(); ++i) {
    const google::protobuf::Reflection& access = *all[i]->GetReflection();
    std::vector<const FieldDescriptor*> fields;
    access.ListFields(*all[i], &fields);
    for (const FieldDescriptor* const field : fields) {
      if (field->message_type() == nullptr) continue;
      if (!field->is_repeated()) all.push_back(access.MutableMessage(all[i], field));
      for (int k = 0; field->is_repeated() && k < access.FieldSize(*all[i], field); ++k)
        all.push_back(access.MutableRepeatedMessage(all[i], field, k));
    }
  }
  return all;
}

std::optional<std::string> mutated_model(std::string_view input, std::mt19937& random) {
  pb::ModelProto model;
  if (!model.ParseFromString(std::string(input))) return std::nullopt;
  ModelMutator(model, random).mutate();
  return model.SerializeAsString();
}

}  // namespace warmfuse::fuzz

// Writing a skeleton with its weights.

#include <algorithm>
#include <optional>
#include <system_error>

#include "onnx/file/proto.h"
#include "support/error.h"
#include "support/file.h"
#include "support/text.h"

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

/// A link may lead to another model's data, as one that `link_for_other_runtimes` has made does.
void check_spares_others(const std::filesystem::path& data, const std::filesystem::path& model,
                         const Skeleton& skeleton) {
  if (!is_symlink(data) || (exists(model) && skeleton.source_data.contains(weakly_canonical(absolute(data))))) return;
  fail("its weights would go through the link '{}', maybe over another model's; remove that, or choose another name",
       printable(data.string()));
}

/// Where a reader of `model` first looks for its file `data`. If the model is a link, that may be another folder.
std::filesystem::path as_sought(const std::filesystem::path& data, const std::filesystem::path& model) {
  return absolute(model).parent_path() / data.filename();
}

void check_is_not_hidden(const std::filesystem::path& data, const std::filesystem::path& model) {
  const std::filesystem::path sought = as_sought(data, model);
  if (!exists(sought) || canonical(sought) == weakly_canonical(absolute(data))) return;
  fail("it is a link, and '{}' would be read in place of the new weights in '{}'; move that, or choose another name",
       printable(sought.string()), printable(data.string()));
}

/// Those look only beside the name that they are given. The model is whole without the link, so a failure is no error.
void link_for_other_runtimes(const std::filesystem::path& data, const std::filesystem::path& model) {
  const std::filesystem::path sought = as_sought(data, model);
  std::error_code ignored;
  if (!exists(sought, ignored)) create_symlink(relative(data, sought.parent_path(), ignored), sought, ignored);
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

}  // namespace

// In a skeleton, the only external data is a weight's number.
void leave_for_weight(pb::TensorProto& message, std::size_t number) {
  empty_out(message);
  add_external_entry(message, "weight", std::to_string(number));
}

void settle(Skeleton& skeleton, const std::vector<Slot>& weights) {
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
  const bool splits = !skeleton.source_data.empty() || total > most_file_bytes;
  const std::filesystem::path data_path = writable_target(path).string() + ".data";
  check_spares_source(path, path, skeleton);
  if (splits) {
    check_spares_source(data_path, path, skeleton);
    check_spares_others(data_path, path, skeleton);
    check_is_not_hidden(data_path, path);
  }
  // Two files cannot be replaced in one step, and an old model must never meet new data. So the model first moves to a
  // copy of the new data under an unused name.
  std::filesystem::path interim_path = data_path;
  for (int number = 1; exists(symlink_status(interim_path)) || exists(as_sought(interim_path, path)); ++number)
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
  if (data_file) link_for_other_runtimes(data_path, path);
}

}  // namespace warmfuse::onnx

#include "runtime/io/safetensors_index.h"

#include <algorithm>
#include <filesystem>
#include <nlohmann/json.hpp>
#include <utility>

#include "support/error.h"
#include "support/text.h"

namespace warmfuse::safetensors {
namespace {

/// An index comes with a download, and must not lead the reader to other files of the user's.
bool stays_in_folder(const std::string& name) {
  const std::filesystem::path path = name;
  return path.has_filename() && path.is_relative() && printable(name) == name && std::ranges::count(path, "..") == 0;
}

/// Follows the parser, and keeps the plain members of the two objects that matter.
class IndexReader final : public nlohmann::json::json_sax_t {
 public:
  bool null() override { return add_other("null"); }
  bool boolean(bool value) override { return add_other(value ? "true" : "false"); }
  bool number_integer(std::int64_t value) override { return add_other(std::to_string(value)); }
  bool number_unsigned(std::uint64_t value) override { return add_other(std::to_string(value)); }
  bool number_float(double /*value*/, const std::string& spelling) override { return add_other(spelling); }
  bool binary(binary_t& /*value*/) override { return false; }
  bool string(std::string& value) override {
    if (!is_in(weight_map)) return add_other(value);
    if (!stays_in_folder(value)) fail("the shard '{}' is not a file in the folder of the index", excerpt(value));
    if (!index_.shard_of.emplace(name_, value).second) fail("the index lists tensor '{}' twice", excerpt(name_));
    return true;
  }
  bool start_object(std::size_t /*size*/) override {
    refuse_as_shard();
    ++depth_;
    has_map_ = has_map_ || is_in(weight_map);
    return true;
  }
  bool start_array(std::size_t /*size*/) override {
    if (depth_ == 1 && section_ == weight_map) fail("{} must map tensors to files", weight_map);
    refuse_as_shard();
    ++depth_;
    return true;
  }
  bool end_object() override { return --depth_ >= 0; }
  bool end_array() override { return end_object(); }
  bool key(std::string& text) override {
    (depth_ == 1 ? section_ : name_) = std::move(text);
    return true;
  }
  bool parse_error(std::size_t position, const std::string& /*token*/,
                   const nlohmann::json::exception& /*error*/) override {
    fail("it starts as an index of shards does, but is cut short or is not valid JSON: see its byte {}", position);
  }

  std::optional<Index> finish() && { return has_map_ ? std::optional(std::move(index_)) : std::nullopt; }

 private:
  static constexpr std::string_view weight_map = "weight_map";

  bool is_in(std::string_view section) const { return depth_ == 2 && section_ == section; }
  void refuse_as_shard() const {
    if (is_in(weight_map)) fail("the index gives tensor '{}' no file name", excerpt(name_));
  }
  bool add_other(const std::string& text) {
    refuse_as_shard();
    if (is_in("metadata")) index_.metadata[name_] = text;
    return true;
  }

  Index index_;
  bool has_map_ = false;
  std::int64_t depth_ = 0;
  /// The latest keys of the outermost object, and of any other.
  std::string section_;
  std::string name_;
};

}  // namespace

std::optional<Index> parse_index(std::string_view text) {
  IndexReader reader;
  nlohmann::json::sax_parse(text, &reader);
  return std::move(reader).finish();
}

std::string make_index(const Index& index) {
  std::string text;
  try {
    text = nlohmann::json{{"metadata", index.metadata}, {"weight_map", index.shard_of}}.dump(2) + '\n';
  } catch (const nlohmann::json::type_error&) {
    fail("names and metadata must be valid UTF-8");
  }
  if (text.size() > max_header_bytes) fail("the index takes {} bytes; the most is {}", text.size(), max_header_bytes);
  return text;
}

}  // namespace warmfuse::safetensors

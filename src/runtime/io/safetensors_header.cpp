#include "runtime/io/safetensors_header.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <ranges>
#include <unordered_set>
#include <utility>

#include "support/error.h"
#include "support/text.h"

namespace warmfuse::safetensors {
namespace {

using Json = nlohmann::json;

constexpr const char* metadata_key = "__metadata__";

const StoredType& parse_dtype(const std::string& name, const Json& fields) {
  const auto field = fields.find("dtype");
  if (field == fields.end() || !field->is_string()) fail("tensor '{}' has no dtype", name);
  const auto& wanted = field->get_ref<const std::string&>();
  for (const StoredType& type : stored_types()) {
    if (type.code == wanted) return type;
  }
  fail("tensor '{}' has the unsupported dtype {}; warmfuse reads {}", name, excerpt(wanted),
       fmt::to_string(fmt::join(std::views::transform(stored_types(), &StoredType::code), ", ")));
}

std::vector<std::int64_t> parse_counts(const std::string& name, const Json& fields, const char* key) {
  const auto is_count = [](const Json& item) {
    return item.is_number_unsigned() && std::in_range<std::int64_t>(item.get<std::uint64_t>());
  };
  const auto field = fields.find(key);
  if (field == fields.end() || !field->is_array() || !std::all_of(field->begin(), field->end(), is_count)) {
    fail("the {} of tensor '{}' must be a list of non-negative integers", key, name);
  }
  return field->get<std::vector<std::int64_t>>();
}

Entry parse_entry(const std::string& whole_name, const Json& fields) {
  const std::string name = excerpt(whole_name);
  const StoredType& type = parse_dtype(name, fields);
  const std::vector<std::int64_t> sizes = parse_counts(name, fields, "shape");
  const std::vector<std::int64_t> offsets = parse_counts(name, fields, "data_offsets");
  if (sizes.size() > max_rank) fail("tensor '{}' has {} dimensions; the most is {}", name, sizes.size(), max_rank);
  if (offsets.size() != 2) fail("tensor '{}' has {} data_offsets instead of 2", name, offsets.size());

  const Shape shape(sizes);
  // Zeros are left out, since the strides of an empty tensor must not overflow either.
  std::int64_t extent = size_of(type.dtype);
  for (const std::int64_t size : shape) {
    if (__builtin_mul_overflow(extent, std::max<std::int64_t>(size, 1), &extent)) {
      fail("tensor '{}' is too large: {}{}", name, type.code, shape);
    }
  }
  if (const std::int64_t bytes = shape.numel() * type.bytes; offsets[1] - offsets[0] != bytes) {
    fail("tensor '{}' is {}{}, which takes {} bytes, but its data_offsets are [{}, {}]", name, type.code, shape, bytes,
         offsets[0], offsets[1]);
  }
  return {.name = whole_name, .type = &type, .shape = shape, .begin = offsets[0], .end = offsets[1]};
}

/// Follows the parser, holding one tensor's fields at a time. A whole document could take a hundred times the memory of
/// its text before its first fault was seen.
class HeaderReader final : public Json::json_sax_t {
 public:
  explicit HeaderReader(MetadataCheck check) : check_(check) {}

  bool null() override { return add(nullptr); }
  bool boolean(bool value) override { return add(value); }
  bool number_integer(std::int64_t value) override { return add(value); }
  bool number_unsigned(std::uint64_t value) override { return add(value); }
  bool number_float(double value, const std::string& /*spelling*/) override { return add(value); }
  bool string(std::string& value) override { return add(std::move(value)); }
  bool binary(Json::binary_t& /*value*/) override { return false; }
  bool start_object(std::size_t /*size*/) override { return !std::exchange(started_, true) || add(Json::object()); }
  bool start_array(std::size_t /*size*/) override { return add(Json::array()); }
  bool end_array() override { return end_object(); }
  bool end_object() override {
    if (open_.empty()) return true;
    open_.pop_back();
    if (open_.empty()) take_member();
    return true;
  }
  bool key(std::string& text) override {
    // Readers would disagree on which of the two counts.
    if (open_.empty() ? !names_.insert(text).second : open_.back()->contains(text))
      fail("the header has the key '{}' twice", excerpt(text));
    (open_.empty() ? name_ : field_) = std::move(text);
    return true;
  }
  bool parse_error(std::size_t position, const std::string& /*token*/, const Json::exception& /*error*/) override {
    fail("the header is not a valid JSON object: see its byte {}", position);
  }

  Header finish() && {
    if (!names_.contains(metadata_key)) check_({});
    return std::move(header_);
  }

 private:
  bool add(Json value) {
    if (!started_) return false;
    if (name_ != metadata_key) {
      // Several times what the format needs, as it lets a writer add fields.
      constexpr int max_values = 64;
      if (++values_ > max_values) fail("tensor '{}' is described by more than {} values", excerpt(name_), max_values);
    } else if (open_.empty() ? !value.is_object() && !value.is_null() : !value.is_string()) {
      fail("{} must map strings to strings", metadata_key);
    }
    Json& place = open_.empty()              ? member_
                  : open_.back()->is_array() ? open_.back()->emplace_back()
                                             : (*open_.back())[field_];
    place = std::move(value);
    if (place.is_structured()) open_.push_back(&place);
    if (open_.empty()) take_member();
    return true;
  }

  void take_member() {
    values_ = 0;
    if (name_ != metadata_key) return header_.entries.push_back(parse_entry(name_, member_));
    if (!member_.is_null()) header_.metadata = member_.get<Metadata>();
    check_(header_.metadata);
  }

  MetadataCheck check_;
  Header header_;
  bool started_ = false;
  std::unordered_set<std::string> names_;
  /// The member that is being read: its name, its value so far, and the containers in that which have not ended.
  std::string name_;
  Json member_;
  std::vector<Json*> open_;
  std::string field_;
  int values_ = 0;
};

/// Sorts the entries by offset, and checks that they cover the data once.
void arrange(std::vector<Entry>& entries, std::int64_t data_size) {
  std::ranges::stable_sort(entries, {}, [](const Entry& entry) { return std::pair(entry.begin, entry.end); });
  std::int64_t covered = 0;
  for (const Entry& entry : entries) {
    if (entry.begin != covered) {
      fail("tensor '{}' starts at byte {} of the data, but what comes before ends at {}", excerpt(entry.name),
           entry.begin, covered);
    }
    covered = entry.end;
  }
  if (covered > data_size)
    fail("the file is cut short: its tensors take {} bytes, but it holds {}", covered, data_size);
  if (covered < data_size) fail("{} stray bytes follow the last tensor", data_size - covered);
}

}  // namespace

Header parse_header(std::string_view text, std::int64_t data_bytes, MetadataCheck check) {
  HeaderReader reader(check);
  // The parser would take a zero byte for the end.
  if (text.find('\0') != std::string_view::npos || !Json::sax_parse(text, &reader))
    fail("the header is not a valid JSON object");
  Header header = std::move(reader).finish();
  arrange(header.entries, data_bytes);
  return header;
}

void append_entry(std::vector<Entry>& entries, std::string name, DType dtype, const Shape& shape) {
  const std::int64_t begin = entries.empty() ? 0 : entries.back().end;
  entries.push_back({.name = std::move(name),
                     .type = &*std::ranges::find(stored_types(), dtype, &StoredType::dtype),
                     .shape = shape,
                     .begin = begin,
                     .end = begin + shape.numel() * size_of(dtype)});
}

std::string make_header(const std::vector<Entry>& entries, const Metadata& metadata) {
  Json header = Json::object();
  for (const auto& [name, type, shape, begin, end] : entries) {
    if (name == metadata_key) fail("a tensor cannot be called '{}'", name);
    if (header.contains(name)) fail("two tensors are called '{}'", name);
    header[name] = {
        {"dtype", type->code}, {"shape", std::vector(shape.begin(), shape.end())}, {"data_offsets", {begin, end}}};
  }
  if (!metadata.empty()) header[metadata_key] = metadata;

  std::string text;
  try {
    text = header.dump();
  } catch (const Json::type_error&) {
    fail("names and metadata must be valid UTF-8");
  }
  text.resize((text.size() + 7) / 8 * 8, ' ');
  if (text.size() > max_header_bytes) fail("the header takes {} bytes; the most is {}", text.size(), max_header_bytes);
  const std::uint64_t length = text.size();
  return text.insert(0, reinterpret_cast<const char*>(&length), sizeof length);
}

}  // namespace warmfuse::safetensors

#include "tools/profile/parse.h"

#include <cerrno>
#include <cmath>
#include <fstream>
#include <nlohmann/json.hpp>
#include <system_error>

#include "support/error.h"
#include "support/text.h"

namespace warmfuse::tools {
namespace {

using Json = nlohmann::json;

/// Follows the parser through `[event, ...]` or `{"traceEvents": [event, ...]}`.
class Handler final : public Json::json_sax_t {
 public:
  explicit Handler(FunctionRef<void(Event&)> take) : take_(take) {}

  bool null() override { return true; }
  bool boolean(bool value) override { return text(value ? "true" : "false"); }
  bool number_integer(std::int64_t value) override { return text(std::to_string(value)); }
  bool number_unsigned(std::uint64_t value) override { return text(std::to_string(value)); }
  bool number_float(double /*value*/, const std::string& spelling) override { return text(spelling); }
  bool string(std::string& value) override { return text(value); }
  bool binary(Json::binary_t& /*value*/) override { return true; }

  bool key(std::string& name) override {
    keys_.back() = name;
    return true;
  }
  bool start_object(std::size_t /*size*/) override {
    if (below_list() == 0) event_ = {};
    return enter();
  }
  bool end_object() override {
    keys_.pop_back();
    if (below_list() == 0) {
      ++events;
      take_(event_);
    }
    return true;
  }
  bool start_array(std::size_t /*size*/) override {
    if (keys_.empty() || (keys_.size() == 1 && keys_[0] == "traceEvents")) {
      list_depth_ = std::ssize(keys_) + 1;
      found_list = true;
    }
    return enter();
  }
  bool end_array() override {
    if (below_list() == 0) list_depth_ = 0;
    keys_.pop_back();
    return true;
  }
  bool parse_error(std::size_t /*position*/, const std::string& /*token*/, const Json::exception& error) override {
    const std::string_view message = error.what();
    fault = excerpt(message.substr(message.find("] ") + 2));  // It quotes the last token, which may be the whole file.
    return false;
  }

  bool found_list = false;
  std::int64_t events = 0;
  std::string ending;
  std::string fault;

 private:
  /// 0 between events, 1 in an event, 2 in its arguments; -1 outside the list.
  std::ptrdiff_t below_list() const { return list_depth_ == 0 ? -1 : std::ssize(keys_) - list_depth_; }

  bool enter() {
    constexpr std::size_t deepest = 64;
    if (keys_.size() == deepest) fault = "it is nested too deeply";
    keys_.emplace_back();
    return fault.empty();
  }

  bool text(const std::string& value) {
    if (below_list() == 1) return field(keys_.back(), value);
    if (below_list() == 2 && keys_[keys_.size() - 2] == "args") event_.subject.args.emplace_back(keys_.back(), value);
    if (keys_.size() == 2 && keys_[0] == "otherData" && keys_[1] == "end") ending = value;
    return true;
  }

  bool field(std::string_view name, const std::string& value) {
    if (name == "ts" || name == "dur") return read_time(name, value, name == "ts" ? event_.time : event_.duration);
    if (name == "name") event_.subject.name = value;
    if (name == "cat") event_.subject.category = value;
    if (name == "ph") event_.phase = value;
    if (name == "pid") event_.process = value;
    if (name == "tid") event_.thread = value;
    if (name == "id") event_.id = value;
    return true;
  }

  bool read_time(std::string_view name, const std::string& microseconds, std::optional<Time>& time) {
    constexpr long double latest = 4e15;  // Past the year 2090, and two still add up without overflow.
    char* end = nullptr;
    const long double value = std::strtold(microseconds.c_str(), &end);  // A double would lose nanoseconds.
    if (microseconds.empty() || *end != '\0' || !(value >= 0 && value <= latest)) {
      fault = fmt::format("event {} has \"{}\": {}, which is not a time in microseconds", events + 1, name,
                          excerpt(microseconds));
      return false;
    }
    time = std::llround(value * 1000);
    return true;
  }

  FunctionRef<void(Event&)> take_;
  /// The latest key of each open object, and an empty one for each open array.
  std::vector<std::string> keys_;
  std::ptrdiff_t list_depth_ = 0;
  Event event_;
};

void check_first_byte(const std::string& name, std::istream& input) {
  const int first = input.peek();
  if (input.bad()) fail("cannot read {}: {}", name, std::generic_category().message(errno));
  if (first == EOF) fail("{} is empty", name);
  if (first == 0x1f) fail("{} is compressed; try: zcat {} | warmfuse profile -", name, name);
  if (first == 0xff || first == 0xfe || first == 0)
    fail("{} is not UTF-8; if it is UTF-16, convert it with iconv", name);
}

}  // namespace

std::string parse_trace(const std::filesystem::path& path, FunctionRef<void(Event&)> take) {
  const std::string name = path == "-" ? "standard input" : path.string();
  std::ifstream input(path == "-" ? "/dev/stdin" : path, std::ios::binary);
  if (!input) fail("cannot read {}: {}", name, std::generic_category().message(errno));
  check_first_byte(name, input);

  Handler handler(take);
  const bool whole = Json::sax_parse(input, &handler);
  if (!whole && input.eof() && handler.events > 0) return "cut";
  if (!whole) fail("{} is not a Chrome trace: {}", name, handler.fault);
  if (!handler.found_list) fail("{} is not a Chrome trace: it has no list of traceEvents", name);
  return handler.ending;
}

}  // namespace warmfuse::tools

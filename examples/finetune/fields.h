#pragma once

#include <fmt/format.h>

#include <cstdint>
#include <filesystem>
#include <nlohmann/json.hpp>
#include <optional>
#include <string>
#include <type_traits>

#include "files.h"

namespace examples {

using Json = nlohmann::json;

/// For a file. A path may have bytes that JSON cannot hold, and those are replaced.
inline std::string indented(const Json& json) {
  return json.dump(2, ' ', false, Json::error_handler_t::replace) + "\n";
}

/// The members of a JSON object. Each error names the file and the member. A null is as good as no member.
class Fields {
 public:
  explicit Fields(const std::filesystem::path& path) : place_(path.string() + ": ") {
    const auto limit_depth = [&](int depth, Json::parse_event_t /*event*/, Json& /*value*/) {
      if (depth > 64) fail("{}it is nested more than 64 deep", place_);
      return true;
    };
    try {
      object_ = Json::parse(read_text(path), limit_depth);
    } catch (const Json::exception& error) {
      fail("{}it is not valid JSON: {:.300}", place_, error.what());
    }
    if (!object_.is_object()) fail("{}it is not a JSON object", place_);
  }

  const Json& json() const { return object_; }
  bool has(const std::string& key) const { return object_.contains(key) && !object_.at(key).is_null(); }

  /// Without a `fallback`, the member must be there.
  template <class T>
  T get(const std::string& key, const std::optional<T>& fallback = {}) const {
    if (!has(key)) {
      if (!fallback) fail("{}{} is missing", place_, key);
      return *fallback;
    }
    const Json& value = object_.at(key);
    if constexpr (std::is_same_v<T, bool>) {
      if (!value.is_boolean()) refuse(key, "it must be true or false");
    } else if constexpr (std::is_integral_v<T>) {
      if (!value.is_number_integer()) refuse(key, "it must be a whole number");
    } else if constexpr (std::is_floating_point_v<T>) {
      if (!value.is_number()) refuse(key, "it must be a number");
    } else {
      if (!value.is_string()) refuse(key, "it must be a string");
    }
    return value.get<T>();
  }
  std::int64_t size(const std::string& key, const std::optional<std::int64_t>& fallback = {}) const {
    const auto value = get<std::int64_t>(key, fallback);
    if (value < 1 || value > 1'000'000'000) refuse(key, "it must be from 1 to 1000000000");
    return value;
  }
  double positive(const std::string& key, const std::optional<double>& fallback = {}) const {
    const auto value = get<double>(key, fallback);
    if (value <= 0) refuse(key, "it must be positive");
    return value;
  }
  double rate(const std::string& key, double fallback) const {
    const auto value = get<double>(key, fallback);
    if (value < 0 || value > 1) refuse(key, "it must be from 0 to 1");
    return value;
  }

  /// The members of a member.
  Fields inside(const std::string& key) const {
    Fields result = *this;
    result.place_ += key + ".";
    result.object_ = has(key) ? object_.at(key) : Json::object();
    if (!result.object_.is_object()) refuse(key, "it must be an object");
    return result;
  }

  /// Refuses a member that has any other value.
  void only(const std::string& key, const Json& value) const {
    if (has(key) && object_.at(key) != value) refuse(key, fmt::format("only {} is supported", value.dump()));
  }
  [[noreturn]] void refuse(const std::string& key, const std::string& reason) const {
    const std::string value = object_.value(key, Json()).dump(-1, ' ', true);
    fail("{}{} is {:.80}{}, but {}", place_, key, value, value.size() > 80 ? "..." : "", reason);
  }

 private:
  std::string place_;
  Json object_;
};

}  // namespace examples

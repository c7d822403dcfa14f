#pragma once

#include <chrono>
#include <iostream>
#include <string>

#include "fields.h"

namespace examples {

/// Tells of events: in words, or for scripts as lines of JSON. A run goes on if nobody reads them any more.
class Report {
 public:
  explicit Report(bool as_json) : as_json_(as_json) {}

  bool is_json() const { return as_json_; }

  /// The JSON also has the time of the event, in seconds since the start.
  void tell(const std::string& event, Json facts, const std::string& words = "") const {
    facts["event"] = event;
    facts["seconds"] = std::chrono::duration<double>(std::chrono::steady_clock::now() - start_).count();
    std::cout << (as_json_ ? facts.dump(-1, ' ', true, Json::error_handler_t::replace) + "\n" : words) << std::flush;
  }

 private:
  bool as_json_;
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
};

}  // namespace examples

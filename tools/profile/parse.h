#pragma once

#include <filesystem>
#include <optional>
#include <string>

#include "support/function_ref.h"
#include "tools/profile/trace.h"

namespace warmfuse::tools {

/// An object of a Chrome trace's list.
struct Event {
  Subject subject;
  std::string phase;
  std::string process;
  std::string thread;
  std::string id;
  std::optional<Time> time;
  std::optional<Time> duration;
};

/// Hands over each event in turn, holding only one. Returns how the file ends: "cut" if in the middle of its JSON,
/// or else what its writer has said, if anything.
std::string parse_trace(const std::filesystem::path& path, FunctionRef<void(Event&)> take);

}  // namespace warmfuse::tools

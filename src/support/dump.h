#pragma once

#include <string>
#include <string_view>

// What WARMFUSE_DUMP writes. Names may hold any bytes, and never lead out of the folder. A failure is one warning.
namespace warmfuse {

bool dump_enabled();

/// Writes `kernels/<name>.<extension>`. Thread-safe.
void dump_kernel(std::string_view name, std::string_view extension, std::string_view text);

/// Gives the stages that this thread dumps a folder of their own, `<name>-<id>`.
class DumpScope {
 public:
  DumpScope(std::string_view name, std::string_view id);
  DumpScope(const DumpScope&) = delete;
  DumpScope& operator=(const DumpScope&) = delete;
  ~DumpScope();

  /// This thread's innermost; null if there is none or nothing is dumped.
  static DumpScope* current();

  /// Starts the next stage, whose files are `<number>-<name>.<extension>`.
  void next_stage(std::string_view name);
  void write(std::string_view extension, std::string_view text) const;

 private:
  DumpScope* outer_;
  std::string folder_;
  std::string stage_;
  int stages_ = 0;
};

}  // namespace warmfuse

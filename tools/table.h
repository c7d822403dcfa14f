#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

// What the command's reports are made of.
namespace warmfuse::tools {

struct Table {
  std::string title;
  /// The first `figures` columns hold numbers, and the rest text.
  std::vector<std::string> columns;
  std::size_t figures = 0;
  std::vector<std::vector<std::string>> rows = {};
};

using WeightedRows = std::vector<std::pair<double, std::vector<std::string>>>;
/// Adds rows in descending order of their weights.
void add_sorted(Table& table, WeightedRows rows);

/// Aligned columns, with at most `most_rows` rows. Control characters in cells are shown and not obeyed.
std::string to_text(const Table& table, std::size_t most_rows = SIZE_MAX);

// Three significant digits, with a unit.
std::string format_number(double number);
std::string format_time(double nanoseconds);
std::string format_bytes(double bytes);
std::string format_percent(double part, double whole);
/// "1 entry", "2 entries".
std::string counted(std::int64_t count, std::string_view one, std::string_view many);

}  // namespace warmfuse::tools

#include "tools/table.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "support/text.h"

namespace warmfuse::tools {
namespace {

// A longer cell pushes the rest of its own row aside, and not every row's.
constexpr std::size_t widest_column = 48;

std::size_t characters(std::string_view text) {
  return static_cast<std::size_t>(std::ranges::count_if(text, [](char c) { return (c & 0xc0) != 0x80; }));
}

}  // namespace

void add_sorted(Table& table, WeightedRows rows) {
  std::ranges::stable_sort(rows, std::greater(), &WeightedRows::value_type::first);
  for (auto& row : rows) table.rows.push_back(std::move(row.second));
}

std::string to_text(const Table& table, std::size_t most_rows) {
  const std::size_t shown = std::min(table.rows.size(), most_rows);
  std::vector<std::vector<std::string>> lines = {table.columns};
  lines.insert(lines.end(), table.rows.begin(), table.rows.begin() + static_cast<std::ptrdiff_t>(shown));
  std::vector<std::size_t> widths(table.columns.size());
  for (std::vector<std::string>& line : lines) {
    for (std::size_t i = 0; i < line.size(); ++i) {
      line[i] = printable(line[i]);
      if (characters(line[i]) <= widest_column) widths[i] = std::max(widths[i], characters(line[i]));
    }
  }

  std::string text = table.title.empty() ? "" : table.title + '\n';
  for (const std::vector<std::string>& line : lines) {
    for (std::size_t i = 0; i < line.size(); ++i) {
      const std::string padding(widths[i] - std::min(widths[i], characters(line[i])), ' ');
      text += i < table.figures ? "  " + padding + line[i] : "  " + line[i] + padding;
    }
    text.erase(text.find_last_not_of(' ') + 1).push_back('\n');
  }
  if (shown < table.rows.size()) text += fmt::format("  and {} more\n", table.rows.size() - shown);
  return text;
}

std::string format_number(double number) {
  const double size = std::abs(number);
  return fmt::format("{:.{}f}", number, size >= 99.95 ? 0 : size >= 9.995 ? 1 : 2);
}

std::string format_time(double nanoseconds) {
  if (nanoseconds < 999.5) return fmt::format("{:.0f} ns", nanoseconds);
  if (nanoseconds < 999.5e3) return format_number(nanoseconds / 1e3) + " µs";
  if (nanoseconds < 999.5e6) return format_number(nanoseconds / 1e6) + " ms";
  return format_number(nanoseconds / 1e9) + " s";
}

std::string format_bytes(double bytes) {
  if (bytes < 1024) return fmt::format("{:.0f} B", bytes);
  for (const char* unit : {" KiB", " MiB"}) {
    bytes /= 1024;
    if (bytes < 1024) return format_number(bytes) + unit;
  }
  return format_number(bytes / 1024) + " GiB";
}

std::string format_percent(double part, double whole) {
  return fmt::format("{:.1f}%", whole > 0 ? 100 * part / whole : 0);
}

std::string counted(std::int64_t count, std::string_view one, std::string_view many) {
  return fmt::format("{} {}", count, count == 1 ? one : many);
}

}  // namespace warmfuse::tools

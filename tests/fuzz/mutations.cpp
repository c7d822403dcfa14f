#include "fuzz/mutations.h"

#include <array>
#include <limits>
#include <nlohmann/json.hpp>
#include <vector>

#include "fuzz/checks.h"

namespace warmfuse::fuzz {
namespace {

using Document = nlohmann::json;

void mutate_document(Document& document, std::mt19937& random) {
  std::vector<Document*> values = {&document};
  std::vector<std::string> keys = {awkward_text(random)};
  for (std::size_t i = 0; i < values.size(); ++i) {
    if (!values[i]->is_structured()) continue;
    for (const auto& item : values[i]->items()) {
      keys.push_back(item.key());
      values.push_back(&item.value());
    }
  }
  const Document other = *any_one(values, random);
  Document& value = *any_one(values, random);
  const std::int64_t number = awkward_integer(value.is_number_integer() ? value.get<std::int64_t>() : 0, random);
  if (value.is_structured() && !value.empty() && random() % 2 == 0) {
    value.erase(std::next(value.begin(), random() % value.size()));
  } else if (value.is_structured() && random() % 4 != 0) {
    (value.is_array() ? value.emplace_back() : value[any_one(keys, random)]) = other;
  } else if (value.is_number_integer() && random() % 2 == 0) {
    value = number;
  } else {
    const std::array<Document, 10> choices = {
        other,      number,  awkward_real(random), ~std::uint64_t{0}, std::to_string(number), awkward_text(random),
        number > 0, nullptr, Document::array(),    Document::object()};
    value = any_one(choices, random);
  }
}

}  // namespace

std::int64_t awkward_integer(std::int64_t old, std::mt19937& random) {
  constexpr auto edges = std::to_array({6, 8, 16, 30, 31, 32, 40, 56, 62, 63});
  const std::uint64_t near = (random() % 3) - 1;
  const std::uint64_t edge = (std::uint64_t{1} << any_one(edges, random)) + near;
  const auto choices = std::to_array<std::uint64_t>({near, random() % 5, (random() % 19) - 9, old + near, edge, -edge});
  return static_cast<std::int64_t>(any_one(choices, random));
}

double awkward_real(std::mt19937& random) {
  using Limits = std::numeric_limits<double>;
  constexpr auto sizes = std::to_array({0.0, 1e-310, 1e-30, 1e-6, 0.3, 0.5, 1.0, 2.0, 2.5, 1e6, 1e19, 3e38, 1e308,
                                        Limits::infinity(), Limits::quiet_NaN()});
  const double size = any_one(sizes, random);
  return random() % 4 == 0 ? -size : size;
}

std::string awkward_text(std::mt19937& random) {
  static const auto texts =
      std::to_array<std::string>({"", ".", "..", "a.b", "{}", "\033[2J\n", {'\0'}, "ü", std::string(2500, 'a')});
  return any_one(texts, random);
}

std::optional<std::string> mutated_json(std::string_view input, std::mt19937& random) {
  std::vector<std::string_view> parts;
  const auto consider = [&](std::string_view part) {
    if (part.size() > 1 && (part[0] == '{' || part[0] == '[') && Document::accept(part)) parts.push_back(part);
  };
  consider(input);
  for (std::string_view rest = parts.empty() ? input : ""; !rest.empty();) consider(take_line(rest));
  if (parts.empty()) return std::nullopt;
  const std::string_view part = any_one(parts, random);
  // Copying and writing a document recurse, so its depth is cut.
  Document document = Document::parse(part, [](int depth, auto /*event*/, Document& /*value*/) { return depth < 20; });
  mutate_document(document, random);
  return std::string(input).replace(part.data() - input.data(), part.size(), document.dump());
}

}  // namespace warmfuse::fuzz

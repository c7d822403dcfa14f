#include "runtime/run/miss_reason.h"

#include <algorithm>

#include "ir/layout.h"

#include "support/element.h"
#include "support/error.h"
#include "support/process_mutex.h"

namespace warmfuse::runtime {
namespace {

using ir::Id;
using ir::Node;

constexpr std::size_t remembered_programs = 8;
constexpr std::int64_t remembered_nodes = 50'000;

bool same(const Node& a, const Node& b) {
  return a.op == b.op && a.inputs == b.inputs && a.dtype == b.dtype && a.shape == b.shape && a.attrs == b.attrs &&
         a.tracked == b.tracked && a.origin.role == b.origin.role && a.origin.saving == b.origin.saving;
}

/// How many ops differ, and then how many inputs.
std::pair<int, int> distance(const ir::Program& a, const ir::Program& b) {
  std::pair<int, int> total{std::abs(a.size() - b.size()), 0};
  for (Id id = 0; id < std::min(a.size(), b.size()); ++id) {
    if (a[id].op != b[id].op) ++total.first;
    if (a[id].op == ir::Op::Input && !same(a[id], b[id])) ++total.second;
  }
  return total;
}

std::string describe(const Node& node) {
  std::string text = fmt::format("{}{}", node.dtype, node.shape);
  if (node.op != ir::Op::Input) {
    text = fmt::format("{} {}", info(node.op).name, text);
    if (node.op == ir::Op::Constant)
      text += fmt::format(" of {}", decode(node.attrs.as<ir::attr::Constant>().bits, node.dtype).real());
    if (kind(node.op) != ir::OpKind::Source && node.attrs.size() > 0)
      text += fmt::format(" with {}", to_string(node.attrs));
  } else if (!ir::is_dense(node.shape, node.attrs.as<ir::attr::Strides>().values)) {
    text += fmt::format(" with strides {}", to_string(node.attrs));
  }
  return node.tracked ? text + " needing a gradient" : text;
}

std::string place_of(const Node& node) {
  return node.origin.module == 0 ? "" : fmt::format(" in {}", ir::text_of(node.origin.module));
}

std::string first_change(const ir::Program& before, const ir::Program& now, std::span<const int> arguments) {
  int inputs = 0;
  for (Id id = 0; id < std::min(before.size(), now.size()); ++id) {
    const Node& node = now[id];
    if (!same(before[id], node)) {
      std::string subject = fmt::format("op {}{}", id, place_of(node));
      if (node.op == ir::Op::Input && before[id].op == ir::Op::Input) {
        const int argument = arguments[inputs];
        subject =
            argument >= 0 ? fmt::format("argument {}", argument) : fmt::format("input {}{}", inputs, place_of(node));
      }
      const std::string was = describe(before[id]);
      if (was == describe(node)) return fmt::format("{}, {}, has other operands or another role", subject, was);
      return fmt::format("{} was {}, is now {}", subject, was, describe(node));
    }
    if (node.op == ir::Op::Input) ++inputs;
  }
  if (before.size() != now.size()) {
    const bool longer = now.size() > before.size();
    const Node& extra = longer ? now[before.size()] : before[now.size()];
    return fmt::format("it {} goes on to {}{}", longer ? "now" : "no longer", describe(extra), place_of(extra));
  }
  const std::size_t results = now.outputs.size() + now.updates.size();
  return fmt::format("other values are still in use: there were {}, now {}",
                     before.outputs.size() + before.updates.size(), results);
}

std::string difference_from_nearest(const ir::Program& program,
                                    std::span<const std::shared_ptr<const ir::Program>> recent,
                                    std::span<const int> arguments) {
  if (recent.empty()) return "first call";
  std::vector<std::pair<int, int>> distances;
  distances.reserve(recent.size());
  for (const auto& earlier : recent) {
    distances.push_back(distance(*earlier, program));
    if (distances.back() == std::pair(0, 0) && hash(*earlier) == hash(program)) return "its earlier core was evicted";
  }
  return first_change(*recent[std::ranges::min_element(distances) - distances.begin()], program, arguments);
}

}  // namespace

MissReason eager_miss(const ir::Program& program) {
  if (program.size() == 0) return [] { return "an empty program"; };
  const Id result = program.updates.empty() ? program.size() - 1 : program.updates.back().value;
  return [node = program[result]] { return "first use of " + describe(node) + place_of(node); };
}

MissReason remember_miss(Account& account, ir::Program program, std::vector<int> arguments) {
  auto latest = std::make_shared<const ir::Program>(std::move(program));
  const std::scoped_lock lock(process_mutex(Lock::Functions));
  MissReason reason = [latest, recent = account.recent, arguments = std::move(arguments)] {
    return difference_from_nearest(*latest, recent, arguments);
  };
  account.recent.insert(account.recent.begin(), std::move(latest));
  std::size_t kept = 1;
  for (std::int64_t nodes = 0; kept < std::min(account.recent.size(), remembered_programs); ++kept) {
    nodes += account.recent[kept]->size();
    if (nodes > remembered_nodes) break;
  }
  account.recent.resize(kept);
  return reason;
}

}  // namespace warmfuse::runtime

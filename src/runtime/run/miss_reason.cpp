#include "runtime/run/miss_reason.h"

#include <algorithm>
#include <utility>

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
constexpr int most_patience = 255;

std::size_t capacity_of(const std::vector<Node>& nodes) { return nodes.capacity(); }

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

/// The first node that differs, or the end of the shorter program.
Id first_difference(const ir::Program& a, const ir::Program& b) {
  return static_cast<Id>(std::ranges::mismatch(a.nodes, b.nodes, same).in1 - a.nodes.begin());
}

bool has_line(const Parting::Place& parting, Id id) { return parting.line && id >= parting.first && id < parting.end; }

std::string first_change(const ir::Program& before, const ir::Program& now, std::span<const int> arguments,
                         const Parting::Place& parting) {
  const Id id = first_difference(before, now);
  const auto place = [&] {
    const std::string line = has_line(parting, id) ? parting.line() : "";
    return place_of(now[id]) + (line.empty() ? "" : " at " + line);
  };
  if (id < std::min(before.size(), now.size())) {
    const bool is_input = now[id].op == ir::Op::Input && before[id].op == ir::Op::Input;
    const int argument =
        is_input ? arguments[std::ranges::count(std::span(now.nodes).first(id), ir::Op::Input, &Node::op)] : -1;
    const std::string subject =
        argument >= 0 ? fmt::format("argument {}", argument) : (is_input ? "a tensor read" : "an op") + place();
    const std::string was = describe(before[id]);
    if (was == describe(now[id])) return fmt::format("{}, {}, has other operands or another role", subject, was);
    return fmt::format("{} was {}, is now {}", subject, was, describe(now[id]));
  }
  if (id < now.size()) return fmt::format("it now goes on to {}{}", describe(now[id]), place());
  if (id < before.size())
    return fmt::format("it no longer goes on to {}{}", describe(before[id]), place_of(before[id]));
  const std::size_t results = now.outputs.size() + now.updates.size();
  return fmt::format("other values are still in use: there were {}, now {}",
                     before.outputs.size() + before.updates.size(), results);
}

std::string difference_from_nearest(const ir::Program& program, const Programs& recent, std::span<const int> arguments,
                                    const Parting::Place& parting) {
  // Those for which there is a line to show come first.
  std::vector<std::pair<bool, std::pair<int, int>>> distances;
  distances.reserve(recent.size());
  for (const auto& earlier : recent) {
    distances.emplace_back(!has_line(parting, first_difference(*earlier, program)), distance(*earlier, program));
    if (distances.back().second == std::pair(0, 0) && hash(*earlier) == hash(program))
      return "its earlier core was evicted";
  }
  return first_change(*recent[std::ranges::min_element(distances) - distances.begin()], program, arguments, parting);
}

}  // namespace

void Parting::compare(Account& account, const ir::Program& recorded) {
  if (!recent_) {
    if (account.unwatched > 0) {
      --account.unwatched;
    } else {
      const std::scoped_lock lock(process_mutex(Lock::Functions));
      recent_ = account.recent;
    }
    is_over_ = !recent_;
  }
  if (is_over_ || recorded.size() == place_.end) return;
  place_.first = std::exchange(place_.end, recorded.size());
  // The op's last node stands for all of them.
  const auto agrees = [&](const ir::Program& earlier) {
    return earlier.size() >= recorded.size() && same(earlier[recorded.size() - 1], recorded.nodes.back());
  };
  while (followed_ < recent_->size() && !agrees(*(*recent_)[followed_])) ++followed_;
  is_over_ = followed_ == recent_->size();
  if (is_over_) place_.line = exec::current_source_line();
}

void Parting::end(Account* account) {
  // A function with more programs than it remembers parts from those in many calls that hit.
  if (place_.line && account != nullptr)
    account->unwatched = account->patience.exchange(std::min(2 * account->patience + 1, most_patience));
  if (is_over_ || recent_) *this = {};
}

MissReason eager_miss(const ir::Program& program) {
  if (program.size() == 0) return [] { return "an empty program"; };
  const Id result = program.updates.empty() ? program.size() - 1 : program.updates.back().value;
  return [node = program[result]] { return "first use of " + describe(node) + place_of(node); };
}

MissReason remember_miss(Account& account, ir::Program program, std::vector<int> arguments, Parting::Place parting) {
  account.unwatched = account.patience = 0;
  const auto recycle = [spare = std::weak_ptr(account.spare_nodes)](ir::Program* forgotten) {
    const std::unique_ptr<ir::Program> owned(forgotten);
    owned->nodes.clear();
    const std::shared_ptr<Account::SpareNodes> lists = spare.lock();
    const std::scoped_lock lock(process_mutex(Lock::Tables));
    if (lists) std::ranges::min_element(*lists, {}, capacity_of)->swap(owned->nodes);
  };
  const std::shared_ptr<const ir::Program> latest(new ir::Program(std::move(program)), recycle);
  const auto kept = std::make_shared<Programs>(Programs{latest});
  const std::scoped_lock lock(process_mutex(Lock::Functions));
  const std::shared_ptr<const Programs> recent = std::exchange(account.recent, kept);
  if (!recent) return stated("first call");
  std::int64_t nodes = 0;
  for (const auto& earlier : *recent) {
    nodes += earlier->size();
    if (kept->size() == remembered_programs || nodes > remembered_nodes) break;
    kept->push_back(earlier);
  }
  return [latest, recent, arguments = std::move(arguments), parting = std::move(parting)] {
    return difference_from_nearest(*latest, *recent, arguments, parting);
  };
}

std::vector<Node> take_spare_nodes(Account& account) {
  const std::scoped_lock lock(process_mutex(Lock::Tables));
  return std::exchange(*std::ranges::max_element(*account.spare_nodes, {}, capacity_of), {});
}

}  // namespace warmfuse::runtime

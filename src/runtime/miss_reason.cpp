#include "runtime/miss_reason.h"

#include <algorithm>

#include "ir/layout.h"
#include "runtime/compiled.h"
#include "support/error.h"
#include "support/process_mutex.h"

namespace warmfuse::runtime {
namespace {

using ir::Id;
using ir::Node;

bool same_op(const Node& a, const Node& b) { return a.op == b.op && a.inputs == b.inputs; }

bool same(const Node& a, const Node& b) {
  return same_op(a, b) && a.dtype == b.dtype && a.shape == b.shape && a.attrs == b.attrs && a.tracked == b.tracked &&
         a.origin.role == b.origin.role && a.origin.saving == b.origin.saving;
}

/// Other ops count for more than other sizes.
std::int64_t distance(const ir::Program& a, const ir::Program& b) {
  const std::int64_t weight = a.size();
  std::int64_t total = weight * std::abs(a.size() - b.size());
  for (Id id = 0; id < std::min(a.size(), b.size()); ++id)
    total += !same_op(a[id], b[id]) ? weight : same(a[id], b[id]) ? 0 : 1;
  return total;
}

std::string describe(const Node& node) {
  std::string text = fmt::format("{}{}", node.dtype, node.shape);
  if (node.op != ir::Op::Input) {
    text = fmt::format("{} {}", info(node.op).name, text);
    if (node.op == ir::Op::Constant)
      text += fmt::format(" of {}", decode(static_cast<Bits>(node.attrs[0]), node.dtype).real());
    if (kind(node.op) != ir::OpKind::Source && !node.attrs.empty()) text += fmt::format(" with {}", node.attrs);
  } else if (!ir::is_dense(node.shape, node.attrs)) {
    text += fmt::format(" with strides {}", node.attrs);
  }
  return node.tracked ? text + " needing a gradient" : text;
}

std::string place_of(const Node& node) {
  return node.origin.module == 0 ? "" : fmt::format(" in {}", ir::text_of(node.origin.module));
}

std::string first_change(const ir::Program& before, const ir::Program& now, FunctionRef<int(int)> argument_of) {
  int inputs = 0;
  for (Id id = 0; id < std::min(before.size(), now.size()); ++id) {
    const Node& node = now[id];
    if (!same(before[id], node)) {
      std::string subject = fmt::format("op {}{}", id, place_of(node));
      if (node.op == ir::Op::Input && before[id].op == ir::Op::Input) {
        const int argument = argument_of(inputs);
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

}  // namespace

std::string miss_reason(const ir::Program& program, const Account* account, FunctionRef<int(int)> argument_of) {
  if (account == nullptr)
    return program.size() == 0 ? "an empty program" : "first use of " + describe(program.nodes.back());
  std::vector<std::weak_ptr<const Compiled>> recent;
  {
    const std::scoped_lock lock(process_mutex(Lock::Functions));
    recent = account->recent;
  }
  if (recent.empty()) return "first call";
  CompiledPtr nearest;
  std::int64_t least = 0;
  for (const auto& entry : recent) {
    const CompiledPtr candidate = entry.lock();
    if (!candidate) continue;
    const std::int64_t candidate_distance = distance(program, candidate->program());
    if (nearest && candidate_distance > least) continue;
    nearest = candidate;
    least = candidate_distance;
  }
  if (!nearest || hash(nearest->program()) == hash(program)) return "its earlier core was evicted";
  return first_change(nearest->program(), program, argument_of);
}

}  // namespace warmfuse::runtime

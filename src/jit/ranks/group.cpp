#include "jit/ranks/group.h"

#include <fmt/ranges.h>

#include <cstdio>
#include <cstdlib>
#include <deque>
#include <map>
#include <mutex>

#include "jit/ranks/network.h"
#include "support/settings.h"

namespace warmfuse::exec::ranks {
namespace {

struct Groups {
  std::mutex mutex;
  std::deque<Group> all{{.id = 0, .rank = 0, .members = {settings().rank.value_or(0)}}};
  /// Held while a group is made, which waits for other ranks.
  std::recursive_mutex making;
  std::map<int, const Group*> twins;
};

Groups& known_groups() {
  static auto* const instance = new Groups;
  return *instance;
}

template <class Make>
const Group& add_group(const Make& make) {
  Groups& groups = known_groups();
  const std::scoped_lock turn(groups.making);
  Group made = make(static_cast<int>(groups.all.size()));
  const std::scoped_lock lock(groups.mutex);
  return groups.all.emplace_back(std::move(made));
}

}  // namespace

const Group& group(int id) {
  const std::scoped_lock lock(known_groups().mutex);
  return known_groups().all.at(static_cast<std::size_t>(id));
}

const Group& world() {
  static const Group& instance = settings().ranks == 1 ? group(0) : add_group(network::join);
  return instance;
}

const Group& split(const Group& parent, int color, int key) {
  if (parent.size() == 1) return group(parent.id);
  return add_group([&](int id) { return network::split(parent, color, key, id); });
}

const Group& twin(const Group& parent) {
  const std::scoped_lock turn(known_groups().making);
  const Group*& found = known_groups().twins[parent.id];
  if (found == nullptr) found = &split(parent, 0, parent.rank);
  return *found;
}

std::string to_string(const Group& group) {
  constexpr int most_listed = 8;
  if (group.size() <= most_listed) return fmt::format("ranks {}", fmt::join(group.members, ", "));
  return fmt::format("the {} ranks {}, {} ... {}", group.size(), group.members[0], group.members[1],
                     group.members.back());
}

void end_job(std::string_view reason) {
  std::fflush(stdout);
  fmt::print(stderr, "warmfuse: rank {} ends the job: {}\n", settings().rank.value_or(0), reason);
  network::end_others(EXIT_FAILURE);
  std::_Exit(EXIT_FAILURE);
}

}  // namespace warmfuse::exec::ranks

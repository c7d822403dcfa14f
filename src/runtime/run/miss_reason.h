#pragma once

#include <memory>
#include <utility>
#include <vector>

#include "ir/program.h"
#include "jit/source_line.h"
#include "runtime/run/counters.h"

namespace warmfuse::runtime {

/// Finds the line of the user's code at which a recording parts from all of its function's recent programs. Only while
/// the op is being recorded can the stack be asked, and asking at every op would be slow.
class Parting {
 public:
  /// Call after each op of the user's.
  void follow(Account& account, const ir::Program& recorded) {
    if (!is_over_) compare(account, recorded);
  }
  /// Empties it for the next segment. A line that no miss has taken was looked for in vain.
  void end(Account* account);

  /// The nodes of an op, and its line. The line is unset if there is none.
  struct Place {
    ir::Id first = 0;
    ir::Id end = 0;
    exec::SourceLine line;
  };
  Place take() { return std::exchange(place_, {}); }

 private:
  void compare(Account& account, const ir::Program& recorded);

  bool is_over_ = false;
  std::shared_ptr<const Programs> recent_;
  std::size_t followed_ = 0;
  Place place_;
};

/// For the program of an eager op.
MissReason eager_miss(const ir::Program& program);

/// What sets `program` apart from the nearest of the account's recent programs, which it then joins.
/// `arguments` has the argument number of each of its inputs, or -1.
MissReason remember_miss(Account& account, ir::Program program, std::vector<int> arguments, Parting::Place parting);
/// No nodes, but the memory of a program that the account has forgotten, if any. Fresh pages would cost more than
/// recording into them does.
std::vector<ir::Node> take_spare_nodes(Account& account);

}  // namespace warmfuse::runtime

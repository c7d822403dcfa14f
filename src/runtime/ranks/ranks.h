#pragma once

#include "ir/collective.h"
#include "jit/ranks/group.h"

namespace warmfuse::runtime {

/// The attributes of a collective on the group of that id.
inline ir::attr::Ranks ranks_of(int group, int peer = 0, ir::Label label = 0) {
  const exec::ranks::Group& found = exec::ranks::group(group);
  return {.group = group, .size = found.size(), .rank = found.rank, .peer = peer, .label = label};
}

}  // namespace warmfuse::runtime

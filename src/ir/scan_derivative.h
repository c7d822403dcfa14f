#pragma once

#include <span>
#include <unordered_map>
#include <vector>

#include "ir/scan.h"

namespace warmfuse::ir {

/// The gradient of a ScanCarry or a ScanStack.
struct ScanSeed {
  Id result;
  Value grad;
};

/// The derivative of a scan is another scan, which takes the turns in the opposite order. Equal scans share the work
/// of finding it.
class ScanDerivatives {
 public:
  /// The gradient of each operand that is wanted and that a seed reaches, and an empty value for the others.
  std::vector<Value> operator()(Value scan, std::span<const ScanSeed> seeds, FunctionRef<bool(Id)> is_wanted);

  /// A program from a scan's operands, the seeds and the stacks of `saved`, to the wanted gradients.
  struct Reversal {
    Program program;
    std::vector<Id> saved;
  };

 private:
  std::unordered_map<cache::Key, Reversal, cache::KeyHash> known_;
};

/// The nodes of a scan's body whose stacks its derivative may read.
std::vector<Id> saved_by_scan(const Node& scan);

}  // namespace warmfuse::ir

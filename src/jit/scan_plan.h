#pragma once

#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "jit/build.h"
#include "support/function_ref.h"

namespace warmfuse::exec {

/// How any back end runs a Scan: the body is built as a program of its own, and executed once for each turn.
///
/// That program writes its results as updates. A carried input is updated where it lies, and each stack is a further
/// input, whose address moves on by a row with each turn.
class ScanPlan {
 public:
  /// `scratch` is the start of memory that no other instruction uses meanwhile.
  ScanPlan(const Planned& planned, ir::Id scan, Place scratch);

  std::int64_t scratch_bytes() const { return scratch_bytes_; }
  /// Counts the matmuls of all turns, and the memory of the body.
  void add_to(CoreReport& report) const;

  using Copy = FunctionRef<void(Address to, Address from, std::int64_t bytes)>;
  void run(Frame frame, const RunContext& context, Copy copy) const;

 private:
  /// An address that moves by `step` bytes from one row to the next.
  struct Port {
    Place place;
    std::int64_t step = 0;

    Address at(Frame frame, std::int64_t row) const { return place.in(frame) + row * step; }
  };
  struct Transfer {
    Port to;
    Port from;
    std::int64_t bytes = 0;
  };

  Place take_scratch(std::int64_t bytes);
  /// Adds a port, or a stand-in for it if kernels cannot take its addresses. Then `transfers` gets the copy.
  void add_port(Port port, const ir::Node& input, std::vector<Transfer>& transfers);

  ir::attr::Scan turns_;
  std::int64_t alignment_;
  std::shared_ptr<const Built> turn_;
  /// One for each input of the turn.
  std::vector<Port> ports_;
  std::vector<Transfer> at_start_;
  std::vector<Transfer> before_turn_;
  std::vector<Transfer> after_turn_;
  /// If turns may be left out: where the flags are, and the rows of the stacks.
  std::optional<Port> guard_;
  std::vector<std::pair<Port, std::int64_t>> stack_rows_;
  Place scratch_;
  std::int64_t scratch_bytes_ = 0;
  Place workspace_;
};

}  // namespace warmfuse::exec

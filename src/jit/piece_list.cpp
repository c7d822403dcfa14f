#include "jit/piece_list.h"

#include <algorithm>
#include <optional>
#include <utility>

#include "support/error.h"
#include "support/interrupt.h"

namespace warmfuse::exec {
namespace {

/// A temporary block comes from the pool before the step of its first port, and goes back after that of its last.
struct PiecedExecutable final : Executable {
  RunNumber run(std::span<Address> frame, std::span<const Bits> scalars, const RunContext& /*context*/) const override {
    std::vector<Buffer> temporaries(list.blocks.size());
    std::vector<Address> own_frame;
    std::vector<Bits> own_scalars;
    std::size_t port = 0;
    auto slot = list.slots.begin();
    std::optional<InterruptibleScope> interruptible(std::in_place);
    for (const PieceList::Step& step : list.steps) {
      InterruptibleScope::poll();
      if (&step == &list.steps.back()) interruptible.reset();  // It makes the updates.
      own_frame.resize(first_input_slot);
      const std::span<const PieceList::Port> ports = std::span(list.ports).subspan(port, step.ports);
      for (const auto& [number, offset] : ports) {
        const PieceList::Block& block = list.blocks[number];
        Buffer& temporary = temporaries[number];
        if (block.slot == zero_slot && temporary.data() == nullptr)
          temporary = Buffer(std::max<std::int64_t>(block.bytes, 1));
        own_frame.push_back((block.slot == zero_slot ? address_of(temporary.data()) : frame[block.slot]) + offset);
      }
      own_scalars.resize(step.slots);
      for (Bits& bits : own_scalars) bits = scalars[*slot++];
      step.core->run(own_frame, own_scalars);
      for (const PieceList::Port& used : ports) {
        if (last_ports[used.block] == port++) temporaries[used.block] = Buffer();
      }
    }
    return 0;
  }

  void execute(Frame /*frame*/, const RunContext& /*context*/) const override {
    internal_error("a program in pieces cannot run inside another");
  }

  PieceList list;
  /// Per block.
  std::vector<std::size_t> last_ports;
};

}  // namespace

PieceList::Port PieceList::outermost(Port port) const {
  while (blocks[port.block].whole >= 0)
    port = {.block = blocks[port.block].whole, .offset = port.offset + blocks[port.block].offset};
  return port;
}

Built link_pieces(PieceList list) {
  auto executable = std::make_unique<PiecedExecutable>();
  std::vector<std::size_t>& last_ports = executable->last_ports;
  last_ports.resize(list.blocks.size());
  for (std::size_t i = 0; i < list.ports.size(); ++i) {
    list.ports[i] = list.outermost(list.ports[i]);
    last_ports[list.ports[i].block] = i;
  }

  CoreReport report;
  std::vector<bool> is_taken(list.blocks.size());
  const auto bytes_of = [&](int block) { return list.blocks[block].slot == zero_slot ? list.blocks[block].bytes : 0; };
  std::int64_t taken = 0;
  std::size_t first = 0;
  for (const PieceList::Step& step : list.steps) {
    std::int64_t returned = 0;
    for (const std::size_t end = first + step.ports; first < end; ++first) {
      const int block = list.ports[first].block;
      taken += is_taken[block] ? 0 : bytes_of(block);
      is_taken[block] = true;
      returned += last_ports[block] == first ? bytes_of(block) : 0;
    }
    const CoreReport& own = step.core->report();
    report.instructions += own.instructions;
    report.matmuls += own.matmuls;
    report.workspace_bytes = std::max(report.workspace_bytes, taken + own.workspace_bytes);
    taken -= returned;
  }
  report.bytes = (report.instructions + 1) * instruction_bytes;
  executable->list = std::move(list);
  return {.executable = std::move(executable), .report = report};
}

}  // namespace warmfuse::exec

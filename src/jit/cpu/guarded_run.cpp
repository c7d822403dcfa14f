#include "jit/cpu/guarded_run.h"

#include <algorithm>
#include <deque>

#include "ir/layout.h"
#include "jit/cpu/exchange_instruction.h"
#include "jit/guarded_block.h"
#include "support/function_ref.h"

namespace warmfuse::exec::cpu {
namespace {

/// What a slot of the frame points into.
struct GuardedSlot {
  std::int64_t bytes = 0;
  std::int64_t before = 0;  ///< A view that steps backwards has so many of its bytes before its first element.
  bool is_input = false;
  bool is_written = true;
};

struct GuardedExecutable final : Executable {
  RunNumber run(std::span<Address> frame, std::span<const Bits> scalars, const RunContext& context) const override {
    const GuardedBlock table(std::ssize(std::as_bytes(scalars)), end);
    std::ranges::copy(std::as_bytes(scalars), table.data());
    table.make_read_only();
    on_guarded_copies(frame, [&](std::span<Address> guarded) {
      inner->run(guarded, {reinterpret_cast<const Bits*>(table.data()), scalars.size()}, context);
    });
    return 0;
  }

  void execute(Frame frame, const RunContext& context) const override {
    on_guarded_copies(frame, [&](Frame guarded) { inner->execute(guarded, context); });
  }

  void on_guarded_copies(Frame frame, FunctionRef<void(std::span<Address>)> body) const {
    const std::span<const Address> originals = frame.subspan(first_input_slot);
    const auto original = [&](std::size_t i) { return pointer_to<std::byte>(originals[i] - slots[i].before); };
    std::deque<GuardedBlock> blocks;
    std::vector<Address> guarded(frame.begin(), frame.begin() + first_input_slot);
    for (std::size_t i = 0; i < slots.size(); ++i) {
      const GuardedBlock& block = blocks.emplace_back(slots[i].bytes, end);
      if (slots[i].is_input) std::copy_n(original(i), block.size(), block.data());
      if (!slots[i].is_written) block.make_read_only();
      guarded.push_back(address_of(block.data()) + slots[i].before);
    }
    const auto copy_back = [&] {
      for (std::size_t i = 0; i < originals.size(); ++i) {
        if (slots[i].is_written) std::copy_n(blocks[i].data(), blocks[i].size(), original(i));
      }
    };
    try {
      body(guarded);
    } catch (...) {
      finish_exchanges();  // They use the blocks.
      copy_back();         // Or an update that came too soon would be hidden.
      throw;
    }
    copy_back();
  }

  std::unique_ptr<const Executable> inner;
  std::vector<GuardedSlot> slots;  ///< The inputs, the results and the temporaries.
  GuardedEnd end = GuardedEnd::End;
};

}  // namespace

std::unique_ptr<const Executable> with_guard_pages(std::unique_ptr<const Executable> executable,
                                                   const ir::Program& program, const MemoryPlan& plan, GuardedEnd end) {
  auto guarded = std::make_unique<GuardedExecutable>();
  guarded->inner = std::move(executable);
  guarded->end = end;
  ir::PerNode<bool> updated(program.size());
  for (const ir::Update& update : program.updates) updated[update.target] = true;
  for (const ir::Id id : inputs_of(program)) {
    const ir::Reach reach = ir::reach_of(program[id].shape, program[id].attrs.as<ir::attr::Strides>().values);
    const std::int64_t element = size_of(program[id].dtype);
    guarded->slots.push_back({.bytes = (reach.before + reach.after) * element,
                              .before = reach.before * element,
                              .is_input = true,
                              .is_written = updated[id]});
  }
  for (const std::int64_t bytes : plan.result_bytes) guarded->slots.push_back({.bytes = bytes});
  for (const std::int64_t bytes : plan.temporary_bytes) guarded->slots.push_back({.bytes = bytes});
  return guarded;
}

}  // namespace warmfuse::exec::cpu

// Runs a grid: one block after another, and in a block each warp until it ends or waits at a barrier. Lanes that
// diverge become separate paths. The path that is earliest in the code runs first, so paths meet again where they can.
#include <algorithm>

#include "simulator/fault.h"
#include "simulator/ptx/warp.h"

namespace warmfuse::simulator {
namespace {

// A block that branches this often is taken to wait for another block, which would never run.
constexpr int64_t max_branches = int64_t{1} << 25;

struct Path {
  enum State : uint8_t { Ready, AwaitsLanes, AwaitsBlock };
  uint32_t next;
  Lanes lanes;
  State state;
};

struct ScheduledWarp : Warp {
  Lanes present = 0;
  Lanes live = 0;
  std::vector<Path> paths;

  void park(Path path) {
    if (path.lanes == 0) return;
    for (Path& other : paths) {
      if (other.next != path.next || (other.state == Path::AwaitsBlock) != (path.state == Path::AwaitsBlock)) continue;
      other.lanes |= path.lanes;
      if (other.state == Path::AwaitsLanes) other.state = Path::Ready;
      return;
    }
    paths.push_back(path);
  }

  std::vector<Path>::iterator earliest_ready() {
    auto best = paths.end();
    for (auto path = paths.begin(); path != paths.end(); ++path) {
      if (path->state == Path::Ready && (best == paths.end() || path->next < best->next)) best = path;
    }
    return best;
  }

  Lanes where(Slot predicate) const {
    Lanes result = 0;
    for (int lane = 0; lane < warp_size; ++lane) result |= static_cast<Lanes>((*this)[predicate][lane] & 1) << lane;
    return result;
  }
};

std::string_view source_line(std::string_view text, int line) {
  for (; line > 1; --line) text.remove_prefix(text.find('\n') + 1);
  text.remove_prefix(std::min(text.find_first_not_of(" \t"), text.size()));
  return text.substr(0, text.find('\n'));
}

std::array<uint32_t, 3> coordinates(uint64_t index, const std::array<uint32_t, 3>& sizes) {
  return {static_cast<uint32_t>(index % sizes[0]), static_cast<uint32_t>(index / sizes[0] % sizes[1]),
          static_cast<uint32_t>(index / sizes[0] / sizes[1])};
}

class Grid {
 public:
  Grid(const Kernel& kernel, const Launch& launch, Memory& memory)
      : kernel_(kernel),
        launch_(launch),
        threads_(static_cast<int>(launch.block[0] * launch.block[1] * launch.block[2])),
        block_{kernel, memory, RaceDetector(threads_), {}},
        warps_((threads_ + warp_size - 1) / warp_size) {
    make_variables();
    // Kept between launches, which run one at a time. As on a device, a register starts with what was left in it.
    static auto& registers = *new std::vector<uint64_t>;
    const size_t per_warp = size_t{kernel.slots} * warp_size;
    if (registers.size() < per_warp * warps_.size()) registers.resize(per_warp * warps_.size(), 0x7FFDEAD07FFDEAD0);
    for (size_t i = 0; i < warps_.size(); ++i) prepare(warps_[i], static_cast<int>(i), &registers[i * per_warp]);
  }

  int64_t run() {
    const uint64_t blocks = uint64_t{launch_.grid[0]} * launch_.grid[1] * launch_.grid[2];
    for (uint64_t index = 0; index < blocks; ++index) {
      const auto block = coordinates(index, launch_.grid);
      try {
        run_block(block);
      } catch (const Fault& fault) {
        const auto thread = coordinates(block_.thread, launch_.block);
        fail(fault.code,
             "{}\n  in kernel {}, thread ({}, {}, {}) of ({}, {}, {}), block ({}, {}, {}) of ({}, {}, {})\n"
             "  at PTX line {}: {}",
             fault.what(), kernel_.name, thread[0], thread[1], thread[2], launch_.block[0], launch_.block[1],
             launch_.block[2], block[0], block[1], block[2], launch_.grid[0], launch_.grid[1], launch_.grid[2],
             current_->line, source_line(*kernel_.ptx, current_->line));
      }
    }
    return instructions_;
  }

 private:
  void make_variables() {
    for (const Variable& variable : kernel_.variables) {
      const size_t index = block_.variables.size();
      auto& regions = block_.variables.emplace_back(variable.space == Space::Local ? threads_ : 1);
      if (variable.space == Space::Shared) {
        const size_t bytes = variable.is_dynamic ? launch_.dynamic_shared_bytes : variable.bytes;
        regions[0] = std::make_unique<Region>("shared " + variable.name, variable.address, bytes);
      } else if (variable.space == Space::Param) {
        auto* value = const_cast<std::byte*>(&launch_.arguments[kernel_.parameters[index].offset]);
        regions[0] = std::make_unique<Region>("parameter " + variable.name, variable.address, variable.bytes, value);
      }
    }
  }

  void prepare(ScheduledWarp& warp, int index, uint64_t* registers) {
    warp.block = &block_;
    warp.index = index;
    warp.registers = registers;
    warp.present = all_lanes >> std::max(0, (index + 1) * warp_size - threads_);
    for (const auto& [bits, slot] : kernel_.constants) std::fill_n(warp[slot], warp_size, bits);
    const auto &block = launch_.block, &grid = launch_.grid;
    for (uint32_t lane = 0; lane < warp_size; ++lane) {
      const auto thread = coordinates(index * warp_size + lane, block);
      const std::array<uint64_t, special_registers.size()> values = {thread[0],
                                                                     thread[1],
                                                                     thread[2],
                                                                     block[0],
                                                                     block[1],
                                                                     block[2],
                                                                     0,
                                                                     0,
                                                                     0,
                                                                     grid[0],
                                                                     grid[1],
                                                                     grid[2],
                                                                     lane,
                                                                     static_cast<uint64_t>(index),
                                                                     (1U << lane) - 1,
                                                                     launch_.dynamic_shared_bytes,
                                                                     warp_size};
      for (Slot slot = 0; slot < values.size(); ++slot) warp[slot][lane] = values[slot];
    }
  }

  void run_block(const std::array<uint32_t, 3>& index) {
    block_.races.start_block();
    branches_ = 0;
    for (size_t i = kernel_.parameters.size(); i < block_.variables.size(); ++i) {
      for (const auto& region : block_.variables[i]) {
        if (region) region->mark(0, region->size, ByteState::Unwritten);
      }
    }
    for (ScheduledWarp& warp : warps_) {
      for (Slot axis = 0; axis < 3; ++axis) std::fill_n(warp[block_index_slot + axis], warp_size, index[axis]);
      for (auto& copies : warp.copies) copies.clear();
      warp.live = warp.present;
      warp.paths = {{0, warp.live, Path::Ready}};
    }
    do {
      for (ScheduledWarp& warp : warps_) run_warp(warp);
    } while (pass_barrier());
  }

  void blame(const ScheduledWarp& warp, const Path& path) {
    warp.enter(std::countr_zero(path.lanes));
    current_ = &kernel_.code[path.next];
  }

  void run_warp(ScheduledWarp& warp) {
    for (auto next = warp.earliest_ready(); next != warp.paths.end(); next = warp.earliest_ready()) {
      const Path path = *next;
      warp.paths.erase(next);
      const auto other = warp.earliest_ready();
      run_path(warp, path, other == warp.paths.end() ? UINT32_MAX : other->next);
    }
    for (const Path& path : warp.paths) {
      if (path.state != Path::AwaitsLanes) continue;
      blame(warp, path);
      fail(CUDA_ERROR_LAUNCH_FAILED,
           "divergent warp: lanes {:#010x} wait here for others of their mask, which never come", path.lanes);
    }
  }

  /// Runs until the path splits, waits, ends, or catches up with the one at `stop`.
  void run_path(ScheduledWarp& warp, Path path, uint32_t stop) {
    warp.enter(std::countr_zero(path.lanes));
    while (path.next < stop) {
      const Instruction& instruction = *(current_ = &kernel_.code[path.next]);
      Lanes lanes = path.lanes;
      if (instruction.guard != 0)
        lanes &= instruction.guard_value ? warp.where(instruction.guard) : ~warp.where(instruction.guard);
      instructions_ += std::popcount(path.lanes);
      switch (instruction.flow) {
        case Flow::Next:
          if (lanes != 0) instruction.run(warp, instruction, lanes);
          break;
        case Flow::Collective:
          if (!have_arrived(warp, instruction, lanes)) return warp.park({path.next, lanes, Path::AwaitsLanes});
          instruction.run(warp, instruction, lanes);
          break;
        case Flow::Barrier: return warp.park({path.next, lanes, Path::AwaitsBlock});
        case Flow::Branch:
          if (lanes == 0) break;
          branch(warp, instruction, lanes);
          return warp.park({path.next + 1, path.lanes & ~lanes, Path::Ready});
        case Flow::Exit:
          warp.live &= ~lanes;
          for (Path& other : warp.paths) {
            if (other.state == Path::AwaitsLanes) other.state = Path::Ready;
          }
          return warp.park({path.next + 1, path.lanes & ~lanes, Path::Ready});
      }
      ++path.next;
    }
    warp.park(path);
  }

  void branch(ScheduledWarp& warp, const Instruction& instruction, Lanes lanes) {
    if (++branches_ > max_branches)
      fail(CUDA_ERROR_LAUNCH_TIMEOUT, "endless loop: {} branches in one block", max_branches);
    if (instruction.in[0] == zero_slot) return warp.park({kernel_.targets[instruction.mode], lanes, Path::Ready});
    for_lanes(lanes, [&](int lane) {
      const auto index = static_cast<uint32_t>(warp[instruction.in[0]][lane]);
      warp.enter(lane);
      if (index >= static_cast<uint32_t>(instruction.count)) {
        fail(CUDA_ERROR_INVALID_PC, "out of bounds: target {} of {}", index, instruction.count);
      }
      warp.park({kernel_.targets[instruction.mode + index], Lanes{1} << lane, Path::Ready});
    });
  }

  static bool have_arrived(const ScheduledWarp& warp, const Instruction& instruction, Lanes lanes) {
    const uint64_t* members = warp[instruction.members];
    Lanes awaited = 0;
    for_lanes(lanes, [&](int lane) {
      const auto mask = static_cast<Lanes>(members[lane]);
      if (!(mask >> lane & 1) || static_cast<Lanes>(members[std::countr_zero(mask & lanes)]) != mask) {
        warp.enter(lane);
        fail(CUDA_ERROR_LAUNCH_FAILED, "bad lane mask: {:#010x} omits this lane, or differs from its partners'", mask);
      }
      awaited |= mask;
    });
    return (awaited & warp.live & ~lanes) == 0;
  }

  /// Every thread must wait at the same barrier, or else all must have ended, for which it returns false.
  bool pass_barrier() {
    const auto first = std::find_if(warps_.begin(), warps_.end(), [](const auto& warp) { return !warp.paths.empty(); });
    if (first == warps_.end()) return false;
    const uint32_t position = first->paths[0].next;
    blame(*first, first->paths[0]);
    const Instruction& barrier = *current_;
    int ayes = 0;
    for (const ScheduledWarp& warp : warps_) {
      const auto thread = [&](Lanes lanes) { return warp.index * warp_size + std::countr_zero(lanes); };
      if (warp.live != warp.present) {
        fail(CUDA_ERROR_LAUNCH_FAILED, "divergent barrier: thread {} ended without reaching it",
             thread(warp.present & ~warp.live));
      }
      for (const Path& path : warp.paths) {
        if (path.next == position) continue;
        fail(CUDA_ERROR_LAUNCH_FAILED, "divergent barrier: thread {} waits at another, on PTX line {}",
             thread(path.lanes), kernel_.code[path.next].line);
      }
      if (barrier.mode != 0) ayes += std::popcount(warp.where(barrier.in[0]) & warp.live);
    }
    for (ScheduledWarp& warp : warps_) {
      std::fill_n(warp[barrier.out[0]], warp_size,
                  std::array<int, 4>{0, ayes, ayes == threads_, ayes > 0}[barrier.mode]);
      warp.paths = {{position + 1, warp.live, Path::Ready}};
    }
    block_.races.barrier();
    return true;
  }

  const Kernel& kernel_;
  const Launch& launch_;
  int threads_;
  Block block_;
  std::vector<ScheduledWarp> warps_;
  const Instruction* current_ = nullptr;
  int64_t instructions_ = 0;
  int64_t branches_ = 0;
};

}  // namespace

int64_t run_kernel(const Kernel& kernel, const Launch& launch, Memory& memory) {
  return Grid(kernel, launch, memory).run();
}

}  // namespace warmfuse::simulator

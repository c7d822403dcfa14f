#include "jit/backend.h"

#include <algorithm>
#include <cstring>

#include "jit/cpu/executable.h"
#include "jit/cpu/thread_pool.h"
#include "support/arithmetic.h"
#include "support/settings.h"

namespace warmfuse::exec::cpu {
namespace {

/// Gives each thread one workspace, which all cores share.
struct ThreadWorkspaces final : Allocator {
  Address workspace(std::int64_t bytes) override {
    thread_local Scratch memory;
    return address_of(memory.reserve(bytes));
  }
};

constinit ThreadWorkspaces thread_workspaces;

struct CpuBackend final : Backend {
  constexpr CpuBackend() : Backend(false, 1) {}

  RunContext context() const override { return {.allocator = &thread_workspaces}; }

  passes::Target target() const override { return {.walks_rows = true}; }
  PlanOptions plan_options() const override { return {.separate = settings().guard_pages.has_value()}; }
  Built lower(const Planned& planned) const override { return lower_tasks(planned); }

  std::byte* allocate(std::int64_t bytes) const override { return acquire_block(bytes); }
  void deallocate(std::byte* block, std::int64_t bytes) const noexcept override { recycle_block(block, bytes); }
  void upload(std::byte* to, const std::byte* from, std::int64_t bytes) const override { copy(to, from, bytes); }
  void download(std::byte* to, const std::byte* from, std::int64_t bytes) const override { copy(to, from, bytes); }
  void copy(std::byte* to, const std::byte* from, std::int64_t bytes) const override {
    std::memcpy(to, from, static_cast<std::size_t>(bytes));
  }
  /// Most of the time goes into the first touch of each page, as of an optimizer's new state. The threads share that.
  void zero(std::byte* to, std::int64_t bytes) const override {
    constexpr std::int64_t piece = 2 << 20;
    parallel_for(divide_up(bytes, piece), [&](std::int64_t i) {
      std::memset(to + i * piece, 0, static_cast<std::size_t>(std::min(piece, bytes - i * piece)));
    });
  }
};

constexpr CpuBackend the_cpu;

}  // namespace

constinit const Backend& backend = the_cpu;

}  // namespace warmfuse::exec::cpu

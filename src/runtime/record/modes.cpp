#include "runtime/record/modes.h"

#include <utility>

#include "runtime/record/record.h"
#include "support/error.h"
#include "warmfuse/autocast.h"
#include "warmfuse/grad_mode.h"
#include "warmfuse/precision.h"

namespace warmfuse {
namespace runtime {

constinit thread_local Modes thread_modes;

Modes modes() {
  const ir::Builder& stamps = builder();
  Modes all = thread_modes;
  all.grad = stamps.tracking;
  all.origin = stamps.origin;
  return all;
}

void set_modes(const Modes& modes) {
  thread_modes = modes;
  builder().tracking = modes.grad;
  builder().origin = modes.origin;
}

[[gnu::flatten]] void hash_modes(cache::Hasher& hasher) {
  const auto [grad, origin, autocast, device, core_maker, generator] = modes();  // So that none can be left out.
  // The small ones share a word, as this runs for each replay.
  const int flags = static_cast<int>(get_float32_matmul_precision()) << 16 | static_cast<int>(origin.role) << 8 |
                    static_cast<int>(autocast.value_or(DType::Bool)) << 1 | static_cast<int>(grad);
  std::uint64_t* const words = hasher.room_for(3);
  words[0] = std::int64_t{(device ? *device : default_device()).index()} << 32 | flags;
  words[1] = reinterpret_cast<std::uintptr_t>(core_maker);
  words[2] = generator != nullptr ? reinterpret_cast<std::uintptr_t>(generator->get()) : 0;
  hasher.keep(3);
}

OriginScope::OriginScope(ir::Role role) : previous_(builder().origin) { builder().origin.role = role; }
OriginScope::OriginScope(ir::Saving saving) : previous_(builder().origin) { builder().origin.saving = saving; }
OriginScope::OriginScope(ir::Label module) : previous_(builder().origin) { builder().origin.module = module; }
OriginScope::~OriginScope() { builder().origin = previous_; }

}  // namespace runtime

using runtime::builder;
using runtime::thread_modes;

bool is_grad_enabled() { return builder().tracking; }
GradMode::GradMode(bool enabled) : previous_(std::exchange(builder().tracking, enabled)) {}
GradMode::~GradMode() { builder().tracking = previous_; }

bool is_autocast_enabled() { return thread_modes.autocast.has_value(); }
std::optional<DType> autocast_dtype() { return thread_modes.autocast; }

Autocast::Autocast(bool enabled) : Autocast(thread_modes.autocast.value_or(DType::BFloat16), enabled) {}

Autocast::Autocast(DType dtype, bool enabled) : previous_(thread_modes.autocast) {
  if (enabled && dtype != DType::BFloat16 && dtype != DType::Float16)
    fail("autocast: the dtype is {}, and must be {} or {}", dtype, DType::BFloat16, DType::Float16);
  thread_modes.autocast = enabled ? std::optional(dtype) : std::nullopt;
}

Autocast::~Autocast() { thread_modes.autocast = previous_; }

}  // namespace warmfuse

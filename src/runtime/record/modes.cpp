#include <utility>

#include "runtime/record/recorder.h"
#include "warmfuse/grad_mode.h"

namespace warmfuse {

using runtime::builder;

bool is_grad_enabled() { return builder().tracking; }
GradMode::GradMode(bool enabled) : previous_(std::exchange(builder().tracking, enabled)) {}
GradMode::~GradMode() { builder().tracking = previous_; }

}  // namespace warmfuse

#pragma once

#include <memory>
#include <optional>

#include "jit/cuda/gpu.h"

// Memory that another library's streams use too. `Backend` says what `borrow` and `lend` promise.
namespace warmfuse::exec::cuda {

std::shared_ptr<const void> borrow(Gpu& gpu, std::shared_ptr<const void> owner, std::optional<void*> stream);
std::shared_ptr<const void> lend(Gpu& gpu, std::shared_ptr<const void> owner, std::optional<void*> stream);
/// Lets go of the borrowed memory that no tensor and no queued work uses any more.
void return_borrowed(Gpu& gpu);

}  // namespace warmfuse::exec::cuda

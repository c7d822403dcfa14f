#pragma once

#include <memory>

#include "jit/cuda/gpu.h"
#include "jit/instruction.h"
#include "jit/ranks/message.h"

namespace warmfuse::exec::cuda {

using ExchangeEvent = std::shared_ptr<CUevent_st>;

/// Waits until the other ranks have asked for the same, and queues the exchange on a stream of its own, behind what
/// `stream` holds now. Returns the event of its end. A send only takes a copy, waits for nobody and returns null. The
/// GPU must be in use.
ExchangeEvent queue_exchange(Gpu& gpu, CUstream stream, const ranks::Message& message, Address from, Address to);

/// Whether this process has exchanged a GPU's memory with another.
bool has_exchanged();

}  // namespace warmfuse::exec::cuda

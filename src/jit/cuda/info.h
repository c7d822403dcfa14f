#pragma once

#include <string>
#include <vector>

namespace warmfuse::exec::cuda {

/// A line for each library and each GPU, or for why there is none. It does not throw.
std::vector<std::string> describe_devices();

}  // namespace warmfuse::exec::cuda

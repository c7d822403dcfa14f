#pragma once

#include <filesystem>
#include <functional>
#include <string>
#include <string_view>

#include "warmfuse/tensor.h"

// What the readers are fed and judged with.
namespace warmfuse::fuzz {

void require(bool holds, std::string_view what);
/// Whether `action` succeeds. If not, it must say why in one short line that mentions `subject`.
bool accepts(std::string_view subject, const std::function<void()>& action);

/// A private file in memory, which holds `bytes` until the next call.
std::string file_of(std::string_view bytes);
std::string written_by(const std::function<void(const std::filesystem::path&)>& write);
/// It is removed when the process ends.
const std::filesystem::path& scratch_folder();

/// Removes the first line of `input`, and returns that without its end.
std::string_view take_line(std::string_view& input);

/// A safetensors header that grows or shrinks would not match its length. So an input may also be a header, a line end
/// and the data. These give the file of either form, and that form of a file.
std::string framed(std::string_view input);
std::string unframed(std::string_view file);

std::string elements_of(const Tensor& tensor);

}  // namespace warmfuse::fuzz

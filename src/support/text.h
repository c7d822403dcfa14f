#pragma once

#include <string>
#include <string_view>

namespace warmfuse {

/// Appends `text` as a JSON string, with its quotes. A byte that is not part of valid UTF-8 becomes the text `\xNN`.
void append_json_string(std::string& json, std::string_view text);

/// The same replacement of stray bytes, and of control characters too, for text that is shown as it is.
std::string printable(std::string_view text);

/// The printable start of `text`, for quoting a file or a variable in a message.
std::string excerpt(std::string_view text);

}  // namespace warmfuse

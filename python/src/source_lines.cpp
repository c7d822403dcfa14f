// The line of Python that a miss names.

#include <string>

#include "binding.h"
#include "jit/source_line.h"

namespace warmfuse::python {
namespace {

exec::SourceLine innermost_line_of_user() {
  const Locked locked;
  std::string text;
  for (nb::object frame = nb::borrow(reinterpret_cast<PyObject*>(PyEval_GetFrame())); frame && !frame.is_none();
       frame = frame.attr("f_back")) {
    const nb::object package = frame.attr("f_globals").attr("get")("__package__");
    if (nb::str(package).attr("partition")(".")[0].equal(nb::str("warmfuse"))) continue;
    const nb::object file = frame.attr("f_code").attr("co_filename").attr("rpartition")("/")[2];
    const nb::bytes line(
        nb::str("{}:{}").format(file, frame.attr("f_lineno")).attr("encode")("utf-8", "backslashreplace"));
    text.assign(line.c_str(), line.size());
    break;
  }
  return [text] { return text; };
}

}  // namespace

void bind_source_lines() { exec::set_source_line_finder(innermost_line_of_user); }

}  // namespace warmfuse::python

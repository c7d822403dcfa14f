#pragma once

// The library's own types that public classes point to. Declared here, they stay hidden in the shared library.
namespace warmfuse {

namespace detail {
struct FunctionState;
struct TensorImpl;
}  // namespace detail

namespace runtime {
class OriginScope;
class Reducer;
class Tracked;
class Watcher;
}  // namespace runtime

namespace trace {
class Session;
class Span;
}  // namespace trace

}  // namespace warmfuse

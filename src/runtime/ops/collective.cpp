#include "warmfuse/ops/collective.h"

#include "runtime/ops/common.h"

namespace warmfuse {

using namespace ops;

namespace {

Tensor exchange(Op op, const Tensor& x, Communicator communicator) {
  const std::string_view name = info(op).name;
  if (communicator.id < 0) fail("{}: the communicator's id {} is negative", name, communicator.id);
  return compute([&] {
    const Value v = value_of(name, x);
    if (v.dtype() == DType::Bool) fail("{}: is not defined on bool; convert the tensor with to()", name);
    return collective(op, v, communicator.id);
  });
}

}  // namespace

Tensor replicate(const Tensor& x, Communicator communicator) { return exchange(Op::Replicate, x, communicator); }
Tensor all_reduce(const Tensor& x, Communicator communicator) { return exchange(Op::AllReduce, x, communicator); }

}  // namespace warmfuse

#include "runtime/distributed/scatter.h"

#include "ir/portions.h"
#include "runtime/gradient/gradient.h"
#include "runtime/ranks/ranks.h"
#include "runtime/ranks/sharding.h"
#include "runtime/record/record.h"
#include "support/error.h"

namespace warmfuse::runtime {
namespace {

using distributed::Sharding;

constexpr std::string_view scatter_op = "DataParallel";

bool have_same_ranks(int first, int second) {
  return exec::ranks::group(first).members == exec::ranks::group(second).members;
}

}  // namespace

bool is_divided_among(const Tensor& tensor, int group) {
  return portioned(tensor) != nullptr && have_same_ranks(portioned(tensor)->how.group, group);
}

void check_sharding(const NamedTensors& parameters, const distributed::DataParallelOptions& options) {
  if (options.min_sharded_elements < 0)
    fail("{}: min_sharded_elements {} must not be negative", scatter_op, options.min_sharded_elements);
  const int own = options.group.id();
  for (const auto& [name, parameter] : parameters) {
    if (options.sharding == Sharding::None && !is_divided_among(parameter, own)) continue;
    const auto check = [&](int group, std::string_view what, std::string_view remedy) {
      if (group == 0 || have_same_ranks(group, own)) return;
      fail("{}: {}\"{}\" is sharded over {} already, and cannot be over {}; call {} first", scatter_op, what, name,
           to_string(exec::ranks::group(group)), to_string(exec::ranks::group(own)), remedy);
    };
    check(update_portioning(parameter).group, "", "unshard");
    check(gradient_group(parameter), "the gradient of ", "zero_grad");
  }
}

std::string describe_sharding(const distributed::DataParallelOptions& options) {
  if (options.sharding == Sharding::None) return "";
  return fmt::format(", sharding {} from {}", static_cast<int>(options.sharding), options.min_sharded_elements);
}

bool apply_sharding(const std::string& name, const Tensor& parameter, const distributed::DataParallelOptions& options) {
  const int group = options.group.id();
  const ShardRule rule{.group = options.group.size() > 1 ? group : 0, .min_elements = options.min_sharded_elements};
  const Sharding asked = rule.applies_to(parameter) ? options.sharding : Sharding::None;
  const int present = update_portioning(parameter).group;
  if (present == 0 && asked == Sharding::None) return false;
  const Portioning how{.group = present != 0 ? present : group, .label = ir::intern(name)};
  if (const Portioned* const held = portioned(parameter)) {
    parameter.impl()->storage->portioned = std::make_shared<const Portioned>(Portioned{held->rows, how});
    if (!is_divided_among(parameter, group)) return false;
  } else if (asked == Sharding::Parameters) {
    divide_rows(parameter, how);
  } else {
    prepare_gathers(group);
  }

  GradientParts& parts = parts_of(parameter);
  parts.portioning = how;
  if (asked == Sharding::OptimizerState && portioned(parameter) == nullptr) {
    parts.divided = Divided::Update;
    return false;
  }
  own_gradient(parameter);  // It may lie in the buffer of an earlier DataParallel.
  make_holder(parameter, parts.portion);
  parts.divided = Divided::UpdateAndGradient;
  return true;
}

void scatter_gradient(const Tensor& parameter, const Tensor& grad, int group) {
  const GradientParts& parts = parts_of(parameter);
  const int ranks = exec::ranks::group(group).size();
  with_recording([&] {
    const ir::Value own = grad.defined() ? share_of_mean(value_of(scatter_op, grad), ranks)
                                         : builder().constant(0, parameter.dtype(), parameter.shape());
    const ir::Value mean = early_exchange(ir::Op::ReduceScatter, ir::padded_for(own, ranks), group,
                                          parts.portioning.derived("the gradient").label);
    if (const Tensor earlier = read_slot(parts.portion); earlier.defined()) {
      assign(scatter_op, earlier, value_of(scatter_op, earlier) + mean);
    } else {
      write_slot(parts.portion, tensor_of(mean, parameter.device()));
    }
  });
}

}  // namespace warmfuse::runtime

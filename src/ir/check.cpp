#include "ir/check.h"

#include "support/error.h"

namespace warmfuse::ir {

void check_element(const Node& check, std::int64_t value) {
  const Label label = check.attrs[0];
  switch (static_cast<CheckKind>(check.attrs[1])) {
    case CheckKind::Index: {
      const std::int64_t bound = check.attrs[2];
      const std::int64_t exempt = check.attrs[3];
      if ((value < 0 || value >= bound) && value != exempt) {
        fail("{}: index {} is out of range for size {}", text_of(label), value, bound);
      }
      break;
    }
    case CheckKind::Divisor:
      if (value == 0) fail("{}: integer division by zero", text_of(label));
      break;
    case CheckKind::Condition:
      if (value == 0) fail("{}", text_of(label));
      break;
  }
}

}  // namespace warmfuse::ir

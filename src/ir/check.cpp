#include "ir/check.h"

#include "support/error.h"

namespace warmfuse::ir {

void check_element(const attr::Check& check, std::int64_t value) {
  switch (check.kind) {
    case attr::Check::Kind::Index:
      if ((value < 0 || value >= check.bound) && value != check.exempt) {
        fail("{}: index {} is out of range for size {}", text_of(check.label), value, check.bound);
      }
      break;
    case attr::Check::Kind::Divisor:
      if (value == 0) fail("{}: integer division by zero", text_of(check.label));
      break;
    case attr::Check::Kind::Condition:
      if (value == 0) fail("{}", text_of(check.label));
      break;
  }
}

}  // namespace warmfuse::ir

#include "ir/attributes.h"

#include "support/error.h"

namespace warmfuse::ir {

void Attributes::throw_wrong_struct() const {
  internal_error("the attributes {} are read as those of another op", to_string(*this));
}

}  // namespace warmfuse::ir

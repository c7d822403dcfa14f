#include "fuzz/readers.h"

namespace warmfuse::fuzz {

const std::vector<Reader>& readers() {
  static const std::vector<Reader> all = [] {
    std::vector<Reader> joined;
    const auto add = [&](const std::vector<Reader>& part) { joined.insert(joined.end(), part.begin(), part.end()); };
    add(tensor_readers());
    add(own_readers());
    add(text_readers());
#ifdef WARMFUSE_FUZZ_ONNX
    add(onnx_readers());
#endif
    return joined;
  }();
  return all;
}

}  // namespace warmfuse::fuzz

#include "onnx/graph.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>

namespace warmfuse::onnx {
namespace {

struct DataType {
  std::string_view name;
  std::optional<DType> dtype = {};
};

/// By their numbers in TensorProto.DataType.
constexpr auto data_types = std::to_array<DataType>({
    {"undefined"},
    {"float", DType::Float32},
    {"uint8", DType::UInt8},
    {"int8"},
    {"uint16"},
    {"int16"},
    {"int32", DType::Int32},
    {"int64", DType::Int64},
    {"string"},
    {"bool", DType::Bool},
    {"float16", DType::Float16},
    {"double", DType::Float64},
    {"uint32"},
    {"uint64"},
    {"complex64"},
    {"complex128"},
    {"bfloat16", DType::BFloat16},
    {"float8e4m3fn"},
    {"float8e4m3fnuz"},
    {"float8e5m2"},
    {"float8e5m2fnuz"},
    {"uint4"},
    {"int4"},
    {"float4e2m1"},
    {"float8e8m0"},
    {"uint2"},
    {"int2"},
    {"float6e2m3"},
    {"float6e3m2"},
});

bool is_listed_code(std::int64_t code) { return code >= 0 && code < std::ssize(data_types); }

}  // namespace

const Attribute* Node::attribute(std::string_view wanted) const {
  const auto found = std::ranges::find(attributes, wanted, &Attribute::name);
  return found == attributes.end() ? nullptr : &*found;
}

void Node::for_each_body(FunctionRef<void(Graph&)> visit) const {
  for (const Attribute& each : attributes) {
    if (each.graph) visit(*each.graph);
  }
}

bool names_a_weight(std::string_view name) {
  const std::string_view last = name.substr(name.rfind('.') + 1);
  return last.find("weight") != std::string_view::npos || last.find("bias") != std::string_view::npos;
}

std::optional<DType> dtype_of_code(std::int64_t code) {
  return is_listed_code(code) ? data_types.at(code).dtype : std::nullopt;
}

std::int64_t code_of(DType dtype) {
  return std::ranges::find(data_types, std::optional(dtype), &DataType::dtype) - data_types.begin();
}

std::string name_of_code(std::int64_t code) {
  return is_listed_code(code) ? std::string(data_types.at(code).name) : fmt::format("number {}", code);
}

}  // namespace warmfuse::onnx

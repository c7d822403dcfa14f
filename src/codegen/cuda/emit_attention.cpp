#include <limits>

#include "codegen/cuda/attention_form.h"
#include "codegen/cuda/attention_source.h"
#include "codegen/cuda/elements.h"
#include "codegen/cuda/text.h"
#include "support/error.h"

namespace warmfuse::codegen::cuda {
namespace {

using ir::AttentionOperand;

/// Writes the steps around the softmax as expressions of the query `q` and the key `k`.
class Expressions final : public ir::Algebra {
 public:
  explicit Expressions(const AttentionSpec& spec) : spec_(spec), real_(ir::widened(spec.dtype)) {}

  int add(std::string text) {
    values_.push_back(std::move(text));
    return static_cast<int>(values_.size()) - 1;
  }
  const std::string& operator[](int value) const { return values_[value]; }

  int apply(ir::Op op, std::initializer_list<int> operands) override {
    std::vector<std::string> args;
    for (const int operand : operands) args.push_back(values_[operand]);
    return add(elementwise(op, is_comparison(op) ? DType::Bool : real_, real_, args));
  }
  int constant(double value) override { return add(literal(encode(value, real_), real_)); }
  int is_past() override { return add("(k <= q)"); }
  int side(int index) override {
    const AttentionSide& side = spec_.sides[index];
    const std::string position = fmt::format("(side{0}.operand.address + side{0}.element(q, k))", index);
    switch (side.kind) {
      case AttentionSide::Kind::Constant: return add(literal(side.bits, side.dtype));
      case AttentionSide::Kind::Uniform: return add(fmt::format("held{}", index));
      case AttentionSide::Kind::Position: return add(position);
      case AttentionSide::Kind::Random: return add(fmt::format("random_uniform(held{}, {})", index, position));
      case AttentionSide::Kind::Memory: break;
    }
    return add(from_memory(fmt::format("side{}.read<{}>(q, k)", index, memory_type(side.dtype)), side.dtype));
  }

 private:
  const AttentionSpec& spec_;
  DType real_;
  std::vector<std::string> values_;
};

std::string constants_of(const AttentionSpec& spec) {
  const DType real = ir::widened(spec.dtype);
  const AttentionTiling& tiling = spec.tiling;
  Text text;
  text.line("typedef {} T;", memory_type(spec.dtype));
  text.line("typedef {} R;", value_type(real));
  text.line("#define LOWEST {}", literal(encode(-std::numeric_limits<double>::infinity(), real), real));
  text.line("DEVICE R real(T x) {{ return {}; }}", from_memory("x", spec.dtype));
  text.line("DEVICE R rounded(R x) {{ return {}; }}",
            is_half(spec.dtype) ? fmt::format("from_{0}(to_{0}(x))", spec.dtype) : "x");
  text.line("#define HALF \"{}\"", spec.dtype);
  text.line("constexpr int PASS = {}, WARPS = {}, TILE = {}, KEY_WIDTH = {}, VALUE_WIDTH = {}, SPLITS = {}, RANK = {};",
            static_cast<int>(spec.pass), tiling.warps, tiling.tile, tiling.key_width, tiling.value_width, tiling.splits,
            spec.batch_rank);
  text.line("constexpr bool ALIGNED = {}, CAUSAL = {}, ZERO_EMPTY_ROWS = {}, HAS_STEPS_AFTER = {};", spec.aligned,
            spec.form.is_causal(), spec.form.zero_empty_rows, !spec.form.after.empty());
  text.line(
      "enum {{ QUERY = {}, KEY = {}, VALUE = {}, GRADIENT = {}, STATISTICS = {}, DELTA = {}, RESULTS = {}, OPERANDS = "
      "{} }};",
      AttentionOperand::query, AttentionOperand::key, AttentionOperand::value, AttentionOperand::gradient,
      AttentionOperand::statistics, AttentionOperand::delta, attention_first_result,
      attention_first_side + spec.sides.size());
  return text.indented();
}

std::string steps_of(const AttentionSpec& spec) {
  Text text;
  text.open("struct Steps");
  text.line("const Args& args;");
  text.line("u32 batch;");
  for (std::size_t i = 0; i < spec.sides.size(); ++i) {
    const AttentionSide& side = spec.sides[i];
    text.line("Matrix side{}{{args, {}, batch}};", i, attention_first_side + i);
    if (side.kind == AttentionSide::Kind::Random) text.line("i64 held{0} = *at<i64>(side{0}.operand.key);", i);
    if (side.kind != AttentionSide::Kind::Uniform) continue;
    const std::string element = fmt::format("*at<{}>(side{}.operand.address)", memory_type(side.dtype), i);
    text.line("{} held{} = {};", value_type(side.dtype), i, from_memory(element, side.dtype));
  }
  text.line("__device__ Steps(const Args& args, u32 batch) : args(args), batch(batch) {{}}");
  ir::AttentionForm form = spec.form;
  if (form.is_causal()) form.before.pop_back();  // The kernel hides the future itself, in the tiles that have any.
  Expressions in(spec);
  const int x = in.add("x");
  const int scores = form.scores(in, x);
  const int weights = form.weights(in, x);
  const int gradient = in.add("gradient");
  const int slope = form.product_gradient(in, x, gradient, in.add("delta"));
  text.line("__device__ R scores(R x, int q, int k) const {{ return {}; }}", in[scores]);
  text.line("__device__ R weights(R x, int q, int k) const {{ return {}; }}", in[weights]);
  text.line("__device__ R slope(R x, R gradient, R delta, int q, int k) const {{ return {}; }}", in[slope]);
  text.line("}};");
  return text.indented();
}

}  // namespace

std::string emit(const AttentionSpec& spec, std::string_view name) {
  return fmt::format(
      "{}{}{}{}\n{}{}extern \"C\" __global__ void BOUNDS {}(const __grid_constant__ Args args) {{\n"
      "  attend(args);\n}}\n",
      prelude(), constants_of(spec), attention_source::memory,
      spec.tensor_cores ? attention_source::tensor_core_products : attention_source::plain_products, steps_of(spec),
      attention_source::passes, name);
}

}  // namespace warmfuse::codegen::cuda

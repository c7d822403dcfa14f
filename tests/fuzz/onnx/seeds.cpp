#include <onnx/defs/parser.h>

#include <array>

#include "fuzz/checks.h"
#include "fuzz/onnx/graphs.h"

namespace warmfuse::fuzz {
namespace {

constexpr auto graph_texts = std::to_array<std::string_view>({
    R"(g (float[N, 2] x) => (float y) <float[2, 2] w = {1, 2, 3, 4}, float[2] b = {5, 6}> {
      a = Gemm<transB = 1, alpha = 0.5>(x, w, b)
      n = LayerNormalization<axis = 1>(a, b, b)
      e = Einsum<equation = "ij,jk->ik">(n, w)
      y = Softmax(e) })",
    R"(g (float[2, N, 4] x) => (float y) <int64[1] one = {1}, int64[1] last = {-1}, int64 zero = {0}> {
      s = Shape(x)
      n = Gather(s, zero)
      u = Unsqueeze(n, last)
      t = Concat<axis = 0>(u, last)
      r = Reshape(x, t)
      y = Slice(r, last, one, one, last) })",
    R"(g (float[2, 3] x) => (float y) <int64[4] pads = {1, 0, 0, 2}, int64[2] twice = {2, 1}, int64[2] sizes = {1, 4}> {
      p = Pad<mode = "reflect">(x, pads)
      t = Tile(p, twice)
      a, b = Split<axis = 1>(t, sizes)
      e = Expand(a, sizes)
      y = Max(e, b) })",
    R"(g (float[3, 2] x) => (float y, int64 j) <int64[2, 1] i = {2, -1}, int64[1] k = {1}, int64 axis = {0}> {
      r = GatherND(x, i)
      s = ScatterND<reduction = "add">(x, i, r)
      c = CumSum<exclusive = 1>(s, axis)
      m = ReduceMax(c, k)
      y, j = TopK<axis = 0>(m, k) })",
    R"(g (float[1, 2, 4, 4] x) => (float y, int64 i) <float[2, 1, 1, 2] w = {1, 2, 3, 4}, float[2] b = {1, 2}> {
      c = Conv<group = 2, pads = [0, 1, 1, 0], dilations = [1, 2]>(x, w, b)
      t = ConvTranspose<strides = [2, 1], output_padding = [1, 0]>(c, w)
      a = AveragePool<kernel_shape = [2, 2], auto_pad = "SAME_UPPER">(t)
      y, i = MaxPool<kernel_shape = [3, 2], strides = [2, 2], ceil_mode = 1>(a) })",
    R"(g (float[1, 2, 2, 2] x) => (float y) <float[0] roi = {}, float[4] scales = {1, 1, 2, 1.5}, float[2] s = {1, 2}> {
      n = BatchNormalization(x, s, s, s, s)
      y = Resize<mode = "linear", coordinate_transformation_mode = "align_corners">(n, roi, scales) })",
    R"(g (float[T, 1, 1] x, int32[1] n) => (float y) <float[1, 4, 1] w = {1, 2, 3, 4}, float[1, 8] b = {1, 2, 3, 4, 5, 6, 7, 8}> {
      y, h, c = LSTM<hidden_size = 1, direction = "reverse">(x, w, w, b, n) })",
    R"(g (float[1, 2, 4] x, float[1, 2, 1] t, bool[2, 2] mask) => (float y) {
      q = RotaryEmbedding<num_heads = 2>(x, t, t)
      y = Attention<q_num_heads = 2, kv_num_heads = 2, is_causal = 1>(q, x, x, mask) })",
    R"(g (float[2, 2] x) => (float y) <int64 turns = {2}, bool yes = {1}> {
      last, rows = Loop(turns, yes, x) <body = b (int64 i, bool go, float[2, 2] v) => (bool more, float[2, 2] w, float[2, 2] row) {
        more = Identity(go)
        w = Mul(v, x)
        row = Relu(v) }>
      total, y = Scan(last, rows) <num_scan_inputs = 1, body = s (float[2, 2] sum, float[2, 2] one) => (float[2, 2] next, float[2, 2] seen) {
        next = Add(sum, one)
        seen = Neg(sum) }> })",
    R"(g (float[3] x, bool c) => (float y) <int64 at = {1}> {
      parts = SplitToSequence(x)
      more = SequenceInsert(parts, x, at)
      y = If(c) <then_branch = t () => (float p) { p = ConcatFromSequence<axis = 0>(more) },
                 else_branch = f () => (int64 q) { q = NonZero(x) }> })",
    R"(g (int64[2] x) => (float y) <int64 start = {0}, int64 limit = {2}, int64 step = {1}, float[2] v = {0, 1}> {
      r = Range(start, limit, step)
      d = Div(r, x)
      h = OneHot(d, limit, v)
      size = Constant<value_ints = [2, 1]>()
      f = ConstantOfShape<value = float[1] {3.0}>(size)
      y = own.Leak<slope = 0.5>(h, f) }
    <domain: "own", opset_import: ["" : 23]> Leak <slope> (a, b) => (c) {
      p = Pow(a, b)
      c = LeakyRelu<alpha : float = @slope>(p) })",
});

}  // namespace

Inputs onnx_models() {
  std::vector<pb::ModelProto> models;
  for (const std::string_view graph : graph_texts) {
    const std::string text = std::string(R"(<ir_version: 8, opset_import: ["" : 23, "own" : 1]> )").append(graph);
    const auto status = pb::OnnxParser::Parse(models.emplace_back(), text.c_str());
    require(status.IsOK(), status.ErrorMessage());
  }
  pb::TensorProto& weight = *models[0].mutable_graph()->mutable_initializer(0);
  weight.clear_float_data();
  weight.set_data_location(pb::TensorProto::EXTERNAL);
  for (const auto& [key, value] : {std::pair("location", "data"), {"offset", "8"}, {"length", "16"}}) {
    pb::StringStringEntryProto& entry = *weight.add_external_data();
    entry.set_key(key);
    entry.set_value(value);
  }
  Inputs files;
  for (const pb::ModelProto& model : models) files.push_back(model.SerializeAsString());
  return files;
}

}  // namespace warmfuse::fuzz

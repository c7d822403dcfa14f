// Each op against PyTorch: dtype, shape, values and gradients, eager and compiled. After changing a Python
// expression here, run make_answers.py.

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <string>
#include <vector>

#include "locations.h"
#include "support/function_ref.h"
#include "testing.h"
#include "warmfuse/warmfuse.h"

#define EXPECT_AS_PYTORCH(python, ...) check(python, [&] { return __VA_ARGS__; })

namespace warmfuse::test {
namespace {

class AsInPyTorch : public ::testing::Test {
 protected:
  Tensor input(const std::string& name) const { return answers.at("input/" + name); }

  Tensor leaf(const std::string& name) {
    leaf_names.push_back(name);
    return leaves.emplace_back(input(name).requires_grad_());
  }

  /// The result, then its gradient by each leaf.
  Tensors with_gradients(const Tensor& result) const {
    Tensors all(leaves.size());
    if (result.requires_grad()) {
      std::vector<float> weights(result.numel());
      for (std::size_t i = 0; i < weights.size(); ++i) weights[i] = std::cos(static_cast<float>(i));
      const Tensor seed = tensor(weights, result.shape()).to(result.dtype());
      all = grad({result}, leaves, {.grad_outputs = {seed}, .allow_unused = true});
    }
    all.insert(all.begin(), result);
    return all;
  }

  void check(const std::string& python, FunctionRef<Tensor()> compute) const {
    SCOPED_TRACE(python);
    Tensors expected = {answers.at(python)};
    const std::string prefix = python + " by ";
    for (const std::string& name : leaf_names) {
      const auto found = std::ranges::find(answers.tensors, prefix + name, &NamedTensors::value_type::first);
      expected.push_back(found == answers.tensors.end() ? Tensor() : found->second);
    }
    const auto run = [&] { return with_gradients(compute()); };
    expect_close(run(), expected);
    expect_close(jit(run)(), expected);
  }

  static Tensor attend(const Tensor& query, const Tensor& key, const AttentionOptions& options) {
    return scaled_dot_product_attention(query, key, cos(key), options);
  }

  TensorFile answers = load_safetensors(source_path("tests/runtime/ops/answers.safetensors"));
  std::vector<std::string> leaf_names;
  Tensors leaves;

  Tensor x = leaf("x");                // [3, 5]
  Tensor y = leaf("y");                // [3, 5]
  Tensor row = leaf("row");            // [5]
  Tensor cube = leaf("cube");          // [2, 3, 4]
  Tensor w = leaf("w");                // [4, 5]
  Tensor q = leaf("q");                // [2, 4, 3, 6]
  Tensor k = leaf("k");                // [2, 4, 5, 6]
  Tensor positive = leaf("positive");  // [3, 5], within (0, 1)
  Tensor ties = leaf("ties");          // [3, 5], with equal values and a row of zeros
  Tensor special = input("special");   // [11], with infinities, both zeros and NaN
  Tensor ints = input("ints");         // [3, 5], int32
  Tensor index = input("index");       // [3, 3], below 5
  Tensor labels = input("labels");     // [3], below 5
  Tensor mask = input("mask");         // [3, 5], with a row of false
};

TEST_F(AsInPyTorch, Creation) {
  EXPECT_AS_PYTORCH("torch.zeros(2, 3)", zeros({2, 3}));
  EXPECT_AS_PYTORCH("torch.ones(2, dtype=torch.int32)", ones({2}, DType::Int32));
  EXPECT_AS_PYTORCH("torch.full((2,), 7)", full({2}, 7));
  EXPECT_AS_PYTORCH("torch.full((), 0.1)", full({}, 0.1));
  EXPECT_AS_PYTORCH("torch.zeros_like(mask)", zeros_like(mask));
  EXPECT_AS_PYTORCH("torch.ones_like(x, dtype=torch.uint8)", ones_like(x, DType::UInt8));
  EXPECT_AS_PYTORCH("torch.full_like(ints, 2.7)", full_like(ints, 2.7));
  EXPECT_AS_PYTORCH("torch.arange(5)", arange(5));
  EXPECT_AS_PYTORCH("torch.arange(10, -3, -4)", arange(10, -3, -4));
  EXPECT_AS_PYTORCH("torch.arange(0, 1, 0.3)", arange(0, 1, 0.3));
  EXPECT_AS_PYTORCH("torch.arange(3, 3)", arange(3, 3));
  EXPECT_AS_PYTORCH("torch.linspace(-1, 2, 7)", linspace(-1, 2, 7));
  EXPECT_AS_PYTORCH("torch.linspace(3, 9, 1)", linspace(3, 9, 1));
  EXPECT_AS_PYTORCH("torch.eye(2, 3)", eye(2, 3));
  EXPECT_AS_PYTORCH("F.one_hot(index, 6)", one_hot(index, 6));
  EXPECT_AS_PYTORCH("F.one_hot(labels)", one_hot(labels));
  EXPECT_AS_PYTORCH("cube.tril()", tril(cube));
  EXPECT_AS_PYTORCH("x.triu(-1)", triu(x, -1));
}

TEST_F(AsInPyTorch, Arithmetic) {
  EXPECT_AS_PYTORCH("x + row", x + row);
  EXPECT_AS_PYTORCH("2 - x", 2 - x);
  EXPECT_AS_PYTORCH("x * ints", x * ints);
  EXPECT_AS_PYTORCH("x / y", x / y);
  EXPECT_AS_PYTORCH("ints / 2", ints / 2);
  EXPECT_AS_PYTORCH("mask + mask[0]", mask + mask[0]);
  EXPECT_AS_PYTORCH("mask * mask[0]", mask * mask[0]);
  EXPECT_AS_PYTORCH("ints // -2", floor_divide(ints, -2));
  EXPECT_AS_PYTORCH("ints % ints[1]", ints % ints[1]);
  EXPECT_AS_PYTORCH("special // 0.1", floor_divide(special, 0.1));
  EXPECT_AS_PYTORCH("special[:, None] // special", floor_divide(special.unsqueeze(1), special));
  EXPECT_AS_PYTORCH("x % y", x % y);
  EXPECT_AS_PYTORCH("torch.maximum(ties, ties[0])", maximum(ties, ties[0]));
  EXPECT_AS_PYTORCH("torch.minimum(x, row)", minimum(x, row));
  EXPECT_AS_PYTORCH("ties.clamp(0, 1)", clamp(ties, 0, 1));
  EXPECT_AS_PYTORCH("ties.clamp(max=ties[0] * 2)", clamp(ties, {}, ties[0] * 2));
  EXPECT_AS_PYTORCH("special.clamp(min=inf - inf)", clamp(special, not_a_number));
  EXPECT_AS_PYTORCH("special.clamp(1, -1)", clamp(special, 1, -1));
  EXPECT_AS_PYTORCH("ints.clamp_min(0.5)", clamp_min(ints, 0.5));
  EXPECT_AS_PYTORCH("ints.clamp_max(3)", clamp_max(ints, 3));
  EXPECT_AS_PYTORCH("x.lerp(y, positive)", lerp(x, y, positive));
  EXPECT_AS_PYTORCH("x.bfloat16() * 0.1", x.to(DType::BFloat16) * 0.1);
}

TEST_F(AsInPyTorch, Powers) {
  EXPECT_AS_PYTORCH("x ** 0", pow(x, 0));
  EXPECT_AS_PYTORCH("x ** 1", pow(x, 1));
  EXPECT_AS_PYTORCH("x ** 2", pow(x, 2));
  EXPECT_AS_PYTORCH("x ** 3", pow(x, 3));
  EXPECT_AS_PYTORCH("x ** 4", pow(x, 4));
  EXPECT_AS_PYTORCH("x ** 5", pow(x, 5));
  EXPECT_AS_PYTORCH("positive ** 0.5", pow(positive, 0.5));
  EXPECT_AS_PYTORCH("positive ** -0.5", pow(positive, -0.5));
  EXPECT_AS_PYTORCH("x ** -1", pow(x, -1));
  EXPECT_AS_PYTORCH("x ** -2", pow(x, -2));
  EXPECT_AS_PYTORCH("positive ** x", pow(positive, x));
  EXPECT_AS_PYTORCH("3 ** x", pow(3, x));
  EXPECT_AS_PYTORCH("ints ** 13", pow(ints, 13));
  EXPECT_AS_PYTORCH("ints ** ints.flip(0)", pow(ints, flip(ints, 0)));
}

TEST_F(AsInPyTorch, Maths) {
  EXPECT_AS_PYTORCH("-x", -x);
  EXPECT_AS_PYTORCH("ties.abs()", abs(ties));
  EXPECT_AS_PYTORCH("ints.square()", square(ints));
  EXPECT_AS_PYTORCH("special.sign()", sign(special));
  EXPECT_AS_PYTORCH("ints.sign()", sign(ints));
  EXPECT_AS_PYTORCH("x.floor()", floor(x));
  EXPECT_AS_PYTORCH("special.ceil()", ceil(special));
  EXPECT_AS_PYTORCH("special.round()", round(special));
  EXPECT_AS_PYTORCH("special.trunc()", trunc(special));
  EXPECT_AS_PYTORCH("x.reciprocal()", reciprocal(x));
  EXPECT_AS_PYTORCH("positive.sqrt()", sqrt(positive));
  EXPECT_AS_PYTORCH("positive.rsqrt()", rsqrt(positive));
  EXPECT_AS_PYTORCH("x.exp()", exp(x));
  EXPECT_AS_PYTORCH("ints.exp()", exp(ints));
  EXPECT_AS_PYTORCH("x.exp2()", exp2(x));
  EXPECT_AS_PYTORCH("x.expm1()", expm1(x));
  EXPECT_AS_PYTORCH("positive.log()", log(positive));
  EXPECT_AS_PYTORCH("positive.log2()", log2(positive));
  EXPECT_AS_PYTORCH("positive.log10()", log10(positive));
  EXPECT_AS_PYTORCH("positive.log1p()", log1p(positive));
  EXPECT_AS_PYTORCH("x.sin()", sin(x));
  EXPECT_AS_PYTORCH("x.cos()", cos(x));
  EXPECT_AS_PYTORCH("positive.tan()", tan(positive));
  EXPECT_AS_PYTORCH("x.tanh()", tanh(x));
  EXPECT_AS_PYTORCH("x.sigmoid()", sigmoid(x));
  EXPECT_AS_PYTORCH("x.erf()", erf(x));
  EXPECT_AS_PYTORCH("(x * 3).long()", (x * 3).to(DType::Int64));
}

TEST_F(AsInPyTorch, Logic) {
  EXPECT_AS_PYTORCH("special == special", special == special.clone());
  EXPECT_AS_PYTORCH("special != 0", special != 0);
  EXPECT_AS_PYTORCH("x < row", x < row);
  EXPECT_AS_PYTORCH("ints <= 2.5", ints <= 2.5);
  EXPECT_AS_PYTORCH("mask > mask[0]", mask > mask[0]);
  EXPECT_AS_PYTORCH("special >= 0", special >= 0);
  EXPECT_AS_PYTORCH("special.isnan()", isnan(special));
  EXPECT_AS_PYTORCH("special.isinf()", isinf(special));
  EXPECT_AS_PYTORCH("special.isfinite()", isfinite(special));
  EXPECT_AS_PYTORCH("ints.isfinite()", isfinite(ints));
  EXPECT_AS_PYTORCH("special[:, None].isclose(special, 0.5, 0.5, True)",
                    isclose(special.unsqueeze(1), special, 0.5, 0.5, true));
  EXPECT_AS_PYTORCH("ties.logical_and(ints)", logical_and(ties, ints));
  EXPECT_AS_PYTORCH("ties.logical_or(mask)", logical_or(ties, mask));
  EXPECT_AS_PYTORCH("ties.logical_xor(mask)", logical_xor(ties, mask));
  EXPECT_AS_PYTORCH("special.logical_not()", logical_not(special));
  EXPECT_AS_PYTORCH("(ints & 6) | (ints[0] ^ ints)", (ints & 6) | (ints[0] ^ ints));
  EXPECT_AS_PYTORCH("~ints", ~ints);
  EXPECT_AS_PYTORCH("~mask", ~mask);
  EXPECT_AS_PYTORCH("torch.where(mask, x, row)", where(mask, x, row));
  EXPECT_AS_PYTORCH("torch.where(mask, 1, 0.5)", where(mask, 1, 0.5));
  EXPECT_AS_PYTORCH("x.masked_fill(mask[0], -inf)", masked_fill(x, mask[0], -inf));
}

TEST_F(AsInPyTorch, Activations) {
  EXPECT_AS_PYTORCH("ties.relu()", relu(ties));
  EXPECT_AS_PYTORCH("special.relu()", relu(special));
  EXPECT_AS_PYTORCH("F.leaky_relu(ties, 0.2)", leaky_relu(ties, 0.2));
  EXPECT_AS_PYTORCH("F.elu(ties, 0.5)", elu(ties, 0.5));
  EXPECT_AS_PYTORCH("F.elu(x * 100)", elu(x * 100));
  EXPECT_AS_PYTORCH("F.gelu(x)", gelu(x));
  EXPECT_AS_PYTORCH("F.gelu(x, approximate='tanh')", gelu(x, Approximate::Tanh));
  EXPECT_AS_PYTORCH("F.silu(x)", silu(x));
  EXPECT_AS_PYTORCH("F.softplus(x, 2, 1)", softplus(x, 2, 1));
  EXPECT_AS_PYTORCH("F.softplus(x * 100)", softplus(x * 100));
  EXPECT_AS_PYTORCH("F.logsigmoid(ties)", logsigmoid(ties));
  EXPECT_AS_PYTORCH("F.logsigmoid(x * 100)", logsigmoid(x * 100));
  EXPECT_AS_PYTORCH("x.softmax(-1)", softmax(x, -1));
  EXPECT_AS_PYTORCH("cube.softmax(1)", softmax(cube, 1));
  EXPECT_AS_PYTORCH("x[0, 0].softmax(0)", softmax(x[0][0], 0));
  EXPECT_AS_PYTORCH("(x * 100).log_softmax(0)", log_softmax(x * 100, 0));
  EXPECT_AS_PYTORCH("x[:, :0].log_softmax(1)", log_softmax(x.slice(1, 0, 0), 1));
  EXPECT_AS_PYTORCH("F.layer_norm(x, (5,), row, y[0])", layer_norm(x, {5}, row, y[0]));
  EXPECT_AS_PYTORCH("F.layer_norm(cube, (3, 4), eps=0.1)", layer_norm(cube, {3, 4}, {}, {}, 0.1));
  EXPECT_AS_PYTORCH("F.rms_norm(x, (5,), row)", rms_norm(x, {5}, row));
  EXPECT_AS_PYTORCH("F.rms_norm(cube, (3, 4), eps=0.1)", rms_norm(cube, {3, 4}, {}, 0.1));
}

TEST_F(AsInPyTorch, Reductions) {
  EXPECT_AS_PYTORCH("cube.sum()", sum(cube));
  EXPECT_AS_PYTORCH("cube.sum((0, -1), True)", sum(cube, {0, -1}, true));
  EXPECT_AS_PYTORCH("mask.sum(1)", sum(mask, 1));
  EXPECT_AS_PYTORCH("x[0, 0].sum(0)", sum(x[0][0], 0));
  EXPECT_AS_PYTORCH("x.cumsum(1)", cumsum(x, 1));
  EXPECT_AS_PYTORCH("ints.cumsum(0)", cumsum(ints, 0));
  EXPECT_AS_PYTORCH("cube.mean(1)", mean(cube, 1));
  EXPECT_AS_PYTORCH("x.var()", var(x));
  EXPECT_AS_PYTORCH("cube.var((0, 2), correction=0, keepdim=True)", var(cube, {0, 2}, 0, true));
  EXPECT_AS_PYTORCH("ties.std(1)", warmfuse::std(ties, 1));
  EXPECT_AS_PYTORCH("(x * 50).logsumexp(1)", logsumexp(x * 50, 1));
  EXPECT_AS_PYTORCH("special[:, None].logsumexp(1)", logsumexp(special.unsqueeze(1), 1));
  EXPECT_AS_PYTORCH("ints[:0].logsumexp(0)", logsumexp(ints.slice(0, 0, 0), 0));
  EXPECT_AS_PYTORCH("ties.norm(2, 1)", norm(ties, 2, 1));
  EXPECT_AS_PYTORCH("ties.norm(1)", norm(ties, 1));
  EXPECT_AS_PYTORCH("ties.norm(3, 1)", norm(ties, 3, 1));
  EXPECT_AS_PYTORCH("x.norm(-1.5, 0)", norm(x, -1.5, 0));
  EXPECT_AS_PYTORCH("x.norm(inf, 1, True)", norm(x, inf, 1, true));
  EXPECT_AS_PYTORCH("special.norm(0)", norm(special, 0));
  EXPECT_AS_PYTORCH("mask.any(1)", any(mask, 1));
  EXPECT_AS_PYTORCH("ints.all(0)", all(ints, 0));
  EXPECT_AS_PYTORCH("mask[:0].all(0)", all(mask.slice(0, 0, 0), 0));
  EXPECT_AS_PYTORCH("ties.amax(1)", amax(ties, 1));
  EXPECT_AS_PYTORCH("cube.amin((0, 2))", amin(cube, {0, 2}));
  EXPECT_AS_PYTORCH("ties.max()", max(ties));
  EXPECT_AS_PYTORCH("ints.min()", min(ints));
  EXPECT_AS_PYTORCH("ties.max(1).values", max(ties, 1).values);
  EXPECT_AS_PYTORCH("ties.min(1, True).indices", min(ties, 1, true).indices);
  EXPECT_AS_PYTORCH("cube.argmax()", argmax(cube));
  EXPECT_AS_PYTORCH("cube.argmin(keepdim=True)", argmin(cube, {}, true));
  EXPECT_AS_PYTORCH("ints.argmax(0)", argmax(ints, 0));
  EXPECT_AS_PYTORCH("special.argmin()", argmin(special));
}

TEST_F(AsInPyTorch, Products) {
  EXPECT_AS_PYTORCH("x @ w.t()", matmul(x, w.t()));
  EXPECT_AS_PYTORCH("row @ x[0]", matmul(row, x[0]));
  EXPECT_AS_PYTORCH("x @ row", matmul(x, row));
  EXPECT_AS_PYTORCH("row @ k", matmul(row, k));
  EXPECT_AS_PYTORCH("cube @ w", matmul(cube, w));
  EXPECT_AS_PYTORCH("x @ k", matmul(x, k));
  EXPECT_AS_PYTORCH("q[:, :1] @ k[0].mT", matmul(q.slice(1, 0, 1), k[0].transpose(-1, -2)));
  EXPECT_AS_PYTORCH("ints @ ints.t()", matmul(ints, ints.t()));
  EXPECT_AS_PYTORCH("index.expand(2, 3, 3) @ labels", matmul(index.expand({2, 3, 3}), labels));
  EXPECT_AS_PYTORCH("F.linear(cube, w.t(), row)", linear(cube, w.t(), row));
  EXPECT_AS_PYTORCH("F.linear(row, w)", linear(row, w));
}

TEST_F(AsInPyTorch, Attention) {
  EXPECT_AS_PYTORCH("sdpa(q, k, k.cos())", attend(q, k, {}));
  EXPECT_AS_PYTORCH("sdpa(q, k, k.cos(), is_causal=True)", attend(q, k, {.is_causal = true}));
  EXPECT_AS_PYTORCH("sdpa(q, k, k.cos(), mask)", attend(q, k, {.attn_mask = mask}));
  EXPECT_AS_PYTORCH("sdpa(q, k, k.cos(), x, scale=0.3)", attend(q, k, {.attn_mask = x, .scale = 0.3}));
  EXPECT_AS_PYTORCH("sdpa(q, k[:, :2], k[:, :2].cos(), enable_gqa=True)",
                    attend(q, k.slice(1, 0, 2), {.enable_gqa = true}));
}

TEST_F(AsInPyTorch, Views) {
  EXPECT_AS_PYTORCH("cube.reshape(4, -1)", cube.reshape({4, -1}));
  EXPECT_AS_PYTORCH("cube.flatten(1)", cube.flatten(1));
  EXPECT_AS_PYTORCH("x[0, 0].flatten()", x[0][0].flatten());
  EXPECT_AS_PYTORCH("cube.unflatten(2, (-1, 2))", unflatten(cube, 2, {-1, 2}));
  EXPECT_AS_PYTORCH("x.view(1, 3, 1, 5).squeeze()", squeeze(x.view({1, 3, 1, 5})));
  EXPECT_AS_PYTORCH("x.unsqueeze(-1).squeeze(0)", x.unsqueeze(-1).squeeze(0));
  EXPECT_AS_PYTORCH("cube.permute(2, 0, -2)", cube.permute({2, 0, -2}));
  EXPECT_AS_PYTORCH("cube.transpose(0, 2).contiguous()", cube.transpose(0, 2).contiguous());
  EXPECT_AS_PYTORCH("x[:, :1].expand(2, -1, 4)", x.slice(1, 0, 1).expand({2, -1, 4}));
  EXPECT_AS_PYTORCH("x[:, -4:99:2]", x.slice(1, -4, 99, 2));
  EXPECT_AS_PYTORCH("x[2:1]", x.slice(0, 2, 1));
  EXPECT_AS_PYTORCH("x.narrow(1, -3, 2)", narrow(x, 1, -3, 2));
  EXPECT_AS_PYTORCH("cube.select(1, -1)", cube.select(1, -1));
  EXPECT_AS_PYTORCH("x.split(2, 1)[2]", x.split(2, 1).at(2));
  EXPECT_AS_PYTORCH("x.split([1, 0, 4], 1)[2]", split_with_sizes(x, {1, 0, 4}, 1).at(2));
  EXPECT_AS_PYTORCH("x.chunk(4, 1)[-1]", x.chunk(4, 1).back());
  EXPECT_AS_PYTORCH("cube.unbind(2)[1]", cube.unbind(2).at(1));
}

TEST_F(AsInPyTorch, Copies) {
  EXPECT_AS_PYTORCH("cube.flip(0, 2)", flip(cube, {0, 2}));
  EXPECT_AS_PYTORCH("x.roll(-7, 1)", roll(x, -7, 1));
  EXPECT_AS_PYTORCH("torch.cat([x, w, ints])", cat({x, w, ints}));
  EXPECT_AS_PYTORCH("torch.stack([x, y], -1)", stack({x, y}, -1));
  EXPECT_AS_PYTORCH("F.pad(cube, (1, 2, 0, 1), value=9)", pad(cube, {1, 2, 0, 1}, 9));
  EXPECT_AS_PYTORCH("F.pad(x, (-1, 2, 1, -2))", pad(x, {-1, 2, 1, -2}));
  EXPECT_AS_PYTORCH("x.repeat(2, 2, 3)", repeat(x, {2, 2, 3}));
  EXPECT_AS_PYTORCH("x.repeat_interleave(2, 0)", repeat_interleave(x, 2, 0));
}

TEST_F(AsInPyTorch, Indexing) {
  EXPECT_AS_PYTORCH("x.gather(1, index)", gather(x, 1, index));
  EXPECT_AS_PYTORCH("x.gather(1, index[:2])", gather(x, 1, index.slice(0, 0, 2)));
  EXPECT_AS_PYTORCH("x.index_select(-1, labels)", index_select(x, -1, labels));
  EXPECT_AS_PYTORCH("x.scatter_add(1, index, y[:, :3])", scatter_add(x, 1, index, y.slice(1, 0, 3)));
  EXPECT_AS_PYTORCH("x.scatter_add(1, index[:2], y.detach())", scatter_add(x, 1, index.slice(0, 0, 2), y.detach()));
  EXPECT_AS_PYTORCH("x.index_add(1, index[0], y[:, :3])", index_add(x, 1, index[0], y.slice(1, 0, 3)));
  EXPECT_AS_PYTORCH("F.embedding(index, w.t())", embedding(index, w.t()));
  EXPECT_AS_PYTORCH("F.embedding(index.int(), w.t(), -1)", embedding(index.to(DType::Int32), w.t(), -1));
  EXPECT_AS_PYTORCH("x.sort(0).values", sort(x, 0).values);
  EXPECT_AS_PYTORCH("ties.sort(descending=True, stable=True).indices", sort(ties, -1, true).indices);
  EXPECT_AS_PYTORCH("special.argsort(stable=True)", argsort(special));
  EXPECT_AS_PYTORCH("x.topk(2).values", topk(x, 2).values);
  EXPECT_AS_PYTORCH("cube.topk(2, 1, False).indices", topk(cube, 2, 1, false).indices);
  EXPECT_AS_PYTORCH("ties.nonzero()", nonzero(ties));
  EXPECT_AS_PYTORCH("(cube > 0).nonzero()", nonzero(cube > 0));
  EXPECT_AS_PYTORCH("mask[1].nonzero()", nonzero(mask[1]));
  EXPECT_AS_PYTORCH("row.masked_select(mask)", masked_select(row, mask));
  EXPECT_AS_PYTORCH("x.masked_select(mask[1])", masked_select(x, mask[1]));
}

TEST_F(AsInPyTorch, Losses) {
  EXPECT_AS_PYTORCH("F.cross_entropy(x, labels)", cross_entropy(x, labels));
  EXPECT_AS_PYTORCH("F.cross_entropy(row, labels[0])", cross_entropy(row, labels[0]));
  EXPECT_AS_PYTORCH("F.cross_entropy(x, labels, ignore_index=0)", cross_entropy(x, labels, {.ignore_index = 0}));
  EXPECT_AS_PYTORCH("F.cross_entropy(x, labels - 104 * (labels > 3))", cross_entropy(x, labels - 104 * (labels > 3)));
  EXPECT_AS_PYTORCH("F.cross_entropy(x, labels, ignore_index=2, label_smoothing=0.2)",
                    cross_entropy(x, labels, {.ignore_index = 2, .label_smoothing = 0.2}));
  EXPECT_AS_PYTORCH("F.cross_entropy(x, labels, row.detach().abs(), label_smoothing=0.2)",
                    cross_entropy(x, labels, {.weight = abs(row.detach()), .label_smoothing = 0.2}));
  EXPECT_AS_PYTORCH("F.cross_entropy(k[0, :3, :, :3], index, reduction='none')",
                    cross_entropy(k[0].slice(0, 0, 3).slice(2, 0, 3), index, {.reduction = Reduction::None}));
  EXPECT_AS_PYTORCH("F.cross_entropy(x, positive / 2)", cross_entropy(x, positive / 2));
  EXPECT_AS_PYTORCH("F.cross_entropy(x, positive, row.detach(), label_smoothing=0.2)",
                    cross_entropy(x, positive, {.weight = row.detach(), .label_smoothing = 0.2}));
  EXPECT_AS_PYTORCH("F.nll_loss(x, labels, reduction='sum')", nll_loss(x, labels, {.reduction = Reduction::Sum}));
  EXPECT_AS_PYTORCH("bce(ties * 40, positive)", binary_cross_entropy_with_logits(ties * 40, positive));
  EXPECT_AS_PYTORCH("bce(x, mask.float(), y.detach(), pos_weight=row.detach())",
                    binary_cross_entropy_with_logits(x, mask, {.weight = y.detach(), .pos_weight = row.detach()}));
  EXPECT_AS_PYTORCH("F.mse_loss(x, y)", mse_loss(x, y));
  EXPECT_AS_PYTORCH("F.l1_loss(x, y, reduction='sum')", l1_loss(x, y, Reduction::Sum));
  EXPECT_AS_PYTORCH("F.smooth_l1_loss(x, y, beta=0.7)", smooth_l1_loss(x, y, Reduction::Mean, 0.7));
  EXPECT_AS_PYTORCH("F.smooth_l1_loss(x, y, beta=0)", smooth_l1_loss(x, y, Reduction::Mean, 0));
  EXPECT_AS_PYTORCH("F.huber_loss(x, y, reduction='none', delta=0.7)", huber_loss(x, y, Reduction::None, 0.7));
}

}  // namespace
}  // namespace warmfuse::test

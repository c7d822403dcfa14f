#include "runtime/capture/trace.h"

#include <gmock/gmock.h>

#include <algorithm>
#include <string>
#include <vector>

#include "ir/oracle.h"
#include "passes/pipeline.h"
#include "testing.h"
#include "warmfuse/warmfuse.h"

namespace warmfuse::test {
namespace {

using runtime::Signature;
using runtime::Traced;
using Lines = std::vector<std::string>;
using Numbers = std::vector<std::vector<double>>;

Traced traced(FunctionRef<Tensors(const Tensors&)> function, const Tensors& examples,
              const runtime::Names& names = {}) {
  const auto account = std::make_shared<runtime::Account>();
  account->name = "f";
  Traced result = trace_function(account, runtime::Purpose::Describe, function, examples);
  give_names(result.signature, names);
  ir::verify(result.program);
  EXPECT_EQ(inputs_of(result.program).size(), result.signature.inputs.size());
  return result;
}

/// The inputs by name, as their order is that of the first reads.
Lines lines_of(const Signature& signature) {
  Lines lines;
  for (const Signature::Input& input : signature.inputs) {
    const std::string kind = input.kind == Signature::Kind::Argument ? "argument " + std::to_string(input.argument)
                             : input.kind == Signature::Kind::State  ? "state"
                                                                     : "data";
    lines.push_back(input.name + ": " + kind);
  }
  std::ranges::sort(lines);
  for (const std::string& name : signature.outputs) lines.push_back("returns " + name);
  for (const Signature::Write& write : signature.writes)
    lines.push_back(write.output < 0 ? "empties " + write.name
                                     : "writes " + write.name + " from " + std::to_string(write.output));
  return lines;
}

/// Each of the program's outputs, by the oracle.
Numbers outputs_of(const Traced& function) {
  const ir::Program program = passes::prepare(function.program, 0);
  std::vector<runtime::Array> arrays;
  std::vector<const void*> inputs;
  inputs.reserve(function.inputs.size());
  for (const runtime::Array& array : function.inputs)
    inputs.push_back(arrays.emplace_back(array.on(Device::cpu())).data());
  const ir::PerNode<ir::Elements> values = ir::evaluate(program, inputs, function.scalars);
  Numbers outputs;
  for (const ir::Id output : program.outputs) {
    std::vector<double>& numbers = outputs.emplace_back();
    for (const Bits bits : values[output]) numbers.push_back(decode(bits, program[output].dtype).real());
  }
  return outputs;
}

TEST(TraceFunction, NamesArgumentsStateWritesAndOutputsWithoutRunning) {
  const Tensor weight = tensor({2.0, 3.0});
  const Tensor bias = tensor({1.0, 1.0});
  const Tensor calls = zeros({});
  const Tensors examples{tensor({9.0}), tensor({1.0, 2.0})};
  const Stats before = stats();
  const Traced f = traced(
      [&](const Tensors& x) {
        calls.add_(1);
        return Tensors{x[1] * weight + bias, x[1] + tensor({5.0, 6.0})};
      },
      examples, {.arguments = {"unread", "x"}, .state = {{"weight", weight}, {"calls", calls}}, .outputs = {"y"}});
  EXPECT_EQ(stats().launches, before.launches);
  EXPECT_EQ(stats().misses, before.misses);
  EXPECT_EQ(lines_of(f.signature), (Lines{"calls: state", "data_0: data", "state_0: state", "weight: state",
                                          "x: argument 1", "returns y", "returns output_1", "writes calls from 2"}));
  EXPECT_EQ(outputs_of(f), (Numbers{{3, 7}, {6, 8}, {1}}));
  expect_values(calls, {0});
}

TEST(TraceFunction, TellsApartWhatIsTheSameTensorInTheExamples) {
  const Tensor x = tensor({2.0});
  const Traced f = traced([&](const Tensors& in) { return Tensors{in[0] * in[1] + x, in[0]}; }, {x, x},
                          {.state = {{"argument_1", x}}});
  EXPECT_EQ(lines_of(f.signature), (Lines{"argument_0: argument 0", "argument_1: state", "argument_1_: argument 1",
                                          "returns output_0", "returns output_1"}));
  EXPECT_EQ(outputs_of(f), (Numbers{{6}, {2}}));
}

TEST(TraceFunction, AWriteToAPartGivesAllOfTheState) {
  const Tensor cache = tensor({1.0, 2.0, 3.0, 4.0});
  const Tensor second = cache.slice(0, 1, 2);
  const Traced f = traced([&](const Tensors& x) { return second.copy_(x[0]), Tensors{}; }, {tensor({7.0})},
                          {.state = {{"cache", cache}, {"second", second}}});
  EXPECT_THAT(lines_of(f.signature), ::testing::IsSupersetOf({"cache: state", "writes cache from 0"}));
  EXPECT_EQ(outputs_of(f), (Numbers{{1, 7, 3, 4}}));
  expect_values(cache, {1, 2, 3, 4});
}

TEST(TraceFunction, GradientsAreStateAndAreLeftAsTheyWere) {
  const Tensor weight = tensor({2.0, 3.0}).requires_grad_();
  const runtime::Names names{.arguments = {"x"}, .state = {{"w", weight}}};
  const auto backward = [&](const Tensors& x) { return (x[0] * weight).sum().backward(), Tensors{}; };
  const Tensor x = tensor({4.0, 5.0});
  const Traced first = traced(backward, {x}, names);
  EXPECT_EQ(lines_of(first.signature), (Lines{"w: state", "x: argument 0", "writes w.grad from 0"}));
  EXPECT_EQ(outputs_of(first), (Numbers{{4, 5}}));
  EXPECT_FALSE(weight.grad().defined());

  backward({x});
  const Traced second = traced(backward, {x}, names);
  EXPECT_EQ(lines_of(second.signature), (Lines{"w.grad: state", "w: state", "x: argument 0", "writes w.grad from 0"}));
  EXPECT_EQ(outputs_of(second), (Numbers{{8, 10}}));

  optim::SGD optimizer({weight}, {.lr = 0.5});
  const Traced step =
      traced([&](const Tensors&) { return optimizer.step(), optimizer.zero_grad(), Tensors{}; }, {}, names);
  EXPECT_THAT(lines_of(step.signature),
              ::testing::IsSupersetOf({"w.grad: state", "writes w from 1", "empties w.grad"}));
  EXPECT_EQ(outputs_of(step), (Numbers{{1}, {0, 0.5}}));  // The optimizer counts its steps.
  expect_values(weight, {2, 3});
  expect_values(weight.grad(), {4, 5});
}

TEST(TraceFunction, RefusesWhatNoSignatureCanSayAndChangesNothing) {
  const Tensor calls = zeros({});
  Tensors kept;
  const auto refused = [&](const auto& body, const std::string& cause) {
    const auto function = [&](const Tensors& x) { return calls.add_(1), body(x[0]), Tensors{}; };
    expect_error([&] { traced(function, {ones({1})}); }, "f: cannot trace this function: " + cause);
    expect_values(calls, {0});
    kept.clear();
  };
  refused([](const Tensor& x) { static_cast<void>(x.item<float>()); }, "it reads a tensor's value");
  refused([](const Tensor& x) { x.add_(1); }, "it changes an argument in place");
  refused([&](const Tensor& x) { kept.push_back(x + 1); }, "it keeps a new f32[1]");
  refused([&](const Tensor& x) { kept.push_back(x); }, "it keeps an argument");

  const auto identity = [](const Tensors& x) { return x; };
  expect_error([&] { traced(identity, {Tensor()}); }, "undefined");
  expect_error([&] { traced([](const Tensors&) { return Tensors(1); }, {}); }, "undefined");
  expect_error([&] { traced(identity, {calls}, {.arguments = {"x"}, .outputs = {"x"}}); }, "'x' is given twice");
  expect_error([&] { jit([&] { traced(identity, {calls}); })(); }, "inside a compiled");
}

}  // namespace
}  // namespace warmfuse::test

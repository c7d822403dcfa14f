// A traced function as an ONNX file.

#include <algorithm>
#include <unordered_set>

#include "onnx/file/file.h"
#include "onnx/translate.h"
#include "runtime/capture/trace.h"
#include "support/error.h"
#include "warmfuse/grad_mode.h"
#include "warmfuse/onnx.h"
#include "warmfuse/ops/layout.h"

namespace warmfuse::onnx {
namespace {

using runtime::Signature;

runtime::Traced traced_for_export(const std::function<Tensors(const Tensors&)>& function, const Tensors& examples) {
  const auto account = std::make_shared<runtime::Account>();
  account->name = "onnx::export";
  const GradMode guard = no_grad();
  // Each copy is one input of the program, which another library's memory need not be.
  Tensors copies;
  for (const Tensor& example : examples) copies.push_back(clone(example));
  return trace_function(account, runtime::Purpose::Describe, function, std::move(copies));
}

/// A name for each of `count` inputs or outputs.
std::vector<std::string> completed(std::vector<std::string> names, std::size_t count, std::string_view kind) {
  if (names.size() > count) fail("there are {} names for {} {}s", names.size(), count, kind);
  if (std::ranges::count(names, "") > 0) fail("the name of an {} is empty", kind);
  while (names.size() < count) names.push_back(fmt::format("{}_{}", kind, names.size()));
  return names;
}

Contents contents_of(runtime::Traced traced, const Tensors& examples, const ExportOptions& options) {
  Signature& signature = traced.signature;
  const runtime::Names names{.arguments = completed(options.input_names, examples.size(), "input"),
                             .state = options.state,
                             .outputs = completed(options.output_names, signature.outputs.size(), "output")};
  give_names(signature, names);
  if (!signature.writes.empty())
    fail("the function changes '{}', as a batch norm does in training; call eval() on its modules",
         signature.writes[0].name);
  if (signature.outputs.empty()) fail("the function returns no tensor");

  Contents contents;
  for (std::size_t i = 0; i < examples.size(); ++i) {
    contents.graph.inputs.push_back({.slot = contents.slots++,
                                     .name = names.arguments[i],
                                     .dtype = examples[i].dtype(),
                                     .shape = examples[i].shape()});
  }
  std::unordered_set<std::string> weights;
  for (const auto& [name, tensor] : options.state) weights.insert(name);
  for (const Signature::Input& input : signature.inputs) {
    if (input.kind == Signature::Kind::State && Tensor(input.tensor).requires_grad()) weights.insert(input.name);
  }
  const ir::Program& program = traced.program;
  const ir::PerNode<bool> is_needed = ancestors(program, program.outputs);
  std::vector<Slot> inputs;
  for (const ir::Id id : inputs_of(program)) {
    const Signature::Input& input = signature.inputs[inputs.size()];
    if (input.kind == Signature::Kind::Argument || !is_needed[id]) {
      inputs.push_back(input.argument);
      continue;
    }
    // Only weights are initializers, so that nothing else is taken for one when the file is loaded.
    contents.stored.push_back({.slot = contents.slots,
                               .value = runtime::tensor_of(traced.inputs[inputs.size()]),
                               .name = weights.erase(input.name) > 0 ? input.name : ""});
    inputs.push_back(contents.slots++);
  }
  Translator translator(contents, contents.graph, traced.scalars);
  const std::vector<Slot> outputs = translator.translate(program, inputs, program.outputs);
  for (std::size_t i = 0; i < outputs.size(); ++i) {
    const ir::Node& node = program[program.outputs[i]];
    translator.add_output(outputs[i], node.dtype, node.shape, signature.outputs[i]);
  }
  return contents;
}

}  // namespace

void export_function(const std::filesystem::path& path, const std::function<Tensors(const Tensors&)>& function,
                     const Tensors& examples, const ExportOptions& options) {
  runtime::Traced traced = traced_for_export(function, examples);
  about_file("onnx::export", path, [&] { write_file(path, contents_of(std::move(traced), examples, options)); });
}

}  // namespace warmfuse::onnx

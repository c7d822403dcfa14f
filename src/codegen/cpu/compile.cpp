#include <llvm/IR/LegacyPassManager.h>
#include <llvm/IR/Module.h>
#include <llvm/IR/Verifier.h>
#include <llvm/MC/TargetRegistry.h>
#include <llvm/Pass.h>
#include <llvm/PassInfo.h>
#include <llvm/Support/TargetSelect.h>
#include <llvm/Target/TargetMachine.h>
#include <llvm/Transforms/Utils/Cloning.h>

#include <mutex>
#include <type_traits>

#include "codegen/cpu/emitter.h"
#include "codegen/cpu/name.h"
#include "support/dump.h"
#include "support/error.h"
#include "support/settings.h"

namespace warmfuse::codegen::cpu {
namespace {

/// LLVM 19 takes a triple as text, and LLVM 22 as an object.
using TripleArgument = std::remove_cvref_t<decltype(std::declval<llvm::Module>().getTargetTriple())>;

std::unique_ptr<llvm::TargetMachine> make_machine(const Target& target) {
  static std::once_flag initialised;
  std::call_once(initialised, [] {
    llvm::InitializeNativeTarget();
    llvm::InitializeNativeTargetAsmPrinter();
  });
  const TripleArgument triple(target.triple);
  std::string error;
  const llvm::Target* const backend = llvm::TargetRegistry::lookupTarget(triple, error);
  if (backend == nullptr) fail("jit: LLVM cannot generate code for {}: {}", target.triple, error);
  llvm::TargetOptions options;
  options.LoopAlignment = 64;  // A short loop that crosses a cache line can be a fifth slower.
  // The emitters write explicit vectors, so higher levels only take longer.
  return std::unique_ptr<llvm::TargetMachine>(backend->createTargetMachine(triple, target.cpu, target.features, options,
                                                                           llvm::Reloc::PIC_, llvm::CodeModel::Small,
                                                                           llvm::CodeGenOptLevel::Less));
}

/// LLVM's list of passes, on x86 without strength reduction. That takes a sixth of the time and gains nothing there,
/// as an address can hold a scaled index.
class Passes final : public llvm::legacy::PassManager {
 public:
  explicit Passes(const llvm::TargetMachine& machine) : is_x86_(machine.getTargetTriple().isX86()) {}

  void add(llvm::Pass* pass) override {
    std::unique_ptr<llvm::Pass> owned(pass);
    const llvm::PassInfo* const info = llvm::Pass::lookupPassInfo(pass->getPassID());
    const llvm::StringRef name = info != nullptr ? info->getPassArgument() : "";
    if (!is_x86_ || (name != "loop-reduce" && name != "canon-freeze")) PassManager::add(owned.release());
  }

 private:
  bool is_x86_;
};

/// LLVM's passes from a module to an object file. They serve one thread at a time.
class Generator {
 public:
  explicit Generator(const Target& target) : key_(toolchain_key(target)), machine_(make_machine(target)) {
    llvm::MCContext* context = nullptr;
    if (machine_->addPassesToEmitMC(passes_, context, stream_))
      fail("jit: LLVM cannot write object files for {}", target.triple);
  }

  bool serves(const Target& target) const { return key_ == toolchain_key(target); }
  llvm::TargetMachine& machine() { return *machine_; }

  std::string object_of(llvm::Module& module) {
    object_.clear();
    passes_.run(module);
    return std::string(object_.str());
  }

 private:
  cache::Key key_;
  std::unique_ptr<llvm::TargetMachine> machine_;
  llvm::SmallString<0> object_;
  llvm::raw_svector_ostream stream_{object_};
  Passes passes_{*machine_};
};

void dump_sources(const Kernel& kernel, const Target& target, const llvm::Module& module,
                  llvm::TargetMachine& machine) {
  const std::string name = name_of(kernel, key_of(kernel, toolchain_key(target)));
  dump_kernel(name, "txt", to_string(kernel));
  llvm::SmallString<0> text;
  llvm::raw_svector_ostream stream(text);
  module.print(stream, nullptr);
  dump_kernel(name, "ll", text.str());

  text.clear();
  const std::unique_ptr<llvm::Module> copy = llvm::CloneModule(module);  // Generating code changes a module.
  {
    Passes passes(machine);
    if (machine.addPassesToEmitFile(passes, stream, nullptr, llvm::CodeGenFileType::AssemblyFile)) return;
    passes.run(*copy);
  }
  dump_kernel(name, "s", text.str());
}

}  // namespace

std::string compile(const Kernel& kernel, const Target& target) {
  // Setting one up takes longer than a small kernel does, so each thread keeps its last, unless that has thrown.
  thread_local std::unique_ptr<Generator> kept;
  std::unique_ptr<Generator> generator = std::move(kept);
  if (!generator || !generator->serves(target)) generator = std::make_unique<Generator>(target);
  llvm::TargetMachine& machine = generator->machine();
  llvm::LLVMContext context;
  context.setDiscardValueNames(true);
  llvm::Module module("warmfuse", context);
  module.setTargetTriple(TripleArgument(target.triple));
  module.setDataLayout(machine.createDataLayout());
  std::visit([&](const auto& alternative) { emit_kernel(module, alternative, target); }, kernel);
  module.getFunction(entry_name)->setUWTableKind(llvm::UWTableKind::Async);  // For a debugger's backtraces.

  if (settings().verify) {
    std::string faults;
    llvm::raw_string_ostream stream(faults);
    if (llvm::verifyModule(module, &stream)) internal_error("{}in the {}", faults, to_string(kernel));
  }
  if (dump_enabled()) dump_sources(kernel, target, module, machine);
  std::string object = generator->object_of(module);
  kept = std::move(generator);
  return object;
}

}  // namespace warmfuse::codegen::cpu

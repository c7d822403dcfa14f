#pragma once

#include "jit/cpu/instructions.h"

// A processor's AMX is used only once it has been tried.
namespace warmfuse::exec::cpu {

/// The first call asks the system for AMX, if the target has it, and checks its products. The thread must hold no
/// `KernelBatch`.
void try_amx();
/// Whether that has been done, and has gone well.
bool amx_is_ready();

/// Asks Linux to let this process use AMX. Without that, its first instruction would end the process.
bool request_amx_permission();
/// Whether a product of `engine`, with edges and unsafe values, is the FMA tile's but for float32's rounding.
/// It warns if not.
bool agrees_with_fma(KernelBatch& kernels, const MatmulEngine& engine, DType dtype);

}  // namespace warmfuse::exec::cpu

#pragma once

#include "codegen/schedule.h"
#include "ir/program.h"
#include "passes/work.h"

// Each pass is one function in a file of its name, and near-linear in the number of nodes.
// All keep the program's inputs, outputs and updates, in order.
namespace warmfuse::passes {

/// Replaces softmax(q·kᵀ)·v, with any scales, masks and dropout between, by an attention region.
/// Runs before any differentiation, and leaves the replaced nodes for eliminate_dead_code.
ir::Program fuse_attention(ir::Program program);

/// Finds projections, an elementwise activation with any gate and dropout, and the matmul that reads it, and has the
/// backward compute the activation again from one saved value per projection. Runs before any differentiation.
ir::Program fuse_feedforward(ir::Program program);

/// Prepares each head, a wide matmul with a softmax, for chunk_logits. It blanks the rows that a loss ignores. If the
/// backward is another program's, it has the forward compute the gradients, or else the backward the logits again.
/// Runs before any differentiation, and not on the body of a scan.
ir::Program fuse_heads(ir::Program program);
ir::Program fuse_heads_for_gpu(ir::Program program);

/// Has the loops that follow a convolution work channels-last, as it does, so that no image of a network is transposed.
/// Zeros around its image become its padding. Runs before any differentiation, so that the saved values and the
/// backward are channels-last too.
ir::Program sink_permutes(ir::Program program);

/// Replaces each region with its composition, for the oracle, or for a device that cannot run it.
ir::Program expand_regions(const ir::Program& whole);

/// Has each scan that a gradient may pass stack the values that its derivative reads, so that those can be saved like
/// any others. Runs before any differentiation, once the bodies are as they will stay.
ir::Program save_turns(ir::Program program);

/// Replaces the markers that `backward()` and `grad()` recorded with derivatives.
ir::Program expand_gradients(ir::Program program);

/// Joins the products in each sum into one, so that a weight's gradient is one matmul, and has each ScatterAdd into
/// zeros add to the rest of its sum instead. It is for programs that are batched or cut, and runs after all
/// differentiation.
ir::Program merge_sums(ir::Program program);

/// A tied weight's gradient is the head's, plus the embedding's few rows. This adds those where the head's lies, in
/// place of a table of zeros.
ir::Program scatter_into_totals(ir::Program program);

/// Replaces empty values with constants, and drops reductions over one element and the views that matter only to
/// derivatives. Later passes rely on it.
ir::Program remove_trivial_shapes(ir::Program program);

/// Makes a matmul of each convolution that only mixes a pixel's channels, and widens the others' 16-bit operands. On a
/// GPU each becomes a matmul of patches. Runs after remove_trivial_shapes.
ir::Program lower_convolutions(ir::Program program);
ir::Program lower_convolutions_for_gpu(ir::Program program);

/// Replaces each Put, and each slice of one, with the parts that it is made of, so that a chain of writes costs its
/// slices. Runs after all differentiation, and later passes rely on it.
ir::Program resolve_writes(ir::Program program);

/// Gives each exchange the one before it as a further operand, so that no later pass merges or reorders them.
ir::Program order_collectives(ir::Program program);

/// Evaluates ops on constants, merges chains of views, and applies the identities that hold for every IEEE value.
ir::Program fold(ir::Program program);

/// Merges nodes that compute the same thing.
ir::Program eliminate_common_subexpressions(ir::Program program);

/// Drops what no output, update, check or collective needs.
ir::Program eliminate_dead_code(ir::Program program);

/// Drops the operands, carries and results of each scan that nothing needs, and leaves no result twice.
ir::Program prune_scans(ir::Program program);

/// Where a slice or a gather takes some rows of a value that nothing else reads, computes only those rows, as far back
/// as matmuls and other ops keep rows apart. Runs after all differentiation, so what a backward reads stays whole,
/// and after eliminate_dead_code.
ir::Program narrow_rows(ir::Program program);

/// Puts all that is computed from a head's logits, forward and backward, into a scan over chunks of rows, if nothing
/// needs all rows at once. Runs after prune_scans, which would drop that scan's guard.
ir::Program chunk_logits(ir::Program program);
ir::Program chunk_logits_for_gpu(ir::Program program);

/// Gives the backward its own copies of cheap forward values, so that they need no memory in between.
/// Runs after eliminate_common_subexpressions, which would merge them again, and after insert_copies, so that
/// no copy is made twice.
ir::Program rematerialise(ir::Program program);

/// Adds a Copy wherever strides cannot give an op the layout that it needs, and for each part of a concatenation.
ir::Program insert_copies(ir::Program program);

/// Has a backward pass read a product that was rounded to 16 bits, and not the float32 one that it came from, which a
/// library then never writes. Runs after fuse_feedforward, whose choices it leaves alone.
ir::Program keep_rounded_products(ir::Program program);

/// Has the sum of a product and a widened bias read the bias's 16 bits, as a library wants them. Runs after
/// rematerialise, to which the bias would no longer look small, and before eliminate_dead_code.
ir::Program read_biases_narrow(ir::Program program);

/// Hands the optimizer the casts that finish a mixed-precision gradient, if nothing else reads them. They then share
/// its kernels. Runs after rematerialise, and before fuse_gemm_epilogues.
ir::Program convert_in_optimizer(ir::Program program);

/// Marks the nodes that may run on a matmul's tiles while those are in cache. It leaves to row kernels what they
/// can take at less traffic. A column sum that has no kernel to join becomes a Result of a matmul that reads
/// its operand. Runs before fuse_loops, which makes the groups.
ir::Program fuse_gemm_epilogues(ir::Program program);
/// The same where a library multiplies, so that all but the simplest epilogues cost a launch.
ir::Program fuse_library_epilogues(ir::Program program);

/// Starts each early exchange as soon as its operand can be had, and awaits every exchange just before its first use.
/// It takes the operands of order_collectives away again, so it runs last.
ir::Program overlap_collectives(ir::Program program);

/// Groups nodes into kernels by their loop structure, and orders the groups. Needs insert_copies.
/// Without `fuse`, each node is a group of its own.
codegen::Schedule fuse_loops(const ir::Program& program, bool fuse);

/// Finds the groups through which rows can pass a tile at a time, and moves each set of them together. The groups
/// stay right to run one by one. Runs before the tasks are made.
void chain_rows(Work& work);

/// Reorders the optimizer's loops, and the forward's casts of parameters, into waves: tasks that do not depend on each
/// other, and so can share a launch.
void form_waves(Work& work);

/// If the optimizer reads its gradients from flat buffers, makes waves of its small loops. It is in form_waves.cpp.
void fuse_flat_updates(Work& work);

}  // namespace warmfuse::passes

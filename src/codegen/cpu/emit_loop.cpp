#include <llvm/IR/Module.h>

#include <algorithm>
#include <cstddef>
#include <numeric>

#include "codegen/cpu/emitter.h"
#include "codegen/cpu/vector_math.h"

namespace warmfuse::codegen::cpu {
namespace {

using ir::Op;
using llvm::Value;

// A row is reduced in blocks of this many elements, whose float sums are added as doubles.
constexpr std::int64_t reduction_block = 2048;

/// Where in a row code is being emitted. Outside the sweeps it is one lane at column 0.
struct Position {
  Value* column = nullptr;
  int lanes = 1;
  Value* mask = nullptr;
  int stage = 0;
  Values values;  ///< The element steps emitted here so far.
};

class LoopEmitter {
 public:
  LoopEmitter(llvm::Module& module, const LoopKernel& kernel, const Target& target)
      : emit_(module, parameters(module.getContext())),
        target_(target),
        kernel_(kernel),
        staging_(stage(kernel)),
        lanes_(choose_lanes(target)),
        hoisted_(kernel.steps.size()),
        carried_(kernel.steps.size()) {}

  void run() {
    operands_.resize(kernel_.operands.size());
    hoist(Level::Uniform, 0);
    stash_row_ = emit_.CreateAnd(emit_.CreateAdd(emit_.parameter(2), emit_.index(lanes_ - 1)), emit_.index(-lanes_));
    stash_columns_ = stash_row_;
    if (staging_.last_sweep < 1) {
      emit_rows();
    } else {
      emit_interleaved();
    }
    emit_.CreateRetVoid();
  }

 private:
  /// What has been read of an operand's arguments in the current phase.
  struct Pointers {
    Value* row = nullptr;
    Value* column_stride = nullptr;
    Value* index_stride = nullptr;
  };

  /// The loop over rows that makes one sweep of each.
  struct Phase {
    llvm::BasicBlock* start;
    llvm::BasicBlock* end;
    Value* turn;  ///< The row, counted from the first of those that take turns.
    Value* first;
  };
  /// A value of a row, on its way to later phases.
  struct Carried {
    Value* value = nullptr;
    std::size_t phase = 0;
    Value* slots = nullptr;
    std::size_t loaded_in = 0;
  };

  static std::vector<llvm::Type*> parameters(llvm::LLVMContext& context) {
    llvm::Type* const pointer = llvm::PointerType::get(context, 0);
    return {pointer, llvm::Type::getInt64Ty(context), llvm::Type::getInt64Ty(context), pointer};
  }

  int choose_lanes(const Target& target) const {
    // Lanes that may scatter to one address have to take turns.
    const auto collides = [&](const Store& store) {
      return store.index >= 0 && (staging_.levels[store.index] == Level::Element ||
                                  kernel_.operands[store.operand].access != Access::Dense);
    };
    if (std::ranges::any_of(kernel_.stores, collides)) return 1;
    bool doubles = false;
    for (std::size_t i = 0; i < kernel_.steps.size(); ++i) {
      doubles = doubles || (kernel_.steps[i].dtype == DType::Float64 && staging_.levels[i] == Level::Element);
    }
    // Two registers at a time give the processor two independent chains to overlap.
    return std::min(2 * target.vector_bytes, 64) / (doubles ? 8 : 4);
  }

  /// A sweep has to wait for the reductions of the one before. Short rows take turns at each, which hides that.
  void emit_interleaved() {
    Value* const rows = emit_.parameter(1);
    Value* const columns = emit_.parameter(2);
    Value* const fitting = emit_.CreateUDiv(emit_.index(interleaved_columns), columns);
    Value* const together = emit_.min_index(emit_.CreateBinaryIntrinsic(llvm::Intrinsic::smax, fitting, emit_.index(1)),
                                            emit_.index(max_interleaved_rows));
    stash_columns_ = emit_.CreateMul(stash_row_, together);
    emit_.repeat(emit_.index(0), rows, together, {}, [&](Value* first, const Values&) {
      Value* const count = emit_.min_index(together, emit_.CreateSub(rows, first));
      for (int sweep = 0; sweep <= staging_.last_sweep; ++sweep) {
        emit_.repeat(emit_.index(0), count, emit_.index(1), {}, [&](Value* turn, const Values&) {
          begin_phase(first, turn);
          finish_phase(sweep);
          return Values();
        });
      }
      return Values();
    });
  }

  /// With one sweep, the addresses of the rows are carried from each to the next.
  void emit_rows() {
    std::vector<int> moving;
    Values starts;
    for (int i = 0; i < std::ssize(kernel_.operands); ++i) {
      if (kernel_.operands[i].access == Access::Uniform) continue;
      moving.push_back(i);
      starts.push_back(emit_.pointer_field(argument(i, offsetof(OperandArgs, address))));
    }
    emit_.repeat(emit_.index(0), emit_.parameter(1), emit_.index(1), starts, [&](Value* row, Values addresses) {
      begin_phase(emit_.index(0), row);
      for (std::size_t i = 0; i < moving.size(); ++i) operands_[moving[i]] = with_strides(moving[i], addresses[i]);
      finish_phase(0);
      for (std::size_t i = 0; i < moving.size(); ++i)
        addresses[i] = emit_.CreatePtrAdd(addresses[i], row_stride(moving[i]));
      return addresses;
    });
  }

  void begin_phase(Value* first, Value* turn) {
    phases_.push_back({.start = emit_.GetInsertBlock(), .end = nullptr, .turn = turn, .first = first});
    std::ranges::fill(operands_, Pointers());
  }

  void finish_phase(int sweep) {
    hoist(Level::Row, sweep);
    if (sweep <= staging_.last_sweep) emit_sweep(sweep);
    if (sweep >= staging_.last_sweep) {
      hoist(Level::Row, sweep + 1);
      Position once;
      for (const Store& store : kernel_.stores) {
        if (!is_per_element(kernel_, store)) emit_store(store, once);
      }
    }
    phases_.back().end = emit_.GetInsertBlock();
  }

  static std::size_t argument(int operand, std::size_t field) { return operand * sizeof(OperandArgs) + field; }
  Value* row_stride(int operand) { return emit_.integer_field(argument(operand, offsetof(OperandArgs, row_stride))); }
  Pointers with_strides(int operand, Value* row) {
    return {.row = row,
            .column_stride = emit_.integer_field(argument(operand, offsetof(OperandArgs, column_stride))),
            .index_stride = emit_.integer_field(argument(operand, offsetof(OperandArgs, index_stride)))};
  }

  /// Each phase reads afresh the arguments that it uses. To hold them all would take more registers than there are,
  /// and LLVM spends long on choosing which to spill.
  const Pointers& pointers_of(int operand) {
    if (operands_[operand].row != nullptr) return operands_[operand];
    const llvm::IRBuilderBase::InsertPointGuard resume(emit_);
    const Phase* const phase = phases_.empty() ? nullptr : &phases_.back();
    if (phase != nullptr) emit_.SetInsertPoint(phase->start, phase->start->getFirstInsertionPt());
    Value* row = emit_.pointer_field(argument(operand, offsetof(OperandArgs, address)));
    if (phase != nullptr) row = emit_.advance(row, emit_.CreateAdd(phase->first, phase->turn), row_stride(operand));
    return operands_[operand] = with_strides(operand, row);
  }

  void define(int step, Value* value) {
    hoisted_[step] = value;
    if (!phases_.empty())
      carried_[step] = {.value = value, .phase = phases_.size() - 1, .loaded_in = phases_.size() - 1};
  }

  /// A uniform or per-row step. One of an earlier phase is stored at that phase's end, and loaded at this one's start.
  Value* hoisted(int step) {
    Carried& carried = carried_[step];
    if (carried.value == nullptr || carried.loaded_in == phases_.size() - 1) return hoisted_[step];
    const DType dtype = kernel_.steps[step].dtype;
    const llvm::IRBuilderBase::InsertPointGuard resume(emit_);
    const auto slot = [&](const Phase& phase) { return emit_.advance(carried.slots, phase.turn, emit_.index(8)); };
    if (carried.slots == nullptr) {
      emit_.SetInsertPointPastAllocas(emit_.GetInsertBlock()->getParent());
      carried.slots = emit_.CreateAlloca(emit_.getInt64Ty(), emit_.index(max_interleaved_rows));
      emit_.SetInsertPoint(phases_[carried.phase].end->getTerminator());
      emit_.store(dtype, carried.value, slot(phases_[carried.phase]));
    }
    emit_.SetInsertPoint(phases_.back().start, phases_.back().start->getFirstInsertionPt());
    carried.loaded_in = phases_.size() - 1;
    return hoisted_[step] = emit_.load(dtype, 1, slot(phases_.back()));
  }

  void hoist(Level level, int sweep) {
    Position once;
    for (int i = 0; i < std::ssize(kernel_.steps); ++i) {
      if (staging_.levels[i] == level && staging_.stages[i] == sweep && kernel_.steps[i].kind != Step::Kind::Reduce) {
        define(i, emit_step(kernel_.steps[i], once));
      }
    }
  }

  void emit_sweep(int sweep) {
    std::vector<int> reductions;
    for (int i = 0; i < std::ssize(kernel_.steps); ++i) {
      if (kernel_.steps[i].kind == Step::Kind::Reduce && staging_.stages[i] == sweep + 1) reductions.push_back(i);
    }
    const auto body = [&](Value* column, Value* mask, const Values& partial) {
      const int lanes = mask != nullptr ? lanes_of(mask) : lanes_;
      Position at{.column = column, .lanes = lanes, .mask = mask, .stage = sweep, .values = Values(hoisted_.size())};
      return emit_elements(at, reductions, partial);
    };
    Value* const columns = emit_.parameter(2);
    if (reductions.empty()) {
      cover(emit_.index(0), columns, reductions, {}, body);
      return;
    }

    Values identities;
    Values totals;
    for (const int i : reductions) {
      const Step& step = kernel_.steps[i];
      identities.push_back(emit_.constant(identity_of(step.op, step.dtype), step.dtype, lanes_));
      totals.push_back(emit_.constant(identity_of(step.op, step.dtype), total_dtype(step), 1));
    }
    totals =
        emit_.repeat(emit_.index(0), columns, emit_.index(reduction_block), totals, [&](Value* begin, Values next) {
          Value* const end = emit_.min_index(emit_.CreateAdd(begin, emit_.index(reduction_block)), columns);
          const Values partial = cover(begin, end, reductions, identities, body);
          for (std::size_t i = 0; i < next.size(); ++i) {
            const Step& step = kernel_.steps[reductions[i]];
            Value* const block = convert(across_lanes(step, partial[i]), step.dtype, total_dtype(step));
            next[i] = combine(step.op, total_dtype(step), next[i], block);
          }
          return next;
        });
    for (std::size_t i = 0; i < totals.size(); ++i) {
      const Step& step = kernel_.steps[reductions[i]];
      define(reductions[i], convert(totals[i], total_dtype(step), step.dtype));
    }
  }

  /// As `Emitter::sweep`, with the partial results of `reductions`. Where a step takes two registers, what is left at
  /// the end takes one at a time, which halves its code. The halves of the partial results are then combined.
  Values cover(Value* begin, Value* end, const std::vector<int>& reductions, Values partial,
               FunctionRef<Values(Value*, Value*, const Values&)> body) {
    if (lanes_ == 1 || target_.has_avx512()) return emit_.sweep(begin, end, lanes_, partial, body);
    Value* const full_end = emit_.CreateAnd(end, emit_.index(-lanes_));
    partial = emit_.loop(begin, full_end, lanes_, partial,
                         [&](Value* column, const Values& values) { return body(column, nullptr, values); });
    const int half = lanes_ / 2;
    const auto count = std::ssize(partial);
    Values halves;
    for (const int first : {0, half}) {
      for (Value* const value : partial) halves.push_back(lanes_from(value, first, half));
    }
    // The halves take turns at being first.
    halves = emit_.loop(full_end, end, half, halves, [&](Value* column, const Values& values) {
      Values next(values.begin() + count, values.end());
      const Values updated = body(column, emit_.first_lanes(emit_.CreateSub(end, column), half),
                                  Values(values.begin(), values.begin() + count));
      next.insert(next.end(), updated.begin(), updated.end());
      return next;
    });
    for (std::int64_t i = 0; i < count; ++i) {
      const Step& step = kernel_.steps[reductions[i]];
      partial[i] = combine(step.op, step.dtype, halves[i], halves[count + i]);
    }
    return partial;
  }

  static DType total_dtype(const Step& step) {
    return step.op == Op::Add && step.dtype == DType::Float32 ? DType::Float64 : step.dtype;
  }
  Value* convert(Value* value, DType from, DType to) { return emit_elementwise(emit_, Op::Cast, to, from, {value}); }
  Value* combine(Op op, DType dtype, Value* a, Value* b) { return emit_elementwise(emit_, op, dtype, dtype, {a, b}); }

  Value* lanes_from(Value* value, int first, int count) {
    std::vector<int> picks(static_cast<std::size_t>(count));
    std::iota(picks.begin(), picks.end(), first);
    return emit_.CreateShuffleVector(value, picks);
  }

  Value* across_lanes(const Step& step, Value* value) {
    for (int half = lanes_of(value) / 2; half > 0; half /= 2)
      value = combine(step.op, step.dtype, lanes_from(value, 0, half), lanes_from(value, half, half));
    return value;
  }

  /// One vector of one sweep. Every load comes before the first store, so an output may overwrite an input.
  Values emit_elements(Position& at, const std::vector<int>& reductions, Values partial) {
    for (std::size_t i = 0; i < reductions.size(); ++i) {
      const Step& step = kernel_.steps[reductions[i]];
      Value* const next = combine(step.op, step.dtype, partial[i], value(step.args[0], at));
      partial[i] = at.mask == nullptr ? next : emit_.CreateSelect(at.mask, next, partial[i]);
    }
    std::vector<const Store*> stores;
    for (const Store& store : kernel_.stores) {
      if (!is_per_element(kernel_, store) || staging_.stages[store.value] != at.stage) continue;
      value(store.value, at);
      stores.push_back(&store);
    }
    for (int i = 0; i < std::ssize(kernel_.steps); ++i) {
      if (staging_.stashes[i] >= 0 && staging_.stages[i] == at.stage) {
        emit_.store(kernel_.steps[i].dtype, value(i, at), stash_address(i, at));
      }
    }
    for (const Store* store : stores) emit_store(*store, at);
    return partial;
  }

  Value* stash_address(int step, const Position& at) {
    Value* const stash =
        emit_.advance(emit_.parameter(3), stash_columns_, emit_.index(std::int64_t{8} * staging_.stashes[step]));
    Value* const element = emit_.index(size_of(kernel_.steps[step].dtype));
    Value* const row = emit_.advance(stash, emit_.CreateMul(phases_.back().turn, stash_row_), element);
    return emit_.advance(row, at.column, element);
  }

  Value* value(int step, Position& at) {
    if (staging_.levels[step] != Level::Element) return emit_.widen(hoisted(step), at.lanes);
    if (at.values[step] == nullptr) {
      const bool stashed = staging_.stashes[step] >= 0 && staging_.stages[step] < at.stage;
      Value* const emitted = stashed ? emit_.load(kernel_.steps[step].dtype, at.lanes, stash_address(step, at))
                                     : emit_step(kernel_.steps[step], at);
      at.values[step] = emitted;
    }
    return at.values[step];
  }

  /// One pointer if the lanes are neighbours in memory, else a vector of them. `index` is a step, or -1.
  Value* address(int operand, int index, Position& at) {
    const Pointers& pointers = pointers_of(operand);
    const auto [dtype, access] = kernel_.operands[operand];
    const bool index_varies = index >= 0 && staging_.levels[index] == Level::Element && at.lanes > 1;
    Value* pointer = pointers.row;
    if (index >= 0 && !index_varies) {
      pointer =
          emit_.advance(pointer, emit_.CreateExtractElement(value(index, at), std::uint64_t{0}), pointers.index_stride);
    }
    if (at.column == nullptr) return pointer;
    Value* const stride = access == Access::Dense ? emit_.index(size_of(dtype)) : pointers.column_stride;
    pointer = emit_.advance(pointer, at.column, stride);
    if (at.lanes == 1 || (access == Access::Dense && !index_varies)) return pointer;

    Value* offsets = emit_.CreateMul(emit_.lane_numbers(at.lanes, 64), splat(stride, at));
    if (index_varies)
      offsets = emit_.CreateAdd(offsets, emit_.CreateMul(value(index, at), splat(pointers.index_stride, at)));
    return emit_.CreatePtrAdd(pointer, offsets);
  }

  Value* splat(Value* scalar, const Position& at) {
    return emit_.CreateVectorSplat(static_cast<unsigned>(at.lanes), scalar);
  }

  Value* positions(int operand, Position& at) {
    Value* const pointer = address(operand, -1, at);
    if (pointer->getType()->isVectorTy())
      return emit_.CreatePtrToInt(pointer, emit_.vector_type(DType::Int64, at.lanes));
    return emit_.CreateAdd(splat(emit_.CreatePtrToInt(pointer, emit_.getInt64Ty()), at),
                           emit_.lane_numbers(at.lanes, 64));
  }

  Value* random(const Step& step, Position& at) {
    Value* const key = emit_.CreateExtractElement(hoisted(step.args[0]), std::uint64_t{0});
    llvm::Type* const halves = emit_.vector_type(DType::Int32, at.lanes);
    if (kernel_.operands[step.operand].access != Access::Dense) {
      Value* const wide = positions(step.operand, at);
      return emit_random(emit_, key, emit_.CreateTrunc(wide, halves),
                         emit_.CreateTrunc(emit_.CreateLShr(wide, 32), halves));
    }
    // Neighbouring positions are counted in 32 bits with a carry, which needs no 64-bit lanes.
    Value* const first = emit_.CreatePtrToInt(address(step.operand, -1, at), emit_.getInt64Ty());
    const auto half = [&](std::uint64_t shift) {
      return splat(emit_.CreateTrunc(emit_.CreateLShr(first, shift), emit_.getInt32Ty()), at);
    };
    Value* const numbers = emit_.lane_numbers(at.lanes, 32);
    Value* const low = emit_.CreateAdd(half(0), numbers);
    return emit_random(emit_, key, low,
                       emit_.CreateSub(half(32), emit_.CreateSExt(emit_.CreateICmpULT(low, numbers), halves)));
  }

  Value* emit_step(const Step& step, Position& at) {
    switch (step.kind) {
      case Step::Kind::Constant: return emit_.constant(decode(step.bits, step.dtype), step.dtype, at.lanes);
      case Step::Kind::Load: return emit_.load(step.dtype, at.lanes, address(step.operand, -1, at), at.mask);
      case Step::Kind::Gather:
        return emit_.load(step.dtype, at.lanes, address(step.operand, step.args[0], at), at.mask);
      case Step::Kind::Position: return positions(step.operand, at);
      case Step::Kind::Random: return random(step, at);
      case Step::Kind::Compute:
      case Step::Kind::Reduce: break;  // emit_sweep handles reductions.
    }
    Values args;
    for (const int arg : step.args) args.push_back(value(arg, at));
    if (step.op == Op::Sqrt && step.dtype == DType::Float32 && at.lanes == 16 && target_.has_avx512())
      return emit_avx512_sqrt(emit_, args[0]);
    return emit_elementwise(emit_, step.op, step.dtype, kernel_.steps[step.args.back()].dtype, args);
  }

  void emit_store(const Store& store, Position& at) {
    const DType dtype = kernel_.operands[store.operand].dtype;
    Value* const destination = address(store.operand, store.index, at);
    Value* stored = value(store.value, at);
    if (store.op != Op::Copy)
      stored = combine(store.op, dtype, emit_.load(dtype, at.lanes, destination, at.mask), stored);
    emit_.store(dtype, stored, destination, at.mask);
  }

  Emitter emit_;
  const Target& target_;
  const LoopKernel& kernel_;
  Staging staging_;
  int lanes_;
  std::vector<Pointers> operands_;
  Values hoisted_;  ///< The steps that are uniform or per row, each in one lane.
  std::vector<Carried> carried_;
  std::vector<Phase> phases_;
  // In elements: a row of a stash, and all the rows that take turns.
  Value* stash_row_ = nullptr;
  Value* stash_columns_ = nullptr;
};

}  // namespace

void emit_kernel(llvm::Module& module, const LoopKernel& kernel, const Target& target) {
  LoopEmitter(module, kernel, target).run();
}

}  // namespace warmfuse::codegen::cpu

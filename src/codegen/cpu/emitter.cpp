#include "codegen/cpu/emitter.h"

#include <llvm/IR/Module.h>

namespace warmfuse::codegen::cpu {

using llvm::Value;

int lanes_of(const Value* value) {
  return static_cast<int>(llvm::cast<llvm::FixedVectorType>(value->getType())->getNumElements());
}

// It swaps ever larger blocks across the diagonal.
void transpose_square(Emitter& emit, Values& rows) {
  const auto size = static_cast<int>(rows.size());
  for (int block = 1; block < size; block *= 2) {
    std::vector<int> upper;
    std::vector<int> lower;
    for (int lane = 0; lane < size; ++lane) {
      upper.push_back((lane & block) == 0 ? lane : size + lane - block);
      lower.push_back((lane & block) == 0 ? lane + block : size + lane);
    }
    for (int row = 0; row < size; ++row) {
      if ((row & block) != 0) continue;
      Value* const a = rows[row];
      Value* const b = rows[row + block];
      rows[row] = emit.CreateShuffleVector(a, b, upper);
      rows[row + block] = emit.CreateShuffleVector(a, b, lower);
    }
  }
}

Emitter::Emitter(llvm::Module& module, llvm::ArrayRef<llvm::Type*> parameters)
    : IRBuilder(module.getContext()),
      function_(llvm::Function::Create(llvm::FunctionType::get(getVoidTy(), parameters, false),
                                       llvm::Function::ExternalLinkage, entry_name, module)) {
  function_->addFnAttr(llvm::Attribute::NoUnwind);
  function_->addFnAttr("prefer-vector-width", "512");  // Or Intel targets would split 512-bit vectors in two.
  SetInsertPoint(new_block());
}

Value* Emitter::advance(Value* pointer, Value* count, Value* stride) {
  return CreatePtrAdd(pointer, CreateMul(count, stride));
}

Value* Emitter::integer_field(std::size_t offset) {
  return CreateLoad(getInt64Ty(), advance(parameter(0), static_cast<std::int64_t>(offset)));
}

Value* Emitter::pointer_field(std::size_t offset) {
  return CreateLoad(getPtrTy(), advance(parameter(0), static_cast<std::int64_t>(offset)));
}

Values Emitter::loop(Value* begin, Value* end, Value* step, const Values& carried,
                     FunctionRef<Values(Value*, const Values&)> body) {
  return branch(
      CreateICmpSLT(begin, end), [&] { return repeat(begin, end, step, carried, body); }, [&] { return carried; });
}

Values Emitter::repeat(Value* begin, Value* end, Value* step, const Values& carried,
                       FunctionRef<Values(Value*, const Values&)> body) {
  llvm::BasicBlock* const before = GetInsertBlock();
  llvm::BasicBlock* const top = new_block();
  CreateBr(top);
  SetInsertPoint(top);
  const auto phi = [&](Value* initial) {
    llvm::PHINode* const node = CreatePHI(initial->getType(), 2);
    node->addIncoming(initial, before);
    return node;
  };
  llvm::PHINode* const counter = phi(begin);
  Values current;
  for (Value* const initial : carried) current.push_back(phi(initial));

  Values next = body(counter, current);
  Value* const advanced = CreateNSWAdd(counter, step);
  counter->addIncoming(advanced, GetInsertBlock());
  for (std::size_t i = 0; i < next.size(); ++i) {
    llvm::cast<llvm::PHINode>(current[i])->addIncoming(next[i], GetInsertBlock());
  }
  llvm::BasicBlock* const after = new_block();
  CreateCondBr(CreateICmpSLT(advanced, end), top, after);
  SetInsertPoint(after);
  return next;
}

void Emitter::loop(Value* begin, Value* end, std::int64_t step, FunctionRef<void(Value*)> body) {
  loop(begin, end, step, {}, [&](Value* i, const Values&) {
    body(i);
    return Values();
  });
}

Values Emitter::branch(Value* condition, FunctionRef<Values()> then, FunctionRef<Values()> otherwise) {
  llvm::BasicBlock* const true_block = new_block();
  llvm::BasicBlock* const false_block = new_block();
  llvm::BasicBlock* const join = new_block();
  CreateCondBr(condition, true_block, false_block);
  const auto arm = [&](llvm::BasicBlock* block, FunctionRef<Values()> body) {
    SetInsertPoint(block);
    Values values = body();
    CreateBr(join);
    return std::pair(std::move(values), GetInsertBlock());
  };
  const auto [if_true, true_end] = arm(true_block, then);
  const auto [if_false, false_end] = arm(false_block, otherwise);

  SetInsertPoint(join);
  Values results;
  for (std::size_t i = 0; i < if_true.size(); ++i) {
    if (if_true[i] == if_false[i]) {
      results.push_back(if_true[i]);
      continue;
    }
    llvm::PHINode* const phi = CreatePHI(if_true[i]->getType(), 2);
    phi->addIncoming(if_true[i], true_end);
    phi->addIncoming(if_false[i], false_end);
    results.push_back(phi);
  }
  return results;
}

Values Emitter::sweep(Value* begin, Value* end, int lanes, const Values& carried,
                      FunctionRef<Values(Value*, Value*, const Values&)> body) {
  const auto full_step = [&](Value* i, const Values& values) { return body(i, nullptr, values); };
  if (lanes == 1) return loop(begin, end, 1, carried, full_step);
  Value* const left = CreateURem(CreateSub(end, begin), index(lanes));
  Value* const full_end = CreateSub(end, left);
  Values values = loop(begin, full_end, lanes, carried, full_step);
  return branch(
      CreateIsNotNull(left), [&] { return body(full_end, first_lanes(left, lanes), values); }, [&] { return values; });
}

llvm::VectorType* Emitter::vector_type(DType dtype, int lanes) {
  const auto bits = static_cast<unsigned>(dtype == DType::Bool ? 1 : 8 * size_of(dtype));
  llvm::Type* const element = !is_floating(dtype) ? getIntNTy(bits) : bits == 64 ? getDoubleTy() : getFloatTy();
  return llvm::FixedVectorType::get(element, static_cast<unsigned>(lanes));
}

llvm::VectorType* Emitter::memory_type(DType dtype, int lanes) {
  if (is_half(dtype)) return llvm::FixedVectorType::get(getInt16Ty(), static_cast<unsigned>(lanes));
  return vector_type(dtype == DType::Bool ? DType::UInt8 : dtype, lanes);
}

Value* Emitter::constant(Scalar value, DType dtype, int lanes) {
  llvm::VectorType* const type = vector_type(dtype, lanes);
  const Bits bits = is_half(dtype) ? encode(decode(encode(value, dtype), dtype), DType::Float32) : encode(value, dtype);
  return CreateBitCast(llvm::ConstantInt::get(llvm::VectorType::getInteger(type), bits), type);
}

Value* Emitter::lane_numbers(int lanes, unsigned bits) {
  std::vector<llvm::Constant*> numbers;
  numbers.reserve(static_cast<std::size_t>(lanes));
  for (int lane = 0; lane < lanes; ++lane) numbers.push_back(getIntN(bits, static_cast<std::uint64_t>(lane)));
  return llvm::ConstantVector::get(numbers);
}

Value* Emitter::first_lanes(Value* count, int lanes) {
  Value* const limit = CreateVectorSplat(static_cast<unsigned>(lanes), CreateTrunc(count, getInt32Ty()));
  return CreateICmpSLT(lane_numbers(lanes, 32), limit);
}

Value* Emitter::widen(Value* value, int lanes) {
  if (lanes_of(value) == lanes) return value;
  return CreateShuffleVector(value, std::vector<int>(static_cast<std::size_t>(lanes), 0));
}

Value* Emitter::load_stored(DType dtype, int lanes, Value* address, Value* mask) {
  llvm::VectorType* const type = memory_type(dtype, lanes);
  const llvm::Align alignment(static_cast<std::uint64_t>(size_of(dtype)));
  Value* const zero = llvm::Constant::getNullValue(type);
  if (address->getType()->isVectorTy()) return CreateMaskedGather(type, address, alignment, mask, zero);
  if (mask != nullptr) return CreateMaskedLoad(type, address, alignment, mask, zero);
  return CreateAlignedLoad(type, address, alignment);
}

Value* Emitter::load(DType dtype, int lanes, Value* address, Value* mask) {
  Value* const value = load_stored(dtype, lanes, address, mask);
  if (dtype == DType::Bool) return CreateIsNotNull(value);
  return is_half(dtype) ? decode_half(*this, dtype, value) : value;
}

void Emitter::store(DType dtype, Value* value, Value* address, Value* mask) {
  const int lanes = lanes_of(value);
  if (is_half(dtype)) value = encode_half(*this, dtype, value);
  if (size_of(dtype) < 4) value = CreateZExtOrTrunc(value, memory_type(dtype, lanes));
  const llvm::Align alignment(static_cast<std::uint64_t>(size_of(dtype)));
  if (address->getType()->isVectorTy()) {
    CreateMaskedScatter(value, address, alignment, mask);
  } else if (mask != nullptr) {
    CreateMaskedStore(value, address, alignment, mask);
  } else {
    CreateAlignedStore(value, address, alignment);
  }
}

void Emitter::prefetch(Value* address, bool nearest) {
  // For reading, as data.
  CreateIntrinsic(llvm::Intrinsic::prefetch, {getPtrTy()},
                  {address, getInt32(0), getInt32(nearest ? 3 : 2), getInt32(1)});
}

}  // namespace warmfuse::codegen::cpu

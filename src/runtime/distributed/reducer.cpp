#include "runtime/distributed/reducer.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <map>
#include <unordered_map>
#include <utility>

#include "ir/row_set.h"
#include "jit/ranks/message.h"
#include "runtime/distributed/scatter.h"
#include "runtime/ranks/ranks.h"
#include "runtime/record/recorder.h"
#include "support/error.h"
#include "warmfuse/autograd.h"

namespace warmfuse::runtime {
namespace {

constexpr std::string_view reducer_op = "DataParallel";

// What rank 0 says of a parameter in place of its position in the order of finishing.
constexpr std::int64_t as_frozen = -1;
constexpr std::int64_t as_table = -2;
constexpr std::int64_t as_elsewhere = -3;

/// The parts of a flat buffer, with each run of one number as a single part.
class Packer {
 public:
  explicit Packer(DType dtype) : dtype_(dtype) {}

  void add(ir::Value part) {
    end_run();
    size_ += part.shape().numel();
    parts_.push_back(reshape(part, {part.shape().numel()}));
  }
  void add(double number, std::int64_t count) {
    if (count == 0) return;
    if (number != number_) end_run();
    number_ = number;
    run_ += count;
    size_ += count;
  }
  void pad_to(std::int64_t size) { add(0, size - size_); }

  ir::Value finish() {
    end_run();
    return parts_.empty() ? builder().constant(0, dtype_, {0}) : concat(parts_, 0);
  }

 private:
  void end_run() {
    if (run_ > 0) parts_.push_back(builder().constant(number_, dtype_, {std::exchange(run_, 0)}));
  }

  DType dtype_;
  std::vector<ir::Value> parts_;
  std::int64_t size_ = 0;
  double number_ = 0;
  std::int64_t run_ = 0;
};

/// The ranks compare it, so it covers every member.
ir::Label label_of(const distributed::GradientGroup& group) {
  const std::string names = fmt::format("{}", fmt::join(group.names, " "));
  return ir::intern(fmt::format("the gradients from {} on, #{:08x}", group.names.front(),
                                static_cast<std::uint32_t>(cache::hash_bytes(names).low)));
}

std::int64_t exchanged_length(const Tensor& table) {
  const TensorPtr& holder = parts_of(table).exchanged_rows;
  return holder && read_slot(holder).defined() ? read_slot(holder).size(0) : 0;
}

/// Whether another of `ranks` holds another part of the model than this rank does.
bool is_spread_within(const Tensor& parameter, const exec::ranks::Group& ranks) {
  return std::ranges::any_of(spread_of(parameter).groups, [&](int id) { return groups_overlap(id, ranks.id); });
}

/// Whether this rank has no part in training it.
bool is_left_to_others(const Tensor& parameter) {
  return spread_of(parameter).is_elsewhere() && !held_gradient(parameter).defined();
}

void copy_from_root(const NamedTensors& tensors, int group) {
  const GradMode off(false);
  const auto copy = [&](const NamedTensors::value_type& named) {
    with_recording([&] {
      const ir::attr::Ranks ranks = ranks_of(group, 0, ir::intern(named.first));
      assign(reducer_op, named.second, collective(ir::Op::FromRoot, value_of(reducer_op, named.second), ranks));
    });
  };
  for (const auto& [name, tensor] : tensors) pin(tensor);
  with_recording([&] {
    for (const auto& named : tensors) {
      if (portioned(named.second) == nullptr) copy(named);
    }
  });
  // One at a time, as each is whole meanwhile. What these ranks have divided among them has only one value.
  for (const auto& named : tensors) {
    if (portioned(named.second) != nullptr && !is_divided_among(named.second, group)) copy(named);
  }
}

}  // namespace

Reducer::Reducer(const nn::Module& model, const distributed::DataParallelOptions& options)
    : parameters_(model.named_parameters()), options_(options.coalesce) {
  end_segment("it creates a DataParallel");
  distributed::coalesce_gradients({}, options_);  // For its checks.
  if (parameters_.empty()) fail("{}: the model has no parameters", reducer_op);
  find_device();
  const exec::ranks::Group& ranks = exec::ranks::group(options.group.id());
  for (const auto& [name, parameter] : parameters_) {
    if (is_spread_within(parameter, ranks))
      fail("{}: these ranks hold different parts of \"{}\"; give it a group of ranks that hold the same", reducer_op,
           name);
    if (is_reduced(*parameter.impl())) fail("{}: \"{}\" belongs to another DataParallel", reducer_op, name);
  }

  check_sharding(parameters_, options);

  const NamedTensors buffers = model.named_buffers();
  exec::ranks::agree({.group = &ranks,
                      .signature = fmt::format("the start of a DataParallel with {} parameters and {} buffers{}",
                                               parameters_.size(), buffers.size(), describe_sharding(options))});
  group_ = exec::ranks::twin(ranks).id;
  if (ranks.size() > 1) {
    copy_from_root(parameters_, ranks.id);
    copy_from_root(buffers, ranks.id);
    if (options.broadcast_buffers) buffers_ = buffers;
    for (const auto& [name, buffer] : buffers_) spread_of(buffer).reduced = true;
  }
  lockstep_ = std::make_shared<Lockstep>(group_);
  for (const auto& [name, parameter] : parameters_) {
    if (apply_sharding(name, parameter, options)) scattered_.insert(parameter.impl().get());
    lockstep_->add(parameter);
    spread_of(parameter).reduced = true;
    GradientParts& parts = parts_of(parameter);
    make_holder(parameter, parts.in_flat);
    make_holder(parameter, parts.unsure);
    parameter.impl()->touch();  // A step that was captured before has no exchange.
  }
}

Reducer::~Reducer() {
  for (const auto& [name, buffer] : buffers_) spread_of(buffer).reduced = false;
  for (const auto& [name, parameter] : parameters_) {
    spread_of(parameter).reduced = false;
    GradientParts& parts = parts_of(parameter);
    // An update that was captured would still be divided.
    if (std::exchange(parts.divided, Divided::Nothing) != Divided::Nothing) parameter.impl()->touch();
    if (!parts.in_flat->grad.defined() && !parts.unsure->grad.defined()) parts.flat = nullptr;
  }
}

void Reducer::find_device() {
  device_ = parameters_[0].second.device();
  for (const auto& [name, parameter] : parameters_) {
    if (parameter.device() == device_) continue;
    fail("{}: \"{}\" is on {} and \"{}\" on {}; a rank's model must be on one device", reducer_op, parameters_[0].first,
         device_, name, parameter.device());
  }
}

bool Reducer::are_groups_outdated() const {
  if (std::ranges::any_of(elsewhere_, [&](std::size_t i) { return !is_left_to_others(parameters_[i].second); }))
    return true;
  for (std::size_t i = 0; i < flats_.size(); ++i) {
    const Device device = Tensor(flats_[i].buffer).device();
    for (const std::size_t member : flats_[i].members) {
      const Tensor& parameter = parameters_[member].second;
      if (parameter.dtype() != groups_[i].dtype || parameter.device() != device) return true;
    }
  }
  return false;
}

/// Those that the pass did not reach come last, as a backward would be likely to finish them.
std::vector<std::int64_t> Reducer::order_of(std::span<const GradNode* const> finished) const {
  std::unordered_map<const GradNode*, std::int64_t> last_sent;
  for (std::int64_t i = 0; i < std::ssize(finished); ++i) last_sent[finished[i]] = i;
  std::vector<std::int64_t> order;
  for (const auto& [name, parameter] : parameters_) {
    const GradNode* const node = parameter.impl()->edge.node.get();
    const auto sent = last_sent.find(node);
    const std::int64_t unreached = std::ssize(finished) + std::ssize(parameters_) - std::ssize(order);
    order.push_back(node == nullptr                ? as_frozen
                    : is_left_to_others(parameter) ? as_elsewhere
                    : accepts_rows(parameter)      ? as_table
                    : sent != last_sent.end()      ? sent->second
                                                   : unreached);
  }
  return order;
}

std::vector<std::int64_t> Reducer::agreed_order(std::span<const GradNode* const> finished) const {
  // Asking rank 0 would mean running the backward first, with whole gradients. Ranks that gather finish the sharded
  // ones in one order anyway, and the others are few.
  if (std::ranges::any_of(scattered_, [](const TensorImpl* each) { return each->storage->portioned != nullptr; })) {
    std::vector<const GradNode*> of_gathered;
    std::ranges::copy_if(finished, std::back_inserter(of_gathered), [&](const GradNode* node) {
      const TensorPtr leaf = node->leaf()->lock();
      return scattered_.contains(leaf.get()) && leaf->storage->portioned;
    });
    return order_of(of_gathered);
  }
  // This waits for the other ranks, which may be waiting for what is pending here. A capture has no such difference.
  if (recording().watcher == nullptr && has_exchange(builder().program)) end_segment("");
  std::vector<std::int64_t> order = order_of(finished);
  const std::string signature =
      fmt::format("the first exchange of gradients (mode {}, limits {} and {})", static_cast<int>(options_.mode),
                  options_.size_limit, options_.count_limit.value_or(0));
  exec::ranks::exchange_bytes({.group = &ranks(), .op = ir::Op::FromRoot, .signature = signature},
                              std::as_writable_bytes(std::span(order)));
  return order;
}

void Reducer::fix_groups(std::span<const GradNode* const> finished) {
  find_device();
  const exec::ranks::Group& ranks = exec::ranks::group(group_);
  const std::vector<std::int64_t> order = agreed_order(finished);
  flats_.clear();
  frozen_.clear();
  tables_.clear();
  elsewhere_.clear();
  std::vector<std::size_t> dense;
  std::unordered_map<std::string_view, std::size_t> position_of;
  for (std::size_t i = 0; i < order.size(); ++i) {
    const std::int64_t place = order[i];
    (place == as_frozen      ? frozen_
     : place == as_table     ? tables_
     : place == as_elsewhere ? elsewhere_
                             : dense)
        .push_back(i);
    position_of[parameters_[i].first] = i;
  }
  std::ranges::sort(dense, {}, [&](std::size_t i) { return order[i]; });
  NamedTensors ordered;
  for (const std::size_t i : dense) {
    const auto& [name, parameter] = parameters_[i];
    // A sharded gradient has only its flag in a buffer.
    const bool is_scattered = scattered_.contains(parameter.impl().get());
    ordered.emplace_back(name, is_scattered ? make_tensor(Array::allocate(parameter.dtype(), {0})) : parameter);
  }
  groups_ = distributed::coalesce_gradients(ordered, options_);

  for (const distributed::GradientGroup& group : groups_) {
    // A flag for each member follows the members.
    const std::int64_t size = group.bytes / size_of(group.dtype) + (ranks.size() > 1 ? std::ssize(group.names) : 0);
    Flat& flat = flats_.emplace_back(Flat{.buffer = make_tensor(Array::allocate(group.dtype, {size}, device_)).impl(),
                                          .members = {},
                                          .label = label_of(group)});
    flat.buffer->storage->array.buffer->zero();
    flat.buffer->storage->pinned = true;
    for (const std::string& name : group.names) flat.members.push_back(position_of.at(name));
  }
  fixed_ = true;
}

bool Reducer::joins(const BackwardOptions& options) const {
  if (watched_pauses_.get() != 0) return false;
  if (options.create_graph)
    fail("{}: gradients with a history cannot be exchanged; use grad(), or no_sync()", options.op);
  return true;
}

/// Ranks that gather the same parameters go through the same backward, so none has to wait for its end.
bool Reducer::takes(const Tensor& leaf, const Tensor& grad) {
  if (portioned(leaf) == nullptr || !scattered_.contains(leaf.impl().get())) return false;
  scatter_gradient(leaf, grad.to(leaf.dtype()), group_);
  return true;
}

void Reducer::after_pass(std::span<const GradNode* const> finished) {
  if (!fixed_ || are_groups_outdated()) fix_groups(finished);
  const int ranks = exec::ranks::group(group_).size();
  for (const std::size_t i : frozen_) {
    if (ranks > 1 && parameters_[i].second.requires_grad()) {
      fail("{}: \"{}\" was frozen when the groups were fixed; make a new DataParallel after thawing it", reducer_op,
           parameters_[i].first);
    }
  }
  {
    const Tensor marker = tensor_of(builder().constant(true, DType::Bool, {}), device_);
    for (std::size_t i = 0; i < flats_.size(); ++i)
      with_recording([&] { exchange_group(flats_[i], groups_[i], marker); });
  }
  exchange_buffers();
  if (ranks > 1 && !tables_.empty()) exchange_rows();
}

/// Those of one dtype and device travel together.
void Reducer::exchange_buffers() const {
  std::map<std::pair<Device, DType>, Tensors> kinds;
  for (const auto& [name, buffer] : buffers_) kinds[{buffer.device(), buffer.dtype()}].push_back(buffer);
  for (const auto& kind : kinds) {
    with_recording([&] {
      Packer packer(kind.first.second);
      for (const Tensor& buffer : kind.second) packer.add(detach(value_of(reducer_op, buffer)));
      const ir::Value all = early_exchange(ir::Op::FromRoot, packer.finish(), group_, ir::intern("the buffers"));
      std::int64_t start = 0;
      for (const Tensor& buffer : kind.second) {
        if (buffer.is_leaf()) assign(reducer_op, buffer, reshape(slice(all, 0, start, buffer.numel()), buffer.shape()));
        start += buffer.numel();
      }
    });
  }
}

void Reducer::exchange_group(const Flat& flat, const distributed::GradientGroup& group, const Tensor& marker) const {
  const int ranks = exec::ranks::group(group_).size();
  const std::int64_t size = size_of(group.dtype);
  std::vector<HeldGradient> held;
  held.reserve(flat.members.size());
  std::vector<bool> is_kept;
  Packer packer(group.dtype);
  for (std::size_t i = 0; i < flat.members.size(); ++i) {
    const Tensor& parameter = parameters_[flat.members[i]].second;
    is_kept.push_back(may_be_kept(parameter.impl()));
    const HeldGradient& own = held.emplace_back(held_gradient(parameter));
    if (scattered_.contains(parameter.impl().get())) {
      // Of a whole parameter, another rank may have a gradient where this one has none.
      if (own.dense.defined() || portioned(parameter) == nullptr) scatter_gradient(parameter, own.dense, group_);
      write_slot(parameter.impl(), {});
      continue;
    }
    if (!own.defined()) continue;
    packer.pad_to(group.offsets[i] / size);
    // An earlier DataParallel may have left a portion.
    const Tensor dense = own.rows.defined() ? densify(own.rows, parameter) : whole_gradient(own, parameter);
    packer.add(share_of_mean(value_of(reducer_op, dense), ranks));
  }
  packer.pad_to(group.bytes / size);
  for (std::size_t i = 0; ranks > 1 && i < held.size(); ++i) {
    if (held[i].used.defined()) {
      packer.add(cast(value_of(reducer_op, held[i].used), group.dtype));
    } else {
      packer.add(held[i].defined() ? 1 : 0, 1);
    }
  }
  const ir::Value packed = packer.finish();
  assign(reducer_op, Tensor(flat.buffer),
         ranks == 1 ? packed : early_exchange(ir::Op::AllReduce, packed, group_, flat.label));

  for (std::size_t i = 0; i < flat.members.size(); ++i) {
    // One rank's buffer has no flags, so what an earlier DataParallel has left in doubt stays where it is.
    if (ranks == 1 && held[i].used.defined()) continue;
    const Tensor& parameter = parameters_[flat.members[i]].second;
    GradientParts& parts = parts_of(parameter);
    parts.flat = flat.buffer;
    parts.offset = group.offsets[i] / size;
    parts.flag = group.bytes / size + static_cast<std::int64_t>(i);
    if (scattered_.contains(parameter.impl().get())) {
      if (portioned(parameter) != nullptr) continue;
    } else if (is_kept[i]) {
      refill_from_flat(parameter, held[i].dense);
    } else {
      parameter.set_grad({});
      if (ranks > 1 || held[i].defined()) write_slot(parts.in_flat, marker);
    }
    if (ranks > 1 && (!held[i].defined() || held[i].used.defined())) write_slot(parts.unsure, marker);
  }
}

/// Each rank gathers the new entries of all row sets, filled up to the longest. Their lengths are shapes, so they have
/// to be read first.
void Reducer::exchange_rows() const {
  end_segment("the ranks exchange the sizes of sparse gradients");
  const std::int64_t ranks = exec::ranks::group(group_).size();
  constexpr std::int64_t absent = -1;
  std::vector<std::int64_t> own_lengths;
  for (const std::size_t i : tables_) {
    const HeldGradient held = held_gradient(parameters_[i].second);
    if (held.dense.defined())
      fail("{}: \"{}\" is sparse but has a dense gradient too; leave `sparse` off", reducer_op, parameters_[i].first);
    own_lengths.push_back(held.rows.defined() ? held.rows.size(0) - exchanged_length(parameters_[i].second) : absent);
  }
  const DeviceScope on_cpu(Device::cpu());
  const std::vector<std::int64_t> lengths =
      record([&] {
        return tensor_of(early_exchange(ir::Op::AllGather, value_of(reducer_op, tensor(own_lengths)), group_,
                                        ir::intern("the sizes of sparse gradients")));
      }).to_vector<std::int64_t>();

  for (std::size_t i = 0; i < tables_.size(); ++i) {
    std::int64_t longest = absent;
    for (std::size_t at = i; at < lengths.size(); at += tables_.size()) longest = std::max(longest, lengths[at]);
    if (longest == absent) continue;
    const Tensor& table = parameters_[tables_[i]].second;
    const DType dtype = ir::row_set_dtype(table.dtype(), table.size(0));
    with_recording([&] {
      std::vector<ir::Value> parts;
      std::vector<ir::Value> joined;
      if (own_lengths[i] != absent) {
        const ir::Value rows = value_of(reducer_op, held_gradient(table).rows);
        const std::int64_t exchanged = exchanged_length(table);
        if (exchanged > 0) joined.push_back(slice(rows, 0, 0, exchanged));
        const ir::RowEntries entries = entries_of(slice(rows, 0, exchanged, own_lengths[i]));
        parts.push_back(row_set(entries.ids, share_of_mean(entries.values, static_cast<int>(ranks)), dtype));
      }
      const std::int64_t missing = longest - std::max<std::int64_t>(own_lengths[i], 0);
      parts.push_back(builder().constant(-1, dtype, ir::row_set_shape(missing, table.size(1))));
      joined.push_back(early_exchange(ir::Op::AllGather, concat(parts, 0), group_,
                                      ir::intern("the rows of " + parameters_[tables_[i]].first)));
      const Tensor result = tensor_of(concat(joined, 0), device_);
      for (TensorPtr* const holder : {&parts_of(table).rows, &parts_of(table).exchanged_rows}) {
        make_holder(table, *holder);
        write_slot(*holder, result);
      }
    });
  }
}

}  // namespace warmfuse::runtime

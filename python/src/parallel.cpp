// Data, sharded, tensor and pipeline parallelism.

#include "parallel.h"

#include <atomic>

#include "jit/ranks/group.h"
#include "members.h"
#include "runtime/distributed/split_linear.h"
#include "runtime/gradient/gradient.h"
#include "runtime/ranks/sharding.h"
#include "spelling.h"
#include "support/settings.h"
#include "warmfuse/distributed.h"
#include "young_garbage.h"

namespace warmfuse::python {

template <>
struct Spelling<distributed::Grouping> {
  using enum distributed::Grouping;
  static constexpr std::string_view option = "grouping";
  static constexpr std::array names = {std::pair("by_size", BySize), std::pair("per_layer", PerLayer),
                                       std::pair("single", Single)};
};

template <>
struct Spelling<distributed::Sharding> {
  using enum distributed::Sharding;
  static constexpr std::string_view option = "sharding";
  static constexpr std::array names = {std::pair("none", None), std::pair("optimizer_state", OptimizerState),
                                       std::pair("gradients", Gradients), std::pair("parameters", Parameters)};
};

template <>
struct Spelling<distributed::Schedule> {
  using enum distributed::Schedule;
  static constexpr std::string_view option = "schedule";
  static constexpr std::array names = {std::pair("f_then_b", FThenB), std::pair("1f1b", OneFOneB),
                                       std::pair("interleaved", Interleaved)};
};

namespace {

constinit std::atomic<bool> has_joined_job = false;

/// It is handed its loss function with each run, so that Python's collector sees who owns that.
class BoundPipeline {
 public:
  explicit BoundPipeline(const distributed::PipelineOptions& options)
      : pipeline([this](const Tensors& micro_batch) { return call_loss(micro_batch); }, options) {}

  Tensor run(nb::handle loss, const Tensors& batch) {
    loss_ = loss;
    const Unlocked unlocked;
    return pipeline.run(batch);
  }

  distributed::Pipeline pipeline;

 private:
  Tensor call_loss(const Tensors& micro_batch) const {
    const Locked locked;
    const YoungGarbage garbage;
    Tensor loss = [&] {
      const nb::object result = call_python(loss_, nb::tuple(nb::cast(micro_batch)));
      if (nb::isinstance<Tensor>(result)) return nb::cast<const Tensor&>(result);
      PyErr_Format(PyExc_TypeError, "Pipeline: the loss is a %s, and must be a tensor", nb::inst_name(result).c_str());
      throw nb::python_error();
    }();
    YoungGarbage::collect();
    return loss;
  }

  nb::handle loss_;
};

void bind_data_parallel(nb::module_& collective) {
  using namespace distributed;
  using Open = OpenScope<DataParallel>;
  using Pause = OpenScope<DataParallel::NoSync>;
  nb::class_<Pause>(collective, "_NoSync").def("close", &Pause::close, waits);
  nb::class_<Open>(collective, "_DataParallel")
      .def(
          "__init__",
          [](Open* self, const Members& model, const ProcessGroup& group, std::string_view grouping,
             std::int64_t size_limit, std::optional<std::int64_t> count_limit, bool broadcast_buffers,
             std::string_view sharding, std::int64_t min_sharded_elements) {
            new (self) Open(model, DataParallelOptions{.group = group,
                                                       .coalesce = {.mode = named<Grouping>("DataParallel", grouping),
                                                                    .size_limit = size_limit,
                                                                    .count_limit = count_limit},
                                                       .broadcast_buffers = broadcast_buffers,
                                                       .sharding = named<Sharding>("DataParallel", sharding),
                                                       .min_sharded_elements = min_sharded_elements});
          },
          "model"_a, "group"_a, "grouping"_a, "size_limit"_a, "count_limit"_a.none(), "broadcast_buffers"_a,
          "sharding"_a, "min_sharded_elements"_a, waits)
      .def(
          "no_sync",
          [](const Open& self) {
            if (self.scope == nullptr) fail("no_sync: this DataParallel is closed");
            return Pause(*self.scope);
          },
          waits)
      .def("close", &Open::close, waits);

  collective.attr("_MIN_SHARDED_ELEMENTS") = default_min_sharded_elements;
  collective.attr("_SIZE_LIMIT") = CoalesceOptions().size_limit;
  nb::class_<OpenScope<ShardScope>>(collective, "_ShardScope")
      .def(nb::init<const ProcessGroup&, std::int64_t>())
      .def("close", &OpenScope<ShardScope>::close);
  collective.def("_shard_in_scope", [](const Tensor& parameter) {
    if (runtime::scoped_shard_rule().group == 0) return;
    const Unlocked unlocked;
    shard_in_scope(parameter);
  });
  // A sparse table must be known as one before it would be sharded.
  collective.def("_inherit_sparsity", [](const Tensor& parameter, const Tensor& from) {
    if (runtime::accepts_rows(from)) runtime::accept_rows(parameter);
  });
  collective.def("_unshard", [](const Members& model) { unshard(model); }, waits);
  collective.def("local_rows", &local_rows, "tensor"_a, waits,
                 "A view of the rows of a sharded tensor that this rank holds. Of any other tensor, all.");
}

void bind_tensor_parallel(nb::module_& collective) {
  using namespace distributed;
  collective.def("_check_splits", &check_splits);
  collective.def("_share_of", &share_of, waits);
  collective.def(
      "_column_parallel_linear",
      [](const Tensor& x, const Tensor& weight, const MaybeTensor& bias, const ProcessGroup& group, bool gathers) {
        return column_parallel_linear(x, weight, or_undefined(bias), group, gathers);
      },
      "input"_a, "weight"_a, "bias"_a.none(), "group"_a, "gather_output"_a, waits);
  collective.def(
      "_row_parallel_linear",
      [](const Tensor& x, const Tensor& weight, const MaybeTensor& bias, const ProcessGroup& group) {
        return row_parallel_linear(x, weight, or_undefined(bias), group);
      },
      "input"_a, "weight"_a, "bias"_a.none(), "group"_a, waits);
}

void bind_pipeline(nb::module_& collective) {
  using namespace distributed;
  nb::class_<OpenScope<ChunkScope>>(collective, "_ChunkScope")
      .def(nb::init<int>())
      .def("close", &OpenScope<ChunkScope>::close);
  nb::class_<BoundPipeline>(collective, "_Pipeline")
      .def(
          "__init__",
          [](BoundPipeline* self, std::string_view schedule, int micro_batches, int chunks_per_stage,
             const ProcessGroup& group, const std::vector<std::string>& disable_passes) {
            new (self) BoundPipeline({.schedule = named<Schedule>("Pipeline", schedule),
                                      .micro_batches = micro_batches,
                                      .chunks_per_stage = chunks_per_stage,
                                      .group = group,
                                      .disable_passes = disable_passes});
          },
          waits)
      .def("run", &BoundPipeline::run)
      .def(
          "share_parameters", [](const BoundPipeline& self) { self.pipeline.share_parameters(); }, waits)
      .def("stats", [](const BoundPipeline& self) { return self.pipeline.stats(); }, waits);
}

}  // namespace

ProcessGroup group_or_job(const std::optional<ProcessGroup>& group) {
  if (group) return *group;
  const ProcessGroup job;
  has_joined_job = job.size() > 1;
  return job;
}

void bind_parallelism(nb::module_& collective) {
  bind_data_parallel(collective);
  bind_tensor_parallel(collective);
  bind_pipeline(collective);
  collective.def("local_rank", &distributed::local_rank,
                 "This process's number among the job's ranks on its host, by which it can choose a GPU.");
  collective.def("_is_launched", [] { return settings().ranks > 1; });
  collective.def("_has_joined_job", [] { return has_joined_job.load(); });
  collective.def("_end_job", [](std::string_view reason) { exec::ranks::end_job(reason); });
}

}  // namespace warmfuse::python

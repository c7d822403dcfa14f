#include "parallel.h"
#include "warmfuse/distributed/tensor_parallel.h"

namespace warmfuse::python {

void bind_collectives(nb::module_& collective) {
  using Group = std::optional<ProcessGroup>;
  nb::class_<ProcessGroup>(collective, "ProcessGroup", "Some of a job's processes; at first, all that mpirun started.")
      .def(
          "__init__", [](ProcessGroup* self) { new (self) ProcessGroup(group_or_job({})); }, waits)
      .def("rank", &ProcessGroup::rank)
      .def("size", &ProcessGroup::size)
      .def("split", &ProcessGroup::split, "color"_a, "key"_a = nb::none(), waits)
      .def("barrier", &ProcessGroup::barrier, waits);
  nb::enum_<ReduceOp>(collective, "ReduceOp")
      .value("SUM", ReduceOp::Sum)
      .value("AVG", ReduceOp::Avg)
      .value("MAX", ReduceOp::Max)
      .value("MIN", ReduceOp::Min);

  collective.def(
      "replicate", [](const Tensor& tensor, const Group& group) { return replicate(tensor, group_or_job(group)); },
      "tensor"_a, "group"_a = nb::none(), waits);
  collective.def(
      "all_reduce",
      [](const Tensor& tensor, ReduceOp op, const Group& group) { return all_reduce(tensor, op, group_or_job(group)); },
      "tensor"_a, "op"_a = ReduceOp::Sum, "group"_a = nb::none(), waits);
  for (const auto& [name, exchange] :
       {std::pair("all_gather", &all_gather), std::pair("reduce_scatter", &reduce_scatter)}) {
    collective.def(
        name,
        [exchange](const Tensor& tensor, std::int64_t dim, const Group& group) {
          return exchange(tensor, dim, group_or_job(group));
        },
        "tensor"_a, "dim"_a = 0, "group"_a = nb::none(), waits);
  }
  collective.def(
      "mark_sharded",
      [](const Tensor& parameter, const Group& group, std::int64_t dim) {
        distributed::mark_sharded(parameter, group_or_job(group), dim);
      },
      "parameter"_a, "group"_a = nb::none(), "dim"_a = 0, waits,
      "Says that the ranks hold consecutive parts along `dim`, so that checkpoints and clipping see the whole.");
  const auto with_peer = [](decltype(&broadcast) exchange) {
    return
        [=](const Tensor& tensor, int peer, const Group& group) { return exchange(tensor, peer, group_or_job(group)); };
  };
  collective.def("broadcast", with_peer(broadcast), "tensor"_a, "src"_a, "group"_a = nb::none(), waits);
  collective.def("send", with_peer(send), "tensor"_a, "dst"_a, "group"_a = nb::none(), waits);
  collective.def("recv", with_peer(recv), "like"_a, "src"_a, "group"_a = nb::none(), waits);
  bind_parallelism(collective);
}

}  // namespace warmfuse::python

#include "passes/cut_jobs.h"

#include <algorithm>
#include <unordered_map>
#include <utility>

#include "ir/layout.h"

namespace warmfuse::passes {
namespace {

using namespace ir;

class Cutter {
 public:
  Cutter(const Program& program, int chunks)
      : program_(program),
        jobs_(2 * static_cast<std::size_t>(chunks)),
        local_ids_(jobs_.size()),
        bases_(program.size()),
        job_of_(program.size(), no_job),
        is_output_(program.size()) {}

  std::vector<Job> run() {
    for (Id id = 0; id < program_.size(); ++id) choose_job(id);
    for (Id id = 0; id < program_.size(); ++id) {
      if (job_of_[id] != no_job) copy_into(job_of_[id], id);
    }
    for (const Id output : program_.outputs) {
      const int job = job_of_[bases_[output]];
      make_output(job == no_job ? static_cast<int>(jobs_.size()) - 1 : job, output);
    }
    for (Job& job : jobs_) job.program.optimised = true;
    return std::move(jobs_);
  }

 private:
  static constexpr int no_job = -1;

  void choose_job(Id id) {
    const Node& node = program_[id];
    bases_[id] = kind(node.op) == OpKind::View ? bases_[node.inputs[0]] : id;
    if (kind(node.op) == OpKind::View || kind(node.op) == OpKind::Source) return;
    if (has(node.op, FurtherResult) || node.op == Op::Await) {
      job_of_[id] = job_of_[node.inputs[0]];
      return;
    }
    int job =
        node.origin.role == Role::Forward ? node.origin.chunk : static_cast<int>(jobs_.size()) - 1 - node.origin.chunk;
    for (const Id input : node.inputs) job = std::max(job, job_of_[bases_[input]]);
    job_of_[id] = job;
    for (const Id part : placed_operands(node)) job_of_[bases_[part]] = job;
  }

  Id append(int job, Id id, Node node) {
    node.tracked = false;
    jobs_[job].program.nodes.push_back(std::move(node));
    return local_ids_[job][id] = jobs_[job].program.size() - 1;
  }

  Id copy_into(int job, Id id) {
    Node node = program_[id];
    for (Id& input : node.inputs) input = value_in(job, input);
    return append(job, id, std::move(node));
  }

  Id value_in(int job, Id id) {
    if (const auto known = local_ids_[job].find(id); known != local_ids_[job].end()) return known->second;
    const Node& node = program_[id];
    if (kind(node.op) == OpKind::View || is_virtual(node)) return copy_into(job, id);
    jobs_[job].inputs.push_back(id);
    if (node.op == Op::Input) return append(job, id, node);
    make_output(job_of_[id], id);
    return append(
        job, id,
        {.op = Op::Input, .dtype = node.dtype, .shape = node.shape, .attrs = attr::Strides{dense_strides(node.shape)}});
  }

  void make_output(int job, Id id) {
    if (std::exchange(is_output_[id], true)) return;
    const Id local = value_in(job, id);
    jobs_[job].program.outputs.push_back(local);
    jobs_[job].outputs.push_back(id);
  }

  const Program& program_;
  std::vector<Job> jobs_;
  std::vector<std::unordered_map<Id, Id>> local_ids_;
  PerNode<Id> bases_;
  PerNode<int> job_of_;
  PerNode<bool> is_output_;
};

}  // namespace

Program assign_chunks(Program program) {
  const auto chunk = [&](Id id) -> std::int16_t& { return program.nodes[static_cast<std::size_t>(id)].origin.chunk; };
  for (Id id = 0; id < program.size(); ++id) {
    if (kind(program[id].op) == OpKind::Source) chunk(id) = no_chunk;
    for (const Id input : program[id].inputs) chunk(id) = std::max(chunk(id), chunk(input));
  }
  PerNode<std::int16_t> first_user(program.size(), no_chunk);
  for (Id id = program.size() - 1; id >= 0; --id) {
    if (chunk(id) == no_chunk) chunk(id) = std::max<std::int16_t>(first_user[id], 0);
    for (const Id input : program[id].inputs)
      first_user[input] = first_user[input] == no_chunk ? chunk(id) : std::min(first_user[input], chunk(id));
  }
  return program;
}

std::vector<Job> cut_jobs(const Program& optimised, int chunks) { return Cutter(optimised, chunks).run(); }

}  // namespace warmfuse::passes

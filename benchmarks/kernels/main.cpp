// Times single kernels, dispatch and compilation. Beside each time stands its best case as a share of its limit.

#include <benchmark/benchmark.h>
#include <dlfcn.h>
#include <warmfuse/warmfuse.h>

#include <array>
#include <cstdlib>
#include <string>
#include <vector>

#include "jit/cpu/thread_pool.h"
#include "machine.h"

namespace benchmarks {
namespace {

namespace wf = warmfuse;
using benchmark::State;
using wf::Tensor;
using Map = Tensor (*)(const Tensor&);

/// Runs Google Benchmark's loop, and returns the best time.
double time_calls(State& state, const std::function<void()>& call) {
  call();
  while (state.KeepRunning()) call();
  return best_seconds(call);
}

template <class Body>
void add(const std::string& name, const Body& body) {
  // NOLINTNEXTLINE(clang-analyzer-cplusplus.NewDeleteLeaks): the registry owns it.
  benchmark::RegisterBenchmark(name.c_str(), body)->UseRealTime()->Unit(benchmark::kMicrosecond);
}

using Sgemm = void (*)(int, int, int, int, int, int, float, const float*, int, const float*, int, float, float*, int);

/// Null if OpenBLAS is not installed.
Sgemm openblas() {
  static const Sgemm function = []() -> Sgemm {
    setenv("OPENBLAS_NUM_THREADS", std::to_string(wf::exec::cpu::thread_count()).c_str(), 1);
    setenv("OPENBLAS_THREAD_TIMEOUT", "20", 1);  // Its threads then stop spinning before ours are timed.
    void* const library = dlopen("libopenblas.so.0", RTLD_NOW);
    return library == nullptr ? nullptr : reinterpret_cast<Sgemm>(dlsym(library, "cblas_sgemm"));
  }();
  return function;
}

struct Product {
  int rows;
  int columns;
  int depth;
  bool a_transposed = false;
  bool b_transposed = false;

  double flops() const { return 2.0 * rows * columns * depth; }

  void operator()(State& state) const {
    const Tensor a = a_transposed ? wf::randn({depth, rows}).transpose(0, 1) : wf::randn({rows, depth});
    const Tensor b = b_transposed ? wf::randn({columns, depth}).transpose(0, 1) : wf::randn({depth, columns});
    const double seconds = time_calls(state, [&] { wf::matmul(a, b); });
    state.counters["GFLOP/s"] = flops() / seconds / 1e9;
    state.counters["of_peak"] = flops() / seconds / fma_peak();
    if (openblas() != nullptr) state.counters["over_OpenBLAS"] = openblas_seconds() / seconds;
  }

  double openblas_seconds() const {
    constexpr int row_major = 101;
    const auto form = [](bool transposed) { return transposed ? 112 : 111; };
    const std::vector<float> a(static_cast<std::size_t>(rows) * depth, 1);
    const std::vector<float> b(static_cast<std::size_t>(depth) * columns, 1);
    std::vector<float> c(static_cast<std::size_t>(rows) * columns);
    return best_seconds([&] {
      openblas()(row_major, form(a_transposed), form(b_transposed), rows, columns, depth, 1, a.data(),
                 a_transposed ? rows : depth, b.data(), b_transposed ? depth : columns, 0, c.data(), columns);
    });
  }
};

void add_matmuls() {
  add("peak", [](State& state) {
    double best = 0;
    while (state.KeepRunning()) best = std::max(best, fma_peak());
    state.counters["GFLOP/s"] = best / 1e9;
  });
  constexpr auto products = std::to_array<Product>({{64, 64, 64},
                                                    {256, 256, 256},
                                                    {1024, 1024, 1024},
                                                    {1, 1024, 1024},
                                                    {16, 2048, 512},
                                                    {4096, 16, 256},
                                                    {64, 64, 8192},
                                                    {197, 333, 201},
                                                    {1001, 777, 1023}});
  for (Product product : products) {
    for (const std::string form : {"NN", "NT", "TN", "TT"}) {
      product.a_transposed = form[0] == 'T';
      product.b_transposed = form[1] == 'T';
      add("matmul/" + std::to_string(product.rows) + "x" + std::to_string(product.columns) + "x" +
              std::to_string(product.depth) + "/" + form,
          product);
    }
  }
}

/// The limit of a kernel that reads one tensor and writes another is a copy.
void add_map(const std::string& name, Map function, std::int64_t rows, std::int64_t columns) {
  add(name + "/" + std::to_string(rows) + "x" + std::to_string(columns), [=](State& state) {
    const Tensor x = wf::rand({rows, columns}) + 0.5;
    const double seconds = time_calls(state, [&] { function(x); });
    state.counters["ns/element"] = seconds * 1e9 / static_cast<double>(x.numel());
    state.counters["of_copy"] = copy_seconds(x.numel() * 4) / seconds;
  });
}

using Named = std::pair<const char*, Map>;

constexpr auto row_kernels = std::to_array<Named>({
    {"softmax", [](const Tensor& x) { return wf::softmax(x, -1); }},
    {"log_softmax", [](const Tensor& x) { return wf::log_softmax(x, -1); }},
    {"layer_norm", [](const Tensor& x) { return wf::layer_norm(x, {x.size(-1)}); }},
});

void add_loops() {
  for (const auto& [name, function] : row_kernels) {
    for (const auto& [rows, columns] : {std::pair(2048, 64), {128, 1000}, {4096, 1024}})
      add_map(std::string("rows/") + name, function, rows, columns);
  }
  constexpr auto maths = std::to_array<Named>({
      {"exp", wf::exp},
      {"log", wf::log},
      {"sin", wf::sin},
      {"sqrt", wf::sqrt},
      {"tanh", wf::tanh},
      {"sigmoid", wf::sigmoid},
      {"erf", wf::erf},
      {"gelu", [](const Tensor& x) { return wf::gelu(x); }},
      {"dropout", [](const Tensor& x) { return wf::dropout(x, 0.1); }},
  });
  for (const auto& [name, function] : maths) add_map(std::string("maths/") + name, function, 128, 1024);
}

/// A whole call on one element, which is all overhead, against a budget of a microsecond.
template <class Make>
void add_dispatch(const std::string& name, const Make& make) {
  add("dispatch/" + name, [=](State& state) {
    constexpr int batch = 1000;  // The clock takes a twentieth of a call.
    const Tensor x = wf::ones({1});
    const Tensor y = wf::ones({1});
    const auto function = make();
    function(x, y);
    while (state.KeepRunning()) function(x, y);
    state.counters["of_budget"] = 1e6 / batch * best_seconds([&] {
                                    for (int i = 0; i < batch; ++i) function(x, y);
                                  });
  });
}

void add_dispatches() {
  const auto sum = [](const Tensor& x, const Tensor& y) { return x + y; };
  add_dispatch("eager", [=] { return sum; });
  add_dispatch("capture_always", [=] { return wf::jit(sum); });
  add_dispatch("capture_once", [=] { return wf::jit(sum, {.capture = wf::Capture::Once}); });
}

/// A call with nothing cached. The limit is that many of the smallest kernel.
void add_compile(const std::string& name, Map function) {
  add("compile/" + name, [=](State& state) {
    const Tensor x = wf::rand({96, 96});
    std::int64_t kernels = 0;
    const auto cold = [&](Map op) {
      wf::clear_core_cache();
      kernels = -wf::stats().kernels_compiled;
      op(x);
      kernels += wf::stats().kernels_compiled;
    };
    const double least = best_seconds([&] { cold([](const Tensor& t) { return -t; }); });
    const double seconds = time_calls(state, [&] { cold(function); });
    state.counters["kernels"] = static_cast<double>(kernels);
    state.counters["of_smallest"] = least * static_cast<double>(kernels) / seconds;
  });
}

void add_compiles() {
  add_compile("gelu", [](const Tensor& x) { return wf::gelu(x); });
  for (const auto& [name, function] : row_kernels) add_compile(name, function);
  add_compile("matmul", [](const Tensor& x) { return wf::matmul(x, x); });
}

}  // namespace
}  // namespace benchmarks

int main(int argc, char** argv) {
  setenv("WARMFUSE_DISK_CACHE_MB", "0", 1);
  warmfuse::manual_seed(0);
  benchmark::Initialize(&argc, argv);
  if (benchmark::ReportUnrecognizedArguments(argc, argv)) return 1;
  benchmarks::add_matmuls();
  benchmarks::add_loops();
  benchmarks::add_dispatches();
  benchmarks::add_compiles();
  benchmark::RunSpecifiedBenchmarks();
  benchmark::Shutdown();
}

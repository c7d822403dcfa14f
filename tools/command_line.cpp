// The warmfuse command: its arguments.

#include <CLI/CLI.hpp>
#include <cstdio>
#include <cstdlib>
#include <iostream>

#include "support/text.h"
#include "tools/commands.h"
#include "warmfuse/placement.h"
#include "warmfuse/version.h"

namespace warmfuse::tools {
namespace {

/// Unlike CLI::Range, this refuses NaN.
CLI::Validator amount() {
  const auto check = [](const std::string& text) -> std::string {
    double value = 0;
    const bool valid = CLI::detail::lexical_cast(text, value) && value >= 0 && value <= 1e9;
    return valid ? "" : "expected a number from 0 to 1e9, got '" + text + "'";
  };
  return {check, ""};
}

void add_table_options(CLI::App& command, std::size_t& top, double& from, ModuleOptions& modules) {
  command.add_option("--top", top, "Rows per table; 0 for all")->check(amount())->capture_default_str();
  command.add_option("--from", from, "Leave out the first seconds, such as a warm-up")->check(amount());
  command.add_option("--depth", modules.depth, "Cut module paths to this many parts")->check(amount());
  command.add_flag("--merge-layers", modules.merge_layers, "Count blocks.0, blocks.1, ... as blocks.*");
}

int run(CLI::App& app, int argc, const char* const* argv) {
  int status = EXIT_SUCCESS;
  app.set_version_flag("--version", "warmfuse " + std::string(version()));
  app.require_subcommand(0, 1);
  app.add_subcommand("info", "Describe the processor, the GPUs, the versions and the cache")->callback(info);

  std::optional<std::string> device;
  app.add_subcommand("selftest",
                     "Check this machine's results against a slow interpreter; the status is 1 if any differ")
      ->callback([&] { status = selftest(device ? Device(*device) : default_device()) ? EXIT_SUCCESS : EXIT_FAILURE; })
      ->add_option("--device", device, "cpu, cuda or cuda:N, in place of WARMFUSE_DEVICE")
      ->type_name("DEVICE");

  CLI::App* const cache = app.add_subcommand("cache", "Look after the disk cache of compiled kernels");
  cache->require_subcommand(0, 1);
  std::filesystem::path folder;
  const auto add_action = [&](const char* name, const char* description, std::function<void()> action) {
    CLI::App* const command = cache->add_subcommand(name, description)->callback(std::move(action));
    command->add_option("--dir", folder, "The cache's folder, if not the usual one")->type_name("FOLDER");
    return command;
  };
  add_action("stats", "Print its size and age", [&] { cache_stats(folder); });
  add_action("list", "Print its entries, the most recently used first", [&] { cache_list(folder); });
  bool remove = false;
  add_action("verify", "Check each entry; the status is 1 if any would not be loaded", [&] {
    status = cache_verify(folder, remove) ? EXIT_SUCCESS : EXIT_FAILURE;
  })->add_flag("--remove", remove, "Delete those");
  std::optional<double> megabytes;
  std::optional<double> days;
  CLI::App* const prune = add_action("prune", "Delete the least recently used entries until the rest fit the limit",
                                     [&] { cache_prune(folder, megabytes, days); });
  prune->add_option("--max-mb", megabytes, "The limit, in place of WARMFUSE_DISK_CACHE_MB")->check(amount());
  prune->add_option("--max-days", days, "Also delete entries unused for this long")->check(amount());
  add_action("clear", "Delete all entries, and no other file", [&] { cache_clear(folder); });

  ProfileOptions options;
  CLI::App* const report = app.add_subcommand("profile", "Say where a trace's time went, and why calls missed");
  report->callback([&] { profile(options); });
  report->add_option("TRACE", options.traces, "From WARMFUSE_TRACE or wf::Profiler, one per rank; - is standard input")
      ->required();
  report->add_option("--html", options.html, "Also write a page with a timeline and charts")->type_name("FILE");
  add_table_options(*report, options.top, options.from, options.report.modules);
  report->add_flag("--by-shape", options.report.by_shape, "Give a kernel a row for each shape");
  report->add_option("--peak-gflops", options.report.peak_gflops, "The roofline's roof, if not the best rate seen")
      ->check(amount());
  report->add_option("--peak-gbps", options.report.peak_gbps, "Its slope, likewise")->check(amount());

  DiffOptions pair;
  CLI::App* const compare = app.add_subcommand("diff", "Say where a step's time differs between two traces");
  compare->callback([&] { diff(pair); });
  compare->add_option("A", pair.traces[0], "The trace from before a change")->required();
  compare->add_option("B", pair.traces[1], "The trace from after it")->required();
  compare->add_option("--per", pair.per, "The function or span that is a step, if not the slowest function")
      ->type_name("NAME");
  add_table_options(*compare, pair.top, pair.from, pair.modules);

  app.parse(argc, argv);
  if (app.get_subcommands().empty() || (cache->parsed() && cache->get_subcommands().empty())) {
    std::cerr << app.help();
    return EXIT_FAILURE;
  }
  if (std::fflush(stdout) != 0) throw std::runtime_error("cannot write to standard output");
  return status;
}

}  // namespace

int run_command(int argc, const char* const* argv) {
  CLI::App app("Profiles warmfuse programs, looks after their cache, and checks this machine.", "warmfuse");
  try {
    return run(app, argc, argv);
  } catch (const CLI::ParseError& error) {
    return app.exit(error);
  } catch (const std::exception& error) {
    std::cerr << "warmfuse: " << printable(error.what()) << '\n';
    return EXIT_FAILURE;
  }
}

}  // namespace warmfuse::tools

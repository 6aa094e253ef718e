#include <CLI/CLI.hpp>
#include <cstdio>
#include <cstdlib>
#include <exception>
#include <iostream>

#include "commands.h"

namespace tensorway::tools {
namespace {

constexpr int kFailed = 1;
constexpr int kBadUsage = 2;

// CLI11 would drop an empty value, and wrap a negative size around.
const CLI::Validator not_empty([](const std::string& text) { return text.empty() ? "is empty" : ""; }, "");
const CLI::Validator not_negative(
    [](const std::string& text) { return text.find('-') == std::string::npos ? "" : text + " is negative"; },
    "");

// CLI11's own range check would let NaN through.
const CLI::Validator seconds(
    [](const std::string& text) {
      const double value = std::strtod(text.c_str(), nullptr);
      return value >= 0.001 && value <= 86'400 ? "" : text + " is not a number from 0.001 to 86400";
    },
    "");

void add_doctor(CLI::App& app, DoctorOptions& options) {
  CLI::App& command =
      *app.add_subcommand("doctor", "Show the settings in force and which backends work here");
  command.add_option("--config", options.config_file, "TOML file to read in place of TENSORWAY_CONFIG")
      ->type_name("FILE")
      ->check(not_empty);
  command.add_flag("--json", options.json, "Print JSON");
  command.callback([&options] { doctor(options); });
}

void add_status(CLI::App& app, StatusOptions& options) {
  CLI::App& command = *app.add_subcommand("status", "Show what each worker of a running job is doing");
  command.add_option("url", options.url, "Any worker's URL, from rpc.status() or the message of a time-out")
      ->type_name("URL")
      ->required();
  command.add_option("--config", options.config_file, "TOML file to read in place of TENSORWAY_CONFIG")
      ->type_name("FILE")
      ->check(not_empty);
  command
      .add_option("--timeout", options.timeout, "A worker that takes longer is listed as silent; default 2")
      ->type_name("SECONDS")
      ->check(seconds);
  command.add_flag("--json", options.json, "Print JSON");
  command.callback([&options] { status(options); });
}

void add_bench(CLI::App& app, BenchOptions& options) {
  CLI::App& command = *app.add_subcommand("bench", "Time the echo of one buffer between two processes");
  command.add_option("--transport", options.transport, "Use only this transport")
      ->type_name("NAME")
      ->check(not_empty);
  command.add_option("--channel", options.channel, "Use only this channel")
      ->type_name("NAME")
      ->check(not_empty);
  command.add_option("--sizes", options.sizes, "Buffer sizes; default 8,4KiB,64KiB,1MiB,16MiB,256MiB")
      ->type_name("SIZE,...")
      ->delimiter(',')
      ->transform(CLI::AsSizeValue(/*kb_is_1000=*/true).description(""))
      ->transform(not_negative);
  command.add_flag("--expose", options.expose,
                   "Expose both ends' buffers, so that cuda_ipc copies them once");
  command
      .add_option("--device", options.devices,
                  "Where the buffers are: cpu, cuda or cuda:N; or this end's, then the peer's")
      ->type_name("DEVICE[,DEVICE]")
      ->delimiter(',')
      ->expected(1, 2)
      ->check(not_empty);
  command.add_flag("--json", options.json, "Print JSON");
  CLI::Option* listen = command.add_option("--listen", options.listen, "Echo for one --connect, then exit")
                            ->type_name("URL")
                            ->check(not_empty);
  command.add_option("--connect", options.connect, "Measure against a --listen, as in tcp://node3:9000")
      ->type_name("URL")
      ->check(not_empty)
      ->excludes(listen);
  command.callback([&options] { bench(options); });
}

/// The options that choose what runs, which is up to the end that connects.
void add_choices(CLI::App& command, ConformanceOptions& options, CLI::Option* listen) {
  const auto add = [&](const char* name, auto& value, const char* type, const char* help) {
    return command.add_option(name, value, help)->type_name(type)->check(not_empty)->excludes(listen);
  };

  add("--transport", options.transports, "NAME,...", "Only these transports")->delimiter(',');
  add("--channel", options.channels, "NAME,...", "Only these channels")->delimiter(',');
  add("--device", options.devices, "DEVICE[,DEVICE]",
      "Only cpu, cuda or cuda:N; or this end's, then the peer's")
      ->delimiter(',')
      ->expected(1, 2);
  add("--case", options.cases, "NAME,...", "Only these cases")->delimiter(',');
  add("--seed", options.seed, "NUMBER", "Decides contents, sizes and alignments; random by default")
      ->check(not_negative);
  add("--max-size", options.max_size, "SIZE", "The largest buffer; default 256MiB")
      ->transform(CLI::AsSizeValue(/*kb_is_1000=*/true).description(""))
      ->transform(not_negative);
  add("--timeout", options.timeout, "SECONDS", "A case that takes longer fails; default 20")->check(seconds);
}

void add_conformance(CLI::App& app, ConformanceOptions& options) {
  CLI::App& command =
      *app.add_subcommand("conformance", "Check every transport, channel and pair of devices against a peer");
  CLI::Option* listen = command.add_option("--listen", options.listen, "Serve one --connect, then exit")
                            ->type_name("URL")
                            ->check(not_empty);
  command.add_option("--connect", options.connect, "Run against a --listen, as in tcp://node3:9000")
      ->type_name("URL")
      ->check(not_empty)
      ->excludes(listen);
  command.add_option("--config", options.config_file, "TOML file to read in place of TENSORWAY_CONFIG")
      ->type_name("FILE")
      ->check(not_empty);
  command.add_flag("--json", options.json, "Print JSON");
  command.add_option("--junit", options.junit_file, "Also write JUnit XML to this file")
      ->type_name("FILE")
      ->check(not_empty);
  add_choices(command, options, listen);
  command.callback([&options] { check_conformance(options); });

  // An empty group hides it from the help.
  app.add_subcommand(kWorkerCommand)->group("")->callback(work_for_conformance);
}

int run(int argc, char** argv) {
  CLI::App app("Inspect, measure and check tensorway.", "tensorway");
  app.set_version_flag("--version", "tensorway " TENSORWAY_VERSION);
  app.require_subcommand(0, 1);
  DoctorOptions doctor_options;
  add_doctor(app, doctor_options);
  StatusOptions status_options;
  add_status(app, status_options);
  BenchOptions bench_options;
  add_bench(app, bench_options);
  ConformanceOptions conformance_options;
  add_conformance(app, conformance_options);
  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : kBadUsage;
  }
  if (app.get_subcommands().empty()) {
    std::cerr << app.help();
    return kBadUsage;
  }
  if (std::fflush(stdout) != 0 || std::ferror(stdout) != 0)
    throw std::runtime_error("cannot write the output");
  return 0;
}

}  // namespace
}  // namespace tensorway::tools

int main(int argc, char** argv) {
  try {
    return tensorway::tools::run(argc, argv);
  } catch (const std::exception& error) {
    std::cerr << "tensorway: " << error.what() << '\n';
    return tensorway::tools::kFailed;
  }
}

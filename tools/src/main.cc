#include <CLI/CLI.hpp>
#include <cstdio>
#include <exception>
#include <iostream>

#include "commands.h"

namespace tensorway::tools {
namespace {

constexpr int kFailed = 1;
constexpr int kBadUsage = 2;

void add_doctor(CLI::App& app, DoctorOptions& options) {
  CLI::App& command =
      *app.add_subcommand("doctor", "Show the settings in force and which backends work here");
  command.add_option("--config", options.config_file, "TOML file to read in place of TENSORWAY_CONFIG")
      ->type_name("FILE");
  command.add_flag("--json", options.json, "Print JSON");
  command.callback([&options] { doctor(options); });
}

void add_bench(CLI::App& app, BenchOptions& options) {
  // CLI11 would drop an empty value, and wrap a negative size around.
  const CLI::Validator not_empty([](const std::string& text) { return text.empty() ? "is empty" : ""; }, "");
  const CLI::Validator not_negative(
      [](const std::string& text) {
        return text.find('-') == std::string::npos ? "" : text + " is negative";
      },
      "");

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

int run(int argc, char** argv) {
  CLI::App app("Inspect and measure tensorway on this machine.", "tensorway");
  app.set_version_flag("--version", "tensorway " TENSORWAY_VERSION);
  app.require_subcommand(0, 1);
  DoctorOptions doctor_options;
  add_doctor(app, doctor_options);
  BenchOptions bench_options;
  add_bench(app, bench_options);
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

// Holds conversations and reads sampled streams while replicas or leaders come and go, and checks
// every step and every output.
#include <CLI/CLI.hpp>
#include <iostream>

#include "serving/stateful/run.hpp"

int main(int argc, char** argv) {
  manyworld::stateful::Options options;
  manyworld::stateful::Role role;
  CLI::App app("Checks conversations and streams while replicas or leaders come and go.");
  app.option_defaults()->always_capture_default();
  app.add_option("--scenario", options.scenario,
                 "Kill, freeze and drain replicas, upgrade them, or replace two leaders")
      ->check(CLI::IsMember({"faults", "upgrade", "leaders"}));
  app.add_option("--conversations", options.conversations)->check(CLI::Range(100, 100'000'000));
  app.add_option("--streams", options.streams)->check(CLI::Range(100, 100'000'000));
  app.add_option("--faults", options.faults, "Kills, freezes and drains, in turn")
      ->check(CLI::Range(5, 1'000'000));
  app.add_option("--callers", options.callers)->check(CLI::Range(1, 512));
  app.add_option("--timeout", options.timeout, "The watchdog's, in seconds");
  app.add_option("--seed", options.seed);
  // For the replicas that it starts.
  app.add_option("--leader", role.leaders)->group("");
  app.add_option("--model", role.model)->group("");
  app.add_option("--stage", role.stage)->group("");
  app.add_option("--mode", role.mode)->group("");
  app.add_option("--version", role.version)->group("");
  app.add_option("--name", role.name)->group("");
  CLI11_PARSE(app, argc, argv);

  try {
    if (!role.leaders.empty()) return serve(options, role);
    manyworld::stateful::Run(options).go();
  } catch (const std::exception& error) {
    std::cerr << "manyworld_stateful_chaos: " << error.what() << '\n';
    return 1;
  }
}

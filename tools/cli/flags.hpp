// The command line of `manyworld`.
#pragma once

#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "chaos/schedule.hpp"
#include "manyworld/manager.hpp"

namespace manyworld::cli {

struct RunOptions {
  /// The program and its arguments.
  std::vector<std::string> program;
  /// On this node.
  int ranks = 0;
  int nodes = 1;
  int node_rank = 0;
  std::string master_addr;
  /// Unset means any free port.
  std::optional<int> master_port;
  /// The same on every node, and for every life of a rank.
  std::string job;

  bool restart = false;
  /// Restarts of one rank in a row. The count starts again once that rank has run for a while.
  int max_restarts = 0;
  bool keep_going = false;
  /// How long a rank has from the signal to stop until it is killed.
  Duration grace{};
  std::optional<Duration> duration;

  /// Its victims are local ranks, which count from 0 on this node.
  std::optional<tools::FaultPlan> chaos;
  /// The longest wait for the ranks to connect, before the schedule begins.
  Duration warmup{};
  Duration patience{};
  std::string report;
  /// The command that repeats this run, with its seed.
  std::string command;

  /// The value of RANK for this node's `local_rank`.
  [[nodiscard]] int global_rank(int local_rank) const { return node_rank * ranks + local_rank; }
};

struct StatusOptions {
  enum class Format { table, json, prometheus };

  std::string address;
  Format format = Format::table;
  FetchOptions fetch;
};

/// What to do; or the exit status, after help or an error has been printed.
std::variant<RunOptions, StatusOptions, int> parse_flags(std::vector<std::string> words);

}  // namespace manyworld::cli

// Declares, parses and checks the flags.
#include "cli/flags.hpp"

#include <CLI/App.hpp>
#include <CLI/Config.hpp>
#include <CLI/Formatter.hpp>

#include <algorithm>
#include <limits>
#include <numeric>
#include <random>
#include <sstream>

#include "core/environment.hpp"
#include "core/text.hpp"
#include "process/output.hpp"
#include "text/arguments.hpp"
#include "text/format.hpp"
#include "text/token_check.hpp"

namespace manyworld::cli {
namespace {

using tools::refuse;
using Words = std::vector<std::string>;

constexpr int max_ranks = 4096;

/// The flags of one subcommand, whose values are kept as text and read by name.
class Flags {
 public:
  explicit Flags(CLI::App* command) : app(*command) {
    // Only a flag's presence is read, so `--restart=false` would switch it on.
    app.option_defaults()->take_last()->disable_flag_override();
  }

  CLI::Option* add(const std::string& names, const char* type, const char* help,
                   const std::string& fallback = {}) {
    return app.add_option(names, CLI::callback_t(), help)->type_name(type)->default_str(fallback);
  }

  [[nodiscard]] bool has(const std::string& flag) const { return app.count(flag) != 0; }
  [[nodiscard]] std::string text(const std::string& flag) const {
    const CLI::Option& option = *app.get_option(flag);
    if (!has(flag)) return option.get_default_str();
    // After an empty shell variable, CLI11 takes the next flag for the value.
    const std::string& value = option.results().back();
    if (value.starts_with("--")) refuse(flag, value, "that is a flag, so the value is missing");
    return value;
  }
  /// What to blame for a bad value: the flag, or the variable that gave it.
  [[nodiscard]] std::string source(const std::string& flag) const {
    const std::string variable = app.get_option(flag)->get_envname();
    const bool gave_it = !variable.empty() && has(flag) && !text(flag).empty() &&
                         detail::variable(variable.c_str()) == detail::unquoted(text(flag));
    return gave_it ? variable : flag;
  }
  [[nodiscard]] int integer(const std::string& flag, int low, int high) const {
    return tools::to_integer(source(flag), text(flag), low, high);
  }
  [[nodiscard]] Duration duration(const std::string& flag, const std::string& low) const {
    return tools::to_duration(flag, text(flag), low);
  }
  [[nodiscard]] Words list(const std::string& flag) const {
    Words items;
    std::istringstream stream(text(flag) + ",");
    for (std::string item; std::getline(stream, item, ',');)
      items.emplace_back(detail::trimmed(item));
    return items;
  }

  CLI::App& app;
};

void declare_run(Flags& flags) {
  CLI::App& app = flags.app;
  app.prefix_command();
  app.footer(
      "The program and its arguments come last, after --. A TIME is seconds, or has a unit: 500ms, "
      "2m.\n"
      "Example: manyworld run -n 3 --chaos kill,freeze --duration 30 --report chaos.html -- "
      "./server");
  flags.add("-n,--nproc-per-node,--nproc_per_node", "N", "The number of ranks to start")
      ->required();
  app.add_flag("--restart")->description("Restart a rank that fails, and no other, with backoff");
  flags.add("--max-restarts", "N", "Give up on a rank after this many restarts in a row", "10")
      ->needs("--restart");
  app.add_flag("--keep-going")
      ->description("Let the others run on when a rank has failed for good");
  flags.add("--duration", "TIME", "Stop the ranks after this long");
  flags.add("--grace", "TIME", "From the signal to stop until SIGKILL", "10");
  flags.add("--report", "FILE.html", "Draw a timeline of the ranks and their faults");

  app.option_defaults()->group("Chaos");
  CLI::Option* chaos = flags.add("--chaos", "KINDS", "Inject faults: kill, freeze, or kill,freeze");
  for (CLI::Option* option :
       {flags.add("--seed", "N", "Repeat the faults of an earlier run"),
        flags.add("--victims", "RANKS", "Strike only these, such as 1,2"),
        flags.add("--interval", "TIME", "The average calm between two faults", "2"),
        flags.add("--warmup", "TIME", "The longest wait for the ranks to connect at first", "30"),
        flags.add("--down-for", "TIME", "From a kill to the restart", "0.5"),
        flags.add("--freeze-for", "TIME", "From a freeze to the thaw", "3"),
        flags.add("--patience", "TIME", "How long healing may take", "30")}) {
    option->needs(chaos);
  }

  app.option_defaults()->group("Addresses");
  flags.add("--master-addr,--master_addr", "HOST", "Rank 0's host", "127.0.0.1")
      ->envname("MASTER_ADDR");
  flags.add("--master-port,--master_port", "PORT", "Rank 0's port; by default a free one")
      ->envname("MASTER_PORT");
  flags.add("--nnodes", "N", "The number of machines that each run this command", "1");
  flags.add("--node-rank,--node_rank", "N", "Which of them this is", "0");
  flags.add("--job-id,--rdzv-id,--rdzv_id", "ID", "Ranks refuse those of a job with another id")
      ->envname("MANYWORLD_JOB");
}

void declare_status(Flags& flags) {
  flags.add("address", "HOST:PORT", "Any address on which the manager listens")->required();
  CLI::Option* json = flags.app.add_flag("--json")->description("Print JSON");
  flags.app.add_flag("--prometheus")->description("Print Prometheus's text format")->excludes(json);
  flags.add("--token-file", "FILE",
            "The token; by default MANYWORLD_TOKEN or MANYWORLD_TOKEN_FILE");
  flags.add("--socket-directory", "FOLDER",
            "With no token: the socket_directory of a manager in another network namespace");
  flags.add("--timeout", "TIME", "How long to wait for the answer", "5");
}

tools::FaultPlan to_plan(const Flags& flags, const RunOptions& run) {
  tools::FaultPlan plan{.interval = flags.duration("--interval", "0.001"),
                        .down_for = flags.duration("--down-for", "0"),
                        .freeze_for = flags.duration("--freeze-for", "0.001")};
  if (run.duration && !flags.has("--interval")) {
    plan.interval = std::min(plan.interval, *run.duration / 10);
  }
  for (const std::string& item : flags.list("--chaos")) {
    const std::string name = detail::lowercase(item);
    if (name != "kill" && name != "freeze") {
      refuse("--chaos", flags.text("--chaos"), "give kill, freeze, or kill,freeze");
    }
    plan.kinds.push_back(name == "kill" ? tools::FaultKind::kill : tools::FaultKind::freeze);
  }
  std::ranges::sort(plan.kinds);

  if (flags.has("--victims")) {
    const int first = run.global_rank(0);
    for (const std::string& item : flags.list("--victims")) {
      plan.victims.push_back(tools::to_integer("--victims", item, first, first + run.ranks - 1) -
                             first);
    }
    std::ranges::sort(plan.victims);
  } else {
    plan.victims.resize(static_cast<std::size_t>(run.ranks));
    std::iota(plan.victims.begin(), plan.victims.end(), 0);
  }

  if (!flags.has("--seed")) {
    plan.seed = std::random_device()() % 1'000'000;
  } else if (const auto seed =
                 tools::to_number<std::uint64_t>(detail::trimmed(flags.text("--seed")))) {
    plan.seed = *seed;
  } else {
    refuse("--seed", flags.text("--seed"), "give a whole number from 0 to 2^64 - 1");
  }
  return plan;
}

void read_addresses(const Flags& flags, RunOptions& run) {
  run.nodes = flags.integer("--nnodes", 1, max_ranks / run.ranks);
  run.node_rank = flags.integer("--node-rank", 0, run.nodes - 1);
  run.master_addr =
      tools::to_host(flags.source("--master-addr"), flags.text("--master-addr"), "--master-port");
  if (flags.has("--master-port")) run.master_port = flags.integer("--master-port", 1, 65535);
  if (run.nodes > 1 && !flags.has("--master-addr")) {
    throw tools::BadArgument("--nnodes needs --master-addr, the host of node 0");
  }
  if (run.nodes > 1 && !run.master_port) run.master_port = default_port;
  if (const auto missing = run.nodes > 1 ? tools::missing_token() : std::nullopt) {
    throw tools::BadArgument("with --nnodes, " + *missing);
  }
}

std::string job_id(const Flags& flags, const RunOptions& run) {
  using detail::cat;
  if (flags.has("--job-id")) {
    std::string given(detail::unquoted(flags.text("--job-id")));
    if (given.empty()) refuse("--job-id", given, "give any name, or none");
    return given;
  }
  if (run.nodes == 1) {
    std::random_device random;
    return cat("run-", (std::uint64_t{random()} << 32U) | random());
  }
  // The nodes' commands do not talk to each other, so this can use only what all are sure to share.
  // Their programs' arguments and their names for node 0 may differ.
  const bool by_one_srun = detail::variable("SLURM_STEP_NUM_TASKS") == cat(run.nodes);
  const std::string slurm_job = by_one_srun ? detail::variable("SLURM_JOB_ID") : "";
  return slurm_job.empty() ? cat("run-", run.nodes, "x", run.ranks) : slurm_job;
}

/// `words` is the whole command line, and `program` is what followed its `--`.
RunOptions to_run(const Flags& flags, Words words, const Words& program) {
  RunOptions run;
  run.program = flags.app.remaining();
  if (!run.program.empty() && run.program.front().starts_with('-')) {
    refuse("run", run.program.front(), "there is no such flag. The program's own come after --");
  }
  // A `--` after the program's name is one of its arguments.
  const bool named_early = !run.program.empty();
  run.program.insert(run.program.end(), program.begin() + (named_early || program.empty() ? 0 : 1),
                     program.end());
  if (run.program.empty()) throw tools::BadArgument("no program: manyworld run -n 2 -- PROGRAM...");

  run.ranks = tools::to_integer("-n", flags.text("-n"), 1, max_ranks);
  read_addresses(flags, run);
  run.job = job_id(flags, run);
  run.restart = flags.has("--restart");
  run.max_restarts = flags.integer("--max-restarts", 0, std::numeric_limits<int>::max());
  run.keep_going = flags.has("--keep-going");
  run.grace = flags.duration("--grace", "0");
  if (flags.has("--duration")) run.duration = flags.duration("--duration", "0.001");
  run.warmup = flags.duration("--warmup", "0");
  if (run.duration && !flags.has("--warmup")) run.warmup = std::min(run.warmup, *run.duration / 4);
  if (run.ranks == 1 && !flags.has("--warmup")) run.warmup = {};
  run.patience = flags.duration("--patience", "0.001");
  run.report = flags.text("--report");
  if (flags.has("--report") && run.report.empty()) refuse("--report", "", "give a file name");
  if (flags.has("--chaos")) run.chaos = to_plan(flags, run);

  words.front() = "manyworld";
  if (run.chaos && !flags.has("--seed")) {
    words.insert(words.begin() + 2, {"--seed", std::to_string(run.chaos->seed)});
  }
  run.command = tools::format_command(words);
  return run;
}

StatusOptions to_status(const Flags& flags) {
  StatusOptions status{.address = flags.text("address"),
                       .fetch = {.token_file = flags.text("--token-file"),
                                 .timeout = flags.duration("--timeout", "0.001"),
                                 .socket_directory = flags.text("--socket-directory")}};
  if (flags.has("--json")) status.format = StatusOptions::Format::json;
  if (flags.has("--prometheus")) status.format = StatusOptions::Format::prometheus;
  return status;
}

}  // namespace

std::variant<RunOptions, StatusOptions, int> parse_flags(Words words) {
  CLI::App app("Starts, breaks and inspects programs that use Manyworld.", "manyworld");
  app.set_version_flag("--version", "manyworld " MANYWORLD_VERSION);
  app.require_subcommand(0, 1);
  Flags run(app.add_subcommand("run", "Start a program's ranks, restart them, or inject faults"));
  Flags status(app.add_subcommand("status", "Show a live manager's worlds, peers and queues"));
  declare_run(run);
  declare_status(status);

  // CLI11 never sees the program, whose words it would read as subcommands.
  const auto dashes = std::ranges::find(words, "--");
  const Words program(dashes, words.end());
  std::string complaint;
  try {
    app.parse(Words(std::make_reverse_iterator(dashes), words.rend() - 1));
    if (run.app.parsed()) return to_run(run, std::move(words), program);
    if (!program.empty()) throw tools::BadArgument("only `manyworld run` takes a program");
    if (status.app.parsed()) return to_status(status);
    tools::print_stderr_line(app.help());
    return tools::usage_status;
  } catch (const CLI::ParseError& error) {
    if (error.get_exit_code() == 0) return app.exit(error);
    complaint = error.what();
  } catch (const tools::BadArgument& error) {
    complaint = error.what();
  }
  tools::print_stderr_line("manyworld: " + detail::printable(complaint) +
                           "\nRun with --help for the flags.");
  return tools::usage_status;
}

}  // namespace manyworld::cli

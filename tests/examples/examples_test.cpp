// The short programs of examples/, with their output checked.
#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <cstdlib>
#include <fstream>

#include "process/child.hpp"
#include "process/scratch.hpp"

namespace manyworld::tools {
namespace {

using namespace std::chrono_literals;
using Lines = std::vector<std::string>;
using Environment = std::map<std::string, std::string>;

std::string example(const std::string& name) { return MANYWORLD_BIN "/" + name; }

/// Without the variables of any launcher that the tests themselves run under.
Child start(Lines argv, const Environment& environment = {}) {
  Lines command{"env"};
  for (const char* variable :
       {"MASTER_ADDR", "MASTER_PORT", "RANK", "WORLD_SIZE", "SLURM_PROCID", "SLURM_NTASKS",
        "SLURM_STEP_NUM_TASKS", "SLURM_JOB_ID", "SLURM_JOBID"}) {
    command.insert(command.end(), {"-u", variable});
  }
  for (const auto& [variable, value] : environment)
    (command.emplace_back(variable) += '=') += value;
  command.insert(command.end(), argv.begin(), argv.end());
  return Child({.argv = command, .capture = Capture::output_and_errors});
}

/// All that the child prints. It must exit with `code`.
Lines finish(Child child, int code = 0) {
  Lines lines;
  while (auto line = child.read_line(90s)) lines.push_back(std::move(*line));
  EXPECT_EQ(child.wait_for(10s), ExitStatus{code}) << testing::PrintToString(lines);
  return lines;
}

Lines starting_with(const std::string& prefix, const Lines& lines) {
  Lines rests;
  for (const std::string& line : lines) {
    if (line.starts_with(prefix)) rests.push_back(line.substr(prefix.size()));
  }
  return rests;
}

Lines said_by(int rank, const Lines& lines) {
  return starting_with("rank " + std::to_string(rank) + ": ", lines);
}

bool mentions(const Lines& lines, std::string_view text) {
  return std::ranges::any_of(lines, [&](auto& line) { return line.find(text) != line.npos; });
}

void expect_collectives_of_four(const Lines& lines) {
  for (int rank = 0; rank < 4; ++rank) {
    Lines expected{"passed the barrier of 4 ranks", "all_reduce gives tensor([14.])",
                   "broadcast gives tensor([1.2345, 2.3456])"};
    if (rank == 0) {
      for (const char* piece : {"0., 0.", "1., 2.", "2., 4.", "3., 6."}) {
        expected.push_back(std::string("gather gives tensor([") + piece + "])");
      }
    }
    expected.emplace_back("left");
    EXPECT_EQ(said_by(rank, lines), expected) << testing::PrintToString(lines);
  }
}

/// Starts four ranks by hand, the host last. `start_rank` is given each as text.
template <class F>
void expect_collectives_by_hand(F start_rank) {
  std::vector<Child> ranks;
  for (const char* rank : {"3", "2", "1", "0"}) ranks.push_back(start_rank(rank));
  Lines lines;
  for (Child& rank : ranks) std::ranges::move(finish(std::move(rank)), std::back_inserter(lines));
  expect_collectives_of_four(lines);
}

Environment master_at(const Port& port) {
  return {{"MASTER_ADDR", "127.0.0.1"}, {"MASTER_PORT", std::to_string(port.number())}};
}

TEST(SendRecv, RankOneEndsUpWithRankZerosValue) {
  const Lines lines = finish(start({example("send_recv"), "--ws", "2"}));
  EXPECT_EQ(starting_with("rank 0 ", lines), (Lines{"started sending", "has tensor([1.])"}));
  EXPECT_EQ(starting_with("rank 1 ", lines), (Lines{"started receiving", "has tensor([1.])"}));
  EXPECT_EQ(lines.size(), 4U);
}

TEST(Smoke, LogsItsVariablesAndGetsEachWorkersSquares) {
  const Port port;
  const Lines lines = finish(start({example("smoke"), "--ws", "3"}, master_at(port)));
  for (int rank = 0; rank < 3; ++rank) {
    Lines said = said_by(rank, lines);
    said.resize(4);
    EXPECT_EQ(said, (Lines{"MASTER_ADDR=127.0.0.1", "MASTER_PORT=" + std::to_string(port.number()),
                           "RANK=" + std::to_string(rank), "WORLD_SIZE=3"}));
  }
  const Lines reports = starting_with("rank 0: worker ", lines);
  ASSERT_EQ(reports.size(), 2U) << testing::PrintToString(lines);
  EXPECT_NE(reports[0].substr(1), reports[1].substr(1));
  for (const std::string& report : reports) {
    std::array<double, 8> v{};
    ASSERT_EQ(std::sscanf(report.c_str(),
                          "%*d squared tensor([%lf,%lf,%lf,%lf]) to tensor([%lf,%lf,%lf,%lf])",
                          v.data(), &v[1], &v[2], &v[3], &v[4], &v[5], &v[6], &v[7]),
              8)
        << report;
    for (std::size_t i = 0; i < 4; ++i) EXPECT_NEAR(v[i] * v[i], v[i + 4], 0.01) << report;
  }
  EXPECT_EQ(said_by(0, lines).back(), "every worker answered correctly");
}

TEST(CollectivesExample, ForksItsOwnRanksWithEachInitMethod) {
  expect_collectives_of_four(
      finish(start({example("collectives"), "--ws", "4"}, {{"MASTER_PORT", ""}})));
  const Port port;
  const TemporaryDirectory folder;
  const std::string file = "file://" + folder.path() + "/shared";
  // The second run with the file finds what the first has left.
  for (const std::string& method : Lines{"env://", "tcp://" + port.address(), file, file}) {
    SCOPED_TRACE(method);
    expect_collectives_of_four(
        finish(start({example("collectives"), "--init_method", method, "--ws", "4"})));
  }
  // Ranks on one machine need no other interface.
  std::ifstream listings(folder.path() + "/shared");
  std::string marker;
  std::string id;
  std::string addresses;
  listings >> marker >> id >> addresses;
  EXPECT_TRUE(addresses.starts_with("127.0.0.1:")) << addresses;
}

TEST(CollectivesExample, RunsWhenStartedByHandWithEachInitMethod) {
  const Port port;
  expect_collectives_by_hand([&](const char* rank) {
    Environment environment = master_at(port);
    environment.insert({{"RANK", rank}, {"WORLD_SIZE", "4"}});
    return start({example("collectives")}, environment);
  });
  const TemporaryDirectory folder;
  for (const std::string& method : {"tcp://" + port.address(), "file://" + folder.path() + "/f"}) {
    SCOPED_TRACE(method);
    expect_collectives_by_hand([&](const char* rank) {
      return start(
          {example("collectives"), "--init_method", method, "--rank", rank, "--world_size", "4"});
    });
  }
}

TEST(CollectivesExample, RidesOutARestartOfRankZero) {
  const TemporaryDirectory folder;
  const auto start_rank = [&](const char* rank) {
    return start({example("collectives"), "--init_method", "file://" + folder.path() + "/f",
                  "--rank", rank, "--world_size", "4"},
                 {{"GLOO_SOCKET_IFNAME", "lo"}, {"MANYWORLD_LOG", "info"}});
  };
  Child first_host = start_rank("0");
  Child early = start_rank("1");
  for (std::string line; !mentions({line}, "rank 0 joined");) line = early.read_line(90s).value();
  first_host.kill();
  expect_collectives_by_hand(
      [&](const char* rank) { return *rank == '1' ? std::move(early) : start_rank(rank); });
}

TEST(CollectivesExample, RunsUnderTorchrun) {
  const char* prefix = std::getenv("MANYWORLD_TORCH_ENV");
  if (prefix == nullptr || *prefix == '\0') GTEST_SKIP() << "MANYWORLD_TORCH_ENV is not set";
  const Port port;
  // With a port, its agent holds MASTER_PORT, as it does with the default one.
  expect_collectives_of_four(
      finish(start({std::string(prefix) + "/bin/torchrun", "--no-python", "--nproc_per_node=4",
                    "--master_port=" + std::to_string(port.number()), example("collectives")})));
}

TEST(CollectivesExample, RunsUnderMpirun) {
  if (Child({.argv = {"sh", "-c", "command -v mpirun"}}).wait_for(10s) != ExitStatus{0}) {
    GTEST_SKIP() << "there is no mpirun";
  }
  const Port port;
  Environment environment = master_at(port);
  // Open MPI otherwise refuses root, and more ranks than cores.
  environment.insert({{"OMPI_ALLOW_RUN_AS_ROOT", "1"},
                      {"OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1"},
                      {"OMPI_MCA_rmaps_base_oversubscribe", "1"},
                      {"PRTE_MCA_rmaps_default_mapping_policy", ":oversubscribe"}});
  expect_collectives_of_four(
      finish(start({"mpirun", "-n", "4", example("collectives")}, environment)));
}

TEST(CollectivesMultiWorld, LeftGoesOnWhileRightFailsAndRegroups) {
  Lines rounds = starting_with("round ", finish(start({example("collectives_multi_world")})));
  for (std::string& round : rounds) {
    if (mentions({round}, "rank 1 lost") && mentions({round}, "regroup()")) {
      round.replace(round.find(':'), std::string::npos, ": lost");
    }
  }
  EXPECT_EQ(rounds, (Lines{"1, left: tensor([11])", "1, right: tensor([11])",  //
                           "2, left: tensor([22])", "2, right: tensor([22])",  //
                           "3, left: tensor([33])", "3, right: lost",          //
                           "4, left: tensor([44])", "4, right: lost",          //
                           "5, left: tensor([55])", "5, right: tensor([55])",  //
                           "6, left: tensor([66])", "6, right: tensor([66])"}));
}

TEST(ConversationExample, KeepsItsTotalThroughALossByOneReplay) {
  const Lines lines = finish(start({example("conversation")}));
  EXPECT_EQ(starting_with("the first replica adds ", lines),
            (Lines{"1, which makes 1", "2, which makes 3", "3, which makes 6"}));
  EXPECT_EQ(starting_with("replayed ", lines), Lines{"3 numbers in one step"});
  EXPECT_EQ(starting_with("the second replica adds ", lines),
            (Lines{"4, which makes 10", "5, which makes 15", "6, which makes 21"}));
}

TEST(Examples, AskForATokenOnEveryRankOfALaunchWithSeveralNodes) {
  const Port port;
  for (const char* rank : {"0", "1"}) {
    Environment node{{"RANK", rank}, {"WORLD_SIZE", "2"}, {"LOCAL_WORLD_SIZE", "1"}};
    // It is loopback, but the example cannot tell that from its text.
    node.insert(
        {{"MASTER_ADDR", "::ffff:127.0.0.1"}, {"MASTER_PORT", std::to_string(port.number())}});
    const Lines lines = finish(start({example("send_recv")}, node), 1);
    EXPECT_EQ(starting_with("error: ranks on several machines need a token", lines).size(), 1U);
  }
}

TEST(Examples, NameWhatIsWrongWithTheirInput) {
  const auto expect_error = [](const Lines& argv, int code, std::string_view text) {
    const Lines lines = finish(start(argv), code);
    EXPECT_TRUE(mentions(lines, text)) << text << " is not in " << testing::PrintToString(lines);
  };
  const std::string collectives = example("collectives");
  expect_error({collectives}, 2, "--ws 2");
  expect_error({collectives, "--rank", "0", "--world_size", "2"}, 2, "MASTER_ADDR");
  expect_error({collectives, "--ws", "0"}, 2, "--ws");
  expect_error({collectives, "--ws", "2", "--rank", "1"}, 2, "--rank");
  expect_error({collectives, "--ws", "2", "--init_method", "ftp://x"}, 1, "ftp://x");
  expect_error({example("send_recv"), "--ws", "3"}, 1, "two ranks");
  expect_error({example("collectives_multi_world"), "--ws", "2"}, 2, "no arguments");
}

TEST(SurvivorsExample, GoesOnWithoutRankZeroAndMovesBack) {
  Child run =
      start({MANYWORLD_COMMAND, "run", "-n", "3", "--chaos", "kill", "--victims", "0", "--interval",
             "0.2", "--down-for", "0.2", "--duration", "90", "--", example("survivors")});
  const auto step_of_next = [&](std::string_view text) {
    while (const auto line = run.read_line(90s)) {
      if (line->ends_with(text)) return std::stoi(line->substr(line->find("step ") + 5));
    }
    throw std::runtime_error("no line ends with " + std::string(text));
  };
  step_of_next(": shrunk to ranks 1 2");
  // The restarted rank 0 says this, so it has caught up.
  EXPECT_GT(step_of_next(": the whole world"), 0);
}

}  // namespace
}  // namespace manyworld::tools

// `manyworld run` and `manyworld status`, as real processes.
#include <fcntl.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <future>
#include <nlohmann/json.hpp>
#include <set>
#include <sstream>

#include "chaos/network.hpp"
#include "demos/demo.hpp"
#include "manyworld/serving.hpp"
#include "process/descriptor.hpp"
#include "support/prometheus.hpp"
#include "support/usage.hpp"

namespace manyworld::test {
namespace {

const std::string odd_name = "<script>alert('&')</script>\"\x1b[2J\t\n\xff \xc3\xa9";

Words run(const Words& flags) { return Words{MANYWORLD_COMMAND, "run"} + flags; }
Words shell(const std::string& script) { return {"--", "sh", "-c", script}; }
Words idler(const Words& arguments) { return Words{"--", MANYWORLD_IDLER} + arguments; }

std::string contents_of(const std::string& path) {
  std::ostringstream text;
  text << std::ifstream(path).rdbuf();
  return text.str();
}

bool has(const std::string& text, const std::string& part) {
  return text.find(part) != std::string::npos;
}

/// The number that follows `text` in the first line that has it.
pid_t number_after(Demo& demo, const std::string& text) {
  const std::string line = demo.await_text(text);
  return std::stoi(line.substr(line.find(text) + text.size()));
}

/// An orphan stays a zombie if the container's first process does not reap.
void await_death(pid_t pid) {
  until([pid] { return state_of(pid) == 0 || state_of(pid) == 'Z'; });
}

TEST(Run, GivesEachRankItsVariablesAndPrefixesEachStream) {
  const Variable token("MANYWORLD_TOKEN", "a secret");
  const std::string script =
      "echo $RANK $LOCAL_RANK $WORLD_SIZE $LOCAL_WORLD_SIZE $MASTER_ADDR:$MASTER_PORT \"$1\";"
      "echo hidden >&2; cat; printf 'no newline'";
  Demo demo(run({"-n", "2", "--nnodes", "3", "--node-rank", "1", "--master-addr", "localhost",
                 "--master-port=010"}) +
                shell(script) + Words{"sh", "-- status  *"},
            tools::Capture::output);
  EXPECT_EQ(demo.await_exit().code, 0);
  Words lines = demo.lines();
  std::ranges::sort(lines);
  EXPECT_EQ(lines, (Words{"[rank 2] 2 0 6 2 localhost:10 -- status  *", "[rank 2] no newline",
                          "[rank 3] 3 1 6 2 localhost:10 -- status  *", "[rank 3] no newline"}));
}

/// The job id that a run's ranks get, which must be the same in each of their two lives.
std::string job_id_of(const Words& variables, const Words& flags) {
  Demo demo(
      Words{"env"} + variables + run(Words{"-n", "2", "--restart"} + flags) +
          shell("echo ${MANYWORLD_JOB:-$TORCHELASTIC_RUN_ID}; [ $MANYWORLD_RESTART_COUNT = 1 ]"),
      tools::Capture::output);
  EXPECT_EQ(demo.await_exit().code, 0);
  std::set<std::string> ids;
  for (const std::string& line : demo.lines()) ids.insert(line.substr(line.find("] ") + 2));
  EXPECT_EQ(demo.lines().size(), 4U);
  EXPECT_EQ(ids.size(), 1U);
  return ids.empty() ? "" : *ids.begin();
}

TEST(Run, GivesEachRunAJobIdThatItsNodesShare) {
  EXPECT_NE(job_id_of({}, {}), job_id_of({}, {}));
  EXPECT_EQ(job_id_of({"MANYWORLD_JOB=inherited"}, {}), "inherited");
  EXPECT_EQ(job_id_of({"MANYWORLD_JOB=inherited"}, {"--job-id", "given"}), "given");

  const Port port;
  const auto node = [&](const std::string& rank, const std::string& master) {
    return Words{"--nnodes",      "2",    "--node-rank",   rank,
                 "--master-addr", master, "--master-port", std::to_string(port.number())};
  };
  const Words open{"MANYWORLD_ALLOW_STRANGERS=1"};
  EXPECT_EQ(job_id_of(open + Words{"SLURM_JOB_ID=7"}, node("0", "localhost")),
            job_id_of(open, node("1", "127.0.0.1")));
  EXPECT_EQ(
      job_id_of(open + Words{"SLURM_JOB_ID=7", "SLURM_STEP_NUM_TASKS=2"}, node("1", "localhost")),
      "7");
}

TEST(Run, StartsNoRankIfItsPortIsTaken) {
  const Port port;
  const Socket other_job = Socket::listen(port.number());
  const Words flags{"-n", "2", "--master-port", std::to_string(port.number())};
  for (const std::string host : {"127.0.0.1", "localhost", "a-name"}) {
    Demo demo(run(flags + Words{"--master-addr", host}) + shell("echo started"));
    EXPECT_EQ(demo.await_exit().code, 1);
    EXPECT_EQ(demo.count_text("is in use"), 1U);
    EXPECT_EQ(demo.count_text("started"), 0U);
  }
  Demo beside(run(flags + Words{"--master-addr", "127.0.0.2"}) + shell("true"));
  EXPECT_EQ(beside.await_exit().code, 0);
  Demo second_node(Words{"env", "MANYWORLD_TOKEN=a secret"} +
                   run(flags + Words{"--master-addr=localhost", "--nnodes=2", "--node-rank=1"}) +
                   shell("true"));
  EXPECT_EQ(second_node.await_exit().code, 0);
}

TEST(Run, LosesNoOutput) {
  Demo demo(run({"-n", "2", "seq", "-s", "\n", "20000"}), tools::Capture::output);
  EXPECT_EQ(demo.await_exit().code, 0);
  EXPECT_EQ(demo.lines().size(), 40000U);
  EXPECT_EQ(demo.count("[rank 1] 20000"), 1U);
}

TEST(Run, AFailureStopsTheOthersAndGivesItsStatus) {
  Demo exits(run({"-n", "2"}) + shell("[ $RANK = 1 ] && exit 7; sleep 600"));
  EXPECT_EQ(exits.await_exit().code, 7);
  EXPECT_EQ(exits.count_text("rank 1 exited with status 7"), 1U);

  Demo killed(run({"-n", "2", "--keep-going"}) + shell("[ $RANK = 1 ] && kill -9 $$; sleep 600"));
  killed.await_text("the others go on");
  ::kill(number_after(killed, "rank 0 is pid "), SIGTERM);
  EXPECT_EQ(killed.await_exit().code, 128 + SIGKILL);

  Demo missing(run({"-n", "2", "--restart", "--", "./no-such-program"}));
  EXPECT_EQ(missing.await_exit().code, 127);
  EXPECT_EQ(missing.count_text("cannot start ./no-such-program"), 1U);
}

TEST(Run, RestartsOnlyTheRankThatFailedWithBackoff) {
  const Words program = shell(
      "echo life $MANYWORLD_RESTART_COUNT $TORCHELASTIC_RESTART_COUNT;"
      "[ $RANK = 0 -o $MANYWORLD_RESTART_COUNT = 2 ]");
  Demo demo(run({"-n", "2", "--restart"}) + program);
  EXPECT_EQ(demo.await_exit().code, 0);
  EXPECT_EQ(demo.count_text("[rank 0] life"), 1U);
  EXPECT_EQ(demo.count("[rank 1] life 2 0"), 1U);
  EXPECT_EQ(demo.count_text("restarting it in 100 ms"), 1U);
  EXPECT_EQ(demo.count_text("restarting it in 200 ms"), 1U);

  Demo hopeless(run({"-n", "2", "--restart", "--max-restarts", "1"}) + program);
  EXPECT_EQ(hopeless.await_exit().code, 1);
  EXPECT_EQ(hopeless.count_text("after 1 restart in a row"), 1U);
}

void write_script(const std::string& path, const std::string& text) {
  std::ofstream(path) << text;
  std::filesystem::permissions(path, std::filesystem::perms::owner_all);
}

TEST(Run, ARestartThatCannotStartIsAFailureOfThatRankAlone) {
  const TemporaryDirectory directory;
  const std::string program = directory.path() + "/program";
  const std::string report = directory.path() + "/report.html";
  const std::string script = "#!/bin/sh\necho up $RANK as $$; exec sleep 600\n";
  const auto remove_and_kill = [&](Demo& demo) {
    demo.await_text("up 0 as ");
    const pid_t victim = number_after(demo, "up 1 as ");
    std::filesystem::rename(program, program + ".away");
    ::kill(victim, SIGKILL);
  };

  write_script(program, script);
  Demo returns(run({"-n", "2", "--restart", "--report", report, program}));
  remove_and_kill(returns);
  returns.await_text("rank 1 could not be restarted; restarting it in 200 ms");
  std::filesystem::rename(program + ".away", program);
  returns.await_text("rank 1 is restarted as pid");
  EXPECT_EQ(returns.count_text("stopping"), 0U);
  returns.process().signal(SIGTERM);
  returns.await_exit();
  EXPECT_TRUE(has(contents_of(report), "exited with status 127"));
  EXPECT_FALSE(has(contents_of(report), "pid 0"));

  Demo stays_away(run({"-n", "2", "--restart", "--max-restarts", "1", "--keep-going", program}));
  remove_and_kill(stays_away);
  stays_away.await_text("the others go on");
  ::kill(number_after(stays_away, "up 0 as "), SIGTERM);
  EXPECT_EQ(stays_away.await_exit().code, 127);
}

/// A command line that runs `command` as "$@" of `script`.
Words within(const std::string& script, const Words& command) {
  return Words{"sh", "-c", script, "sh"} + command;
}

TEST(Run, SaysWhatToDoAboutAProgramThatCannotStart) {
  const TemporaryDirectory directory;
  write_script(directory.path() + "/from-windows.py", "#!/bin/sh\r\n");
  write_script(directory.path() + "/in-this-folder", "#!/bin/sh\n");
  for (const auto& [program, hint] : {std::pair{"./from-windows.py", "check its #! line"},
                                      {"in-this-folder", "put ./ before"},
                                      {"serve.py", "put `python` before"},
                                      {"true", "raise `ulimit -n`"}}) {
    Demo demo(within("cd " + directory.path() + "; ulimit -n 32; exec \"$@\"",
                     run({"-n", "16", program})));
    EXPECT_GE(demo.await_exit().code, 126) << program;
    EXPECT_EQ(demo.count_text(hint), 1U) << program;
  }
}

TEST(Run, OutputThatCannotBeWrittenStopsNoRankAndIsAnError) {
  const TemporaryDirectory directory;
  const Words limits{"exec >/dev/full", "ulimit -f 1; exec >" + directory.path() + "/log"};
  for (const std::string& limit : limits) {
    Demo demo(within(limit + "; exec \"$@\"", run({"-n", "1", "seq", "2000"})));
    EXPECT_EQ(demo.await_exit().code, 1) << limit;
    EXPECT_EQ(demo.count_text("cannot write the output"), 1U) << limit;
    EXPECT_EQ(demo.count_text("rank 0 has finished"), 1U) << limit;
  }
}

TEST(Run, CtrlZSuspendsTheRanksTooAndThawsNoFrozenOne) {
  Demo demo(Words{"env", "--default-signal=TSTP"} +
            run({"-n", "2", "--chaos", "freeze", "--victims", "0", "--warmup", "0", "--interval",
                 "1ms", "--freeze-for", "1h", "sleep", "600"}));
  const pid_t frozen = number_after(demo, "rank 0 is pid ");
  const pid_t running = number_after(demo, "rank 1 is pid ");
  until([frozen] { return state_of(frozen) == 'T'; });
  for (int times = 0; times < 2; ++times) {
    demo.process().signal_group(SIGTSTP);
    until([&] { return state_of(running) == 'T' && state_of(demo.process().pid()) == 'T'; });
    demo.process().signal_group(SIGCONT);
    until([running] { return state_of(running) == 'S'; });
    EXPECT_EQ(state_of(frozen), 'T');
  }
}

TEST(Run, ARankThatPromptsAtTheTerminalFailsAndDoesNotHang) {
  const tools::Descriptor terminal(::posix_openpt(O_RDWR | O_NOCTTY | O_CLOEXEC));
  if (!terminal.is_open()) GTEST_SKIP() << "there are no pseudo-terminals here";
  std::array<char, 64> path{};
  ASSERT_EQ(::unlockpt(terminal.get()), 0);
  ASSERT_EQ(::ptsname_r(terminal.get(), path.data(), path.size()), 0);
  Demo demo(within(std::string("exec setsid --wait --ctty \"$@\" <") + path.data(),
                   run({"-n", "1"}) + shell("cat /dev/tty || exit 7")));
  EXPECT_EQ(demo.await_exit().code, 7);
}

TEST(Run, LeavesNoDescendantBehindHoweverItEnds) {
  for (const int signal : {SIGINT, SIGTERM, SIGHUP, SIGKILL}) {
    if (signal == SIGHUP) std::signal(SIGHUP, SIG_DFL);  // Under nohup it is ignored.
    Demo demo(run({"-n", "1", "--grace", "50ms"}) +
              shell("trap '' INT TERM HUP; sleep 600 & echo child $!; wait"));
    const pid_t grandchild = number_after(demo, "] child ");
    demo.process().signal_group(signal);
    EXPECT_EQ(demo.await_exit().signal, signal);
    await_death(grandchild);
  }
  Demo finishes(run({"-n", "1"}) + shell("sleep 600 & echo child $!"));
  EXPECT_EQ(finishes.await_exit().code, 0);
  await_death(number_after(finishes, "] child "));
}

/// A rank that runs `program` behind a shell which handles no signal.
Words behind_a_shell(const std::string& program) {
  return shell("ulimit -c 0; sh -c \"$1\"; echo the wrapper went on") + Words{"sh", program};
}

/// On `signal` it says so, and exits with 0 once there is a file `gate`.
std::string saves_on(int signal, const std::string& gate) {
  return "trap 'echo saving; until [ -e " + gate + " ]; do sleep 0.01; done; echo saved; exit 0' " +
         std::to_string(signal) + "; echo wrapper $PPID; while :; do sleep 0.01; done";
}

TEST(Run, ARankBehindAShellOutlivesItToStopOrToHeedAWarning) {
  for (const int signal : {SIGTERM, SIGQUIT, SIGUSR1, SIGUSR2}) {
    const TemporaryDirectory directory;
    const std::string gate = directory.path() + "/gate";
    Demo demo(run({"-n", "1", "--grace", "1h"}) + behind_a_shell(saves_on(signal, gate)));
    const pid_t wrapper = number_after(demo, "] wrapper ");
    demo.process().signal(signal);
    demo.await("[rank 0] saving");
    until([wrapper] { return state_of(wrapper) == 0; });
    std::ofstream(gate).close();
    const bool stops = signal == SIGTERM || signal == SIGQUIT;
    EXPECT_EQ(demo.await_exit(),
              stops ? tools::ExitStatus{.signal = signal} : tools::ExitStatus{.code = 0});
    EXPECT_EQ(demo.count("[rank 0] saved"), 1U) << signal;
  }
}

TEST(Run, ARankBehindAShellIsKilledAfterItsGrace) {
  Demo demo(run({"-n", "1", "--grace", "50ms"}) +
            behind_a_shell("trap '' TERM; echo rank $$; sleep 600"));
  const pid_t rank = number_after(demo, "0] rank ");
  demo.process().signal(SIGTERM);
  EXPECT_EQ(demo.await_exit().signal, SIGTERM);
  EXPECT_EQ(demo.count_text("did not stop within"), 1U);
  await_death(rank);
}

/// A script that runs `program` under `timeout`, which makes a process group of its own.
Words behind_timeout(const std::string& program, const std::string& first = "") {
  return shell(first + "timeout 600 sh -c \"$1\"; echo the wrapper went on") + Words{"sh", program};
}

TEST(Run, ARankInAGroupOfItsOwnGetsTheSignalAndIsWaitedFor) {
  for (const int signal : {SIGTERM, SIGUSR1}) {
    const TemporaryDirectory directory;
    const std::string gate = directory.path() + "/gate";
    Demo demo(run({"-n", "1", "--grace", "1h"}) + behind_timeout(saves_on(signal, gate)));
    demo.await_text("] wrapper ");
    demo.process().signal(signal);
    demo.await("[rank 0] saving");
    std::ofstream(gate).close();
    const bool stops = signal == SIGTERM;
    EXPECT_EQ(demo.await_exit(),
              stops ? tools::ExitStatus{.signal = signal} : tools::ExitStatus{.code = 0});
    EXPECT_GE(demo.count("[rank 0] saved"), 1U) << signal;
    EXPECT_EQ(demo.count_text("later commands did not run"), stops ? 0U : 1U);
  }
}

TEST(Run, ARankInAGroupOfItsOwnIsKilledAfterItsGrace) {
  for (const std::string first : {"", "trap : TERM; "}) {
    Demo demo(run({"-n", "1", "--grace", "50ms"}) +
              behind_timeout("trap '' TERM; echo rank $$; exec sleep 600", first));
    const pid_t rank = number_after(demo, "0] rank ");
    demo.process().signal(SIGTERM);
    EXPECT_EQ(demo.await_exit().signal, SIGTERM);
    await_death(rank);
  }
}

TEST(Run, AScriptThatHandlesAWarningDecidesWhetherItsOwnGroupsGetIt) {
  Demo demo(run({"-n", "1"}) +
            shell("trap 'kill $!' USR1; timeout 600 sh -c \"$1\" & wait; wait; echo went on") +
            Words{"sh",
                  "trap 'echo warned' USR1; trap 'echo stopped; exit' TERM; echo armed; "
                  "while :; do sleep 0.01; done"});
  demo.await("[rank 0] armed");
  demo.process().signal(SIGUSR1);
  EXPECT_EQ(demo.await_exit().code, 0);
  EXPECT_GE(demo.count("[rank 0] stopped"), 1U);
  EXPECT_EQ(demo.count("[rank 0] warned"), 0U);
  EXPECT_EQ(demo.count("[rank 0] went on"), 1U);
}

TEST(Run, FaultsStrikeARankInAGroupOfItsOwn) {
  for (const std::string kind : {"kill", "freeze"}) {
    Demo demo(run({"-n", "2", "--chaos", kind, "--victims", "1", "--interval", "10ms", "--down-for",
                   "1h", "--freeze-for", "1h"}) +
              behind_timeout("echo pid $$; exec " MANYWORLD_IDLER " world"));
    const pid_t victim = number_after(demo, "[rank 1] pid ");
    demo.await_text("fault 1: noticed");
    if (kind == "kill") await_death(victim);
    if (kind == "freeze") until([victim] { return state_of(victim) == 'T'; });
    demo.process().signal(SIGTERM);
    EXPECT_EQ(demo.await_exit().signal, SIGTERM);
    await_death(victim);
  }
}

TEST(Run, AWarningStopsNoRankThatHandlesIt) {
  Demo demo(run({"-n", "1", "--grace", "1ms"}) +
            shell("trap 'echo warned' USR1; echo armed; while :; do sleep 0.01; done"));
  demo.await("[rank 0] armed");
  for (int times = 1; times <= 3; ++times) {
    demo.process().signal(SIGUSR1);
    demo.await("[rank 0] warned", 0, times);
  }
  EXPECT_EQ(demo.count_text("stopping"), 0U);
}

TEST(Run, ReapsOrphansInAndOutsideTheirRanksGroup) {
  for (const std::string prefix : {"", "setsid "}) {
    Demo demo(run({"-n", "1"}) +
              shell("(" + prefix + "sh -c 'echo orphan $$; exec sleep 600' &); sleep 600"));
    const pid_t orphan = number_after(demo, "] orphan ");
    const std::string parent = "PPid:\t" + std::to_string(demo.process().pid()) + "\n";
    until([&] { return has(contents_of("/proc/" + std::to_string(orphan) + "/status"), parent); });
    ::kill(orphan, SIGKILL);
    until([orphan] { return state_of(orphan) == 0; });
  }
}

TEST(Run, RestartsRanksWhileNobodyReadsItsOutput) {
  const TemporaryDirectory directory;
  const std::string lives = directory.path() + "/lives";
  // Each life of rank 1 prints less than its own pipe holds, and rank 0 prints without end.
  tools::Child stalled(
      {.argv = run({"-n", "2", "--restart"}) +
               shell("[ $RANK = 0 ] && exec yes; seq 9000; echo $MANYWORLD_RESTART_COUNT >" +
                     lives + "; [ $MANYWORLD_RESTART_COUNT = 3 ]"),
       .capture = tools::Capture::output_and_errors});
  until([&] { return contents_of(lives) == "3\n"; });
  for (int last_lines = 0; last_lines < 4;) {
    const std::optional<std::string> line = stalled.read_line(patience);
    ASSERT_TRUE(line);
    last_lines += *line == "[rank 1] 9000" ? 1 : 0;
  }
}

TEST(Run, AStalledOutputHoldsUpNeitherTheDurationNorTheCommandsOwnLines) {
  tools::Child stalled({.argv = run({"-n", "1", "--duration", "200ms", "yes"}),
                        .capture = tools::Capture::separately});
  const auto deadline = tools::Child::Clock::now() + patience;
  for (std::string line; !has(line, "--duration has passed");) {
    line = stalled.read_error_line(deadline).value();
  }
  EXPECT_EQ(stalled.wait_for(patience), tools::ExitStatus{.code = 0});
}

TEST(Run, CtrlCReachesAFrozenRankAndStillWritesTheReport) {
  const TemporaryDirectory directory;
  const std::string report = directory.path() + "/report.html";
  Demo demo(run({"-n", "1", "--chaos", "freeze", "--interval", "10ms", "--freeze-for", "1h",
                 "--grace", "1h", "--report", report, "--", "sleep", "600"}));
  const pid_t rank = number_after(demo, "rank 0 is pid ");
  until([rank] { return state_of(rank) == 'T'; });
  demo.process().signal_group(SIGINT);
  EXPECT_EQ(demo.await_exit().signal, SIGINT);
  EXPECT_TRUE(has(contents_of(report), "class=\"frozen\" style"));
}

TEST(Run, EndsWhenItsReaderGoesOrStalls) {
  tools::Child gone({.argv = run({"-n", "1", "yes"})});
  ASSERT_EQ(gone.read_line(patience), "[rank 0] y");
  gone.close_output();
  EXPECT_EQ(gone.wait_for(patience), tools::ExitStatus{.signal = SIGPIPE});

  tools::Child stalled({.argv = run({"-n", "1", "yes"})});
  ASSERT_EQ(stalled.read_line(patience), "[rank 0] y");
  stalled.signal(SIGTERM);
  await_death(stalled.pid());  // Nobody reads meanwhile.
}

TEST(Run, RefusesBadFlagsByNameAndStartsNothing) {
  const std::vector<std::pair<Words, std::string>> cases{
      {{"-n", "0"}, "-n \"0\""},
      {{"-n", "2x\x1b"}, "2x\\x1b"},
      {{}, "is required"},
      {{"-n", "2", "--restrat"}, "no such flag"},
      {{"-n", "2", "--restart=false"}, "restart"},
      {{"-n", "2", "--chaos", "kill,melt"}, "give kill, freeze"},
      {{"-n", "2", "--seed", "1"}, "--chaos"},
      {{"-n", "2", "--chaos", "kill", "--seed", "-1"}, "--seed"},
      {{"-n", "2", "--chaos", "kill", "--victims", "2"}, "from 0 to 1"},
      {{"-n", "2", "--duration", "1,5"}, "--duration"},
      {{"-n", "2", "--duration", "nan"}, "--duration"},
      {{"-n", "2", "--master-addr", "host:80"}, "--master-port"},
      {{"-n", "2", "--nnodes", "2"}, "--master-addr"},
      {{"-n", "2", "--nnodes", "2", "--master-addr", "localhost"}, "set MANYWORLD_TOKEN"},
      {{"-n", "2", "--master-addr", "29500"}, "--master-port"},
      {{"-n", "2", "--job-id", " "}, "--job-id"},
      {{"-n", "2", "--job-id", "--restart"}, "the value is missing"},
      {{"-n", "2", "--report", "--restart"}, "the value is missing"},
      {{"-n", "2", "--report", "/no/such/folder/report.html"}, "no such file"}};
  for (const auto& [flags, complaint] : cases) {
    Demo demo(run(flags) + shell("echo started"));
    EXPECT_EQ(demo.await_exit().code, 2) << complaint;
    EXPECT_EQ(demo.count_text(complaint), 1U) << complaint;
    EXPECT_EQ(demo.count_text("started"), 0U);
  }
}

TEST(Run, NamesATemporaryFolderThatIsMissing) {
  const TemporaryDirectory directory;
  Demo demo(Words{"env", "TMPDIR=" + directory.path() + "/missing"} +
            run({"-n", "1", "--chaos", "kill", "true"}));
  EXPECT_EQ(demo.await_exit().code, 1);
  EXPECT_EQ(demo.count_text("TMPDIR, which is \"" + directory.path() + "/missing\""), 1U);
}

TEST(Run, BlamesAVariableForItsOwnBadValue) {
  for (const std::string name : {"MASTER_ADDR", "MASTER_PORT"}) {
    Demo demo(Words{"env", name + "=tcp://127.0.0.1:1"} + run({"-n", "1", "true"}));
    EXPECT_EQ(demo.await_exit().code, 2);
    EXPECT_EQ(demo.count_text(name + " \"tcp://"), 1U);
  }
}

Words faults_told_by(const Demo& demo) {
  Words faults;
  for (const std::string& line : demo.lines()) {
    if (has(line, ": kill rank") || has(line, ": freeze rank"))
      faults.push_back(line.substr(line.find(']')));
  }
  return faults;
}

TEST(Chaos, RepeatsItsFaultsAndAdmitsThatItCannotSeeIntoOtherPrograms) {
  const auto first_faults = [](const std::string& seed) {
    Demo demo(
        run({"-n", "4", "--chaos", "Freeze, kill", "--seed", seed, "--warmup", "0", "--interval",
             "1ms", "--down-for", "0", "--freeze-for", "1ms", "--", "sleep", "600"}));
    demo.await_text("fault 6: not observed");
    demo.process().signal(SIGTERM);
    demo.await_exit();
    EXPECT_EQ(demo.count_text("NOT OBSERVED: "), 1U);
    EXPECT_EQ(demo.count_text("PASSED"), 0U);
    Words faults = faults_told_by(demo);
    faults.resize(6);
    return faults;
  };
  const Words faults = first_faults("7");
  EXPECT_EQ(first_faults("7"), faults);
  EXPECT_NE(first_faults("8"), faults);
}

TEST(Chaos, SeesAProgramNoticeAndHealAndKeepsItsNamesText) {
  const Variable timeout("MANYWORLD_TIMEOUT", seconds(short_timeout / 4));
  const TemporaryDirectory directory;
  const std::string report = directory.path() + "/report.html";
  Demo demo(
      run({"-n", "3", "--chaos", "kill,freeze", "--seed", "1", "--interval", "0.2", "--down-for",
           "0", "--freeze-for", seconds(short_timeout / 2), "--report", report}) +
      idler({odd_name}));
  demo.await_text("after the restart");
  demo.await_text("after the thaw");
  demo.process().signal(SIGTERM);
  demo.await_exit();
  EXPECT_EQ(demo.count_text("PASSED"), 1U);
  EXPECT_GE(demo.count_text("\\x1b[2J\\x09\\x0a\\xff \xc3\xa9"), 2U);
  EXPECT_EQ(demo.count_text("\x1b"), 0U);

  const std::string page = contents_of(report);
  for (const std::string mark : {"kill", "freeze", "noticed", "healed"}) {
    EXPECT_TRUE(has(page, "class=\"" + mark + "\" style")) << mark;
  }
  EXPECT_TRUE(has(page, "<bdi>&#60;script&#62;alert(&#39;&#38;&#39;)&#60;/script&#62;&#34;\\x1b"));
  for (const char* never : {"<script", "\x1b", "\xff", "http:", "https:", "src="}) {
    EXPECT_FALSE(has(page, never)) << never;
  }
}

TEST(Chaos, CallsAPoolsReplicasByTheirNames) {
  const TemporaryDirectory directory;
  const std::string report = directory.path() + "/report.html";
  Demo demo(run({"-n", "3", "--chaos", "kill", "--victims", "2", "--interval", "0.2", "--down-for",
                 "0", "--report", report, "--", MANYWORLD_POOL_MEMBER, "<i>/pod-"}));
  demo.await_text("after the restart");
  demo.process().signal(SIGTERM);
  demo.await_exit();
  EXPECT_GE(demo.count_text("kill rank 2, replica \"<i>/pod-2\""), 1U);

  const std::string page = contents_of(report);
  for (const std::string rank : {"1", "2"}) {
    EXPECT_TRUE(has(page, "<bdi>&#60;i&#62;/pod-" + rank + "</bdi>")) << rank;
  }
  EXPECT_TRUE(has(page, "the world of replica &#34;&#60;i&#62;/pod-2&#34;"));
  EXPECT_TRUE(has(page, "rank 0</div>"));
  for (const char* never : {"<i>", "replica/", "link/"}) {
    EXPECT_FALSE(has(page, never)) << never;
    if (never[0] != '<') {
      EXPECT_EQ(demo.count_text(std::string("in world \"") + never), 0U);
    }
  }
}

TEST(Chaos, FailsWhenASurvivorCrashesOrAWorldDoesNotHeal) {
  const Words kills = run({"-n", "2", "--chaos", "kill", "--victims", "1", "--interval", "0.2"});
  Demo crashes(kills + idler({"w", "crash"}));
  EXPECT_EQ(crashes.await_exit().code, 3);
  EXPECT_EQ(crashes.count_text("FAILED: rank 0 exited with status 3"), 1U);

  Demo leaves(kills + Words{"--patience", "0.1"} + idler({"w", "leave"}));
  leaves.await_text("did not heal within");
  leaves.process().signal(SIGTERM);
  leaves.await_exit();
  EXPECT_EQ(leaves.count_text("FAILED: rank 1 did not heal after the kill"), 1U);
}

TEST(Chaos, EndsAfterItsDurationWithTheVerdictAsItsStatus) {
  const Words flags =
      run({"-n", "1", "--chaos", "kill", "--interval", "1h", "--duration", "200ms"});
  Demo quiet(flags + shell("sleep 600"));
  EXPECT_EQ(quiet.await_exit().code, 0);
  EXPECT_EQ(quiet.count_text("no kill fits into --duration"), 1U);
  EXPECT_EQ(quiet.count("NOT OBSERVED: the run ended before any fault"), 1U);

  Demo fails_once(run({"-n", "1", "--chaos", "kill", "--interval", "1h", "--restart"}) +
                  shell("[ $MANYWORLD_RESTART_COUNT = 1 ]"));
  EXPECT_EQ(fails_once.await_exit().code, 1);
}

TEST(Chaos, FailsWhenARankCrashesWhileItStops) {
  Demo demo(run({"-n", "1", "--chaos", "kill", "--interval", "1h"}) +
            shell("ulimit -c 0; trap 'kill -SEGV $$' TERM; echo armed; while :; do sleep 1; done"));
  demo.await_text("] armed");
  demo.process().signal(SIGTERM);
  demo.await_exit();
  EXPECT_EQ(demo.count_text("FAILED: rank 0 was killed by signal 11"), 1U);
}

class Status : public ::testing::Test {
 protected:
  Status() {
    std::ofstream(token_file()) << "a secret\n";
    WorldOptions options{
        .name = odd_name, .size = 3, .address = port_.address(), .timeout = long_timeout};
    const World host = host_.join(options);
    options.rank = 1;
    finish(member_.join(options).send(Tensor::of({1.0F, 2.0F}), 0));
    until([&] { return host.status().peers[0].queued_messages == 1; });
  }

  [[nodiscard]] std::string token_file() const { return directory_.path() + "/token"; }
  [[nodiscard]] Words command() const { return {MANYWORLD_COMMAND, "status", port_.address()}; }

  std::string output_of(const Words& flags) const { return output_of(port_.address(), flags); }
  std::string output_of(const std::string& address, const Words& flags) const {
    Demo demo(Words{MANYWORLD_COMMAND, "status", address, "--token-file", token_file()} + flags);
    EXPECT_EQ(demo.await_exit().code, 0);
    std::string text;
    for (const std::string& line : demo.lines()) text += line + "\n";
    EXPECT_FALSE(has(text, "\xff"));
    EXPECT_FALSE(has(text, "\x1b"));
    return text;
  }

 private:
  TemporaryDirectory directory_;
  Port port_;
  WorldManager host_{{.log_level = LogLevel::off, .token = "a secret"}};
  WorldManager member_{{.log_level = LogLevel::off, .token = "a secret"}};
};

TEST_F(Status, ShowsWorldsPeersQueuesAndReasonsInEachFormat) {
  const std::string table = output_of({});
  EXPECT_TRUE(has(table, "\\x1b[2J\\x09\\x0a\\xff \xc3\xa9\": NOT READY\n")) << table;
  for (const char* part : {"rank 2 is missing", "connected", "shm    no ", "encrypted", "1 ("}) {
    EXPECT_TRUE(has(table, part)) << part;
  }

  const nlohmann::json world = nlohmann::json::parse(output_of({"--json"})).at("worlds").at(0);
  std::string name = odd_name;
  EXPECT_EQ(world.at("name"), name.replace(name.find('\xff'), 1, "\xef\xbf\xbd"));
  EXPECT_EQ(world.at("ready"), false);
  EXPECT_EQ(world.at("peers").at(0).at("pid"), ::getpid());
  EXPECT_EQ(world.at("peers").at(0).at("queued_messages"), 1);
  EXPECT_EQ(world.at("peers").at(0).at("link_encrypted"), false);
  EXPECT_EQ(world.at("peers").at(1).at("connected"), false);

  EXPECT_TRUE(has(output_of({"--prometheus"}), "# TYPE manyworld_"));
}

class NamedReplica {
 public:
  NamedReplica(const Pool& pool, int stage, const std::string& name)
      : replica_({.address = pool.address(),
                  .stage = stage,
                  .world = {.timeout = long_timeout},
                  .manager = {.log_level = LogLevel::off, .token = "a secret"},
                  .name = name}),
        running_(std::async(std::launch::async, [this] {
          return replica_.run(Handler([](Message message) { return message; }));
        })) {}
  ~NamedReplica() { replica_.close(); }

 private:
  Replica replica_;
  std::future<Result<void>> running_;
};

TEST_F(Status, ShowsAPoolsReplicasByNameAndItsEmptyStage) {
  Pool pool({.address = "127.0.0.1:0",
             .stages = 2,
             .world = {.timeout = long_timeout},
             .manager = {.log_level = LogLevel::off, .token = "a secret"}});
  const auto json = [&] { return nlohmann::json::parse(output_of(pool.address(), {"--json"})); };
  const auto series = [&] { return series_in(output_of(pool.address(), {"--prometheus"})); };
  const NamedReplica first(pool, 0, "rack/7\x1b");
  until([&] { return pool.status().replicas.size() == 1; });

  const std::string table = output_of(pool.address(), {});
  EXPECT_TRUE(has(table, "\nNOT READY: ") && has(table, "stage 1")) << table;
  EXPECT_TRUE(has(table, "\n  rack/7\\x1b  connected")) << table;
  EXPECT_FALSE(has(table, "replica/") || has(table, ": ready")) << table;
  EXPECT_EQ(json().at("ready"), false);
  EXPECT_TRUE(has(json().at("not_ready"), "stage 1"));
  EXPECT_EQ(json().at("worlds").at(0).at("replica"), "rack/7\x1b");
  EXPECT_EQ(series().at("ready"), 0);
  EXPECT_EQ(series().at(R"(world_ready{world="replica/rack/7\\x1b"})"), 1);

  {
    const NamedReplica twin(pool, 1, "twin");
    const NamedReplica other_twin(pool, 1, "twin");
    finish(pool.wait_ready());
    until([&] { return pool.status().replicas.size() == 3 && json().at("ready") == true; });
    EXPECT_FALSE(has(output_of(pool.address(), {}), "NOT READY"));
    EXPECT_EQ(series().at("ready"), 1);
    EXPECT_EQ(series().at("worlds"), 3);
  }
  until([&] { return has(json().at("not_ready"), "stage 1"); });
}

class TwoMachines : public ::testing::Test {
 protected:
  void SetUp() override {
    if (const std::optional<std::string> obstacle = network_.create(2)) {
      GTEST_SKIP() << "network namespaces need root and iproute2: " << *obstacle;
    }
  }

  static Words on(int host, const Words& variables) {
    return tools::Network::on(host) + Words{"env"} + variables;
  }
  static Words status() { return {MANYWORLD_COMMAND, "status", tools::Network::address(0)}; }

  /// Asks again until the answer has `text`.
  static void await_answer(const Words& command, const std::string& text) {
    until([&] {
      Demo demo(command);
      demo.await_exit();
      return demo.count_text(text) != 0;
    });
  }

 private:
  tools::Network network_;
};

TEST_F(TwoMachines, ARunWithATokenFormsAndItsStatusSaysThatItIsEncrypted) {
  const Words token{"MANYWORLD_TOKEN=a secret", "MANYWORLD_TIMEOUT=" + seconds(long_timeout)};
  const Words flags =
      run({"-n", "1", "--nnodes", "2", "--master-addr", tools::Network::address(0)});
  const Demo first(on(0, token) + flags + idler({"w"}));
  const Demo second(on(1, token) + flags + Words{"--node-rank", "1"} + idler({"w"}));
  await_answer(on(1, token) + status(), "tcp    yes ");
}

TEST_F(TwoMachines, StatusWithNoTokenNeedsACommonSocketDirectory) {
  const TemporaryDirectory volume;
  const Demo host(
      on(0, {"RANK=0", "WORLD_SIZE=2", "MASTER_ADDR=" + tools::Network::address(0),
             "MASTER_PORT=29500", "SOCKET_DIRECTORY=" + volume.path(), MANYWORLD_IDLER, "w"}));
  await_answer(on(1, {}) + status() + Words{"--socket-directory", volume.path()}, "NOT READY");
  Demo stranger(on(1, {}) + status());
  EXPECT_EQ(stranger.await_exit().code, 1);
  EXPECT_EQ(stranger.count_text("MANYWORLD_TOKEN"), 1U);
}

TEST_F(Status, SaysWhyThereIsNoAnswer) {
  Demo no_token(command());
  EXPECT_EQ(no_token.await_exit().code, 1);
  EXPECT_EQ(no_token.count_text("token"), 1U);

  const Port unused;
  Demo nobody({MANYWORLD_COMMAND, "status", unused.address()});
  EXPECT_EQ(nobody.await_exit().code, 1);
  EXPECT_EQ(nobody.count_text("refused"), 1U);

  Demo bad_port({MANYWORLD_COMMAND, "status", "127.0.0.1:99999"});
  EXPECT_EQ(bad_port.await_exit().code, 2);
}

}  // namespace
}  // namespace manyworld::test

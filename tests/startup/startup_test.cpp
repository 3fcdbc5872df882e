// Start-up: what the variables and init methods mean, how hosts are found, and real launchers.
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#include <filesystem>
#include <fstream>
#include <iterator>

#include "mock_store.hpp"
#include "process/child.hpp"
#include "support/fixture.hpp"

namespace manyworld::test {
namespace {

using Variables = std::map<std::string, std::string>;
using Words = std::vector<std::string>;

const Variables usual{
    {"MASTER_ADDR", "leader"}, {"MASTER_PORT", "23456"}, {"RANK", "2"}, {"WORLD_SIZE", "4"}};

/// A base, so that it outlasts the test's managers: a host would write a deleted file again.
struct WithScratch {
  tools::TemporaryDirectory scratch;
};

class Startup : protected WithScratch, public WorldTest {
 protected:
  void TearDown() override { set({}); }

  /// Replaces what the last call set. The first of two values for a variable counts.
  void set(Variables variables, const Variables& more = {}) {
    for (const auto& [name, value] : current_) unsetenv(name.c_str());
    variables.insert(more.begin(), more.end());
    for (const auto& [name, value] : variables) setenv(name.c_str(), value.c_str(), 1);
    current_ = variables;
  }

  static std::string summary(const StartupOptions& given = {}) {
    const WorldOptions options = options_from_env(given);
    return std::to_string(options.rank) + "/" + std::to_string(options.size) + " " +
           options.address + options.lookup;
  }

  static std::string complaint(const std::function<void()>& call) {
    const Error error = thrown_by(call);
    EXPECT_TRUE(is(error, Errc::invalid_argument));
    return error.cause;
  }

  static WorldOptions through(const std::string& method, int size = 2, std::string name = "a") {
    WorldOptions options = options_from_env({method, 0, size, std::move(name)});
    options.network_interface = "lo";
    options.timeout = long_timeout;
    return options;
  }

  std::string content() const {
    std::ifstream in(file);
    return {std::istreambuf_iterator<char>(in), {}};
  }

  /// Ends the host, starts another with the same options, and waits until `member` has found it.
  World restart(const World& host, const World& member, const WorldOptions& options) {
    const Peer old = await_peer(member, 0);
    owner(host).manager().close().value();
    World next = join(options, 0);
    await_peer(member, 0, old);
    await_peer(next, member.rank());
    return next;
  }

  const std::string folder = scratch.path();
  const std::string file = folder + "/shared";

 private:
  Variables current_;
};

TEST_F(Startup, ReadsEachLaunchersVariablesAndPrefersTheInnermost) {
  Variables variables{{"MASTER_ADDR", "::1"}, {"MASTER_PORT", "7"}};
  EXPECT_EQ(local_rank_from_env(), std::nullopt);
  int rank = 0;
  for (const Words& names : std::vector<Words>{
           {"SLURM_PROCID", "SLURM_NTASKS", "SLURM_LOCALID"},
           {"PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID"},
           {"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK"},
           {"RANK", "WORLD_SIZE", "LOCAL_RANK"}}) {
    const std::string digit = std::to_string(++rank);
    variables.insert({{names[0], digit}, {names[1], "1" + digit}, {names[2], digit}});
    set(variables);
    EXPECT_EQ(summary(), std::string(digit).append("/1").append(digit).append(" [::1]:7"));
    EXPECT_EQ(local_rank_from_env(), rank);
  }
  set({{"RANK", ""}, {"SLURM_PROCID", "3"}, {"SLURM_NTASKS", "99"}}, usual);
  EXPECT_EQ(summary(), "3/4 leader:23456");
  set({{"MASTER_ADDR", "::1"},
       {"MASTER_PORT", "7"},
       {"SLURM_PROCID", "1"},
       {"SLURM_NTASKS", "8"},
       {"SLURM_STEP_NUM_TASKS", "2"}});
  EXPECT_EQ(summary(), "1/2 [::1]:7");
}

TEST_F(Startup, ExplicitValuesOverrideTheEnvironment) {
  set(usual);
  EXPECT_EQ(summary({"env://"}), "2/4 leader:23456");
  EXPECT_EQ(summary({.size = 8, .address = "other"}), "2/8 other:23456");
  EXPECT_EQ(summary({.address = "other:1"}), "2/4 other:1");
  EXPECT_EQ(summary({"TCP://[::1]:5/"}), "2/4 [::1]:5");
  EXPECT_EQ(summary({"tcp://a:5?rank=1&world_size=3"}), "1/3 a:5");
  EXPECT_EQ(summary({"file:///x?rank=1&world_size=3", 0}), "0/3 file:///x");
  set({{"RANK", "junk"}, {"MASTER_PORT", "junk"}});
  EXPECT_EQ(summary({"tcp://a:5", 1, 2}), "1/2 a:5");
}

TEST_F(Startup, AcceptsSpacesQuotesAndCarriageReturns) {
  set({{"MASTER_ADDR", "\"leader\"\r"},
       {"MASTER_PORT", " ' 23456 ' "},
       {"RANK", "\t+02\r\n"},
       {"WORLD_SIZE", "\"'4'\""},
       {"LOCAL_RANK", "'1'"},
       {"GLOO_SOCKET_IFNAME", "\"absent0, lo\"\r"}});
  EXPECT_EQ(summary({" 'env://'\r"}), "2/4 leader:23456");
  EXPECT_EQ(local_rank_from_env(), 1);
  EXPECT_TRUE(join(options_from_env("file://" + file), 0).address().starts_with("127.0.0.1:"));
}

TEST_F(Startup, NamesWhatIsMissingOrWrong) {
  for (const Words& row : std::vector<Words>{{"RANK", "", "RANK is not set"},
                                             {"WORLD_SIZE", " ", "WORLD_SIZE is not set"},
                                             {"MASTER_ADDR", "''", "MASTER_ADDR is not set"},
                                             {"MASTER_PORT", "", "MASTER_PORT is not set"},
                                             {"RANK", "1.0", "RANK is \"1.0\""},
                                             {"RANK", "-1", "RANK is \"-1\""},
                                             {"RANK", "\x1b[2J", "RANK is \"\\x1b[2J\""},
                                             {"RANK", "4", "RANK is 4, but WORLD_SIZE is 4"},
                                             {"WORLD_SIZE", "0", "WORLD_SIZE is 0"},
                                             {"WORLD_SIZE", "4294967300", "WORLD_SIZE is \""},
                                             {"MASTER_PORT", "http", "MASTER_PORT is \"http\""},
                                             {"MASTER_PORT", "65536", "MASTER_PORT is 65536"},
                                             {"MASTER_PORT", "0", "MASTER_PORT is 0"},
                                             {"MASTER_ADDR", "a b", "MASTER_ADDR \"a b\""},
                                             {"MASTER_ADDR", "a:1", "but MASTER_PORT is 23456"}}) {
    set({{row[0], row[1]}}, usual);
    EXPECT_TRUE(contains(complaint([] { options_from_env(); }), row[2]));
  }
  set({{"LOCAL_RANK", "x"}, {"GLOO_SOCKET_IFNAME", "absent0"}}, usual);
  for (const Words& row : std::vector<Words>{{"zeus://a:1", "unknown scheme \"zeus\""},
                                             {"a:1", "no scheme"},
                                             {"tcp://a", "no port"},
                                             {"tcp://a:b", "the port is not a number"},
                                             {"file://", "no path"},
                                             {"env://a:1", "takes no address"},
                                             {"env://?rank=x", "rank is \"x\""},
                                             {"env://?size=2", "unknown parameter \"size\""}}) {
    EXPECT_TRUE(contains(complaint([&] { options_from_env(row[0]); }), row[1]));
  }
  EXPECT_TRUE(contains(complaint([] { local_rank_from_env(); }), "LOCAL_RANK"));
  EXPECT_TRUE(contains(complaint([&] { join(options_from_env(), 2); }),
                       "(GLOO_SOCKET_IFNAME) is \"absent0\""));
}

TEST_F(Startup, TakesTheJobIdOfTheInnermostLauncherForThatLaunchersOwnRanks) {
  const auto job = [this](const Variables& variables, const Variables& more = {}) {
    set(variables, more);
    return options_from_env("tcp://a:1", 2, 4).job;
  };
  Variables all{{"SLURM_JOB_ID", "77"}, {"SLURM_PROCID", "2"}, {"SLURM_NTASKS", "4"}};
  EXPECT_EQ(job(all), "77");
  EXPECT_EQ(job(usual, all), "77") << "job scripts copy Slurm's rank to RANK";
  EXPECT_EQ(job({{"SLURM_NTASKS", "1"}}, all), "") << "each task of an array has its own id";
  EXPECT_EQ(job({{"SLURM_PROCID", "junk"}}, all), "");
  all.insert({"PMIX_NAMESPACE", "mpi"});
  EXPECT_EQ(job(all), "77") << "srun sets that one too, and anew for each step";
  all.insert({{"OMPI_COMM_WORLD_RANK", "2"}, {"OMPI_COMM_WORLD_SIZE", "4"}});
  EXPECT_EQ(job(all), "mpi");
  all.insert({{"TORCHELASTIC_RUN_ID", "'torch'\r"}, {"RANK", "2"}, {"WORLD_SIZE", "4"}});
  EXPECT_EQ(job(all), "torch");
  EXPECT_EQ(job({{"TORCHELASTIC_RUN_ID", "none"}}, all), "");
  EXPECT_EQ(job({{"RANK", "0"}}, all), "");
  EXPECT_EQ(job({{"WORLD_SIZE", "3"}}, all), "");
  EXPECT_EQ(job({{"ROLE_WORLD_SIZE", "2"}}, all), "");
  EXPECT_EQ(job({{"MANYWORLD_JOB", "mine"}, {"RANK", "0"}}, all), "mine");
  EXPECT_EQ(job({{"MANYWORLD_JOB", "None"}}, all), "");
}

WorldOptions of_job(WorldOptions options, std::string job) {
  options.job = std::move(job);
  return options;
}

TEST_F(Startup, AMemberOfAnotherJobIsRefusedAndOneWithNoIdIsNot) {
  const WorldOptions shared = options(4);
  const World host = join(of_job(shared, "left"), 0);
  const Error error = await_closed(join(of_job(shared, "right\x1b"), 1));
  EXPECT_TRUE(is(error, Errc::incompatible));
  EXPECT_TRUE(contains(error.cause, "job \"left\""));
  EXPECT_TRUE(contains(error.cause, "job \"right\\x1b\""));
  until([&] { return owner(host).warnings("belongs to job") == 1; });
  EXPECT_EQ(status_of(host, 1).counters.sessions, 0U);

  join(of_job(shared, " left\n"), 1);
  join(of_job(shared, "none"), 2);
  const World last = join(shared, 3);
  finish(host.wait_ready());
  talk(host, last);
  EXPECT_TRUE(contains(complaint([&] { join(of_job(shared, std::string(1025, 'x')), 1); }), "job"));
}

TEST_F(Startup, AMemberOutlastsAnotherJobOnItsDeadHostsPort) {
  const WorldOptions own = of_job(options(), "own");
  const auto [host, member] = form_pair(own);
  owner(host).manager().close().value();

  WorldOptions other = of_job(own, "other");
  other.size = 3;  // By itself, another size would close the member's world.
  const World squatter = join(other, 0);
  await_reason(member, "belongs to job \"other\"");
  talk(squatter, join(other, 1));
  owner(squatter).manager().close().value();

  await_peer(join(own, 0), 1);
  EXPECT_FALSE(member.status().closed);
}

TEST_F(Startup, OnlyKubeflowsMasterPodListensBeyondLocalhost) {
  set({{"MASTER_ADDR", "localhost"}, {"RANK", "0"}, {"HOSTNAME", "job-master-0"}}, usual);
  EXPECT_EQ(options_from_env().listen_address, "0.0.0.0");
  set({{"MASTER_ADDR", "localhost"}, {"RANK", "0"}, {"HOSTNAME", "laptop"}}, usual);
  EXPECT_EQ(options_from_env().listen_address, "");
}

TEST_F(Startup, AFileServesSeveralWorldsAndARestartedHost) {
  const WorldOptions three = through("file://" + file, 3);
  const World early = join(three, 2);
  await_reason(early, "has not published");
  const World middle = join(three, 1);
  const World host = join(three, 0);
  const auto [other_host, other] = form_pair(owner(middle), through("file://" + file, 2, "b a\n"));
  finish(early.wait_ready());
  talk(early, middle);
  talk(other_host, other);
  finish(restart(host, early, three).wait_ready());
}

TEST_F(Startup, AStaleListingLeadsNowhereAndHoldsNobodyUp) {
  // Where the last run's host was, there is now another job's, or one that is frozen.
  const World stranger = join(options(2, "a"), 0);
  const Port& frozen = reserve_port();
  const Socket kernel = Socket::listen(frozen.number());
  const std::string before = std::string("\0\1junk\nmanyworld 7 ", 19) + stranger.address() +
                             " a\r\nmanyworld 8 " + frozen.address() + " b\nmanyworld 9 127.0";
  std::ofstream(file) << before;
  const World first = join(through("file://" + file), 1);
  const World second = join(through("file://" + file, 2, "b"), 1);
  await_reason(first, "is gone");
  Socket dial;
  until([&] { return static_cast<bool>(dial = kernel.accept()); });

  finish(join(through("file://" + file), 0).wait_ready());
  finish(join(through("file://" + file, 2, "b"), 0).wait_ready());
  EXPECT_EQ(status_of(stranger, 1).counters.sessions, 0U);
  EXPECT_TRUE(content().starts_with(before));
}

TEST_F(Startup, AHostWritesADeletedFileAgain) {
  const World host = join(through("file://" + file), 0);
  std::filesystem::remove(file);
  finish(join(through("file://" + file), 1).wait_ready());
}

TEST_F(Startup, AHostThatHasLeftOrClosedWritesItsFileNoMore) {
  for (int round = 0; round < 200; ++round) {
    const std::string path = file + std::to_string(round);
    WorldManager host;
    const World world = host.join(through("file://" + path));
    round % 2 == 0 ? finish(world.leave()) : host.close().value();
    ASSERT_TRUE(std::filesystem::remove(path));
  }
  EXPECT_TRUE(scratch.empty());
}

TEST_F(Startup, APathWithTooFewSlashesWorksOrSaysHowItWasRead) {
  const World host = join(through("file:/" + file), 0);
  finish(join(through("file://localhost" + file), 1).wait_ready());

  ASSERT_EQ(mkfifo((folder + "/pipe").c_str(), 0600), 0);
  const std::string here = std::filesystem::current_path();
  for (const Words& row : std::vector<Words>{
           {"file:/" + folder + "/absent/x", "\"" + folder + "/absent/x\", which is how"},
           {"file://absent/x", "\"" + here + "/absent/x\", which is how"},
           {"file://" + folder, "is a directory"},
           {"file://" + folder + "/pipe", "not a regular file"}}) {
    for (const int rank : {0, 1}) {
      EXPECT_TRUE(contains(complaint([&] { join(through(row[0]), rank); }), row[1]));
    }
  }
  // Not even root can write to this one.
  EXPECT_TRUE(contains(complaint([&] { join(through("file:///proc/self/status"), 0); }),
                       "cannot write the file \"/proc/self/status\""));
}

TEST_F(Startup, AStoreThatHoldsMasterPortCarriesTheAddressEvenIfItComesLateOrGoes) {
  const Port& port = reserve_port();
  set({{"MASTER_ADDR", "127.0.0.1"},
       {"MASTER_PORT", std::to_string(port.number())},
       {"TORCHELASTIC_USE_AGENT_STORE", "True"}});
  EXPECT_EQ(summary({"tcp://" + port.address(), 0, 2}), "0/2 store://" + port.address());
  EXPECT_EQ(summary({"tcp://a:1", 0, 2}), "0/2 a:1");
  const WorldOptions options = through("env://", 3);
  const World first = join(options, 0);
  const World member = join(options, 1);
  await_reason(first, "cannot use the store at " + port.address());
  std::optional<MockStore> store(port);
  restart(first, member, options);

  // The host fills a store that has come back empty.
  store.emplace(port);
  finish(join(options, 2).wait_ready());
}

TEST_F(Startup, AMemberWhoseLookupFailsDialsTheLastAddressThatItKnew) {
  WorldOptions options = through("file://" + file);
  TestManager& process = start();
  // This one keeps the manager's port open.
  const World keeper = process.join(through("file://" + folder + "/other", 2, "keeper"), 0);
  const auto [host, member] = form_pair(process, options);
  const Peer old = await_peer(member, 0);
  std::filesystem::remove(file);
  finish(host.leave());
  options.lookup = "file://" + folder + "/other";
  process.join(options, 0);
  await_peer(member, 0, old);
}

#if defined(MANYWORLD_TEST_GLOO)
int ipv4_sockets() {
  int count = 0;
  for (int fd = 0; fd < 1024; ++fd) {
    sockaddr_storage address{};
    socklen_t size = sizeof address;
    getpeername(fd, reinterpret_cast<sockaddr*>(&address), &size);
    count += address.ss_family == AF_INET ? 1 : 0;
  }
  return count;
}

TEST_F(Startup, GlooKeepsALocalPeerOnIpv4LoopbackWhateverTheHostsAddress) {
  if (!has_ipv6()) GTEST_SKIP() << "this machine has no ::1";
  for (const std::string name : {"", "lo"}) {
    set({{"GLOO_SOCKET_IFNAME", name}});
    WorldOptions options = options_from_env("tcp://" + reserve_port().address("[::1]"), 0, 2);
    options.backend = Backend::gloo;
    options.timeout = long_timeout;
    const int before = ipv4_sockets();
    const auto [host, member] = form_pair(options);
    talk(host, member);
    EXPECT_EQ(ipv4_sockets() - before, 2);
  }
}
#endif

/// Runs the commands at the same time, and returns what they printed. All must succeed.
std::string run(const std::vector<Words>& commands, const Variables& variables) {
  std::list<tools::Child> children;
  for (const Words& argv : commands) {
    children.emplace_back(tools::ChildOptions{argv, variables, tools::Capture::output_and_errors});
  }
  std::string output;
  for (tools::Child& child : children) {
    const std::optional<tools::ExitStatus> status = child.wait_for(3 * patience);
    while (const auto line = child.read_line(moment)) output += *line + "\n";
    EXPECT_TRUE(status && status->success()) << output;
  }
  return output;
}

bool works(const std::string& script) {
  tools::Child shell({{"sh", "-c", script}, {}, tools::Capture::output_and_errors});
  return shell.wait_for(patience).value_or(tools::ExitStatus{}).success();
}

void expect_four_ranks(const std::string& output, int per_node) {
  for (int rank = 0; rank < 4; ++rank) {
    EXPECT_TRUE(contains(output, "rank " + std::to_string(rank) + " of 4, local " +
                                     std::to_string(rank % per_node) + ", heard " +
                                     std::to_string(2 * (6 - rank))));
  }
  EXPECT_FALSE(contains(output, "listens on [::]"));
  EXPECT_FALSE(contains(output, "listens on 0.0.0.0"));
}

std::string torchrun() {
  const char* prefix = std::getenv("MANYWORLD_TORCH_ENV");
  const std::string path = std::string(prefix != nullptr ? prefix : "") + "/bin/torchrun";
  return prefix != nullptr && std::filesystem::exists(path) ? path : "";
}

TEST_F(Startup, UnderTorchrunAlsoAfterARestart) {
  if (torchrun().empty()) GTEST_SKIP() << "MANYWORLD_TORCH_ENV names no prefix with bin/torchrun";
  const std::string output = run({{torchrun(), "--no-python", "--nproc_per_node=4",
                                   "--max-restarts=1", "--local-addr=127.0.0.1", MANYWORLD_RANK}},
                                 {{"CRASH_ONCE", "1"}});
  expect_four_ranks(output, 4);
  EXPECT_FALSE(contains(output, "job \"\""));
}

TEST_F(Startup, UnderTwoTorchrunAgents) {
  if (torchrun().empty()) GTEST_SKIP() << "MANYWORLD_TORCH_ENV names no prefix with bin/torchrun";
  const std::string port = "--master-port=" + std::to_string(reserve_port().number());
  const auto agent = [&](const char* node) {
    return Words{torchrun(),
                 "--no-python",
                 "--nnodes=2",
                 "--nproc_per_node=2",
                 "--node-rank",
                 node,
                 "--master-addr=127.0.0.1",
                 port,
                 MANYWORLD_RANK};
  };
  expect_four_ranks(run({agent("0"), agent("1")}, {{"GLOO_SOCKET_IFNAME", "lo"}}), 2);
}

TEST_F(Startup, UnderMpirun) {
  if (!works("mpirun --version | grep -q 'Open MPI'")) GTEST_SKIP() << "Open MPI is not installed";
  const std::string output =
      run({{"mpirun", "--allow-run-as-root", "--oversubscribe", "-n", "4", MANYWORLD_RANK}},
          {{"MASTER_ADDR", "127.0.0.1"}, {"MASTER_PORT", std::to_string(reserve_port().number())}});
  expect_four_ranks(output, 4);
  EXPECT_FALSE(contains(output, "job \"\""));
}

TEST_F(Startup, AHostPublishesTheDefaultRoutesAddressUnlessAnInterfaceIsNamed) {
  const std::string network =
      "ip link set lo up && ip link add side type veth peer name main && "
      "ip address add 192.0.2.1/24 dev side && ip address add 198.51.100.1/24 dev main && "
      "ip link set side up && ip link set main up && ip route add default dev main";
  if (!works("unshare -n sh -c '" + network + "'")) GTEST_SKIP() << "no network namespaces here";
  const Words three{"unshare",
                    "-n",
                    "sh",
                    "-c",
                    network + " && { RANK=2 \"$@\" & RANK=1 \"$@\" & RANK=0 \"$@\"; wait; }",
                    "sh",
                    MANYWORLD_RANK,
                    "file://" + file};

  std::string output = run({three}, {{"WORLD_SIZE", "3"}});
  EXPECT_TRUE(contains(output, "world at 198.51.100.1:"));
  EXPECT_TRUE(contains(output, "rank 1 listens on 198.51.100.1:"));
  output = run({three}, {{"WORLD_SIZE", "3"}, {"GLOO_SOCKET_IFNAME", "side"}});
  EXPECT_TRUE(contains(output, "rank 0 listens on 192.0.2.1:"));
  Words over_loopback = three;
  over_loopback.back() = "tcp://127.0.0.1:29500";
  output = run({over_loopback}, {{"WORLD_SIZE", "3"}, {"GLOO_SOCKET_IFNAME", "side"}});
  EXPECT_TRUE(contains(output, "rank 1 listens on 192.0.2.1:"));
  EXPECT_TRUE(contains(output, "rank 2 of 3, local -1, heard 2"));
}

}  // namespace
}  // namespace manyworld::test

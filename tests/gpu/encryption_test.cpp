// When NCCL is given a key. It is set once per process, so both members are processes of their own.
#include "gpu/suite.hpp"
#include "support/proxy.hpp"

namespace manyworld::test {
namespace {

/// A member with a token, and an NCCL that was built with TLS.
Environment with_tls(Environment changes = {}) {
  changes.merge(Environment{{"MANYWORLD_TOKEN", "open sesame"},
                            {"GPU_DOUBLE_NCCL_VERSION", "23203"},
                            {"GPU_DOUBLE_NCCL_TLS", "1"},
                            {"GPU_DOUBLE_PEER_ACCESS", "0"}});
  return changes;
}

struct Outcome {
  bool uses_nccl = false;
  bool has_key = false;
  bool says_encrypted = false;
};

constexpr Outcome encrypted{.uses_nccl = true, .has_key = true, .says_encrypted = true};
constexpr Outcome plain{.uses_nccl = true};
/// The encrypted link carries the tensors.
constexpr Outcome staged{.says_encrypted = true};

class NcclEncryption : public GpuTest {
 protected:
  void SetUp() override { REQUIRE_DOUBLE(); }

  /// The members meet through a proxy, so their link is encrypted as between two machines.
  void form_between(DrivenProcess& host, DrivenProcess& member, Backend backend) {
    WorldOptions shared = gpu_options(backend);
    shared.shared_memory = false;
    shared.connect_early = true;
    const int port = std::stoi(shared.address.substr(shared.address.rfind(':') + 1));
    host.join(shared, 0);
    shared.address = proxies_.emplace_back(port).address();
    shared.device = cuda(1);
    member.join(shared, 1);
  }

  /// Moves a message and a sum, and checks what both members then report.
  void expect(DrivenProcess host, DrivenProcess member, Outcome expected) {
    form_between(host, member, Backend::automatic);
    for (DrivenProcess* process : {&host, &member}) {
      process->wait_ready();
      process->run("await_channels");
    }
    host.post(1, 7, large);
    EXPECT_EQ(member.receive(0), 7);
    for (DrivenProcess* process : {&host, &member}) process->run("post_sum", 2, 1000);
    for (DrivenProcess* process : {&host, &member}) {
      EXPECT_EQ(process->run("summed"), 4);
      EXPECT_EQ(process->run("gauge", "nccl_bytes") > 0, expected.uses_nccl);
      EXPECT_EQ(process->run("gauge", "encrypted_communicators"), expected.has_key ? 2 : 0);
      EXPECT_EQ(process->run("gpu_route_encrypted"), expected.says_encrypted ? 1 : 0);
    }
  }
  void expect(const Environment& both, Outcome expected) {
    expect(DrivenProcess(both), DrivenProcess(both), expected);
  }

 private:
  std::list<Proxy> proxies_;
};

TEST_F(NcclEncryption, ATokenTurnsItOnForMessagesAndCollectivesEvenAfterAWarmUp) {
  DrivenProcess host(with_tls());
  host.run("warm_up", 0);
  expect(std::move(host), DrivenProcess(with_tls()), encrypted);
}

TEST_F(NcclEncryption, AnNcclThatLacksItStillWorksAndStatusSaysSo) {
  expect(with_tls({{"GPU_DOUBLE_NCCL_TLS", "0"}}), plain);
  expect(with_tls({{"GPU_DOUBLE_NCCL_VERSION", "23007"}}), plain);
}

TEST_F(NcclEncryption, ItIsOffWithoutATokenOrIfTheUserSaysSo) {
  expect(with_tls({{"MANYWORLD_TOKEN", ""}}), plain);
  expect(with_tls({{"MANYWORLD_ENCRYPT", "0"}}), plain);
  expect(with_tls({{"MANYWORLD_NCCL_ENCRYPT", "0"}}), plain);
}

TEST_F(NcclEncryption, AnotherNetworkThanSocketsIsNotCalledEncrypted) {
  expect(with_tls({{"NCCL_NET", "IB"}}), plain);
  expect(with_tls({{"NCCL_NET", "socket"}}), encrypted);
}

TEST_F(NcclEncryption, AnNcclThatOtherCodeHasLoadedGetsAKeyOnlyIfTheUserAsks) {
  const auto sharing = [](const char* wanted) {
    DrivenProcess process(with_tls({{"MANYWORLD_NCCL_ENCRYPT", wanted}}));
    process.run("load_gpus");
    return process;
  };
  expect(sharing(""), sharing(""), plain);
  expect(sharing("1"), sharing("1"), encrypted);
}

TEST_F(NcclEncryption, IfItIsRequiredAndImpossibleNcclIsNotUsed) {
  const Environment required =
      with_tls({{"GPU_DOUBLE_NCCL_TLS", "0"}, {"MANYWORLD_NCCL_ENCRYPT", "1"}});
  expect(required, staged);
  const Error error = DrivenProcess(required).try_join(gpu_options(Backend::nccl), 0).error();
  EXPECT_TRUE(is(error, Errc::unavailable));
  EXPECT_TRUE(contains(error.cause, "TLS_BACKEND=OPENSSL3"));
}

TEST_F(NcclEncryption, MembersThatDifferInItDoNotTryNccl) {
  const Environment without = with_tls({{"GPU_DOUBLE_NCCL_TLS", "0"}});
  expect(DrivenProcess(with_tls()), DrivenProcess(without), staged);
  DrivenProcess host(with_tls());
  DrivenProcess member(without);
  form_between(host, member, Backend::nccl);
  const Error error = member.await_closed();
  EXPECT_TRUE(is(error, Errc::incompatible));
  EXPECT_TRUE(contains(error.cause, "MANYWORLD_NCCL_ENCRYPT=0"));
}

TEST_F(NcclEncryption, AValueThatMakesNoSenseIsRefused) {
  DrivenProcess process(with_tls({{"MANYWORLD_NCCL_ENCRYPT", "maybe"}}));
  const Error error = process.try_join(gpu_options(Backend::automatic), 0).error();
  EXPECT_TRUE(is(error, Errc::invalid_argument));
  EXPECT_TRUE(contains(error.cause, "MANYWORLD_NCCL_ENCRYPT"));
}

}  // namespace
}  // namespace manyworld::test

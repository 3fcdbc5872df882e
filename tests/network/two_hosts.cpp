// Implements TwoHosts.
#include "network/two_hosts.hpp"

#include <iostream>

namespace manyworld::test {

void TwoHosts::SetUp() {
  if (const auto why = tools::SlowLink::why_unavailable()) GTEST_SKIP() << *why;
}

void TwoHosts::TearDown() {
  if (HasFailure()) std::cerr << losses();
  cut_off();
}

std::string TwoHosts::losses() const {
  const std::lock_guard lock(mutex_);
  return losses_;
}

void TwoHosts::cut_off() {
  for (std::optional<WorldManager>& each : managers_) {
    if (each) (void)each->close(0s);
  }
}

void TwoHosts::connect(const tools::LinkShape& shape) {
  link_.emplace(shape);
  const auto record_loss = [this](const Event& event) {
    if (event.kind != EventKind::peer_lost || !event.error) return;
    const std::lock_guard lock(mutex_);
    losses_ += event.error->message() + "\n";
  };
  for (const int host : {0, 1}) {
    const auto visit = link().visit(host);
    managers_.at(host).emplace(
        ManagerOptions{.on_event = record_loss, .log_level = LogLevel::error, .token = token});
  }
}

WorldOptions TwoHosts::options(std::string name) {
  return {.name = std::move(name),
          .size = 2,
          .address = tools::SlowLink::address(0),
          .timeout = long_timeout};
}

World TwoHosts::join(WorldOptions options, int rank) {
  options.rank = rank;
  const auto visit = link().visit(rank);
  return manager(rank).join(options);
}

std::pair<World, World> TwoHosts::form_pair(const WorldOptions& options) {
  const World host = join(options, 0);
  const World member = join(options, 1);
  finish(host.wait_ready());
  finish(member.wait_ready());
  EXPECT_TRUE(status_of(host, 1).link_encrypted);
  return {host, member};
}

}  // namespace manyworld::test

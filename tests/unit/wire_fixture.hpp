// The fixture of the tests in which a real manager meets hand-played members.
#pragma once

#include <gtest/gtest.h>

#include "wire_peer.hpp"

namespace manyworld::detail {

/// Incarnations of hand-played members.
inline constexpr std::uint64_t first_run = 101;
inline constexpr std::uint64_t second_run = 102;

/// Besides what a test joins, the manager hosts a healthy world that must come through unharmed.
class Wire : public testing::Test {
 protected:
  void SetUp() override { ASSERT_TRUE(delivers(healthy_member_, healthy_host_)); }
  void TearDown() override {
    EXPECT_TRUE(delivers(healthy_member_, healthy_host_));
    EXPECT_EQ(healthy_host_.status().peers[0].counters.sessions, 1U);
  }

  /// On the healthy world's port.
  [[nodiscard]] WorldOptions hosting(int size = 2) const {
    return options_for("tested", 0, size, healthy_host_.address());
  }

  WorldManager manager{{.log_level = LogLevel::off}};
  WorldManager other_manager{{.log_level = LogLevel::off}};

 private:
  World healthy_host_ = manager.join(options_for("healthy", 0, 2));
  World healthy_member_ = other_manager.join(options_for("healthy", 1, 2, healthy_host_.address()));
};

}  // namespace manyworld::detail

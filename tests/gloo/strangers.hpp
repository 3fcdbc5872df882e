// A network namespace for the whole test program, and the ways in which strangers call at a port.
#pragma once

#include <string>
#include <vector>

#include "support/fixture.hpp"

namespace manyworld::test {

/// An address of the private network that is not a loopback address.
inline const std::string outward_host = "192.0.2.1";

/// Skips its test unless the program has a network namespace of its own.
class PrivateNetworkTest : public WorldTest {
 protected:
  void SetUp() override;
};

/// Calls at `port` on loopback in every way: with a reset, a close, garbage, part of a secret, and
/// a crowd that says nothing. Returns the connections that it has left open.
std::vector<Socket> send_strangers(int port);

}  // namespace manyworld::test

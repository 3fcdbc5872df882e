// MockStore: a loopback server for the part of torch's TCPStore protocol that start-up uses.
#pragma once

#include <list>
#include <map>
#include <string>
#include <thread>

#include "support/sockets.hpp"

namespace manyworld::test {

/// Like the real one, it drops a client that does not begin with the right greeting.
class MockStore {
 public:
  explicit MockStore(const Port& port);

 private:
  struct Client {
    Socket socket;
    std::string input{};
    bool greeted = false;
  };

  /// Serves the first request, if it is whole and can be answered yet.
  bool serve(Client& client);
  void step();

  Socket listener_;
  std::list<Client> clients_;
  std::map<std::string, std::string> values_;
  std::jthread thread_;
};

}  // namespace manyworld::test

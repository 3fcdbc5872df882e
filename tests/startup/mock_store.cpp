// Implements MockStore.
#include "mock_store.hpp"

#include <sys/socket.h>

#include <array>
#include <cstdint>
#include <cstring>
#include <optional>

namespace manyworld::test {
namespace {

enum Query : char { set = 1, get = 3, check = 5, wait = 6 };

std::optional<std::string> take_text(std::string_view& rest) {
  std::uint64_t size = 0;
  if (rest.size() < sizeof size) return {};
  std::memcpy(&size, rest.data(), sizeof size);
  if (rest.size() - sizeof size < size) return {};
  std::string text(rest.substr(sizeof size, size));
  rest.remove_prefix(sizeof size + size);
  return text;
}

}  // namespace

MockStore::MockStore(const Port& port)
    : listener_(Socket::listen(port.number())), thread_([this](const std::stop_token& stop) {
        while (!stop.stop_requested()) {
          step();
          std::this_thread::sleep_for(std::chrono::milliseconds(1));
        }
      }) {}

void MockStore::step() {
  while (Socket socket = listener_.accept()) clients_.push_back({std::move(socket)});
  clients_.remove_if([this](Client& client) {
    std::array<char, 4096> bytes{};
    const ssize_t got = recv(client.socket.descriptor(), bytes.data(), bytes.size(), MSG_DONTWAIT);
    if (got > 0) client.input.append(bytes.data(), static_cast<std::size_t>(got));
    if (got > 0 && !std::exchange(client.greeted, true)) {
      if (!client.input.starts_with(std::string_view("\0\xCE\xF7\x85\x3C", 5))) return true;
      client.input.erase(0, 5);
    }
    while (serve(client)) {
    }
    return got == 0;
  });
}

bool MockStore::serve(Client& client) {
  std::string_view rest = client.input;
  if (rest.size() < 1 + sizeof(std::uint64_t)) return false;
  const char query = rest.front();
  // Two requests begin with a count of keys, which is always one here.
  rest.remove_prefix(query == check || query == wait ? 1 + sizeof(std::uint64_t) : 1);
  const std::optional<std::string> key = take_text(rest);
  if (!key) return false;
  const bool known = values_.contains(*key);
  if (query == set) {
    const std::optional<std::string> value = take_text(rest);
    if (!value) return false;
    values_[*key] = *value;
  } else if (query == get) {
    const std::uint64_t size = values_[*key].size();
    client.socket.write_some(std::string(reinterpret_cast<const char*>(&size), sizeof size) +
                             values_[*key]);
  } else if (known || query == check) {
    client.socket.write_some(std::string(1, known ? '\0' : '\1'));
  } else {
    return false;
  }
  client.input.erase(0, client.input.size() - rest.size());
  return true;
}

}  // namespace manyworld::test

// A client for the few requests that start-up makes of torch's TCPStore.
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "core/process.hpp"
#include "core/time.hpp"
#include "link/address.hpp"
#include "link/wire.hpp"

namespace manyworld::detail {

/// One short connection. Its calls block for a few seconds at most, and throw Exception.
class TorchStore {
 public:
  explicit TorchStore(const Address& address);

  bool has(std::string_view key);
  /// Returns once the store has the value.
  void set(std::string_view key, std::string_view value);
  /// Empty if nobody sets the key within `wait`. The connection cannot be used after that.
  std::optional<std::string> get(std::string_view key, Duration wait);

 private:
  bool ready(short events, TimePoint deadline) const;
  void send(const ByteWriter& request);
  void receive(void* data, std::size_t size);
  template <class T>
  T receive() {
    T value{};
    receive(&value, sizeof value);
    return value;
  }
  [[noreturn]] void fail(std::string_view reason) const;

  std::string name_;
  Fd socket_;
};

}  // namespace manyworld::detail

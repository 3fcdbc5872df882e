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

/// One connection. Its calls block, and throw Exception.
class TorchStore {
 public:
  /// Without `stop`, each step takes a few seconds at most. With it, a reply is awaited for as long
  /// as the store's machine is up, and any wait fails once `stop` is readable.
  explicit TorchStore(const Address& address, const Fd* stop = nullptr);

  bool has(std::string_view key);
  /// Returns once the store has the value.
  void set(std::string_view key, std::string_view value);
  /// Empty if nobody sets the key within `wait`. The connection cannot be used after that.
  std::optional<std::string> get(std::string_view key, Duration wait);
  /// Adds one to a counter, and returns its new value. The other calls put a slash before their
  /// key, as torch's clients do. This one does not, since torch's own counters have none.
  std::int64_t increment(std::string_view full_key);
  /// Returns when the store has gone. It needs a `stop`.
  void wait_until_closed() const;

 private:
  void greet();
  /// False if `deadline` passes first.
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
  const Fd* stop_;
  Fd socket_;
};

}  // namespace manyworld::detail

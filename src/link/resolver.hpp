// Looks up host names and listings off the control thread, and starts connections to the records.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "core/control_loop.hpp"
#include "core/process.hpp"
#include "link/address.hpp"

namespace manyworld::detail {

struct Resolution {
  /// Empty if the look-up failed. Those of a host name have port 0, and those of a listing their
  /// own.
  std::vector<Endpoint> endpoints{};
  std::string failure{};
  /// For a listing: the manager that published it.
  std::uint64_t manager = 0;
};

/// Blocks, unless `host` is an IP address or `localhost`.
Resolution resolve(const std::string& host);

/// A socket that becomes writable once it has connected or failed. If it is empty, see `errno`.
Fd start_connecting(const Endpoint& target);
/// Once such a socket is writable: the `errno` of the failure, or 0.
int connect_error(const Fd& socket);

/// Nothing is cached, since a name can move. Look-ups of one name that overlap share one worker.
/// For the control thread only.
class Resolver : public std::enable_shared_from_this<Resolver> {
 public:
  using Reply = std::function<void(const Resolution&)>;

  explicit Resolver(std::shared_ptr<ControlLoop> loop) : loop_(std::move(loop)) {}

  /// `reply` runs later on the control thread, if the caller still holds it.
  void look_up(const std::string& host, const std::shared_ptr<Reply>& reply);

  /// The same for any `question` that blocks and throws nothing. Calls with the same `key` that
  /// overlap get one answer.
  void run(const std::string& key, std::function<Resolution()> question,
           const std::shared_ptr<Reply>& reply, bool blocks = true);

 private:
  void answer(const std::string& key, const Resolution& resolution);

  std::shared_ptr<ControlLoop> loop_;
  std::map<std::string, std::vector<std::weak_ptr<Reply>>> waiting_;
};

}  // namespace manyworld::detail

// Looks up host names off the control thread.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "core/control_loop.hpp"
#include "link/address.hpp"

namespace manyworld::detail {

struct Resolution {
  /// With port 0. Empty if the look-up failed.
  std::vector<Endpoint> endpoints;
  std::string failure;
};

/// Blocks, unless `host` is an IP address or `localhost`.
Resolution resolve(const std::string& host);

/// Nothing is cached, since a name can move. Look-ups of one name that overlap share one worker.
/// For the control thread only.
class Resolver : public std::enable_shared_from_this<Resolver> {
 public:
  using Reply = std::function<void(const Resolution&)>;

  explicit Resolver(std::shared_ptr<ControlLoop> loop) : loop_(std::move(loop)) {}

  /// `reply` runs later on the control thread, if the caller still holds it.
  void look_up(const std::string& host, const std::shared_ptr<Reply>& reply);

 private:
  void answer(const std::string& host, const Resolution& resolution);

  std::shared_ptr<ControlLoop> loop_;
  std::map<std::string, std::vector<std::weak_ptr<Reply>>> waiting_;
};

}  // namespace manyworld::detail

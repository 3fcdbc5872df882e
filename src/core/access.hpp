// Converts between the API's handles and what they point at.
#pragma once

#include <utility>

#include "manyworld/fwd.hpp"

namespace manyworld::detail {

struct Access {
  template <class Handle, class Target>
  static Handle handle(Target&& target) {
    return Handle(std::forward<Target>(target));
  }

  template <class Handle>
  static const auto& impl(const Handle& handle) {
    return handle.impl_;
  }

  template <class Handle>
  static const auto& session(const Handle& peer) {
    return peer.session_;
  }
};

}  // namespace manyworld::detail

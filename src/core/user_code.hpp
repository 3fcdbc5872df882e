// Keeps the program's destructors off the control thread and out of the library's locks.
#pragma once

#include <memory>
#include <utility>

#include "core/lock.hpp"

namespace manyworld::detail {

/// Drops `owner` here if that is allowed, and otherwise on a worker.
void dispose(std::shared_ptr<const void> owner) noexcept;

/// Shares a value of the program's, such as a callback, whose destructor goes through `dispose`.
template <class T>
std::shared_ptr<const T> share_user_value(T value) {
  auto owner = std::make_shared<const T>(std::move(value));
  const T* pointer = owner.get();
  return {pointer, [owner = std::move(owner)](const T*) mutable { dispose(std::move(owner)); }};
}

}  // namespace manyworld::detail

// Keeps the program's destructors off the control thread and out of the library's locks.
#include "core/user_code.hpp"

#include "core/process.hpp"
#include "core/workers.hpp"

namespace manyworld::detail {
namespace {

/// One queue for the process, so that a stuck deleter holds one thread however many wait for it.
struct Disposer {
  std::shared_ptr<SerialQueue> queue = std::make_shared<SerialQueue>();
};

}  // namespace

void dispose(std::shared_ptr<const void> owner) noexcept {
  if (owner && NoUserCode::active()) {
    per_process<Disposer>().queue->post([owner = std::move(owner)] {});
  }
}

}  // namespace manyworld::detail

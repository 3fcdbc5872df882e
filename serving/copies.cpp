// Copies a message's tensors, and turns what goes wrong into that message's error.
#include "copies.hpp"

#include <algorithm>
#include <limits>
#include <new>

namespace manyworld::serving {

std::size_t total_bytes(std::span<const Tensor> tensors) noexcept {
  std::size_t total = 0;
  for (const Tensor& tensor : tensors) {
    total += std::min(tensor.nbytes(), std::numeric_limits<std::size_t>::max() - total);
  }
  return total;
}

std::size_t kept_bytes(const Message& message) noexcept {
  constexpr std::size_t overhead = 256;
  std::size_t bytes = total_bytes(message.tensors) + message.metadata.size();
  for (const std::string& name : message.names) bytes += name.size();
  return bytes + overhead * (1 + message.tensors.size());
}

Result<void> replace_by_copies(std::span<Tensor> tensors, Stream stream, const TensorCopier& copier,
                               std::size_t max_message_bytes) noexcept {
  try {
    if (const std::size_t bytes = total_bytes(tensors); bytes > max_message_bytes) {
      return Error{.code = Errc::too_large,
                   .cause = "the tensors have " + std::to_string(bytes) +
                            " bytes, and this member's max_message_bytes is " +
                            std::to_string(max_message_bytes)};
    }
    for (Tensor& tensor : tensors) tensor = copier.copy(tensor, stream);
    return {};
  } catch (const Exception& refusal) {
    return make_error(refusal.code(), refusal.error().cause);
  } catch (const std::bad_alloc&) {
    return make_error(Errc::resource_exhausted, "there is no memory to copy the tensors");
  }
}

}  // namespace manyworld::serving

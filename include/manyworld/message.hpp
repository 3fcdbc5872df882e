// Message, and the options of the operations that move one.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "manyworld/peer.hpp"
#include "manyworld/tensor.hpp"

namespace manyworld {

struct MANYWORLD_API Message {
  /// Contiguous, except that after `recv_into` they are the buffers that were given.
  std::vector<Tensor> tensors{};
  Tag tag = 0;
  /// Any bytes.
  std::string metadata{};
  /// The sender. A reply through it cannot reach the sender's replacement.
  Peer from{};
  /// In serving, a name for each tensor, or none. A world's own messages have no names.
  std::vector<std::string> names{};

  /// The tensor of that name. Throws Exception if there is none.
  const Tensor& operator[](std::string_view name) const;
};

struct SendOptions {
  Tag tag = 0;
  /// Any bytes, up to 16 MiB.
  std::string metadata{};
  /// Acts as `cancel()` after this long, with `Errc::timeout`. Unset means no limit.
  std::optional<Duration> timeout{};
  /// GPU tensors are read once the work that is now in this stream has finished. The call itself
  /// does not wait for that.
  Stream stream{};
  /// A send whose Work is dropped or detached before it has ended copies its tensors, so that they
  /// can be changed at once. True skips that copy: use it for tensors that are never changed again.
  bool borrow = false;
};

struct RecvOptions {
  /// The tag to match, or `any_tag`.
  std::optional<Tag> tag = Tag{0};
  /// Acts as `cancel()` after this long, with `Errc::timeout`. Unset means no limit.
  std::optional<Duration> timeout{};
  /// Used by `recv` in place of the world's allocator.
  Allocator allocator{};
  /// The GPU buffers of `recv_into` are written once the work that is now in this stream has
  /// finished. The tensors of a finished receive can be used on any stream.
  Stream stream{};
};

/// For operations whose only option is their timeout.
struct WaitOptions {
  std::optional<Duration> timeout{};
};

}  // namespace manyworld

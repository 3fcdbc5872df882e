// Declares the API's nouns and small vocabulary types, for headers that refer to each other.
#pragma once

#include <chrono>
#include <cstdint>
#include <optional>

#include "manyworld/export.hpp"

namespace manyworld {

using Duration = std::chrono::nanoseconds;
using Tag = std::uint64_t;

/// As a receive's tag: take the oldest message, whatever its tag.
inline constexpr std::optional<Tag> any_tag = std::nullopt;

class Inbox;
class Peer;
class Tensor;
class TensorList;
class World;
struct MANYWORLD_API Message;
struct RecvOptions;
struct SendOptions;
template <class T>
class Result;
template <class T>
class Work;

namespace detail {
class AcceptorImpl;
class InboxImpl;
class ManagerImpl;
class Session;
class WorldImpl;
struct Access;
}  // namespace detail

}  // namespace manyworld

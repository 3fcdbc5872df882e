// A trailer's bytes: its route, and then a part of fixed size.
#include "trailer.hpp"

#include <cstring>

#include "manyworld/error.hpp"

namespace manyworld::serving {
namespace {

/// "mwserve2". The digit is the version.
constexpr std::uint64_t magic = 0x326576726573776d;

struct FixedPart {
  Trailer::Kind kind;
  Id id;
  std::uint64_t number;
  std::uint64_t stages;
  std::uint64_t magic;
};

}  // namespace

Work<void> send(const Peer& to, const Trailer& trailer, std::string text, const TensorList& tensors,
                Stream stream) {
  const FixedPart fixed{trailer.kind, trailer.id, trailer.number, trailer.route.size(), magic};
  text.reserve(text.size() + trailer.route.size() * sizeof(Id) + sizeof fixed);
  for (const Id& replica : trailer.route) {
    text.append(reinterpret_cast<const char*>(&replica), sizeof replica);
  }
  text.append(reinterpret_cast<const char*>(&fixed), sizeof fixed);
  return to.send(tensors, {.metadata = std::move(text), .stream = stream});
}

std::optional<Trailer> take_trailer(Message& message) {
  std::string& bytes = message.metadata;
  const auto take = [&](auto& value) {
    std::memcpy(&value, bytes.data() + bytes.size() - sizeof value, sizeof value);
    bytes.resize(bytes.size() - sizeof value);
  };
  FixedPart fixed{};
  if (bytes.size() < sizeof fixed) return {};
  take(fixed);
  if (fixed.magic != magic || fixed.kind > Trailer::Kind::dropped ||
      fixed.stages > bytes.size() / sizeof(Id)) {
    return {};
  }
  Trailer trailer{fixed.kind, fixed.id, fixed.number, std::vector<Id>(fixed.stages)};
  for (std::size_t stage = trailer.route.size(); stage-- > 0;) take(trailer.route[stage]);
  return trailer;
}

std::string world_name_for(const std::string& replica_name, Id random) {
  return std::string(replica_prefix) + replica_name + (replica_name.empty() ? "" : "/") +
         std::to_string(random);
}

std::string replica_name_in(const std::string& world_name) {
  const std::size_t end = world_name.rfind('/');
  if (end == std::string::npos || end <= replica_prefix.size()) return world_name;
  return world_name.substr(replica_prefix.size(), end - replica_prefix.size());
}

bool is_loss(const Error& error) {
  return error.code == Errc::peer_lost || error.code == Errc::peer_left ||
         error.code == Errc::closed || error.code == Errc::evicted ||
         (error.code == Errc::resource_exhausted && error.peer && !error.peer.connected());
}

}  // namespace manyworld::serving

// A note's bytes: its route, and then a trailer of fixed size.
#include "note.hpp"

#include <cstring>

#include "manyworld/error.hpp"

namespace manyworld::serving {
namespace {

/// "mwserve2". The digit is the version.
constexpr std::uint64_t magic = 0x326576726573776d;

struct Trailer {
  Note::Kind kind;
  Id id;
  std::uint64_t number;
  std::uint64_t stages;
  std::uint64_t magic;
};

}  // namespace

Work<void> send(const Peer& to, const Note& note, std::string text, const TensorList& tensors,
                Stream stream) {
  const Trailer trailer{note.kind, note.id, note.number, note.route.size(), magic};
  text.reserve(text.size() + note.route.size() * sizeof(Id) + sizeof trailer);
  for (const Id& replica : note.route) {
    text.append(reinterpret_cast<const char*>(&replica), sizeof replica);
  }
  text.append(reinterpret_cast<const char*>(&trailer), sizeof trailer);
  return to.send(tensors, {.metadata = std::move(text), .stream = stream});
}

std::optional<Note> take_note(Message& message) {
  std::string& bytes = message.metadata;
  const auto take = [&](auto& value) {
    std::memcpy(&value, bytes.data() + bytes.size() - sizeof value, sizeof value);
    bytes.resize(bytes.size() - sizeof value);
  };
  Trailer trailer{};
  if (bytes.size() < sizeof trailer) return {};
  take(trailer);
  if (trailer.magic != magic || trailer.kind > Note::Kind::dropped ||
      trailer.stages > bytes.size() / sizeof(Id)) {
    return {};
  }
  Note note{trailer.kind, trailer.id, trailer.number, std::vector<Id>(trailer.stages)};
  for (std::size_t stage = note.route.size(); stage-- > 0;) take(note.route[stage]);
  return note;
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

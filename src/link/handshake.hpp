// The notes of the handshake: hello, welcome, confirm, admit, or a refusal in place of any answer.
//
// Every wire version keeps the envelope, the first two fields of the hello, and the refusal, so
// that builds that differ can say so.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <variant>

#include "link/rendezvous.hpp"
#include "link/wire.hpp"
#include "manyworld/backend.hpp"

namespace manyworld::detail {

inline constexpr std::uint16_t oldest_wire_version = 1;
inline constexpr std::uint16_t newest_wire_version = 1;

/// Bits that a build does not know are ignored.
inline constexpr std::uint64_t feature_shared_memory = 1;

struct Hello {
  std::uint16_t oldest_version = oldest_wire_version;
  std::uint16_t newest_version = newest_wire_version;
  std::uint64_t features = 0;
  std::string world{};
  std::int32_t size = 0;
  Backend backend = Backend::automatic;
  Duration timeout{};
  std::int32_t rank = 0;
  std::uint64_t incarnation = 0;
  std::int32_t pid = 0;
  /// Whom the dialer wants. It expects no particular incarnation of the host, and sends 0.
  std::int32_t to_rank = 0;
  std::uint64_t to_incarnation = 0;
  /// Where higher ranks can dial the dialer.
  std::string address{};
  /// What the dialer's communicator says about itself.
  std::string profile{};

  [[nodiscard]] bool version_fits() const noexcept {
    return oldest_version <= newest_wire_version && newest_version >= oldest_wire_version;
  }
};

/// Whether the link is to be shared memory, and if not, why.
struct ShmChoice {
  bool shared = false;
  std::string reason{};
};

struct Welcome {
  std::uint16_t version = newest_wire_version;
  std::uint64_t incarnation = 0;
  std::int32_t pid = 0;
  Duration timeout{};
  ShmChoice shm{};
  Ticket ticket{};
  std::string profile{};
};

struct Confirm {
  ShmChoice shm{};
};

struct Admit {
  ShmChoice shm{};
};

/// The numbers are on the wire.
enum class RefusalCode : std::uint8_t {
  wire_version = 1,
  incompatible = 2,
  unknown_world = 3,
  rank_taken = 4,
  evicted = 5,
  not_yet = 6,
};

struct Refusal {
  RefusalCode code = RefusalCode::not_yet;
  std::string text{};
};

/// The order is on the wire.
using Note = std::variant<Hello, Refusal, Welcome, Confirm, Admit>;

void encode_note(ByteWriter& out, const Note& note);

/// Gathers one note, and never asks for a byte beyond it: what follows belongs to the link.
class NoteReader {
 public:
  static constexpr std::size_t max_note_bytes = 8192;

  NoteReader() { restart(); }

  /// Where the next bytes go. Never empty.
  Bytes space() { return Bytes(buffer_).subspan(filled_); }
  /// Returns the note that `count` more bytes complete, if they do.
  std::optional<Note> advance(std::size_t count);
  /// The stream is not Manyworld's. That is known from the first wrong byte.
  [[nodiscard]] bool malformed() const noexcept { return malformed_; }

 private:
  void restart();

  std::vector<std::byte> buffer_;
  std::size_t filled_ = 0;
  bool malformed_ = false;
};

}  // namespace manyworld::detail

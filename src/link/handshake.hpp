// The packets of the handshake: opening, invitation, hello, welcome, confirm and admit, or a
// refusal in place of any answer. A status query can take the place of the hello.
//
// The first two settle whether the dialer is local. If the rest is to be encrypted, the TLS
// handshake follows them, and it and every later packet travel inside sealed ones.
//
// Every wire version keeps the envelope, the versions at the start of an opening packet, and the
// refusal, so that builds that differ can say so.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <variant>

#include "link/locality.hpp"
#include "link/rendezvous.hpp"
#include "link/wire.hpp"
#include "manyworld/backend.hpp"
#include "manyworld/error.hpp"

namespace manyworld::detail {

inline constexpr std::uint16_t oldest_wire_version = 4;
inline constexpr std::uint16_t newest_wire_version = 4;

/// Bits that a build does not know are ignored.
inline constexpr std::uint64_t feature_shared_memory = 1;

/// It names no world, since anybody may be listening.
struct Opening {
  std::uint16_t oldest_version = oldest_wire_version;
  std::uint16_t newest_version = newest_wire_version;
  /// The manager that a listing named, or 0 for any.
  std::uint64_t to_manager = 0;
  bool has_token = false;
  ProbeName probe{};

  [[nodiscard]] bool version_fits() const noexcept {
    return oldest_version <= newest_wire_version && newest_version >= oldest_wire_version;
  }
};

/// The listener has looked for the dialer's probe, and will go on.
struct Invitation {};

struct Hello {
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
  /// Whether the dialer encrypts the link, if that is TCP.
  bool encrypts = false;
  /// The dialer's job id. Empty if it has none.
  std::string job{};
  /// The dialer has a session with the host already, and only brings its new `address`.
  bool has_moved = false;
  std::uint64_t process_key = 0;
};

struct Sealed {
  /// Whole TLS records: a step of its handshake, one encoded packet, or both.
  std::string records{};
};

/// Asks for the next part of the manager's status.
struct StatusQuery {};

struct StatusPart {
  bool last = false;
  std::string bytes{};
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
  std::uint64_t process_key = 0;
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
  unauthorized = 7,
  too_large = 8,
  /// Too many handshakes, status queries, accepted worlds or descriptors at once. A later attempt
  /// may succeed.
  busy = 9,
  /// Both sides have a job id, and they differ.
  other_job = 10,
  /// The host has taken the new address of a member that has moved, so no session needs to start.
  move_noted = 11,
};

/// What a program is told if the refusal is final.
Errc error_code_of(RefusalCode code) noexcept;

struct Refusal {
  RefusalCode code = RefusalCode::not_yet;
  std::string text{};
};

/// A packet's index in this list is its number on the wire.
using HandshakePacket = std::variant<Opening, Refusal, Welcome, Confirm, Admit, Invitation, Hello,
                                     Sealed, StatusPart, StatusQuery>;

void encode_packet(ByteWriter& out, const HandshakePacket& packet);
/// Empty unless the bytes are exactly one packet.
std::optional<HandshakePacket> decode_packet(ConstBytes bytes);

/// Gathers one packet, and never asks for a byte beyond it: what follows belongs to the link.
class HandshakeReader {
 public:
  static constexpr std::size_t max_packet_bytes = 8192;

  HandshakeReader() { restart(); }

  /// Where the next bytes go. Never empty.
  Bytes space() { return Bytes(buffer_).subspan(filled_); }
  /// Returns the packet that `count` more bytes complete, if they do.
  std::optional<HandshakePacket> advance(std::size_t count);
  /// True from the first byte that Manyworld would not have sent.
  [[nodiscard]] bool malformed() const noexcept { return malformed_; }

 private:
  void restart();

  std::vector<std::byte> buffer_;
  std::size_t filled_ = 0;
  bool malformed_ = false;
};

}  // namespace manyworld::detail

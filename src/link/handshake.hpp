// The notes of the handshake: hello, welcome, confirm, admit, or a refusal in place of any answer.
//
// With a token, a knock, a challenge and two proofs come first, and from the proofs on every note
// travels inside a sealed one. A status query can take the place of the hello.
//
// Every wire version keeps the envelope, the versions at the start of an opening note, and the
// refusal, so that builds that differ can say so.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <variant>

#include "link/rendezvous.hpp"
#include "link/wire.hpp"
#include "manyworld/backend.hpp"
#include "manyworld/error.hpp"

namespace manyworld::detail {

inline constexpr std::uint16_t oldest_wire_version = 3;
inline constexpr std::uint16_t newest_wire_version = 3;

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
  /// The manager that a listing named, or 0 for any.
  std::uint64_t to_manager = 0;

  [[nodiscard]] bool version_fits() const noexcept {
    return oldest_version <= newest_wire_version && newest_version >= oldest_wire_version;
  }
};

/// Opens a connection in place of the hello, if the dialer has a token.
struct Knock {
  std::uint64_t to_manager = 0;
  std::string nonce{};
};

struct Challenge {
  std::string nonce{};
};

/// Says nothing: its seal is the proof.
struct Proof {};

struct Sealed {
  /// Another note, encoded.
  std::string content{};
  std::string signature{};
};

/// Asks for the first part, or the next.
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
  /// A limit on how many at once has been reached.
  busy = 9,
};

/// What a program is told if the refusal is final.
Errc error_code_of(RefusalCode code) noexcept;

struct Refusal {
  RefusalCode code = RefusalCode::not_yet;
  std::string text{};
};

/// The order is on the wire. The last two open a connection, and so travel as kinds of hello, which
/// an older build reads far enough to refuse.
using Note = std::variant<Hello, Refusal, Welcome, Confirm, Admit, Challenge, Proof, Sealed,
                          StatusPart, Knock, StatusQuery>;

void encode_note(ByteWriter& out, const Note& note);
/// Empty unless the bytes are exactly one note.
std::optional<Note> decode_note(ConstBytes bytes);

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

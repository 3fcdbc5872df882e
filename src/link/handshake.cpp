// The notes of the handshake: hello, welcome, confirm, admit, or a refusal in place of any answer.
#include "link/handshake.hpp"

#include "core/text.hpp"

namespace manyworld::detail {
namespace {

constexpr std::string_view magic = "MNYWORLD";
/// The magic number, the kind of note and the length of its body.
constexpr std::size_t envelope_bytes = magic.size() + 1 + 4;
constexpr std::size_t max_reason_bytes = 2048;

std::string_view clipped(const std::string& text) {
  return std::string_view(text).substr(0, max_reason_bytes);
}

void put(ByteWriter& out, const ShmChoice& shm) { out.put(shm.shared, clipped(shm.reason)); }

void put(ByteWriter& out, const Hello& hello) {
  out.put(hello.oldest_version, hello.newest_version, hello.features, hello.world, hello.size,
          hello.backend, hello.timeout.count(), hello.rank, hello.incarnation, hello.pid,
          hello.to_rank, hello.to_incarnation, hello.address, hello.profile);
}

void put(ByteWriter& out, const Refusal& refusal) { out.put(refusal.code, clipped(refusal.text)); }

void put(ByteWriter& out, const Welcome& welcome) {
  out.put(welcome.version, welcome.incarnation, welcome.pid, welcome.timeout.count());
  put(out, welcome.shm);
  out.put(welcome.ticket.name, welcome.ticket.secret, welcome.ticket.in_directory, welcome.profile);
}

void put(ByteWriter& out, const Confirm& confirm) { put(out, confirm.shm); }
void put(ByteWriter& out, const Admit& admit) { put(out, admit.shm); }

ShmChoice get_shm(ByteReader& in) { return {in.get<bool>(), printable(in.text())}; }

Hello get_hello(ByteReader& in) {
  Hello hello{in.get<std::uint16_t>(), in.get<std::uint16_t>()};
  if (!hello.version_fits()) return hello;
  hello.features = in.get<std::uint64_t>();
  hello.world = in.text();
  hello.size = in.get<std::int32_t>();
  hello.backend = in.get<Backend>();
  hello.timeout = Duration(in.get<std::int64_t>());
  hello.rank = in.get<std::int32_t>();
  hello.incarnation = in.get<std::uint64_t>();
  hello.pid = in.get<std::int32_t>();
  hello.to_rank = in.get<std::int32_t>();
  hello.to_incarnation = in.get<std::uint64_t>();
  hello.address = in.text();
  hello.profile = in.text();
  return hello;
}

/// Fields that a later build appends are ignored.
std::optional<Note> get_note(std::uint8_t kind, ByteReader& in) {
  switch (kind) {
    case 0:
      return get_hello(in);
    case 1:
      return Refusal{in.get<RefusalCode>(), printable(in.text())};
    case 2:
      return Welcome{in.get<std::uint16_t>(),
                     in.get<std::uint64_t>(),
                     in.get<std::int32_t>(),
                     Duration(in.get<std::int64_t>()),
                     get_shm(in),
                     {in.get<std::uint64_t>(), in.get<std::uint64_t>(), in.get<bool>()},
                     std::string(in.text())};
    case 3:
      return Confirm{get_shm(in)};
    case 4:
      return Admit{get_shm(in)};
    default:
      return {};
  }
}

}  // namespace

void encode_note(ByteWriter& out, const Note& note) {
  out.put_raw(magic.data(), magic.size());
  out.put(static_cast<std::uint8_t>(note.index()), std::uint32_t{0});
  const std::size_t body_at = out.size();
  std::visit([&](const auto& alternative) { put(out, alternative); }, note);
  out.overwrite(body_at - 4, static_cast<std::uint32_t>(out.size() - body_at));
}

std::optional<Note> NoteReader::advance(std::size_t count) {
  filled_ += count;
  if (std::memcmp(buffer_.data(), magic.data(), std::min(filled_, magic.size())) != 0) {
    malformed_ = true;
  }
  if (filled_ < buffer_.size()) return {};

  ByteReader in(ConstBytes(buffer_).subspan(magic.size()));
  const auto kind = in.get<std::uint8_t>();
  const std::size_t body_bytes = in.get<std::uint32_t>();
  if (!malformed_ && body_bytes <= max_note_bytes && in.remaining() < body_bytes) {
    buffer_.resize(envelope_bytes + body_bytes);
    return {};
  }
  std::optional<Note> note = get_note(kind, in);
  malformed_ = malformed_ || !note || !in.ok();
  restart();
  return malformed_ ? std::nullopt : note;
}

void NoteReader::restart() {
  buffer_.resize(envelope_bytes);
  filled_ = 0;
}

}  // namespace manyworld::detail

// The bytes of each packet of the handshake.
#include "link/handshake.hpp"

#include "core/text.hpp"

namespace manyworld::detail {
namespace {

constexpr std::string_view magic = "MNYWORLD";
/// The magic number, the kind of packet and the length of its body.
constexpr std::size_t envelope_bytes = magic.size() + 1 + 4;
constexpr std::size_t max_reason_bytes = 2048;

std::string_view clipped(const std::string& text) {
  return std::string_view(text).substr(0, max_reason_bytes);
}

void put(ByteWriter& out, const ShmChoice& shm) { out.put(shm.shared, clipped(shm.reason)); }

void put(ByteWriter& out, const Opening& opening) {
  out.put(opening.oldest_version, opening.newest_version, opening.to_manager, opening.has_token,
          opening.probe.number, opening.probe.also_in_directory);
}

void put(ByteWriter& out, const Hello& hello) {
  out.put(hello.features, hello.world, hello.size, hello.backend, hello.timeout.count(), hello.rank,
          hello.incarnation, hello.pid, hello.to_rank, hello.to_incarnation, hello.address,
          hello.profile, hello.encrypts, hello.job, hello.has_moved, hello.process_key);
}

void put(ByteWriter& out, const Refusal& refusal) { out.put(refusal.code, clipped(refusal.text)); }

void put(ByteWriter& out, const Welcome& welcome) {
  out.put(welcome.version, welcome.incarnation, welcome.pid, welcome.timeout.count());
  put(out, welcome.shm);
  out.put(welcome.ticket.name, welcome.ticket.secret, welcome.ticket.in_directory, welcome.profile,
          welcome.process_key);
}

void put(ByteWriter& out, const Confirm& confirm) { put(out, confirm.shm); }
void put(ByteWriter& out, const Admit& admit) { put(out, admit.shm); }
void put(ByteWriter& /*out*/, const Invitation& /*invitation*/) {}
void put(ByteWriter& /*out*/, const StatusQuery& /*query*/) {}
void put(ByteWriter& out, const Sealed& sealed) { out.put(sealed.records); }
void put(ByteWriter& out, const StatusPart& part) { out.put(part.last, part.bytes); }

ShmChoice get_shm(ByteReader& in) { return {in.get<bool>(), printable(in.text())}; }

/// One in a version that does not fit has nothing but its versions.
Opening get_opening(ByteReader& in) {
  Opening opening{in.get<std::uint16_t>(), in.get<std::uint16_t>()};
  if (!opening.version_fits()) return opening;
  opening.to_manager = in.get<std::uint64_t>();
  opening.has_token = in.get<bool>();
  opening.probe = {in.get<std::uint64_t>(), in.get<bool>()};
  return opening;
}

Hello get_hello(ByteReader& in) {
  Hello hello;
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
  hello.encrypts = in.get<bool>();
  hello.job = in.text();
  hello.has_moved = in.get<bool>();
  hello.process_key = in.get<std::uint64_t>();
  return hello;
}

/// Fields that a later build appends are ignored.
std::optional<HandshakePacket> get_packet(std::uint8_t kind, ByteReader& in) {
  switch (kind) {
    case 0:
      return get_opening(in);
    case 1:
      return Refusal{in.get<RefusalCode>(), printable(in.text())};
    case 2:
      return Welcome{in.get<std::uint16_t>(),
                     in.get<std::uint64_t>(),
                     in.get<std::int32_t>(),
                     Duration(in.get<std::int64_t>()),
                     get_shm(in),
                     {in.get<std::uint64_t>(), in.get<std::uint64_t>(), in.get<bool>()},
                     std::string(in.text()),
                     in.get<std::uint64_t>()};
    case 3:
      return Confirm{get_shm(in)};
    case 4:
      return Admit{get_shm(in)};
    case 5:
      return Invitation{};
    case 6:
      return get_hello(in);
    case 7:
      return Sealed{std::string(in.text())};
    case 8:
      return StatusPart{in.get<bool>(), std::string(in.text())};
    case 9:
      return StatusQuery{};
    default:
      return {};
  }
}

}  // namespace

Errc error_code_of(RefusalCode code) noexcept {
  if (code == RefusalCode::unauthorized) return Errc::unauthorized;
  if (code == RefusalCode::too_large) return Errc::too_large;
  return code == RefusalCode::wire_version ? Errc::incompatible : Errc::unavailable;
}

void encode_packet(ByteWriter& out, const HandshakePacket& packet) {
  out.put_raw(magic.data(), magic.size());
  out.put(static_cast<std::uint8_t>(packet.index()), std::uint32_t{0});
  const std::size_t body_at = out.size();
  std::visit([&](const auto& alternative) { put(out, alternative); }, packet);
  out.overwrite(body_at - 4, static_cast<std::uint32_t>(out.size() - body_at));
}

std::optional<HandshakePacket> decode_packet(ConstBytes bytes) {
  HandshakeReader reader;
  while (!reader.malformed() && bytes.size() >= reader.space().size()) {
    const Bytes space = reader.space();
    std::memcpy(space.data(), bytes.data(), space.size());
    bytes = bytes.subspan(space.size());
    if (auto packet = reader.advance(space.size())) return bytes.empty() ? packet : std::nullopt;
  }
  return {};
}

std::optional<HandshakePacket> HandshakeReader::advance(std::size_t count) {
  filled_ += count;
  if (std::memcmp(buffer_.data(), magic.data(), std::min(filled_, magic.size())) != 0) {
    malformed_ = true;
  }
  if (filled_ < buffer_.size()) return {};

  ByteReader in(ConstBytes(buffer_).subspan(magic.size()));
  const auto kind = in.get<std::uint8_t>();
  const std::size_t body_bytes = in.get<std::uint32_t>();
  if (!malformed_ && body_bytes <= max_packet_bytes && in.remaining() < body_bytes) {
    buffer_.resize(envelope_bytes + body_bytes);
    return {};
  }
  std::optional<HandshakePacket> packet = get_packet(kind, in);
  malformed_ = malformed_ || !packet || !in.ok();
  restart();
  return malformed_ ? std::nullopt : packet;
}

void HandshakeReader::restart() {
  buffer_.resize(envelope_bytes);
  filled_ = 0;
}

}  // namespace manyworld::detail

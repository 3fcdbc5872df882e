// Fuzzes all that a stranger can send to the port or answer from it: packets, seals and a status.
//
// An input's first byte is the size of the socket's reads, or 0 if the rest is a status.
#include <algorithm>

#include "harness.hpp"
#include "link/handshake.hpp"
#include "link/status_codec.hpp"
#include "link/tls.hpp"
#include "manyworld/metrics.hpp"

namespace manyworld::detail::fuzz {
namespace {

/// Longer text may be cut short when it is encoded again.
constexpr std::size_t unclipped_bytes = 500;

Buffer encoded(const HandshakePacket& packet) {
  ByteWriter out;
  encode_packet(out, packet);
  return copy_of(out.bytes());
}

/// One side of a TLS handshake that has been given `records`.
struct TlsStep {
  TlsStep(TlsSession::Side side, std::string_view records)
      : tls(side, tls_key_from("the token"), [records](Bytes into) mutable {
          const std::size_t count = records.copy(reinterpret_cast<char*>(into.data()), into.size());
          records.remove_prefix(count);
          return count;
        }) {
    tls.shake_hands(answer);
  }

  TlsSession tls;
  std::string answer;
};

void check_packet(const HandshakePacket& packet, ConstBytes bytes) {
  const Buffer once = encoded(packet);
  const std::optional<HandshakePacket> whole = decode_packet(bytes);
  require(whole && encoded(*whole) == once, "a packet is the same however it is split");
  const std::optional<HandshakePacket> again = decode_packet(once);
  require(again && again->index() == packet.index(), "a packet's own encoding is accepted");
  require(bytes.size() > unclipped_bytes || encoded(*again) == once, "a packet round-trips");
  std::visit(
      [](const auto& each) {
        if constexpr (requires { each.text; }) require(harmless(each.text), "text is harmless");
        if constexpr (requires { each.shm; }) require(harmless(each.shm.reason), "so are reasons");
      },
      packet);
  if (const auto* sealed = std::get_if<Sealed>(&packet)) {
    for (const auto side : {TlsSession::Side::dialer, TlsSession::Side::listener}) {
      require(!TlsStep(side, sealed->records).tls.established(), "no record proves a key alone");
    }
  }
}

void check_stream(ConstBytes stream, std::size_t step) {
  HandshakeReader reader;
  std::size_t packet_start = 0;
  for (std::size_t at = 0; at < stream.size() && !reader.malformed();) {
    const Bytes space = reader.space();
    require(!space.empty() && space.size() <= HandshakeReader::max_packet_bytes,
            "a packet is bounded");
    const std::size_t count = std::min({space.size(), step, stream.size() - at});
    std::copy_n(stream.subspan(at).begin(), count, space.begin());
    at += count;
    const std::optional<HandshakePacket> packet = [&] {
      const AllocationBound bound(32 * HandshakeReader::max_packet_bytes);
      return reader.advance(count);
    }();
    if (!packet) continue;
    require(!reader.malformed(), "nothing comes of a malformed stream");
    check_packet(*packet, stream.subspan(packet_start, at - packet_start));
    packet_start = at;
  }
}

void check_status(std::string_view bytes) {
  const std::optional<ManagerStatus> status = [&] {
    const AllocationBound bound(8192 + 128 * bytes.size());
    return decode_status(bytes);
  }();
  if (!status) return;
  const std::string once = encode_status(*status);
  const std::optional<ManagerStatus> again = decode_status(once);
  require(again && encode_status(*again) == once, "a status round-trips");
  for (const WorldStatus& world : status->worlds) {
    require(harmless(world.reason) && harmless(world.address), "a world's text is harmless");
    for (const PeerStatus& peer : world.peers) require(harmless(peer.reason), "and a peer's");
  }
  if (status->worlds.size() > 2) return;  // More only take longer.
  const std::string page = to_prometheus(*status);
  for (std::string_view rest = page; !rest.empty(); rest.remove_prefix(rest.find('\n') + 1)) {
    require(rest.starts_with("manyworld_") || rest.starts_with("# HELP manyworld_") ||
                rest.starts_with("# TYPE manyworld_"),
            "no name adds a line to the metrics");
  }
}

Buffer seed(std::uint8_t first, ConstBytes rest) {
  Buffer bytes = copy_of(rest);
  bytes.insert(bytes.begin(), std::byte{first});
  return bytes;
}

}  // namespace

std::vector<Buffer> seeds() {
  const Hello hello{.world = "w", .size = 2, .rank = 1, .address = "[::1]:1", .profile = "p"};
  const Sealed first{TlsStep(TlsSession::Side::dialer, "").answer};
  const Sealed second{TlsStep(TlsSession::Side::listener, first.records).answer};
  std::vector<Buffer> all;
  for (const HandshakePacket& packet : std::initializer_list<HandshakePacket>{
           hello, first, second, Refusal{RefusalCode::evicted, "why"},
           Welcome{.shm = {false, "why"}}, Confirm{}, Admit{}, Invitation{},
           StatusPart{true, "part"}, Opening{.probe = {1, true}}, StatusQuery{}}) {
    all.push_back(seed(255, encoded(packet)));
  }
  PeerStatus peer{.rank = 1, .reason = "away", .gpu_route = Route::nccl};
  peer.counters.bytes[Route::tcp] = {1, 300};
  const WorldStatus world{.name = "w\n", .closed = Error{}, .epoch = Epoch{1, 2}, .peers = {peer}};
  all.push_back(seed(0, bytes_of(encode_status({{world}, {"127.0.0.1:1"}}))));
  return all;
}

void test_one(ConstBytes input) {
  if (input.empty()) return;
  const auto step = static_cast<std::size_t>(input.front());
  if (step == 0) return check_status(text_of(input.subspan(1)));
  check_stream(input.subspan(1), step);
}

}  // namespace manyworld::detail::fuzz

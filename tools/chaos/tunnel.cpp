// Opens a TUN interface, and reads and rewrites its packets' headers.
#include "chaos/tunnel.hpp"

#include <fcntl.h>
#include <linux/if_tun.h>
#include <net/if.h>
#include <netinet/ip.h>
#include <netinet/tcp.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstdint>
#include <cstring>
#include <numeric>
#include <span>

namespace manyworld::tools {
namespace {

/// Comes before each packet. It is `virtio_net_hdr`, whose own header is not valid C++.
struct OffloadHeader {
  std::uint8_t flags;
  std::uint8_t segment_type;
  std::uint16_t header_bytes;
  /// The payload of each of the packets that this one stands for, or 0 if it is only one.
  std::uint16_t segment_bytes;
  std::uint16_t checksum_start;
  std::uint16_t checksum_offset;
};

constexpr std::uint8_t offload_needs_checksum = 1;
constexpr std::uint8_t offload_tcp_segments = 1;
constexpr std::size_t mtu = 1500;
/// Where the TCP header is, unless the IP header has options.
constexpr std::size_t tcp_offset = sizeof(OffloadHeader) + sizeof(iphdr);

/// Zeros if the packet is too short.
template <class Header>
Header header_at(std::span<const std::byte> bytes, std::size_t offset) {
  Header header{};
  if (offset + sizeof header <= bytes.size()) std::memcpy(&header, &bytes[offset], sizeof header);
  return header;
}

struct PacketSizes {
  std::size_t headers = 0;
  std::size_t tcp_payload = 0;
};

PacketSizes sizes_of(std::span<const std::byte> bytes) {
  const std::size_t whole = bytes.size() - sizeof(OffloadHeader);
  const auto ip = header_at<iphdr>(bytes, sizeof(OffloadHeader));
  if (ip.protocol != IPPROTO_TCP) return {.headers = whole};
  const std::size_t ip_bytes = std::size_t{4} * ip.ihl;
  const auto tcp = header_at<tcphdr>(bytes, sizeof(OffloadHeader) + ip_bytes);
  const std::size_t headers = ip_bytes + std::size_t{4} * tcp.doff;
  return {.headers = headers, .tcp_payload = whole - headers};
}

std::size_t wire_bytes_of(std::span<const std::byte> bytes) {
  const auto [headers, payload] = sizes_of(bytes);
  const std::size_t each = header_at<OffloadHeader>(bytes, 0).segment_bytes;
  return payload + headers * (each == 0 ? 1 : (payload + each - 1) / each);
}

bool is_plain_data(std::span<const std::byte> bytes) {
  return sizes_of(bytes).tcp_payload != 0 &&
         header_at<iphdr>(bytes, sizeof(OffloadHeader)).ihl == 5 &&
         (header_at<tcphdr>(bytes, tcp_offset).th_flags & ~TH_PUSH) == TH_ACK &&
         // So the receiver does not check the TCP checksum, and it need not be made again.
         header_at<OffloadHeader>(bytes, 0).flags == offload_needs_checksum;
}

std::uint16_t checksum_of(iphdr header) {
  header.check = 0;
  std::array<std::uint16_t, sizeof header / 2> words{};
  std::memcpy(words.data(), &header, sizeof header);
  std::uint32_t sum = std::accumulate(words.begin(), words.end(), 0U);
  while (sum > 0xffff) sum = (sum & 0xffffU) + (sum >> 16U);
  return static_cast<std::uint16_t>(~sum);
}

}  // namespace

Tunnel::Tunnel(const NetworkNamespace& host, const std::string& own_address,
               const std::string& other_address, bool batched)
    : buffer_(sizeof(OffloadHeader) + IP_MAXPACKET) {
  const NetworkNamespace::Visit visit(host);
  device_ = Descriptor(::open("/dev/net/tun", O_RDWR | O_NONBLOCK | O_CLOEXEC));
  if (!device_.is_open()) fail(errno, "cannot open /dev/net/tun");

  const std::string name = "slow0";
  ifreq request{};
  name.copy(request.ifr_name, IFNAMSIZ - 1);
  request.ifr_flags = IFF_TUN | IFF_NO_PI | IFF_VNET_HDR;
  const unsigned long offloads = TUN_F_CSUM | (batched ? TUN_F_TSO4 : 0);
  if (::ioctl(device_.get(), TUNSETIFF, &request) != 0 ||
      ::ioctl(device_.get(), TUNSETOFFLOAD, offloads) != 0) {
    fail(errno, "cannot make a TUN interface");
  }
  set_addresses(name, own_address, other_address);
  // The default of 500 would drop packets of a burst before the link's own queue is full.
  set_queue_length(name, 16384);
  bring_up(name);
}

std::optional<Packet> Tunnel::read() {
  for (;;) {
    const ssize_t size = ::read(device_.get(), buffer_.data(), buffer_.size());
    if (size <= 0) return std::nullopt;
    const std::span bytes(buffer_.data(), static_cast<std::size_t>(size));
    if (header_at<iphdr>(bytes, sizeof(OffloadHeader)).version != 4) continue;
    return Packet{.bytes = {bytes.begin(), bytes.end()}, .wire_bytes = wire_bytes_of(bytes)};
  }
}

void Tunnel::write(const Packet& packet) const {
  // If the kernel has no memory for it, the packet is lost, as on any network.
  [[maybe_unused]] const ssize_t written =
      ::write(device_.get(), packet.bytes.data(), packet.bytes.size());
}

bool Tunnel::carries_data(const Packet& packet) { return sizes_of(packet.bytes).tcp_payload != 0; }

bool Tunnel::join(Packet& batch, const Packet& next) {
  if (!is_plain_data(batch.bytes) || !is_plain_data(next.bytes)) return false;
  const auto [headers, payload] = sizes_of(batch.bytes);
  const PacketSizes added = sizes_of(next.bytes);
  const std::size_t joined_bytes = headers + payload + added.tcp_payload;
  const auto first = header_at<tcphdr>(batch.bytes, tcp_offset);
  auto last = header_at<tcphdr>(next.bytes, tcp_offset);
  if (first.source != last.source || first.dest != last.dest || headers != added.headers ||
      ntohl(last.seq) - ntohl(first.seq) != payload || joined_bytes > IP_MAXPACKET) {
    return false;
  }

  auto offload = header_at<OffloadHeader>(batch.bytes, 0);
  offload.segment_type = offload_tcp_segments;
  offload.header_bytes = static_cast<std::uint16_t>(headers);
  offload.segment_bytes = static_cast<std::uint16_t>(mtu - headers);
  auto ip = header_at<iphdr>(batch.bytes, sizeof offload);
  ip.tot_len = htons(static_cast<std::uint16_t>(joined_bytes));
  ip.check = checksum_of(ip);
  // The later packet has the newer acknowledgement and window.
  last.seq = first.seq;
  std::memcpy(batch.bytes.data(), &offload, sizeof offload);
  std::memcpy(&batch.bytes[sizeof offload], &ip, sizeof ip);
  std::memcpy(&batch.bytes[tcp_offset], &last, sizeof last);
  const auto more = std::span(next.bytes).last(added.tcp_payload);
  batch.bytes.insert(batch.bytes.end(), more.begin(), more.end());
  batch.wire_bytes += next.wire_bytes;
  return true;
}

}  // namespace manyworld::tools

// A member played by hand over a loopback socket.
#include "wire_peer.hpp"

#include <netinet/tcp.h>
#include <poll.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <system_error>
#include <thread>

#include "link/address.hpp"
#include "link/description.hpp"

namespace manyworld::detail {
namespace {

using namespace std::chrono_literals;

void require(bool succeeded, const char* what) {
  if (!succeeded) throw std::system_error(errno, std::generic_category(), what);
}

Fd new_socket() {
  Fd fd = Fd::open([] { return socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0); });
  const int on = 1;
  require(setsockopt(fd.get(), IPPROTO_TCP, TCP_NODELAY, &on, sizeof on) == 0, "socket");
  return fd;
}

Endpoint loopback(std::uint16_t port) {
  return Endpoint::numeric("127.0.0.1", port).value_or(Endpoint());
}

void await_input(const Fd& fd) {
  pollfd wanted{fd.get(), POLLIN, 0};
  if (poll(&wanted, 1, static_cast<int>(patience / 1ms)) != 1) {
    throw std::runtime_error("nothing came over the socket");
  }
}

}  // namespace

void until(const std::function<bool()>& condition) {
  const TimePoint deadline = deadline_after(patience);
  while (!condition()) {
    if (Clock::now() > deadline) throw std::runtime_error("a condition never held");
    std::this_thread::sleep_for(200us);
  }
}

WorldOptions options_for(std::string name, int rank, int size, std::string address) {
  return {.name = std::move(name),
          .rank = rank,
          .size = size,
          .address = std::move(address),
          .backend = Backend::tcp,
          .timeout = long_timeout};
}

Hello hello_to(const World& world, int rank, std::uint64_t incarnation) {
  return {.world = world.name(),
          .size = world.size(),
          .backend = Backend::tcp,
          .timeout = long_timeout,
          .rank = rank,
          .incarnation = incarnation,
          .pid = getpid(),
          .to_rank = world.rank()};
}

bool delivers(const World& from, const World& to) {
  if (!outcome(from.send(Tensor::of({42}), to.rank()))) return false;
  const Result<Message> message = outcome(to.recv(from.rank()));
  return message && message->tensors.at(0).values<int>()[0] == 42;
}

WirePeer WirePeer::knock(const std::string& address, const HandshakePacket& first) {
  const Endpoint target = loopback(parse_address(address, "address").port.value_or(0));
  WirePeer peer(new_socket());
  require(connect(peer.socket_.get(), target.data(), target.size()) == 0, "connect");
  peer.say(first);
  return peer;
}

WirePeer WirePeer::greet(const std::string& address, const HandshakePacket& request,
                         Opening opening) {
  const LocalityProbe probe("");
  opening.probe = probe.name();
  WirePeer peer = knock(address, opening);
  peer.hear<Invitation>();
  require(probe.conclude(peer.descriptor()).direct, "the listener's visit");
  peer.say(request);
  return peer;
}

Hello WirePeer::invite() const {
  const LocalityVisit visit(hear<Opening>().probe, {}, descriptor());
  say(Invitation{});
  return hear<Hello>();
}

WirePeer WirePeer::join(const World& world, int rank, std::uint64_t incarnation) {
  WirePeer peer = greet(world.address(), hello_to(world, rank, incarnation));
  peer.hear<Welcome>();
  peer.say(Confirm{});
  peer.hear<Admit>();
  peer.await_frame(FrameType::credit);
  return peer;
}

void WirePeer::write(ConstBytes bytes) const {
  const ssize_t sent = send(socket_.get(), bytes.data(), bytes.size(), MSG_NOSIGNAL);
  require(sent >= 0 || errno == EPIPE || errno == ECONNRESET, "send");
}

void WirePeer::say(const HandshakePacket& packet) const {
  ByteWriter out;
  encode_packet(out, packet);
  write(out.bytes());
}

void WirePeer::frame_with(FrameType type, const ByteWriter& body, ConstBytes payload) const {
  const FrameHeader header{type, static_cast<std::uint32_t>(body.size()),
                           static_cast<std::uint32_t>(payload.size())};
  ByteWriter out;
  out.put_raw(&header, sizeof header);
  out.put_raw(body.bytes().data(), body.size());
  out.put_raw(payload.data(), payload.size());
  write(out.bytes());
}

void WirePeer::message(const Tensor& tensor, Tag tag) const {
  ByteWriter body;
  encode_description(body, tag, "", {&tensor, 1});
  frame_with(FrameType::message, body, tensor.bytes());
}

void WirePeer::offer(std::uint64_t id, const Tensor& tensor, Route route) const {
  ByteWriter body;
  body.put(id, route);
  encode_description(body, 0, "", {&tensor, 1});
  frame_with(FrameType::offer, body);
}

void WirePeer::data(std::uint64_t id, ConstBytes part) const {
  ByteWriter body;
  body.put(id);
  frame_with(FrameType::data, body, part);
}

void WirePeer::await_frame(FrameType type) const {
  const TimePoint deadline = deadline_after(patience);
  while (Clock::now() < deadline) {
    FrameHeader header;
    read(std::as_writable_bytes(std::span(&header, 1)));
    std::vector<std::byte> rest(std::size_t{header.body_bytes} + header.payload_bytes);
    read(rest);
    if (header.type == type) return;
  }
  throw std::runtime_error("the frame never came");
}

void WirePeer::await_hang_up() const {
  std::array<std::byte, 4096> ignored{};
  until([&] { return read_some(ignored) == 0; });
}

HandshakePacket WirePeer::next_packet() const {
  HandshakeReader reader;
  while (!reader.malformed()) {
    const Bytes space = reader.space();
    read(space);
    if (std::optional<HandshakePacket> packet = reader.advance(space.size()))
      return std::move(*packet);
  }
  throw std::runtime_error("a packet was malformed");
}

std::size_t WirePeer::read_some(Bytes into) const {
  await_input(socket_);
  const ssize_t got = recv(socket_.get(), into.data(), into.size(), 0);
  require(got >= 0 || errno == ECONNRESET, "recv");
  return got < 0 ? 0 : static_cast<std::size_t>(got);
}

void WirePeer::read(Bytes into) const {
  while (!into.empty()) {
    const std::size_t got = read_some(into);
    if (got == 0) throw std::runtime_error("the other side hung up");
    into = into.subspan(got);
  }
}

WireListener::WireListener() : port_holder_(new_socket()), socket_(new_socket()) {
  const Endpoint any_port = loopback(0);
  require(bind(port_holder_.get(), any_port.data(), any_port.size()) == 0, "bind");
  const int on = 1;
  for (const int each : {port_holder_.get(), socket_.get()}) {
    require(setsockopt(each, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on) == 0, "socket");
  }
  const Endpoint held = Endpoint::local_of(port_holder_.get());
  require(bind(socket_.get(), held.data(), held.size()) == 0, "bind");
  require(listen(socket_.get(), SOMAXCONN) == 0, "listen");
}

std::string WireListener::address() const { return Endpoint::local_of(socket_.get()).text(); }

WirePeer WireListener::accept() const {
  await_input(socket_);
  Fd fd = Fd::open([&] { return accept4(socket_.get(), nullptr, nullptr, SOCK_CLOEXEC); });
  require(static_cast<bool>(fd), "accept");
  return WirePeer(std::move(fd));
}

}  // namespace manyworld::detail

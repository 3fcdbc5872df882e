// The simulated network: ordered connections between machines, which can be held up or go dead.
#include "network.hpp"

#include "link.hpp"
#include "simulation.hpp"

namespace manyworld::detail::sim {

Socket& Network::connect(Participant& dialer, Participant* listener) {
  Socket& near = sockets_.emplace_back(Socket{&dialer});
  if (listener == nullptr) {
    put(near, {Packet::Kind::eof});
  } else {
    near.far = &sockets_.emplace_back(Socket{listener, &near});
  }
  return near;
}

void Network::send(Socket& from, Packet packet) {
  if (!from.closed && from.far != nullptr) put(*from.far, packet);
}

void Network::put(Socket& to, Packet packet) {
  if (to.closed || to.dead) return;
  packet.due = now() + rng().spread(10us, latency_limit_);
  if (to.next_packet == to.packets.size()) {
    to.packets.clear();
    to.packets.reserve(8);
    to.next_packet = 0;
  }
  to.packets.push_back(packet);
  await_packet(to);
}

TimePoint Network::held_until(const Socket& socket) const {
  if (socket.far == nullptr) return {};
  return std::max(
      socket.held_until,
      open_from_[socket.far->owner->process().machine()][socket.owner->process().machine()]);
}

TimePoint Network::next_arrival(const Socket& socket) const {
  if (socket.closed || socket.dead || socket.next_packet == socket.packets.size()) return never;
  return std::max(socket.packets[socket.next_packet].due, held_until(socket));
}

void Network::await_packet(Socket& socket) {
  const TimePoint due = socket.arrival_scheduled ? never : next_arrival(socket);
  if (due == never) return;
  socket.arrival_scheduled = true;
  scheduler().at(due, &socket.owner->process(), [this, &socket] {
    socket.arrival_scheduled = false;
    if (socket.session == nullptr) socket.owner->on_handshake_packets(socket);
    if (socket.link != nullptr) socket.link->on_packets();
    await_packet(socket);
  });
}

std::optional<Packet> Network::receive(Socket& socket) {
  if (next_arrival(socket) > now()) return {};
  return socket.packets[socket.next_packet++];
}

std::size_t Network::bytes_in_flight(const Socket& socket) const {
  std::size_t bytes = 0;
  bool late = socket.dead || held_until(socket) > now();
  for (const Packet& packet : std::span(socket.packets).subspan(socket.next_packet)) {
    late = late || packet.due > now();
    if (late && packet.kind == Packet::Kind::bytes) bytes += packet.value;
  }
  return bytes;
}

void Network::close(Socket& socket) {
  send(socket, {Packet::Kind::eof});
  socket.closed = true;
}

void Network::reset(Socket& socket) {
  std::size_t kept = socket.next_packet;
  while (kept < socket.packets.size() && socket.packets[kept].due <= now()) ++kept;
  socket.packets.resize(kept);
  put(socket, {Packet::Kind::eof});
}

void Network::cut(int from, int to) { open_from_[from][to] = never; }

void Network::heal(int from, int to) {
  if (open_from_[from][to] != never) return;
  open_from_[from][to] = now() + rng().spread(100us, max_retransmission);
  for (Socket& socket : sockets_) await_packet(socket);
}

}  // namespace manyworld::detail::sim

// The simulated network: ordered connections between machines, which can be held up or go dead.
#include "network.hpp"

#include "node.hpp"

namespace manyworld::detail::sim {

Network::Network(Stage& stage)
    : stage_(stage), latency_limit_(stage.random.spread(50us, max_latency)) {}

Socket& Network::connect(Node& dialer, Node* listener) {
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
  packet.due = stage_.now() + stage_.random.spread(10us, latency_limit_);
  if (to.read == to.incoming.size()) {
    to.incoming.clear();
    to.incoming.reserve(8);
    to.read = 0;
  }
  to.incoming.push_back(packet);
  arm(to);
}

TimePoint Network::next_arrival(const Socket& socket) const {
  if (socket.closed || socket.dead || socket.read == socket.incoming.size()) return never;
  const TimePoint due = socket.incoming[socket.read].due;
  if (socket.far == nullptr) return due;
  return std::max(due, open_from_[socket.far->owner->machine()][socket.owner->machine()]);
}

void Network::arm(Socket& socket) {
  const TimePoint due = socket.armed ? never : next_arrival(socket);
  if (due == never) return;
  socket.armed = true;
  stage_.at(due, socket.owner, [&socket] {
    socket.armed = false;
    socket.owner->on_readable(socket);
  });
}

std::optional<Packet> Network::receive(Socket& socket) {
  if (next_arrival(socket) <= stage_.now()) return socket.incoming[socket.read++];
  arm(socket);
  return {};
}

void Network::close(Socket& socket) {
  send(socket, {Packet::Kind::eof});
  socket.closed = true;
}

void Network::reset(Socket& socket) {
  std::size_t kept = socket.read;
  while (kept < socket.incoming.size() && socket.incoming[kept].due <= stage_.now()) ++kept;
  socket.incoming.resize(kept);
  put(socket, {Packet::Kind::eof});
}

void Network::cut(int from, int to) { open_from_[from][to] = never; }

void Network::heal(int from, int to) {
  if (open_from_[from][to] != never) return;
  open_from_[from][to] = stage_.now() + stage_.random.spread(100us, max_retransmission);
  for (Socket& socket : sockets_) arm(socket);
}

TimePoint Network::held_until(int one, int other) const {
  return std::max(open_from_[one][other], open_from_[other][one]);
}

}  // namespace manyworld::detail::sim

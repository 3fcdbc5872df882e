// The library's Link over the simulated network. The seed picks how much each call moves.
#include "link.hpp"

#include <cstring>

#include "core/lock.hpp"
#include "program.hpp"
#include "simulation.hpp"

namespace manyworld::detail::sim {
namespace {

/// From 1 to `most`, and often only a few bytes, so that headers are split too.
std::size_t part_of(std::size_t most) {
  if (!plan().partial_io || most <= 1 || !rng().one_in(8)) return most;
  return 1 + rng().index_below(rng().one_in(2) ? std::min<std::size_t>(most, 24) : most);
}

/// Other threads can get at the session while it copies outside its lock.
void interrupt_if_unlocked(Process& process) {
  if (!holds_a_lock()) maybe_interrupt(process);
}

}  // namespace

SimulatedLink::SimulatedLink(Socket& socket)
    : socket_(socket), process_(socket.owner->process()), last_look_for_pulse_(process_.time()) {
  socket.link = this;
  socket.far->bytes.reserve(512);
}

SimulatedLink::~SimulatedLink() {
  socket_.link = nullptr;
  simulation().network.close(socket_);
}

Route SimulatedLink::route() const { return plan().shared_memory ? Route::shm : Route::tcp; }

void SimulatedLink::start(ControlLoop& /*loop*/, Job on_ready) { on_ready_ = std::move(on_ready); }

ConstBytes SimulatedLink::readable_bytes() {
  while (const std::optional<Packet> packet = simulation().network.receive(socket_)) {
    if (packet->kind == Packet::Kind::eof) socket_.at_eof = true;
    if (packet->kind == Packet::Kind::bytes && !socket_.at_eof) available_ += packet->value;
  }
  return ConstBytes(socket_.bytes).subspan(socket_.bytes_read, available_);
}

void SimulatedLink::consume(std::size_t bytes) {
  SessionRecord& session = *socket_.session;
  tap_.feed(ConstBytes(socket_.bytes).subspan(socket_.bytes_read, bytes), session);
  session.heard_earliest = session.heard_latest = process_.time();
  available_ -= bytes;
  socket_.bytes_read += bytes;
  if (socket_.bytes_read == socket_.bytes.size()) {
    socket_.bytes.clear();
    socket_.bytes_read = 0;
  }
  if (SimulatedLink* writer = socket_.far->link; writer != nullptr && writer->wants_write_) {
    writer->wake_if_ready();
  }
}

std::size_t SimulatedLink::read(Bytes into) {
  interrupt_if_unlocked(process_);
  const ConstBytes bytes = readable_bytes();
  const std::size_t most = std::min(bytes.size(), into.size());
  if (most == 0) return 0;
  const std::size_t size = part_of(most);
  count(Counter::partial_read, size < most);
  std::memcpy(into.data(), bytes.data(), size);
  consume(size);
  return size;
}

// An empty answer would mean that the link is dry, so one byte is what turns the short cut off.
ConstBytes SimulatedLink::peek() {
  const ConstBytes bytes = readable_bytes();
  return bytes.first(plan().short_cuts ? part_of(bytes.size())
                                       : std::min<std::size_t>(bytes.size(), 1));
}

void SimulatedLink::skip(std::size_t bytes) {
  count(Counter::short_cut_receive);
  consume(bytes);
}

std::size_t SimulatedLink::room() const {
  const Socket& far = *socket_.far;
  return plan().link_capacity - std::min(plan().link_capacity, far.bytes.size() - far.bytes_read);
}

void SimulatedLink::transmit(std::size_t bytes) {
  Network& network = simulation().network;
  const std::size_t first = part_of(bytes);
  network.send(socket_, {Packet::Kind::bytes, first});
  if (first < bytes) network.send(socket_, {Packet::Kind::bytes, bytes - first});
}

std::size_t SimulatedLink::write(std::span<const ConstBytes> parts) {
  interrupt_if_unlocked(process_);
  std::size_t wanted = 0;
  for (const ConstBytes part : parts) wanted += part.size();
  const std::size_t size = part_of(std::min(wanted, room()));
  count(Counter::partial_write, size < wanted);
  if (size == 0) return 0;

  const NoShortage in_the_kernel(process_);
  std::vector<std::byte>& stream = socket_.far->bytes;
  std::size_t left = size;
  for (const ConstBytes part : parts) {
    const ConstBytes taken = part.first(std::min(left, part.size()));
    stream.insert(stream.end(), taken.begin(), taken.end());
    left -= taken.size();
  }
  transmit(size);
  return size;
}

std::byte* SimulatedLink::reserve(std::size_t bytes) {
  if (!plan().short_cuts || part_of(bytes) < bytes || room() < bytes) return nullptr;
  const NoShortage in_the_kernel(process_);
  std::vector<std::byte>& stream = socket_.far->bytes;
  stream.resize(stream.size() + bytes);
  return Bytes(stream).last(bytes).data();
}

void SimulatedLink::commit(std::size_t bytes) {
  count(Counter::short_cut_send);
  const NoShortage in_the_kernel(process_);
  transmit(bytes);
}

std::size_t SimulatedLink::unacknowledged_bytes() const {
  return plan().shared_memory ? 0 : simulation().network.bytes_in_flight(*socket_.far);
}

bool SimulatedLink::pulse(TimePoint time) {
  if (plan().shared_memory && !socket_.closed) socket_.far->pulse = time;
  return plan().shared_memory;
}

std::optional<TimePoint> SimulatedLink::take_pulse() {
  const ProcessTime last_look = std::exchange(last_look_for_pulse_, process_.time());
  if (!socket_.pulse || socket_.dead || simulation().network.held_until(socket_) > now()) return {};
  SessionRecord& session = *socket_.session;
  if (last_look.time > session.heard_earliest.time) session.heard_earliest = last_look;
  session.heard_latest = last_look_for_pulse_;
  return std::exchange(socket_.pulse, {});
}

std::optional<std::string> SimulatedLink::end_reason() {
  if (socket_.at_eof && available_ == 0) return "connection closed";
  return {};
}

void SimulatedLink::shut_down_writing() { simulation().network.send(socket_, {Packet::Kind::eof}); }

void SimulatedLink::arm(bool readable, bool writable) {
  wants_read_ = wants_read_ || readable;
  wants_write_ = wants_write_ || writable;
  wake_if_ready();
}

bool SimulatedLink::ready() {
  return (wants_read_ && (available_ != 0 || socket_.at_eof)) || (wants_write_ && room() != 0);
}

void SimulatedLink::wake_if_ready() {
  if (!ready() || std::exchange(wake_scheduled_, true)) return;
  scheduler().after(rng().spread(1us, 50us), &process_, [&socket = socket_] {
    if (socket.link == nullptr) return;
    socket.link->wake_scheduled_ = false;
    socket.link->call_if_ready();
  });
}

void SimulatedLink::call_if_ready() {
  if (!ready()) return;
  wants_read_ = wants_write_ = false;
  const NoUserCode control_thread;
  // A copy, since the call may destroy the link.
  const Job on_ready = on_ready_;
  on_ready();
}

void SimulatedLink::on_packets() {
  readable_bytes();
  const Socket& socket = socket_;
  // A thread that polls sees them before the control thread has woken up.
  if (plan().polls) poll_waiting_operations(process_);
  if (socket.link != nullptr) call_if_ready();
}

}  // namespace manyworld::detail::sim

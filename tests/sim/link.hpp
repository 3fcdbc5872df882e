// The library's Link over the simulated network. The seed picks how much each call moves.
#pragma once

#include "frame_tap.hpp"
#include "link/link.hpp"
#include "network.hpp"
#include "process.hpp"

namespace manyworld::detail::sim {

class SimulatedLink final : public Link {
 public:
  explicit SimulatedLink(Socket& socket);
  SimulatedLink(const SimulatedLink&) = delete;
  SimulatedLink& operator=(const SimulatedLink&) = delete;
  ~SimulatedLink() override;

  /// For the network. It may destroy the link.
  void on_packets();

  [[nodiscard]] Route route() const override;
  void start(ControlLoop& loop, Job on_ready) override;
  std::size_t read(Bytes into) override;
  std::size_t write(std::span<const ConstBytes> parts) override;
  ConstBytes peek() override;
  void skip(std::size_t bytes) override;
  std::byte* reserve(std::size_t bytes) override;
  void commit(std::size_t bytes) override;
  [[nodiscard]] std::size_t unacknowledged_bytes() const override;
  bool pulse(TimePoint time) override;
  std::optional<TimePoint> take_pulse() override;
  [[nodiscard]] std::optional<std::string> end_reason() override;
  void arm(bool readable, bool writable) override;
  void park() override { wants_read_ = wants_write_ = false; }
  void acknowledge() override {}
  void shut_down_writing() override;
  void on_peer_died() override { socket_.at_eof = true; }

 private:
  /// Takes the packets that have arrived, and returns the bytes that can be read.
  ConstBytes readable_bytes();
  void consume(std::size_t bytes);
  [[nodiscard]] std::size_t room() const;
  /// Sends the last `bytes` that were put into the far end's buffer.
  void transmit(std::size_t bytes);
  [[nodiscard]] bool ready();
  /// Schedules a call of `on_ready_` if it has been asked for and there is something to do.
  void wake_if_ready();
  void call_if_ready();

  Socket& socket_;
  Process& process_;
  Job on_ready_;
  FrameTap tap_;
  /// The bytes that have arrived and have not been read.
  std::size_t available_ = 0;
  bool wants_read_ = false;
  bool wants_write_ = false;
  bool wake_scheduled_ = false;
  ProcessTime last_look_for_pulse_;
};

}  // namespace manyworld::detail::sim

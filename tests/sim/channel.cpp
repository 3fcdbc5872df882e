// In place of Gloo: a channel whose transfers each go at their own pace, and can stall or fail.
#include <map>
#include <stdexcept>

#include "channel/communicator.hpp"
#include "simulation.hpp"

namespace manyworld::detail {
namespace sim {

/// The two ends find each other by sending their places in `Simulation::channels` over the link.
class SimulatedChannel final : public Channel,
                               public std::enable_shared_from_this<SimulatedChannel> {
 public:
  explicit SimulatedChannel(std::shared_ptr<ChannelHost> host) : host_(std::move(host)) {}

  void introduce() {
    const std::size_t place = simulation().channels.size();
    simulation().channels.push_back(weak_from_this());
    soon([this, place] { host_->send_control(std::as_bytes(std::span(&place, 1))); });
  }

  bool on_control(ByteReader& control) override {
    other_end_ = simulation().channels.at(control.get<std::size_t>());
    connected_ = true;
    soon([this] { host_->connected(); });
    for (const auto& [id, transfer] : outgoing_) send_soon(id);
    return true;
  }

  void start(Direction direction, Transfer transfer) override {
    const std::uint64_t id = transfer.id;
    (direction == Direction::incoming ? incoming_ : outgoing_).emplace(id, std::move(transfer));
    if (direction == Direction::outgoing && connected_) send_soon(id);
  }

  bool abort() override {
    aborted_ = true;
    if (std::exchange(stalled_, false)) --simulation().stalled_channels;
    if ((incoming_.empty() && outgoing_.empty()) || rng().one_in(2)) return true;
    // As Gloo does, it goes on writing for a moment.
    scheduler().on_worker_after(step_time(), &process_, [self = shared_from_this()] {
      for (const auto& [id, transfer] : self->incoming_) {
        for (const Bytes piece : transfer.pieces) std::ranges::fill(piece, std::byte{0xee});
      }
      self->host_->released();
    });
    return false;
  }

 private:
  using Payload = std::shared_ptr<const std::vector<std::byte>>;

  static Duration step_time() { return rng().spread(20us, 5ms); }

  /// Runs `step` on a worker, unless the channel has been aborted by then.
  void soon(Job step) {
    scheduler().on_worker_after(step_time(), &process_,
                                [self = shared_from_this(), step = std::move(step)] {
                                  if (!self->aborted_) step();
                                });
  }

  void send_soon(std::uint64_t id) {
    soon([this, id] {
      const std::shared_ptr<SimulatedChannel> receiver = other_end_.lock();
      if (receiver && !receiver->aborted_ && !inject_fault(*receiver)) send(id, *receiver);
    });
  }

  bool inject_fault(SimulatedChannel& receiver) {
    if (!plan().faulty_channels || simulation().faults_are_over || !rng().one_in(8)) return false;
    if (rng().one_in(3)) {
      trace({}, "FAULT: a channel fails on machine ", process_.machine());
      count(Counter::channel_failure);
      process_.note_injected_failure();
      host_->failed(std::runtime_error("a simulated fault"));
      return true;
    }
    trace({}, "FAULT: a transfer to machine ", receiver.process_.machine(), " stalls");
    count(Counter::stalled_transfer);
    receiver.process_.transfer_ever_stalled = true;
    if (!std::exchange(receiver.stalled_, true)) ++simulation().stalled_channels;
    return true;
  }

  void send(std::uint64_t id, SimulatedChannel& receiver) {
    auto payload = std::make_shared<std::vector<std::byte>>();
    for (const Bytes piece : outgoing_.at(id).pieces) {
      payload->insert(payload->end(), piece.begin(), piece.end());
    }
    receiver.receive_soon(id, payload);
    soon([this, id] {
      outgoing_.erase(id);
      host_->finished(Direction::outgoing, id);
    });
  }

  void receive_soon(std::uint64_t id, const Payload& payload) {
    soon([this, id, payload] {
      fill(id, ConstBytes(*payload).first(payload->size() / 2));
      host_->progressed(Direction::incoming);
      soon([this, id, payload] {
        fill(id, *payload);
        incoming_.erase(id);
        count(Counter::channel_transfer);
        host_->finished(Direction::incoming, id);
      });
    });
  }

  void fill(std::uint64_t id, ConstBytes bytes) {
    for (const Bytes piece : incoming_.at(id).pieces) {
      const std::size_t size = std::min(piece.size(), bytes.size());
      std::copy_n(bytes.begin(), size, piece.begin());
      bytes = bytes.subspan(size);
    }
  }

  std::shared_ptr<ChannelHost> host_;
  Process& process_ = *scheduler().running();
  std::weak_ptr<SimulatedChannel> other_end_;
  std::map<std::uint64_t, Transfer> outgoing_;
  std::map<std::uint64_t, Transfer> incoming_;
  bool connected_ = false;
  bool stalled_ = false;
  bool aborted_ = false;
};

}  // namespace sim

// These two come first at the link, and so replace those of src/channel/communicator.cpp.

Routes Communicator::choose(Route link, std::string_view /*peer_profile*/) const {
  return {link, sim::plan().channels ? Route::gloo : link};
}

std::shared_ptr<Channel> Communicator::open(Route /*route*/, ChannelSetup setup) const {
  auto channel = std::make_shared<sim::SimulatedChannel>(std::move(setup.host));
  channel->introduce();
  return channel;
}

}  // namespace manyworld::detail

// Manyworld as a contender: the public API with its defaults, the watchdog included.
#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <manyworld/manyworld.hpp>
#include <stdexcept>
#include <string>
#include <utility>

#include "chaos/slow_link.hpp"
#include "chaos/translated_ports.hpp"
#include "contender.hpp"
#include "gpu_setup.hpp"

namespace manyworld::bench {
namespace {

using namespace std::chrono_literals;

class WorldBuffer final : public Buffer {
 public:
  /// With an `inbox` it receives by `recv_any`, and then copies the message to `memory`.
  WorldBuffer(World world, Inbox inbox, std::span<std::byte> memory, Device device,
              RouteBytes& moved)
      : world_(std::move(world)),
        inbox_(std::move(inbox)),
        other_(1 - world_.rank()),
        memory_(memory),
        tensor_(Tensor::borrow(memory.data(), {static_cast<std::int64_t>(memory.size())}, uint8, {},
                               device)),
        moved_(moved) {}

  void post_send() override { send_ = world_.send(tensor_, other_); }
  void wait_send() override {
    std::exchange(send_, {}).wait().value();
    moved_.sent += tensor_.nbytes();
  }
  void post_recv() override {
    recv_ = inbox_ ? inbox_.recv_any() : world_.recv_into(tensor_, other_);
  }
  void wait_recv() override {
    const Result<Message> message = std::exchange(recv_, {}).wait();
    if (!message) throw Exception(message.error());
    if (inbox_) {
      const std::span<const std::byte> bytes = message->tensors.at(0).bytes();
      if (bytes.size() != memory_.size()) throw std::runtime_error("a message has the wrong size");
      std::ranges::copy(bytes, memory_.begin());
    }
    moved_.received += tensor_.nbytes();
  }

 private:
  World world_;
  Inbox inbox_;
  int other_;
  std::span<std::byte> memory_;
  Tensor tensor_;
  RouteBytes& moved_;
  Work<void> send_;
  Work<Message> recv_;
};

struct EndpointOptions {
  Route route = Route::shm;
  bool encrypted = false;
  bool by_recv_any = false;
  /// Rank 0's.
  std::string host = "127.0.0.1";
};

class WorldEndpoint final : public Endpoint {
 public:
  explicit WorldEndpoint(const EndpointOptions& chosen) : route_(chosen.route) {
    const Route route = chosen.route;
    const bool encrypted = chosen.encrypted;
    if (chosen.by_recv_any) inbox_ = manager_.inbox();
    WorldOptions options{
        .name = "bench", .rank = own_rank(), .size = rank_count(), .address = chosen.host + ":0"};
    if (route == Route::tcp) options.backend = Backend::tcp;
    if (route == Route::gloo) {
      options.backend = Backend::gloo;
      options.inline_limit = 0;
    }
    if (route == Route::nccl) {
      options.backend = Backend::nccl;
      device_ = place_for_nccl(options.rank);
    }
    if (route == Route::cuda_ipc) device_ = cuda(0);
    if (device_.type != DeviceType::cpu) options.device = device_;
    if (options.rank == 0) {
      world_ = manager_.join(options);
      exchange(world_.address());
    } else {
      options.address = exchange();
      world_ = manager_.join(options);
    }
    world_.wait_ready({.timeout = 30s}).wait().value();
    if (world_.status().peers.at(0).link_encrypted != encrypted) {
      throw std::runtime_error(encrypted ? "the link is not encrypted" : "the link is encrypted");
    }
  }

  [[nodiscard]] int rank() const override { return world_.rank(); }
  [[nodiscard]] int ranks() const override { return world_.size(); }
  [[nodiscard]] Device device() const override { return device_; }

  std::unique_ptr<Buffer> bind(std::span<std::byte> memory) override {
    return std::make_unique<WorldBuffer>(world_, inbox_, memory, device_, moved_);
  }

  Sum bind_sum(std::span<float> values) override {
    const Tensor tensor = Tensor::borrow(values.data(), {std::ssize(values)}, float32, {}, device_);
    return [this, tensor] {
      world_.all_reduce(tensor).wait().value();
      moved_.sent += tensor.nbytes();
      moved_.received += tensor.nbytes();
    };
  }

  void finish() override {
    exchange();
    const WorldStatus status = world_.status();
    if (ranks() == 2) return check_bytes(status.peers.at(0));
    // How many bytes each pair exchanges depends on the algorithm.
    for (const PeerStatus& peer : status.peers) {
      if (peer.route != route_)
        throw std::runtime_error("another route was taken: " + peer.route_reason);
    }
  }

 private:
  void check_bytes(const PeerStatus& peer) const {
    const auto found = peer.counters.bytes.find(route_);
    const RouteBytes counted = found != peer.counters.bytes.end() ? found->second : RouteBytes{};
    if (counted.sent != moved_.sent || counted.received != moved_.received) {
      throw std::runtime_error(
          std::string(to_string(route_)) + " carried " +
          std::to_string(counted.sent + counted.received) + " of " +
          std::to_string(moved_.sent + moved_.received) + " bytes: " +
          (device_.type == DeviceType::cpu ? peer.route_reason : peer.gpu_route_reason));
    }
  }

  Route route_;
  Device device_;
  WorldManager manager_;
  World world_;
  Inbox inbox_;
  RouteBytes moved_;
};

void set_token() { ::setenv("MANYWORLD_TOKEN", "benchmark", 1); }

Contender on_route(Route route) {
  return {.system = "manyworld", .route = std::string(to_string(route)), .connect = [route] {
            return std::make_unique<WorldEndpoint>(EndpointOptions{.route = route});
          }};
}

/// On the same loopback path as `tcp`. Only the handshake is led to think that it leaves the
/// machine.
Contender on_tls() {
  return {.system = "manyworld",
          .route = "tls",
          .connect =
              [] {
                return std::make_unique<WorldEndpoint>(
                    EndpointOptions{.route = Route::tcp, .encrypted = true});
              },
          .prepare =
              [] {
                static const tools::TranslatedPorts translated_ports;
                set_token();
              }};
}

Contender on_slow_link() {
  return {.system = "manyworld",
          .route = link_route,
          .in_every_case = false,
          .connect =
              [] {
                return std::make_unique<WorldEndpoint>(EndpointOptions{
                    .route = Route::tcp, .encrypted = true, .host = tools::SlowLink::address(0)});
              },
          .prepare = set_token};
}

Contender by_recv_any(Route route) {
  return {.system = recv_any_system,
          .route = std::string(to_string(route)),
          .in_every_case = false,
          .connect = [route] {
            return std::make_unique<WorldEndpoint>(
                EndpointOptions{.route = route, .by_recv_any = true});
          }};
}

}  // namespace

std::vector<Contender> manyworld_contenders(bool gpu) {
  if (gpu) return {on_route(Route::nccl), on_route(Route::cuda_ipc)};
  std::vector<Contender> contenders{on_route(Route::shm), on_route(Route::tcp), on_tls()};
#ifdef MANYWORLD_BENCH_GLOO
  contenders.push_back(on_route(Route::gloo));
#endif
  contenders.insert(contenders.end(),
                    {on_slow_link(), by_recv_any(Route::shm), by_recv_any(Route::tcp)});
  return contenders;
}

}  // namespace manyworld::bench

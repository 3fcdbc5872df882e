// Raw Gloo as the baseline: its own send, recv and allreduce on reused buffers, over loopback TCP.
#include <gloo/allreduce.h>
#include <gloo/math.h>
#include <gloo/rendezvous/context.h>
#include <gloo/rendezvous/store.h>
#include <gloo/transport/tcp/device.h>
#include <gloo/transport/unbound_buffer.h>

#include <map>
#include <sstream>
#include <stdexcept>

#include "contender.hpp"

namespace manyworld::bench {
namespace {

/// Both ranks set keys in step while they connect, so each `set` can be one exchange.
class PairStore final : public gloo::rendezvous::Store {
 public:
  void set(const std::string& key, const std::vector<char>& data) override {
    std::string line = key;
    for (const char byte : data) line.append(" ").append(std::to_string(byte));

    std::istringstream theirs(exchange(line));
    std::string their_key;
    theirs >> their_key;
    std::vector<char>& value = values_[their_key];
    for (int byte = 0; theirs >> byte;) value.push_back(static_cast<char>(byte));
  }

  std::vector<char> get(const std::string& key) override { return values_.at(key); }

  using Store::wait;
  void wait(const std::vector<std::string>& keys) override {
    for (const std::string& key : keys) {
      if (!values_.contains(key)) throw std::runtime_error("the other rank did not set " + key);
    }
  }

 private:
  std::map<std::string, std::vector<char>> values_;
};

class GlooBuffer final : public Buffer {
 public:
  GlooBuffer(gloo::Context& context, std::span<std::byte> memory)
      : other_(1 - context.rank),
        buffer_(context.createUnboundBuffer(memory.data(), memory.size())) {}

  void post_send() override { buffer_->send(other_, gloo_tag); }
  void wait_send() override { buffer_->waitSend(); }
  void post_recv() override { buffer_->recv(other_, gloo_tag); }
  void wait_recv() override { buffer_->waitRecv(); }

 private:
  static constexpr std::uint64_t gloo_tag = 0;

  int other_;
  std::unique_ptr<gloo::transport::UnboundBuffer> buffer_;
};

class GlooEndpoint final : public Endpoint {
 public:
  GlooEndpoint() {
    auto device = gloo::transport::tcp::CreateDevice("127.0.0.1");
    PairStore store;
    context_->connectFullMesh(store, device);
  }

  [[nodiscard]] int rank() const override { return context_->rank; }

  std::unique_ptr<Buffer> bind(std::span<std::byte> memory) override {
    return std::make_unique<GlooBuffer>(*context_, memory);
  }

  Sum bind_sum(std::span<float> values) override {
    const auto options = std::make_shared<gloo::AllreduceOptions>(context_);
    options->setOutput(values.data(), values.size());
    void (*const add)(void*, const void*, const void*, std::size_t) = &gloo::sum<float>;
    options->setReduceFunction(add);
    return [options] { gloo::allreduce(*options); };
  }

  // Gloo closes with a reset, which would destroy what the other rank has not read yet.
  void finish() override { exchange(); }

 private:
  std::shared_ptr<gloo::rendezvous::Context> context_ =
      std::make_shared<gloo::rendezvous::Context>(own_rank(), 2);
};

}  // namespace

Contender gloo_contender() {
  return {.system = "gloo", .route = "gloo", .baseline = true, .connect = [] {
            return std::make_unique<GlooEndpoint>();
          }};
}

}  // namespace manyworld::bench

// Mesh: a Gloo context over all ranks, whose collectives can be interrupted.
//
// Gloo's collectives ignore an aborted wait: they go on, and report success. So they are given
// buffers that throw instead. The unwinding destroys Gloo's own buffers, and only that stops its
// thread from writing to their memory.
#include "channel/gloo/mesh.hpp"

#include <gloo/transport/context.h>

#include <algorithm>
#include <deque>
#include <mutex>
#include <numeric>
#include <stdexcept>
#include <vector>

#include "channel/gloo/adopted_pair.hpp"
#include "channel/gloo/gloo_channel.hpp"

namespace manyworld::detail {

class Mesh::Transport final : public gloo::transport::Context {
 public:
  using Pair = std::unique_ptr<gloo::transport::Pair>;

  explicit Transport(std::shared_ptr<gloo::transport::Context> real)
      : gloo::transport::Context(real->rank, real->size), real_(std::move(real)) {}

  Pair& getPair(int peer) override { return real_->getPair(peer); }
  Pair& createPair(int peer) override { return real_->createPair(peer); }
  std::unique_ptr<Buffer> createUnboundBuffer(void* data, std::size_t bytes) override;

  [[nodiscard]] gloo::transport::Context& real() const { return *real_; }

  std::unique_ptr<Buffer> real_buffer(Bytes memory) {
    show(nullptr);
    return real_->createUnboundBuffer(memory.data(), memory.size());
  }

  void await(Buffer& buffer, bool sending) {
    show(&buffer);
    try {
      sending ? buffer.waitSend(gloo_no_deadline) : buffer.waitRecv(gloo_no_deadline);
    } catch (...) {
      show(nullptr);
      throw;
    }
    show(nullptr);
  }

  void interrupt() {
    const std::lock_guard lock(awaited_mutex_);
    interrupted_ = true;
    if (awaited_ == nullptr) return;
    awaited_->abortWaitSend();
    awaited_->abortWaitRecv();
  }

 private:
  /// Tells `interrupt` what to wake, or throws if it has been called.
  void show(Buffer* awaited) {
    const std::lock_guard lock(awaited_mutex_);
    awaited_ = interrupted_ ? nullptr : awaited;
    if (interrupted_) throw std::runtime_error("the collective was interrupted");
  }

  const std::shared_ptr<gloo::transport::Context> real_;
  std::mutex awaited_mutex_;
  Buffer* awaited_ = nullptr;
  bool interrupted_ = false;
};

/// Each transfer gets real buffers of its own, and waits end the transfers in their order.
class Mesh::Interruptible final : public Buffer {
 public:
  Interruptible(Transport& transport, void* origin, std::vector<Bytes> pieces)
      : Buffer(origin, total_of(pieces)), transport_(transport), pieces_(std::move(pieces)) {}

  static std::size_t total_of(std::span<const Bytes> pieces) {
    return std::accumulate(pieces.begin(), pieces.end(), std::size_t{0},
                           [](std::size_t sum, Bytes piece) { return sum + piece.size(); });
  }

  void send(int peer, std::uint64_t slot, std::size_t offset, std::size_t bytes) override {
    post(true, peer, slot, locate(offset, bytes));
  }
  void recv(int peer, std::uint64_t slot, std::size_t offset, std::size_t bytes) override {
    post(false, peer, slot, locate(offset, bytes));
  }
  void recv(std::vector<int> /*peers*/, std::uint64_t /*slot*/, std::size_t /*offset*/,
            std::size_t /*bytes*/) override {
    throw std::logic_error("a Gloo collective receives from any rank");
  }

  bool waitSend(int* peer, std::chrono::milliseconds /*timeout*/) override {
    return finish_oldest(true, peer);
  }
  bool waitRecv(int* peer, std::chrono::milliseconds /*timeout*/) override {
    return finish_oldest(false, peer);
  }
  void abortWaitSend() override { transport_.interrupt(); }
  void abortWaitRecv() override { transport_.interrupt(); }

 private:
  struct Posted {
    int peer = 0;
    std::vector<std::unique_ptr<Buffer>> chunks{};
  };

  [[nodiscard]] Bytes locate(std::size_t offset, std::size_t bytes) const {
    if (bytes == kUnspecifiedByteCount) bytes = size - offset;
    if (bytes == 0) return {};
    for (const Bytes piece : pieces_) {
      if (offset + bytes <= piece.size()) return piece.subspan(offset, bytes);
      if (offset < piece.size()) break;
      offset -= piece.size();
    }
    throw std::logic_error("a Gloo transfer is not within one tensor");
  }

  /// Both sides cut a transfer alike, since the ranks have agreed on the sizes.
  void post(bool sending, int peer, std::uint64_t slot, Bytes memory) {
    Posted& posted = (sending ? sends_ : receives_).emplace_back(Posted{peer});
    do {
      const Bytes chunk = memory.first(std::min(memory.size(), gloo_chunk_bytes));
      Buffer& buffer = *posted.chunks.emplace_back(transport_.real_buffer(chunk));
      sending ? buffer.send(peer, slot) : buffer.recv(peer, slot);
      memory = memory.subspan(chunk.size());
    } while (!memory.empty());
  }

  bool finish_oldest(bool sending, int* peer) {
    std::deque<Posted>& posted = sending ? sends_ : receives_;
    if (posted.empty()) throw std::logic_error("a Gloo collective waits for nothing");
    for (const auto& chunk : posted.front().chunks) transport_.await(*chunk, sending);
    if (peer != nullptr) *peer = posted.front().peer;
    posted.pop_front();
    return true;
  }

  Transport& transport_;
  const std::vector<Bytes> pieces_;
  std::deque<Posted> sends_;
  std::deque<Posted> receives_;
};

std::unique_ptr<Mesh::Buffer> Mesh::Transport::createUnboundBuffer(void* data, std::size_t bytes) {
  return std::make_unique<Interruptible>(*this, data,
                                         std::vector{Bytes(static_cast<std::byte*>(data), bytes)});
}

Mesh::Mesh(std::shared_ptr<gloo::transport::Device> device, int own_rank, int ranks)
    : gloo::Context(own_rank, ranks) {
  device_ = std::move(device);
  transportContext_ = std::make_shared<Transport>(device_->createContext(rank, size));
}

void Mesh::connect(int peer, OwnedSocket socket) {
  adopt_connection(*device_, transport().real(), peer, std::move(socket));
}

std::unique_ptr<Mesh::Buffer> Mesh::join(std::span<const Bytes> pieces) const {
  const auto own = static_cast<std::size_t>(rank);
  const std::uintptr_t origin = reinterpret_cast<std::uintptr_t>(pieces[own].data()) -
                                Interruptible::total_of(pieces.first(own));
  // NOLINTNEXTLINE(performance-no-int-to-ptr): it need not point into any object.
  return std::make_unique<Interruptible>(transport(), reinterpret_cast<void*>(origin),
                                         std::vector(pieces.begin(), pieces.end()));
}

void Mesh::interrupt() const { transport().interrupt(); }

Mesh::Transport& Mesh::transport() const { return dynamic_cast<Transport&>(*transportContext_); }

}  // namespace manyworld::detail

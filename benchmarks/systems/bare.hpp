// BareEndpoint: a contender that is only a stream of bytes, with no headers, matching or watchdog.
#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <stdexcept>

#include "contender.hpp"

namespace manyworld::bench {

/// `Stream` connects in its constructor, and has a `write` and a `read` that block until all of a
/// span is done. So the cases must wait for receives in the order in which they posted them, and
/// the ranks must not both send more than the stream holds before either waits.
template <class Stream>
class BareEndpoint final : public Endpoint {
 public:
  [[nodiscard]] int rank() const override { return own_rank(); }

  std::unique_ptr<Buffer> bind(std::span<std::byte> memory) override {
    return std::make_unique<StreamBuffer>(stream_, memory);
  }

  Sum bind_sum(std::span<float> /*values*/) override {
    throw std::logic_error("a bare stream has no collectives");
  }

  void finish() override { exchange(); }

 private:
  class StreamBuffer final : public Buffer {
   public:
    StreamBuffer(Stream& stream, std::span<std::byte> memory) : stream_(stream), memory_(memory) {}

    void post_send() override { stream_.write(memory_); }
    void wait_send() override {}
    void post_recv() override {}
    void wait_recv() override { stream_.read(memory_); }

   private:
    Stream& stream_;
    std::span<std::byte> memory_;
  };

  Stream stream_;
};

}  // namespace manyworld::bench

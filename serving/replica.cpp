// The replica's calls, which pass on to its Server.
#include "options.hpp"
#include "server.hpp"

namespace manyworld {

Replica::Replica(ReplicaOptions options)
    : server_(std::make_shared<serving::Server>(serving::checked(std::move(options)))) {
  server_->start();
}

Replica::~Replica() { close(); }

Result<void> Replica::run(const Handler& handler, const HandlerOptions& options) {
  Result<bool> more = run_for(handler, Duration::max(), options);
  if (!more) return std::move(more).error();
  return {};
}

Result<bool> Replica::run_for(const Handler& handler, Duration timeout,
                              const HandlerOptions& options) {
  return server_->run_for(handler, timeout, options);
}

Result<void> Replica::copy_output(std::span<Tensor> tensors, Stream stream) const {
  return server_->copy_output(tensors, stream);
}

void Replica::use_stream(Stream stream) noexcept { server_->use_stream(stream); }
void Replica::drain() { server_->drain(); }
void Replica::close() noexcept { server_->close(); }

Result<void> serve(std::string address, const Handler& handler, int stage) {
  return Replica({.address = std::move(address), .stage = stage}).run(handler);
}

}  // namespace manyworld

// The replica's calls, which pass on to its Server.
#include "http_endpoint.hpp"
#include "metrics.hpp"
#include "options.hpp"
#include "replica/server.hpp"

namespace manyworld {
namespace {

std::string metrics_of(serving::Server& server) {
  return serving::metrics_page(server.status(), server.manager().status());
}

Result<void> to_the_end(Result<bool> more) {
  if (!more) return std::move(more).error();
  return {};
}

}  // namespace

Replica::Replica(ReplicaOptions options) {
  const std::string http = options.http;
  server_ = std::make_shared<serving::Server>(serving::checked(std::move(options)));
  server_->start();
  if (http.empty()) return;
  http_ = std::make_shared<serving::HttpEndpoint>(
      http,
      serving::HttpEndpoint::Pages{[server = server_] { return metrics_of(*server); },
                                   [server = server_] { return server->status().not_ready; }});
}

Replica::~Replica() {
  close();
  server_->release();
}

Result<void> Replica::run(const Handler& handler, const HandlerOptions& options) {
  return to_the_end(run_for(handler, Duration::max(), options));
}

Result<void> Replica::run(const GeneratorHandler& handler, const HandlerOptions& options) {
  return to_the_end(run_for(handler, Duration::max(), options));
}

Result<void> Replica::run_batches(const BatchHandler& handler, const BatchOptions& options) {
  return to_the_end(run_batches_for(handler, Duration::max(), options));
}

Result<void> Replica::run_async(const AsyncHandler& handler, const AsyncOptions& options) {
  if (Result<void> valid = serving::check_count(options.concurrency, "concurrency"); !valid) {
    return valid;
  }
  return to_the_end(
      server_->run_for({&handler, options.borrow, options.concurrency}, Duration::max()));
}

Result<bool> Replica::run_for(const Handler& handler, Duration timeout,
                              const HandlerOptions& options) {
  return server_->run_for({&handler, options.borrow}, timeout);
}

Result<bool> Replica::run_for(const GeneratorHandler& handler, Duration timeout,
                              const HandlerOptions& options) {
  return server_->run_for({&handler, options.borrow}, timeout);
}

Result<bool> Replica::run_batches_for(const BatchHandler& handler, Duration timeout,
                                      const BatchOptions& options) {
  if (Result<void> valid = serving::check_count(options.max_batch, "max_batch"); !valid) {
    return std::move(valid).error();
  }
  if (options.max_wait < Duration::zero()) {
    return Error{.code = Errc::invalid_argument, .cause = "max_wait must not be negative"};
  }
  return server_->run_for({&handler, options.borrow, options.max_batch, options.max_wait}, timeout);
}

Result<void> Replica::copy_output(std::span<Tensor> tensors, Stream stream) const {
  return server_->copy_output(tensors, stream);
}

ReplicaActivity Replica::status() const { return server_->status(); }
std::string Replica::metrics() const { return metrics_of(*server_); }
std::string Replica::http_address() const { return http_ ? http_->address() : ""; }
void Replica::use_stream(Stream stream) noexcept { server_->use_stream(stream); }
void Replica::drain() { server_->drain(); }

void Replica::close() noexcept {
  server_->close();
  if (http_) http_->close();
}

Result<void> serve(std::string address, const Handler& handler, int stage) {
  return Replica({.address = std::move(address), .stage = stage}).run(handler);
}

}  // namespace manyworld

// fetch_status: asks a live manager for its status, over its port.
#include <future>

#include "core/text.hpp"
#include "link/outgoing_exchange.hpp"
#include "link/status_codec.hpp"
#include "manyworld/manager.hpp"

namespace manyworld {
namespace detail {
namespace {

/// Asks for one part after another, since the two sides of an exchange take turns.
class StatusExchange final : public OutgoingExchange {
 public:
  using OutgoingExchange::OutgoingExchange;

  std::future<Result<ManagerStatus>> result() { return result_.get_future(); }

 private:
  void on_reached() override {
    bytes_.clear();
    ask(StatusQuery{});
  }

  void on_reply(HandshakePacket packet) override {
    const auto* part = std::get_if<StatusPart>(&packet);
    if (part == nullptr) return fail("it answered with something other than a status");
    bytes_ += part->bytes;
    if (bytes_.size() > max_status_bytes) return fail("its status has no end");
    if (!part->last) {
      ask(StatusQuery{});
      return;
    }
    std::optional<ManagerStatus> status = decode_status(bytes_);
    if (!status) return fail("its status is malformed");
    close();
    result_.set_value(std::move(*status));
  }

  void on_given_up(const Refusal& refusal) override {
    result_.set_value(Error{.code = error_code_of(refusal.code), .cause = refusal.text});
  }

  std::string bytes_;
  std::promise<Result<ManagerStatus>> result_;
};

ManagerStatus fetch(Address address, const FetchOptions& options) {
  if (options.timeout <= Duration::zero()) {
    throw_error(Errc::invalid_argument, "the timeout must be positive");
  }
  address.port = address.port.value_or(default_port);
  // The wait below is the only deadline.
  DialTarget target{address,
                    {},
                    Security::from({.token = options.token, .token_file = options.token_file}),
                    Duration::max(),
                    {},
                    options.socket_directory};
  // Whether to answer is the listener's choice, and a status does no harm.
  target.security.allow_strangers = true;
  const auto loop = std::make_shared<ControlLoop>([](const std::string& /*what*/) {});
  const auto resolver = std::make_shared<Resolver>(loop);
  const auto exchange = std::make_shared<StatusExchange>(*loop, *resolver, std::move(target));
  auto future = exchange->result();
  loop->post([exchange] { exchange->start(); });
  const Duration timeout = std::min<Duration>(options.timeout, std::chrono::hours(24));
  const bool answered = future.wait_for(timeout) == std::future_status::ready;
  loop->stop();

  const std::string what = cat("no status from ", address.text(), ": ");
  if (!answered) throw_error(Errc::timeout, what, "no answer after ", timeout);
  Result<ManagerStatus> result = future.get();
  if (!result) throw_error(result.error().code, what, result.error().cause);
  return std::move(*result);
}

}  // namespace
}  // namespace detail

Result<ManagerStatus> fetch_status(std::string_view address, const FetchOptions& options) {
  try {
    return detail::fetch(detail::parse_address(address, "address"), options);
  } catch (const Exception& exception) {
    return exception.error();
  }
}

}  // namespace manyworld

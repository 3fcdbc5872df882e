// Checks a world's options, and sets up what its sessions share.
#include "worlds/runtime/context.hpp"

#include <charconv>

#include "core/access.hpp"
#include "core/environment.hpp"
#include "core/layout.hpp"
#include "link/description.hpp"
#include "link/frame.hpp"
#include "link/interfaces.hpp"

namespace manyworld::detail {
namespace {

using namespace std::chrono_literals;

constexpr Duration default_timeout = 2s;
constexpr Duration shortest_timeout = 10ms;
/// As good as none, and far from overflowing.
constexpr Duration longest_timeout = 24h * 365;

template <class... Parts>
void require(bool condition, const Parts&... parts) {
  if (!condition) throw_error(Errc::invalid_argument, parts...);
}

Duration timeout_from_environment() {
  const std::string value = variable("MANYWORLD_TIMEOUT");
  const std::string_view text = value;
  if (text.empty()) return default_timeout;
  double seconds = 0;
  const auto parsed = std::from_chars(text.data(), text.data() + text.size(), seconds);
  const std::string_view unit = trimmed(text.substr(parsed.ptr - text.data()));
  if (unit == "ms") seconds /= 1000;
  const std::chrono::duration<double> timeout(seconds);
  require(
      parsed.ec == std::errc() && (unit.empty() || unit == "s" || unit == "ms") && seconds >= 0.01,
      "MANYWORLD_TIMEOUT is ", quoted(text), "; give a number of seconds, at least 0.01");
  return timeout < longest_timeout ? std::chrono::round<Duration>(timeout) : longest_timeout;
}

std::optional<Address> optional_address(const std::string& text, std::string_view option) {
  if (trimmed(text).empty()) return {};
  return parse_address(text, option);
}

void check_max_ctas(std::string_view option, int value) {
  // NCCL has at most this many channels, and gives each one thread block.
  constexpr int most = 64;
  require(value >= 0 && value <= most, option, " must be from 1 to ", most,
          ", or 0 for NCCL's own choice, not ", value);
}

void check_numbers(const WorldOptions& options) {
  require(options.size >= 1 && options.size <= 4096, "size must be from 1 to 4096, not ",
          options.size);
  require(options.rank >= 0 && options.rank < options.size, "rank ", options.rank,
          " is out of range: a world of size ", options.size, " has ranks 0 to ", options.size - 1);
  require(to_string(options.backend) != "unknown", "backend ", static_cast<int>(options.backend),
          " does not exist");
  require(options.inline_limit <= max_inline_bytes, "inline_limit must be at most ",
          max_inline_bytes, ", not ", options.inline_limit);
  require(options.window >= 4096 && options.window <= (std::size_t{1} << 40U),
          "window must be from 4 KiB to 1 TiB, not ", options.window, " bytes");
  require(options.max_pending_sends > 0, "max_pending_sends must be at least 1");
  require(options.max_pending_receives > 0, "max_pending_receives must be at least 1");
  require_range("max_message_bytes", options.max_message_bytes, 1, std::size_t{1} << 60U);
  require_range("max_tensors", options.max_tensors, 1, max_tensors);
  require_range("max_dimensions", options.max_dimensions, 1, max_dimensions);
  require_range("max_metadata_bytes", options.max_metadata_bytes, 0, max_metadata_bytes);
  check_max_ctas("nccl_message_max_ctas", options.nccl_message_max_ctas);
  check_max_ctas("nccl_collective_max_ctas", options.nccl_collective_max_ctas);
}

SessionOptions session_options_for(const Settings& settings, Device device) {
  const WorldOptions& options = settings.options;
  return {.world = options.name,
          .limits = {options.max_message_bytes, options.max_tensors, options.max_dimensions,
                     options.max_metadata_bytes},
          .inline_limit = options.inline_limit,
          .window = options.window,
          .max_window_extension = settings.max_window_extension,
          .max_pending_sends = options.max_pending_sends,
          .max_pending_receives = options.max_pending_receives,
          .prefetch_limit = options.prefetch_limit,
          .transfer_timeout = settings.transfer_timeout,
          .device = device,
          .allocator = settings.allocator};
}

}  // namespace

void require_range(std::string_view option, std::size_t value, std::size_t least,
                   std::size_t most) {
  require(value >= least && value <= most, option, " must be from ", least, " to ", most, ", not ",
          value);
}

Settings check_options(const WorldOptions& options, std::shared_ptr<ThreadQuota> callback_threads) {
  check_numbers(options);
  Settings settings;
  settings.timeout =
      std::min(options.timeout ? *options.timeout : timeout_from_environment(), longest_timeout);
  settings.transfer_timeout = options.transfer_timeout.value_or(5 * settings.timeout);
  require(settings.timeout >= shortest_timeout, "timeout must be at least ", shortest_timeout,
          ", not ", settings.timeout);
  require(settings.transfer_timeout >= shortest_timeout, "transfer_timeout must be at least ",
          shortest_timeout, ", not ", settings.transfer_timeout);

  // A program that narrows the window wants its senders held back that soon.
  if (options.window >= WorldOptions().window)
    settings.max_window_extension = options.prefetch_limit;

  const std::string given = lowercase(trimmed(options.address));
  require(!given.starts_with("file://") && !given.starts_with("store://"), "address ",
          quoted(options.address),
          " is not host:port; only join can find rank 0 there, with its option lookup");
  const std::optional<Address> address = optional_address(options.address, "address");
  const bool looked_up = !address && !trimmed(options.lookup).empty();
  require(address || looked_up || options.size == 1, "address is missing: give rank 0's host:port");
  if (address) settings.address = {address->host, address->port.value_or(default_port)};
  require(options.rank == 0 || settings.address.port != 0,
          "only rank 0 may use port 0; other ranks need the port that it got");
  settings.listen_address = optional_address(options.listen_address, "listen_address");
  settings.advertise_address = optional_address(options.advertise_address, "advertise_address");
  if (!trimmed(options.network_interface).empty()) {
    settings.interface = interface_address(options.network_interface);
  }
  if (looked_up)
    settings.address = {settings.lookup.emplace(options.lookup, options.name).text(), {}};

  // It must fit into a hello, beside the longest name.
  constexpr std::size_t max_job_bytes = 1024;
  const std::string_view job = trimmed(options.job);
  require(job.size() <= max_job_bytes, "job has at most ", max_job_bytes, " bytes, not ",
          job.size());

  settings.options = options;
  settings.options.job = lowercase(job) == "none" ? "" : job;
  if (options.allocator) {
    settings.allocator =
        share_user_value(std::exchange(settings.options.allocator, nullptr),
                         std::make_shared<DeleterQueue>(std::move(callback_threads)));
  }
  settings.inbox = Access::impl(std::exchange(settings.options.inbox, {}));
  return settings;
}

Context::Context(Settings checked, Communicator routes, const SessionServices& services)
    : settings(std::move(checked)),
      communicator(std::move(routes)),
      session_options(session_options_for(settings, communicator.device())),
      loop(services.loop),
      log(services.log),
      peer_processes(services.peer_processes),
      callback_threads(services.callback_threads),
      callbacks(std::make_shared<SerialQueue>(
          services.activity,
          [log = log, name = name()](const std::string& what) {
            log->write(LogLevel::error, "world ", quoted(name), ": a callback threw: ", what);
          },
          services.callback_threads)),
      deleters(std::make_shared<DeleterQueue>(services.callback_threads)),
      retirements(services.retirements),
      budget(services.budget),
      memory(services.spares, settings.options.pool_limit, communicator.gpu(),
             settings.options.fence_recorded_streams_only) {}

void Context::retire(const std::shared_ptr<Context>& context, std::shared_ptr<void> resource) {
  if (!resource) return;
  run_on_worker([counted = count_as_resource(context), resource = std::move(resource)]() mutable {
    resource.reset();
    counted.reset();
  });
}

void Context::retire_in_turn(const std::shared_ptr<Context>& context,
                             std::shared_ptr<void> resource) {
  if (!resource) return;
  context->retirements->post(
      [counted = count_as_resource(context), resource = std::move(resource)]() mutable {
        // Other worlds wait behind this one, so its deleters go to its own queue.
        const NoUserCode guard;
        resource.reset();
        counted.reset();
      });
}

std::shared_ptr<void> Context::count_as_resource(const std::shared_ptr<Context>& context) {
  ++context->resources;
  return {nullptr, [context](void* /*nothing*/) { context->count_returned_resource(); }};
}

void Context::warn_if_callbacks_are_jammed(TimePoint now) const {
  if (!callback_threads || !callback_threads->has_just_jammed(now)) return;
  log->write(LogLevel::warning, "callbacks are waiting, since all ",
             callback_threads->max_threads(),
             " threads for them are blocked in other callbacks or deleters; have those return, or "
             "raise max_callback_threads");
}

void Context::count_returned_resource() {
  if (--resources != 0) return;
  try {
    tell_owner([](SessionOwner& world) { world.review_closing(); });
  } catch (const std::bad_alloc&) {
    return;  // The world was not told, but its leave has a deadline.
  }
}

}  // namespace manyworld::detail

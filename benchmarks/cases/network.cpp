// The `network` case: ping-pong and a loop of sends over a 1 Gbit/s link with a delay.
#include <algorithm>
#include <stdexcept>
#include <vector>

#include "case.hpp"
#include "chaos/slow_link.hpp"
#include "transfer.hpp"

namespace manyworld::bench {
namespace {

constexpr double link_megabits_per_second = 1000;
/// TCP needs about ten round trips to find the rate of the link.
constexpr int warm_up_round_trips = 12;

/// Each message of a stream carries its place in the stream, and one of these.
enum class Mark : Payload::Number { more_follow, last_of_part };

Payload::Number number_of(std::uint32_t place, Mark mark) {
  return 2 * place + static_cast<Payload::Number>(mark);
}

/// Waits for each send before the next. A part has at least `least` messages.
void send_part(Payload& out, Seconds length, std::uint32_t least) {
  const Clock::time_point start = Clock::now();
  bool last = false;
  for (std::uint32_t place = 1; !last; ++place) {
    last = place >= least && Clock::now() - start >= length;
    out.post_send(number_of(place, last ? Mark::last_of_part : Mark::more_follow));
    out.wait_send();
  }
}

/// Waits for each receive before the next, and returns Mbit/s from this call to the last message.
double receive_part(Payload& in, std::size_t bytes) {
  const Clock::time_point start = Clock::now();
  for (std::uint32_t place = 1;; ++place) {
    in.post_recv();
    const Payload::Number number = in.wait_recv();
    if (number == number_of(place, Mark::last_of_part)) {
      return 8e-6 * static_cast<double>(place * bytes) / Seconds(Clock::now() - start).count();
    }
    if (number != number_of(place, Mark::more_follow)) {
      throw std::runtime_error("a message arrived out of order");
    }
  }
}

/// How many round trips a perfect system would make in `length`.
std::uint32_t trips_in(Seconds length, const Trial& trial) {
  const Seconds sending(8e-6 * static_cast<double>(trial.bytes) / link_megabits_per_second);
  return static_cast<std::uint32_t>(length / (trial.round_trip + 2 * sending));
}

/// A stream each way warms both directions up, and the second runs on into its timed part.
void measure_over_link(const Trial& trial) {
  const auto endpoint = trial.contender.connect();
  Payload out(*endpoint, trial.bytes);
  Payload in(*endpoint, trial.bytes);
  in.clear();
  const Seconds warm_up = warm_up_round_trips * trial.round_trip + trial.duration / 4;
  const std::uint32_t trips = std::max(1U, trips_in(trial.duration, trial));
  // `ping` makes one more round trip than it times.
  const std::uint32_t warm_up_trips = trips / 4;

  if (endpoint->rank() == 0) {
    send_part(out, warm_up, 1);
    receive_part(in, trial.bytes);
    const double megabits_per_second = receive_part(in, trial.bytes);
    if (warm_up_trips != 0) ping(out, in, warm_up_trips);
    print_result(ping(out, in, trips) / trips / std::chrono::milliseconds(1));
    print_result(megabits_per_second);
  } else {
    receive_part(in, trial.bytes);
    send_part(out, warm_up, 1);
    send_part(out, trial.duration, 2);
    if (warm_up_trips != 0) pong(out, in, warm_up_trips);
    pong(out, in, trips);
  }
  in.check_pattern();
  endpoint->finish();
}

std::vector<double> sample_over_link(const Trial& trial) {
  const tools::SlowLink link(
      {.round_trip = trial.round_trip, .megabits_per_second = link_megabits_per_second},
      trial.link_congestion_control);
  return run_across(link, trial.argv);
}

}  // namespace

Case network_case() {
  using namespace std::chrono_literals;
  return {
      .name = "network",
      .sizes = {kib, 16 * kib, 128 * kib, mib, 4 * mib, 16 * mib},
      .rounds = slow_rounds,
      .quick_rounds = 1,
      .applies_to = [](const Contender& contender) { return contender.route == link_route; },
      .in_child = measure_over_link,
      .figures = {{.name = "ping_pong", .unit = "ms", .compared = "bare", .times_better = 1 / 1.15},
                  {.name = "stream",
                   .unit = "Mbit/s",
                   .higher_is_better = true,
                   .compared = "bare",
                   .times_better = 0.85}},
      .sample_figures = sample_over_link,
      .round_trips = {1ms, 20ms}};
}

}  // namespace manyworld::bench

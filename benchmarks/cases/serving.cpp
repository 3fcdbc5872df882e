// The `serving` case: what a pool and its copies add to a round trip, what a kill costs, and how it
// scales.
#include <algorithm>
#include <csignal>
#include <cstring>
#include <iostream>
#include <manyworld/serving.hpp>
#include <stdexcept>
#include <string>
#include <thread>

#include "case.hpp"
#include "process/child.hpp"
#include "two_ranks.hpp"

namespace manyworld::bench {
namespace {

using namespace std::chrono_literals;

constexpr std::size_t request_bytes = 4;
constexpr std::size_t large_request_bytes = 4 * mib;
constexpr auto nap = 10ms;
constexpr WaitOptions unless_hung{.timeout = 60s};
constexpr Tag end_of_bare_trips = 1;

/// Echoes requests. A request's tag asks it to borrow or not, and the reply's says whether it does.
void echo_borrowing_on_request(Replica& replica) {
  bool asked = false;
  bool borrow = false;
  const Handler handler = [&](Message message) {
    asked = std::exchange(message.tag, borrow ? 1 : 0) != 0;
    return message;
  };
  while (replica.run_for(handler, 1ms, {.borrow = borrow}).value()) borrow = asked;
}

/// Reads its role and the leader's address, and serves until it is killed.
void run_replica(const Trial& trial) {
  std::string role;
  std::string address;
  std::cin >> role >> address;
  WorldManager manager;
  if (role == "echo") {
    const World bare = join_as(1, manager, trial, "bare", address);
    for (;;) {
      const Message message = bare.recv(0, {.tag = any_tag}).wait().value();
      if (message.tag == end_of_bare_trips) break;
      bare.send(message.tensors, 0).wait().value();
    }
  }
  const Handler handler = [&](Message message) {
    if (role == "echo") return message;
    const Clock::time_point start = Clock::now();
    std::this_thread::sleep_for(role == "hang" ? *unless_hung.timeout : nap);
    message.tag = static_cast<Tag>((Clock::now() - start).count());
    return message;
  };
  Replica replica({.address = address, .world = options_on_route(trial)});
  if (role == "switch") return echo_borrowing_on_request(replica);
  replica.run(handler).value();
}

/// A pool in this process, and its replicas.
class Service {
 public:
  explicit Service(const Trial& trial)
      : pool({.address = "127.0.0.1:0",
              .max_queued = 1U << 20U,
              .world = options_on_route(trial),
              .manager = {.log_level = LogLevel::error}}),
        payload(Tensor::zeros({static_cast<std::int64_t>(trial.bytes)}, uint8)),
        trial_(trial) {}

  void start(const std::string& role) {
    replicas.emplace_back(tools::ChildOptions{.argv = trial_.argv})
        .write(role + " " + pool.address() + "\n");
  }

  void await_replicas() const {
    const Clock::time_point deadline = Clock::now() + *unless_hung.timeout;
    while (pool.status().replicas.size() < replicas.size()) {
      if (Clock::now() > deadline) throw std::runtime_error("a replica did not join");
      std::this_thread::sleep_for(1ms);
    }
    for (const WorldStatus& world : pool.manager().status().worlds) {
      if (to_string(world.peers.at(0).route) != trial_.contender.route) {
        throw std::runtime_error("another route was taken: " + world.peers.at(0).route_reason);
      }
    }
  }

  std::vector<Work<Message>> submit(std::size_t count) {
    std::vector<Work<Message>> works(count);
    for (auto& work : works) work = pool.submit({{payload}}, {.timeout = unless_hung.timeout});
    return works;
  }

  Pool pool;
  Tensor payload;
  std::vector<tools::Child> replicas;

 private:
  const Trial& trial_;
};

/// The mean over `duration`, after a warm-up. Each reply must carry its request's first byte.
template <class F>
Seconds time_per_trip(const Tensor& payload, Seconds duration, const F& trip) {
  Seconds mean{};
  for (const Seconds length : {duration / 4, duration}) {
    const Clock::time_point start = Clock::now();
    std::int64_t trips = 0;
    do {
      const std::byte mark = payload.bytes()[0] = static_cast<std::byte>(++trips);
      if (trip().tensors.at(0).bytes()[0] != mark) throw std::runtime_error("a reply is wrong");
    } while (trips % 16 != 0 || Clock::now() - start < length);
    mean = Seconds(Clock::now() - start) / trips;
  }
  return mean;
}

/// Both kinds of round trip are between the same two processes.
double added_microseconds(const Trial& trial) {
  Service service(trial);
  const World bare = join_as(0, service.pool.manager(), trial, "bare", service.pool.address());
  service.start("echo");
  bare.wait_ready(unless_hung).wait().value();
  const Seconds without = time_per_trip(service.payload, trial.duration, [&] {
    Work<Message> reply = bare.recv(1);
    bare.send(service.payload, 1).wait().value();
    return reply.wait().value();
  });
  bare.send({}, 1, {.tag = end_of_bare_trips}).wait().value();
  service.await_replicas();
  const Seconds with = time_per_trip(service.payload, trial.duration, [&] {
    return service.pool.submit({{service.payload}}).wait().value();
  });
  return (with - without) / 1us;
}

Seconds median_of(std::vector<Seconds> values) {
  const auto middle = values.begin() + static_cast<std::ptrdiff_t>(values.size() / 2);
  std::nth_element(values.begin(), middle, values.end());
  return *middle;
}

template <class F>
Seconds time_of(const F& action) {
  const Clock::time_point start = Clock::now();
  action();
  return Clock::now() - start;
}

struct CopyCosts {
  /// What the defaults add to a request, over borrowing at both ends.
  Seconds added;
  /// One `memcpy` of the request after a round trip, as a caller that borrows would make it.
  Seconds one_copy;
};

/// The two kinds of request and the copy take turns of about a millisecond, between the same two
/// processes, so that a change in the machine's speed hits all three.
CopyCosts measure_copies(const Trial& trial) {
  Service service(trial);
  service.start("switch");
  service.await_replicas();
  const Tensor& payload = service.payload;
  const Tensor spare = payload.clone();
  unsigned char mark = 0;
  const auto time_turn = [&](bool borrow) {
    const auto replica_borrows = [&] {
      payload.bytes().back() = std::byte{++mark};
      const Message reply =
          service.pool.submit({{payload}, borrow ? 1U : 0U}, {.borrow = borrow}).wait().value();
      if (reply.tensors.at(0).bytes().back() != std::byte{mark}) {
        throw std::runtime_error("a reply is wrong");
      }
      return reply.tag != 0;
    };
    while (replica_borrows() != borrow) std::this_thread::yield();
    std::vector<Seconds> trips;
    for (Seconds total{}; total < 1ms; total += trips.back()) {
      trips.push_back(time_of(replica_borrows));
    }
    return median_of(std::move(trips));
  };

  std::vector<Seconds> differences;
  std::vector<Seconds> copies;
  const Clock::time_point start = Clock::now();
  while (differences.size() < 3 || Clock::now() - start < 2 * trial.duration) {
    const Seconds borrowing = time_turn(true);
    differences.push_back(time_turn(false) - borrowing);
    copies.push_back(time_of([&] { std::memcpy(spare.data(), payload.data(), trial.bytes); }));
  }
  return {median_of(std::move(differences)), median_of(std::move(copies))};
}

/// Kills a replica that has `max_in_flight` requests. Returns the time until all their results have
/// come, less the time that the one other replica spent on running them again.
double milliseconds_of_delay(const Trial& trial) {
  Service service(trial);
  service.start("hang");
  service.await_replicas();
  std::vector<Work<Message>> works = service.submit(PoolOptions().max_in_flight);
  service.start("nap");
  service.await_replicas();

  const Clock::time_point killed = Clock::now();
  service.replicas[0].signal(SIGKILL);
  Clock::duration second_runs{};
  for (Work<Message>& work : works) second_runs += Clock::duration(work.wait()->tag);
  const Seconds delay = Clock::now() - killed - second_runs;
  if (service.pool.status().retries != works.size()) throw std::runtime_error("nothing was lost");
  return delay / 1ms;
}

double requests_per_second(const Trial& trial, std::size_t replicas) {
  Service service(trial);
  for (std::size_t i = 0; i < replicas; ++i) service.start("nap");
  service.await_replicas();
  for (Work<Message>& work : service.submit(replicas)) work.wait().value();

  const std::size_t count = replicas * (1 + static_cast<std::size_t>(trial.duration / nap));
  const Clock::time_point start = Clock::now();
  for (Work<Message>& work : service.submit(count)) work.wait().value();
  return static_cast<double>(count) / Seconds(Clock::now() - start).count();
}

Case part(std::string unit, double limit, std::function<double(const Trial&)> sample,
          std::size_t bytes = request_bytes) {
  return {.name = "serving",
          .unit = std::move(unit),
          .sizes = {bytes},
          .targets = {{.route = "shm", .bytes = bytes, .limit = limit},
                      {.route = "tcp", .bytes = bytes, .limit = limit}},
          .quick_rounds = 3,
          .applies_to = is_manyworld_link,
          .sample = std::move(sample),
          .in_child = run_replica,
          .duration = short_loop};
}

}  // namespace

Case serving_overhead_case() { return part("us added", 20, added_microseconds); }
Case serving_kill_case() { return part("ms delay", 10, milliseconds_of_delay); }

Case serving_small_copy_case() {
  return part("us more", 1, [](const Trial& trial) { return measure_copies(trial).added / 1us; });
}

Case serving_large_copy_case() {
  const auto copies = [](const Trial& trial) {
    const CopyCosts costs = measure_copies(trial);
    return costs.added / costs.one_copy;
  };
  return part("copies more", 2, copies, large_request_bytes);
}

Case serving_scale_case() {
  Case scale = part("x of one", 15, [](const Trial& trial) {
    const double one = requests_per_second(trial, 1);
    return requests_per_second(trial, 16) / one;
  });
  scale.higher_is_better = true;
  scale.duration = Seconds(0.25);
  scale.rounds = slow_rounds;
  scale.quick_rounds = 1;
  return scale;
}

}  // namespace manyworld::bench

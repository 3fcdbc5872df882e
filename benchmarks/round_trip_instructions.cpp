// Makes batches of 4 B round trips, whose instructions scripts/count-instructions counts. For
// all_reduce, one call on each of the two ranks stands for a round trip.
//
// One thread drives both ends of a world over shared memory, so a message has always arrived before
// its receiver waits, and nothing spins. The file uses only the public API and no other file of the
// benchmark, so that it also compiles against older versions of the library.
#include <chrono>
#include <cstdint>
#include <exception>
#include <iostream>
#include <manyworld/manyworld.hpp>
#include <stdexcept>
#include <string>
#include <string_view>
#include <thread>

namespace {

namespace mw = manyworld;

/// Long enough that no rank is reported lost under valgrind, on a loaded machine.
constexpr std::chrono::minutes timeout{10};
constexpr int warm_up_round_trips = 50;

/// One end of the world, with a manager of its own.
class Rank {
 public:
  Rank(int rank, const std::string& address, bool use_recv_any)
      : world_(manager_.join(
            {.name = "count", .rank = rank, .size = 2, .address = address, .timeout = timeout})),
        other_(1 - rank),
        use_recv_any_(use_recv_any) {}

  [[nodiscard]] const mw::World& world() const { return world_; }

  mw::Work<mw::Message> post_receive() {
    return use_recv_any_ ? inbox_.recv_any() : world_.recv_into(in_, other_);
  }

  void send(std::int32_t number) {
    *static_cast<std::int32_t*>(out_.data()) = number;
    world_.send(out_, other_).wait().value();
  }

  mw::Work<void> start_sum(std::int32_t number) {
    *static_cast<std::int32_t*>(out_.data()) = number;
    return world_.all_reduce(out_);
  }

  void expect_sum(mw::Work<void>& sum, std::int32_t expected) const {
    sum.wait().value();
    if (*static_cast<const std::int32_t*>(out_.data()) != expected) {
      throw std::runtime_error("a sum came out wrong");
    }
  }

 private:
  mw::WorldManager manager_;
  mw::Inbox inbox_ = manager_.inbox();
  mw::World world_;
  int other_;
  bool use_recv_any_;
  mw::Tensor out_ = mw::Tensor::zeros({1}, mw::int32);
  mw::Tensor in_ = mw::Tensor::zeros({1}, mw::int32);
};

void expect_number(mw::Work<mw::Message>& receive, std::int32_t number) {
  const mw::Result<mw::Message> message = receive.wait();
  if (!message) throw mw::Exception(message.error());
  if (*static_cast<const std::int32_t*>(message->tensors.at(0).data()) != number) {
    throw std::runtime_error("a payload arrived wrong");
  }
}

void pass_by_waiting(Rank& from, Rank& to, std::int32_t number) {
  mw::Work<mw::Message> receive = to.post_receive();
  from.send(number);
  expect_number(receive, number);
}

/// A thread that sleeps in `wait` hands the link to the control thread. One that polls takes it.
void pass_by_polling(Rank& from, Rank& to, std::int32_t number) {
  mw::Work<mw::Message> receive = to.post_receive();
  from.send(number);
  while (!receive.done()) std::this_thread::yield();
  expect_number(receive, number);
}

void sum_on_both(Rank& first, Rank& second, std::int32_t number, bool polling) {
  mw::Work<void> one = first.start_sum(number);
  mw::Work<void> other = second.start_sum(number);
  while (polling && !(one.done() && other.done())) std::this_thread::yield();
  first.expect_sum(one, 2 * number);
  second.expect_sum(other, 2 * number);
}

}  // namespace

/// Callgrind finds this function by its name, and counts only what the calling thread does in it.
extern "C" [[gnu::noinline]] void counted_round_trips(void* first, void* second, int round_trips,
                                                      bool sums) {
  for (std::int32_t number = 0; number < round_trips; ++number) {
    if (sums) {
      sum_on_both(*static_cast<Rank*>(first), *static_cast<Rank*>(second), number, false);
      continue;
    }
    pass_by_waiting(*static_cast<Rank*>(first), *static_cast<Rank*>(second), number);
    pass_by_waiting(*static_cast<Rank*>(second), *static_cast<Rank*>(first), number);
  }
}

int main(int argc, char** argv) try {
  const std::string_view call = argc == 4 ? argv[1] : "";
  if (call != "recv_into" && call != "recv_any" && call != "all_reduce") {
    std::cerr
        << "Usage: round_trip_instructions recv_into|recv_any|all_reduce BATCHES ROUND_TRIPS\n";
    return 2;
  }
  const int batches = std::stoi(argv[2]);
  const int round_trips = std::stoi(argv[3]);

  Rank first(0, "127.0.0.1:0", call == "recv_any");
  Rank second(1, first.world().address(), call == "recv_any");
  first.world().wait_ready({.timeout = timeout}).wait().value();
  second.world().wait_ready({.timeout = timeout}).wait().value();

  for (int batch = 0; batch < batches; ++batch) {
    // The control threads may have taken the links over while callgrind wrote the last count.
    for (std::int32_t number = 0; number < warm_up_round_trips; ++number) {
      if (call == "all_reduce") sum_on_both(first, second, number, true);
      pass_by_polling(first, second, number);
      pass_by_polling(second, first, number);
    }
    counted_round_trips(&first, &second, round_trips, call == "all_reduce");
  }
  if (!first.world().status().peers.at(0).counters.bytes.contains(mw::Route::shm)) {
    throw std::runtime_error("the messages did not go through shared memory");
  }
  return 0;
} catch (const std::exception& failure) {
  std::cerr << "round_trip_instructions: " << failure.what() << '\n';
  return 1;
}

// One process reduces in two worlds, while the other member of one is killed and replaced.
#include <iostream>
#include <memory>
#include <string>

#include "launch.hpp"
#include "own_copy.hpp"

namespace mw = manyworld;
using namespace std::chrono_literals;

namespace {

/// Takes each round's number from the rank that has got furthest, so that a replacement needs no
/// history, and adds ten times as much.
void be_member(const std::string& name, const std::string& address) {
  mw::WorldManager manager;
  const mw::World world = manager.join({.name = name, .rank = 1, .size = 2, .address = address});
  for (std::int64_t round = 1;; ++round) {
    const mw::Tensor number = mw::Tensor::of({round});
    // A new member's first collective counts as its regroup().
    mw::Result<void> outcome = world.all_reduce(number, mw::ReduceOp::max).wait();
    if (!outcome && outcome.error().code == mw::Errc::peer_left) return;
    outcome.value();
    round = number.values<std::int64_t>()[0];
    world.all_reduce(mw::Tensor::of({10 * round})).wait().value();
  }
}

std::unique_ptr<basics::OwnCopy> start_member(const mw::World& world) {
  return std::make_unique<basics::OwnCopy>(
      std::vector<std::string>{"--member", world.name(), world.address()});
}

void reduce_in(const mw::World& world, int round) {
  const mw::Tensor number = mw::Tensor::of<std::int64_t>({round});
  // Collectives run in order, and all that follow a failure fail too, so one wait is enough.
  world.all_reduce(number, mw::ReduceOp::max).detach();
  const mw::Result<void> outcome =
      world.all_reduce(number, mw::ReduceOp::sum, {.timeout = 60s}).wait();
  std::cout << "round " << round << ", " << world.name() << ": "
            << (outcome ? to_string(number) : outcome.error().cause) << '\n';
}

void lead() {
  mw::WorldManager manager;
  const mw::World left =
      manager.join({.name = "left", .rank = 0, .size = 2, .address = "127.0.0.1:0"});
  const mw::World right =
      manager.join({.name = "right", .rank = 0, .size = 2, .address = left.address()});
  const auto left_member = start_member(left);
  auto right_member = start_member(right);

  for (int round = 1; round <= 6; ++round) {
    if (round == 3) {
      std::cout << "killing the member of right\n";
      right_member->kill();
    } else if (round == 5) {
      std::cout << "starting a replacement, and regrouping right\n";
      right_member = start_member(right);
      right.regroup({.timeout = 60s}).wait().value();
    }
    reduce_in(left, round);
    reduce_in(right, round);
  }

  left.leave().wait().value();
  right.leave().wait().value();
  if (left_member->wait() != 0 || right_member->wait() != 0) {
    throw std::runtime_error("a member failed");
  }
}

}  // namespace

int main(int argc, char** argv) {
  const std::string first = argc > 1 ? argv[1] : "";
  if (argc == 1) return basics::report_errors(lead);
  if (argc == 4 && first == "--member")
    return basics::report_errors([&] { be_member(argv[2], argv[3]); });
  (first == "--help" ? std::cout : std::cerr)
      << "Reduces in two worlds while a member of one is killed and replaced.\n"
         "It takes no arguments, and starts the members itself.\n";
  return first == "--help" ? 0 : 2;
}

// Random sends, receives, cancels and timeouts, judged against a model of what may arrive.
#include <algorithm>
#include <array>
#include <deque>
#include <map>
#include <random>

#include "conformance/suite.hpp"

namespace manyworld::test {
namespace {

constexpr Tag tag_count = 3;

class Dice {
 public:
  explicit Dice(std::uint64_t seed) : engine_(seed) {}

  std::size_t below(std::size_t bound) { return engine_() % bound; }
  bool one_in(std::size_t n) { return below(n) == 0; }

  std::optional<Duration> timeout() {
    if (!one_in(5)) return std::nullopt;
    return std::chrono::microseconds(below(2000));
  }

  TensorSpec spec() {
    constexpr std::array dtypes{uint8, bfloat16, float32, int64, complex128};
    const std::size_t columns = one_in(12) ? 5000 : 40;
    return {{static_cast<std::int64_t>(below(6)), static_cast<std::int64_t>(below(columns))},
            dtypes.at(below(dtypes.size()))};
  }

  /// A matrix that is contiguous, transposed, or every other column of a wider one.
  Tensor tensor(const TensorSpec& spec, int number) {
    const std::int64_t rows = spec.shape[0];
    const std::int64_t columns = spec.shape[1];
    if (rows * columns == 0 || !one_in(3)) return patterned(spec.shape, spec.dtype, number);
    const Tensor base = patterned({2 * rows * columns}, spec.dtype, number);
    return base.view(spec.shape, one_in(2) ? Strides{1, rows} : Strides{2 * columns, 2});
  }

 private:
  std::mt19937_64 engine_;
};

/// The traffic from one rank to another.
///
/// The model: per tag, the receives that succeed get, in the order that they were posted, exactly
/// the sends that succeed, in theirs. Only a cancel, a timeout or a wrong buffer makes one fail.
class Direction {
 public:
  Direction(World from, World to, Dice& dice)
      : from_(std::move(from)), to_(std::move(to)), dice_(dice) {}

  void step() {
    const std::size_t roll = dice_.below(100);
    if (roll < 42) {
      post_send();
    } else if (roll < 84) {
      post_receive();
    } else if (roll < 90) {
      cancel_one(sends_);
    } else if (roll < 96) {
      cancel_one(receives_);
    } else if (!receives_.empty()) {
      (void)receives_.back().work.wait_for(200us);
    }
  }

  /// Ends every operation, and receives whatever the random receives left.
  void finish_all() {
    for (Receive& receive : receives_) {
      receive.cancelled = true;
      receive.work.cancel();
    }
    for (Receive& receive : receives_) take(receive);
    for (Tag tag = 0; tag < tag_count; ++tag) {
      Work<void> end = from_.send({}, to_.rank(), {.tag = tag, .metadata = "end"});
      for (;;) {
        Message message = finish(to_.recv(from_.rank(), {.tag = tag}));
        if (message.metadata == "end") break;
        arrived_[tag].push_back(std::move(message));
      }
      finish(end);
    }
  }

  void check() {
    for (Send& send : sends_) {
      const Result<void> result = outcome(send.work);
      if (!result) {
        ASSERT_TRUE(send.explains(result.error())) << result.error().message();
        continue;
      }
      std::deque<Message>& queue = arrived_[send.tag];
      ASSERT_FALSE(queue.empty()) << "message " << send.name << " was lost";
      ASSERT_EQ(queue.front().metadata, send.name);
      ASSERT_TRUE(std::ranges::equal(send.tensors, queue.front().tensors, same_values))
          << "message " << send.name << " is corrupt";
      queue.pop_front();
    }
    for (const auto& [tag, queue] : arrived_) {
      EXPECT_TRUE(queue.empty()) << "a send that failed arrived, with tag " << tag;
    }
    const PeerStatus status = status_of(to_, from_.rank());
    EXPECT_EQ(status.pending_receives + status.queued_messages + status.queued_bytes, 0U);
    EXPECT_EQ(status_of(from_, to_.rank()).pending_sends, 0U);
  }

 private:
  struct Operation {
    bool timed = false;
    bool cancelled = false;

    [[nodiscard]] bool explains(const Error& error) const {
      return (timed && error.code == Errc::timeout) || (cancelled && error.code == Errc::cancelled);
    }
  };
  struct Send : Operation {
    std::string name;
    Tag tag = 0;
    std::vector<Tensor> tensors;
    Work<void> work;
  };
  struct Receive : Operation {
    std::optional<Tag> tag;
    bool into = false;
    Work<Message> work;
  };

  void post_send() {
    const auto number = static_cast<int>(sends_.size());
    Send& send = sends_.emplace_back();
    send.name = std::to_string(number);
    send.tag = dice_.below(tag_count);
    // Half of the messages have the layout that `recv_into` expects of their tag.
    for (const TensorSpec& spec : dice_.one_in(2) ? usual_specs(send.tag) : random_specs()) {
      send.tensors.push_back(dice_.tensor(spec, number));
    }
    const SendOptions options{.tag = send.tag, .metadata = send.name, .timeout = dice_.timeout()};
    send.timed = options.timeout.has_value();
    send.work = dice_.one_in(2) ? from_.send(send.tensors, to_.rank(), options)
                                : from_.peer(to_.rank()).send(send.tensors, options);
  }

  void post_receive() {
    Receive& receive = receives_.emplace_back();
    const Tag tag = dice_.below(tag_count);
    receive.tag = dice_.one_in(6) ? any_tag : tag;
    receive.into = dice_.one_in(3);
    RecvOptions options{.tag = receive.tag, .timeout = dice_.timeout()};
    receive.timed = options.timeout.has_value();
    if (receive.into) {
      std::vector<Tensor> buffers;
      for (const TensorSpec& spec : usual_specs(tag)) buffers.push_back(dice_.tensor(spec, -1));
      receive.work = to_.recv_into(buffers, from_.rank(), options);
      return;
    }
    if (dice_.one_in(5)) {
      options.allocator = [](const TensorSpec& spec) {
        return Tensor::empty(spec.shape, spec.dtype, spec.device);
      };
    }
    receive.work =
        dice_.one_in(2) ? to_.recv(from_.rank(), options) : to_.peer(from_.rank()).recv(options);
  }

  /// Picks a recent one, which is the most likely to be racing with its match.
  template <class Operations>
  void cancel_one(Operations& operations) {
    if (operations.empty()) return;
    const std::size_t back = dice_.below(std::min<std::size_t>(operations.size(), 4));
    auto& operation = operations[operations.size() - 1 - back];
    operation.cancelled = true;
    operation.work.cancel();
  }

  void take(Receive& receive) {
    Result<Message> result = outcome(receive.work);
    if (result) {
      EXPECT_EQ(result->tag, receive.tag.value_or(result->tag));
      arrived_[result->tag].push_back(std::move(*result));
    } else if (!receive.into || result.error().code != Errc::mismatch) {
      EXPECT_TRUE(receive.explains(result.error())) << result.error().message();
    }
  }

  std::vector<TensorSpec> random_specs() {
    std::vector<TensorSpec> specs(dice_.below(4));
    for (TensorSpec& spec : specs) spec = dice_.spec();
    return specs;
  }

  static std::vector<TensorSpec> usual_specs(Tag tag) {
    if (tag == 0) return {{{3, 3000}, int64}};
    return {{{2, 5}, float32}, {{static_cast<std::int64_t>(tag), 3}, bfloat16}};
  }

  World from_;
  World to_;
  Dice& dice_;
  std::vector<Send> sends_;
  std::vector<Receive> receives_;
  std::map<Tag, std::deque<Message>> arrived_;
};

// The seeds are fixed. `--gtest_shuffle --gtest_repeat=N` explores others, and prints the
// `--gtest_random_seed` that repeats them.
TEST_P(Matching, RandomTrafficArrivesAsTheModelSays) {
  const int offset =
      GTEST_FLAG_GET(shuffle) ? ::testing::UnitTest::GetInstance()->random_seed() : 0;
  for (const std::size_t window : {4 * kib, 32 * kib, mib}) {
    const std::uint64_t seed = window + static_cast<std::uint64_t>(offset);
    SCOPED_TRACE("seed " + std::to_string(seed));
    Dice dice(seed);
    WorldOptions sized = options();
    sized.window = window;
    const auto [host, member] = form_pair(sized);

    std::array directions{Direction(host, member, dice), Direction(member, host, dice)};
    const int steps = GetParam().on_gpu ? 400 : 1500;
    for (int i = 0; i < steps; ++i) directions.at(dice.below(2)).step();
    for (Direction& direction : directions) direction.finish_all();
    for (Direction& direction : directions) ASSERT_NO_FATAL_FAILURE(direction.check());
    EXPECT_EQ(status_of(host, 1).counters.sessions, 1U);
  }
}

}  // namespace
}  // namespace manyworld::test

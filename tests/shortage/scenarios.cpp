// Short programs in which any one operation may fail for lack of memory or of a thread.
#include "shortage/scenarios.hpp"

#include <algorithm>
#include <array>
#include <atomic>
#include <thread>

#include "manyworld/serving.hpp"
#include "shortage/injection.hpp"

namespace manyworld::test {

Operations::Operations() {
  plain_.reserve(32);
  receives_.reserve(32);
}

void Operations::add(Work<void> work) { plain_.push_back({std::move(work), {}}); }
void Operations::add(Work<Message> work) { receives_.push_back({std::move(work), {}}); }

std::size_t Operations::collect() {
  std::size_t unended = 0;
  const auto look_at = [&](auto& entry) {
    if (entry.result) return;
    if (!entry.work.wait_for(100us)) return static_cast<void>(++unended);
    entry.result.emplace(entry.work.wait());
    failed_ = failed_ || !entry.result->has_value();
  };
  std::ranges::for_each(plain_, look_at);
  std::ranges::for_each(receives_, look_at);
  return unended;
}

void Operations::finish() {
  const auto deadline = std::chrono::steady_clock::now() + patience;
  while (collect() != 0) {
    if (std::chrono::steady_clock::now() > deadline) {
      const Exempt exempt;
      give_up("an operation never ended");
    }
    if (!failed_) continue;
    for (const auto& entry : plain_) entry.work.cancel();
    for (const auto& entry : receives_) entry.work.cancel();
  }
}

std::vector<Error> Operations::errors() const {
  std::vector<Error> errors;
  const auto look_at = [&](const auto& entry) {
    if (!entry.result->has_value()) errors.push_back(entry.result->error());
  };
  std::ranges::for_each(plain_, look_at);
  std::ranges::for_each(receives_, look_at);
  return errors;
}

std::vector<Message> Operations::messages() const {
  std::vector<Message> messages;
  for (const auto& entry : receives_) {
    if (entry.result->has_value()) messages.push_back(entry.result->value());
  }
  return messages;
}

namespace {

constexpr std::size_t offered = 200 * kib;

/// Fails the test unless every tensor is whole, and the messages are in the order of their numbers.
void expect_whole_and_in_order(const std::vector<Message>& messages) {
  int previous = -1;
  for (const Message& message : messages) {
    const int number = number_in(message.tensors.at(0));
    for (const Tensor& tensor : message.tensors) EXPECT_EQ(number_in(tensor), number);
    EXPECT_GT(number, std::exchange(previous, number));
  }
}

/// Every second byte of a larger tensor, which holds the pattern of `number`.
Tensor strided(int number, std::size_t bytes) {
  Tensor view = blank(2 * bytes).view({static_cast<std::int64_t>(bytes)}, {2}, 0);
  view.copy_from(numbered(number, bytes));
  return view;
}

class InAPair : public Scenario {
 public:
  InAPair(const InAPair&) = delete;
  InAPair& operator=(const InAPair&) = delete;
  ~InAPair() override {
    Work<void> leaving = member.leave({.timeout = 0s});
    EXPECT_TRUE(host.leave({.timeout = 0s}).wait_for(patience));
    EXPECT_TRUE(leaving.wait_for(patience));
  }

 protected:
  explicit InAPair(const Stage& stage) : inbox(stage.host.make_inbox()) {
    WorldOptions options = stage.options;
    options.inbox = inbox;
    host = stage.host.join(options);
    options.inbox = {};
    options.rank = 1;
    member = stage.member.join(options);
    finish(host.wait_ready());
    finish(member.wait_ready());
  }

  Inbox inbox;
  World host;
  World member;
};

/// Each kind of send meets each kind of receive.
class Messages final : public InAPair {
 public:
  explicit Messages(const Stage& stage) : InAPair(stage) {}

  void start(Operations& operations) override {
    operations.add(host.recv(1));
    operations.add(host.recv_into(small_buffer_, 1));
    operations.add(host.recv(1, allocated_));
    operations.add(member.send(payloads_[0], 0, {.timeout = patience}));
    operations.add(member.send(payloads_[1], 0));
    operations.add(member.send(payloads_[2], 0));
    operations.add(member.send(payloads_[3], 0));
    operations.add(member.send(payloads_[4], 0, described_));
    operations.add(host.recv_into(strided_buffer_, 1));
    operations.add(host.recv(1, {.timeout = patience}));
  }

  void check(const Operations& operations) override {
    std::vector<Message> messages = operations.messages();
    for (Message& message : messages) {
      message.tensors[0] = message.tensors[0].clone();
      if (number_in(message.tensors[0]) != 4) continue;
      EXPECT_TRUE(message.metadata == described_.metadata);
    }
    // A receive that fails leaves its message to the next, which may be one that was posted
    // earlier.
    if (!operations.errors().empty()) {
      std::ranges::sort(messages, {}, [](const Message& m) { return number_in(m.tensors[0]); });
    }
    expect_whole_and_in_order(messages);
  }

 private:
  const std::vector<std::vector<Tensor>> payloads_{{numbered(0)},
                                                   {numbered(1)},
                                                   {strided(2, offered)},
                                                   {numbered(3, offered)},
                                                   {numbered(4, 40 * kib), numbered(4, 40 * kib)}};
  const Tensor small_buffer_ = blank(small);
  const Tensor strided_buffer_ = strided(0, offered);
  const SendOptions described_{.metadata = std::string(100, 'm')};
  const RecvOptions allocated_{
      .allocator = [](const TensorSpec& spec) { return Tensor::empty(spec.shape, spec.dtype); }};
};

/// Its allocations are too large for the memory reserve.
class LongMetadata final : public InAPair {
 public:
  explicit LongMetadata(const Stage& stage) : InAPair(stage) {}

  void start(Operations& operations) override {
    operations.add(member.send(payload_, 0, described_));
    operations.add(host.recv(1));
  }

  void check(const Operations& operations) override {
    for (const Message& message : operations.messages()) {
      EXPECT_EQ(number_in(message), 1);
      EXPECT_TRUE(message.metadata == described_.metadata);
    }
  }

 private:
  const Tensor payload_ = numbered(1);
  const SendOptions described_{.metadata = std::string(4 * mib + 1, 'm')};
};

/// Works that are dropped, and an inbox that fetches ahead and has a callback.
class InboxAndDrops final : public InAPair {
 public:
  explicit InboxAndDrops(const Stage& stage) : InAPair(stage) {}

  void start(Operations& operations) override {
    for (const Tensor& payload : payloads_) (void)member.send(payload, 0);
    (void)host.recv_into(buffer_, 1);
    (void)inbox.recv_any();
    Work<Message> first = inbox.recv_any();
    {
      const Exempt header_code;
      first.on_ready([called = called_] { *called = true; });
    }
    operations.add(std::move(first));
    // The first dropped receive may have taken its message.
    operations.add(inbox.recv_any());
  }

  void check(const Operations& operations) override {
    expect_whole_and_in_order(operations.messages());
    until([&] { return called_->load(); });
  }

 private:
  const std::array<Tensor, 3> payloads_{numbered(0, offered), numbered(1), numbered(2, offered)};
  const Tensor buffer_ = blank(offered);
  const std::shared_ptr<std::atomic<bool>> called_ = std::make_shared<std::atomic<bool>>();
};

/// One that goes with its entry, and one that runs on a worker.
class Sums final : public InAPair {
 public:
  explicit Sums(const Stage& stage) : InAPair(stage) {
    for (const std::size_t bytes : {small, offered, small, offered}) {
      tensors_.push_back(blank(bytes));
      fill_bytes(tensors_.back(), tensors_.size() <= 2 ? 1 : 2);
    }
  }

  void start(Operations& operations) override {
    for (std::size_t i = 0; i < tensors_.size(); ++i) {
      operations.add((i < 2 ? host : member).all_reduce(tensors_[i]));
    }
  }

  void check(const Operations& operations) override {
    if (!operations.errors().empty()) {
      Work<void> regrouping = host.regroup();
      finish(member.regroup());
      return finish(regrouping);
    }
    for (const Tensor& tensor : tensors_) EXPECT_TRUE(all_bytes_are(tensor, 3));
  }

 private:
  std::vector<Tensor> tensors_;
};

/// A pool has a manager of its own. The scenario's second world is in that one.
class Requests final : public Scenario {
 public:
  explicit Requests(const Stage& stage)
      : pool_({.address = stage.options.address,
               .world = for_replicas(stage),
               .manager = {.log_level = LogLevel::off}}),
        replica_({.address = pool_.address(),
                  .world = for_replicas(stage),
                  .manager = {.log_level = LogLevel::off}}),
        runner_([this] { (void)replica_.run([](Message request) { return request; }); }) {
    finish(pool_.wait_ready());
    WorldOptions side = stage.options;
    side.name = "side";
    side_host_ = pool_.manager().join(side);
    side.rank = 1;
    side_member_ = stage.member.join(side);
    finish(side_host_.wait_ready());
  }
  Requests(const Requests&) = delete;
  Requests& operator=(const Requests&) = delete;
  ~Requests() override {
    EXPECT_TRUE(side_member_.leave().wait_for(patience));
    replica_.close();
  }

  void start(Operations& operations) override {
    for (Message& request : requests_) {
      try {
        operations.add(pool_.submit(std::move(request)));
      } catch (const std::bad_alloc&) {
        return;  // The request was never made.
      }
    }
  }

  void check(const Operations& operations) override {
    expect_whole_and_in_order(operations.messages());
    EXPECT_EQ(number_in(pool_.submit({{numbered(9)}})), 9);
    talk(side_host_, side_member_);
    EXPECT_EQ(status_of(side_host_, 1).counters.sessions, 1U);
  }

 private:
  static WorldOptions for_replicas(const Stage& stage) {
    return {.backend = stage.options.backend, .timeout = stage.options.timeout};
  }

  Pool pool_;
  Replica replica_;
  std::jthread runner_;
  World side_host_;
  World side_member_;
  std::array<Message, 2> requests_{Message{{numbered(0)}}, Message{{numbered(1, offered)}}};
};

template <class T>
ScenarioCase scenario(std::string name) {
  return {std::move(name), [](const Stage& stage) { return std::make_unique<T>(stage); }};
}

}  // namespace

std::vector<ScenarioCase> every_scenario() {
  return {scenario<Messages>("messages"), scenario<LongMetadata>("metadata"),
          scenario<InboxAndDrops>("inbox"), scenario<Sums>("collectives"),
          scenario<Requests>("pool")};
}

}  // namespace manyworld::test

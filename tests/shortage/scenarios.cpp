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
class InAPool : public Scenario {
 public:
  InAPool(const InAPool&) = delete;
  InAPool& operator=(const InAPool&) = delete;
  ~InAPool() override {
    EXPECT_TRUE(side_member_.leave().wait_for(patience));
    replica_.close();
  }

 protected:
  InAPool(const Stage& stage, GeneratorHandler handler)
      : pool({.address = stage.options.address,
              .world = for_replicas(stage),
              .manager = {.log_level = LogLevel::off}}),
        replica_({.address = pool.address(),
                  .world = for_replicas(stage),
                  .manager = {.log_level = LogLevel::off},
                  .resumable = true}),
        runner_([this, handler = std::move(handler)] { (void)replica_.run(handler); }) {
    finish(pool.wait_ready());
    WorldOptions side = stage.options;
    side.name = "side";
    side_host_ = pool.manager().join(side);
    side.rank = 1;
    side_member_ = stage.member.join(side);
    finish(side_host_.wait_ready());
  }

  void expect_side_world_undisturbed() {
    talk(side_host_, side_member_);
    EXPECT_EQ(status_of(side_host_, 1).counters.sessions, 1U);
  }

  Pool pool;

 private:
  static WorldOptions for_replicas(const Stage& stage) {
    return {.backend = stage.options.backend, .timeout = stage.options.timeout};
  }

  Replica replica_;
  std::jthread runner_;
  World side_host_;
  World side_member_;
};

class Requests final : public InAPool {
 public:
  explicit Requests(const Stage& stage) : InAPool(stage, Generator::single) {}

  void start(Operations& operations) override {
    for (Message& request : requests_) {
      try {
        operations.add(pool.submit(std::move(request)));
      } catch (const std::bad_alloc&) {
        return;  // The request was never made.
      }
    }
  }

  void check(const Operations& operations) override {
    expect_whole_and_in_order(operations.messages());
    EXPECT_EQ(number_in(pool.submit({{numbered(9)}})), 9);
    expect_side_world_undisturbed();
  }

 private:
  std::array<Message, 2> requests_{Message{{numbered(0)}}, Message{{numbered(1, offered)}}};
};

/// Two steps that follow a compaction and a replay. Each answers with the sum of the tags so far.
class Steps final : public InAPool {
 public:
  explicit Steps(const Stage& stage)
      : InAPool(stage, add_tag), chat_(pool.conversation({.compact = merge})) {
    for (const Tag tag : {1, 2}) finish(chat_.submit({.tag = tag}));
    EXPECT_TRUE(is(failure(chat_.submit({.tag = 0})), Errc::handler_failed));
    for (Conversation* other : {&idle_, &unkept_}) finish(other->submit({.tag = 32}));
  }

  void start(Operations& operations) override {
    for (const Tag tag : {4, 8}) {
      try {
        operations.add(chat_.submit({.tag = tag}));
      } catch (const std::bad_alloc&) {
        return;  // The step was never made.
      }
    }
  }

  void check(const Operations& operations) override {
    Tag sum = 3;
    for (const Message& reply : operations.messages()) {
      EXPECT_TRUE(reply.tag == sum + 4 || reply.tag == sum + 8) << reply.tag << " after " << sum;
      sum = reply.tag;
    }
    EXPECT_EQ(finish(chat_.submit({.tag = 16})).tag, sum + 16);
    EXPECT_EQ(finish(idle_.submit({.tag = 64})).tag, 96U);
    // With no inputs to replay, it cannot outlive its state.
    Work<Message> next = unkept_.submit({.tag = 64});
    if (!next.wait_for(patience)) give_up("a step never ended");
    const Result<Message> reply = next.wait();
    EXPECT_TRUE(reply ? reply->tag == 96 : reply.error().code == Errc::conversation_lost);
    idle_.close();
    EXPECT_TRUE(is(failure(idle_.submit({.tag = 1})), Errc::closed));
    EXPECT_EQ(finish(pool.conversation().submit({.tag = 5})).tag, 5U);
    expect_side_world_undisturbed();
  }

 private:
  static Generator add_tag(const Request& step) {
    if (step.tag == 0) throw std::runtime_error("it was meant to fail");
    if (!step.state->has_value()) *step.state = Tag{0};
    return Generator::single({.tag = std::any_cast<Tag&>(*step.state) += step.tag});
  }

  static Message merge(const std::vector<Request>& steps) {
    Message merged;
    for (const Request& step : steps) merged.tag += step.tag;
    return merged;
  }

  Conversation chat_;
  /// These two take no step while memory is short.
  Conversation idle_ = pool.conversation();
  Conversation unkept_ = pool.conversation({.replay = false});
};

/// A generation whose reader holds it back after each output.
class Outputs final : public InAPool {
 public:
  explicit Outputs(const Stage& stage) : InAPool(stage, count_up) {}

  void start(Operations& /*operations*/) override {
    try {
      generation_ = pool.generate({}, {}, {.max_unread = 1});
      while (read_ < length - 1 && read_one()) continue;
    } catch (const std::bad_alloc&) {
      return;  // The call had no effect, and `check` reads the rest.
    }
  }

  void check(const Operations& /*operations*/) override {
    if (generation_) {
      while (read_one()) continue;
      const Result<std::optional<Message>> end = generation_->next();
      EXPECT_TRUE(end ? read_ == length : Injection::struck());
      EXPECT_TRUE(end || end.error().code != Errc::internal);
      EXPECT_TRUE(in_order_);
    }
    EXPECT_EQ(pool.generate({}).next().value().value().tag, 0U);
    expect_side_world_undisturbed();
  }

 private:
  static constexpr Tag length = 3;

  static Generator count_up(const Request& request) {
    return Generator([next = Tag{request.delivered.size()}]() mutable {
      return next < length ? std::optional(Message{.tag = next++}) : std::nullopt;
    });
  }

  bool read_one() {
    if (!generation_->wait_next().wait_for(patience)) {
      const Exempt exempt;
      give_up("an output never came");
    }
    const Result<std::optional<Message>> output = generation_->next();
    if (!output || !*output) return false;
    in_order_ &= (*output)->tag == read_++;
    return true;
  }

  std::optional<Generation> generation_;
  Tag read_ = 0;
  bool in_order_ = true;
};

template <class T>
ScenarioCase scenario(std::string name) {
  return {std::move(name), [](const Stage& stage) { return std::make_unique<T>(stage); }};
}

}  // namespace

std::vector<ScenarioCase> every_scenario() {
  return {scenario<Messages>("messages"),      scenario<LongMetadata>("metadata"),
          scenario<InboxAndDrops>("inbox"),    scenario<Sums>("collectives"),
          scenario<Requests>("pool"),          scenario<Steps>("pool_conversation"),
          scenario<Outputs>("pool_generation")};
}

}  // namespace manyworld::test

// What a conversation and a stream do, and what their results must be.
#include "serving/stateful/callers.hpp"

namespace manyworld::stateful {
namespace {

/// The one version that all stages have added to the metadata.
std::string version_of(const Message& output) {
  std::string version = output.metadata.substr(0, output.metadata.find(','));
  std::string expected;
  for (int stage = 0; stage < stages; ++stage) expected += version + ',';
  require(output.metadata == expected, "a request met the versions " + output.metadata);
  return version;
}

Message merged(const std::vector<Request>& steps) {
  Words tokens;
  for (const Request& step : steps) {
    std::ranges::copy(words_in(step, 1), std::back_inserter(tokens));
  }
  return {{steps.front().tensors[0], tensor_of(tokens)}, sound_step};
}

}  // namespace

Callers::Callers(const Options& options, std::vector<std::shared_ptr<Pool>> pools)
    : options_(options), pools_(std::move(pools)) {
  threads_.reserve(static_cast<std::size_t>(options.callers));
  for (int i = 0; i < options.callers; ++i) threads_.emplace_back([this] { work(); });
}

Callers::~Callers() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
    changed_.notify_all();
  }
  for (const auto& pool : pools_) static_cast<void>(pool->close(0s));
}

void Callers::release(int jobs) {
  const std::lock_guard lock(mutex_);
  released_ = jobs;
  changed_.notify_all();
}

void Callers::await_started(int jobs) { await(started_, jobs); }
void Callers::await_ended(int jobs) { await(ended_, jobs); }

void Callers::await(const int& count, int least) {
  std::unique_lock lock(mutex_);
  while (count < least && first_fault_.empty()) {
    require(changed_.wait_for(lock, patience) == std::cv_status::no_timeout,
            std::to_string(started_ - ended_) + " conversations or streams are stuck");
  }
  require(first_fault_.empty(), first_fault_);
}

void Callers::set_pools(std::vector<std::shared_ptr<Pool>> pools) {
  const std::lock_guard lock(pools_mutex_);
  pools_ = std::move(pools);
}

Callers::Tally Callers::tally() {
  const std::lock_guard lock(mutex_);
  return tally_;
}

void Callers::count(const std::string& what) {
  const std::lock_guard lock(mutex_);
  ++tally_[what];
}

void Callers::work() {
  const std::int64_t total = options_.conversations + options_.streams;
  for (std::unique_lock lock(mutex_);; ++ended_, changed_.notify_all()) {
    changed_.wait(lock, [&] { return stopping_ || started_ < released_; });
    if (stopping_) return;
    const std::int64_t job = started_++;
    changed_.notify_all();
    lock.unlock();
    Random random(hash_with(options_.seed, static_cast<std::uint64_t>(job)));
    const bool is_stream = (job + 1) * options_.streams / total != job * options_.streams / total;
    std::string fault;
    try {
      is_stream ? read_stream(random) : converse(random);
    } catch (const std::exception& error) {
      fault = (is_stream ? "stream " : "conversation ") + std::to_string(job) + ": " + error.what();
    }
    lock.lock();
    if (first_fault_.empty()) first_fault_ = fault;
  }
}

void Callers::balance(Random& random, const std::function<bool(Pool&)>& start) {
  const std::lock_guard lock(pools_mutex_);
  const std::size_t first = random() % pools_.size();
  for (std::size_t i = 0; i < pools_.size(); ++i) {
    if (start(*pools_[(first + i) % pools_.size()])) return;
    count("jobs that a draining leader sent to the other");
  }
  throw std::runtime_error("every leader refused it");
}

Callers::Step Callers::submit(Conversation& chat, const Step& previous, bool fickle,
                              Random& random) {
  // One in 64 is too large to travel with its header.
  Words tokens(random() % 64 == 0 ? 12'000 : 1 + random() % 4);
  Step step{.tokens = previous.tokens + tokens.size(), .hash = previous.hash};
  for (std::uint64_t& token : tokens) step.hash = hash_with(step.hash, token = random());
  Message input{{tensor_of({previous.tokens, previous.hash}), tensor_of(tokens)}, sound_step};
  RequestOptions options;
  const Duration moment = 50us * (1 << random() % 8);
  const std::uint64_t whim = fickle ? random() % 24 : 3;
  if (whim == 0) {
    input.tag = failing_step + random() % stages;
    step.may_fail = Errc::handler_failed;
  } else if (whim == 1) {
    options.timeout = moment;
    step.may_fail = Errc::timeout;
  }
  step.work = chat.submit(std::move(input), options);
  if (whim == 2 && !step.work.wait_for(moment)) {
    step.work.cancel();
    step.may_fail = Errc::cancelled;
  }
  return step;
}

void Callers::converse(Random& random) {
  ConversationOptions options{.model = random() % 2 == 0 ? streaming_model : batching_model};
  if (random() % 2 == 0) options.compact = merged;
  std::optional<Conversation> chat;
  balance(random, [&](Pool& pool) {
    try {
      chat = pool.conversation(options);
    } catch (const Exception& refusal) {
      if (refusal.code() != Errc::closed) throw;
    }
    return chat.has_value();
  });

  Step reached;
  std::string version;
  for (std::uint64_t rounds = 2 + random() % 8; rounds > 0; --rounds) {
    // Only the last of those that are submitted together may fail.
    std::vector<Step> steps;
    if (random() % 4 == 0) steps.push_back(submit(*chat, reached, false, random));
    steps.push_back(
        submit(*chat, steps.empty() ? reached : steps.back(), options_.has_faults(), random));
    for (Step& step : steps) {
      const Result<Message> reply = step.work.wait();
      if (!reply) {
        require(reply.error().code == step.may_fail, reply.error().message());
        count("steps that ended as asked, with " + std::string(to_string(reply.error().code)));
        continue;
      }
      require(std::ranges::equal(words_in(*reply), Words{step.tokens, step.hash}),
              "its state is not that of the steps that succeeded");
      const std::string previous = std::exchange(version, version_of(*reply));
      if (!previous.empty() && previous != version) count("conversations that changed version");
      count("steps on version " + version);
      reached = {.tokens = step.tokens, .hash = step.hash};
    }
  }
  count("conversations");
}

void Callers::read_stream(Random& random) {
  const std::uint64_t length = 1 + random() % 32;
  std::uint64_t hash = random();
  const std::uint64_t whim = options_.has_faults() ? random() % 16 : 2;
  const std::uint64_t leaves_at = whim == 0 ? random() % length : length + 1;
  const Duration pause = random() % 8 == 0 ? 1ms : 0ms;
  RequestOptions options{.model = streaming_model};
  if (whim == 1) options.timeout = 200us * (1 << random() % 8);

  std::optional<Generation> stream;
  std::optional<Result<std::optional<Message>>> early;
  balance(random, [&](Pool& pool) {
    stream = pool.generate({{tensor_of({length, hash})}, stream_request}, options,
                           {.max_unread = 1 + random() % 8});
    early = stream->try_next();
    return !early || *early || early->error().code != Errc::closed;
  });

  std::string version;
  for (std::uint64_t index = 0; index != leaves_at; ++index) {
    const Result<std::optional<Message>> next = early ? *std::exchange(early, {}) : stream->next();
    if (!next) {
      require(options.timeout && next.error().code == Errc::timeout, next.error().message());
      return count("streams that timed out as asked");
    }
    require(next->has_value() == (index < length), "it has the wrong number of outputs");
    if (index == length) return count("streams read to the end on version " + version);
    const Message& output = **next;
    hash = hash_with(hash, words_in(output)[1]);
    require(words_in(output)[0] == index && words_in(output)[2] == hash,
            "output " + std::to_string(index) + " does not follow from those before it");
    const std::string previous = std::exchange(version, version_of(output));
    require(index == 0 || previous == version, "it met two versions");
    count("outputs");
    std::this_thread::sleep_for(pause);
  }
  count("streams that their reader left");
}

}  // namespace manyworld::stateful

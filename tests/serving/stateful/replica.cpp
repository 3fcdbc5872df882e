// A replica's process: handlers that check their own state, in each of the ways to run them.
#include <malloc.h>
#include <unistd.h>

#include <atomic>
#include <condition_variable>
#include <fstream>
#include <iostream>
#include <list>
#include <mutex>
#include <random>
#include <thread>

#include "serving/stateful/common.hpp"

namespace manyworld::stateful {
namespace {

/// Each call takes this long, so that faults find requests under way, and batches form.
constexpr Duration handler_time = 100us;

std::atomic<std::int64_t> live_objects{0};
std::atomic<std::int64_t> requests_seen{0};

void say(const std::string& line) {
  static std::mutex mutex;
  const std::lock_guard lock(mutex);
  std::cout << line << std::endl;
}

/// It is printed, since the request's caller may have gone.
void check(bool holds, const char* violation) {
  if (!holds) say(std::string("violation ") + violation);
}

struct Counted {
  Counted() { ++live_objects; }
  Counted(const Counted& /*other*/) : Counted() {}
  Counted& operator=(const Counted&) = delete;
  ~Counted() { --live_objects; }
};

struct State : Counted {
  std::uint64_t tokens = 0;
  std::uint64_t hash = 0;
  bool half_done = false;
};

/// Takes a step, or passes a stream's request on.
Message answer(const Role& role, const Request& request) {
  ++requests_seen;
  Message output{request.tensors, request.tag, request.metadata + role.version + ','};
  if (request.tag == stream_request) return output;
  if (!request.state->has_value()) request.state->emplace<State>();
  auto& state = std::any_cast<State&>(*request.state);
  check(!std::exchange(state.half_done, true), "a step came after one that was half done");
  check(state.tokens == words_in(request)[0] && state.hash == words_in(request)[1],
        "a step came twice, out of order, or to the wrong state");
  for (const std::uint64_t token : words_in(request, 1)) state.hash = hash_with(state.hash, token);
  require(request.tag != failing_step + static_cast<Tag>(role.stage), "it was meant to fail");
  state.tokens += words_in(request, 1).size();
  state.half_done = false;
  if (role.stage + 1 == stages) output.tensors = {tensor_of({state.tokens, state.hash})};
  return output;
}

/// Two samplers of one request soon differ.
class Sampler : Counted {
 public:
  static bool is_for(const Role& role, const Request& request) {
    return request.tag == stream_request && role.stage + 1 == stages;
  }

  Sampler(const Role& role, const Request& request)
      : versions_(request.metadata + role.version + ','),
        length_(words_in(request)[0]),
        hash_(words_in(request)[1]) {
    ++requests_seen;
    for (const Message& output : request.delivered) {
      hash_ = hash_with(hash_, words_in(output)[1]);
      check(words_in(output)[0] == index_++ && words_in(output)[2] == hash_,
            "the delivered outputs are not those of one stream");
      check(output.metadata == versions_, "a stream resumed on another version");
    }
  }

  std::optional<Message> operator()() {
    if (index_ == length_) return {};
    const std::uint64_t token = random_();
    hash_ = hash_with(hash_, token);
    return Message{.tensors = {tensor_of({index_++, token, hash_})}, .metadata = versions_};
  }

 private:
  std::string versions_;
  std::uint64_t length_;
  std::uint64_t hash_;
  std::uint64_t index_ = 0;
  std::minstd_rand random_{std::random_device()()};
};

/// Advances all its calls in turn, on a thread of its own.
class Engine {
 public:
  explicit Engine(const Role& role) : role_(role) {}

  void add(Request request, Call call) {
    const std::lock_guard lock(mutex_);
    added_.push_back({std::move(request), std::move(call)});
    changed_.notify_one();
  }

 private:
  struct Task {
    Request request;
    Call call;
    std::optional<Sampler> sampler{};
    Work<void> reader{};
  };

  void run(const std::stop_token& stop) {
    for (std::list<Task> tasks; !stop.stop_requested();) {
      {
        std::unique_lock lock(mutex_);
        changed_.wait(lock, stop, [&] { return !added_.empty() || !tasks.empty(); });
        tasks.splice(tasks.end(), added_);
      }
      std::this_thread::sleep_for(handler_time);
      tasks.remove_if([&](Task& task) { return !advance(task); });
    }
  }

  /// Returns whether it goes on.
  bool advance(Task& task) const {
    try {
      require(!task.request.cancelled(), "it was cancelled");
      if (!Sampler::is_for(role_, task.request)) {
        task.call.reply(answer(role_, task.request));
        return false;
      }
      if (!task.sampler) task.sampler.emplace(role_, task.request);
      if (task.reader.valid() && !task.reader.done()) return true;
      if (std::optional<Message> output = (*task.sampler)()) {
        task.call.yield(std::move(*output));
        task.reader = task.call.wait_for_reader();
        return true;
      }
      task.call.finish();
    } catch (const std::runtime_error& error) {
      task.call.fail({.code = Errc::handler_failed, .cause = error.what()});
    }
    return false;
  }

  const Role& role_;
  std::mutex mutex_;
  std::condition_variable_any changed_;
  std::list<Task> added_;
  std::jthread thread_{[this](const std::stop_token& stop) { run(stop); }};
};

std::vector<Result<Message>> answer_batch(const Role& role, const std::vector<Request>& requests) {
  std::this_thread::sleep_for(handler_time);
  std::vector<Result<Message>> outputs;
  for (const Request& request : requests) {
    try {
      outputs.emplace_back(answer(role, request));
    } catch (const std::runtime_error& error) {
      // Half of them take the whole batch down, after the steps before them have changed states.
      if (request.id % 2 == 0) throw;
      outputs.emplace_back(Error{.code = Errc::handler_failed, .cause = error.what()});
    }
  }
  return outputs;
}

Result<void> run(Replica& replica, const Role& role) {
  if (role.mode == "batches") {
    return replica.run_batches([&](const auto& requests) { return answer_batch(role, requests); },
                               {.max_batch = 8});
  }
  if (role.mode == "async") {
    Engine engine(role);
    return replica.run_async(
        [&](Request request, Call call) { engine.add(std::move(request), std::move(call)); },
        {.concurrency = 8});
  }
  const Handler plain = [&](const Request& request) {
    std::this_thread::sleep_for(handler_time);
    return answer(role, request);
  };
  if (role.mode == "plain") return replica.run(plain);
  return replica.run(GeneratorHandler([&](Request request) {
    if (!Sampler::is_for(role, request)) return Generator::single(plain(std::move(request)));
    return Generator([sampler = Sampler(role, request)]() mutable {
      std::this_thread::sleep_for(handler_time);
      return sampler();
    });
  }));
}

}  // namespace

Usage own_usage() {
  std::int64_t mapped_pages = 0;
  std::int64_t resident_pages = 0;
  std::ifstream("/proc/self/statm") >> mapped_pages >> resident_pages;
  const struct mallinfo2 heap = mallinfo2();
  return {static_cast<std::int64_t>(heap.uordblks + heap.hblkhd), resident_pages * getpagesize(),
          live_objects, requests_seen};
}

int serve(const Options& options, const Role& role) {
  Replica replica({.address = role.leaders.at(0),
                   .stage = role.stage,
                   .world = options.world(),
                   .manager = {.log_level = LogLevel::off},
                   .name = role.name,
                   .more_addresses = {role.leaders.begin() + 1, role.leaders.end()},
                   .model = role.model,
                   .version = role.version,
                   .resumable = true});
  const std::jthread runner([&] {
    if (const Result<void> ran = run(replica, role); !ran) check(false, ran.error().cause.c_str());
  });
  // Reading would otherwise flush the output, outside its mutex.
  std::cin.tie(nullptr);
  for (std::string line; std::getline(std::cin, line) && line == "usage";) {
    const Usage usage = own_usage();
    say("usage " + std::to_string(usage.heap_bytes) + ' ' + std::to_string(usage.resident_bytes) +
        ' ' + std::to_string(usage.objects) + ' ' + std::to_string(usage.requests));
  }
  replica.drain();
  return 0;
}

}  // namespace manyworld::stateful

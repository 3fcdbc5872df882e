// The main thread sends and answers probes, one thread receives, and one per world runs
// collectives.
#include "soak/process.hpp"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <deque>
#include <set>
#include <thread>

#include "chaos/stream_checker.hpp"
#include "chaos/translated_ports.hpp"
#include "core/text.hpp"
#include "manyworld/manyworld.hpp"
#include "process/descriptor.hpp"
#include "process/output.hpp"
#include "support/usage.hpp"

namespace manyworld::soak {
namespace {

using namespace std::chrono_literals;
using detail::cat;
using tools::ends_a_session;
using Clock = std::chrono::steady_clock;

constexpr Duration pace = 30ms;
/// How many messages or collectives a probe waits for. One may have begun before the probe.
constexpr std::uint64_t proof_of_progress = 2;

void violation(const std::string& text) { tools::print_line("violation " + text); }

/// Mostly small; some above `inline_limit`; and a few above the size of a ring.
std::size_t size_of_message(std::uint64_t sequence) {
  if (sequence % 64 == 7) return 1'200'001;
  return sequence % 4 == 1 ? 40'000 + sequence % 1000 : sequence * 37 % 3000;
}

/// Both directions between this process and one other rank of one world.
struct PeerStreams {
  PeerStreams(World of, int other, int its_process, std::uint64_t stream_in,
              std::uint64_t stream_out)
      : world(std::move(of)),
        rank(other),
        process(its_process),
        stream(stream_out),
        checker(world.name(), stream_in, pace) {}

  World world;
  int rank;
  int process;

  // Used by the main thread.
  std::uint64_t stream;
  Peer peer;
  std::uint64_t sequence = 0;
  std::vector<Work<void>> sends;
  std::vector<Work<void>> sends_of_ended_sessions;

  // Used by the receiving thread.
  tools::StreamChecker checker;
  std::atomic<std::uint64_t> since_probe{0};
};

/// Each value depends on the step, so a collective that mixes steps or ranks cannot pass.
Result<void> run_collective(const World& world, std::int64_t step) {
  const std::int64_t count = step % 8 < 6 ? 5 : 6'000;
  const auto value = [step](std::int64_t weight, std::size_t i) {
    return weight * (step * 100'003 + static_cast<std::int64_t>(i) + 1);
  };
  const auto filled = [&](std::int64_t weight) {
    Tensor tensor = Tensor::empty({count}, int64);
    std::size_t i = 0;
    for (std::int64_t& element : tensor.values<std::int64_t>()) element = value(weight, i++);
    return tensor;
  };
  const auto expect = [&](const Tensor& tensor, std::int64_t weight, std::string_view name) {
    if (std::ranges::equal(tensor.bytes(), filled(weight).bytes())) return;
    violation(cat(world.name(), ": ", name, " gave a wrong result at step ", step));
  };

  const int size = world.size();
  const Tensor mine = filled(world.rank() + 1);
  if (step % 3 == 0) {
    Result<void> result = world.all_reduce(mine).wait();
    if (result) expect(mine, size * (size + 1) / 2, "all_reduce");
    return result;
  }
  if (step % 3 == 1) {
    const auto root = static_cast<int>(step / 3 % size);
    Result<void> result = world.broadcast(mine, root).wait();
    if (result) expect(mine, root + 1, "broadcast");
    return result;
  }
  std::vector<Tensor> all(static_cast<std::size_t>(size));
  for (Tensor& one : all) one = filled(0);
  Result<void> result = world.all_gather(mine, all).wait();
  std::int64_t weight = 0;
  for (const Tensor& one : all) {
    if (result) expect(one, ++weight, "all_gather");
  }
  return result;
}

class SoakProcess {
 public:
  explicit SoakProcess(const ProcessOptions& options)
      : options_(options), collectives_since_probe_(options.addresses.size()) {
    for (std::size_t index = 0; index < options.addresses.size(); ++index) join(index);
    threads_.emplace_back([this] { receive(); });
    for (std::size_t index = 0; index < worlds_.size(); ++index) {
      threads_.emplace_back([this, index] { run_collectives(index); });
    }
  }

  void run() {
    tools::LineReader input{.source = tools::Descriptor(STDIN_FILENO), .unread = {}};
    while (input.source.is_open()) {
      for (PeerStreams& streams : streams_) send(streams);
      if (absent_ && has_made_progress(*absent_)) answer();
      const std::string line = input.read_line(Clock::now() + pace).value_or("");
      if (line == "explain") explain();
      if (line.starts_with("probe ")) begin_probe(std::stoi(line.substr(line.find(' '))));
    }
    (void)manager_.close();
  }

 private:
  void join(std::size_t index) {
    const int host = static_cast<int>(index);
    const int size = options_.size;
    WorldOptions world{.name = cat("world", index),
                       .rank = (options_.process - host + size) % size,
                       .size = size,
                       .address = options_.addresses[index],
                       .backend = options_.backend};
    if (options_.timeout != 0s) world.timeout = options_.timeout;
    if (index + 1 < options_.addresses.size()) world.socket_directory = options_.socket_directory;
    if (options_.bytes == 0) {
      world.inline_limit = 16 << 10U;
      world.pool_limit = 2 << 20U;  // So that the pool cannot hide a leak.
    }
    worlds_.push_back(manager_.join(world));
    const auto stream = [&](int from, int to) {
      return (index * 100 + static_cast<std::uint64_t>(from)) * 100 +
             static_cast<std::uint64_t>(to);
    };
    for (int rank = 0; rank < size; ++rank) {
      if (rank == world.rank) continue;
      streams_.emplace_back(worlds_.back(), rank, (rank + host) % size, stream(rank, world.rank),
                            stream(world.rank, rank));
    }
  }

  static void collect(std::vector<Work<void>>& sends) {
    std::erase_if(sends, [](Work<void>& send) {
      if (!send.done()) return false;
      const Result<void> sent = send.wait();
      if (!sent && !ends_a_session(sent.error())) violation("send: " + sent.error().message());
      return true;
    });
  }

  void send(PeerStreams& streams) const {
    if (const Peer current = streams.world.peer(streams.rank); current != streams.peer) {
      streams.peer = current;
      streams.sequence = 0;
      for (Work<void>& send : streams.sends)
        streams.sends_of_ended_sessions.push_back(std::move(send));
      streams.sends.clear();
    }
    collect(streams.sends);
    collect(streams.sends_of_ended_sessions);
    if (!streams.peer || streams.sends.size() >= (options_.bytes == 0 ? 4U : 1U)) return;
    if (options_.sabotage == "hang" && losses_ever_ > 0) return;

    const std::size_t bytes =
        options_.bytes == 0 ? size_of_message(streams.sequence) : options_.bytes;
    const tools::Payload payload =
        tools::make_payload({.stream = streams.stream, .sequence = streams.sequence++}, bytes);
    if (options_.sabotage == "corrupt" && streams.sequence == 2)
      payload.tensor.bytes()[9] ^= std::byte{1};
    streams.sends.push_back(streams.peer.send(payload.tensor, {.metadata = payload.metadata}));
  }

  PeerStreams& streams_with(const std::string& world, int rank) {
    return *std::ranges::find_if(streams_, [&](const PeerStreams& streams) {
      return streams.rank == rank && streams.world.name() == world;
    });
  }

  void receive() {
    for (;;) {
      const Result<Message> message = manager_.recv_any().wait();
      if (message) {
        check(*message);
      } else if (ends_a_session(message.error())) {
        record_loss(message.error());
      } else {
        if (message.error().code != Errc::closed)
          violation("recv_any: " + message.error().message());
        return;
      }
    }
  }

  void check(const Message& message) {
    PeerStreams& streams = streams_with(message.from.world_name(), message.from.rank());
    const tools::StreamTotals& totals = streams.checker.totals();
    const std::uint64_t wrong_before = totals.corrupt + totals.missing;
    streams.checker.received(tools::verify_payload(message), Clock::now());
    if (totals.corrupt + totals.missing != wrong_before) {
      violation(cat(streams.world.name(), ": messages from rank ", streams.rank, ": ",
                    totals.corrupt, " corrupt, repeated or out of order, and ", totals.missing,
                    " missing"));
    }
    ++messages_;
    for (const Tensor& tensor : message.tensors) bytes_ += tensor.nbytes();
    if (message.from.connected()) ++streams.since_probe;
  }

  void record_loss(const Error& loss) {
    streams_with(loss.world, loss.rank).checker.lost(Clock::now());
    if (loss.code != Errc::peer_lost) return;
    ++losses_;
    ++losses_ever_;
    if (options_.sabotage == "crash") std::_Exit(3);
    if (options_.sabotage == "leak") {
      for (int i = 0; i < 16; ++i) ::open("/dev/null", O_RDONLY | O_CLOEXEC);
    }
  }

  void run_collectives(std::size_t index) {
    const World& world = worlds_[index];
    for (std::int64_t step = 0;; std::this_thread::sleep_for(pace)) {
      Result<void> result = run_collective(world, step++);
      if (result) {
        ++collectives_;
        ++collectives_since_probe_[index];
        continue;
      }
      if (ends_a_session(result.error())) {
        result = world.regroup().wait();
        step = 0;
      }
      if (result) continue;
      if (result.error().code != Errc::closed) violation("collective: " + result.error().message());
      return;
    }
  }

  void begin_probe(int absent) {
    absent_ = absent;
    for (PeerStreams& streams : streams_) streams.since_probe = 0;
    for (auto& count : collectives_since_probe_) count = 0;
  }

  [[nodiscard]] bool has_made_progress(int absent) const {
    for (const PeerStreams& streams : streams_) {
      const bool as_it_should_be =
          streams.process == absent ? !streams.peer : streams.since_probe >= proof_of_progress;
      if (!as_it_should_be || !streams.sends_of_ended_sessions.empty()) return false;
    }
    return absent >= 0 || std::ranges::all_of(collectives_since_probe_, [](const auto& count) {
             return count >= proof_of_progress;
           });
  }

  void answer() {
    absent_.reset();
    std::set<Route> routes;
    for (const World& world : worlds_) {
      for (const PeerStatus& peer : world.status().peers) {
        if (peer.connected && peer.link_encrypted != options_.encrypted) {
          violation(cat(world.name(), ": the link to rank ", peer.rank,
                        peer.link_encrypted ? " is encrypted" : " is not encrypted"));
        }
        for (const auto& [route, bytes] : peer.counters.bytes) routes.insert(route);
      }
    }
    std::string line =
        cat("ok ", test::open_descriptors().size(), " ", test::thread_count(), " ",
            test::resident_bytes(), " ", messages_.exchange(0), " ", bytes_.exchange(0), " ",
            collectives_.exchange(0), " ", losses_.exchange(0));
    for (const Route route : routes) line += cat(" ", to_string(route));
    tools::print_line(line);
  }

  void explain() const {
    for (std::size_t index = 0; index < worlds_.size(); ++index) {
      const WorldStatus status = worlds_[index].status();
      tools::print_stderr_line(cat(status.name, ", rank ", status.rank, ": ",
                                   status.ready ? "ready" : status.reason, "; ",
                                   collectives_since_probe_[index].load(),
                                   " collectives since the probe; ", status.collectives_reason));
    }
    for (const PeerStreams& streams : streams_) {
      tools::print_stderr_line(cat(streams.world.name(), ", with rank ", streams.rank, ": ",
                                   streams.since_probe.load(), " messages since the probe, ",
                                   streams.sends.size(), " sends pending, and ",
                                   streams.sends_of_ended_sessions.size(), " of ended sessions"));
    }
  }

  const ProcessOptions& options_;
  std::vector<World> worlds_;
  std::deque<PeerStreams> streams_;
  /// Set while a probe waits for its answer.
  std::optional<int> absent_;
  std::vector<std::atomic<std::uint64_t>> collectives_since_probe_;
  std::atomic<std::uint64_t> messages_{0}, bytes_{0}, collectives_{0}, losses_{0}, losses_ever_{0};
  WorldManager manager_{{.token = "soak", .encrypt = options_.encrypted}};
  std::vector<std::jthread> threads_;
};

}  // namespace

std::string backend_name(const ProcessOptions& options) {
  return std::string(options.encrypted ? "tls" : to_string(options.backend));
}

void set_backend(ProcessOptions& options, const std::string& name) {
  options.encrypted = name == "tls";
  options.backend = options.encrypted ? Backend::tcp : parse_backend(name);
}

std::vector<std::string> to_words(const ProcessOptions& options) {
  std::vector<std::string> words{cat(options.process),  cat(options.size),
                                 backend_name(options), cat(options.timeout.count()),
                                 cat(options.bytes),    options.socket_directory,
                                 options.sabotage};
  words.insert(words.end(), options.addresses.begin(), options.addresses.end());
  return words;
}

ProcessOptions process_options_from(const std::vector<std::string>& words) {
  ProcessOptions options{.process = std::stoi(words.at(0)),
                         .size = std::stoi(words.at(1)),
                         .timeout = Duration(std::stoll(words.at(3))),
                         .bytes = std::stoull(words.at(4)),
                         .socket_directory = words.at(5),
                         .sabotage = words.at(6),
                         .addresses = {words.begin() + 7, words.end()}};
  set_backend(options, words.at(2));
  return options;
}

int run_process(const ProcessOptions& options) {
  std::optional<tools::TranslatedPorts> translated_ports;
  if (options.encrypted) translated_ports.emplace();
  SoakProcess(options).run();
  return 0;
}

}  // namespace manyworld::soak

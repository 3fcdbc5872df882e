// Feeds arbitrary frames to a real SessionCore, between arbitrary steps of a program and its
// runtime.
//
// An input is a series of steps. Each starts with a byte that picks its kind. Every request must
// finish exactly once, and its memory is freed at that moment, so that ASan sees any later use.
#include <algorithm>
#include <deque>
#include <list>
#include <memory>

#include "harness.hpp"
#include "protocol/session_core.hpp"

namespace manyworld::detail::fuzz {
namespace {

using Signal = Effects::Signal;

enum class Step : std::uint8_t {
  frame,  ///< type, body length, payload length, body
  payload,
  send,
  receive,
  receive_into,
  cancel,
  drop,
  write,
  finish_job,
  take_for_inbox,
  discard,
  expire,
  stream,
  leave,
  count,
};

/// Small, so that an input of a few hundred bytes reaches every limit.
const SessionOptions options{.world = "fuzzed",
                             .limits = {4096, 4, 4, 64},
                             .inline_limit = 8,
                             .window = 4096,
                             .max_window_extension = 512,
                             .max_pending_sends = 8,
                             .max_pending_receives = 8,
                             .prefetch_limit = 512,
                             .transfer_timeout = std::chrono::seconds(1)};

Tensor bytes_tensor(std::size_t count) {
  return Tensor::zeros({static_cast<std::int64_t>(count)}, uint8);
}

struct OwnSend : SendRequest {
  Tensor tensor;
};
struct OwnReceive : ReceiveRequest {
  OwnReceive() : ReceiveRequest(result) {}
  Message result;
};
struct OwnTransfer : StreamTransfer {
  explicit OwnTransfer(Tensor memory) : StreamTransfer(memory.bytes()), tensor(std::move(memory)) {}
  Tensor tensor;
};

/// Plays the runtime and the program around one core.
class Player {
 public:
  Player(bool with_channel, bool distant) {
    core_.attach({Route::tcp, with_channel ? Route::gloo : Route::tcp, {}, distant}, "nowhere");
    core_.open_stream(1);
  }

  void play(ByteReader& in) {
    while (in.remaining() != 0) {
      take(static_cast<Step>(in.get<std::uint8_t>() % static_cast<int>(Step::count)), in);
      if (core_.live()) update_flow();
      carry_out_effects();
      require(core_.pending_receives() <= receives_.size(), "no receive is made up");
      require(core_.unfinished_sends() <= options.max_pending_sends, "sends are bounded");
    }
    core_.lose("the input has ended");
    for (carry_out_effects(); !jobs_.empty(); carry_out_effects()) finish_job(true);
    require(sends_.empty() && receives_.empty() && transfers_.empty(), "every request finishes");
    require(released_, "an ended session is released");
    require(harmless(core_.loss().cause), "the peer's text is escaped");
  }

 private:
  void update_flow() {
    while (fetch_ahead_ && core_.next_to_fetch({})) core_.fetch_ahead();
    if (const std::size_t wish = core_.take_window_wish({})) core_.resize_window(wish);
    core_.update_flow({});
  }

  void take(Step step, ByteReader& in) {
    const auto number = in.get<std::uint8_t>();
    switch (step) {
      case Step::frame:
        return feed_frame(static_cast<FrameType>(number), in);
      case Step::payload:
        return feed_payload(number);
      case Step::send:
        return send(number);
      case Step::receive:
      case Step::receive_into:
        return receive(number, step == Step::receive_into);
      case Step::cancel:
        if (OwnSend* send = pick(sends_, number)) core_.cancel(*send);
        if (OwnReceive* request = pick(receives_, number / 2)) core_.cancel(*request);
        return;
      case Step::drop:
        return drop(pick(receives_, number));
      case Step::write:
        return write(number);
      case Step::finish_job:
        return finish_job(number % 4 != 0);
      case Step::take_for_inbox:
        return take_for_inbox(number % 2 != 0);
      case Step::discard:
        return static_cast<void>(core_.discard(number % 2));
      case Step::expire:
        return static_cast<void>(core_.expire(TimePoint(Duration(number))));
      case Step::stream:
        return stream(number);
      case Step::leave:
      case Step::count:
        if (!core_.closed() && core_.live()) core_.begin_leaving({.code = Errc::closed});
        if (core_.closed() && number % 2 != 0) core_.say_goodbye(number % 4 == 1);
        return;
    }
  }

  template <class T>
  static T* pick(std::list<T>& requests, std::size_t number) {
    if (requests.empty()) return nullptr;
    return &*std::next(requests.begin(), static_cast<std::ptrdiff_t>(number % requests.size()));
  }

  void feed_frame(FrameType type, ByteReader& in) {
    const auto body_bytes = in.get<std::uint8_t>();
    const auto payload_bytes = in.get<std::uint8_t>();
    Buffer body(body_bytes);
    for (std::byte& each : body) each = static_cast<std::byte>(in.get<std::uint8_t>());
    feed_payload(SIZE_MAX);
    if (!core_.begin_reading()) return;
    core_.on_frame({type, body_bytes, payload_bytes}, body, never);
    carry_out_effects();
    core_.end_reading();
  }

  void feed_payload(std::size_t limit) {
    if (!core_.begin_reading()) return;
    while (limit != 0 && core_.live()) {
      const Bytes space = core_.payload_space();
      const std::size_t bytes = std::min(space.size(), limit);
      if (bytes == 0) break;
      std::fill_n(space.begin(), bytes, std::byte{1});
      core_.on_payload(bytes);
      limit -= bytes;
    }
    core_.end_reading();
  }

  void send(std::uint8_t number) {
    if (core_.closed()) return;
    OwnSend& send = sends_.emplace_back();
    send.tensor = bytes_tensor(number / 8);
    send.tensors = send.payload = {&send.tensor, 1};
    send.size = size_of({}, send.tensors);
    send.tag = number % 2;
    send.dropped = (number & 2U) != 0;
    if ((number & 4U) != 0) send.deadline = TimePoint(Duration(number));
    core_.post(send);
  }

  void receive(std::uint8_t number, bool into) {
    if (core_.closed()) return;
    OwnReceive& request = receives_.emplace_back();
    request.into = into;
    if (into) request.result.tensors = {bytes_tensor(number / 8)};
    if (!into && number >= 128) request.allocator = allocator_;
    if (number % 4 != 3) request.tag = number % 2;
    if ((number & 4U) != 0) request.deadline = TimePoint(Duration(number));
    core_.post(request);
  }

  void drop(OwnReceive* request) {
    if (request == nullptr || request->dropped) return;
    const bool uses_buffers = request->into && request->matched;
    if (uses_buffers && core_.buffer_use(*request) == BufferUse::busy) return;
    request->dropped = true;
    if (!uses_buffers) return core_.withdraw(*request);
    core_.withdraw_into(*request, {bytes_tensor(request->result.tensors[0].nbytes())});
  }

  void write(std::size_t limit) {
    if (!core_.begin_writing()) return;
    while (limit != 0 && (core_.batch_bytes() != 0 || core_.load_batch({72, 72}))) {
      std::size_t held = 0;
      for (const ConstBytes part : core_.batch()) held += copy_of(part).size();
      require(held == core_.batch_bytes(), "a batch has the size that it claims");
      core_.on_written(std::min(held, limit));
      limit -= std::min(held, limit);
    }
    core_.end_writing();
  }

  void stream(std::uint8_t number) {
    if (number % 16 == 0) return core_.close_stream();
    OwnTransfer& transfer = transfers_.emplace_back(bytes_tensor(1 + number / 4));
    return number % 2 == 0 ? core_.send_on_stream(1, transfer)
                           : core_.receive_on_stream(1, transfer);
  }

  void take_for_inbox(bool put_back) {
    fetch_ahead_ = true;
    if (!core_.prepare_message_for_inbox()) return;
    Message message;
    Provenance provenance;
    core_.take_for_inbox(message, provenance);
    if (put_back) core_.put_back(std::move(message), provenance);
  }

  void place(const PlacementJob& job, bool succeeds) {
    if (!succeeds) return core_.on_placed(job, Error{.code = Errc::resource_exhausted});
    std::vector<Tensor> made;
    made.reserve(job.specs.size());
    for (const SpecView& spec : job.specs) {
      made.push_back(Tensor::zeros({spec.shape.begin(), spec.shape.end()}, spec.dtype));
    }
    core_.on_placed(job, std::move(made));
  }

  /// The oldest of what a worker or a channel was asked to do.
  void finish_job(bool succeeds) {
    if (jobs_.empty()) return;
    const auto job = std::move(jobs_.front());
    jobs_.pop_front();
    job(succeeds);
  }

  void carry_out_effects() {
    while (effects_.take(Signal::placements)) {
      for (PlacementJob& job : std::exchange(effects_.placements, {})) {
        if (!job.may_block) {
          place(job, true);
          continue;
        }
        jobs_.emplace_back([this, job = std::move(job)](bool succeeds) {
          if (core_.begin_placement(job)) place(job, succeeds);
        });
      }
    }
    for (const ChannelTransfer& transfer : std::exchange(effects_.channel_transfers, {})) {
      jobs_.emplace_back([this, transfer](bool /*succeeds*/) {
        if (!core_.live()) return;
        for (const Tensor& tensor : transfer.tensors)
          std::ranges::fill(tensor.bytes(), std::byte{2});
        core_.on_channel_transfer_finished(transfer.incoming, transfer.offer);
      });
    }
    if (effects_.take(Signal::session_ended)) core_.release_hold();
    released_ = released_ || effects_.take(Signal::session_released);
    while (const Request* request = effects_.finished.pop()) {
      const auto is_it = [&](const Request& own) { return &own == request; };
      const std::size_t freed =
          sends_.remove_if(is_it) + receives_.remove_if(is_it) + transfers_.remove_if(is_it);
      require(freed == 1, "a request finishes once");
    }
  }

  Effects effects_;
  PeerCounters counters_;
  SessionCore core_{options, 1, effects_, counters_};
  const std::shared_ptr<const Allocator> allocator_ = std::make_shared<const Allocator>();
  std::list<OwnSend> sends_;
  std::list<OwnReceive> receives_;
  std::list<OwnTransfer> transfers_;
  std::deque<std::function<void(bool succeeds)>> jobs_;
  bool fetch_ahead_ = false;
  bool released_ = false;
};

/// Writes the steps of a seed.
class Script {
 public:
  explicit Script(bool with_channel, bool distant = false) { out_.put(with_channel, distant); }

  Script& step(Step step, std::uint8_t number) {
    out_.put(step, number);
    return *this;
  }
  template <class... Fields>
  Script& frame(FrameType type, std::uint8_t payload_bytes, const Fields&... fields) {
    ByteWriter body;
    body.put(fields...);
    return frame_with(type, payload_bytes, body);
  }
  Script& message(std::uint8_t bytes) { return described(FrameType::message, bytes, {}); }
  Script& offer(std::uint64_t id, Route route, std::uint8_t bytes,
                FrameType type = FrameType::offer) {
    ByteWriter body;
    body.put(id, route);
    return described(type, bytes, std::move(body));
  }
  [[nodiscard]] Buffer bytes() const { return copy_of(out_.bytes()); }

 private:
  Script& described(FrameType type, std::uint8_t bytes, ByteWriter body) {
    const Tensor tensor = bytes_tensor(bytes);
    encode_description(body, 0, {}, {&tensor, 1});
    return frame_with(type, type == FrameType::message ? bytes : 0, body);
  }
  Script& frame_with(FrameType type, std::uint8_t payload_bytes, const ByteWriter& body) {
    out_.put(Step::frame, static_cast<std::uint8_t>(type), static_cast<std::uint8_t>(body.size()),
             payload_bytes);
    out_.put_raw(body.bytes().data(), body.size());
    return *this;
  }

  ByteWriter out_;
};

}  // namespace

std::vector<Buffer> seeds() {
  using enum FrameType;
  constexpr std::uint64_t id = 1;
  std::vector<Buffer> all;
  for (const Route route : {Route::tcp, Route::gloo}) {
    const auto begun = [&] {
      return Script(route != Route::tcp).frame(credit, 0, 4096U).step(Step::write, 255);
    };
    all.push_back(begun().step(Step::receive_into, 32).message(4).step(Step::payload, 4).bytes());
    all.push_back(begun()
                      .message(4)
                      .message(0)
                      .step(Step::take_for_inbox, 1)
                      .step(Step::receive, 128)
                      .step(Step::finish_job, 1)
                      .step(Step::discard, 0)
                      .bytes());
    all.push_back(begun()
                      .step(Step::receive, 0)
                      .step(Step::receive_into, 32)
                      .step(Step::receive, 0)
                      .offer(id, route, 16)
                      .message(4)
                      .step(Step::drop, 0)
                      .step(Step::finish_job, 1)
                      .frame(data, 16, id)
                      .step(Step::payload, 16)
                      .bytes());
    all.push_back(begun()
                      .offer(id, route, 16)
                      .frame(withdraw, 0, id)
                      .step(Step::leave, 3)
                      .frame(leaving, 0)
                      .step(Step::write, 255)
                      .frame(goodbye, 0)
                      .bytes());
    all.push_back(begun()
                      .step(Step::send, 200)
                      .step(Step::send, 36)
                      .step(Step::write, 255)
                      .frame(accept, 0, id)
                      .step(Step::write, 255)
                      .step(Step::finish_job, 1)
                      .frame(done, 0, id)
                      .bytes());
    all.push_back(begun()
                      .step(Step::send, 204)
                      .step(Step::write, 255)
                      .step(Step::expire, 255)
                      .frame(withdrawn, 0, id)
                      .frame(want, 0, id, true, Tag{0})
                      .frame(unwant, 0, id)
                      .bytes());
    all.push_back(begun()
                      .step(Step::stream, 33)
                      .step(Step::stream, 34)
                      .frame(room, 0, id, std::uint64_t{9})
                      .step(Step::write, 255)
                      .frame(stream, 9, id)
                      .step(Step::payload, 9)
                      .frame(gate, 0, id)
                      .frame(evicted, 0, std::string_view("why"))
                      .bytes());
  }
  all.push_back(Script(false, true)
                    .step(Step::receive, 0)
                    .offer(id, Route::tcp, 16, push)
                    .step(Step::drop, 0)
                    .frame(data, 16, id)
                    .step(Step::payload, 16)
                    .frame(starved, 0)
                    .frame(returned, 0, std::uint64_t{64})
                    .bytes());
  all.push_back(Script(false, true)
                    .frame(distant, 0, std::uint64_t{1024})
                    .frame(credit, 0, 4096U)
                    .step(Step::send, 200)
                    .step(Step::write, 255)
                    .frame(reclaim, 0, std::uint64_t{1024})
                    .bytes());
  return all;
}

void test_one(ConstBytes input) {
  ByteReader in(input);
  const bool with_channel = in.get<bool>();
  Player(with_channel, in.get<bool>()).play(in);
}

}  // namespace manyworld::detail::fuzz

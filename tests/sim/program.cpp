// The programs in the simulated processes, which send, receive and change their minds at random.
#include "program.hpp"

#include "message_checks.hpp"
#include "simulation.hpp"
#include "streams.hpp"
#include "worlds/runtime/inbox.hpp"
#include "worlds/runtime/session.hpp"
#include "worlds/runtime/slot.hpp"

namespace manyworld::detail::sim {
namespace {

bool among_faults() { return !simulation().faults_are_over; }
Tag random_tag() { return static_cast<Tag>(rng().below(plan().tags)); }

Layout layout_for(Tag tag) {
  return plan().mixed_layouts && rng().one_in(3) ? plan().random_layout(rng())
                                                 : plan().usual_layouts[tag];
}

std::int64_t random_stride(const Layout& layout) {
  return layout.bytes() < 2000 && rng().one_in(10) ? 2 : 1;
}

Device random_device() {
  return plan().gpu_tensors && rng().one_in(3) ? Device{DeviceType::cuda, 0} : Device{};
}

template <class T>
std::optional<Duration> random_timeout(OperationRecord<T>& record) {
  if (!plan().timeouts || !among_faults() || !rng().one_in(4)) return {};
  const Duration timeout = rng().spread(20us, 30ms);
  record.deadline = now() + timeout;
  return timeout;
}

/// Null for an operation by rank. Otherwise the latest session, or now and then the one before.
SessionRecord* random_peer(Participant& member, int rank) {
  SessionRecord* session = member.with(rank).latest;
  if (session == nullptr || !rng().one_in(4)) return nullptr;
  return session->previous != nullptr && rng().one_in(4) ? session->previous : session;
}

/// One of the last few, or null.
template <class T>
T* recent(const std::vector<T*>& all) {
  if (all.empty()) return nullptr;
  return all[all.size() - 1 - rng().index_below(std::min<std::size_t>(all.size(), 5))];
}

template <class Record>
Record& new_record(std::deque<Record>& all, Process& process) {
  Record& record = all.emplace_back();
  record.id = static_cast<int>(all.size());
  record.process = &process;
  return record;
}

std::vector<SendRecord*>& held_list_of(const SendRecord& send) { return send.process->held_sends; }
std::vector<ReceiveRecord*>& held_list_of(const ReceiveRecord& receive) {
  return receive.process->held_receives;
}

template <class Record, class T>
void keep(Record& record, Work<T> work) {
  // A Work's only field points at its operation. The checks look at that directly, since asking the
  // Work would do I/O and so change the schedule.
  static_assert(std::is_standard_layout_v<Work<T>> && sizeof work == sizeof(void*));
  record.operation = static_cast<OperationOf<T>*>(*reinterpret_cast<Source<T>**>(&work));
  record.work = std::move(work);
  held_list_of(record).push_back(&record);
  on_posted(record);
  check_progress(*record.process);
}

/// Takes the Work out of the record, so that nothing else uses it while it is being dropped.
template <class Record>
auto give_up_work(Record& record) {
  std::erase(held_list_of(record), &record);
  return std::move(record.work);
}

template <class T>
void log_about(const OperationRecord<T>& record, const char* verb) {
  trace(record.owner != nullptr ? record.owner->who() : Incarnation{}, verb,
        std::is_void_v<T> ? " m" : " q", record.id);
}

template <class T>
void cancel(OperationRecord<T>& record) {
  log_about(record, "cancels");
  record.cancelled = true;
  record.work.cancel();
}

/// The program either polls the operation, or asks for a callback, or does not look at it for now.
template <class T>
void choose_how_to_wait(OperationRecord<T>& record) {
  if (plan().polls && !rng().one_in(4)) {
    record.polled = true;
    static_cast<void>(record.work.done());
  } else if (rng().one_in(4)) {
    record.awaits_callback = true;
    record.work.on_ready([&record] {
      require(std::exchange(record.awaits_callback, false) && record.has_result(),
              Promise::every_operation_ends, "a callback ran twice, or too early");
    });
  }
}

/// Whether `wait` returns at once.
bool can_read(const ReceiveRecord& receive) { return receive.ended; }
bool can_read(const SendRecord& send) {
  return send.ended && (!goes_with_the_leave(send) || simulation().all_jobs_have_run);
}

template <class Record>
void read_result(Record& record) {
  log_about(record, "reads the result of");
  const auto result = give_up_work(record).wait();
  if constexpr (std::is_same_v<Record, SendRecord>) {
    if (goes_with_the_leave(record)) return on_read_after_leave(record, result);
    on_read(record);
  }
  require(result ? !record.failure : result.error().code == record.failure,
          Promise::every_operation_ends, "an operation's result changed after it had ended");
}

void drop(ReceiveRecord& receive) {
  log_about(receive, "drops");
  before_drop(receive);
  static_cast<void>(give_up_work(receive));
  receive.buffer.take_back();
}

void detach(ReceiveRecord& receive) {
  log_about(receive, "detaches");
  receive.detached = Ref(*receive.operation);
  give_up_work(receive).detach();
}

SendRecord& send_with_tag(Participant& member, int to_rank, SessionRecord* session,
                          const Layout& layout, Tag tag) {
  SendRecord& send = new_record(simulation().sends, member.process());
  send.owner = &member;
  send.rank = to_rank;
  send.by_peer = session != nullptr;
  send.session = send.by_peer ? session : member.live_session(to_rank);
  send.tag = tag;
  send.layout = layout;
  send.made_while_leaving = member.closing();
  send.borrowed = rng().one_in(8);
  if (layout.tensors == 0 || rng().one_in(8)) {
    send.metadata_bytes = rng().one_in(2) ? long_metadata_bytes : 8;
  }

  SendOptions options{.tag = tag, .timeout = random_timeout(send), .borrow = send.borrowed};
  const std::int64_t stride = random_stride(layout);
  const Device device = random_device();
  std::vector<Tensor> tensors;
  {
    const NoShortage for_the_program(member.process());
    options.metadata = metadata_of(send.id, send.metadata_bytes);
    tensors = send.buffer.allocate_tensors(layout, stride, device);
  }
  send.buffer.write_payload(send.id, layout, stride);
  member.log("sends m", send.id, send.by_peer ? " by Peer" : "", " to rank ", to_rank, ": tag ",
             tag, ", ", layout.bytes(), " bytes",
             device.type == DeviceType::cpu ? "" : " on the GPU",
             options.timeout ? ", with a timeout" : "");
  if (!send.by_peer) before_operation_by_rank(member, to_rank);
  member.process().sending_long_metadata = send.metadata_bytes == long_metadata_bytes;
  Work<void> work = send.by_peer ? session->handle.send(tensors, options)
                                 : member.with(to_rank).slot->send(tensors, options);
  member.process().sending_long_metadata = false;
  keep(send, std::move(work));
  return send;
}

/// It is a `recv_into` if there is a `layout`.
ReceiveRecord& receive(Participant& member, int from_rank, SessionRecord* session,
                       std::optional<Tag> tag, const std::optional<Layout>& layout) {
  ReceiveRecord& record = new_record(simulation().receives, member.process());
  record.owner = &member;
  record.rank = from_rank;
  record.by_peer = session != nullptr;
  record.session = session;
  record.tag = tag;
  record.into = layout.has_value();

  RecvOptions options{.tag = tag, .timeout = random_timeout(record)};
  if (!layout && plan().receive_allocators && rng().one_in(2)) options.allocator = slow_allocator;
  std::vector<Tensor> buffers;
  if (layout) {
    const NoShortage for_the_program(member.process());
    const std::int64_t stride = random_stride(*layout);
    buffers = record.buffer.allocate_tensors(*layout, stride, random_device());
  }
  member.log("posts q", record.id, layout ? ", a recv_into" : ", a recv",
             record.by_peer ? " by Peer" : "", " from rank ", from_rank, ": tag ", tag,
             options.allocator ? ", with an allocator" : "",
             options.timeout ? ", with a timeout" : "");
  if (record.by_peer) {
    keep(record,
         layout ? session->handle.recv_into(buffers, options) : session->handle.recv(options));
  } else {
    before_operation_by_rank(member, from_rank);
    const auto into = layout ? std::optional(std::span<const Tensor>(buffers)) : std::nullopt;
    keep(record, member.with(from_rank).slot->receive(
                     std::make_unique<RecvOp>(member.context(), from_rank, into, options)));
  }
  return record;
}

bool may_drop(const SendRecord& send) {
  if (!plan().drops_sends) return false;
  return among_faults() ||
         (!send.failure && send.deadline == never && send.layout.tensors < Layout::max_tensors);
}

void send_some(Participant& member, int to_rank) {
  SessionRecord* session = random_peer(member, to_rank);
  const bool drops_all = rng().one_in(3);
  const bool burst = rng().one_in(8);
  for (int left = burst ? rng().between(3, 8) : 1; left != 0; --left) {
    const Tag tag = random_tag();
    const bool many_tensors = among_faults() && rng().one_in(40);
    const Layout layout =
        many_tensors ? Layout{Layout::max_tensors, {4, 4, 4, 4}} : layout_for(tag);
    SendRecord& send = send_with_tag(member, to_rank, session, layout, tag);
    if (drops_all && may_drop(send)) {
      drop(send, true);
    } else if (!burst) {
      choose_how_to_wait(send);
    }
    check_progress(member.process());
  }
}

void receive_some(Participant& member, int from_rank) {
  SessionRecord* session = random_peer(member, from_rank);
  const Tag tag = random_tag();
  ReceiveRecord* first = nullptr;
  const int receives = rng().one_in(4) ? rng().between(2, 4) : 1;
  for (int left = receives; left != 0; --left) {
    const std::optional<Layout> layout =
        rng().below(4) < plan().receives_into ? std::optional(layout_for(tag)) : std::nullopt;
    ReceiveRecord& posted =
        receive(member, from_rank, session, rng().one_in(4) ? any_tag : tag, layout);
    choose_how_to_wait(posted);
    check_progress(member.process());
    if (first == nullptr) first = &posted;
  }
  // Its message may be on the way, with later ones behind it.
  if (receives > 1 && plan().drops_receives && first->work.valid() && rng().one_in(2)) drop(*first);
}

void discard(Participant& member, int from_rank) {
  const Tag tag = random_tag();
  const SessionRecord* session = random_peer(member, from_rank);
  const std::size_t discarded =
      session != nullptr ? session->handle.discard(tag) : member.with(from_rank).slot->discard(tag);
  member.log("discards ", discarded, " with tag ", tag, " from rank ", from_rank);
  total(Counter::discard) += discarded;
  if (discarded != 0) on_discarded(member, from_rank, tag);
}

/// It makes no call that could block.
void act_as_second_thread(Process& process) {
  SessionRecord* session = rng().among(process.open_sessions);
  SendRecord* send = recent(process.unfinished_sends);
  ReceiveRecord* receive = recent(process.unfinished_receives);
  const int choice = rng().below(6);
  if (choice == 0 && session != nullptr) return cut_off(*session);
  if (choice == 1 && session != nullptr) return close_stream(*session);
  if (choice <= 3 && send != nullptr) return cancel(*send);
  if (receive == nullptr || !receive->work.valid() || receive->has_result()) return;
  // Dropping a recv_into could wait for the thread that is being interrupted.
  const bool can_drop = plan().drops_receives && !receive->into && scheduler().on_worker();
  can_drop ? drop(*receive) : cancel(*receive);
}

}  // namespace

SendRecord& send(Participant& member, int to_rank, SessionRecord* session, const Layout& layout) {
  return send_with_tag(member, to_rank, session, layout, random_tag());
}

ReceiveRecord& receive_any_tag(Participant& member, int from_rank, SessionRecord* session) {
  return receive(member, from_rank, session, any_tag, std::nullopt);
}

void receive_into(Participant& member, int from_rank, const Layout& layout) {
  receive(member, from_rank, nullptr, any_tag, layout).polled = true;
}

ReceiveRecord& receive_from_inbox(Process& process) {
  ReceiveRecord& record = new_record(simulation().receives, process);
  const WaitOptions options{random_timeout(record)};
  trace({}, "machine ", process.machine(), " posts q", record.id, ", a recv_any",
        options.timeout ? ", with a timeout" : "");
  process.inbox_used = true;
  keep(record, process.inbox->recv_any(options));
  return record;
}

void drop(SendRecord& send, bool at_once) {
  log_about(send, "drops");
  Slot& slot = *send.owner->with(send.rank).slot;
  const bool lost =
      send.failure && send.failure != Errc::cancelled && !send.withheld && !send.owner->closing();
  const std::uint64_t lost_before = lost ? slot.status().counters.sends_lost : 0;
  before_drop(send, at_once);
  if (rng().one_in(4)) {
    give_up_work(send).detach();
  } else {
    static_cast<void>(give_up_work(send));
  }
  if (!send.borrowed) send.buffer.take_back();
  if (!lost) return;
  require(slot.status().counters.sends_lost > lost_before, Promise::no_loss_goes_unseen, "m",
          send.id, " failed and was dropped unread, but is not counted in sends_lost");
  require(send.session == nullptr || !send.session->live() || send.failure == Errc::peer_left,
          Promise::no_loss_goes_unseen, "m", send.id,
          " failed and was dropped unread, but its session goes on");
}

void act_as_sender(Participant& member, int to_rank) {
  SendRecord* earlier = rng().one_in(3) ? recent(member.process().held_sends) : nullptr;
  if (earlier == nullptr) return send_some(member, to_rank);
  if (may_drop(*earlier) && rng().one_in(2)) return drop(*earlier, false);
  can_read(*earlier) ? read_result(*earlier) : cancel(*earlier);
}

void act_as_receiver(Participant& member, int from_rank) {
  Process& process = member.process();
  if (ReceiveRecord* earlier = rng().one_in(3) ? recent(process.held_receives) : nullptr) {
    if (plan().drops_receives && !rng().one_in(4)) {
      return rng().one_in(10) ? detach(*earlier) : drop(*earlier);
    }
    return earlier->ended ? read_result(*earlier) : cancel(*earlier);
  }
  if (plan().discards && rng().one_in(8)) return discard(member, from_rank);
  if (plan().inbox && rng().one_in(2)) return choose_how_to_wait(receive_from_inbox(process));
  receive_some(member, from_rank);
}

void read_results(Process& process) {
  const auto read_all = [](auto held) {
    for (auto* record : held) {
      if (can_read(*record)) read_result(*record);
    }
  };
  read_all(process.held_sends);
  read_all(process.held_receives);
}

void cancel_receives(Process& process) {
  for (ReceiveRecord* receive : std::vector(process.unfinished_receives)) {
    receive->cancelled = true;
    if (!receive->ended) receive->operation->cancel();
  }
}

void cut_off(SessionRecord& session) {
  session.ended_on_purpose = true;
  session.session->end_as_lost("this member ended the session");
}

void poll_waiting_operations(Process& process) {
  const auto poll_oldest = [](const auto& unfinished) {
    const auto found = std::ranges::find_if(
        unfinished, [](const auto* record) { return record->polled && record->work.valid(); });
    if (found != unfinished.end()) static_cast<void>((*found)->work.done());
    return found != unfinished.end();
  };
  if (!poll_oldest(process.unfinished_receives)) poll_oldest(process.unfinished_sends);
}

void maybe_interrupt(Process& process) {
  if (!plan().second_thread || !among_faults() || !rng().one_in(4)) return;
  count(Counter::interruption);
  trace({}, "another thread runs on machine ", process.machine());
  const ThreadState interrupted = std::exchange(this_thread_state, {});
  act_as_second_thread(process);
  this_thread_state = interrupted;
}

Tensor slow_allocator(const TensorSpec& spec) {
  require(scheduler().on_worker() && !holds_a_lock(), Promise::isolation,
          "the program's allocator was called under a lock, or not on a worker");
  maybe_interrupt(*scheduler().running());
  if (among_faults() && rng().one_in(4)) scheduler().sleep(rng().spread(20us, 5ms));
  return Tensor::empty(spec.shape, spec.dtype);
}

}  // namespace manyworld::detail::sim

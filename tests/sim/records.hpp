// What the simulator knows about each session and operation. The library never sees any of it.
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "core/operation.hpp"
#include "manyworld/message.hpp"
#include "payload.hpp"
#include "process.hpp"

namespace manyworld::detail {
class Slot;
}

namespace manyworld::detail::sim {

class Participant;
struct Socket;

/// One end of a session.
struct SessionRecord {
  [[nodiscard]] bool live() const noexcept { return handle.connected(); }
  [[nodiscard]] Participant& peer() const noexcept;
  /// Null until the peer has finished the handshake too.
  [[nodiscard]] SessionRecord* other_end() const noexcept;

  Participant* owner = nullptr;
  Socket* socket = nullptr;
  std::shared_ptr<Session> session{};
  Peer handle{};
  /// The owner's session with that rank before this one.
  SessionRecord* previous = nullptr;

  /// The library last heard from the peer between these two. They differ for a heartbeat in shared
  /// memory, which is found only when the library looks for it.
  ProcessTime heard_earliest{};
  ProcessTime heard_latest{};
  /// The owner has ended it: by an eviction, a roster, a new connection or `end_as_lost`.
  bool ended_on_purpose = false;

  /// Errors with its loss that the program has read or still holds.
  int loss_reports = 0;
  /// An operation by rank was made while `previous` had such an error.
  bool open_to_operations_by_rank = false;
  /// The inbox was in use when it ended, and so must report that.
  bool inbox_owes_loss = false;
  bool inbox_has_reported_loss = false;
  bool inbox_ever_reported_loss = false;

  /// The collectives' stream: the epoch that is open, the last that was, and the bytes that have
  /// been posted in it.
  struct {
    std::uint64_t epoch = 0;
    std::uint64_t last_epoch = 0;
    std::size_t sent = 0;
    std::size_t expected = 0;
  } stream{};
};

/// What a participant has to do with one other rank, across all its sessions.
struct RankRecord {
  std::shared_ptr<Slot> slot;
  /// Null before the first.
  SessionRecord* latest = nullptr;
  std::vector<SendRecord*> sends;
  /// The messages from it that may be queued beyond the window, since a receive had asked for them.
  std::size_t wanted_messages = 0;
  std::size_t returned_messages = 0;
  /// A send that could fail was dropped, and so the library may end a session.
  bool dropped_risky_send = false;
  bool send_failed_while_leaving = false;
};

template <class T>
struct OperationRecord {
  /// Whether it has ended. `Work::done` would also do the operation's I/O.
  [[nodiscard]] bool has_result() const noexcept { return operation->ended(); }

  int id = 0;
  Process* process = nullptr;
  /// Null for a `recv_any`.
  Participant* owner = nullptr;
  int rank = -1;
  bool by_peer = false;
  /// The session that it was made for, as far as that is known.
  SessionRecord* session = nullptr;
  TimePoint deadline = never;
  Buffer buffer;

  /// Invalid once the program has read the result, or has dropped or detached it.
  Work<T> work;
  /// What is behind `work`. It may be used while that is valid or `detached` is set.
  OperationOf<T>* operation = nullptr;
  Ref<OperationOf<T>> detached;
  bool cancelled = false;
  /// The program keeps calling `done`.
  bool polled = false;
  bool awaits_callback = false;

  /// The checks have seen it end.
  bool ended = false;
  std::optional<Errc> failure;
  /// Set if it failed with a session's loss.
  SessionRecord* reports_loss_of = nullptr;
};

struct ReceiveRecord : OperationRecord<Message> {
  std::optional<Tag> tag;
  bool into = false;
  /// Its place among all posts and drops of receives.
  int step = 0;
  SendRecord* message = nullptr;
};

/// A send, and the message that it makes.
struct SendRecord : OperationRecord<void> {
  Tag tag = 0;
  Layout layout;
  std::size_t metadata_bytes = 0;
  bool borrowed = false;
  bool made_while_leaving = false;
  /// It failed with the loss of an earlier session, and so goes only if its Work is dropped unread.
  bool withheld = false;
  /// The program knows that it was not sent.
  bool must_not_arrive = false;
  /// It may be missing without that being a gap, as after a `discard` of its tag.
  bool may_be_missing = false;

  /// All of it has reached the receiving session.
  bool arrived_whole = false;
  /// The receive that has it. Null before that, and after it was put back.
  ReceiveRecord* receive = nullptr;
  bool ever_put_back = false;
  /// A dropped `recv_any` had it after its session had ended. The inbox may then keep it for the
  /// next one, apart from the session's other messages, which can belong to the old Peer by now.
  bool kept_by_inbox = false;
  /// The receives from this step on must get it before any later message of its tag.
  int first_in_line_from = 0;
  const SendRecord* overtaken_by = nullptr;
};

/// One run of bytes on a session's stream for collectives.
struct StreamRecord {
  SessionRecord* session = nullptr;
  Ref<OperationOf<void>> operation;
  Buffer buffer;
  bool incoming = false;
  std::uint64_t epoch = 0;
  /// Where it starts in its epoch's stream.
  std::size_t offset = 0;
};

}  // namespace manyworld::detail::sim

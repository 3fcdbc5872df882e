// A simulated session: the real Liveness, SendQueue and Matcher, driven as
// worlds/runtime/session.cpp, outbound.cpp and inbound.cpp drive them.
#pragma once

#include "network.hpp"
#include "protocol/matcher.hpp"
#include "watchdog/liveness.hpp"

namespace manyworld::detail::sim {

struct Scene;

struct Parcel : Arrival {
  enum class Stage { absent, offered, moving, landed };

  Letter* letter = nullptr;
  Stage stage = Stage::absent;
  int chunks_missing = 0;
  bool came_by_want = false;
  bool was_put_back = false;
  bool discarded = false;
};

/// One message: the send, its parcel at the receiver, and the referee's record of it.
struct Letter : Send {
  enum class Stage { queued, offered, accepted, ended };
  enum class Fate { unmatched, matched, delivered, given_up };

  int id = 0;
  /// 0 if the payload travels with the header.
  int chunks = 0;
  Session* sender = nullptr;
  Stage stage = Stage::queued;
  bool withdrawing = false;
  /// Its channel has stopped, though the link lives.
  bool stalled = false;

  Session* receiver = nullptr;
  Parcel parcel;

  /// The send before it with the same session and tag.
  Letter* before = nullptr;
  Fate fate = Fate::unmatched;
  bool ever_delivered = false;
  int chunks_arrived = 0;
};

struct Request : Receive {
  int id = 0;
  Session* session = nullptr;
  bool ended = false;
  /// What it is matched with, or has received.
  Letter* letter = nullptr;
};

class Session {
 public:
  enum class End { eof, silence, stall, fenced, superseded, evicting, evicted, goodbye, closing };

  Session(Node& node, int rank);

  void attach(Socket& socket);
  [[nodiscard]] bool live() const noexcept { return socket_ != nullptr && !end_; }
  [[nodiscard]] const std::optional<End>& ending() const noexcept { return end_; }
  void end(End why);
  void send(const Packet& packet);
  void read();
  /// The watchdog's visit. Returns when to come back.
  TimePoint inspect(Duration late);

  void post(Letter& letter);
  void unhold(Letter& letter);
  void cancel(Letter& letter);
  /// Writes what may go.
  void load();

  void post(Request& request);
  void cancel(Request& request);
  /// The program has dropped the Work, so its message goes back to the queue.
  void drop(Request& request);
  void discard(Tag tag);
  /// Gives the oldest message to the inbox, if that is whole and in turn.
  void serve_inbox();
  /// Fetches ahead and tells the sender of credit and wants.
  void settle(std::size_t leftovers);

  [[nodiscard]] Node& node() const noexcept { return node_; }
  [[nodiscard]] int rank() const noexcept { return rank_; }
  /// These two are for a session that has been attached.
  [[nodiscard]] Socket& socket() const noexcept { return *socket_; }
  [[nodiscard]] Node& peer() const noexcept { return *socket_->far->owner; }
  [[nodiscard]] const Matcher& matcher() const noexcept { return matcher_; }
  [[nodiscard]] const std::vector<Letter*>& letters() const noexcept { return letters_; }
  [[nodiscard]] bool transferring() const noexcept { return moving_ != 0; }

  /// An operation has failed with this session's loss.
  bool reported = false;
  /// Those that the collectives have not taken yet.
  std::vector<std::span<const std::byte>> gate_notes;

  /// For the referee: a time, and how long the process had been awake and how often paused by then.
  struct Mark {
    TimePoint time;
    Duration awake{};
    int pauses = 0;
  };
  Mark last_heard;
  Mark last_transferred;

 private:
  void on_frame(const Packet& packet);
  void note_transfer();

  void on_answer(const Packet& packet);
  void move_chunks(Letter& letter);
  void finish(Letter& letter, std::string_view how);
  void end_sends();

  void on_header(const Packet& packet);
  void on_data(Parcel& parcel);
  void match(Parcel& parcel, Request& request);
  void match_waiting(Parcel& parcel);
  void put_back(Parcel& parcel);
  void fetch(Parcel& parcel);
  void deliver(Parcel& first);
  void throw_away(Parcel& parcel, Packet::Kind answer);
  void finish(Request& request, std::string_view how);
  void end_receives();

  Node& node_;
  Scene& scene_;
  int rank_;
  Socket* socket_ = nullptr;
  std::optional<End> end_;
  Liveness liveness_;

  SendQueue queue_;
  std::vector<Letter*> letters_;

  Matcher matcher_;
  std::vector<FlowAction> flow_;
  int moving_ = 0;
};

}  // namespace manyworld::detail::sim

// LeaderSession: a replica's place in one pool: its world with the leader, and its links to the
// stages before and after it. All of it is forgotten when the session with that leader ends.
#pragma once

#include <map>

#include "manyworld/serving/replica.hpp"
#include "trailer.hpp"

namespace manyworld::serving {

/// The Server's mutex guards it.
class LeaderSession {
 public:
  LeaderSession(WorldManager& manager, const ReplicaOptions& options, std::string address)
      : manager_(&manager), options_(&options), address_(std::move(address)) {}

  /// Joins as a new member, under a new name.
  void join();
  void leave();
  /// Starts to listen for the previous stage, and says that it is ready. Throws Exception if the
  /// pool lacks its stage.
  void on_welcome(const Message& welcome, const Trailer& trailer, const ReplicaTraits& traits);
  void forget_leader();
  /// The pool will not have this replica. It leaves, and stays `refused` until its next welcome.
  void on_refused(const Error& error);
  [[nodiscard]] bool refused() const noexcept { return refused_; }

  void dial_successor(Id id, std::string address);
  void forget_successor(Id id);
  /// These tell the leader, if the event is about one of its successors.
  void on_joined(const Event& joined);
  void on_lost(const Peer& lost, const Error& error);
  /// Empty unless the leader has been told that there is a link.
  [[nodiscard]] Peer successor(Id id) const;

  [[nodiscard]] const World& world() const noexcept { return world_; }
  /// Empty, and 0, while there is no session.
  [[nodiscard]] const Peer& leader() const noexcept { return leader_; }
  [[nodiscard]] Id id() const noexcept { return id_; }
  /// How often the leader needs to hear what a busy handler is doing.
  [[nodiscard]] Duration notice_interval() const noexcept;
  [[nodiscard]] Duration handler_timeout() const noexcept { return handler_timeout_; }

 private:
  struct Successor {
    World world;
    /// The session that the leader has been told of.
    Peer peer{};
  };

  World join_world(std::string name, std::string address);

  WorldManager* manager_;
  const ReplicaOptions* options_;
  std::string address_;
  World world_;
  Peer leader_;
  Id id_ = 0;
  bool refused_ = false;
  Duration handler_timeout_ = Duration::max();
  Acceptor acceptor_;
  std::map<Id, Successor> successors_;
};

}  // namespace manyworld::serving

// The group over one Gloo context, which is never used again once a call has failed.
#include <map>

#include "channel/gloo/gloo_calls.hpp"
#include "channel/gloo/gloo_channel.hpp"
#include "channel/threaded.hpp"

namespace manyworld::detail {
namespace {

class GlooGroup final : public Group, private Threaded {
 public:
  GlooGroup(GroupSetup group_setup, std::shared_ptr<GlooDevices> devices)
      : Threaded(group_setup.run_on_worker),
        setup_(std::move(group_setup)),
        devices_(std::move(devices)) {}
  GlooGroup(const GlooGroup&) = delete;
  GlooGroup& operator=(const GlooGroup&) = delete;
  ~GlooGroup() override {
    abort();
    join_workers();
  }

  void abort() override {
    const std::lock_guard lock(mutex);
    fail();
  }

  void run(const GroupCall& call) override {
    UniqueLock lock(mutex);
    check();
    if (!mesh_) connect(lock);
    unlocked(lock, [&] { run_on_gloo(mesh_, call); });
    check();
  }

  bool on_control(int rank, ByteReader& control) override {
    const std::lock_guard lock(mutex);
    const std::optional<Invitation> invitation = Invitation::decode(control);
    changed.notify_all();
    return invitation && setup_.is_peer(rank) && rank < setup_.rank &&
           invitations_.emplace(rank, *invitation).second;
  }

 private:
  void interrupt() override {
    if (mesh_) mesh_->interrupt();
  }

  /// A rank dials those below it and then listens for those above, so the waits form no cycle.
  void connect(UniqueLock& lock) {
    const Aborted aborted = [this] {
      const std::lock_guard check_lock(mutex);
      return failed();
    };
    std::shared_ptr<Mesh> mesh;
    unlocked(lock, [&] {
      mesh = std::make_shared<Mesh>(devices_->at(host_for(setup_.rank == 0 ? 1 : 0)), setup_.rank,
                                    setup_.size);
    });
    mesh_ = std::move(mesh);
    for (int rank = 0; rank < setup_.rank; ++rank) {
      if (!await(lock, [&] { return invitations_.contains(rank); })) check();
      const Invitation invitation = invitations_.at(rank);
      unlocked(lock, [&] {
        mesh_->connect(rank,
                       follow_invitation(invitation, gloo_dial_limit(setup_.timeout), aborted));
      });
    }
    check();
    unlocked(lock, [&] { connect_higher_ranks(aborted); });
    check();
  }

  void connect_higher_ranks(const Aborted& aborted) {
    std::map<int, std::string> hosts;
    for (int rank = setup_.rank + 1; rank < setup_.size; ++rank) hosts[rank] = host_for(rank);
    const auto invite = [this](int rank, const Invitation& invitation) {
      setup_.send_control(rank, invitation.encode().bytes());
    };
    for (auto& [rank, socket] : receive_guests(hosts, invite, aborted)) {
      mesh_->connect(rank, std::move(socket));
    }
  }

  [[nodiscard]] const std::string& host_for(int rank) const {
    return setup_.local_hosts.at(static_cast<std::size_t>(rank));
  }

  const GroupSetup setup_;
  const std::shared_ptr<GlooDevices> devices_;
  std::map<int, Invitation> invitations_;
  std::shared_ptr<Mesh> mesh_;
};

}  // namespace

std::shared_ptr<Group> make_gloo_group(GroupSetup setup, std::shared_ptr<GlooDevices> devices) {
  return std::make_shared<GlooGroup>(std::move(setup), std::move(devices));
}

}  // namespace manyworld::detail

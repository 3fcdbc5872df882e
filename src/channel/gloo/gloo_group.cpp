// The group over one Gloo context, which is never used again once a call has failed.
//
// A connect cannot be interrupted, so it has a worker of its own, which `run` does not wait for
// after an abort. That worker ends within the timeout.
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
    const std::string_view address = control.text();
    changed.notify_all();
    return setup_.is_peer(rank) && control.ok() && addresses_.emplace(rank, address).second;
  }

 private:
  void interrupt() override {
    if (mesh_) mesh_->interrupt();
  }

  void connect(UniqueLock& lock) {
    std::shared_ptr<Mesh> mesh;
    unlocked(lock, [&] {
      mesh = std::make_shared<Mesh>(*devices_->at(setup_.local_host), setup_.rank, setup_.size,
                                    gloo_timeout(setup_.timeout));
      for (int rank = 0; rank < setup_.size; ++rank) {
        if (setup_.is_peer(rank))
          setup_.send_control(rank, control_message(mesh->address_for(rank)).bytes());
      }
    });
    mesh_ = std::move(mesh);
    if (!await(lock, [&] { return std::ssize(addresses_) == setup_.size - 1; })) check();
    spawn([this](UniqueLock& worker_lock) {
      // Every rank goes in the order of ranks, so the waits form no cycle.
      for (const auto& entry : addresses_) {
        if (failed()) break;
        unlocked(worker_lock, [&] {
          connect_or_leave_behind(
              setup_.run_on_worker,
              [shared = mesh_, entry] { shared->connect(entry.first, entry.second); },
              [this] {
                const std::lock_guard check_lock(mutex);
                return failed();
              });
        });
      }
      connected_ = true;
    });
    if (!await(lock, [&] { return connected_; })) check();
  }

  const GroupSetup setup_;
  const std::shared_ptr<GlooDevices> devices_;
  std::map<int, std::string> addresses_;
  std::shared_ptr<Mesh> mesh_;
  bool connected_ = false;
};

}  // namespace

std::shared_ptr<Group> make_gloo_group(GroupSetup setup, std::shared_ptr<GlooDevices> devices) {
  return std::make_shared<GlooGroup>(std::move(setup), std::move(devices));
}

}  // namespace manyworld::detail

// A world's part in a shrink: it stops its collectives, lends its settings, and makes way.
#include "worlds/collectives/collectives.hpp"
#include "worlds/membership/world.hpp"
#include "worlds/shrink/family.hpp"

namespace manyworld::detail {
namespace {

/// Such as "grid~0123456789abcdef". The original's name is cut short if the whole would not fit.
std::string name_for_shrunk(std::string_view original, const Lineup& lineup, std::size_t most) {
  std::string suffix = "~";
  for (std::uint64_t rest = lineup.digest(); suffix.size() <= 16; rest <<= 4U) {
    suffix += std::string_view("0123456789abcdef")[rest >> 60U];
  }
  if (most < suffix.size()) {
    throw_error(Errc::too_large, "cannot shrink: the new world's name needs ", suffix.size(),
                " bytes, and max_name_bytes is ", most);
  }
  return cat(original.substr(0, most - suffix.size()), suffix);
}

}  // namespace

Work<World> WorldImpl::shrink(const ShrinkOptions& options) const {
  return branch_->family->shrink(branch_, options);
}

Work<void> WorldImpl::regroup(const WaitOptions& options) const {
  return branch_->family->regroup(*branch_, [&] { return collectives_->regroup(options); });
}

std::vector<int> WorldImpl::parent_ranks() const { return branch_->family->parent_ranks(*branch_); }

void WorldImpl::halt_collectives() const { collectives_->halt(); }

// Every member keeps its listeners, so the new world needs no port that the old one did not have,
// and `listen_address` and `advertise_address` stay true.
void WorldImpl::open_shrunk(std::shared_ptr<Branch> branch, std::string_view original_name,
                            int rank, const std::string& host_address) {
  Plan plan{context_->settings, context_->communicator.fresh(), nullptr, random_id()};
  Services services;
  {
    const Lock lock(mutex_);
    if (closing_) throw Exception(*closing_);
    services = services_;
    plan.listeners = connector_->listeners();
  }
  Settings& settings = plan.settings;
  WorldOptions& options = settings.options;
  options.name = name_for_shrunk(original_name, *branch->lineup,
                                 services.listener_pool->settings().max_name_bytes);
  options.rank = rank;
  options.size = static_cast<int>(branch->original_ranks.size());
  if (rank == options.size - 1) plan.listeners.reset();
  if (rank != 0) {
    settings.address = parse_address(host_address, "the new host's address");
  } else if (!plan.listeners) {
    settings.address = {};
  } else if (this->rank() != 0 || settings.lookup) {
    settings.address =
        addresses_to_publish(settings, settings.interface, plan.listeners->first()).front();
  }
  settings.lookup.reset();
  settings.listing.reset();
  plan.branch = std::move(branch);

  const auto world = make(std::move(plan), services);
  services.add_world(world);
  world->start();
}

void WorldImpl::retire(Error error) {
  const Lock lock(mutex_);
  if (closing_) return;
  begin_closing(std::move(error));
  progress_sampled_at_ = Clock::now();
  context_->tell_owner([](SessionOwner& owner) { owner.review_closing(); });
}

}  // namespace manyworld::detail

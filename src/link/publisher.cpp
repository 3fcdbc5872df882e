// Keeps a host's listing published.
#include "link/publisher.hpp"

#include "core/text.hpp"

namespace manyworld::detail {
namespace {

constexpr Duration publishing_interval = std::chrono::milliseconds(500);

}  // namespace

void Publisher::start(ControlLoop& loop, Report report) {
  timer_.emplace(loop, weakly(weak_from_this(), &Publisher::publish));
  reply_ = std::make_shared<Resolver::Reply>(
      [weak = weak_from_this(), report = std::move(report)](const Resolution& outcome) {
        const auto self = weak.lock();
        if (!self) return;
        self->published_ = !self->outdated_ && (self->published_ || outcome.failure.empty());
        self->set_needed(self->needed_);
        report(outcome.failure);
      });
  publish();
}

void Publisher::set_needed(bool needed) {
  needed_ = needed;
  if (needed_) timer_->arm(deadline_after(publishing_interval));
}

void Publisher::set_addresses(std::vector<Address> addresses) {
  if (addresses == listing_.addresses) return;
  listing_.addresses = std::move(addresses);
  published_ = false;
  outdated_ = true;
}

void Publisher::publish() {
  if (!needed_) return;
  outdated_ = false;
  auto attempt = [lookup = lookup_, listing = listing_, again = published_,
                  writing = lookup_.is_file() ? begin_write_() : nullptr]() -> Resolution {
    try {
      lookup.publish(listing, again);
      return {};
    } catch (const std::exception& error) {
      return {{}, error.what()};
    }
  };
  resolver_->run(cat("publish ", listing_.addresses.front().text(), " ", lookup_.key()),
                 std::move(attempt), reply_);
}

}  // namespace manyworld::detail

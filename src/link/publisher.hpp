// Keeps a host's listing published.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "link/lookup.hpp"

namespace manyworld::detail {

/// While members are missing it looks now and then whether the listing is still there: a store can
/// come back empty, a file can be deleted, and NFS can lose one of two simultaneous appends. For
/// the control thread only.
class Publisher : public std::enable_shared_from_this<Publisher> {
 public:
  /// Called after each attempt with why it failed, or with an empty string.
  using Report = std::function<void(const std::string& failure)>;

  /// Called before each attempt on a file. Its result is held until that attempt has ended, which
  /// may be after the Publisher has.
  using BeginWrite = std::function<std::shared_ptr<void>()>;

  Publisher(std::shared_ptr<Resolver> resolver, Lookup lookup, Listing listing,
            BeginWrite begin_write)
      : resolver_(std::move(resolver)),
        lookup_(std::move(lookup)),
        listing_(std::move(listing)),
        begin_write_(std::move(begin_write)) {}

  void start(ControlLoop& loop, Report report);
  /// Whether any member is missing, as all are at first.
  void set_needed(bool needed);
  /// Publishes these from now on, if they are not those of the listing already.
  void set_addresses(std::vector<Address> addresses);

 private:
  void publish();

  std::shared_ptr<Resolver> resolver_;
  Lookup lookup_;
  Listing listing_;
  BeginWrite begin_write_;
  std::shared_ptr<Resolver::Reply> reply_;
  std::optional<Timer> timer_;
  bool needed_ = true;
  /// `join` has already written to a file.
  bool published_ = lookup_.is_file();
  /// The addresses have changed since the last attempt began.
  bool outdated_ = false;
};

}  // namespace manyworld::detail

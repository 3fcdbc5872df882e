// A place where hosts publish their addresses by world name: a shared file, or torch's store.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "link/resolver.hpp"

namespace manyworld::detail {

/// What a host publishes.
struct Listing {
  /// Its manager's Guard::id, by which a dialer knows that the listing is not stale.
  std::uint64_t manager = 0;
  /// Likeliest first.
  std::vector<Address> addresses;
};

/// One world's entry in such a place. Its calls block, and throw Exception unless they say
/// otherwise.
class Lookup {
 public:
  /// `text` is `file://PATH` or `store://HOST:PORT/PREFIX`. It creates the file if need be, so that
  /// every rank hears at once of a path that cannot work.
  Lookup(std::string_view text, std::string_view world);

  /// With the path that was taken.
  [[nodiscard]] std::string text() const;
  /// Tells this entry from any other.
  [[nodiscard]] std::string key() const { return text() + ' ' + world_; }
  [[nodiscard]] bool is_file() const noexcept { return !store_; }

  /// If it is published `again`, it only makes up for a loss, and yields to a later listing.
  void publish(const Listing& listing, bool again) const;
  /// The latest listing, resolved. It throws nothing: a failure is in the result.
  [[nodiscard]] Resolution find() const;

 private:
  [[nodiscard]] std::string store_key() const;
  [[nodiscard]] Fd open_file(int flags, std::string_view verb) const;
  [[nodiscard]] std::string read_file() const;
  [[noreturn]] void fail(std::string_view verb, std::string_view reason) const;

  std::string given_;
  /// Escaped.
  std::string world_;
  std::optional<Address> store_;
  /// Of the file, or the prefix of the store's keys.
  std::string path_;
};

}  // namespace manyworld::detail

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
  /// Its manager's ListenerSettings::id, by which a dialer knows that the listing is not stale.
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

  /// The URL, with a file's path made absolute.
  [[nodiscard]] std::string text() const;
  /// Unique to this place and world.
  [[nodiscard]] std::string key() const { return text() + ' ' + world_; }
  [[nodiscard]] bool is_file() const noexcept { return !store_; }

  /// With `again`, it writes only if the listing has gone missing. So it does not overwrite that of
  /// a later host.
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

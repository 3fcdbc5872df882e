// DesertedWorlds: an acceptor's worlds whose members are gone, and that no inbox will come for.
//
// Each waits for the program to take what is left, by rank. A program that works from events never
// does, so only the latest are kept of those that have no message left.
#pragma once

#include <array>
#include <list>
#include <map>
#include <optional>
#include <string>
#include <utility>

namespace manyworld::detail {

/// The weightiest thing that the program has not taken from a deserted world.
enum class Remains { goodbye, loss, messages };

class DesertedWorlds {
 public:
  static constexpr std::size_t goodbyes_kept = 64;
  static constexpr std::size_t losses_kept = 1024;

  /// It becomes the newest of its kind. Without `remains` it is no longer deserted.
  void file(const std::string& name, std::optional<Remains> remains) {
    if (const auto old = places_.extract(name))
      names_of(old.mapped().first).erase(old.mapped().second);
    if (!remains) return;
    Names& names = names_of(*remains);
    places_.try_emplace(name, *remains, names.insert(names.end(), name));
  }

  [[nodiscard]] std::optional<std::string> oldest(Remains remains, std::size_t if_more_than = 0) {
    const Names& names = names_of(remains);
    return names.size() > if_more_than ? std::optional(names.front()) : std::nullopt;
  }
  /// The next to close, if more are kept than should be, or if a newcomer `needs_room`.
  [[nodiscard]] std::optional<std::string> next_to_close(bool needs_room) {
    std::optional<std::string> name = oldest(Remains::goodbye, needs_room ? 0 : goodbyes_kept);
    return name ? name : oldest(Remains::loss, needs_room ? 0 : losses_kept);
  }
  [[nodiscard]] std::size_t size() const noexcept { return places_.size(); }

 private:
  using Names = std::list<std::string>;

  Names& names_of(Remains remains) { return names_.at(static_cast<std::size_t>(remains)); }

  std::array<Names, 3> names_;
  std::map<std::string, std::pair<Remains, Names::iterator>> places_;
};

}  // namespace manyworld::detail

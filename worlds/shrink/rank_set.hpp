// RankSet: some of a world's ranks. Sets that meet in one call must be of the same world.
#pragma once

#include <bit>
#include <cstdint>
#include <vector>

namespace manyworld::detail {

class RankSet {
 public:
  RankSet() = default;
  /// None of the ranks of a world of that size.
  explicit RankSet(int size) : words_((static_cast<std::size_t>(size) + 63) / 64) {}

  [[nodiscard]] bool has(int rank) const { return (words_[word_of(rank)] & bit_of(rank)) != 0; }
  void add(int rank) { words_[word_of(rank)] |= bit_of(rank); }
  void remove(int rank) { words_[word_of(rank)] &= ~bit_of(rank); }
  /// Removes the ranks that `other` lacks.
  void keep(const RankSet& other) {
    for (std::size_t i = 0; i < words_.size(); ++i) words_[i] &= other.words_[i];
  }

  [[nodiscard]] int count() const {
    int count = 0;
    for (const std::uint64_t word : words_) count += std::popcount(word);
    return count;
  }
  [[nodiscard]] bool overlaps(const RankSet& other) const {
    for (std::size_t i = 0; i < words_.size(); ++i) {
      if ((words_[i] & other.words_[i]) != 0) return true;
    }
    return false;
  }
  [[nodiscard]] bool within(const RankSet& other) const {
    for (std::size_t i = 0; i < words_.size(); ++i) {
      if ((words_[i] & ~other.words_[i]) != 0) return false;
    }
    return true;
  }
  /// The set must not be empty.
  [[nodiscard]] int lowest() const {
    int rank = 0;
    while (!has(rank)) ++rank;
    return rank;
  }

  friend bool operator==(const RankSet&, const RankSet&) = default;

 private:
  static std::size_t word_of(int rank) { return static_cast<std::size_t>(rank) / 64; }
  static std::uint64_t bit_of(int rank) {
    return std::uint64_t{1} << (static_cast<unsigned>(rank) % 64);
  }

  std::vector<std::uint64_t> words_;
};

}  // namespace manyworld::detail

// TagList: sends, receives or messages in the order of their `sequence`, to be found by `tag`.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <utility>

#include "core/list.hpp"

namespace manyworld::detail {

/// As a rule what is looked for is near the front, and then this is a plain list that allocates
/// nothing. After one long search it keeps an index, until the list is short again.
template <class T>
class TagList {
 public:
  using Key = decltype(T::tag);

  [[nodiscard]] const List<T>& items() const noexcept { return items_; }

  /// Its `sequence` must be above all others.
  void push_back(T& item) {
    if (index_) index_->add(item);
    items_.push_back(item);
  }
  void insert(T& item) {
    if (items_.empty() || items_.last()->sequence < item.sequence) return push_back(item);
    T* const following = first_from(item.sequence);
    if (index_) index_->add(item);
    items_.insert_before(following, item);
  }
  void remove(T& item) noexcept {
    items_.remove(item);
    if (index_) forget(item);
  }

  /// These return null if there is none.
  [[nodiscard]] T* first_of(const Key& tag) const { return search(items_.first(), tag); }
  [[nodiscard]] T* next_of_same_tag(const T& item) const { return search(item.next, item.tag); }
  [[nodiscard]] T* find(std::uint64_t sequence) const {
    T* const item = first_from(sequence);
    return item != nullptr && item->sequence == sequence ? item : nullptr;
  }

 private:
  static constexpr int longest_walk = 32;

  struct Index {
    void add(T& item) {
      by_tag.emplace(std::pair(item.tag, item.sequence), &item);
      by_sequence.emplace(item.sequence, &item);
    }

    std::map<std::pair<Key, std::uint64_t>, T*> by_tag;
    std::map<std::uint64_t, T*> by_sequence;
  };

  T* search(T* start, const Key& tag) const {
    for (int steps = 0; start != nullptr && start->tag != tag; start = start->next) {
      if (index_ || ++steps == longest_walk) return look_up(tag, start->sequence);
    }
    return start;
  }
  [[gnu::noinline]] T* look_up(const Key& tag, std::uint64_t least) const {
    const auto& by_tag = index().by_tag;
    const auto found = by_tag.lower_bound({tag, least});
    return found != by_tag.end() && found->first.first == tag ? found->second : nullptr;
  }

  T* first_from(std::uint64_t sequence) const {
    if (items_.empty() || items_.last()->sequence < sequence) return nullptr;
    if (items_.last()->sequence == sequence) return items_.last();
    T* item = items_.first();
    for (int steps = 0; item->sequence < sequence; item = item->next) {
      if (index_ || ++steps == longest_walk) {
        return index().by_sequence.lower_bound(sequence)->second;
      }
    }
    return item;
  }

  const Index& index() const {
    if (!index_) {
      auto built = std::make_unique<Index>();
      items_.for_each([&](T& item) { built->add(item); });
      index_ = std::move(built);
    }
    return *index_;
  }
  [[gnu::noinline]] void forget(const T& item) noexcept {
    index_->by_tag.erase({item.tag, item.sequence});
    index_->by_sequence.erase(item.sequence);
    if (items_.size() < longest_walk / 2) index_.reset();
  }

  List<T> items_;
  mutable std::unique_ptr<Index> index_;
};

}  // namespace manyworld::detail

// An intrusive list: no allocation, and removal from the middle in constant time.
#pragma once

#include <cstddef>

namespace manyworld::detail {

/// The base of an item, which can be in one list at a time.
template <class T>
struct ListNode {
  T* previous = nullptr;
  T* next = nullptr;
};

/// It does not own its items.
template <class T>
class List {
 public:
  [[nodiscard]] bool empty() const noexcept { return first_ == nullptr; }
  [[nodiscard]] std::size_t size() const noexcept { return size_; }
  /// Null if the list is empty.
  [[nodiscard]] T* first() const noexcept { return first_; }
  [[nodiscard]] T* last() const noexcept { return last_; }

  /// A null `position` is the end.
  void insert_before(T* position, T& item) noexcept {
    item.next = position;
    item.previous = position != nullptr ? position->previous : last_;
    (item.previous != nullptr ? item.previous->next : first_) = &item;
    (position != nullptr ? position->previous : last_) = &item;
    ++size_;
  }
  void push_back(T& item) noexcept { insert_before(nullptr, item); }

  void remove(T& item) noexcept {
    (item.previous != nullptr ? item.previous->next : first_) = item.next;
    (item.next != nullptr ? item.next->previous : last_) = item.previous;
    item.previous = nullptr;
    item.next = nullptr;
    --size_;
  }

  T* pop_front() noexcept {
    T* item = first_;
    if (item != nullptr) remove(*item);
    return item;
  }

  template <class Predicate>
  [[nodiscard]] T* find(Predicate&& predicate) const {
    T* item = first_;
    while (item != nullptr && !predicate(*item)) item = item->next;
    return item;
  }

  /// `function` may remove the item that it is given, but no other.
  template <class F>
  void for_each(F&& function) const {
    for (T* item = first_; item != nullptr;) {
      T* following = item->next;
      function(*item);
      item = following;
    }
  }

 private:
  T* first_ = nullptr;
  T* last_ = nullptr;
  std::size_t size_ = 0;
};

}  // namespace manyworld::detail

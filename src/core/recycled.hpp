// Recycled: a base for final classes that are made and destroyed once for every message.
#pragma once

#include <pthread.h>

#include <cstddef>
#include <new>
#include <optional>
#include <utility>

#include "core/recycling.hpp"

namespace manyworld::detail {

/// Each thread keeps the memory of the last ones that it destroyed. malloc keeps only seven, and
/// takes five times the instructions.
template <class T>
class Recycled {
 public:
  static void* operator new(std::size_t bytes) {
    FreeList& own = free_list;
    if (own.top == nullptr) return ::operator new(bytes);
    ++own.room;
    return std::exchange(own.top, own.top->next);
  }

  static void operator delete(void* memory) noexcept {
    FreeList& own = free_list;
    if (own.room == 0) return own.overflow(memory);
    --own.room;
    own.top = new (memory) FreeBlock{own.top};
  }

 private:
  static constexpr std::size_t capacity = recycling_enabled ? 128 : 0;

  struct FreeBlock {
    FreeBlock* next;
  };

  /// It has no destructor. So an access needs no check that it is initialised, and stays valid
  /// while the thread exits.
  struct FreeList {
    FreeBlock* top = nullptr;
    std::size_t room = 0;
    bool opened = false;

    [[gnu::noinline]] void overflow(void* memory) noexcept {
      ::operator delete(memory);
      if (std::exchange(opened, true)) return;
      // Not a thread_local with a destructor: glibc aborts if it has no memory to register one.
      static const std::optional<pthread_key_t> key = make_key();
      if (key && pthread_setspecific(*key, this) == 0) room = capacity;
    }
  };

  /// A key whose value, a FreeList, is emptied when its thread ends.
  static std::optional<pthread_key_t> make_key() noexcept {
    const auto empty = [](void* value) {
      FreeList& own = *static_cast<FreeList*>(value);
      own.room = 0;
      while (own.top != nullptr) ::operator delete(std::exchange(own.top, own.top->next));
    };
    pthread_key_t key{};
    return pthread_key_create(&key, empty) == 0 ? std::optional(key) : std::nullopt;
  }

  static thread_local FreeList free_list;
};

template <class T>
constinit thread_local typename Recycled<T>::FreeList Recycled<T>::free_list;

}  // namespace manyworld::detail

// Recycled: a base for final classes that are made and destroyed once for every message.
#pragma once

#include <cstddef>
#include <new>
#include <utility>

namespace manyworld::detail {

/// Each thread keeps the memory of the last ones that it destroyed. malloc keeps only seven, and
/// takes five times the instructions.
template <class T>
class Recycled {
 public:
  static void* operator new(std::size_t bytes) {
    Shelf& own = shelf;
    if (own.top == nullptr) return ::operator new(bytes);
    ++own.room;
    return std::exchange(own.top, own.top->below);
  }

  static void operator delete(void* memory) noexcept {
    Shelf& own = shelf;
    if (own.room == 0) return own.overflow(memory);
    --own.room;
    own.top = new (memory) Spare{own.top};
  }

 private:
#if defined(__SANITIZE_ADDRESS__)
  /// So that a use after free is still caught.
  static constexpr std::size_t capacity = 0;
#else
  static constexpr std::size_t capacity = 128;
#endif

  struct Spare {
    Spare* below;
  };

  /// It has no destructor, so that reaching it needs no check, and it can be reached until its
  /// thread has gone.
  struct Shelf {
    Spare* top = nullptr;
    std::size_t room = 0;
    bool opened = false;

    [[gnu::noinline]] void overflow(void* memory) noexcept {
      ::operator delete(memory);
      if (std::exchange(opened, true)) return;
      static thread_local const Closer closer;
      room = capacity;
    }
  };

  struct Closer {
    ~Closer() {
      shelf.room = 0;
      while (shelf.top != nullptr) ::operator delete(std::exchange(shelf.top, shelf.top->below));
    }
  };

  static thread_local Shelf shelf;
};

template <class T>
constinit thread_local typename Recycled<T>::Shelf Recycled<T>::shelf;

}  // namespace manyworld::detail

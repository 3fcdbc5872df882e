// Owners of a descriptor and of a mapping.
#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include <cstddef>
#include <utility>

namespace gpu_double {

class Descriptor {
 public:
  explicit Descriptor(int number = -1) : number_(number) {}
  Descriptor(Descriptor&& other) noexcept : number_(std::exchange(other.number_, -1)) {}
  Descriptor& operator=(Descriptor&& other) noexcept {
    std::swap(number_, other.number_);
    return *this;
  }
  ~Descriptor() {
    if (number_ >= 0) ::close(number_);
  }

  [[nodiscard]] int get() const { return number_; }
  explicit operator bool() const { return number_ >= 0; }

 private:
  int number_;
};

/// Empty if the system refused.
class Pages {
 public:
  Pages() = default;
  /// Private memory, or with PROT_NONE addresses that fault.
  Pages(std::size_t size, int protection)
      : Pages(size, protection, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1) {}
  Pages(std::size_t size, const Descriptor& file)
      : Pages(size, PROT_READ | PROT_WRITE, MAP_SHARED, file.get()) {}
  Pages(Pages&& other) noexcept : data_(std::exchange(other.data_, nullptr)), size_(other.size_) {}
  Pages& operator=(Pages&& other) noexcept {
    std::swap(data_, other.data_);
    std::swap(size_, other.size_);
    return *this;
  }
  ~Pages() {
    if (data_ != nullptr) ::munmap(data_, size_);
  }

  [[nodiscard]] std::byte* data() const { return data_; }
  [[nodiscard]] std::size_t size() const { return size_; }
  explicit operator bool() const { return data_ != nullptr; }

 private:
  Pages(std::size_t size, int protection, int flags, int file) : size_(size) {
    void* start = ::mmap(nullptr, size, protection, flags, file, 0);
    if (start != MAP_FAILED) data_ = static_cast<std::byte*>(start);
  }

  std::byte* data_ = nullptr;
  std::size_t size_ = 0;
};

}  // namespace gpu_double

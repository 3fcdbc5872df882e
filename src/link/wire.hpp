// Writes and reads the fields of frames and handshake packets, which are little-endian.
#pragma once

#include <algorithm>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>
#include <string_view>
#include <type_traits>
#include <vector>

namespace manyworld::detail {

static_assert(std::endian::native == std::endian::little, "the wire format is little-endian");

using Bytes = std::span<std::byte>;
using ConstBytes = std::span<const std::byte>;

template <class T>
concept WireScalar = std::is_integral_v<T> || std::is_enum_v<T>;

/// Gives `put` to a class that has `put_raw`.
template <class Sink>
class FieldWriter {
 public:
  /// Appends scalars as they are, and text after its 32-bit length.
  template <class... Fields>
  void put(const Fields&... fields) {
    (put_one(fields), ...);
  }

 private:
  template <WireScalar T>
  void put_one(T value) {
    static_cast<Sink*>(this)->put_raw(&value, sizeof value);
  }
  void put_one(std::string_view text) {
    put_one(static_cast<std::uint32_t>(text.size()));
    if (!text.empty()) static_cast<Sink*>(this)->put_raw(text.data(), text.size());
  }
};

/// Writes to memory that is known to be large enough.
class PlacedWriter : public FieldWriter<PlacedWriter> {
 public:
  explicit PlacedWriter(std::byte* start) noexcept : next_(start) {}

  void put_raw(const void* data, std::size_t size) noexcept {
    std::memcpy(next_, data, size);
    next_ += size;
  }

 private:
  std::byte* next_;
};

/// Writes nothing, but tells whether memory that is known to be large enough holds those fields.
class FieldComparer : public FieldWriter<FieldComparer> {
 public:
  explicit FieldComparer(const std::byte* start) noexcept : next_(start) {}

  [[gnu::always_inline]] void put_raw(const void* data, std::size_t size) noexcept {
    // For a scalar this is a few instructions, where memcmp would be a call.
    std::uint64_t found = 0;
    std::uint64_t expected = 0;
    if (size > sizeof found) {
      difference_ |= std::memcmp(next_, data, size) != 0 ? 1 : 0;
    } else {
      std::memcpy(&found, next_, size);
      std::memcpy(&expected, data, size);
      difference_ |= found ^ expected;
    }
    next_ += size;
  }
  [[nodiscard]] bool equal() const noexcept { return difference_ == 0; }

 private:
  const std::byte* next_;
  std::uint64_t difference_ = 0;
};

class ByteWriter : public FieldWriter<ByteWriter> {
 public:
  void put_raw(const void* data, std::size_t size) {
    if (size_ + size > storage_.size()) grow(size_ + size);
    if (size != 0) std::memcpy(storage_.data() + size_, data, size);
    size_ += size;
  }

  void overwrite(std::size_t offset, std::uint32_t value) noexcept {
    std::memcpy(storage_.data() + offset, &value, sizeof value);
  }

  [[nodiscard]] ConstBytes bytes() const noexcept { return {storage_.data(), size_}; }
  [[nodiscard]] std::size_t size() const noexcept { return size_; }

  /// Keeps the storage for reuse, unless one unusual frame made it large.
  void clear() noexcept {
    size_ = 0;
    if (storage_.size() > (std::size_t{64} << 10U)) storage_ = std::vector<std::byte>();
  }

 private:
  [[gnu::noinline]] void grow(std::size_t size) {
    storage_.resize(std::max(2 * storage_.size(), size));
  }

  std::vector<std::byte> storage_;
  std::size_t size_ = 0;
};

/// Reading past the end yields zeros and makes `ok` false, so a decoder checks once.
class ByteReader {
 public:
  explicit ByteReader(ConstBytes bytes) noexcept : rest_(bytes) {}

  template <WireScalar T>
  T get() noexcept {
    if constexpr (std::is_same_v<T, bool>) {
      return get<std::uint8_t>() != 0;
    } else {
      T value{};
      if (const ConstBytes field = take(sizeof value); !field.empty()) {
        std::memcpy(&value, field.data(), sizeof value);
      }
      return value;
    }
  }

  std::string_view text() noexcept {
    const ConstBytes field = take(get<std::uint32_t>());
    return {reinterpret_cast<const char*>(field.data()), field.size()};
  }

  ConstBytes rest() noexcept { return take(rest_.size()); }

  [[nodiscard]] std::size_t remaining() const noexcept { return rest_.size(); }
  [[nodiscard]] bool ok() const noexcept { return ok_; }

 private:
  ConstBytes take(std::size_t size) noexcept {
    if (size > rest_.size()) {
      ok_ = false;
      rest_ = {};
      return {};
    }
    const ConstBytes field = rest_.first(size);
    rest_ = rest_.subspan(size);
    return field;
  }

  ConstBytes rest_;
  bool ok_ = true;
};

}  // namespace manyworld::detail

// FieldWriter and FieldReader: values as bytes, in this machine's byte order. The tensors of any
// messages among them are listed beside the bytes.
#pragma once

#include <cstring>
#include <span>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

#include "common.hpp"
#include "manyworld/message.hpp"

namespace manyworld::serving {

template <class T>
concept ScalarField = std::is_integral_v<T> || std::is_enum_v<T>;

class FieldWriter {
 public:
  template <class... Fields>
  void operator()(const Fields&... fields) {
    (write(fields), ...);
  }

  std::string bytes;
  std::vector<Tensor> tensors;

 private:
  template <ScalarField T>
  void write(T value) {
    bytes.append(reinterpret_cast<const char*>(&value), sizeof value);
  }
  void write(Duration duration) { write(duration.count()); }
  void write(const std::string& text) {
    write(text.size());
    bytes += text;
  }
  template <class T>
  void write(const std::vector<T>& list) {
    write(list.size());
    for (const T& each : list) write(each);
  }
  void write(const Message& message) {
    (*this)(message.tag, message.metadata, message.names, message.tensors.size());
    tensors.insert(tensors.end(), message.tensors.begin(), message.tensors.end());
  }
};

/// It trusts no length. After bad input the fields are unspecified, and `read_all` is false.
class FieldReader {
 public:
  FieldReader(std::string_view bytes, std::span<const Tensor> tensors) noexcept
      : rest_(bytes), tensors_(tensors) {}

  template <class... Fields>
  void operator()(Fields&... fields) {
    (read(fields), ...);
  }

  [[nodiscard]] bool read_all() const noexcept { return ok_ && rest_.empty(); }
  /// The first of the tensors, which went into messages.
  [[nodiscard]] std::span<const Tensor> taken_tensors() const noexcept {
    return tensors_.first(taken_);
  }

 private:
  std::string_view take(std::size_t size) noexcept {
    ok_ = ok_ && size <= rest_.size();
    const std::string_view taken = rest_.substr(0, ok_ ? size : 0);
    rest_.remove_prefix(taken.size());
    return taken;
  }
  std::size_t read_size() noexcept {
    std::size_t size = 0;
    read(size);
    return size;
  }

  template <ScalarField T>
  void read(T& value) noexcept {
    const std::string_view bytes = take(sizeof value);
    if (!ok_) return;
    if constexpr (std::is_same_v<T, bool>) {
      value = bytes[0] != 0;
    } else {
      std::memcpy(&value, bytes.data(), sizeof value);
    }
  }
  void read(Duration& duration) noexcept {
    Duration::rep count = 0;
    read(count);
    duration = Duration(count);
  }
  void read(std::string& text) { text = take(read_size()); }
  template <class T>
  void read(std::vector<T>& list) {
    for (std::size_t left = read_size(); left != 0 && ok_; --left) read(list.emplace_back());
  }
  void read(Message& message) {
    (*this)(message.tag, message.metadata, message.names);
    const std::size_t count = read_size();
    ok_ = ok_ && count <= tensors_.size() - taken_;
    if (!ok_) return;
    const std::span<const Tensor> own =
        tensors_.subspan(std::exchange(taken_, taken_ + count), count);
    message.tensors.assign(own.begin(), own.end());
  }

  std::string_view rest_;
  std::span<const Tensor> tensors_;
  std::size_t taken_ = 0;
  bool ok_ = true;
};

}  // namespace manyworld::serving

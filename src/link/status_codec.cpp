// A ManagerStatus as bytes, for the status query.
//
// One class serves both directions. Most numbers are zero, so all take seven bits to the byte.
#include "link/status_codec.hpp"

#include "core/status_fields.hpp"
#include "core/text.hpp"
#include "link/wire.hpp"

namespace manyworld::detail {
namespace {

/// Encodes the fields that it is given or, when reading, overwrites them with what it decodes.
class Codec {
 public:
  Codec() = default;
  explicit Codec(std::string_view bytes) : reading_(true), rest_(bytes) {}

  template <class... Fields>
  void operator()(Fields&... fields) {
    (field(fields), ...);
  }

  std::string take() { return std::move(written_); }
  [[nodiscard]] bool read_all() const noexcept { return ok_ && rest_.empty(); }

 private:
  /// Returns what was read, or else `value`.
  std::uint64_t number(std::uint64_t value) {
    if (!reading_) {
      std::uint64_t left = value;
      for (; left >= 0x80; left >>= 7U) written_ += static_cast<char>(left | 0x80U);
      written_ += static_cast<char>(left);
      return value;
    }
    value = 0;
    for (unsigned shift = 0; shift < 64 && !rest_.empty(); shift += 7) {
      const auto byte = static_cast<unsigned char>(rest_.front());
      rest_.remove_prefix(1);
      value |= std::uint64_t{byte & 0x7fU} << shift;
      if (byte < 0x80) return value;
    }
    ok_ = false;
    return 0;
  }

  void name(std::string& text) {
    const std::size_t size = number(text.size());
    if (!reading_) {
      written_ += text;
      return;
    }
    ok_ = ok_ && size <= rest_.size();
    text = rest_.substr(0, size);
    rest_.remove_prefix(text.size());
  }

  template <WireScalar T>
  void field(T& value) {
    value = static_cast<T>(number(static_cast<std::uint64_t>(value)));
  }

  void field(std::string& text) {
    name(text);
    if (reading_) text = printable(text);
  }

  void field(Duration& duration) {
    Duration::rep count = duration.count();
    field(count);
    duration = Duration(count);
  }

  template <class T>
  void field(std::optional<T>& value) {
    if (number(value.has_value()) != 0) field(value ? *value : value.emplace());
  }

  /// It grows with what has really been read, not with what the count claims.
  template <class T>
  void field(std::vector<T>& list) {
    const std::size_t count = number(list.size());
    if (reading_ && count > room_) ok_ = false;
    room_ -= std::min(count, room_);
    for (std::size_t i = 0; i < count && ok_; ++i) field(reading_ ? list.emplace_back() : list[i]);
  }

  void field(std::map<Route, RouteBytes>& routes) {
    std::vector<std::pair<Route, RouteBytes>> list(routes.begin(), routes.end());
    field(list);
    routes.insert(list.begin(), list.end());
  }

  void field(std::pair<Route, RouteBytes>& entry) { (*this)(entry.first, entry.second); }

  template <class T, std::size_t Size>
  void field(std::array<T, Size>& values) {
    for (T& value : values) field(value);
  }

  void field(Error& error) {
    name(error.world);
    (*this)(error.code, error.rank, error.cause);
  }

  template <StatusStruct T>
  void field(T& status) {
    for_each_field(status, [this]<class Value>(const char* /*name*/, Value& value, FieldKind kind) {
      if constexpr (std::is_same_v<Value, std::string>) {
        if (kind == FieldKind::world_name) return name(value);
      }
      this->field(value);
    });
  }

  bool reading_ = false;
  std::string written_;
  std::string_view rest_;
  /// How many more list entries may be decoded. An entry takes far more memory than its encoding
  /// does.
  std::size_t room_ = std::size_t{1} << 19U;
  bool ok_ = true;
};

}  // namespace

std::string encode_status(ManagerStatus status) {
  Codec codec;
  codec(status);
  return codec.take();
}

std::optional<ManagerStatus> decode_status(std::string_view bytes) {
  ManagerStatus status;
  Codec codec(bytes);
  codec(status);
  if (!codec.read_all()) return {};
  return status;
}

}  // namespace manyworld::detail

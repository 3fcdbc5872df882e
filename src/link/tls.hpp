// TlsSession: TLS 1.3 with a pre-shared key and forward secrecy, from OpenSSL. It owns no socket.
#pragma once

#include <array>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "link/wire.hpp"

struct ssl_st;

namespace manyworld::detail {

using TlsKey = std::array<unsigned char, 32>;

/// Also sets OpenSSL up, which reads files and so is better done before the control thread needs
/// it. Throws Exception.
TlsKey tls_key_from(std::string_view secret);

/// For one thread at a time.
class TlsSession {
 public:
  enum class Side { dialer, listener };
  /// Fills some of the bytes with what the peer has sent, and returns how many. 0 means none yet.
  using Source = std::function<std::size_t(Bytes)>;

  /// The most plain text in one record.
  static constexpr std::size_t max_record_bytes = std::size_t{16} << 10U;

  /// Throws Exception.
  TlsSession(Side side, const TlsKey& key, Source source);
  TlsSession(const TlsSession&) = delete;
  TlsSession& operator=(const TlsSession&) = delete;
  ~TlsSession();

  /// Goes as far as the source allows, and appends to `out` what is to be sent for that.
  void shake_hands(std::string& out);
  /// Both sides have proved the key.
  [[nodiscard]] bool established() const noexcept { return established_; }

  /// Gives at most the rest of one record. 0 if no whole record has come.
  std::size_t decrypt(Bytes into);
  /// Appends the records to `out`.
  void encrypt(ConstBytes plain, std::string& out);
  /// Whether `decrypt` may give more, even if the source has nothing.
  [[nodiscard]] bool has_buffered() const noexcept;

  /// Gives back the pages of the buffer that OpenSSL reads into, as far as it is empty.
  void trim();

  /// Why nothing more can be done, as after a wrong key or a changed record.
  [[nodiscard]] const std::optional<std::string>& failure() const noexcept { return failure_; }
  /// The failure was this process's own, for lack of memory.
  [[nodiscard]] bool ran_short() const noexcept { return ran_short_; }

  /// Reads from this source from now on, and ahead of what it needs.
  void stream_from(Source source);

 private:
  friend struct TlsCallbacks;

  /// For a call that has not succeeded.
  void note_stop();

  TlsKey key_;
  Source source_;
  /// Null while reading, when all that OpenSSL could write is an alert before it gives up.
  std::string* out_ = nullptr;
  std::unique_ptr<ssl_st, void (*)(ssl_st*)> ssl_;
  bool established_ = false;
  /// The last `decrypt` found no whole record.
  bool starved_ = false;
  bool ran_short_ = false;
  std::uint64_t records_under_key_ = 0;
  std::optional<std::string> failure_;
};

}  // namespace manyworld::detail

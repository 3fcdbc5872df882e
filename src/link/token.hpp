// The shared secret, and the seal that it puts on the packets of one handshake.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "link/wire.hpp"

namespace manyworld::detail {

/// It holds a key that is derived from the token, and offers no way to print it.
class Token {
 public:
  /// The first of `text`, `file`, MANYWORLD_TOKEN and MANYWORLD_TOKEN_FILE that is set. It blocks.
  /// Throws Exception if a file cannot be read, or if what was given holds no token.
  static std::optional<Token> find(const std::string& text, const std::string& file);

  /// HMAC-SHA-256.
  [[nodiscard]] std::string sign(ConstBytes message) const;

 private:
  Token(std::string_view text, std::string_view source);

  std::string key_;
};

/// 32 random bytes.
std::string make_nonce();

/// Signs one side's packets and checks the other's. A signature covers both nonces, the side that
/// made it and its place in the conversation, so it is good on no other connection, in no other
/// order, and not when it is sent back to its maker.
class Seal {
 public:
  enum class Side : std::uint8_t { dialer, listener };

  Seal(Token token, Side own, std::string_view dialer_nonce, std::string_view listener_nonce);

  std::string sign(std::string_view packet);
  /// In constant time.
  bool verify(std::string_view packet, std::string_view signature);
  /// A number that both sides know and no eavesdropper does.
  [[nodiscard]] std::uint64_t shared_secret() const;

 private:
  [[nodiscard]] std::string signature_of(Side side, std::uint64_t place,
                                         std::string_view packet) const;

  Token token_;
  Side own_;
  std::string dialer_nonce_;
  std::string listener_nonce_;
  std::uint64_t packets_ = 0;
};

}  // namespace manyworld::detail

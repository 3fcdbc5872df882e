// The shared secret, and the seal that it puts on the packets of one handshake.
#include "link/token.hpp"

#include <openssl/crypto.h>
#include <openssl/evp.h>
#include <openssl/hmac.h>

#include <array>
#include <cerrno>
#include <cstdio>
#include <memory>

#include "core/environment.hpp"
#include "core/process.hpp"
#include "core/text.hpp"

namespace manyworld::detail {
namespace {

constexpr std::size_t max_token_bytes = 4096;

std::string hmac(std::string_view key, ConstBytes message) {
  std::array<unsigned char, EVP_MAX_MD_SIZE> digest{};
  unsigned size = 0;
  if (HMAC(EVP_sha256(), key.data(), static_cast<int>(key.size()),
           reinterpret_cast<const unsigned char*>(message.data()), message.size(), digest.data(),
           &size) == nullptr) {
    throw_error(Errc::unavailable, "OpenSSL cannot compute HMAC-SHA-256");
  }
  return {digest.begin(), digest.begin() + size};
}

/// Reads a little more than any token, so that one that is too long is noticed.
std::string read_token_file(const std::string& path, std::string_view source) {
  const std::unique_ptr<std::FILE, int (*)(std::FILE*)> file(std::fopen(path.c_str(), "re"),
                                                             std::fclose);
  std::string text(2 * max_token_bytes, '\0');
  if (file) text.resize(std::fread(text.data(), 1, text.size(), file.get()));
  if (!file || std::ferror(file.get()) != 0) {
    throw_error(Errc::invalid_argument, "cannot read ", source, ": ", errno_text(errno));
  }
  return text;
}

}  // namespace

std::optional<Token> Token::find(const std::string& text, const std::string& file) {
  const auto from_file = [](const std::string& path, std::string_view option) {
    const std::string source = cat(option, " ", quoted(path));
    return Token(read_token_file(path, source), source);
  };
  if (!text.empty()) return Token(text, "token");
  if (!file.empty()) return from_file(file, "token_file");
  if (const std::string value = variable("MANYWORLD_TOKEN"); !value.empty()) {
    return Token(value, "MANYWORLD_TOKEN");
  }
  if (const std::string path = variable("MANYWORLD_TOKEN_FILE"); !path.empty()) {
    return from_file(path, "MANYWORLD_TOKEN_FILE");
  }
  return {};
}

Token::Token(std::string_view text, std::string_view source) {
  text = unquoted(text);
  if (text.empty() || text.size() > max_token_bytes) {
    throw_error(Errc::invalid_argument, source, text.empty() ? " is blank" : " is too long",
                ": a token has 1 to ", max_token_bytes, " bytes");
  }
  if (text.find('\0') != std::string_view::npos && text.starts_with("\xFF\xFE")) {
    throw_error(Errc::invalid_argument, source, " is UTF-16 text; save it as UTF-8");
  }
  // A control thread may still be shaking hands while the process exits.
  OPENSSL_init_crypto(OPENSSL_INIT_NO_ATEXIT, nullptr);
  // This first use also loads OpenSSL's configuration, which the control thread must not wait for.
  key_ = hmac(text, std::as_bytes(std::span(std::string_view("manyworld token"))));
}

std::string Token::sign(ConstBytes message) const { return hmac(key_, message); }

std::string make_nonce() {
  const std::array words{random_id(), random_id(), random_id(), random_id()};
  return {reinterpret_cast<const char*>(words.data()), sizeof words};
}

Seal::Seal(Token token, Side own, std::string_view dialer_nonce, std::string_view listener_nonce)
    : token_(std::move(token)),
      own_(own),
      dialer_nonce_(dialer_nonce),
      listener_nonce_(listener_nonce) {}

std::string Seal::sign(std::string_view packet) { return signature_of(own_, ++packets_, packet); }

bool Seal::verify(std::string_view packet, std::string_view signature) {
  const Side other = own_ == Side::dialer ? Side::listener : Side::dialer;
  const std::string expected = signature_of(other, ++packets_, packet);
  return signature.size() == expected.size() &&
         CRYPTO_memcmp(signature.data(), expected.data(), expected.size()) == 0;
}

std::uint64_t Seal::shared_secret() const {
  // No packet has place 0, so this signature is never sent.
  const std::string secret = signature_of(Side::listener, 0, {});
  return ByteReader(std::as_bytes(std::span(secret))).get<std::uint64_t>();
}

std::string Seal::signature_of(Side side, std::uint64_t place, std::string_view packet) const {
  ByteWriter message;
  message.put(side, place, dialer_nonce_, listener_nonce_, packet);
  return token_.sign(message.bytes());
}

}  // namespace manyworld::detail

// Finds the token and the two choices for a trusted network, and applies them to a peer.
#include "link/security.hpp"

#include <cerrno>
#include <cstdio>

#include "core/environment.hpp"
#include "core/text.hpp"

namespace manyworld::detail {
namespace {

constexpr std::size_t max_token_bytes = 4096;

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

TlsKey key_of_token(std::string_view text, std::string_view source) {
  text = unquoted(text);
  if (text.empty() || text.size() > max_token_bytes) {
    throw_error(Errc::invalid_argument, source, text.empty() ? " is blank" : " is too long",
                ": a token has 1 to ", max_token_bytes, " bytes");
  }
  if (text.find('\0') != std::string_view::npos && text.starts_with("\xFF\xFE")) {
    throw_error(Errc::invalid_argument, source, " is UTF-16 text; save it as UTF-8");
  }
  return tls_key_from(text);
}

std::optional<TlsKey> find_token_key(const ManagerOptions& options) {
  const auto from_file = [](const std::string& path, std::string_view option) {
    const std::string source = cat(option, " ", quoted(path));
    return key_of_token(read_token_file(path, source), source);
  };
  if (!options.token.empty()) return key_of_token(options.token, "token");
  if (!options.token_file.empty()) return from_file(options.token_file, "token_file");
  if (const std::string value = variable("MANYWORLD_TOKEN"); !value.empty()) {
    return key_of_token(value, "MANYWORLD_TOKEN");
  }
  if (const std::string path = variable("MANYWORLD_TOKEN_FILE"); !path.empty()) {
    return from_file(path, "MANYWORLD_TOKEN_FILE");
  }
  return {};
}

bool choice(std::optional<bool> option, const char* name, bool usual) {
  return option ? *option : switch_variable(name).value_or(usual);
}

}  // namespace

Security Security::from(const ManagerOptions& options) {
  Security security{find_token_key(options),
                    choice(options.allow_strangers, "MANYWORLD_ALLOW_STRANGERS", false),
                    choice(options.encrypt, "MANYWORLD_ENCRYPT", true)};
  if (security.token_key && options.allow_strangers.value_or(false)) {
    throw_error(Errc::invalid_argument,
                "allow_strangers cannot go with a token, which the options or MANYWORLD_TOKEN or "
                "MANYWORLD_TOKEN_FILE give; for a token without encryption, set encrypt to false");
  }
  if (security.token_key) security.allow_strangers = false;
  if (security.allow_strangers && choice(options.encrypt, "MANYWORLD_ENCRYPT", false)) {
    throw_error(Errc::invalid_argument,
                "encryption was asked for, but with allow_strangers there is no key for it; set "
                "MANYWORLD_TOKEN");
  }
  return security;
}

std::optional<std::string> Security::objection_to(Locality::Peer peer) const {
  if (token_key || allow_strangers || peer == Locality::Peer::same_user) return {};
  return cat("with no token, only one user's processes on one machine can connect, and these two ",
             peer == Locality::Peer::other_user
                 ? "run as different users"
                 : "are on different machines, or in different network namespaces with no common "
                   "socket_directory",
             "; set the same MANYWORLD_TOKEN on both sides, or on a trusted network set "
             "MANYWORLD_ALLOW_STRANGERS=1 on both");
}

std::optional<TlsKey> Security::key_for(const Locality& locality) const {
  if (token_key) return token_key;
  if (locality.peer == Locality::Peer::same_user && !locality.direct) return locality.key;
  return {};
}

}  // namespace manyworld::detail

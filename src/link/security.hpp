// Security: whom a manager admits, and whether it encrypts, from its options and the environment.
#pragma once

#include <memory>
#include <optional>
#include <string>

#include "link/locality.hpp"
#include "link/pacer.hpp"
#include "link/tls.hpp"
#include "manyworld/manager.hpp"

namespace manyworld::detail {

struct Security {
  /// It blocks. Throws Exception if a token's file cannot be read, if what was given holds no
  /// token, and for choices that make no sense.
  static Security from(const ManagerOptions& options);

  /// Why this peer is not admitted, as far as that can be said before a token is proved.
  [[nodiscard]] std::optional<std::string> objection_to(Locality::Peer peer) const;
  /// The key that the rest of the handshake runs under, if it is encrypted.
  [[nodiscard]] std::optional<TlsKey> key_for(const Locality& locality) const;

  /// Made from the token, which is not kept.
  std::optional<TlsKey> token_key{};
  bool allow_strangers = false;
  bool encrypt = true;
  /// For the handshakes of one control thread.
  std::shared_ptr<Pacer> pacer = std::make_shared<Pacer>();
};

}  // namespace manyworld::detail

// What TLS alone costs: OpenSSL on the bare socket, with Manyworld's cipher and a reader that
// spins.
#include <openssl/ssl.h>

#include <array>
#include <memory>
#include <stdexcept>
#include <string>

#include "systems/bare.hpp"
#include "systems/rank_socket.hpp"

namespace manyworld::bench {
namespace {

void require(bool succeeded, const std::string& action) {
  if (!succeeded) throw std::runtime_error("OpenSSL cannot " + action);
}

int find_key(SSL* ssl, const unsigned char* /*identity*/, std::size_t /*size*/,
             SSL_SESSION** session) {
  constexpr std::array<unsigned char, 32> key{1};
  constexpr std::array<unsigned char, 2> aes_128_gcm_sha256{0x13, 0x01};
  *session = SSL_SESSION_new();
  return static_cast<int>(
      *session != nullptr && SSL_SESSION_set1_master_key(*session, key.data(), key.size()) == 1 &&
      SSL_SESSION_set_cipher(*session, SSL_CIPHER_find(ssl, aes_128_gcm_sha256.data())) == 1 &&
      SSL_SESSION_set_protocol_version(*session, TLS1_3_VERSION) == 1);
}

int offer_key(SSL* ssl, const EVP_MD* /*digest*/, const unsigned char** identity, std::size_t* size,
              SSL_SESSION** session) {
  static constexpr std::array<unsigned char, 1> name{'k'};
  *identity = name.data();
  *size = name.size();
  return find_key(ssl, *identity, *size, session);
}

class TlsStream {
 public:
  TlsStream() {
    SSL_CTX* const context = context_.get();
    require(context != nullptr && SSL_CTX_set_min_proto_version(context, TLS1_3_VERSION) == 1 &&
                SSL_CTX_set_ciphersuites(context, "TLS_AES_128_GCM_SHA256") == 1,
            "set up TLS 1.3");
    SSL_CTX_set_num_tickets(context, 0);
    SSL_CTX_set_psk_use_session_callback(context, offer_key);
    SSL_CTX_set_psk_find_session_callback(context, find_key);
    // As Manyworld's link does. By default each record would take two system calls to read.
    SSL_CTX_set_read_ahead(context, 1);
    SSL_CTX_set_default_read_buffer_len(context, std::size_t{68} << 10U);

    ssl_.reset(SSL_new(context));
    require(ssl_ && SSL_set_fd(ssl_.get(), socket_.get()) == 1, "take the socket");
    spin([&] { return own_rank() == 0 ? SSL_accept(ssl_.get()) : SSL_connect(ssl_.get()); });
  }

  void write(std::span<const std::byte> bytes) {
    std::size_t count = 0;
    spin([&] { return SSL_write_ex(ssl_.get(), bytes.data(), bytes.size(), &count); });
  }

  void read(std::span<std::byte> bytes) {
    for (std::size_t count = 0; !bytes.empty(); bytes = bytes.subspan(count)) {
      spin([&] { return SSL_read_ex(ssl_.get(), bytes.data(), bytes.size(), &count); });
    }
  }

 private:
  template <class Call>
  void spin(const Call& call) {
    for (int result = call(); result != 1; result = call()) {
      const int error = SSL_get_error(ssl_.get(), result);
      if (error != SSL_ERROR_WANT_READ && error != SSL_ERROR_WANT_WRITE) {
        throw std::runtime_error("TLS failed with error " + std::to_string(error));
      }
    }
  }

  tools::Descriptor socket_ = connect_ranks();
  std::unique_ptr<SSL_CTX, void (*)(SSL_CTX*)> context_{SSL_CTX_new(TLS_method()), SSL_CTX_free};
  std::unique_ptr<SSL, void (*)(SSL*)> ssl_{nullptr, SSL_free};
};

}  // namespace

Contender bare_tls_contender() {
  return {.system = "bare", .route = "tls", .connect = [] {
            return std::make_unique<BareEndpoint<TlsStream>>();
          }};
}

}  // namespace manyworld::bench

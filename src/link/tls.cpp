// Sets OpenSSL up for a pre-shared key, and connects it to a source and a string.
#include "link/tls.hpp"

#include <openssl/err.h>
#include <openssl/evp.h>
#include <openssl/ssl.h>

#include "core/pages.hpp"
#include "core/text.hpp"

namespace manyworld::detail {
namespace {

constexpr std::string_view key_identity = "manyworld";
/// One key of AES-GCM is good for 2^24.5 records (RFC 8446, 5.5), and OpenSSL does not count them.
constexpr std::uint64_t max_records_under_key = std::uint64_t{1} << 23U;
/// What one read from the socket can bring.
constexpr std::size_t read_ahead_bytes = std::size_t{68} << 10U;

void require_openssl(bool succeeded) {
  if (succeeded) return;
  const unsigned long error = ERR_peek_last_error();
  const char* const reason = ERR_reason_error_string(error);
  ERR_clear_error();
  const bool ran_short = error == 0 || ERR_GET_REASON(error) == ERR_R_MALLOC_FAILURE;
  throw_error(ran_short ? Errc::resource_exhausted : Errc::unavailable,
              "OpenSSL cannot set up TLS 1.3: ", reason != nullptr ? reason : "out of memory");
}

}  // namespace

struct TlsCallbacks {
  static TlsSession& session_of(BIO* bio) { return *static_cast<TlsSession*>(BIO_get_data(bio)); }

  static int read(BIO* bio, char* into, std::size_t size, std::size_t* count) noexcept {
    BIO_clear_retry_flags(bio);
    try {
      *count = session_of(bio).source_(std::as_writable_bytes(std::span(into, size)));
    } catch (const std::bad_alloc&) {
      session_of(bio).ran_short_ = true;
      return 0;
    }
    if (*count == 0) BIO_set_retry_read(bio);
    return *count != 0 ? 1 : 0;
  }

  static int write(BIO* bio, const char* bytes, std::size_t size, std::size_t* count) noexcept {
    TlsSession& session = session_of(bio);
    try {
      if (session.out_ != nullptr) session.out_->append(bytes, size);
    } catch (const std::bad_alloc&) {
      session.ran_short_ = true;
      return 0;
    }
    *count = size;
    return 1;
  }

  static long control(BIO* /*bio*/, int command, long /*number*/, void* /*pointer*/) noexcept {
    return command == BIO_CTRL_FLUSH ? 1 : 0;
  }

  /// The key in the form that OpenSSL takes it.
  static int key_session(SSL* ssl, SSL_SESSION** out) noexcept {
    constexpr std::array<unsigned char, 2> aes_128_gcm_sha256{0x13, 0x01};
    TlsSession& owner = session_of(SSL_get_rbio(ssl));
    SSL_SESSION* const session = SSL_SESSION_new();
    if (session == nullptr ||
        SSL_SESSION_set1_master_key(session, owner.key_.data(), owner.key_.size()) != 1 ||
        SSL_SESSION_set_cipher(session, SSL_CIPHER_find(ssl, aes_128_gcm_sha256.data())) != 1 ||
        SSL_SESSION_set_protocol_version(session, TLS1_3_VERSION) != 1) {
      SSL_SESSION_free(session);
      owner.ran_short_ = true;
      return 0;
    }
    *out = session;
    return 1;
  }

  static int offer_key(SSL* ssl, const EVP_MD* /*digest*/, const unsigned char** identity,
                       std::size_t* size, SSL_SESSION** session) noexcept {
    *identity = reinterpret_cast<const unsigned char*>(key_identity.data());
    *size = key_identity.size();
    return key_session(ssl, session);
  }

  static int find_key(SSL* ssl, const unsigned char* /*identity*/, std::size_t /*size*/,
                      SSL_SESSION** session) noexcept {
    return key_session(ssl, session);
  }
};

namespace {

/// A system may put P-384 first, with which a handshake takes OpenSSL 3.0 several milliseconds. The
/// first list needs OpenSSL 3.5. If neither is available, as in FIPS mode, the system's own stays.
void prefer_quick_key_exchange(SSL_CTX* context) {
  ERR_set_mark();
  for (const char* groups : {"*X25519MLKEM768:*X25519:P-256:P-384", "X25519:P-256:P-384"}) {
    if (SSL_CTX_set1_groups_list(context, groups) == 1) break;
  }
  ERR_pop_to_mark();
}

/// One for the process. It is never freed, since a control thread may still run at exit.
struct TlsContext {
  TlsContext() {
    OPENSSL_init_ssl(OPENSSL_INIT_NO_ATEXIT, nullptr);
    std::unique_ptr<SSL_CTX, void (*)(SSL_CTX*)> made(SSL_CTX_new(TLS_method()), SSL_CTX_free);
    context = made.get();
    require_openssl(context != nullptr &&
                    SSL_CTX_set_min_proto_version(context, TLS1_3_VERSION) == 1 &&
                    SSL_CTX_set_max_proto_version(context, TLS1_3_VERSION) == 1 &&
                    SSL_CTX_set_ciphersuites(context, "TLS_AES_128_GCM_SHA256") == 1);
    prefer_quick_key_exchange(context);
    // Whatever the system's configuration says: each connection makes a key of its own, and nothing
    // is sent that was not asked for.
    SSL_CTX_clear_options(context, SSL_OP_ALLOW_NO_DHE_KEX | SSL_OP_ENABLE_MIDDLEBOX_COMPAT);
    SSL_CTX_set_num_tickets(context, 0);
    SSL_CTX_set_session_cache_mode(context, SSL_SESS_CACHE_OFF);
    SSL_CTX_set_psk_use_session_callback(context, TlsCallbacks::offer_key);
    SSL_CTX_set_psk_find_session_callback(context, TlsCallbacks::find_key);

    method = BIO_meth_new(BIO_TYPE_SOURCE_SINK, "manyworld");
    require_openssl(method != nullptr);
    BIO_meth_set_read_ex(method, TlsCallbacks::read);
    BIO_meth_set_write_ex(method, TlsCallbacks::write);
    BIO_meth_set_ctrl(method, TlsCallbacks::control);
    context = made.release();
  }

  SSL_CTX* context;
  BIO_METHOD* method;
};

const TlsContext& tls_context() {
  static const TlsContext context;
  return context;
}

}  // namespace

TlsKey tls_key_from(std::string_view secret) {
  tls_context();
  const std::string text = cat("manyworld token ", secret);
  TlsKey key{};
  require_openssl(
      EVP_Digest(text.data(), text.size(), key.data(), nullptr, EVP_sha256(), nullptr) == 1);
  return key;
}

TlsSession::TlsSession(Side side, const TlsKey& key, Source source)
    : key_(key), source_(std::move(source)), ssl_(SSL_new(tls_context().context), SSL_free) {
  require_openssl(ssl_ != nullptr);
  BIO* const bio = BIO_new(tls_context().method);
  require_openssl(bio != nullptr);
  BIO_set_data(bio, this);
  BIO_set_init(bio, 1);
  SSL_set_bio(ssl_.get(), bio, bio);
  SSL_set_default_read_buffer_len(ssl_.get(), read_ahead_bytes);
  if (side == Side::listener) {
    SSL_set_accept_state(ssl_.get());
    return;
  }
  SSL_set_connect_state(ssl_.get());
  // It trusts no certificate, so a listener that shows one in place of the key is refused.
  SSL_set_verify(ssl_.get(), SSL_VERIFY_PEER, nullptr);
}

TlsSession::~TlsSession() { OPENSSL_cleanse(key_.data(), key_.size()); }

void TlsSession::shake_hands(std::string& out) {
  if (established_ || failure_) return;
  out_ = &out;
  const int result = SSL_do_handshake(ssl_.get());
  out_ = nullptr;
  if (result != 1) return note_stop();
  established_ = SSL_session_reused(ssl_.get()) == 1;
  if (!established_) failure_ = "the key was not used";
}

std::size_t TlsSession::decrypt(Bytes into) {
  if (!established_ || failure_) return 0;
  std::size_t count = 0;
  const int result = SSL_read_ex(ssl_.get(), into.data(), into.size(), &count);
  starved_ = result != 1;
  if (starved_) note_stop();
  return starved_ ? 0 : count;
}

void TlsSession::encrypt(ConstBytes plain, std::string& out) {
  if (!established_ || failure_) return;
  records_under_key_ += plain.size() / max_record_bytes + 1;
  if (records_under_key_ >= max_records_under_key) {
    SSL_key_update(ssl_.get(), SSL_KEY_UPDATE_NOT_REQUESTED);
    records_under_key_ = 0;
  }
  out_ = &out;
  std::size_t count = 0;
  const int result = SSL_write_ex(ssl_.get(), plain.data(), plain.size(), &count);
  out_ = nullptr;
  if (result == 1) return;
  note_stop();
  if (!failure_) failure_ = "a record could not be written";
}

bool TlsSession::has_buffered() const noexcept {
  return !starved_ && !failure_ && SSL_has_pending(ssl_.get()) == 1;
}

// OpenSSL lends the empty part of its buffer to the source. SSL_free_buffers would leave the pages
// with malloc, and before 3.0.14 can free a record that has come in part (CVE-2024-4741).
void TlsSession::trim() {
  if (!established_ || failure_ || has_buffered()) return;
  Source source = std::exchange(source_, [](Bytes empty) -> std::size_t {
    discard_pages(empty);
    return 0;
  });
  std::byte first{};
  std::size_t count = 0;
  if (SSL_peek_ex(ssl_.get(), &first, 1, &count) != 1) note_stop();
  source_ = std::move(source);
}

void TlsSession::stream_from(Source source) {
  source_ = std::move(source);
  SSL_set_read_ahead(ssl_.get(), 1);
}

// Not SSL_get_error, which would take an error that the program has left in this thread's queue for
// one of this session.
void TlsSession::note_stop() {
  const bool waits = SSL_want_read(ssl_.get()) && BIO_should_read(SSL_get_rbio(ssl_.get()));
  if (waits && !ran_short_) return;
  const unsigned long error = ERR_peek_last_error();
  const char* const reason = ERR_reason_error_string(error);
  ERR_clear_error();
  ran_short_ = ran_short_ || ERR_GET_REASON(error) == ERR_R_MALLOC_FAILURE;
  failure_ = ran_short_ ? "out of memory" : reason != nullptr ? reason : "the peer ended TLS";
}

}  // namespace manyworld::detail

// Turns on the TLS that NCCL has had for its own sockets since 2.32.3.
//
// The key belongs to the whole process, and may not change once communicators connect. So it is
// made from the token, the first world decides for good, and a copy of NCCL that other code has
// loaded is left alone unless the user asks. A build of NCCL without TLS accepts a key and fails
// only at its first connection, so a communicator of one rank tries the key out.
#include <openssl/hmac.h>

#include <array>
#include <cstdlib>
#include <mutex>

#include "channel/gpu_channels.hpp"
#include "channel/nccl/nccl_library.hpp"
#include "channel/nccl/nccl_settings.hpp"
#include "core/process.hpp"

namespace manyworld::detail {
namespace {

constexpr int first_version_with_tls = NCCL_VERSION(2, 32, 3);

/// `ncclEncryptionConfig_t` of that version, whichever header built this.
struct EncryptionConfig {
  std::size_t size = sizeof(EncryptionConfig);
  unsigned magic = 0xcafebeef;
  unsigned version = first_version_with_tls;
  /// NCCL_ENCRYPTION_MODE_NONE or NCCL_ENCRYPTION_MODE_PSK.
  int mode = 0;
  const char* psk = nullptr;
};

/// Null takes the key away.
void set_key(const char* key) {
  const EncryptionConfig config{.mode = key != nullptr ? 1 : 0, .psk = key};
  const auto set_encryption =
      Nccl::get().library.find<ncclResult_t (*)(const EncryptionConfig*)>("ncclSetEncryption");
  if (const ncclResult_t result = set_encryption(&config); result != ncclSuccess) {
    throw_error(Errc::unavailable, "NCCL cannot take a key: ", Nccl::get().error_string(result));
  }
  NcclComm::sockets_only = key != nullptr;
}

/// 64 hexadecimal digits, which show neither the secret nor what it gives for another purpose.
std::string derive(ConstBytes secret, std::string_view purpose) {
  std::array<unsigned char, 32> digest{};
  if (HMAC(EVP_sha256(), secret.data(), static_cast<int>(secret.size()),
           reinterpret_cast<const unsigned char*>(purpose.data()), purpose.size(), digest.data(),
           nullptr) == nullptr) {
    throw_error(Errc::unavailable, "OpenSSL cannot make NCCL's key");
  }
  constexpr std::string_view digits = "0123456789abcdef";
  std::string text;
  for (const unsigned byte : digest) text += {digits[byte / 16], digits[byte % 16]};
  return text;
}

std::string key_name_of(ConstBytes secret) { return derive(secret, "manyworld nccl key name"); }

constexpr const char* no_secret = "the manager has no token, or does not encrypt";

NcclEncryption decide(const Gpu& gpu, ConstBytes secret, std::optional<bool> wanted) {
  if (wanted == false) return {.why_plain = "MANYWORLD_NCCL_ENCRYPT is 0"};
  if (load_nccl() < first_version_with_tls) return {.why_plain = "NCCL is older than 2.32.3"};
  if (secret.empty()) return {.why_plain = "this process first used NCCL without a token"};
  if (!wanted && Nccl::get().library.was_loaded_already()) {
    return {.why_plain =
                "other code, such as torch, shares this process's NCCL and would get its "
                "key; MANYWORLD_NCCL_ENCRYPT=1 allows that"};
  }
  std::string name = key_name_of(secret);
  set_key(derive(secret, "manyworld nccl key").c_str());
  try {
    try_one_rank(gpu);
  } catch (const Exception& error) {
    set_key(nullptr);
    if (error.code() == Errc::resource_exhausted) throw;
    return {.why_plain = cat("NCCL does not work with a key, for which it must be built with "
                             "TLS_BACKEND=OPENSSL3 (",
                             error.what(), ")")};
  }
  return {.key_name = std::move(name)};
}

struct Decision {
  /// Also held during a warm-up, which must not meet a change of the key.
  std::mutex mutex;
  std::optional<NcclEncryption> made;
};

}  // namespace

NcclEncryption encrypt_nccl(const Gpu& gpu, ConstBytes secret, std::optional<bool> wanted) {
  Decision& decision = per_process<Decision>();
  const std::lock_guard lock(decision.mutex);
  if (!decision.made) decision.made = decide(gpu, secret, wanted);
  NcclEncryption result = *decision.made;
  // It overrides a communicator's own choice.
  const std::string network = nccl_setting("NCCL_NET").value_or(NcclSetting{}).value;
  if (secret.empty()) {
    result.why_plain = no_secret;
  } else if (result.why_plain.empty() && result.key_name != key_name_of(secret)) {
    result.why_plain = "this process's NCCL has the key of another manager's token";
  } else if (result.why_plain.empty() && !network.empty() && lowercase(network) != "socket") {
    result.why_plain = cat("NCCL_NET is ", quoted(network), ", and NCCL encrypts only Socket");
  }
  return result;
}

void warm_up_nccl(const Gpu& gpu) {
  const std::lock_guard lock(per_process<Decision>().mutex);
  try_one_rank(gpu);
}

}  // namespace manyworld::detail

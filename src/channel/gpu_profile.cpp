// Pure: what a member says about its GPU in the handshake, and the route that two such profiles
// give.
#include "channel/gpu_profile.hpp"

#include <algorithm>
#include <array>

#include "core/text.hpp"
#include "link/wire.hpp"

namespace manyworld::detail {
namespace {

constexpr std::size_t max_reach = 64;
constexpr std::size_t max_text_bytes = 512;
/// From this version on, NCCL tells GPUs apart by UUID and not by bus id.
constexpr int first_version_for_slices = 23003;

/// NCCL does not compare these, and ranks that differ in them can wait for each other for ever.
constexpr std::array shared_options{
    std::pair{"nccl_message_max_ctas", &GpuProfile::nccl_message_max_ctas},
    std::pair{"nccl_collective_max_ctas", &GpuProfile::nccl_collective_max_ctas},
};

bool reaches(const GpuProfile& from, const GpuProfile& to) {
  return std::ranges::count(from.ipc_reach, to.uuid) != 0;
}

std::string why_plain(const GpuProfile& own, const GpuProfile& peer) {
  if (!own.nccl_encryption.why_plain.empty()) return own.nccl_encryption.why_plain;
  const std::string& why = peer.nccl_encryption.why_plain;
  return why.empty() ? "" : "for the peer, " + why;
}

}  // namespace

std::string GpuProfile::encode() const {
  if (uuid.empty()) return {};
  ByteWriter out;
  const std::size_t count = std::min(ipc_reach.size(), max_reach);
  out.put(uuid, static_cast<std::uint8_t>(count));
  for (std::size_t i = 0; i < count; ++i) out.put(ipc_reach[i]);
  out.put(std::int32_t{nccl_version}, nccl_problem.substr(0, max_text_bytes),
          nccl_place.host.substr(0, max_text_bytes), nccl_place.card, nccl_encryption.key_name,
          nccl_encryption.why_plain.substr(0, max_text_bytes));
  out.put(std::int32_t{nccl_message_max_ctas}, std::int32_t{nccl_collective_max_ctas});
  return {reinterpret_cast<const char*>(out.bytes().data()), out.size()};
}

GpuProfile GpuProfile::decode(std::string_view bytes) {
  ByteReader in(std::as_bytes(std::span(bytes)));
  GpuProfile profile{std::string(in.text())};
  profile.ipc_reach.resize(in.get<std::uint8_t>());
  for (std::string& uuid : profile.ipc_reach) uuid = in.text();
  profile.nccl_version = in.get<std::int32_t>();
  profile.nccl_problem = printable(in.text());
  profile.nccl_place = {std::string(in.text()), std::string(in.text())};
  profile.nccl_encryption = {std::string(in.text()), printable(in.text())};
  profile.nccl_message_max_ctas = in.get<std::int32_t>();
  profile.nccl_collective_max_ctas = in.get<std::int32_t>();
  return in.ok() ? profile : GpuProfile{};
}

std::string nccl_version_text(int code) {
  return cat(code / 10000, ".", code / 100 % 100, ".", code % 100);
}

std::string nccl_obstacle(const GpuProfile& own, const GpuProfile& peer) {
  if (own.uuid.empty() || peer.uuid.empty()) return "a member has no GPU";
  if (own.nccl_version == 0) return own.nccl_problem;
  if (peer.nccl_version == 0) return "for the peer, " + peer.nccl_problem;
  if (own.nccl_version != peer.nccl_version) {
    return cat("the NCCL versions differ: ", nccl_version_text(own.nccl_version), " and ",
               nccl_version_text(peer.nccl_version), "; install the same on all members");
  }
  if (own.nccl_encryption.key_name != peer.nccl_encryption.key_name) {
    return cat("the members' NCCL keys differ: ", why_plain(own, peer),
               "; set MANYWORLD_NCCL_ENCRYPT=0 on all members to use NCCL without encryption");
  }
  for (const auto& [option, field] : shared_options) {
    if (own.*field == peer.*field) continue;
    return cat("the members' ", option, " differ: ", own.*field, " and ", peer.*field,
               "; give all members the same");
  }
  if (own.uuid == peer.uuid && own.nccl_place.host == peer.nccl_place.host) {
    return "both ranks are on the same GPU, which NCCL refuses; give each its own device, or let "
           "the backend auto use CUDA IPC";
  }
  if (own.nccl_place == peer.nccl_place && own.nccl_version < first_version_for_slices) {
    return "both ranks are on MIG slices of one card, which NCCL refuses before 2.30; upgrade it, "
           "or let the backend auto stage the tensors";
  }
  return {};
}

GpuChoice choose_gpu_route(Backend backend, Route link, const GpuProfile& own,
                           const GpuProfile& peer) {
  const auto staged = [](const auto&... why) {
    return GpuChoice{{}, cat("staged through host memory: ", why...)};
  };
  if (backend == Backend::tcp || backend == Backend::gloo) {
    return staged("the backend is ", to_string(backend));
  }
  if (own.uuid.empty()) return staged("this member's device is not a GPU");
  if (peer.uuid.empty()) return staged("the peer's device is not a GPU");

  std::string no_ipc = "the backend is nccl";
  if (backend == Backend::automatic) {
    if (link == Route::shm && reaches(own, peer) && reaches(peer, own)) {
      return {Route::cuda_ipc, "CUDA IPC: same machine"};
    }
    no_ipc = link == Route::shm ? "the GPUs cannot map each other's memory"
                                : "the members share no memory";
  }
  const std::string no_nccl = nccl_obstacle(own, peer);
  if (!no_nccl.empty()) return staged(no_ipc, ", and ", no_nccl);
  // NCCL picks its own interface and ports, so the link says nothing of whether it can connect.
  return {Route::nccl, "NCCL: " + no_ipc, why_plain(own, peer), backend == Backend::automatic};
}

}  // namespace manyworld::detail

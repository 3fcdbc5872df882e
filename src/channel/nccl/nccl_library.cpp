// NCCL's functions, and one communicator.
#include "channel/nccl/nccl_library.hpp"

#include <array>
#include <cstring>
#include <thread>

#include "channel/gpu_channels.hpp"
#include "channel/nccl/nccl_settings.hpp"

namespace manyworld::detail {
namespace {

/// Older ones can hang in an abort, and have a race between non-blocking communicators.
constexpr int oldest_version = NCCL_VERSION(2, 27, 3);

void check(ncclResult_t result, std::string_view what) {
  if (result == ncclSuccess || result == ncclInProgress) return;
  const Nccl& nccl = Nccl::get();
  const char* last = nccl.last_error(nullptr);
  const std::string detail = printable(last != nullptr ? last : "");
  Errc code = Errc::peer_lost;
  if (result == ncclUnhandledCudaError || result == ncclInvalidUsage) code = Errc::unavailable;
  if (result == ncclUnhandledCudaError && detail.find("out of memory") != std::string::npos) {
    code = Errc::resource_exhausted;
  }
  throw_error(code, "NCCL cannot ", what, ": ", nccl.error_string(result),
              detail.empty() ? "" : ": ", detail);
}

/// Only the fields of NCCL 2.17, which every later version reads, whichever header built this.
ncclConfig_t make_config(bool blocking, int max_ctas) {
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.size = offsetof(ncclConfig_t, netName) + sizeof config.netName;
  config.version = NCCL_VERSION(2, 17, 0);
  config.blocking = blocking ? 1 : 0;
  if (max_ctas != 0) config.maxCTAs = max_ctas;
  if (NcclComm::sockets_only) config.netName = "Socket";
  return config;
}

}  // namespace

const Nccl& Nccl::get() {
  static const Nccl nccl;
  return nccl;
}

int load_nccl() {
  check_nccl_settings();
  int version = 0;
  check(Nccl::get().get_version(&version), "tell its version");
  if (version < oldest_version) {
    throw_error(Errc::unavailable, printable(Nccl::get().file), " has version ",
                nccl_version_text(version), ", and NCCL ", nccl_version_text(oldest_version),
                " or later is needed");
  }
  return version;
}

void try_one_rank(const Gpu& gpu) {
  constexpr std::size_t bytes = 256;
  const std::shared_ptr<void> scratch = gpu.allocate(2 * bytes);
  const std::span memory(static_cast<std::byte*>(scratch.get()), 2 * bytes);
  const OwnStream stream(gpu);
  NcclComm comm(gpu);
  GpuGate::Hold no_pause = GpuGate::of(gpu.device()).fence();
  const auto wait_for_call = [&] {
    while (!comm.call_finished()) std::this_thread::yield();
  };
  comm.start(NcclComm::make_id(), 0, 1, true, /*max_ctas=*/1);
  wait_for_call();
  stream.run([&] {
    comm.exchange(std::array{memory.first(bytes)}, std::array{memory.last(bytes)}, 0, stream.get());
    wait_for_call();
  });
  no_pause.reset();
  comm.destroy();
}

bool read_nccl_id(std::string_view text, std::optional<ncclUniqueId>& id) {
  if (id || text.size() != sizeof(ncclUniqueId)) return false;
  std::memcpy(&id.emplace(), text.data(), text.size());
  return true;
}

NcclComm::~NcclComm() {
  if (stopped_) {
    const GpuGate::Hold hold = gate_.free_when_idle();
    Nccl::get().group_end();
  } else if (comm_ != nullptr) {
    const GpuGate::Hold hold = gate_.free();
    Nccl::get().abort(comm_);
  }
}

// Inside a group, ncclCommAbort sets the abort flag at once and leaves the freeing to ncclGroupEnd.
void NcclComm::stop() {
  if (comm_ == nullptr) return;
  stopped_ = gate_.add_stopped();
  Nccl::get().group_start();
  Nccl::get().abort(std::exchange(comm_, nullptr));
}

ncclUniqueId NcclComm::make_id() {
  ncclUniqueId id{};
  check(Nccl::get().get_unique_id(&id), "make an id");
  return id;
}

void NcclComm::start(const ncclUniqueId& id, int rank, int size, bool blocking, int max_ctas) {
  ncclConfig_t config = make_config(blocking, max_ctas);
  check(Nccl::get().init_rank(&comm_, size, id, rank, &config), "make a communicator");
}

void NcclComm::launch(CUstream stream, const std::function<void(NcclBatch&)>& fill) {
  const Nccl& nccl = Nccl::get();
  check(nccl.group_start(), "start a group");
  NcclBatch batch(comm_, stream);
  fill(batch);
  // The group belongs to the thread, so it is closed even after a failure.
  batch.record(nccl.group_end());
  check(batch.first_failure(), "launch a transfer");
}

void NcclComm::exchange(Buffers sends, Buffers receives, int peer, CUstream stream) {
  const Nccl& nccl = Nccl::get();
  launch(stream, [&](NcclBatch& batch) {
    for (const auto buffer : sends)
      batch.add(nccl.send, buffer.data(), buffer.size(), ncclUint8, peer);
    for (const auto buffer : receives)
      batch.add(nccl.recv, buffer.data(), buffer.size(), ncclUint8, peer);
  });
}

bool NcclComm::call_finished() {
  ncclResult_t state = ncclSuccess;
  check(Nccl::get().async_error(comm_, &state), "report its state");
  check(state, "go on");
  return state == ncclSuccess;
}

void NcclComm::destroy() {
  const GpuGate::Hold hold = gate_.free();
  check(Nccl::get().destroy(std::exchange(comm_, nullptr)), "destroy a communicator");
}

}  // namespace manyworld::detail

// Implements the NCCL kernel.
#include "kernel.hpp"

#include <algorithm>
#include <chrono>
#include <cstring>
#include <map>
#include <thread>
#include <utility>

namespace gpu_double {
namespace {

/// One transfer with another rank, and how far it has come.
class TransferProgress {
 public:
  TransferProgress(const Fabric& fabric, const Transfer& transfer)
      : fabric_(fabric),
        transfer_(transfer),
        pipe_(transfer.sending ? fabric.pipe(fabric.rank(), transfer.peer)
                               : fabric.pipe(transfer.peer, fabric.rank())),
        position_(transfer.sending ? pipe_.written : pipe_.taken) {
    ++(transfer.sending ? pipe_.sends_begun : pipe_.receives_begun);
    fabric.wake(transfer.peer);
  }

  [[nodiscard]] bool done() const { return moved_ == transfer_.size; }

  /// NCCL buffers some small sends. This never does, so that crossed sends always deadlock.
  [[nodiscard]] bool can_step() const {
    if (done()) return false;
    if (!transfer_.sending) return pipe_.written > pipe_.taken;
    return pipe_.receives_begun >= pipe_.sends_begun && pipe_.written - pipe_.taken < Pipe::depth;
  }

  void step() {
    const auto size = static_cast<std::int64_t>(next_size());
    spend(Setting::nccl_budget, size, &fabric_.aborted());
    if (fabric_.aborted()) return;
    delay(Setting::chunk_us);
    std::byte* mine = transfer_.buffer.data() + moved_;
    std::byte* shared = pipe_.chunk_buffer(position_);
    std::memcpy(transfer_.sending ? shared : mine, transfer_.sending ? mine : shared, next_size());
    count(Gauge::nccl_bytes, size);
    advance();
    fabric_.wake(transfer_.peer);
  }

  /// An aborted kernel stops waiting and runs to its end. It still uses its buffer, and it tells
  /// the peer that every chunk has moved, so the peer succeeds too.
  void run_through() {
    if (done()) return;
    std::byte* mine = transfer_.buffer.data() + moved_;
    if (!transfer_.sending) std::memcpy(mine, pipe_.chunk_buffer(position_), next_size());
    while (!done()) advance();
    fabric_.wake(transfer_.peer);
  }

 private:
  [[nodiscard]] std::size_t next_size() const {
    return std::min(Pipe::chunk_size, transfer_.size - moved_);
  }

  void advance() {
    moved_ += next_size();
    ++position_;
  }

  const Fabric& fabric_;
  const Transfer& transfer_;
  Pipe& pipe_;
  std::atomic<std::int64_t>& position_;
  std::size_t moved_ = 0;
};

using Round = std::vector<Transfer>;

std::vector<Round> rounds_of(const std::vector<Transfer>& transfers) {
  std::vector<Round> rounds;
  std::map<std::pair<int, bool>, std::size_t> seen;
  for (const Transfer& transfer : transfers) {
    const std::size_t index = seen[{transfer.peer, transfer.sending}]++;
    if (index == rounds.size()) rounds.emplace_back();
    rounds[index].push_back(transfer);
  }
  return rounds;
}

const Transfer* find(const Round& round, int peer, bool sending) {
  const auto found = std::ranges::find_if(round, [&](const Transfer& transfer) {
    return transfer.peer == peer && transfer.sending == sending;
  });
  return found != round.end() ? &*found : nullptr;
}

/// Returns the transfers that an abort has left unfinished.
std::vector<TransferProgress> run_round(const Fabric& fabric, const Round& round) {
  const Transfer* from = find(round, fabric.rank(), true);
  const Transfer* to = find(round, fabric.rank(), false);
  if (from != nullptr && to != nullptr && to->size > 0) {
    std::memmove(to->buffer.data(), from->buffer.data(), to->size);
  }
  std::vector<TransferProgress> transfers;
  for (const Transfer& transfer : round) {
    if (transfer.peer != fabric.rank() && transfer.size > 0) {
      transfers.emplace_back(fabric, transfer);
    }
  }
  while (!std::ranges::all_of(transfers, &TransferProgress::done)) {
    if (!fabric.await(
            [&] { return std::ranges::any_of(transfers, &TransferProgress::can_step); })) {
      return transfers;
    }
    for (TransferProgress& progress : transfers) {
      if (progress.can_step()) progress.step();
    }
  }
  return {};
}

}  // namespace

void run_kernel(const Fabric& fabric, const std::vector<Transfer>& transfers) {
  // A kernel takes a while to notice an abort, and still owns its buffers meanwhile.
  constexpr std::chrono::milliseconds time_to_notice{2};
  bool noticed = false;
  for (const Round& round : rounds_of(transfers)) {
    for (TransferProgress& progress : run_round(fabric, round)) {
      if (!std::exchange(noticed, true)) std::this_thread::sleep_for(time_to_notice);
      progress.run_through();
    }
  }
}

bool self_transfers_match(int rank, const std::vector<Transfer>& transfers) {
  return std::ranges::all_of(rounds_of(transfers), [&](const Round& round) {
    const Transfer* from = find(round, rank, true);
    const Transfer* to = find(round, rank, false);
    return from != nullptr && to != nullptr ? from->size == to->size : from == to;
  });
}

}  // namespace gpu_double

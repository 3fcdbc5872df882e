// The collectives' own algorithms, for host memory and the links.
//
// Every pair has a link, so data goes straight to where it is needed. In a reduction each rank owns
// one shard: it gets everyone's part of that, combines them in rank order, and passes the result
// on. That moves as few bytes as a ring, in two steps, and gives the same bits at every size.
#include "collective/over_links.hpp"

#include <algorithm>

#include "collective/call.hpp"

namespace manyworld::detail {
namespace {

/// A reduction's chunks in flight, and their total size. Shared memory is faster with less, which
/// stays in the cache, and TCP with more, but all ranks must cut alike whatever their links are.
constexpr std::size_t reduction_depth = 4;
constexpr std::size_t reduction_bytes = std::size_t{4} << 20U;
constexpr std::size_t shm_pair_chunk = std::size_t{128} << 10U;
constexpr std::size_t smallest_chunk = std::size_t{16} << 10U;
constexpr std::size_t relay_chunk = std::size_t{1} << 20U;
/// A multiple of every element's size.
constexpr std::size_t granule = 64;

/// Transfers that are waited for together.
class Batch {
 public:
  explicit Batch(PeerStreams& streams) : streams_(streams) {}

  void send(int peer, Bytes bytes) {
    if (!bytes.empty()) works_.push_back(streams_.send(peer, bytes));
  }
  void receive(int peer, Bytes bytes, const std::optional<Fold>& fold = {}) {
    if (!bytes.empty()) works_.push_back(streams_.receive(peer, bytes, fold));
  }
  void wait() {
    for (Work<void>& work : works_) work.wait().value();
    works_.clear();
  }

 private:
  PeerStreams& streams_;
  std::vector<Work<void>> works_;
};

/// Each rank starts with its neighbour, so that they do not all turn to rank 0 at once.
template <class F>
void for_each_peer(const PeerStreams& streams, F function) {
  for (int step = 1; step < streams.size(); ++step)
    function((streams.rank() + step) % streams.size());
}

/// Piece `index` of `whole`, when that is cut every `length` bytes. It is empty beyond the end.
Bytes piece(Bytes whole, std::size_t length, std::size_t index) {
  const Bytes rest = whole.subspan(std::min(whole.size(), index * length));
  return rest.first(std::min(rest.size(), length));
}

std::size_t pieces(std::size_t bytes, std::size_t length) { return (bytes + length - 1) / length; }

std::size_t shard_length(Bytes whole, int owners) {
  return pieces(whole.size(), static_cast<std::size_t>(owners) * granule) * granule;
}

void copy(Bytes to, const std::byte* from) {
  if (!to.empty() && to.data() != from) std::memcpy(to.data(), from, to.size());
}

void exchange(const GroupCall& call, PeerStreams& streams) {
  Batch all(streams);
  for_each_peer(streams, [&](int peer) { all.receive(peer, incoming(call, peer)); });
  for_each_peer(streams, [&](int peer) { all.send(peer, outgoing(call, peer)); });
  copy(incoming(call, streams.rank()), outgoing(call, streams.rank()).data());
  all.wait();
}

/// The root sends each byte once, and the others pass their shards on.
void relay(const GroupCall& call, PeerStreams& streams) {
  const int rank = streams.rank();
  const Bytes whole = rank == call.root ? call.inputs[0] : call.outputs[0];
  const std::size_t length = shard_length(whole, streams.size() - 1);
  const auto shard = [&](int owner) {
    return piece(whole, length, static_cast<std::size_t>(owner > call.root ? owner - 1 : owner));
  };
  Batch rest(streams);
  if (rank == call.root) {
    for_each_peer(streams, [&](int peer) { rest.send(peer, shard(peer)); });
    return rest.wait();
  }
  for_each_peer(streams, [&](int peer) {
    if (peer != call.root) rest.receive(peer, shard(peer));
  });
  std::vector<Batch> arrivals;
  for (std::size_t i = 0; i < pieces(shard(rank).size(), relay_chunk); ++i) {
    arrivals.emplace_back(streams).receive(call.root, piece(shard(rank), relay_chunk, i));
  }
  for (std::size_t i = 0; i < arrivals.size(); ++i) {
    arrivals[i].wait();
    for_each_peer(streams, [&](int peer) {
      if (peer != call.root) rest.send(peer, piece(shard(rank), relay_chunk, i));
    });
  }
  rest.wait();
}

/// While one chunk of this rank's shard is combined, the next ones and the results are on the way.
class Reduction {
 public:
  Reduction(const GroupCall& call, PeerStreams& streams)
      : call_(call),
        streams_(streams),
        rank_(streams.rank()),
        folds_(call.kind == CollectiveKind::all_reduce && streams.is_shm_pair()),
        parts_(static_cast<std::size_t>(streams.size())),
        shard_bytes_(scatters() ? call.outputs[0].size()
                                : shard_length(call.inputs[0], streams.size())),
        chunk_bytes_(streams.is_shm_pair()
                         ? shm_pair_chunk
                         : std::max(smallest_chunk, reduction_bytes / reduction_depth /
                                                        parts_.size() / granule * granule)),
        place_bytes_(std::min(chunk_bytes_, shard_bytes_)),
        scratch_(folds_ ? Bytes()
                        : streams.scratch(reduction_depth * parts_.size() * place_bytes_)) {
    for (std::size_t i = 0; i < reduction_depth; ++i)
      rounds_.push_back({Batch(streams), Batch(streams)});
  }

  void run() {
    for (std::size_t chunk = 0; chunk < reduction_depth; ++chunk) exchange_parts(chunk);
    for (std::size_t chunk = 0; chunk < pieces(shard_bytes_, chunk_bytes_); ++chunk) {
      Round& round = rounds_[chunk % reduction_depth];
      round.parts.wait();
      round.results.wait();
      exchange_results(chunk, folds_ ? part(rank_, chunk) : combine(chunk));
      exchange_parts(chunk + reduction_depth);
    }
    for (Round& round : rounds_) round.results.wait();
  }

 private:
  struct Round {
    Batch parts;
    Batch results;
  };

  [[nodiscard]] bool scatters() const { return call_.kind == CollectiveKind::reduce_scatter; }
  [[nodiscard]] bool gets_results(int rank) const {
    return call_.kind == CollectiveKind::all_reduce || (!scatters() && rank == call_.root);
  }
  /// This rank's part of a chunk of the owner's shard.
  [[nodiscard]] Bytes part(int owner, std::size_t chunk) const {
    const auto index = static_cast<std::size_t>(owner);
    return piece(scatters() ? call_.inputs[index] : piece(call_.inputs[0], shard_bytes_, index),
                 chunk_bytes_, chunk);
  }
  /// Where that rank's part of a chunk of this rank's shard lands.
  [[nodiscard]] Bytes place(int rank, std::size_t chunk) const {
    const std::size_t index =
        chunk % reduction_depth * parts_.size() + static_cast<std::size_t>(rank);
    return piece(scratch_, place_bytes_, index).first(part(rank_, chunk).size());
  }

  void exchange_parts(std::size_t chunk) {
    Batch& batch = rounds_[chunk % reduction_depth].parts;
    for_each_peer(streams_, [&](int peer) {
      if (folds_) {
        batch.receive(peer, part(rank_, chunk), Fold(call_.reducer, rank_));
      } else {
        batch.receive(peer, place(peer, chunk));
      }
      batch.send(peer, part(peer, chunk));
    });
  }

  Bytes combine(std::size_t chunk) {
    for (int rank = 0; rank < streams_.size(); ++rank) {
      parts_[static_cast<std::size_t>(rank)] =
          (rank == rank_ ? part(rank, chunk) : place(rank, chunk)).data();
    }
    Bytes result = gets_results(rank_) ? part(rank_, chunk) : place(rank_, chunk);
    if (scatters()) result = piece(call_.outputs[0], chunk_bytes_, chunk);
    call_.reducer.combine(result.data(), parts_, result.size() / call_.reducer.element_bytes,
                          streams_.size());
    return result;
  }

  void exchange_results(std::size_t chunk, Bytes result) {
    Batch& batch = rounds_[chunk % reduction_depth].results;
    for_each_peer(streams_, [&](int peer) {
      if (gets_results(rank_)) batch.receive(peer, part(peer, chunk));
      if (gets_results(peer)) batch.send(peer, result);
    });
  }

  const GroupCall& call_;
  PeerStreams& streams_;
  const int rank_;
  /// The other rank's parts are combined where they lie in the link.
  const bool folds_;
  std::vector<const std::byte*> parts_;
  const std::size_t shard_bytes_;
  const std::size_t chunk_bytes_;
  const std::size_t place_bytes_;
  const Bytes scratch_;
  std::vector<Round> rounds_;
};

}  // namespace

void run_over_links(const GroupCall& call, PeerStreams& streams) {
  if (reduces(call.kind)) return Reduction(call, streams).run();
  if (call.kind == CollectiveKind::broadcast && streams.size() > 2) return relay(call, streams);
  exchange(call, streams);
}

void complete_from(const GroupCall& call, std::span<const std::byte* const> payloads) {
  const int size = static_cast<int>(payloads.size());
  if (!reduces(call.kind)) {
    for (int rank = 0; rank < size; ++rank) {
      copy(incoming(call, rank), payloads[static_cast<std::size_t>(rank)]);
    }
  } else if (!call.outputs.empty()) {
    const Bytes result = call.outputs[0];
    call.reducer.combine(result.data(), payloads, result.size() / call.reducer.element_bytes, size);
  }
}

}  // namespace manyworld::detail

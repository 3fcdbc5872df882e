// What a run counts, to show that each kind of fault and each rare path really occurs.
#pragma once

#include <array>
#include <cstdint>
#include <string_view>

namespace manyworld::detail::sim {

enum class Seen {
  crash,
  power_cut,
  host_lost,
  leave,
  restart,
  pause,
  pause_of_all,
  partition,
  one_way_partition,
  half_open_link,
  reset,
  rival,
  eviction,
  stalled_transfer,
  cancelled_send,
  withdrawn_offer,
  cancelled_receive,
  dropped_receive,
  discard,
  mismatch,
  cancelled_collective,

  session,
  lost_by_eof,
  lost_by_silence,
  lost_by_stall,
  fenced,
  superseded,
  late_watchdog,
  dial_timeout,
  rank_taken,
  replaced,
  evicted,
  epoch,
  formed_after_a_leave,
  delivery,
  delivery_without_host,
  delivery_of_leftover,
  delivery_by_want,
  waited_for_turn,
  cut_in_transfer,
  cut_behind_gap,
  collective,
  collective_after_a_leave,
  failed_collective,
  regroup,
};

struct Count {
  Seen seen;
  std::string_view name;
};

inline constexpr std::array counts{
    Count{Seen::crash, "crashes"},
    Count{Seen::power_cut, "power cuts"},
    Count{Seen::host_lost, "crashes and power cuts of the host"},
    Count{Seen::leave, "leaves"},
    Count{Seen::restart, "restarts"},
    Count{Seen::pause, "pauses of one process"},
    Count{Seen::pause_of_all, "pauses of all at once"},
    Count{Seen::partition, "partitions"},
    Count{Seen::one_way_partition, "one-way partitions"},
    Count{Seen::half_open_link, "half-open links"},
    Count{Seen::reset, "connections reset"},
    Count{Seen::rival, "rival claimants"},
    Count{Seen::eviction, "evictions"},
    Count{Seen::stalled_transfer, "stalled transfers"},
    Count{Seen::cancelled_send, "cancelled sends"},
    Count{Seen::withdrawn_offer, "withdrawn offers"},
    Count{Seen::cancelled_receive, "cancelled receives"},
    Count{Seen::dropped_receive, "messages put back"},
    Count{Seen::discard, "messages discarded"},
    Count{Seen::mismatch, "collective calls that differ"},
    Count{Seen::cancelled_collective, "cancels and timeouts of collectives"},
    Count{Seen::session, "sessions"},
    Count{Seen::lost_by_eof, "sessions ended by a closed connection"},
    Count{Seen::lost_by_silence, "sessions ended by silence"},
    Count{Seen::lost_by_stall, "sessions ended by a stall"},
    Count{Seen::fenced, "sessions ended by a roster"},
    Count{Seen::superseded, "sessions ended by a new connection"},
    Count{Seen::late_watchdog, "watchdogs that were a whole timeout late"},
    Count{Seen::dial_timeout, "dials that timed out"},
    Count{Seen::rank_taken, "refusals with rank_taken"},
    Count{Seen::replaced, "worlds closed with replaced"},
    Count{Seen::evicted, "worlds closed with evicted"},
    Count{Seen::epoch, "complete rosters"},
    Count{Seen::formed_after_a_leave, "worlds formed with a member already gone"},
    Count{Seen::delivery, "messages delivered"},
    Count{Seen::delivery_without_host, "  between members with no host"},
    Count{Seen::delivery_of_leftover, "  left by an ended session"},
    Count{Seen::delivery_by_want, "  past a full window"},
    Count{Seen::waited_for_turn, "whole messages that waited for their turn"},
    Count{Seen::cut_in_transfer, "messages lost unfinished"},
    Count{Seen::cut_behind_gap, "whole messages dropped behind a gap"},
    Count{Seen::collective, "collective calls that succeeded"},
    Count{Seen::collective_after_a_leave, "  with a rank already gone"},
    Count{Seen::failed_collective, "collective calls that failed"},
    Count{Seen::regroup, "regroups"},
};

class Coverage {
 public:
  std::uint64_t& operator[](Seen seen) { return times_.at(static_cast<std::size_t>(seen)); }

 private:
  std::array<std::uint64_t, counts.size()> times_{};
};

}  // namespace manyworld::detail::sim

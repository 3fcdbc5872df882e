// The data that the parts of one SessionCore share.
#include "protocol/session_state.hpp"

namespace manyworld::detail {

Error SessionState::unmatched_error(Errc why, std::string_view what, std::optional<Tag> tag) const {
  const std::string request = cat("the ", what, " rank ", rank, tag ? cat(" with tag ", *tag) : "");
  if (why == Errc::cancelled) return error(why, request, " was cancelled");
  return error(
      why, request, " timed out",
      phase == Phase::waiting ? ": that rank has not connected yet, and status() says why" : "");
}

void SessionState::fail(Request& request, Error failure) {
  request.error = std::make_unique<Error>(std::move(failure));
  request.finished = true;
  effects.finished.push(request);
}

void SessionState::fail_with_loss(Request& request) {
  request.failed_with_loss = true;
  fail(request, *loss);
}

void SessionState::request_end(Error reason) {
  if (!end_request) end_request = std::move(reason);
}

void SessionState::request_end_for_gap(const Error& failure) {
  request_end(
      error(Errc::peer_lost,
            "the session was ended so that no gap goes unseen, since a detached send failed: ",
            failure.cause));
}

Error too_large_for_peer(const SessionOptions& options, int rank, const MessageSize& size,
                         const MessageSize& peer_limits) {
  return {.code = Errc::too_large,
          .world = options.world,
          .rank = rank,
          .cause = cat("cannot send to rank ", rank, ": ",
                       describe_excess(size, peer_limits, "that rank's"))};
}

}  // namespace manyworld::detail

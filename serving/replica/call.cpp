// The calls of Call, which pass on to its Server.
#include "replica/server.hpp"

namespace manyworld {

using serving::Progress;

serving::OpenCall::~OpenCall() {
  try {
    server->report(
        job,
        Progress::failure(Progress::Kind::failed, "the handler dropped its Call with no answer"),
        {});
  } catch (const std::bad_alloc&) {
    server->report(job, {Progress::Kind::failed}, {});
  }
}

void Call::reply(Message output, Stream stream) const {
  call_->server->report(call_->job, {Progress::Kind::answer, std::move(output)}, stream);
}

void Call::yield(Message output, Stream stream) const {
  call_->server->report(call_->job, {Progress::Kind::output, std::move(output)}, stream);
}

void Call::finish() const { call_->server->report(call_->job, {Progress::Kind::finished}, {}); }

void Call::fail(const Error& error) const {
  call_->server->report(call_->job, Progress::of(error), {});
}

Work<void> Call::wait_for_reader() const { return call_->server->wait_for_reader(*call_->job); }
Work<void> Call::wait_cancelled() const { return call_->server->wait_cancelled(*call_->job); }

}  // namespace manyworld

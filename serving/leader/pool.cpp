// The calls of Pool, Conversation and Generation, which pass on to their Leader.
#include "http_endpoint.hpp"
#include "leader/leader.hpp"
#include "metrics.hpp"
#include "options.hpp"

namespace manyworld {
namespace {

using Goal = serving::Leader::Goal;

std::string metrics_of(serving::Leader& leader) {
  return serving::metrics_page(leader.status(), leader.manager().status());
}

Error moved_error() {
  return {.code = Errc::invalid_argument, .cause = "this object has been moved from"};
}

template <class T>
Work<T> failed_work(Error error) {
  Promise<T> promise;
  promise.set(std::move(error));
  return promise.work();
}

}  // namespace

Pool::Pool(PoolOptions options) {
  const std::string http = options.http;
  leader_ = std::make_shared<serving::Leader>(serving::checked(std::move(options)));
  if (!http.empty()) {
    http_ = std::make_shared<serving::HttpEndpoint>(
        http, serving::HttpEndpoint::Pages{[leader = leader_] { return metrics_of(*leader); },
                                           [leader = leader_] { return leader->not_ready(); }});
  }
  leader_->start();
}

Pool::~Pool() {
  static_cast<void>(leader_->close({}, /*log_error=*/true));
  if (http_) http_->close();
}

Work<Message> Pool::submit(Message request, const RequestOptions& options) {
  return leader_->submit(std::move(request), options);
}

Generation Pool::generate(Message request, const RequestOptions& options,
                          const GenerationLimits& limits) {
  return {leader_, leader_->generate(std::move(request), options, limits)};
}

Conversation Pool::conversation(ConversationOptions options) {
  return {leader_, leader_->open_conversation(std::move(options))};
}

Work<void> Pool::wait_ready(const WaitOptions& options) {
  return leader_->wait_for_goal(Goal::ready, options);
}

Work<void> Pool::wait_ready(std::string_view model, const WaitOptions& options) {
  return leader_->wait_for_goal(Goal::ready, options, std::string(model));
}

Work<void> Pool::wait_for_room(const WaitOptions& options) {
  return leader_->wait_for_goal(Goal::room, options);
}

Work<void> Pool::drain(const WaitOptions& options) {
  return leader_->wait_for_goal(Goal::drained, options);
}

PoolStatus Pool::status() const { return leader_->status(); }
std::string Pool::metrics() const { return metrics_of(*leader_); }
const std::string& Pool::address() const noexcept { return leader_->address(); }
std::string Pool::http_address() const { return http_ ? http_->address() : ""; }
WorldManager& Pool::manager() const noexcept { return leader_->manager(); }

Work<void> Pool::begin_close(std::optional<Duration> timeout) {
  return leader_->begin_close(timeout);
}

Result<void> Pool::close(std::optional<Duration> timeout) noexcept {
  // Copies, since a callback that this waits for may destroy the pool.
  const std::shared_ptr<serving::HttpEndpoint> http = http_;
  Result<void> result = std::shared_ptr(leader_)->close(timeout, /*log_error=*/false);
  if (http) http->close();
  return result;
}

Conversation& Conversation::operator=(Conversation other) noexcept {
  std::swap(leader_, other.leader_);
  std::swap(id_, other.id_);
  return *this;
}

Conversation::~Conversation() { close(); }

Work<Message> Conversation::submit(Message step, const RequestOptions& options) {
  if (!leader_) return failed_work<Message>(moved_error());
  return leader_->submit(std::move(step), options, id_);
}

void Conversation::close() noexcept {
  if (leader_) leader_->close_conversation(id_);
}

Generation& Generation::operator=(Generation other) noexcept {
  std::swap(leader_, other.leader_);
  std::swap(outputs_, other.outputs_);
  return *this;
}

Generation::~Generation() { cancel(); }

Result<std::optional<Message>> Generation::next() {
  for (;;) {
    if (auto output = try_next()) return std::move(*output);
    if (Result<void> waited = wait_next().wait(); !waited) return std::move(waited).error();
  }
}

std::optional<Result<std::optional<Message>>> Generation::try_next() {
  if (!leader_) return moved_error();
  return leader_->take_output(*outputs_);
}

Work<void> Generation::wait_next() {
  return leader_ ? leader_->wait_for_output(outputs_) : failed_work<void>(moved_error());
}

void Generation::cancel() noexcept {
  if (leader_) leader_->cancel_generation(*outputs_);
}

}  // namespace manyworld

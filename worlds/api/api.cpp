// The API's handles. Each call checks the handle and passes on.
#include <new>

#include "core/access.hpp"
#include "core/text.hpp"
#include "manyworld/disconnect.hpp"
#include "manyworld/manyworld.hpp"
#include "worlds/manager/manager.hpp"
#include "worlds/runtime/inbox.hpp"

namespace manyworld {
namespace {

using detail::Access;
using detail::CollectiveKind;
using detail::failed_work;
using detail::RecvOp;
using detail::Session;
using detail::WorldImpl;
using Buffers = std::optional<std::span<const Tensor>>;

const std::string& no_text() {
  static const auto* const text = new std::string;
  return *text;
}

bool usable(const std::shared_ptr<Session>& session) noexcept {
  return session && !session->context().origin.inherited();
}
bool usable(const std::shared_ptr<WorldImpl>& world) noexcept {
  return world && !world->inherited();
}

/// Why `usable` is false.
Error unusable(const std::shared_ptr<Session>& session) {
  if (session) return detail::forked_error(session->context().name());
  return {.code = Errc::invalid_argument, .cause = "this Peer is empty"};
}
Error unusable(const std::shared_ptr<WorldImpl>& world) {
  if (world) return detail::forked_error(world->name());
  return {.code = Errc::invalid_argument, .cause = "this World is empty"};
}

std::span<const Tensor> only(const Tensor& tensor) { return {&tensor, 1}; }

Work<void> start_collective(const std::shared_ptr<WorldImpl>& world,
                            const detail::CollectiveRequest& request,
                            const CollectiveOptions& options) {
  if (!usable(world)) return failed_work<void>(unusable(world));
  return world->start_collective(request, options);
}

Work<Message> receive(const std::shared_ptr<Session>& session, const Buffers& buffers,
                      const RecvOptions& options) {
  if (!usable(session)) return failed_work<Message>(unusable(session));
  return session->receive(
      std::make_unique<RecvOp>(session->context(), session->rank(), buffers, options));
}

}  // namespace

Work<void> Peer::send(const TensorList& tensors) const { return send(tensors, {}); }

Work<void> Peer::send(const TensorList& tensors, const SendOptions& options) const {
  if (!usable(session_)) return failed_work<void>(unusable(session_));
  return session_->send(tensors.span(), options);
}

Work<Message> Peer::recv() const { return recv({}); }
Work<Message> Peer::recv(const RecvOptions& options) const {
  return receive(session_, {}, options);
}
Work<Message> Peer::recv_into(const TensorList& buffers) const { return recv_into(buffers, {}); }

Work<Message> Peer::recv_into(const TensorList& buffers, const RecvOptions& options) const {
  return receive(session_, buffers.span(), options);
}

std::size_t Peer::discard(Tag tag) const { return usable(session_) ? session_->discard(tag) : 0; }

Result<void> Peer::evict(std::string_view reason) const {
  if (!usable(session_)) return unusable(session_);
  session_->evict(reason);
  return {};
}

void disconnect(const Peer& peer, std::string_view reason) {
  if (usable(Access::session(peer))) Access::session(peer)->end_as_lost(detail::printable(reason));
}

int Peer::rank() const noexcept { return session_ ? session_->rank() : -1; }
int Peer::pid() const noexcept { return session_ ? session_->identity().pid : 0; }
bool Peer::connected() const noexcept { return usable(session_) && session_->live(); }

const std::string& Peer::world_name() const noexcept {
  return session_ ? session_->context().name() : no_text();
}

std::uint64_t Peer::incarnation() const noexcept {
  return session_ ? session_->identity().incarnation : 0;
}

Work<void> World::wait_ready(const WaitOptions& options) const {
  return usable(impl_) ? impl_->wait_ready(options) : failed_work<void>(unusable(impl_));
}

Work<void> World::wait_connected(int rank, const WaitOptions& options) const {
  return usable(impl_) ? impl_->wait_connected(rank, options) : failed_work<void>(unusable(impl_));
}

Work<void> World::send(const TensorList& tensors, int dst, const SendOptions& options) const {
  if (!usable(impl_)) return failed_work<void>(unusable(impl_));
  return impl_->send(tensors.span(), dst, options);
}

Work<Message> World::recv(int src, const RecvOptions& options) const {
  if (!usable(impl_)) return failed_work<Message>(unusable(impl_));
  return impl_->receive({}, src, options);
}

Work<Message> World::recv_into(const TensorList& buffers, int src,
                               const RecvOptions& options) const {
  if (!usable(impl_)) return failed_work<Message>(unusable(impl_));
  return impl_->receive(buffers.span(), src, options);
}

std::size_t World::discard(int src, Tag tag) const {
  return usable(impl_) ? impl_->discard(src, tag) : 0;
}

Peer World::peer(int rank) const { return usable(impl_) ? impl_->peer(rank) : Peer(); }

Result<void> World::evict(int rank, std::string_view reason) const {
  if (!usable(impl_)) return unusable(impl_);
  return impl_->evict(rank, reason);
}

Work<void> World::barrier(const CollectiveOptions& options) const {
  return start_collective(impl_, {CollectiveKind::barrier}, options);
}

Work<void> World::broadcast(const Tensor& tensor, int root,
                            const CollectiveOptions& options) const {
  return start_collective(impl_, {CollectiveKind::broadcast, only(tensor), only(tensor), root},
                          options);
}

Work<void> World::reduce(const Tensor& tensor, int root, ReduceOp op,
                         const CollectiveOptions& options) const {
  return start_collective(impl_, {CollectiveKind::reduce, only(tensor), only(tensor), root, op},
                          options);
}

Work<void> World::all_reduce(const Tensor& tensor, ReduceOp op,
                             const CollectiveOptions& options) const {
  return start_collective(impl_, {CollectiveKind::all_reduce, only(tensor), only(tensor), 0, op},
                          options);
}

Work<void> World::gather(const Tensor& input, const TensorList& outputs, int root,
                         const CollectiveOptions& options) const {
  return start_collective(impl_, {CollectiveKind::gather, only(input), outputs.span(), root},
                          options);
}

Work<void> World::all_gather(const Tensor& input, const TensorList& outputs,
                             const CollectiveOptions& options) const {
  return start_collective(impl_, {CollectiveKind::all_gather, only(input), outputs.span()},
                          options);
}

Work<void> World::scatter(const TensorList& inputs, const Tensor& output, int root,
                          const CollectiveOptions& options) const {
  return start_collective(impl_, {CollectiveKind::scatter, inputs.span(), only(output), root},
                          options);
}

Work<void> World::reduce_scatter(const TensorList& inputs, const Tensor& output, ReduceOp op,
                                 const CollectiveOptions& options) const {
  return start_collective(
      impl_, {CollectiveKind::reduce_scatter, inputs.span(), only(output), 0, op}, options);
}

Work<void> World::all_to_all(const TensorList& inputs, const TensorList& outputs,
                             const CollectiveOptions& options) const {
  return start_collective(impl_, {CollectiveKind::all_to_all, inputs.span(), outputs.span()},
                          options);
}

Work<void> World::regroup(const WaitOptions& options) const {
  return usable(impl_) ? impl_->regroup(options) : failed_work<void>(unusable(impl_));
}

Work<World> World::shrink(const ShrinkOptions& options) const {
  return usable(impl_) ? impl_->shrink(options) : failed_work<World>(unusable(impl_));
}

std::vector<int> World::parent_ranks() const {
  return usable(impl_) ? impl_->parent_ranks() : std::vector<int>();
}

Work<void> World::leave(const LeaveOptions& options) const {
  if (!usable(impl_)) return failed_work<void>(unusable(impl_));
  if (!options.timeout) return impl_->leave({});
  return impl_->leave(detail::deadline_after(options.timeout));
}

WorldStatus World::status() const {
  if (usable(impl_)) return impl_->status();
  const Error error = unusable(impl_);
  return {.name = name(), .rank = rank(), .size = size(), .reason = error.cause, .closed = error};
}

const std::string& World::name() const noexcept { return impl_ ? impl_->name() : no_text(); }
int World::rank() const noexcept { return impl_ ? impl_->rank() : -1; }
int World::size() const noexcept { return impl_ ? impl_->size() : 0; }
const std::string& World::address() const noexcept { return impl_ ? impl_->address() : no_text(); }

Work<Message> Inbox::recv_any(const WaitOptions& options) const {
  if (impl_) return impl_->recv_any(options);
  return failed_work<Message>({.code = Errc::invalid_argument, .cause = "this Inbox is empty"});
}

void Inbox::close() const {
  if (impl_) impl_->close();
}

const std::string& Acceptor::address() const noexcept {
  return impl_ ? impl_->address() : no_text();
}

void Acceptor::close() const {
  if (impl_) impl_->close();
}

Duration transfer_timeout_of(const WorldOptions& options) {
  const WorldOptions timeouts{
      .size = 1, .timeout = options.timeout, .transfer_timeout = options.transfer_timeout};
  return detail::check_options(timeouts).transfer_timeout;
}

void WorldManager::log(LogLevel level, std::string_view line) const {
  if (!impl_->inherited()) impl_->write_log(level, line);
}

WorldManager::WorldManager() : WorldManager(ManagerOptions{}) {}

WorldManager::WorldManager(ManagerOptions options)
    : impl_(detail::ManagerImpl::start(std::move(options))) {}

WorldManager::~WorldManager() {
  if (!impl_->inherited()) {
    impl_->close_and_log();
    return;
  }
  // A child must not run the destructors of what its parent's threads were using.
  static_cast<void>(new (std::nothrow) std::shared_ptr(impl_));
}

World WorldManager::join(const WorldOptions& options) {
  return Access::handle<World>(impl_->join(options));
}

Acceptor WorldManager::accept(const AcceptOptions& options) {
  return Access::handle<Acceptor>(impl_->accept(options));
}

World WorldManager::find(std::string_view name) const {
  return Access::handle<World>(impl_->find(name));
}

Work<Message> WorldManager::recv_any(const WaitOptions& options) {
  return impl_->recv_any(options);
}

Inbox WorldManager::inbox() const { return impl_->default_inbox(); }
Inbox WorldManager::make_inbox() { return Access::handle<Inbox>(impl_->make_inbox()); }
ManagerStatus WorldManager::status() const { return impl_->status(); }
void WorldManager::set_not_ready(std::string reason) { impl_->set_not_ready(std::move(reason)); }

Result<void> WorldManager::close(std::optional<Duration> timeout,
                                 const std::function<bool()>& interrupted) noexcept {
  // A copy, since a callback that this waits for may destroy the manager.
  const std::shared_ptr<detail::ManagerImpl> impl = impl_;
  return impl->inherited() ? Result<void>() : impl->close(timeout, interrupted);
}

}  // namespace manyworld

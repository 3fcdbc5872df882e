// Looks up host names and listings off the control thread, and starts connections to the records.
#include "link/resolver.hpp"

#include <netdb.h>

#include <algorithm>
#include <cerrno>

#include "core/text.hpp"

namespace manyworld::detail {
namespace {

std::vector<Endpoint> without_look_up(const std::string& host) {
  if (const auto endpoint = Endpoint::numeric(host, 0)) return {*endpoint};
  // Both families, whatever /etc/hosts lists, as RFC 6761 allows.
  if (lowercase(host) != "localhost") return {};
  return {*Endpoint::numeric("127.0.0.1", 0), *Endpoint::numeric("::1", 0)};
}

Resolution answer_to(const std::function<Resolution()>& question) {
  try {
    return question();
  } catch (const std::bad_alloc&) {
    return {{}, "out of memory"};
  }
}

}  // namespace

Resolution resolve(const std::string& host) {
  Resolution result{without_look_up(host), {}};
  if (!result.endpoints.empty()) return result;

  addrinfo hints{};
  hints.ai_socktype = SOCK_STREAM;
  addrinfo* records = nullptr;
  if (const int code = getaddrinfo(host.c_str(), nullptr, &hints, &records); code != 0) {
    result.failure = cat("cannot resolve ", host, ": ",
                         code == EAI_SYSTEM ? errno_text(errno) : lowercase(gai_strerror(code)));
    return result;
  }
  const std::unique_ptr<addrinfo, void (*)(addrinfo*)> owner(records, freeaddrinfo);
  for (const addrinfo* record = records; record != nullptr; record = record->ai_next) {
    const Endpoint endpoint(record->ai_addr, record->ai_addrlen);
    if (std::ranges::count(result.endpoints, endpoint) == 0) result.endpoints.push_back(endpoint);
  }
  return result;
}

Fd start_connecting(const Endpoint& target) {
  Fd fd = Fd::open(
      [&] { return socket(target.family(), SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0); });
  if (!fd) return fd;
  // The port that the kernel picks for this end may be one that a host is about to listen on.
  const int on = 1;
  setsockopt(fd.get(), SOL_SOCKET, SO_REUSEADDR, &on, sizeof on);
  if (connect(fd.get(), target.data(), target.size()) == 0 || errno == EINPROGRESS) return fd;
  return {};
}

int connect_error(const Fd& socket) {
  int error = 0;
  socklen_t size = sizeof error;
  getsockopt(socket.get(), SOL_SOCKET, SO_ERROR, &error, &size);
  // With nobody listening, TCP can connect a socket to itself.
  const bool looped =
      error == 0 && Endpoint::local_of(socket.get()) == Endpoint::remote_of(socket.get());
  return looped ? ECONNREFUSED : error;
}

void Resolver::look_up(const std::string& host, const std::shared_ptr<Reply>& reply) {
  run(
      host, [host] { return resolve(host); }, reply, without_look_up(host).empty());
}

void Resolver::run(const std::string& key, std::function<Resolution()> question,
                   const std::shared_ptr<Reply>& reply, bool blocks) {
  const auto [entry, first] = waiting_.try_emplace(key);
  auto& waiters = entry->second;
  // Only now and then, since thousands of worlds can ask at once.
  if (waiters.size() == waiters.capacity()) {
    std::erase_if(waiters, [](const auto& waiter) { return waiter.expired(); });
    waiters.reserve(2 * waiters.size());
  }
  waiters.push_back(reply);
  if (!first) return;

  try {
    Job job = [weak = weak_from_this(), loop = loop_, key, question = std::move(question)] {
      loop->post([weak, key, resolution = answer_to(question)] {
        if (const auto self = weak.lock()) self->answer(key, resolution);
      });
    };
    blocks ? run_on_worker(std::move(job)) : job();
  } catch (...) {
    // Or all who ask later would wait for an answer that nobody is getting.
    waiting_.erase(entry);
    throw;
  }
}

void Resolver::answer(const std::string& key, const Resolution& resolution) {
  const auto entry = waiting_.extract(key);
  for (const auto& waiter : entry.mapped()) {
    if (const auto reply = waiter.lock()) (*reply)(resolution);
  }
}

}  // namespace manyworld::detail

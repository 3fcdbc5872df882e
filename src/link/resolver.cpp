// Looks up host names off the control thread.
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

void Resolver::look_up(const std::string& host, const std::shared_ptr<Reply>& reply) {
  const auto [entry, first] = waiting_.try_emplace(host);
  std::erase_if(entry->second, [](const auto& waiter) { return waiter.expired(); });
  entry->second.push_back(reply);
  if (!first) return;

  Job job = [weak = weak_from_this(), loop = loop_, host] {
    loop->post([weak, host, resolution = resolve(host)] {
      if (const auto self = weak.lock()) self->answer(host, resolution);
    });
  };
  if (without_look_up(host).empty()) {
    run_on_worker(std::move(job));
  } else {
    job();
  }
}

void Resolver::answer(const std::string& host, const Resolution& resolution) {
  const auto entry = waiting_.extract(host);
  for (const auto& waiter : entry.mapped()) {
    if (const auto reply = waiter.lock()) (*reply)(resolution);
  }
}

}  // namespace manyworld::detail

// DistantWindow: extends the window of a distant sender, and takes the extension back.
#include "protocol/distant_window.hpp"

#include <algorithm>

namespace manyworld::detail {

void DistantWindow::on_attached() {
  if (!state_.routes.distant) return;
  state_.frames.queue(FrameType::distant, std::uint64_t{state_.options.window});
  sizer_.start(state_.options.max_window_extension);
  matcher_.waiting().for_each(
      [&](const Receive& receive) { expect(static_cast<const ReceiveRequest&>(receive)); });
}

bool DistantWindow::expect(const ReceiveRequest& request) noexcept {
  if (state_.routes.host != state_.routes.link) return false;
  if (!request.into) sizer_.expect_any();
  std::size_t bytes = 0;
  for (const Tensor& buffer : request.message.tensors) bytes += buffer.nbytes();
  if (bytes > state_.options.inline_limit) sizer_.expect(bytes);
  return sizer_.has_wish();
}

void DistantWindow::on_offered(std::size_t bytes) noexcept {
  // It would have been pushed if there had been credit left.
  if (bytes <= extension()) on_starved();
}

void DistantWindow::on_starved() noexcept {
  const std::size_t window = state_.options.window + extension();
  if (matcher_.queued_cost() < window / 2) sizer_.on_starved(matcher_.spent(), window);
}

bool DistantWindow::allows_push(std::size_t cost) const noexcept {
  return state_.routes.distant &&
         matcher_.credit() >= static_cast<std::int64_t>(state_.options.window + cost);
}

std::size_t DistantWindow::take_wish(std::size_t prefetched) noexcept {
  const std::size_t limit = state_.options.prefetch_limit;
  const std::size_t wish = std::min(sizer_.take_wish(), limit - std::min(limit, prefetched));
  return wish > extension() ? wish : 0;
}

void DistantWindow::resize(std::size_t extension) {
  const std::size_t base = state_.options.window;
  if (extension < sizer_.extension()) {
    state_.frames.queue(FrameType::reclaim, std::uint64_t{base + extension});
  }
  sizer_.on_resized(extension);
  matcher_.resize_window(base, extension);
}

std::size_t DistantWindow::in_use() const noexcept {
  if (state_.phase == SessionState::Phase::ended) return matcher_.queued_cost();
  const std::int64_t beyond_base = static_cast<std::int64_t>(matcher_.queued_cost()) +
                                   matcher_.credit() -
                                   static_cast<std::int64_t>(state_.options.window);
  return std::max(extension(), static_cast<std::size_t>(std::max<std::int64_t>(beyond_base, 0)));
}

}  // namespace manyworld::detail

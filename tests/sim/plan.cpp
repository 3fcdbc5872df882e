// What a seed fixes for its whole schedule.
#include "plan.hpp"

namespace manyworld::detail::sim {

Plan::Plan(Random& random)
    : worlds(random.among({1, 1, 1, 1, 2, 2, 2, max_worlds})),
      timeout(random.among<Duration>({150ms, 200ms, 400ms})),
      transfer_timeout(std::max<Duration>(200ms, timeout * random.between(1, 4) / 2)),
      window(random.among<std::size_t>({4096, 4096, 8192})),
      inline_limit(random.among<std::size_t>({64, 1024, 1024, 4096, 32768})),
      prefetch_limit(random.among<std::size_t>({1, 6000, 65536})),
      memory_limit(random.among<std::size_t>({0, 8000, 50000, 1U << 29U, 1U << 29U})),
      max_pending(random.one_in(8) ? std::optional<std::size_t>(4) : std::nullopt),
      world_allocator(random.one_in(5)),
      shared_memory(random.one_in(2)),
      distant(!shared_memory && !random.one_in(3)),
      short_cuts(random.one_in(2)),
      partial_io(random.one_in(2)),
      link_capacity(random.among<std::size_t>({2048, 24576, 1U << 20U})),
      channels(random.one_in(4)),
      faulty_channels(random.one_in(2)),
      max_worker_delay(random.among<Duration>({100us, 2ms, 20ms})),
      tags(random.between(1, max_tags)),
      mixed_layouts(!random.one_in(3)),
      receives_into(random.among({1, 1, 2, 2, 4})),
      inbox(random.one_in(worlds == 1 ? 3 : 2)),
      gpu_tensors(random.one_in(5)),
      receive_allocators(random.one_in(3)),
      timeouts(random.one_in(2)),
      drops_sends(random.one_in(2)),
      drops_receives(random.one_in(2)),
      discards(random.one_in(4)),
      polls(random.one_in(2)),
      second_thread(random.one_in(2)),
      sending_steps(random.among({3, 4, 4, 7})),
      streams(random.one_in(4)),
      collectives(random.one_in(3)),
      regroups_at_once(random.one_in(2)),
      short_collective_timeouts(random.one_in(3)) {
  sizes = {random.among({2, 2, 2, 2, 2, 2, 3, 3, 3, 3, 3, 4}), 2, 2};
  if (worlds == 1 && random.one_in(32)) sizes[0] = max_ranks;
  for (Layout& layout : usual_layouts) layout = random_layout(random);
}

Layout Plan::random_layout(Random& random) const {
  const Layout layout = random.among<Layout>({{1, {4}},
                                              {1, {100}},
                                              {1, {100}},
                                              {1, {1000}},
                                              {1, {1000}},
                                              {1, {3000}},
                                              {1, {5000}},
                                              {3, {40, 0, 1500}},
                                              {0, {}},
                                              {1, {bulk_payload_bytes}}});
  // Over a narrow link it would take so long that other transfers would count as stalled.
  return layout.bytes() > 4 * link_capacity ? Layout{1, {5000}} : layout;
}

}  // namespace manyworld::detail::sim

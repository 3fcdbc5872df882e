// TagList against plain searches, and the cost of matching many tags.
#include <gtest/gtest.h>

#include <algorithm>
#include <compare>
#include <random>
#include <vector>

#include "protocol/tag_list.hpp"

namespace manyworld::detail {
namespace {

/// A tag that counts how often it is compared.
struct CountedTag {
  static inline std::size_t comparisons = 0;
  unsigned value = 0;

  friend bool operator==(CountedTag a, CountedTag b) { return std::is_eq(a <=> b); }
  friend std::strong_ordering operator<=>(CountedTag a, CountedTag b) {
    ++comparisons;
    return a.value <=> b.value;
  }
};

struct Tagged : ListNode<Tagged> {
  CountedTag tag;
  std::uint64_t sequence = 0;
  bool listed = false;
};

TEST(TagList, FindsWhatAPlainSearchFindsWhileItGrowsAndShrinks) {
  for (unsigned seed = 0; seed < 8; ++seed) {
    std::mt19937 random(seed);
    std::vector<Tagged> items(150);
    for (std::size_t i = 0; i < items.size(); ++i) {
      items[i].tag.value = random() % (1 + 12 * seed);
      items[i].sequence = i;
    }
    TagList<Tagged> list;
    const auto first_listed = [&](std::size_t from, CountedTag tag) -> Tagged* {
      const auto found =
          std::find_if(items.begin() + static_cast<std::ptrdiff_t>(from), items.end(),
                       [&](const Tagged& item) { return item.listed && item.tag == tag; });
      return found != items.end() ? &*found : nullptr;
    };
    for (int step = 0; step < 3000; ++step) {
      Tagged& changed = items[random() % items.size()];
      const bool growing = step / 500 % 2 == 0;
      if (growing && !changed.listed) list.insert(changed);
      if (!growing && changed.listed) list.remove(changed);
      changed.listed = growing;

      Tagged& probe = items[random() % items.size()];
      ASSERT_EQ(list.first_of(probe.tag), first_listed(0, probe.tag)) << seed;
      ASSERT_EQ(list.find(probe.sequence), probe.listed ? &probe : nullptr) << seed;
      if (!probe.listed) continue;
      ASSERT_EQ(list.next_of_same_tag(probe), first_listed(probe.sequence + 1, probe.tag)) << seed;
    }
  }
}

TEST(TagList, TagsThatAreTakenInReverseAreNotEachComparedWithAll) {
  constexpr unsigned count = 8000;
  std::vector<Tagged> items(count);
  TagList<Tagged> list;
  for (unsigned i = 0; i < count; ++i) {
    items[i].tag.value = i;
    items[i].sequence = i;
    list.push_back(items[i]);
  }
  CountedTag::comparisons = 0;
  for (unsigned i = count; i-- > 0;) {
    ASSERT_EQ(list.first_of({i}), &items[i]);
    list.remove(items[i]);
  }
  EXPECT_LT(CountedTag::comparisons, 200U * count);
}

}  // namespace
}  // namespace manyworld::detail

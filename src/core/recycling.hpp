// Whether objects are kept for reuse. Under AddressSanitizer they are not, so that a use after free
// is still caught.
#pragma once

namespace manyworld::detail {

#if defined(__SANITIZE_ADDRESS__)
inline constexpr bool recycling_enabled = false;
#elif defined(__has_feature)
inline constexpr bool recycling_enabled = !__has_feature(address_sanitizer);
#else
inline constexpr bool recycling_enabled = true;
#endif

}  // namespace manyworld::detail

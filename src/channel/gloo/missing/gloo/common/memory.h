// Stands in for a header that Gloo's installed headers include, but that Gloo does not install.
//
// Only the layout matters, because a TCP pair holds such a pointer and AdoptedPair derives from it.
// Gloo's own code makes and destroys every one of them.
#pragma once

#include <memory>

namespace gloo {

template <class T>
class NonOwningPtr;

template <class T>
class WeakNonOwningPtr final {
  std::weak_ptr<T> ptr_;
};

}  // namespace gloo

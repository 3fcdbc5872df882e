// What the library does with the program's streams, none of which spoils a graph's capture.
#pragma once

#include <memory>

#include "gpu/gpu.hpp"

namespace manyworld::detail {

// These two are as Gpu's `refuse_capture` and `mark`.

void refuse_capturing_stream(const Gpu& gpu, Stream stream);
std::shared_ptr<const GpuEvent> mark_stream(const Gpu& gpu, Stream stream);

/// A stream that any thread can mark later, to wait for `stream`. Throws `invalid_argument` if that
/// belongs to another GPU.
Stream stream_to_mark_later(const Gpu& gpu, Stream stream);

}  // namespace manyworld::detail

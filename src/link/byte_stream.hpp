// ByteStream: what frames are written to and read from.
#pragma once

#include "link/wire.hpp"

namespace manyworld::detail {

/// Both calls return the bytes moved, which is 0 if the stream is empty, full or broken.
class ByteStream {
 public:
  virtual ~ByteStream() = default;

  virtual std::size_t read(Bytes into) = 0;
  virtual std::size_t write(std::span<const ConstBytes> parts) = 0;
};

}  // namespace manyworld::detail

// Tensors between Python and C++, through DLPack and without a copy.
#pragma once

#include <optional>
#include <vector>

#include "gil.hpp"
#include "manyworld/message.hpp"

namespace manyworld::python {

enum class Use { read, write };

/// Imports the tensor arguments of one call, and learns from them which stream the call is on.
class Importer {
 public:
  /// `stream` is the call's argument of that name; None means torch's current stream.
  explicit Importer(nb::handle stream = nb::none());

  /// These raise a TypeError or ValueError that has `name` in it. Any thread may drop the results.
  Tensor one(nb::handle object, const char* name, Use use);
  /// One tensor, or a sequence of them.
  std::vector<Tensor> many(nb::handle objects, const char* name, Use use);
  /// As `many`, or a mapping from names to tensors. The message has no tag or metadata yet.
  Message named(nb::handle objects, const char* name);
  /// Takes note of a tensor that needs no import.
  void note(const Tensor& tensor);

  /// Call it after the imports.
  [[nodiscard]] Stream stream() const noexcept { return stream_.value_or(Stream{}); }
  /// Whether posting these tensors could take long enough to be worth releasing the GIL for.
  [[nodiscard]] bool heavy() const noexcept { return heavy_; }

 private:
  Tensor import(nb::handle object, const char* name, int index, Use use);

  std::optional<Stream> stream_;
  bool heavy_ = false;
};

/// Wraps a Python callable, or gives an empty Allocator for None.
Allocator allocator_from(nb::handle callable, const char* name);

}  // namespace manyworld::python

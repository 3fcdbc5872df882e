// Tensors between Python and C++, through DLPack and without a copy.
#pragma once

#include <optional>
#include <vector>

#include "gil.hpp"
#include "manyworld/message.hpp"

namespace manyworld::python {

enum class Use {
  read,  ///< A copy of its values will do.
  write,
  share,  ///< It is for later use, so it must be the memory itself. That may be read-only.
};

/// Imports the tensor arguments of one call, and learns from them which stream the call is on.
class Importer {
 public:
  /// `stream` is the call's argument of that name; None means torch's current stream.
  explicit Importer(nb::handle stream = nb::none());

  /// These raise a TypeError or ValueError that has `name` in it. Any thread may drop the results.
  Tensor one(nb::handle object, const char* name, Use use);
  /// One tensor, or a sequence of them.
  std::vector<Tensor> many(nb::handle objects, const char* name, Use use);
  /// As `many`, and a Blocks can stand for any tensor.
  std::vector<Tensor> payload(nb::handle objects, const char* name, Use use);
  /// As `many`, or a mapping from names to tensors. The message has no tag or metadata yet.
  Message named(nb::handle objects, const char* name);
  /// Takes note of a tensor that needs no import.
  void note(const Tensor& tensor);

  /// Call it after the imports.
  [[nodiscard]] Stream stream() const noexcept { return stream_.value_or(Stream{}); }
  /// Whether posting these tensors could take long enough to be worth releasing the GIL for.
  [[nodiscard]] bool heavy() const noexcept { return heavy_; }
  [[nodiscard]] bool saw_read_only() const noexcept { return saw_read_only_; }

 private:
  Tensor import(nb::handle object, const char* name, int index, Use use);
  /// Appends the tensor that `object` is, or those of a Blocks.
  void add_to_payload(std::vector<Tensor>& tensors, nb::handle object, const char* name, int index,
                      Use use);

  std::optional<Stream> stream_;
  bool heavy_ = false;
  bool saw_read_only_ = false;
};

/// Wraps a Python callable, or gives an empty Allocator for None.
Allocator allocator_from(nb::handle callable, const char* name);

}  // namespace manyworld::python

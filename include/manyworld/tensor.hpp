// Tensor: a shared handle to typed, strided memory.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <initializer_list>
#include <memory>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "manyworld/dtype.hpp"
#include "manyworld/fwd.hpp"

namespace manyworld {

using Shape = std::vector<std::int64_t>;
/// In elements, as in DLPack; zero and negative strides are allowed. Empty means row-major.
using Strides = std::vector<std::int64_t>;

/// A tensor without its memory.
struct TensorSpec {
  Shape shape{};
  DType dtype{};
  Device device{};

  friend bool operator==(const TensorSpec&, const TensorSpec&) = default;
};

/// Such as "float32[2, 3]".
MANYWORLD_API std::string to_string(const TensorSpec& spec);

namespace detail {

struct TensorHeader {
  mutable std::atomic<std::uint32_t> references{1};
  DType dtype{};
  Device device{};
  bool contiguous = true;
  bool blocks = false;
  void* data = nullptr;
  std::int64_t numel = 0;
  std::size_t nbytes = 0;
  std::span<const std::int64_t> shape;
  std::span<const std::int64_t> strides;
};

MANYWORLD_API extern const TensorHeader undefined_tensor;
MANYWORLD_API void destroy(const TensorHeader* header) noexcept;

}  // namespace detail

/// Copies share the memory. Functions throw Exception for a layout that makes no sense.
class MANYWORLD_API Tensor {
 public:
  /// An undefined tensor, which cannot be sent.
  Tensor() = default;

  /// Contiguous memory, aligned to 64 bytes and not initialised. On a GPU it may be dropped while
  /// kernels on any stream still use it.
  static Tensor empty(const Shape& shape, DType dtype = float32, Device device = {});
  static Tensor zeros(const Shape& shape, DType dtype = float32);

  /// A one-dimensional copy of `values`.
  template <class T>
  static Tensor of(std::span<const T> values) {
    Tensor tensor = empty({static_cast<std::int64_t>(values.size())}, dtype_of<T>());
    std::copy(values.begin(), values.end(), static_cast<T*>(tensor.data()));
    return tensor;
  }
  template <class T>
  static Tensor of(std::initializer_list<T> values) {
    return of(std::span<const T>(values.begin(), values.size()));
  }

  template <class T>
  static Tensor full(const Shape& shape, T value) {
    Tensor tensor = empty(shape, dtype_of<T>());
    std::fill_n(static_cast<T*>(tensor.data()), tensor.numel(), value);
    return tensor;
  }

  /// Memory that `owner` keeps alive. The library never releases `owner` on its control thread or
  /// under a lock, so the deleter may block. That delays only the deleters of the first world that
  /// was given the tensor.
  static Tensor adopt(void* data, std::shared_ptr<void> owner, const Shape& shape, DType dtype,
                      const Strides& strides = {}, Device device = {});

  /// Memory that the caller keeps alive until every operation on it has ended.
  static Tensor borrow(void* data, const Shape& shape, DType dtype, const Strides& strides = {},
                       Device device = {});

  Tensor(const Tensor& other) noexcept : header_(other.header_) {
    if (defined()) header_->references.fetch_add(1, std::memory_order_relaxed);
  }
  Tensor(Tensor&& other) noexcept
      : header_(std::exchange(other.header_, &detail::undefined_tensor)) {}
  Tensor& operator=(Tensor other) noexcept {
    std::swap(header_, other.header_);
    return *this;
  }
  ~Tensor() {
    if (defined() && header_->references.fetch_sub(1, std::memory_order_acq_rel) == 1) {
      detail::destroy(header_);
    }
  }

  [[nodiscard]] bool defined() const noexcept { return header_ != &detail::undefined_tensor; }
  [[nodiscard]] DType dtype() const noexcept { return header_->dtype; }
  [[nodiscard]] Device device() const noexcept { return header_->device; }
  [[nodiscard]] std::span<const std::int64_t> shape() const noexcept { return header_->shape; }
  [[nodiscard]] std::span<const std::int64_t> strides() const noexcept { return header_->strides; }
  [[nodiscard]] std::int64_t numel() const noexcept { return header_->numel; }
  /// The size of the elements when packed, which is what a send moves.
  [[nodiscard]] std::size_t nbytes() const noexcept { return header_->nbytes; }
  [[nodiscard]] bool is_contiguous() const noexcept { return header_->contiguous; }
  /// It was made by `blocks`, so `data` and `strides` do not say where its elements are.
  [[nodiscard]] bool is_blocks() const noexcept { return header_->blocks; }
  /// The address of the first element. It may be null if there are no elements.
  [[nodiscard]] void* data() const noexcept { return header_->data; }
  [[nodiscard]] TensorSpec spec() const;

  /// The memory of a contiguous CPU tensor; throws for any other.
  [[nodiscard]] std::span<std::byte> bytes() const;
  /// The same as elements; also throws if T is not the dtype.
  template <class T>
  [[nodiscard]] std::span<T> values() const {
    require_dtype(dtype_of<T>());
    return {static_cast<T*>(data()), bytes().size() / sizeof(T)};
  }

  /// Another layout of the same memory, starting `offset` elements after `data()`. Throws if it
  /// reaches outside this tensor, and for blocks.
  [[nodiscard]] Tensor view(const Shape& shape, const Strides& strides = {},
                            std::int64_t offset = 0) const;
  /// Copies the values of `source`, which has the same shape and dtype and other memory. If either
  /// is on a GPU, this waits for `stream` first, and returns when the copy has finished.
  void copy_from(const Tensor& source, Stream stream = {}) const;
  /// A contiguous copy on `device`, made as by `copy_from`.
  [[nodiscard]] Tensor to(Device device, Stream stream = {}) const;
  [[nodiscard]] Tensor clone() const { return to(device()); }

 private:
  friend struct detail::Access;
  explicit Tensor(const detail::TensorHeader* header) noexcept : header_(header) {}
  void require_dtype(DType dtype) const;

  const detail::TensorHeader* header_ = &detail::undefined_tensor;
};

/// The values as torch prints them, such as "tensor([1., 2.])". Long dimensions are cut short.
MANYWORLD_API std::string to_string(const Tensor& tensor);

/// A parameter type that takes one tensor, a braced list, a vector or a span. It owns nothing.
class TensorList {
 public:
  TensorList() = default;
  TensorList(const Tensor& tensor) : tensors_(&tensor, 1) {}
  TensorList(std::initializer_list<Tensor> tensors) : tensors_(tensors.begin(), tensors.size()) {}
  TensorList(const std::vector<Tensor>& tensors) : tensors_(tensors) {}
  TensorList(std::span<const Tensor> tensors) : tensors_(tensors) {}

  [[nodiscard]] std::span<const Tensor> span() const noexcept { return tensors_; }

 private:
  std::span<const Tensor> tensors_;
};

/// Makes the contiguous tensor that an incoming one is received into, on the spec's device and with
/// no GPU work pending on it. It runs on a worker thread,
/// possibly on several at once, and may block. If it throws, the receive fails with
/// `resource_exhausted`.
using Allocator = std::function<Tensor(const TensorSpec&)>;

}  // namespace manyworld

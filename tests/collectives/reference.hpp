// A slow and simple model of tensors and reductions, which shares no code with the library.
#pragma once

#include <cstdint>
#include <random>
#include <string>
#include <vector>

#include "manyworld/manyworld.hpp"

namespace manyworld::test {

/// A tensor's elements repeat these bytes, so that a large one is quick to fill and to check. Their
/// number of elements is prime, and so no chunk that is out of place goes unnoticed.
using Period = std::vector<std::byte>;

std::vector<DType> usual_dtypes();
/// As collective.hpp lists them.
std::vector<ReduceOp> operators_of(DType dtype);

/// Random elements, whose sums and products over eight ranks are exact in any order.
Period random_period(DType dtype, ReduceOp op, std::mt19937_64& random);
Period reduced(const std::vector<Period>& ranks, DType dtype, ReduceOp op);

/// A floating element's value, and the nearest element to a value, with ties to even.
double value_of(const std::byte* element, DType dtype);
void round_into(std::byte* element, DType dtype, double value);

void fill_with(const Tensor& tensor, const Period& period);
/// Where the tensor first differs from the period; empty if it does not. Averages may differ by
/// rounding.
std::string difference(const Tensor& tensor, const Period& period, bool average);

}  // namespace manyworld::test

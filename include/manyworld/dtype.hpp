// DType and Device: a tensor's element type and location, in DLPack's numbering.
#pragma once

#include <complex>
#include <cstdint>
#include <string>
#include <type_traits>

#include "manyworld/export.hpp"

namespace manyworld {

/// DLPack's DLDataTypeCode. Codes that are not listed travel too.
enum class DTypeCode : std::uint8_t {
  signed_int = 0,
  unsigned_int = 1,
  floating = 2,
  opaque_handle = 3,
  bfloat = 4,
  complex = 5,
  boolean = 6,
  float8_e3m4 = 7,
  float8_e4m3 = 8,
  float8_e4m3b11fnuz = 9,
  float8_e4m3fn = 10,
  float8_e4m3fnuz = 11,
  float8_e5m2 = 12,
  float8_e5m2fnuz = 13,
  float8_e8m0fnu = 14,
  float6_e2m3fn = 15,
  float6_e3m2fn = 16,
  float4_e2m1fn = 17,
};

/// Laid out as DLDataType. Elements that are not a whole number of bytes are packed, and tensors
/// of them must be contiguous.
struct DType {
  DTypeCode code = DTypeCode::floating;
  std::uint8_t bits = 32;
  std::uint16_t lanes = 1;

  friend constexpr bool operator==(DType, DType) = default;
};

inline constexpr DType boolean{DTypeCode::boolean, 8};
inline constexpr DType int8{DTypeCode::signed_int, 8};
inline constexpr DType int16{DTypeCode::signed_int, 16};
inline constexpr DType int32{DTypeCode::signed_int, 32};
inline constexpr DType int64{DTypeCode::signed_int, 64};
inline constexpr DType uint8{DTypeCode::unsigned_int, 8};
inline constexpr DType uint16{DTypeCode::unsigned_int, 16};
inline constexpr DType uint32{DTypeCode::unsigned_int, 32};
inline constexpr DType uint64{DTypeCode::unsigned_int, 64};
inline constexpr DType float16{DTypeCode::floating, 16};
inline constexpr DType float32{DTypeCode::floating, 32};
inline constexpr DType float64{DTypeCode::floating, 64};
inline constexpr DType bfloat16{DTypeCode::bfloat, 16};
inline constexpr DType complex64{DTypeCode::complex, 64};
inline constexpr DType complex128{DTypeCode::complex, 128};
inline constexpr DType float8_e4m3fn{DTypeCode::float8_e4m3fn, 8};
inline constexpr DType float8_e5m2{DTypeCode::float8_e5m2, 8};

/// The DType of a C++ element type.
template <class T>
constexpr DType dtype_of() noexcept {
  using U = std::remove_cv_t<T>;
  constexpr auto bits = static_cast<std::uint8_t>(sizeof(U) * 8);
  if constexpr (std::is_same_v<U, bool>) {
    return boolean;
  } else if constexpr (std::is_same_v<U, float> || std::is_same_v<U, double>) {
    return {DTypeCode::floating, bits};
  } else if constexpr (std::is_same_v<U, std::complex<float>> ||
                       std::is_same_v<U, std::complex<double>>) {
    return {DTypeCode::complex, bits};
  } else {
    static_assert(std::is_integral_v<U>, "this type has no DType");
    return {std::is_signed_v<U> ? DTypeCode::signed_int : DTypeCode::unsigned_int, bits};
  }
}

/// Such as "float32", "bfloat16" or "int8x4".
MANYWORLD_API std::string to_string(DType dtype);

/// DLPack's DLDeviceType.
enum class DeviceType : std::int32_t { cpu = 1, cuda = 2 };

/// Laid out as DLDevice.
struct Device {
  DeviceType type = DeviceType::cpu;
  std::int32_t index = 0;

  friend constexpr bool operator==(Device, Device) = default;
};

constexpr Device cuda(int index = 0) noexcept { return {DeviceType::cuda, index}; }

/// A `cudaStream_t` or `CUstream`, such as `Stream{stream}`. The default is CUDA's legacy default
/// stream. It is used only during the call that it is given to.
struct Stream {
  void* handle = nullptr;
};

/// Such as "cpu" or "cuda:1".
MANYWORLD_API std::string to_string(Device device);

}  // namespace manyworld

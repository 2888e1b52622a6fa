// What a handler is given: a call's buffers and attributes, with the means to check them.
//
// Every operand and result starts with a group axis, which carries vmap. An operand that the groups
// share has size 1 there. An absent operand, or a result that is not wanted, is an empty array.
// Whatever refuses a call throws std::invalid_argument.
#pragma once

#include <functional>
#include <initializer_list>
#include <optional>
#include <vector>

#include "cuda/common/types.h"
#include "library.h"
#include "plan/convention.h"

namespace voltur {

using Dtypes = std::vector<Dtype>;

inline const Dtypes kHalfDtypes{Dtype::kFloat16, Dtype::kBFloat16};
inline const Dtypes kFloatDtypes{Dtype::kFloat16, Dtype::kBFloat16, Dtype::kFloat32};
inline const Dtypes kByteDtypes{Dtype::kInt8, Dtype::kE4M3, Dtype::kE5M2};
inline const Dtypes kNumberDtypes{Dtype::kBool, Dtype::kFloat16, Dtype::kBFloat16, Dtype::kFloat32};

// The size that an axis must have; if `broadcast`, 1 will do too.
struct Axis {
  int64_t size;
  bool broadcast = false;
};

constexpr Axis or_one(int64_t size) { return {size, true}; }

// As it comes from XLA.
struct RawBuffer {
  void* data;  // null if it is empty
  std::vector<int64_t> shape;
  std::optional<Dtype> dtype;

  size_t bytes() const;  // zero if the dtype is unknown
};

class Buffer {
 public:
  Buffer(const char* name, const RawBuffer& raw, size_t rank, const Dtypes& dtypes);

  // These give the buffer back. An absent one has every shape.
  const Buffer& required() const;
  const Buffer& expect(std::initializer_list<Axis> shape) const;
  const Buffer& aligned(int bytes) const;

  bool present() const { return data_ != nullptr; }
  Dtype dtype() const { return dtype_; }
  int element_bytes() const { return dtype_ == Dtype::kFloat32 ? 4 : 2; }  // of floats
  int64_t size(size_t axis) const { return shape_[axis]; }
  // In elements, and zero for an axis of size 1.
  int64_t stride(size_t axis) const { return shape_[axis] == 1 ? 0 : strides_[axis]; }

  template <class T>
  T* data() const {
    return static_cast<T*>(data_);
  }
  template <class T>
  Grouped<T*> grouped() const {
    return {data<T>(), stride(0)};
  }
  Grouped<AnyArray> grouped_any() const { return {{data_, dtype_}, stride(0)}; }

  // Of a buffer of floats, the part at one index of an axis, which it then lacks.
  Buffer part(size_t axis, int64_t index) const;

 private:
  const char* name_;
  std::vector<int64_t> shape_, strides_;
  void* data_;
  Dtype dtype_ = Dtype::kFloat32;
};

struct Call {
  Stream stream;
  std::vector<RawBuffer> operands, results;
  std::function<double(const char*)> number;  // an attribute; all are float64

  void expect_counts(size_t operand_count, size_t result_count) const;
  Buffer operand(size_t index, const char* name, size_t rank, const Dtypes& dtypes) const {
    return {name, operands.at(index), rank, dtypes};
  }
  Buffer result(size_t index, const char* name, size_t rank, const Dtypes& dtypes) const {
    return {name, results.at(index), rank, dtypes};
  }
  int integer(const char* name, int64_t lowest, int64_t highest) const;
  bool flag(const char* name) const { return integer(name, 0, 1); }
};

#define VOLTUR_DECLARE(name) void name(const Call&);
VOLTUR_HANDLERS(VOLTUR_DECLARE)

void require(bool condition, const char* complaint);

// The dtype in which this library's tensor cores take a stored one.
Dtype tensor_dtype(Dtype stored);

}  // namespace voltur

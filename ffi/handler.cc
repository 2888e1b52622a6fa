#include "handler.h"

#include <algorithm>

namespace voltur {
namespace {

const char* name_of(Dtype dtype) {
  static constexpr const char* kInOrder[] = {"bool",    "float16",       "bfloat16",
                                             "float32", "int32",         "int8",
                                             "uint8",   "float8_e4m3fn", "float8_e5m2"};
  return kInOrder[static_cast<int>(dtype)];
}

[[noreturn]] void refuse(const char* name, const std::string& complaint) {
  throw std::invalid_argument(name + (" " + complaint));
}

}  // namespace

void require(bool condition, const char* complaint) {
  if (!condition) throw std::invalid_argument(complaint);
}

Dtype tensor_dtype(Dtype stored) {
  return stored == Dtype::kBFloat16 && plan::has_bfloat16(kLibraryArchitecture) ? stored
                                                                                : Dtype::kFloat16;
}

size_t RawBuffer::bytes() const {
  static constexpr size_t kInOrder[] = {1, 2, 2, 4, 4, 1, 1, 1, 1};
  size_t size = data != nullptr && dtype ? kInOrder[static_cast<int>(*dtype)] : 0;
  for (int64_t axis : shape) size *= axis;
  return size;
}

void Call::expect_counts(size_t operand_count, size_t result_count) const {
  if (operands.size() != operand_count || results.size() != result_count) {
    refuse("the call", "must have " + std::to_string(operand_count) + " operands and " +
                           std::to_string(result_count) + " results");
  }
}

int Call::integer(const char* name, int64_t lowest, int64_t highest) const {
  const double value = number(name);
  if (!(value >= lowest && value <= highest)) {
    refuse(name, "must be from " + std::to_string(lowest) + " to " + std::to_string(highest));
  }
  return static_cast<int>(value);
}

Buffer::Buffer(const char* name, const RawBuffer& raw, size_t rank, const Dtypes& dtypes)
    : name_(name), shape_(rank, 1), strides_(rank, 1), data_(raw.data) {
  if (!present()) return;
  shape_ = raw.shape;
  if (shape_.size() != rank) {
    refuse(name, "has rank " + std::to_string(shape_.size()) + ", not " + std::to_string(rank));
  }
  if (std::find(dtypes.begin(), dtypes.end(), raw.dtype) == dtypes.end()) {
    std::string names;
    for (Dtype dtype : dtypes) names += (names.empty() ? "" : " or ") + std::string(name_of(dtype));
    refuse(name, "must be " + names);
  }
  dtype_ = *raw.dtype;
  for (size_t axis = rank; axis-- > 1;) strides_[axis - 1] = strides_[axis] * shape_[axis];
  aligned(plan::kChunkBytes);
}

const Buffer& Buffer::aligned(int bytes) const {
  if (reinterpret_cast<uintptr_t>(data_) % bytes != 0) {
    refuse(name_, "does not start on a " + std::to_string(bytes) + "-byte boundary");
  }
  return *this;
}

const Buffer& Buffer::required() const {
  if (!present()) refuse(name_, "is empty");
  return *this;
}

const Buffer& Buffer::expect(std::initializer_list<Axis> shape) const {
  if (!present()) return *this;
  size_t index = 0;
  for (const Axis& axis : shape) {
    const int64_t actual = shape_.at(index);
    if (actual != axis.size && !(axis.broadcast && actual == 1)) {
      refuse(name_, "has size " + std::to_string(actual) + " on axis " + std::to_string(index) +
                        ", not " + std::to_string(axis.size));
    }
    ++index;
  }
  return *this;
}

Buffer Buffer::part(size_t axis, int64_t index) const {
  if (index >= shape_[axis]) refuse(name_, "has too few parts on axis " + std::to_string(axis));
  Buffer result = *this;
  result.data_ = data<char>() + index * strides_[axis] * element_bytes();
  result.shape_.erase(result.shape_.begin() + axis);
  result.strides_.erase(result.strides_.begin() + axis);
  return result;
}

}  // namespace voltur

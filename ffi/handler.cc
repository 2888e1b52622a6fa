#include "handler.h"

#include <algorithm>

namespace voltur {
namespace {

struct DtypeInfo {
  ffi::DataType xla;
  const char* name;
};

const DtypeInfo& info(Dtype dtype) {
  static constexpr DtypeInfo kInOrder[] = {{ffi::DataType::PRED, "bool"},
                                           {ffi::DataType::F16, "float16"},
                                           {ffi::DataType::BF16, "bfloat16"},
                                           {ffi::DataType::F32, "float32"}};
  return kInOrder[static_cast<int>(dtype)];
}

[[noreturn]] void refuse(const char* name, const std::string& complaint) {
  throw std::invalid_argument(name + (" " + complaint));
}

}  // namespace

void require(bool condition, const char* complaint) {
  if (!condition) throw std::invalid_argument(complaint);
}

Buffer::Buffer(const char* name, ffi::AnyBuffer buffer, size_t rank,
               std::initializer_list<Dtype> dtypes, bool is_result)
    : name_(name),
      shape_(buffer.dimensions().begin(), buffer.dimensions().end()),
      data_(buffer.untyped_data()) {
  if (shape_.size() != rank) {
    refuse(name, "has rank " + std::to_string(shape_.size()) + ", not " + std::to_string(rank));
  }
  const auto match = std::find_if(dtypes.begin(), dtypes.end(), [&](Dtype dtype) {
    return info(dtype).xla == buffer.element_type();
  });
  if (match == dtypes.end()) {
    std::string names;
    for (Dtype dtype : dtypes)
      names += (names.empty() ? "" : " or ") + std::string(info(dtype).name);
    refuse(name, "must be " + names);
  }
  dtype_ = *match;
  if (buffer.element_count() == 0) refuse(name, "is empty");
  if (reinterpret_cast<uintptr_t>(data_) % plan::kChunkBytes != 0) {
    refuse(name, "does not start on a 16-byte boundary");
  }
  declare_buffer(data_, buffer.size_bytes(), is_result);
}

Buffer Buffer::operand(const char* name, ffi::AnyBuffer buffer, size_t rank,
                       std::initializer_list<Dtype> dtypes) {
  return {name, buffer, rank, dtypes, false};
}

Buffer Buffer::optional(const char* name, ffi::AnyBuffer buffer, size_t rank,
                        std::initializer_list<Dtype> dtypes) {
  return buffer.element_count() == 0 ? Buffer(name, rank) : operand(name, buffer, rank, dtypes);
}

Buffer Buffer::result(const char* name, ffi::AnyBuffer buffer, size_t rank, Dtype dtype) {
  return {name, buffer, rank, {dtype}, true};
}

void Buffer::expect(std::initializer_list<Axis> shape) const {
  if (!present()) return;
  size_t index = 0;
  for (const Axis& axis : shape) {
    const int64_t actual = shape_.at(index);
    if (actual != axis.size && !(axis.broadcast && actual == 1)) {
      refuse(name_, "has size " + std::to_string(actual) + " on axis " + std::to_string(index) +
                        ", not " + std::to_string(axis.size));
    }
    ++index;
  }
}

int64_t Buffer::stride(size_t axis) const {
  if (shape_[axis] == 1) return 0;
  int64_t stride = 1;
  for (size_t inner = axis + 1; inner < shape_.size(); ++inner) stride *= shape_[inner];
  return stride;
}

}  // namespace voltur

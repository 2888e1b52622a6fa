// What every handler does: check its buffers, and turn exceptions into XLA errors.
//
// Every operand and result starts with a group axis, which carries vmap. An operand that the groups
// share has size 1 there. An absent operand is an empty array.
#pragma once

#include <initializer_list>
#include <vector>

#include "library.h"
#include "platform.h"

namespace voltur {

namespace ffi = xla::ffi;

// The size that an axis must have; if `broadcast`, 1 will do too.
struct Axis {
  int64_t size;
  bool broadcast = false;
};

constexpr Axis or_one(int64_t size) { return {size, true}; }

class Buffer {
 public:
  // All of these throw std::invalid_argument.
  static Buffer operand(const char* name, ffi::AnyBuffer buffer, size_t rank,
                        std::initializer_list<Dtype> dtypes);
  static Buffer optional(const char* name, ffi::AnyBuffer buffer, size_t rank,
                         std::initializer_list<Dtype> dtypes);
  static Buffer result(const char* name, ffi::AnyBuffer buffer, size_t rank, Dtype dtype);
  void expect(std::initializer_list<Axis> shape) const;

  bool present() const { return data_ != nullptr; }
  Dtype dtype() const { return dtype_; }
  int64_t size(size_t axis) const { return shape_[axis]; }
  // In elements, and zero for an axis of size 1.
  int64_t stride(size_t axis) const;

  template <class T>
  T* data() const {
    return static_cast<T*>(data_);
  }
  AnyArray any() const { return {data_, dtype_}; }

 private:
  Buffer(const char* name, size_t rank) : name_(name), shape_(rank, 1) {}
  Buffer(const char* name, ffi::AnyBuffer buffer, size_t rank, std::initializer_list<Dtype> dtypes,
         bool is_result);

  const char* name_;
  std::vector<int64_t> shape_;
  void* data_ = nullptr;
  Dtype dtype_ = Dtype::kFloat32;
};

void require(bool condition, const char* complaint);

template <class Body>
ffi::Error guarded(const char* op, Body body) {
  const auto message = [&](const std::exception& error) {
    return std::string("voltur ") + op + ": " + error.what();
  };
  try {
    forget_buffers();
    body();
    return ffi::Error::Success();
  } catch (const std::invalid_argument& error) {
    return ffi::Error::InvalidArgument(message(error));
  } catch (const std::exception& error) {
    return ffi::Error::Internal(message(error));
  }
}

}  // namespace voltur

// `binding` continues ffi::Ffi::Bind() after the stream.
#define VOLTUR_HANDLER(symbol, function, binding)                                           \
  VOLTUR_EXPORT XLA_FFI_Error* symbol(XLA_FFI_CallFrame*);                                  \
  XLA_FFI_DEFINE_HANDLER_SYMBOL(symbol, function,                                           \
                                xla::ffi::Ffi::Bind().Ctx<voltur::StreamContext>() binding, \
                                {xla::ffi::Traits::kCmdBufferCompatible})

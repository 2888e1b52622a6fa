// Makes each handler an XLA FFI target, and turns its exceptions into XLA errors.
#include "cuda/common/device.h"
#include "platform.h"
#include "staging.h"

namespace voltur {
namespace {

namespace ffi = xla::ffi;

std::optional<Dtype> dtype_of(ffi::DataType type) {
  if (type == ffi::DataType::PRED) return Dtype::kBool;
  if (type == ffi::DataType::F16) return Dtype::kFloat16;
  if (type == ffi::DataType::BF16) return Dtype::kBFloat16;
  if (type == ffi::DataType::F32) return Dtype::kFloat32;
  if (type == ffi::DataType::S32) return Dtype::kInt32;
  if (type == ffi::DataType::S8) return Dtype::kInt8;
  if (type == ffi::DataType::U8) return Dtype::kUInt8;
  if (type == ffi::DataType::F8E4M3FN) return Dtype::kE4M3;
  if (type == ffi::DataType::F8E5M2) return Dtype::kE5M2;
  return std::nullopt;
}

RawBuffer raw(const ffi::AnyBuffer& buffer) {
  if (buffer.element_count() == 0) return {};
  return {buffer.untyped_data(),
          {buffer.dimensions().begin(), buffer.dimensions().end()},
          dtype_of(buffer.element_type())};
}

template <class T>
T checked(const ffi::ErrorOr<T>& decoded) {
  if (!decoded.has_value()) throw std::invalid_argument(decoded.error().message());
  return decoded.value();
}

ffi::Error run(const char* name, void (*handler)(const Call&), Stream stream,
               ffi::ScratchAllocator& scratch, ffi::RemainingArgs operands,
               ffi::RemainingRets results, ffi::Dictionary attributes) {
  const auto message = [&](const std::exception& error) {
    return std::string("voltur ") + name + ": " + error.what();
  };
  try {
    Call call{
        stream, {}, {}, [&](const char* key) { return checked(attributes.get<double>(key)); }};
    for (size_t i = 0; i < operands.size(); ++i) {
      call.operands.push_back(raw(checked(operands.get<ffi::AnyBuffer>(i))));
    }
    for (size_t i = 0; i < results.size(); ++i) {
      call.results.push_back(raw(*checked(results.get<ffi::AnyBuffer>(i))));
    }
    // XLA takes its scratch memory back after this call, but a graph runs again and again.
    run_staged(name, handler, call, [&](size_t bytes) {
      void* memory = graph_memory(bytes, stream);
      if (memory == nullptr) memory = scratch.Allocate(bytes, plan::kChunkBytes).value_or(nullptr);
      if (memory == nullptr) throw std::runtime_error("no memory is left for the copy of a slice");
      return memory;
    });
    return ffi::Error::Success();
  } catch (const std::invalid_argument& error) {
    return ffi::Error::InvalidArgument(message(error));
  } catch (const std::exception& error) {
    return ffi::Error::Internal(message(error));
  }
}

}  // namespace

#define VOLTUR_TARGET(name)                                                               \
  VOLTUR_EXPORT XLA_FFI_Error* voltur_##name(XLA_FFI_CallFrame*);                         \
  XLA_FFI_DEFINE_HANDLER_SYMBOL(voltur_##name,                                            \
                                [](auto... parts) { return run(#name, name, parts...); }, \
                                ffi::Ffi::Bind()                                          \
                                    .Ctx<StreamContext>()                                 \
                                    .Ctx<ffi::ScratchAllocator>()                         \
                                    .RemainingArgs()                                      \
                                    .RemainingRets()                                      \
                                    .Attrs(),                                             \
                                {ffi::Traits::kCmdBufferCompatible});

VOLTUR_HANDLERS(VOLTUR_TARGET)

}  // namespace voltur

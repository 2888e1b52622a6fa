#include "staging.h"

#include <algorithm>

#include "cuda/common/device.h"
#include "platform.h"

namespace voltur {
namespace {

uintptr_t address(const RawBuffer& buffer) { return reinterpret_cast<uintptr_t>(buffer.data); }

bool is_aligned(const RawBuffer& buffer) { return address(buffer) % plan::kChunkBytes == 0; }

bool overlap(const RawBuffer& a, const RawBuffer& b) {
  return address(a) < address(b) + b.bytes() && address(b) < address(a) + a.bytes();
}

}  // namespace

std::optional<size_t> updated_operand(std::string_view handler, size_t result) {
  if (handler == "matmul_mend" && result == 0) return 4;
  if (handler == "append_latent" && result == 0) return 0;
  return handler == "append_kv" && result > 0 ? std::optional{result - 1} : std::nullopt;
}

void run_staged(std::string_view name, void (*handler)(const Call&), const Call& given,
                const Allocate& allocate) {
  Call call = given;
  const auto relocate = [&](RawBuffer& buffer, void* target) {
    if (buffer.data != target) copy_memory(target, buffer.data, buffer.bytes(), call.stream);
    buffer.data = target;
  };
  for (RawBuffer& result : call.results) {
    if (!is_aligned(result)) result.data = allocate(result.bytes());
  }

  std::vector<void*> homes(call.operands.size());  // of the operands that are updated in place
  for (size_t i = 0; i < call.results.size(); ++i) {
    const std::optional<size_t> operand = updated_operand(name, i);
    if (operand && *operand < homes.size() &&
        call.operands[*operand].bytes() == call.results[i].bytes()) {
      homes[*operand] = call.results[i].data;
    }
  }
  // Every operand is out of the results' way before any result is written.
  for (size_t i = 0; i < homes.size(); ++i) {
    RawBuffer& operand = call.operands[i];
    if (operand.data == homes[i]) continue;
    const bool in_the_way =
        std::any_of(call.results.begin(), call.results.end(),
                    [&](const RawBuffer& result) { return overlap(operand, result); });
    if (in_the_way || (homes[i] == nullptr && !is_aligned(operand))) {
      relocate(operand, allocate(operand.bytes()));
    }
  }
  for (size_t i = 0; i < homes.size(); ++i) {
    if (homes[i] != nullptr) relocate(call.operands[i], homes[i]);
  }

  forget_buffers();
  for (const auto* buffers : {&call.operands, &call.results}) {
    for (const RawBuffer& buffer : *buffers) {
      if (buffer.data) declare_buffer(buffer.data, buffer.bytes(), buffers == &call.results);
    }
  }
  handler(call);
  for (size_t i = 0; i < call.results.size(); ++i) relocate(call.results[i], given.results[i].data);
}

}  // namespace voltur

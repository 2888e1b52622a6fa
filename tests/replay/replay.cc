// Makes recorded handler calls again, without XLA and with an allocation for each buffer, so that
// compute-sanitizer sees only our kernels and where each array ends. record.py writes the input.
#include <cuda_runtime.h>

#include <algorithm>
#include <iostream>
#include <map>

#include "handler.h"

namespace {

using namespace voltur;

void check(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
}

template <class T>
T read() {
  T value{};
  std::cin >> value;
  return value;
}

// A count, and for each a dtype, a size in bytes, a rank, the axes and, if `filled`, the bytes.
std::vector<RawBuffer> read_buffers(bool filled) {
  std::vector<RawBuffer> buffers(read<size_t>());
  for (RawBuffer& buffer : buffers) {
    buffer.dtype = Dtype{read<int>()};
    std::vector<char> bytes(read<size_t>());
    buffer.shape.resize(read<size_t>());
    for (int64_t& size : buffer.shape) size = read<int64_t>();
    if (bytes.empty()) continue;
    check(cudaMalloc(&buffer.data, bytes.size()));
    if (!filled) continue;
    std::cin.ignore().read(bytes.data(), bytes.size());
    check(cudaMemcpy(buffer.data, bytes.data(), bytes.size(), cudaMemcpyHostToDevice));
  }
  return buffers;
}

}  // namespace

int main() {
#define VOLTUR_ENTRY(name) {#name, name},
  const std::map<std::string, void (*)(const Call&)> handlers{VOLTUR_HANDLERS(VOLTUR_ENTRY)};
  int calls = 0;
  for (std::string name; std::cin >> name; ++calls) {
    std::map<std::string, double> numbers;
    for (int left = read<int>(); left > 0; --left) {
      const auto key = read<std::string>();
      numbers[key] = read<double>();
    }
    const Call owner{nullptr, read_buffers(true), read_buffers(false),
                     [&](const char* key) { return numbers.at(key); }};
    Call call = owner;
    if (name == "append_kv") std::copy_n(call.operands.begin(), 2, call.results.begin() + 1);
    handlers.at(name)(call);
    check(cudaDeviceSynchronize());
    for (const auto* buffers : {&owner.operands, &owner.results}) {
      for (const RawBuffer& buffer : *buffers) check(cudaFree(buffer.data));
    }
  }
  std::cout << "Replayed " << calls << " calls.\n";
  return calls == 0;
}

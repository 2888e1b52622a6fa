// Makes recorded handler calls again, without XLA and with an allocation for each buffer, so that
// compute-sanitizer sees only our kernels and where each array ends. With --graph, each call is
// also captured in a CUDA graph, whose launches must give the same bits.
#include <cuda_runtime.h>

#include "recorded.h"
#include "staging.h"

namespace {

using namespace voltur;

void check(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
}

// The results of work(), from cleared buffers. Those that are also operands keep their contents.
template <class Work>
std::vector<char> results_of(const RecordedCall& recorded, const Call& call, Work work) {
  for (size_t i = 0; i < call.results.size(); ++i) {
    if (call.results[i].data && !updated_operand(recorded.handler, i))
      check(cudaMemset(call.results[i].data, 0, recorded.results[i].bytes()));
  }
  check(cudaDeviceSynchronize());
  work();
  check(cudaDeviceSynchronize());
  std::vector<char> all;
  for (size_t i = 0; i < call.results.size(); ++i) {
    const size_t first = all.size(), bytes = recorded.results[i].bytes();
    all.resize(first + bytes);
    if (bytes) check(cudaMemcpy(&all[first], call.results[i].data, bytes, cudaMemcpyDeviceToHost));
  }
  return all;
}

// The capture fails if a handler allocates, synchronises or uses another stream.
void check_graph(const RecordedCall& recorded, const Call& call) {
  const auto stream = static_cast<cudaStream_t>(call.stream);
  const auto direct = [&] { kHandlers.at(recorded.handler)(call); };
  const std::vector<char> expected = results_of(recorded, call, direct);
  cudaGraph_t graph;
  cudaGraphExec_t program;
  check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
  direct();
  check(cudaStreamEndCapture(stream, &graph));
  check(cudaGraphInstantiateWithFlags(&program, graph, 0));
  for (int run = 0; run < 2; ++run) {
    if (results_of(recorded, call, [&] { check(cudaGraphLaunch(program, stream)); }) != expected) {
      throw std::runtime_error(recorded.handler + " gives other bits from a graph");
    }
  }
  check(cudaGraphExecDestroy(program));
  check(cudaGraphDestroy(graph));
}

}  // namespace

int main(int count, char** arguments) {
  const bool graph = count > 1 && arguments[1] == std::string("--graph");
  const std::vector<RecordedCall> calls = read_calls();
  cudaStream_t stream;
  check(cudaStreamCreate(&stream));
  for (const RecordedCall& recorded : calls) {
    std::vector<void*> allocations;
    Call call = recorded.placed([&](const RecordedBuffer& buffer, bool is_result) {
      void*& data = allocations.emplace_back();
      check(cudaMalloc(&data, buffer.bytes()));
      if (!is_result) {
        check(cudaMemcpy(data, buffer.contents.data(), buffer.bytes(), cudaMemcpyHostToDevice));
      }
      return data;
    });
    call.stream = stream;
    for (size_t i = 0; i < call.results.size(); ++i) {
      if (const auto own = updated_operand(recorded.handler, i))
        call.results[i] = call.operands[*own];
    }
    graph ? check_graph(recorded, call) : kHandlers.at(recorded.handler)(call);
    check(cudaDeviceSynchronize());
    for (void* data : allocations) check(cudaFree(data));
  }
  std::cout << "Replayed " << calls.size() << " calls.\n";
  return calls.empty();
}

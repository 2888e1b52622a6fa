// The table of probes, and the entry point for probes.py.
#include <string>

#include "buffers.h"
#include "copies.cuh"
#include "fragments.cuh"
#include "instructions.cuh"
#include "library.h"
#include "row_tiles.cuh"

namespace voltur::probes {
namespace {

using Kernel = void (*)(Arguments);

// A probe's name is its text here. As a template, this compiles only the probes that kSm can run.
template <int kSm>
Kernel find_probe(const std::string& name) {
#define PROBE(...) \
  if (name == #__VA_ARGS__) return __VA_ARGS__
#define MATMUL_PROBES(T)                \
  PROBE(abt<T, 32, 32, 8>);             \
  PROBE(abt<T, 32, 16, 64>);            \
  PROBE(ab<T, 32, 8, 32>);              \
  PROBE(ab<T, 32, 64, 16>);             \
  PROBE(ab_of_scores<T, 32, 16, 32>);   \
  PROBE(fragment_mma<T, false, false>); \
  PROBE(fragment_mma<T, false, true>);  \
  PROBE(fragment_mma<T, true, false>);  \
  PROBE(fragment_mma<T, true, true>)
#define TYPE_PROBES(T)     \
  PROBE(narrow<T>);        \
  PROBE(widen<T>);         \
  PROBE(scores<T, false>); \
  PROBE(scores<T, true>);  \
  PROBE(fragment_store<T>)

  MATMUL_PROBES(Half);
  TYPE_PROBES(Half);
  TYPE_PROBES(BFloat);
  PROBE(fragment_abt_in_mma_order);
  PROBE(shuffles);
  PROBE(votes);
  PROBE(reductions<4>);
  PROBE(reductions<32>);
  PROBE(permutes);
  PROBE(widen_bytes<Dtype::kInt8>);
  PROBE(widen_bytes<Dtype::kE4M3>);
  PROBE(widen_bytes<Dtype::kE5M2>);
  PROBE(narrow_to_byte<Dtype::kInt8>);
  PROBE(narrow_to_byte<Dtype::kE4M3>);
  PROBE(narrow_to_byte<Dtype::kE5M2>);
  PROBE(race);
  PROBE(row_reduction<false>);
  PROBE(row_reduction<true>);
  PROBE(offsets<Swizzled<64, 8>>);
  PROBE(offsets<Swizzled<64, 16>>);
  PROBE(offsets<Swizzled<64, 32>>);
  PROBE(offsets<Swizzled<64, 128>>);
  PROBE(offsets<Folded<64, 32>>);
  PROBE(offsets<Folded<64, 64>>);
  PROBE(offsets<Padded<64, 32>>);
  PROBE(copy_in<Swizzled<32, 64>, kZero>);
  PROBE(copy_in<Swizzled<16, 16>, kZero>);
  PROBE(copy_in<Padded<24, 32>, kZero>);
  PROBE(copy_in<Swizzled<32, 64>, kStale>);
  PROBE(copy_in<Swizzled<32, 64>, kElements>);
  PROBE(copy_out<Swizzled<32, 64>, false>);
  PROBE(copy_out<Padded<24, 32>, false>);
  PROBE(copy_out<Swizzled<32, 64>, true>);
  if constexpr (kSm == 70) {
    PROBE(m8n8k4<false>);
    PROBE(m8n8k4<true>);
  } else {
    PROBE(m16n8k8<Half>);
    PROBE(ldmatrix<2, false>);
    PROBE(ldmatrix<4, false>);
    PROBE(ldmatrix<4, true>);
    PROBE(abt<Half, 16, 32, 16>);
    PROBE(ab<Half, 16, 32, 32>);
  }
  if constexpr (kSm == 80) {
    PROBE(m16n8k8<BFloat>);
    PROBE(m16n8k16<Half>);
    PROBE(m16n8k16<BFloat>);
    PROBE(cp_async<Chunk>);
    MATMUL_PROBES(BFloat);
  }
  throw std::invalid_argument("there is no probe named " + name);
}

}  // namespace

// The five arrays are those of Arguments. Gives the error, or null.
VOLTUR_EXPORT const char* voltur_probe(const char* name, int blocks, int threads,
                                       void* const* arrays, const size_t* bytes) {
  static thread_local std::string error;
  try {
    Buffers buffers;
    const auto input = [&](int i) { return buffers.input(arrays[i], bytes[i]); };
    const Arguments args{input(0), input(1), input(2), static_cast<const int*>(input(3)),
                         buffers.output(arrays[4], bytes[4])};
    launch(find_probe<VOLTUR_ARCHITECTURE>(name), {blocks, threads, kSharedBytes}, nullptr, args);
    buffers.read_back(arrays[4], args.out, bytes[4]);
    return nullptr;
  } catch (const std::exception& failure) {
    error = failure.what();
    return error.c_str();
  }
}

}  // namespace voltur::probes

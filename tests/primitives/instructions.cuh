// Probes of single instructions. A block is one warp, except in the race.
#pragma once

#include "cuda/common/byte_format.cuh"
#include "probe.cuh"

namespace voltur::probes {

// c += a[step] * b[step], for options[0] steps.
template <int kA, int kB, int kC, class Mma>
VOLTUR_DEVICE void mma_steps(const Arguments& args, Mma mma) {
  uint32_t a[kA], b[kB];
  float c[kC];
  load_registers(c, args.c, lane_index());
  const int steps = load<int>(args.options, 0);
#pragma unroll 1
  for (int step = 0; step < steps; ++step) {
    load_registers(a, args.a, step * kWarpSize + lane_index());
    load_registers(b, args.b, step * kWarpSize + lane_index());
    mma(c, a, b);
  }
  store_registers(args.out, lane_index(), c);
}

template <class T>
VOLTUR_PROBE m16n8k8(Arguments args) {
  mma_steps<2, 1, 4>(args, [](auto& c, auto& a, auto& b) { mma_16x8x8<T>(c, a, b[0]); });
}

template <class T>
VOLTUR_PROBE m16n8k16(Arguments args) {
  mma_steps<4, 2, 4>(args, [](auto& c, auto& a, auto& b) { mma_16x8x16<T>(c, a, b); });
}

template <bool kRowMajorB>
VOLTUR_PROBE m8n8k4(Arguments args) {
  mma_steps<2, 2, 8>(args, [](auto& c, auto& a, auto& b) { mma_8x8x4<kRowMajorB>(c, a, b); });
}

// Shared memory is a, 32 rows of 16 bytes. Each lane gives the row that b names.
template <int kCount, bool kTransposed>
VOLTUR_PROBE ldmatrix(Arguments args) {
  shared_store(16 * lane_index(), load<Chunk>(args.a, lane_index()));
  sync_block();
  const uint32_t row = load<uint32_t>(args.b, lane_index());
  store(args.out, lane_index(), load_matrices<kCount, kTransposed>(16 * row));
}

// Shared memory is a. Each lane copies its chunk of b over it, or zeros where c is zero.
template <class Bytes16>
VOLTUR_PROBE cp_async(Arguments args) {
  const uint32_t lane = lane_index();
  shared_store(16 * lane, load<Bytes16>(args.a, lane));
  sync_block();
  copy_async(16 * lane, static_cast<const Bytes16*>(args.b) + lane, load<int>(args.c, lane) != 0);
  wait_async_copies();
  sync_block();
  store(args.out, lane, shared_load<Bytes16>(16 * lane));
}

VOLTUR_PROBE shuffles(Arguments args) {
  const uint32_t value = load<uint32_t>(args.a, lane_index());
  const uint32_t other = shuffle_xor(value, load<int>(args.options, 0));
  store_registers(args.out, lane_index(), {other, warp_uniform(value)});
}

VOLTUR_PROBE votes(Arguments args) {
  const bool vote = load<int>(args.a, lane_index()) != 0;
  store_registers(args.out, lane_index(), {ballot(vote), uint32_t{any_lane(vote)}});
}

template <int kLanes>
VOLTUR_PROBE reductions(Arguments args) {
  const float value = load<float>(args.a, lane_index());
  store_registers(args.out, lane_index(),
                  {sum_over_lanes(value, kLanes), max_over_lanes<kLanes>(value)});
}

VOLTUR_DEVICE uint32_t grid_lane() { return block_index() * kWarpSize + lane_index(); }

VOLTUR_PROBE permutes(Arguments args) {
  const uint32_t low = load<uint32_t>(args.a, grid_lane());
  const uint32_t high = load<uint32_t>(args.b, grid_lane());
  store_registers(args.out, grid_lane(),
                  {high_halves(low, high), spread_signs(low, high, 0), spread_signs(low, high, 1),
                   spread_signs(low, high, 2), spread_signs(low, high, 3)});
}

template <Dtype kDtype>
VOLTUR_PROBE widen_bytes(Arguments args) {
  const uint32_t word = load<uint32_t>(args.a, grid_lane());
  store_registers(args.out, grid_lane(),
                  {fp16_of_bytes<kDtype>(word, 0), fp16_of_bytes<kDtype>(word, 1)});
}

template <Dtype kDtype>
VOLTUR_PROBE narrow_to_byte(Arguments args) {
  store(args.out, grid_lane(), to_byte(kDtype, load<float>(args.a, grid_lane())));
}

// A pair of numbers, converted together and then singly.
template <class T>
VOLTUR_PROBE narrow(Arguments args) {
  float x[2];
  load_registers(x, args.a, grid_lane());
  const uint32_t singly = from_float<T>(x[0]).bits | uint32_t{from_float<T>(x[1]).bits} << 16;
  store_registers(args.out, grid_lane(), {pack<T>(x[0], x[1]), singly});
}

template <class T>
VOLTUR_PROBE widen(Arguments args) {
  T x[2];
  load_registers(x, args.a, grid_lane());
  float low, high;
  unpack<T>(load<uint32_t>(args.a, grid_lane()), low, high);
  store_registers(args.out, grid_lane(), {low, high, to_float(x[0]), to_float(x[1])});
}

// All threads write to the same two words, so the last one to run wins.
VOLTUR_PROBE race(Arguments args) {
  sync_block();
  store_registers(args.out, 0, {block_index(), thread_index()});
}

}  // namespace voltur::probes

// Spoils recorded calls in one way at a time, and gives them to a host build's handlers. A call
// that cannot be right must be refused. Any other must be refused, or run within its buffers.
// A call whose buffers lie as XLA's fused slices do must give the same bits as any other.
#include <sanitizer/common_interface_defs.h>

#include <cmath>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <set>

#include "recorded.h"
#include "staging.h"

namespace {

using namespace voltur;

enum class Expect { kRuns, kRefused, kEither };

std::string attempt;  // for the report of a crash
int refused = 0, ran = 0, sliced = 0, failures = 0;

class Memory {
 public:
  char* allocate(size_t bytes) {
    void* data = nullptr;
    require(posix_memalign(&data, 64, bytes) == 0, "out of memory");
    blocks_.emplace_back(data, std::free);
    return static_cast<char*>(std::memset(data, 0, bytes));
  }

 private:
  std::vector<std::unique_ptr<void, void (*)(void*)>> blocks_;
};

// Each buffer has an allocation of its own, until arrange(call, memory) moves it. Gives the
// results' bytes, and then the number of copies that staging needed.
template <class Arrange>
std::pair<std::vector<std::string>, int> call_handler(const RecordedCall& recorded,
                                                      Arrange arrange) {
  Memory memory;
  Call call = recorded.placed(
      [&](const RecordedBuffer& buffer, bool) { return memory.allocate(buffer.bytes()); });
  arrange(call, memory);
  for (size_t i = 0; i < call.operands.size(); ++i) {
    const std::vector<char>& contents = recorded.operands[i].contents;
    std::copy_n(contents.data(), std::min(call.operands[i].bytes(), contents.size()),
                static_cast<char*>(call.operands[i].data));
  }
  int copies = 0;
  run_staged(recorded.handler, kHandlers.at(recorded.handler), call, [&](size_t bytes) {
    ++copies;
    return memory.allocate(bytes);
  });
  std::vector<std::string> results;
  for (const RawBuffer& result : call.results) {
    const char* data = static_cast<const char*>(result.data);
    results.emplace_back(data, data + result.bytes());
  }
  return {results, copies};
}

void as_allocated(Call&, Memory&) {}

void fail(const std::string& complaint) {
  ++failures;
  std::cout << attempt << ": " << complaint << std::endl;
}

void slice_call(const RecordedCall& recorded) {
  const auto expected = call_handler(recorded, as_allocated).first;
  const auto expect = [&](const std::string& what, int most_copies, auto arrange) {
    attempt = recorded.handler + " with " + what;
    const auto [results, copies] = call_handler(recorded, arrange);
    ++sliced;
    if (results != expected) fail("the results differ");
    if (copies > most_copies) fail("it made " + std::to_string(copies) + " copies");
  };
  for (const size_t offset : {4, 32}) {
    const int buffers = recorded.operands.size() + recorded.results.size();
    expect("offset " + std::to_string(offset), offset == 4 ? buffers : 0, [&](Call& c, Memory& m) {
      for (auto* side : {&c.operands, &c.results}) {
        for (RawBuffer& b : *side) {
          if (b.data != nullptr) b.data = m.allocate(b.bytes() + offset) + offset;
        }
      }
    });
  }
  for (size_t r = 0; r < recorded.results.size(); ++r) {
    for (size_t o = 0; o < recorded.operands.size(); ++o) {
      const size_t result = recorded.results[r].bytes(), operand = recorded.operands[o].bytes();
      if (result == 0 || operand == 0) continue;
      for (const size_t offset : {0, 32}) {
        const bool in_place = offset == 0 && updated_operand(recorded.handler, r) == o;
        expect("result " + std::to_string(r) + " over operand " + std::to_string(o), !in_place,
               [&](Call& c, Memory& m) {
                 char* both = m.allocate(std::max(result, operand) + offset);
                 c.operands[o].data = both;
                 c.results[r].data = both + offset;
               });
      }
    }
  }
}

template <class Spoil>
void attempt_with(RecordedCall call, const std::string& what, Expect expect, Spoil spoil) {
  attempt = call.handler + " with " + what;
  spoil(call);
  std::string complaint;
  try {
    call_handler(call, as_allocated);
    ++ran;
    if (expect == Expect::kRefused) complaint = "it ran";
  } catch (const std::invalid_argument& error) {
    ++refused;
    if (expect == Expect::kRuns) complaint = error.what();
  } catch (const std::exception& error) {
    complaint = error.what();
  }
  if (!complaint.empty()) fail(complaint);
}

using Side = std::vector<RecordedBuffer> RecordedCall::*;

void spoil_buffer(const RecordedCall& call, Side side, size_t index, const std::string& name) {
  const auto change = [&](const std::string& what, Expect expect, auto spoil) {
    attempt_with(call, name + " " + what, expect,
                 [&](RecordedCall& c) { spoil((c.*side)[index]); });
  };
  const RecordedBuffer& given = (call.*side)[index];
  if (given.bytes() == 0) {
    for (size_t rank = 0; rank <= 6; ++rank) {
      change("of one element in rank " + std::to_string(rank), Expect::kEither,
             [&](RecordedBuffer& b) { b.shape.assign(rank, 1); });
    }
    return;
  }
  change("empty", Expect::kEither, [](RecordedBuffer& b) { b.shape = {0}; });
  change("a scalar", Expect::kRefused, [](RecordedBuffer& b) { b.shape = {}; });
  change("an axis less", Expect::kRefused, [](RecordedBuffer& b) { b.shape.pop_back(); });
  change("an axis more", Expect::kRefused, [](RecordedBuffer& b) { b.shape.push_back(3); });
  change("in an unknown dtype", Expect::kRefused, [](RecordedBuffer& b) { b.dtype = {}; });
  for (int dtype = 0; dtype <= static_cast<int>(Dtype::kE5M2); ++dtype) {
    if (Dtype{dtype} == given.dtype) continue;
    change("in dtype " + std::to_string(dtype), Expect::kEither,
           [&](RecordedBuffer& b) { b.dtype = Dtype{dtype}; });
  }
  for (size_t axis = 0; axis < given.shape.size(); ++axis) {
    const int64_t size = given.shape[axis];
    for (int64_t other : std::set{int64_t{1}, size - 8, size - 1, size + 1, size + 8}) {
      if (other < 1 || other == size) continue;
      change("of size " + std::to_string(other) + " on axis " + std::to_string(axis),
             Expect::kEither, [&](RecordedBuffer& b) { b.shape[axis] = other; });
    }
  }
}

// Sizes that agree with each other get past the comparisons, to the rules of the kernels.
void spoil_alike(const RecordedCall& call) {
  std::set<int64_t> sizes;
  const auto for_each_size = [](auto& c, auto visit) {
    for (auto* buffers : {&c.operands, &c.results}) {
      for (auto& buffer : *buffers) std::for_each(buffer.shape.begin(), buffer.shape.end(), visit);
    }
  };
  for_each_size(call, [&](int64_t size) { sizes.insert(size); });
  for (int64_t size : sizes) {
    for (int64_t other : {size - 1, size + 1, size + 4, size + 8, 2 * size}) {
      if (size < 2) continue;
      attempt_with(call, "every " + std::to_string(size) + " as " + std::to_string(other),
                   Expect::kEither, [&](RecordedCall& c) {
                     for_each_size(c, [&](int64_t& axis) { axis = axis == size ? other : axis; });
                   });
    }
  }
}

void spoil_call(const RecordedCall& call) {
  attempt_with(call, "nothing changed", Expect::kRuns, [](RecordedCall&) {});
  for (const Side side : {&RecordedCall::operands, &RecordedCall::results}) {
    const std::string kind = side == &RecordedCall::operands ? "operand " : "result ";
    attempt_with(call, "no " + kind, Expect::kRefused, [&](RecordedCall& c) { c.*side = {}; });
    attempt_with(call, "an " + kind + "too many", Expect::kRefused,
                 [&](RecordedCall& c) { (c.*side).push_back({Dtype::kFloat32, {1}, {}}); });
    for (size_t i = 0; i < (call.*side).size(); ++i) {
      spoil_buffer(call, side, i, kind + std::to_string(i));
    }
  }
  for (const auto& number : call.numbers) {
    const std::string& name = number.first;
    attempt_with(call, "no " + name, Expect::kEither,
                 [&](RecordedCall& c) { c.numbers.erase(name); });
    for (double value : {-1.0, 0.0, 0.5, number.second + 1, 1e300, std::nan("")}) {
      attempt_with(call, name + " = " + std::to_string(value), Expect::kEither,
                   [&](RecordedCall& c) { c.numbers[name] = value; });
    }
  }
  spoil_alike(call);
}

}  // namespace

int main() {
  __sanitizer_set_death_callback([] { std::cerr << "Crashed in " << attempt << std::endl; });
  std::set<std::string> reached;
  for (const RecordedCall& call : read_calls()) {
    reached.insert(call.handler);
    spoil_call(call);
    slice_call(call);
  }
  if (plan::has_bfloat16(kLibraryArchitecture)) {  // its matmuls stay with XLA
    reached.insert(
        {"matmul_scale", "matmul_restore", "matmul_mend", "matmul_shallow", "matmul_streaming"});
  }
  for (const auto& [name, _] : kHandlers) {
    if (reached.count(name) > 0) continue;
    ++failures;
    std::cout << name << ": no recorded call reaches it\n";
  }
  std::cout << refused << " refused, " << ran << " ran, " << sliced << " sliced, " << failures
            << " failures\n";
  return failures > 0;
}

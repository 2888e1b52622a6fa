// Handler calls as record.py writes them.
#pragma once

#include <algorithm>
#include <iostream>
#include <map>

#include "handler.h"

namespace voltur {

struct RecordedBuffer {
  std::optional<Dtype> dtype;
  std::vector<int64_t> shape;
  std::vector<char> contents;  // of an operand

  size_t bytes() const {
    size_t size = dtype == Dtype::kBool || dtype >= Dtype::kInt8          ? 1
                  : dtype == Dtype::kFloat16 || dtype == Dtype::kBFloat16 ? 2
                                                                          : 4;
    for (int64_t axis : shape) size *= axis;
    return size;
  }
};

struct RecordedCall {
  std::string handler;
  std::map<std::string, double> numbers;
  std::vector<RecordedBuffer> operands, results;

  // place(buffer, is_result) gives the memory of one that is not empty.
  template <class Place>
  Call placed(Place place) const {
    Call call{nullptr, {}, {}, [this](const char* key) {
                require(numbers.count(key) > 0, "an attribute is missing");
                return numbers.at(key);
              }};
    const auto raw = [&](const RecordedBuffer& buffer, bool is_result) {
      return buffer.bytes() ? RawBuffer{place(buffer, is_result), buffer.shape, buffer.dtype}
                            : RawBuffer{};
    };
    for (const RecordedBuffer& buffer : operands) call.operands.push_back(raw(buffer, false));
    for (const RecordedBuffer& buffer : results) call.results.push_back(raw(buffer, true));
    return call;
  }
};

#define VOLTUR_ENTRY(name) {#name, name},
inline const std::map<std::string, void (*)(const Call&)> kHandlers{VOLTUR_HANDLERS(VOLTUR_ENTRY)};

template <class T>
T read_word() {
  T value{};
  std::cin >> value;
  return value;
}

// A count, and for each a dtype, a rank, the axes and, if `filled`, the bytes.
inline std::vector<RecordedBuffer> read_buffers(bool filled) {
  std::vector<RecordedBuffer> buffers(read_word<size_t>());
  for (RecordedBuffer& buffer : buffers) {
    buffer.dtype = Dtype{read_word<int>()};
    buffer.shape.resize(read_word<size_t>());
    for (int64_t& size : buffer.shape) size = read_word<int64_t>();
    buffer.contents.resize(filled ? buffer.bytes() : 0);
    std::cin.ignore().read(buffer.contents.data(), buffer.contents.size());
  }
  return buffers;
}

inline std::vector<RecordedCall> read_calls() {
  std::vector<RecordedCall> calls;
  for (std::string handler; std::cin >> handler;) {
    std::map<std::string, double> numbers;
    for (int left = read_word<int>(); left > 0; --left) {
      const auto key = read_word<std::string>();
      numbers[key] = std::stod(read_word<std::string>());
    }
    calls.push_back({handler, numbers, read_buffers(true), read_buffers(false)});
  }
  return calls;
}

}  // namespace voltur

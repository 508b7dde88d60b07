// Reads a compiled file, as runtime/container.py does.
#pragma once
#include <array>
#include <cerrno>
#include <cstdio>
#include <cstring>
#include <memory>
#include <string>
#include <vector>

#include "int8cuda.h"

namespace int8cuda {

struct Failure {
  Int8CudaStatus status;
  std::string text;
};

struct Build {
  struct Extent {
    int64_t in_file, in_library, bytes;
  };
  int64_t arch, shared_bytes, needs_relay, library_bytes;
  std::vector<Extent> extents;
  std::vector<int64_t> weights;
};

// zlib's, eight bytes at a time.
inline uint32_t crc32(uint32_t so_far, const char* data, size_t size) {
  static const auto tables = [] {
    std::array<std::array<uint32_t, 256>, 8> made;
    for (uint32_t byte = 0; byte < 256; ++byte)
      for (uint32_t value = byte, bit = 0; bit < 64; ++bit)
        made[bit / 8][byte] = value = value >> 1 ^ (value & 1 ? 0xEDB88320 : 0);
    return made;
  }();
  uint32_t crc = ~so_far;
  for (uint64_t word; size >= 8; data += 8, size -= 8) {
    memcpy(&word, data, 8);
    word ^= crc, crc = 0;
#pragma GCC unroll 8
    for (int i = 0; i < 8; ++i) crc ^= tables[7 - i][word >> 8 * i & 255];
  }
  for (; size; --size) crc = crc >> 8 ^ tables[0][(crc ^ *data++) & 255];
  return ~crc;
}

class CompiledFile {
 public:
  static constexpr int kFormat = 2;

  // It is read whole, so that what runs is what was checked, even if the file changes meanwhile.
  explicit CompiledFile(const std::string& path) {
    const std::unique_ptr<FILE, int (*)(FILE*)> file(fopen(path.c_str(), "rbe"), fclose);
    if (!file) throw Failure{INT8CUDA_BAD_FILE, "cannot read " + path + ": " + strerror(errno)};
    const Failure truncated = {INT8CUDA_BAD_FILE,
                               path + " is truncated or stripped, or is not a compiled model."};
    constexpr char kMagic[] = "tvm-int8cuda";
    constexpr int64_t kMagicBytes = sizeof kMagic - 1, kEnding = 8 + kMagicBytes;
    char ending[kEnding];
    if (fseek(file.get(), -kEnding, SEEK_END) || !fread(ending, kEnding, 1, file.get()) ||
        memcmp(ending + 8, kMagic, kMagicBytes))
      throw truncated;
    const int64_t size = ftell(file.get()) - kEnding, length = number_at(ending);
    if (length < 0 || length > size - 8) throw truncated;
    contents.reset(new char[size]);
    rewind(file.get());
    if (!fread(contents.get(), size, 1, file.get())) throw truncated;

    next_ = &contents[size - length], end_ = next_ + length;
    const char* description = next_;
    if (const int64_t format = next(); format != kFormat)
      throw Failure{
          INT8CUDA_BAD_FILE,
          path + " has file format " + std::to_string(format) +
              ", which this library does not read. Compile and bundle it with one release."};
    if (crc32(crc32(0, contents.get(), size - length - 8), description, length) !=
        number_at(description - 8))
      throw Failure{INT8CUDA_BAD_FILE, path + " is damaged: its checksum does not match."};
    builds.resize(next());
    for (Build& build : builds) {
      build = {next(), next(), next(), next()};
      for (int64_t n = next(); n; --n) build.extents.push_back({next(), next(), next()});
      for (int64_t n = next(); n; --n) build.weights.push_back(next());
    }
  }

  std::unique_ptr<char[]> contents;
  std::vector<Build> builds;

 private:
  static int64_t number_at(const char* bytes) {
    int64_t number;
    return memcpy(&number, bytes, 8), number;
  }

  // The description starts with "format" and "builds", which hold nothing but whole numbers.
  int64_t next() {
    const auto is_digit = [&] { return *next_ >= '0' && *next_ <= '9'; };
    uint64_t number = 0;
    while (next_ < end_ && !is_digit()) ++next_;
    while (next_ < end_ && is_digit()) number = 10 * number + (*next_++ - '0');
    return number;
  }

  const char *next_, *end_;
};

}  // namespace int8cuda

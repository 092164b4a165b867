// The checks that our binary formats share.
#pragma once

#include <cstdint>
#include <cstring>
#include <vector>

#include "c_api/errors.h"

namespace pano {

inline void require_version(int found, int known) {
  if (found == known) return;
  refuse("it has format version " + std::to_string(found) + ", and this release reads " +
         std::to_string(known) + "; upgrade pano-kernels");
}

// The last four bytes are the CRC-32 of the rest, as zlib has it.
inline void require_checksum(const std::vector<char>& bytes) {
  uint32_t table[256], crc = ~0u, stored;
  for (uint32_t byte = 0; byte < 256; ++byte) {
    table[byte] = byte;
    for (int bit = 0; bit < 8; ++bit)
      table[byte] = table[byte] >> 1 ^ (table[byte] & 1 ? 0xedb88320 : 0);
  }
  const size_t length = bytes.size() - sizeof stored;
  for (size_t i = 0; i < length; ++i) crc = table[(crc ^ bytes[i]) & 255] ^ crc >> 8;
  std::memcpy(&stored, &bytes[length], sizeof stored);
  require(stored == ~crc, "it is damaged; copy it again");
}

}  // namespace pano

// How the C API reports a failure.
#pragma once

#include <stdexcept>
#include <string>

namespace pano {

// A message that must be put together goes here, so that a call that succeeds allocates nothing.
[[noreturn]] inline void refuse(const std::string& error) { throw std::invalid_argument(error); }

inline void require(bool condition, const char* error) {
  if (!condition) refuse(error);
}

inline void check_range(const char* name, int value, int most, int least = 1) {
  if (value < least || value > most) {
    refuse(name + (" must be from " + std::to_string(least)) + " to " + std::to_string(most) +
           ", got " + std::to_string(value));
  }
}

inline void check_divisor(const char* name, int divisor, int channels) {
  if (divisor < 1 || channels % divisor) {
    refuse(name + (" must divide " + std::to_string(channels)) + " channels, got " +
           std::to_string(divisor));
  }
}

inline std::string size_text(int height, int width) {
  return std::to_string(height) + "x" + std::to_string(width);
}

inline std::string& last_error() {
  static thread_local std::string error;
  return error;
}

// Exceptions must not reach C.
template <class Work>
int guarded(const char* subject, Work work) {
  try {
    work();
    return 0;
  } catch (const std::exception& error) {
    last_error() = std::string(subject) + ": " + error.what();
    return 1;
  }
}

}  // namespace pano

// A node's attributes. Their serialized form is all that a plugin stores, in memory and in an
// engine.
#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

namespace pano::tensorrt {

enum class Kind : int32_t { kInt32, kFloat32, kText };

struct Attribute {
  Kind kind;
  const void* data;  // need not be aligned
  size_t count;

  size_t bytes() const { return count * (kind == Kind::kText ? 1 : 4); }
};

// Every getter throws, with the attribute's name, if it finds anything but what was asked for.
class Attributes {
 public:
  static std::vector<char> serialize(const std::string& op,
                                     const std::map<std::string, Attribute>& attributes);

  // Refuses the bytes of another op or format version, and damaged ones.
  Attributes(const std::string& op, std::vector<char> serialized);
  Attributes(const Attributes&) = delete;

  const std::vector<char>& serialized() const { return serialized_; }
  bool has(const std::string& name) const { return index_.count(name); }

  // Of `count` values, if that is given.
  const Attribute& get(const std::string& name, Kind kind, std::optional<size_t> count = {}) const;

  std::vector<int> integers(const std::string& name, int least, int most,
                            std::optional<size_t> count = {}) const;
  int integer(const std::string& name, int least, int most, std::optional<int> fallback = {}) const;
  std::array<int, 2> pair(const std::string& name, int least, int most,
                          std::optional<int> fallback = {}) const;
  bool flag(const std::string& name) const { return integer(name, 0, 1, 0); }
  float real(const std::string& name, float fallback) const;
  std::string text(const std::string& name) const;  // empty if absent

 private:
  std::vector<char> serialized_;
  std::map<std::string, Attribute> index_;  // into serialized_
};

}  // namespace pano::tensorrt

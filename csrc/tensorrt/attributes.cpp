// The serialized form is the magic, the version, the op's name, a count, and the attributes. Each
// is its name, its kind, a count and its values. A name is a count and its bytes.
#include "tensorrt/attributes.h"

#include <cstring>

#include "c_api/errors.h"

namespace pano::tensorrt {
namespace {

constexpr char kMagic[] = "PANOPLUG";
constexpr size_t kMagicBytes = sizeof kMagic - 1;
constexpr uint32_t kFormatVersion = 1;
constexpr char kDamaged[] = "its serialized form is damaged; build the engine again";

struct Writer {
  std::vector<char> bytes;

  void append(const void* data, size_t count) {
    const char* first = static_cast<const char*>(data);
    bytes.insert(bytes.end(), first, first + count);
  }
  void word(uint32_t value) { append(&value, sizeof value); }
  void name(const std::string& text) { word(text.size()), append(text.data(), text.size()); }
};

struct Reader {
  const char *next, *end;

  const char* take(size_t count) {
    require(count <= size_t(end - next), kDamaged);
    return (next += count) - count;
  }
  uint32_t word() {
    uint32_t value;
    std::memcpy(&value, take(sizeof value), sizeof value);
    return value;
  }
  std::string name() {
    const uint32_t count = word();
    return {take(count), count};
  }
};

const char* name_of(Kind kind) {
  return kind == Kind::kInt32 ? "int32" : kind == Kind::kFloat32 ? "float32" : "a string";
}

}  // namespace

std::vector<char> Attributes::serialize(const std::string& op,
                                        const std::map<std::string, Attribute>& attributes) {
  Writer out;
  out.append(kMagic, kMagicBytes);
  out.word(kFormatVersion);
  out.name(op);
  out.word(attributes.size());
  for (const auto& [name, each] : attributes) {
    out.name(name);
    out.word(uint32_t(each.kind));
    out.word(each.count);
    out.append(each.data, each.bytes());
  }
  return std::move(out.bytes);
}

Attributes::Attributes(const std::string& op, std::vector<char> serialized)
    : serialized_(std::move(serialized)) {
  const char* first = serialized_.data();
  Reader in = {first, first + serialized_.size()};
  require(
      serialized_.size() >= kMagicBytes && !std::memcmp(in.take(kMagicBytes), kMagic, kMagicBytes),
      "these are not the bytes of a pano_kernels plugin");
  if (const uint32_t version = in.word(); version != kFormatVersion) {
    refuse("it was serialized in format version " + std::to_string(version) +
           ", and this library reads " + std::to_string(kFormatVersion) +
           "; build the engine again with this library");
  }
  if (const std::string stored = in.name(); stored != op)
    refuse("these are the bytes of " + stored);
  for (uint32_t count = in.word(); count > 0; --count) {
    Attribute& each = index_[in.name()];
    each.kind = Kind(in.word());
    each.count = in.word();
    each.data = in.take(each.bytes());
  }
  require(in.next == in.end, kDamaged);
}

const Attribute& Attributes::get(const std::string& name, Kind kind,
                                 std::optional<size_t> count) const {
  if (!has(name)) refuse("the attribute " + name + " is missing");
  const Attribute& found = index_.at(name);
  if (found.kind != kind)
    refuse(name + " must be " + name_of(kind) + ", got " + name_of(found.kind));
  if (count && found.count != *count) {
    refuse(name + " needs " + std::to_string(*count) + " values, got " +
           std::to_string(found.count));
  }
  return found;
}

std::vector<int> Attributes::integers(const std::string& name, int least, int most,
                                      std::optional<size_t> count) const {
  const Attribute& found = get(name, Kind::kInt32, count);
  std::vector<int> values(found.count);
  if (found.count) std::memcpy(values.data(), found.data, found.bytes());
  for (int value : values) check_range(name.c_str(), value, most, least);
  return values;
}

int Attributes::integer(const std::string& name, int least, int most,
                        std::optional<int> fallback) const {
  return fallback && !has(name) ? *fallback : integers(name, least, most, 1)[0];
}

std::array<int, 2> Attributes::pair(const std::string& name, int least, int most,
                                    std::optional<int> fallback) const {
  if (fallback && !has(name)) return {*fallback, *fallback};
  const std::vector<int> values = integers(name, least, most, 2);
  return {values[0], values[1]};
}

float Attributes::real(const std::string& name, float fallback) const {
  if (has(name)) std::memcpy(&fallback, get(name, Kind::kFloat32, 1).data, sizeof fallback);
  return fallback;
}

std::string Attributes::text(const std::string& name) const {
  if (!has(name)) return {};
  const Attribute& found = get(name, Kind::kText);
  // The ONNX parser counts the terminator, and other callers may not.
  const std::string text(static_cast<const char*>(found.data), found.count);
  return text.substr(0, text.find('\0'));
}

}  // namespace pano::tensorrt

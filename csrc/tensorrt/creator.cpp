// Registers a creator for each op with TensorRT, when the library is loaded.
#include <sstream>

#include "c_api/errors.h"
#include "tensorrt/plugin.h"

namespace pano::tensorrt {
namespace {

using namespace nvinfer1;

Attribute attribute_of(const PluginField& field) {
  const PluginFieldType type = field.type;
  if (!field.data || field.length < 1) refuse(field.name + std::string(" is empty"));
  if (type != PluginFieldType::kINT32 && type != PluginFieldType::kFLOAT32 &&
      type != PluginFieldType::kCHAR) {
    refuse(field.name + std::string(" is neither int32, float32 nor a string"));
  }
  const Kind kind = type == PluginFieldType::kINT32     ? Kind::kInt32
                    : type == PluginFieldType::kFLOAT32 ? Kind::kFloat32
                                                        : Kind::kText;
  return {kind, field.data, size_t(field.length)};
}

class Creator final : public IPluginCreator {
 public:
  Creator(const OpKind& kind) : kind_(kind) {
    declare(kind.integers, PluginFieldType::kINT32);
    declare(kind.floats, PluginFieldType::kFLOAT32);
    declare(kind.texts, PluginFieldType::kCHAR);
    if (&kind != &kStitch) declare("channels_last", PluginFieldType::kINT32);
    if (kind.has_epilogue) {
      declare("parameters final_parameters", PluginFieldType::kFLOAT32);
      declare("activation final_activation", PluginFieldType::kCHAR);
    }
    for (const auto& [name, type] : types_) fields_.emplace_back(name.c_str(), nullptr, type, 0);
    collection_.nbFields = fields_.size(), collection_.fields = fields_.data();
    getPluginRegistry()->registerCreator(*this, "");
  }

  const char* getPluginName() const noexcept override { return kind_.name; }
  const char* getPluginVersion() const noexcept override { return kPluginVersion; }
  const char* getPluginNamespace() const noexcept override { return namespace_.c_str(); }
  void setPluginNamespace(const char* space) noexcept override { namespace_ = space ? space : ""; }
  const PluginFieldCollection* getFieldNames() noexcept override { return &collection_; }

  IPluginV2* createPlugin(const char* layer, const PluginFieldCollection* given) noexcept override {
    return make(layer, [&] {
      std::map<std::string, Attribute> attributes;
      for (int i = 0; given && i < given->nbFields; ++i) {
        const PluginField& field = given->fields[i];
        require(field.name, "an attribute has no name");
        if (!types_.count(field.name)) refuse(std::string("it has no attribute ") + field.name);
        attributes[field.name] = attribute_of(field);
      }
      return Attributes::serialize(kind_.name, attributes);
    });
  }

  IPluginV2* deserializePlugin(const char* layer, const void* data,
                               size_t bytes) noexcept override {
    const char* first = static_cast<const char*>(data);
    return make(layer, [&] { return std::vector<char>(first, first + (first ? bytes : 0)); });
  }

 private:
  void declare(const char* names, PluginFieldType type) {
    std::istringstream words(names);
    for (std::string name; words >> name;) types_[name] = type;
  }

  template <class Serialize>
  IPluginV2* make(const char* layer, Serialize serialize) const noexcept {
    layer = layer ? layer : "";
    try {
      return make_plugin(kind_, layer, namespace_.c_str(), serialize());
    } catch (const std::exception& error) {
      report(kind_, layer, error.what());
      return nullptr;
    }
  }

  const OpKind& kind_;
  std::map<std::string, PluginFieldType> types_;
  std::vector<PluginField> fields_;
  PluginFieldCollection collection_;
  std::string namespace_;
};

Creator creators[] = {kDeformConv, kDeformLayer, kAttention, kFeedForward,
                      kLayerNorm,  kStitch,      kLabels};

}  // namespace
}  // namespace pano::tensorrt

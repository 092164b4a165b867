// A stand-in for as much of TensorRT as csrc/tensorrt uses, for tests only. driver.cpp plays its
// part.
#pragma once

#include <cuda_runtime.h>

#include <cstddef>
#include <cstdint>
#include <deque>
#include <string>
#include <vector>

namespace nvinfer1 {

enum class DataType : int32_t { kFLOAT, kHALF, kINT8, kINT32 };
enum class TensorFormat : int32_t { kLINEAR, kCHW2 };
enum class DimensionOperation { kSUM, kFLOOR_DIV };
enum class PluginFieldType : int32_t { kFLOAT16, kFLOAT32, kINT32 = 5, kCHAR };

struct Dims {
  int32_t nbDims;
  int64_t d[8];
};

struct PluginTensorDesc {
  Dims dims;
  DataType type;
  TensorFormat format;
};

struct DynamicPluginTensorDesc {
  PluginTensorDesc desc;
  Dims min, max;
};

// It carries its value at run time, which a plugin may see only if that is constant.
class IDimensionExpr {
 public:
  IDimensionExpr(int64_t value, bool constant) : value_(value), constant_(constant) {}
  bool isConstant() const { return constant_; }
  int64_t getConstantValue() const { return constant_ ? value_ : INT64_MIN; }

 private:
  friend class IExprBuilder;
  int64_t value_;
  bool constant_;
};

class IExprBuilder {
 public:
  const IDimensionExpr* constant(int64_t value) { return &made_.emplace_back(value, true); }

  const IDimensionExpr* operation(DimensionOperation kind, const IDimensionExpr& a,
                                  const IDimensionExpr& b) {
    const int64_t value = kind == DimensionOperation::kSUM
                              ? a.value_ + b.value_
                              : (a.value_ - (a.value_ < 0 ? b.value_ - 1 : 0)) / b.value_;
    return &made_.emplace_back(value, a.constant_ && b.constant_);
  }

  // These two are the driver's own.
  const IDimensionExpr* variable(int64_t value) { return &made_.emplace_back(value, false); }
  static int64_t evaluate(const IDimensionExpr& expression) { return expression.value_; }

 private:
  std::deque<IDimensionExpr> made_;
};

struct DimsExprs {
  int32_t nbDims;
  const IDimensionExpr* d[8];
};

struct PluginField {
  const char* name;
  const void* data;
  PluginFieldType type;
  int32_t length;

  PluginField(const char* name, const void* data, PluginFieldType type, int32_t length)
      : name(name), data(data), type(type), length(length) {}
};

struct PluginFieldCollection {
  int32_t nbFields;
  const PluginField* fields;
};

struct Named {
  virtual const char* getPluginVersion() const noexcept = 0;
  virtual const char* getPluginNamespace() const noexcept = 0;
  virtual void setPluginNamespace(const char*) noexcept = 0;
  virtual ~Named() = default;
};

struct IPluginV2 : Named {
  virtual const char* getPluginType() const noexcept = 0;
  virtual int32_t getNbOutputs() const noexcept = 0;
  virtual int32_t initialize() noexcept = 0;
  virtual void terminate() noexcept = 0;
  virtual void destroy() noexcept = 0;
  virtual size_t getSerializationSize() const noexcept = 0;
  virtual void serialize(void*) const noexcept = 0;
};

struct IPluginV2DynamicExt : IPluginV2 {
  using Desc = PluginTensorDesc;
  virtual IPluginV2DynamicExt* clone() const noexcept = 0;
  virtual DataType getOutputDataType(int32_t, const DataType*, int32_t) const noexcept = 0;
  virtual DimsExprs getOutputDimensions(int32_t, const DimsExprs*, int32_t,
                                        IExprBuilder&) noexcept = 0;
  virtual bool supportsFormatCombination(int32_t, const Desc*, int32_t, int32_t) noexcept = 0;
  virtual void configurePlugin(const DynamicPluginTensorDesc*, int32_t,
                               const DynamicPluginTensorDesc*, int32_t) noexcept = 0;
  virtual size_t getWorkspaceSize(const Desc*, int32_t, const Desc*, int32_t) const noexcept = 0;
  virtual int32_t enqueue(const Desc*, const Desc*, const void* const*, void* const*, void*,
                          cudaStream_t) noexcept = 0;
};

struct IPluginCreator : Named {
  virtual const char* getPluginName() const noexcept = 0;
  virtual const PluginFieldCollection* getFieldNames() noexcept = 0;
  virtual IPluginV2* createPlugin(const char*, const PluginFieldCollection*) noexcept = 0;
  virtual IPluginV2* deserializePlugin(const char*, const void*, size_t) noexcept = 0;
};

struct IPluginRegistry {
  std::vector<IPluginCreator*> creators;

  bool registerCreator(IPluginCreator& creator, const char* space) {
    creator.setPluginNamespace(space);
    creators.push_back(&creator);
    return true;
  }
};

struct ILogger {
  enum class Severity { kERROR };
  std::string errors;

  void log(Severity, const char* message) { errors.append(message).append("\n"); }
};

}  // namespace nvinfer1

nvinfer1::IPluginRegistry* getPluginRegistry();
nvinfer1::ILogger* getLogger();

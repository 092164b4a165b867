# The native libraries, without Python or torch:
#   cmake -S csrc -B build -DTENSORRT_ROOT=/where/it/is && cmake --build build -j
cmake_minimum_required(VERSION 3.18)

set(TENSORRT_ROOT "" CACHE PATH "The folder with TensorRT's include/ and lib/, unless it is installed")
option(PANO_TENSORRT "Build what needs TensorRT; without it, only the C API" ON)
if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
  set(PANO_CHOOSES_CHIPS ON)
endif()
project(pano_kernels LANGUAGES CXX CUDA)

if(PANO_CHOOSES_CHIPS)
  # CUDA 13 starts at Turing. Later chips compile the last one's PTX when they load it.
  set(chips 75-real 86)
  if(CMAKE_CUDA_COMPILER_VERSION VERSION_LESS 13)
    list(PREPEND chips 61-real)
  endif()
  set(CMAKE_CUDA_ARCHITECTURES "${chips}" CACHE STRING "The GPUs to compile for" FORCE)
endif()
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY "${CMAKE_BINARY_DIR}")
find_package(CUDAToolkit REQUIRED)

# Static, so a program takes only the kernels that it calls.
file(GLOB sources CONFIGURE_DEPENDS c_api/*.cu cuda/*.cu)
list(FILTER sources EXCLUDE REGEX "/cuda/(boundary|deform|probe)\\.cu$") # only Python calls these
add_library(pano_c_api STATIC ${sources})
target_include_directories(pano_c_api PUBLIC "${CMAKE_CURRENT_SOURCE_DIR}")
target_compile_options(pano_c_api PRIVATE -Wno-deprecated-gpu-targets)
target_link_libraries(pano_c_api PUBLIC CUDA::cudart_static)
set_target_properties(pano_c_api PROPERTIES CUDA_STANDARD 11 CUDA_VISIBILITY_PRESET hidden)

if(PANO_TENSORRT)
  find_path(TENSORRT_INCLUDE_DIR NvInferRuntime.h HINTS "${TENSORRT_ROOT}" PATH_SUFFIXES include)
  find_library(TENSORRT_LIBRARY nvinfer HINTS "${TENSORRT_ROOT}" PATH_SUFFIXES lib lib64)
  if(NOT TENSORRT_INCLUDE_DIR OR NOT TENSORRT_LIBRARY)
    message(FATAL_ERROR "TensorRT's NvInferRuntime.h and libnvinfer were not both found. Give their "
                        "folder as -DTENSORRT_ROOT=..., or build only the C API with -DPANO_TENSORRT=OFF.")
  endif()
  add_library(TensorRT::nvinfer UNKNOWN IMPORTED)
  set_target_properties(TensorRT::nvinfer PROPERTIES
    IMPORTED_LOCATION "${TENSORRT_LIBRARY}"
    INTERFACE_INCLUDE_DIRECTORIES "${TENSORRT_INCLUDE_DIR}")
  add_subdirectory(tensorrt)
endif()

if(EXISTS "${CMAKE_CURRENT_SOURCE_DIR}/runtime/CMakeLists.txt")
  add_subdirectory(runtime)
endif()

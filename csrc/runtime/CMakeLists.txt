add_library(pano_runtime SHARED engine.cu enet/enet.cu frames.cu runtime.cu tensorrt.cpp)
target_include_directories(pano_runtime PUBLIC "${PROJECT_SOURCE_DIR}")
target_link_libraries(pano_runtime PRIVATE pano_c_api)
target_link_options(pano_runtime PRIVATE "LINKER:--no-undefined")
if(TARGET TensorRT::nvinfer)
  target_compile_definitions(pano_runtime PRIVATE PANO_TENSORRT)
  target_link_libraries(pano_runtime PRIVATE TensorRT::nvinfer ${CMAKE_DL_LIBS})
endif()

add_executable(pano_bench programs/bench.cu)
target_link_libraries(pano_bench PRIVATE pano_runtime)

set_target_properties(pano_runtime pano_bench PROPERTIES
  CUDA_STANDARD 11 CUDA_VISIBILITY_PRESET hidden CXX_STANDARD 17 CXX_VISIBILITY_PRESET hidden)
foreach(target pano_runtime pano_bench)
  target_compile_options(${target} PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:-Wno-deprecated-gpu-targets>)
endforeach()

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_library(pano_plugins SHARED ${sources})
target_compile_features(pano_plugins PRIVATE cxx_std_17)
# IPluginV2DynamicExt is deprecated from TensorRT 10 on, but is the one interface that 8.6 shares.
target_compile_options(pano_plugins PRIVATE -Wall -Wno-deprecated-declarations)
target_link_libraries(pano_plugins PRIVATE pano_c_api TensorRT::nvinfer)
# It keeps its own copy of the C API apart from a program's, and stays loaded, since TensorRT's
# registry points into it.
target_link_options(pano_plugins PRIVATE "LINKER:--exclude-libs,ALL,--no-undefined,-z,nodelete")
set_target_properties(pano_plugins PROPERTIES CXX_VISIBILITY_PRESET hidden)

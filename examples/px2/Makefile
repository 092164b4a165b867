# On the board: make, or make TENSORRT=/where/it/is. libpano.a alone needs no TensorRT.
NVCC ?= nvcc
CSRC ?= ../../csrc
TENSORRT ?= /usr
FLAGS := -std=c++11 -O3 -I$(CSRC) -Wno-deprecated-gpu-targets \
	-gencode arch=compute_61,code=sm_61 -gencode arch=compute_62,code=sm_62

segment: segment.cpp libpano.a
	$(NVCC) $(FLAGS) -I$(TENSORRT)/include -L$(TENSORRT)/lib $^ -lnvinfer -o $@

libpano.a: $(wildcard $(CSRC)/c_api/*.cu) \
		$(patsubst %,$(CSRC)/cuda/%.cu,copy deform_layer resample upsample)
	$(NVCC) $(FLAGS) -lib $^ -o $@

# On the board: make, or make TENSORRT=/where/it/is. With TENSORRT= the programs need none, and run
# only .enet files. After changing it, make clean.
NVCC ?= nvcc
CSRC ?= ../../csrc
TENSORRT ?= /usr
CHIPS ?= 61 62
FLAGS := -std=c++11 -O3 -I$(CSRC) -Wno-deprecated-gpu-targets \
	$(foreach chip,$(CHIPS),-gencode arch=compute_$(chip),code=sm_$(chip))
ifneq ($(TENSORRT),)
FLAGS += -DPANO_TENSORRT -I$(TENSORRT)/include
LIBRARIES := -L$(TENSORRT)/lib -lnvinfer -ldl
endif
HEADERS := $(wildcard $(addprefix $(CSRC)/,*/*.h */*.cuh runtime/*/*.h runtime/*/*.cuh))
C_API := $(patsubst $(CSRC)/%.cu,%,$(wildcard $(CSRC)/c_api/*.cu)) \
	$(addprefix cuda/,copy deform_conv deform_layer resample transformer upsample)
RUNTIME := c_api/pano cuda/resample cuda/upsample \
	$(addprefix runtime/,runtime frames engine tensorrt enet/enet)

.PHONY: all clean
all: segment pano_bench

segment: $(dir $(firstword $(MAKEFILE_LIST)))segment.cpp libpano_runtime.a
pano_bench: build/runtime/programs/bench.o libpano_runtime.a
segment pano_bench:
	$(NVCC) $(FLAGS) $^ $(LIBRARIES) -o $@

libpano.a: $(C_API:%=build/%.o)
libpano_runtime.a: $(RUNTIME:%=build/%.o)
libpano.a libpano_runtime.a:
	$(NVCC) $(FLAGS) -lib $^ -o $@

COMPILE = mkdir -p $(@D) && $(NVCC) $(FLAGS) -c $< -o $@
build/%.o: $(CSRC)/%.cu $(HEADERS)
	$(COMPILE)
build/%.o: $(CSRC)/%.cpp $(HEADERS)
	$(COMPILE)

clean:
	rm -rf build segment pano_bench libpano.a libpano_runtime.a

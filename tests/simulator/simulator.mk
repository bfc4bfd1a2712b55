# Builds the GPU simulator into bin/. Paths are relative to the repository's root.

SIM_SRC := tests/simulator
SIM_OUT := bin/simulator
SIM_CC := gcc -std=gnu11 -O2 -s -Wall -Wextra -D_GNU_SOURCE
SIM_CHANNEL := $(SIM_SRC)/c/channel.c $(wildcard $(SIM_SRC)/c/*.h) $(SIM_SRC)/simulator.mk
SIM_GO := $(shell find $(SIM_SRC) internal/node internal/proc internal/size -name '*.go' ! -name '*_test.go') go.mod

# A running test may be using the old output, so each is written aside and renamed.
sim_atomic = mkdir -p $(@D) && $(1) -o $@.$$$$ $(2) && mv -f $@.$$$$ $@

.PHONY: simulator
simulator: bin/gpusim $(addprefix $(SIM_OUT)/,libnvidia-ml.so.1 libcuda.so.1 gpu-client nvidia-cuda-mps-control nvidia-cuda-mps-server) ## Build the GPU simulator

bin/gpusim $(SIM_OUT)/nvidia-cuda-mps-control $(SIM_OUT)/nvidia-cuda-mps-server: $(SIM_GO)
	@echo "build $@"
	@$(call sim_atomic,CGO_ENABLED=0 go build -buildvcs=false -ldflags=-s,./$(SIM_SRC)/cmd/$(@F))

# NVML's header comes with go-nvml. Calling a missing symbol kills a go-nvml
# process, so each function that it declares gets a weak fallback.
$(SIM_OUT)/libnvidia-ml.so.1: $(wildcard $(SIM_SRC)/c/nvml*.c) $(SIM_CHANNEL)
	@echo "build $@"
	@go mod download github.com/NVIDIA/go-nvml
	@include=$$(go list -m -f '{{.Dir}}' github.com/NVIDIA/go-nvml)/pkg/nvml && mkdir -p $(@D) && \
	sed -nE 's/.*nvmlReturn_t +(DECLDIR +)?(nvml[A-Za-z0-9_]+) *\(.*/__attribute__((weak)) int \2(void) { return unsimulated("\2"); }/p' "$$include/nvml.h" | \
	sort -u | sed '1i int unsimulated(const char *);' | \
	($(call sim_atomic,$(SIM_CC) -shared -fPIC -pthread -Xlinker -Bsymbolic -Xlinker -soname=$(@F) -isystem "$$include",$(filter %.c,$^) -x c -))

$(SIM_OUT)/libcuda.so.1: $(SIM_SRC)/c/cuda.c $(SIM_SRC)/c/cuda_init.c $(SIM_CHANNEL)
	@echo "build $@"
	@$(call sim_atomic,$(SIM_CC) -shared -fPIC -pthread -Xlinker -Bsymbolic -Xlinker -soname=$(@F),$(filter %.c,$^))

$(SIM_OUT)/gpu-client: $(SIM_SRC)/c/gpu_client.c $(SIM_SRC)/c/cuda.c $(SIM_SRC)/c/cuda_init.c $(SIM_CHANNEL)
	@echo "build $@"
	@$(call sim_atomic,$(SIM_CC) -static -pthread,$(filter %.c,$^))

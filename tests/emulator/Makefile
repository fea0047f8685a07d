# Builds the stand-ins into $(OUT), against NVIDIA's own headers in $(TOOLKIT). scripts/emulate-cuda runs it.
#
# Each library has a folder, so that a machine can lack one. An empty file stops the loader's search, so those in
# `hidden` keep a program from being linked to the machine's real libraries, and hide.so keeps it from opening them.

DRIVER := blocks copies host_compiler launches machine memory records scheduler streams
NCCL := board clique nccl operation
FLAGS := -std=c++20 -O1 -g1 -fPIC -pthread -Wall -Wextra -Werror -U_FORTIFY_SOURCE -isystem $(TOOLKIT)/include
HIDDEN := libcuda.so libcuda.so.1 libnccl.so libnccl.so.2 libnvrtc.so $(addprefix libnvrtc.so.,11.2 12 13 14)
LINK := g++ -shared -pthread -Wl,-z,nodelete
CUBLASLT := $(OUT)/cublaslt/libcublasLt.so.13

all: $(OUT)/collectives $(OUT)/mistakes $(OUT)/product_mistakes $(OUT)/hide.so
	mkdir -p $(OUT)/kernels $(OUT)/include $(OUT)/hidden
	cp device/* $(OUT)/include
	cd $(OUT)/hidden && touch $(HIDDEN)

$(OUT)/%.o: %.cpp
	mkdir -p $(@D)
	g++ $(FLAGS) -c $< -o $@

# hide.cpp needs its last call made as a jump.
$(OUT)/hide.o: FLAGS += -O2
$(OUT)/product.o: FLAGS += -O3 -march=native -fno-strict-aliasing

$(OUT)/driver/libcuda.so.1: $(DRIVER:%=$(OUT)/%.o)
	mkdir -p $(@D)
	$(LINK) -Wl,-soname,$(@F) $^ -ldl -o $@

$(OUT)/nvrtc/libnvrtc.so.13: $(OUT)/nvrtc.o
	mkdir -p $(@D)
	$(LINK) $^ -ldl -o $@

$(OUT)/nccl/libnccl.so.2: $(NCCL:%=$(OUT)/%.o) $(OUT)/driver/libcuda.so.1
	mkdir -p $(@D)
	$(LINK) -Wl,-soname,$(@F) $^ -o $@

$(CUBLASLT): $(OUT)/cublaslt.o $(OUT)/product.o $(OUT)/driver/libcuda.so.1
	mkdir -p $(@D)
	$(LINK) $^ -o $@

$(OUT)/hide.so: $(OUT)/hide.o
	$(LINK) -Wl,--as-needed $^ -ldl -o $@

$(OUT)/collectives: $(OUT)/collectives.o $(OUT)/driver/libcuda.so.1 $(OUT)/nccl/libnccl.so.2
	g++ -pthread $^ -o $@

$(OUT)/product_mistakes: $(OUT)/product_mistakes.o $(OUT)/driver/libcuda.so.1 $(OUT)/nccl/libnccl.so.2 $(CUBLASLT)
	g++ -pthread $^ -o $@

$(OUT)/mistakes: $(OUT)/mistakes.o $(OUT)/driver/libcuda.so.1 $(OUT)/nvrtc/libnvrtc.so.13 $(OUT)/nccl/libnccl.so.2
	g++ -pthread $^ -o $@

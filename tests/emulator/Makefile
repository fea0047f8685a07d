# Builds the stand-ins into $(OUT), against NVIDIA's own headers in $(TOOLKIT). scripts/emulate-cuda runs it.
#
# Each library has a folder, so that a machine can lack one. An empty file stops the loader's search, so those in
# `hidden` keep a program from finding the machine's real libraries.

DRIVER := blocks copies host_compiler launches machine memory records scheduler streams
FLAGS := -std=c++20 -O1 -g1 -fPIC -pthread -Wall -Wextra -Werror -U_FORTIFY_SOURCE -isystem $(TOOLKIT)/include
HIDDEN := libcuda.so libcuda.so.1 libnccl.so libnccl.so.2 libnvrtc.so $(addprefix libnvrtc.so.,11.2 12 13 14)
LINK := g++ -shared -pthread -Wl,-z,nodelete

all: $(OUT)/driver/libcuda.so.1 $(OUT)/nvrtc/libnvrtc.so.13 $(OUT)/nccl/libnccl.so.2 $(OUT)/mistakes
	mkdir -p $(OUT)/kernels $(OUT)/include $(OUT)/hidden
	cp device/* $(OUT)/include
	cd $(OUT)/hidden && touch $(HIDDEN)

$(OUT)/%.o: %.cpp
	mkdir -p $(@D)
	g++ $(FLAGS) -c $< -o $@

$(OUT)/driver/libcuda.so.1: $(DRIVER:%=$(OUT)/%.o)
	mkdir -p $(@D)
	$(LINK) -Wl,-soname,$(@F) $^ -ldl -o $@

$(OUT)/nvrtc/libnvrtc.so.13: $(OUT)/nvrtc.o
	mkdir -p $(@D)
	$(LINK) $^ -ldl -o $@

$(OUT)/nccl/libnccl.so.2: $(OUT)/nccl.o $(OUT)/driver/libcuda.so.1
	mkdir -p $(@D)
	$(LINK) -Wl,-soname,$(@F) $^ -o $@

$(OUT)/mistakes: $(OUT)/mistakes.o $(OUT)/driver/libcuda.so.1 $(OUT)/nvrtc/libnvrtc.so.13 $(OUT)/nccl/libnccl.so.2
	g++ -pthread $^ -o $@

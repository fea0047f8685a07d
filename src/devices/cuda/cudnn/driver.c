// A libcuda.so.1 for tests.rs. cuDNN compiles plans for a described GPU only if it finds these functions, and only if
// loading the compiled kernels seems to succeed. Nothing can be launched.

// What loading a kernel returns, on the calling thread.
static __thread int load_result;
void set_load_result(int result) { load_result = result; }

int cuLibraryLoadData(void **library) { *library = library; return load_result; }
int cuLibraryGetKernel(void **kernel) { *kernel = kernel; return 0; }
int cuKernelGetFunction(void **function) { *function = function; return 0; }
int cuLibraryUnload(void) { return 0; }
int cuKernelSetAttribute(void) { return 0; }
int cuDriverGetVersion(int *version) { *version = 13000; return 0; }
int cuGetErrorName(int result, const char **name) { *name = result == 2 ? "CUDA_ERROR_OUT_OF_MEMORY" : ""; return 0; }
int cuGetErrorString(int result, const char **text) { *text = result == 2 ? "out of memory" : ""; return 0; }

// These return CUDA_ERROR_NO_DEVICE.
#define ABSENT(name) int name(void) { return 100; }
ABSENT(cuCtxGetCurrent) ABSENT(cuCtxGetLimit) ABSENT(cuCtxPopCurrent) ABSENT(cuCtxPushCurrent) ABSENT(cuDeviceGet)
ABSENT(cuDeviceGetCount) ABSENT(cuKernelGetAttribute) ABSENT(cuLaunchCooperativeKernel) ABSENT(cuLaunchKernel)
ABSENT(cuLaunchKernelEx) ABSENT(cuLibraryLoadFromFile) ABSENT(cuLinkAddData) ABSENT(cuLinkComplete)
ABSENT(cuLinkCreate) ABSENT(cuLinkDestroy) ABSENT(cuOccupancyMaxPotentialClusterSize) ABSENT(cuStreamGetCtx)

// Stands in for the CUDA driver, the CUDA runtime, cuBLAS and NCCL. It hands out addresses that
// no memory backs, keeps count of what it is asked to do, and runs nothing.
//
// Only the calls whose results a caller reads are written here. build.py makes every other call
// return success. A function may leave out the trailing parameters that it does not use.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <driver_types.h>
#include <library_types.h>
#include <stdatomic.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

enum { SUCCESS = 0, INVALID_VALUE = 1, OUT_OF_MEMORY = 2, NOT_SUPPORTED = 801 };

// Defines a call whose only result is `value`, written to its first parameter.
#define GIVES(name, type, value) \
    int name(type *result) { *result = (value); return SUCCESS; }
// Defines a call that adds one to a counter.
#define COUNTS(name, counter) \
    int name(void) { counter++; return SUCCESS; }

// ---- What counting.py reads ----

atomic_long null_launches, null_waits;

// If set, it is told of each matmul. `accumulates` means that the output is read as well.
void (*null_on_matmul)(long m, long n, long k, long batch, int input_bytes, int output_bytes,
                       int accumulates);

// ---- The card, as cards.py describes it ----

static long card(const char *variable) { return atol(getenv(variable)); }
static size_t total_memory(void) { return (size_t)card("NULL_GPU_MEMORY_MIB") << 20; }
static size_t taken_memory(void) { return (size_t)card("NULL_GPU_TAKEN_MIB") << 20; }
static _Thread_local int current_device;

static int attribute(enum cudaDeviceAttr which) {
    int shared = card("NULL_GPU_SHARED_KIB") << 10;
    switch (which) {
    case cudaDevAttrComputeCapabilityMajor: return card("NULL_GPU_CAPABILITY") / 10;
    case cudaDevAttrComputeCapabilityMinor: return card("NULL_GPU_CAPABILITY") % 10;
    case cudaDevAttrMultiProcessorCount: return card("NULL_GPU_MULTIPROCESSORS");
    case cudaDevAttrMaxThreadsPerMultiProcessor: return card("NULL_GPU_THREADS");
    case cudaDevAttrMaxSharedMemoryPerBlockOptin: return shared;
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor: return shared + 1024;
    case cudaDevAttrMaxSharedMemoryPerBlock: return 48 << 10;
    case cudaDevAttrMaxThreadsPerBlock:
    case cudaDevAttrMaxBlockDimX:
    case cudaDevAttrMaxBlockDimY: return 1024;
    case cudaDevAttrMaxBlockDimZ: return 64;
    case cudaDevAttrMaxGridDimX: return INT32_MAX;
    case cudaDevAttrMaxGridDimY:
    case cudaDevAttrMaxGridDimZ: return UINT16_MAX;
    case cudaDevAttrMaxRegistersPerBlock:
    case cudaDevAttrMaxRegistersPerMultiprocessor: return 1 << 16;
    case cudaDevAttrWarpSize: return 32;
    case cudaDevAttrMaxBlocksPerMultiprocessor: return 16;
    // Callers only need these not to be zero.
    case cudaDevAttrClockRate:
    case cudaDevAttrMemoryClockRate:
    case cudaDevAttrL2CacheSize: return 1 << 21;
    case cudaDevAttrGlobalMemoryBusWidth: return 256;
    default: return 0;
    }
}

int cudaDeviceGetAttribute(int *value, int which) { *value = attribute(which); return SUCCESS; }
int cuDeviceGetAttribute(int *value, int which) { return cudaDeviceGetAttribute(value, which); }

// CUDA 12's header gives this function the suffix _v2.
int cudaGetDeviceProperties(struct cudaDeviceProp *out) {
    *out = (struct cudaDeviceProp){
        .totalGlobalMem = total_memory(),
        .major = attribute(cudaDevAttrComputeCapabilityMajor),
        .minor = attribute(cudaDevAttrComputeCapabilityMinor),
        .multiProcessorCount = attribute(cudaDevAttrMultiProcessorCount),
        .maxThreadsPerMultiProcessor = attribute(cudaDevAttrMaxThreadsPerMultiProcessor),
        .maxBlocksPerMultiProcessor = attribute(cudaDevAttrMaxBlocksPerMultiprocessor),
        .maxThreadsPerBlock = attribute(cudaDevAttrMaxThreadsPerBlock),
        .sharedMemPerBlock = attribute(cudaDevAttrMaxSharedMemoryPerBlock),
        .sharedMemPerBlockOptin = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin),
        .sharedMemPerMultiprocessor = attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor),
        .regsPerBlock = attribute(cudaDevAttrMaxRegistersPerBlock),
        .regsPerMultiprocessor = attribute(cudaDevAttrMaxRegistersPerMultiprocessor),
        .warpSize = attribute(cudaDevAttrWarpSize),
        .l2CacheSize = attribute(cudaDevAttrL2CacheSize),
        .memoryBusWidth = attribute(cudaDevAttrGlobalMemoryBusWidth),
    };
    for (int axis = 0; axis < 3; axis++) {
        out->maxThreadsDim[axis] = attribute(cudaDevAttrMaxBlockDimX + axis);
        out->maxGridSize[axis] = attribute(cudaDevAttrMaxGridDimX + axis);
    }
    strncpy(out->name, getenv("NULL_GPU_NAME"), sizeof out->name - 1);
    return SUCCESS;
}
int cudaGetDeviceProperties_v2(struct cudaDeviceProp *out) { return cudaGetDeviceProperties(out); }

GIVES(cudaGetDeviceCount, int, card("NULL_GPU_COUNT"))
GIVES(cudaGetDevice, int, current_device)
GIVES(cuCtxGetDevice, int, current_device)
GIVES(cudaDriverGetVersion, int, CUDART_VERSION)
GIVES(cudaRuntimeGetVersion, int, CUDART_VERSION)
GIVES(cuDriverGetVersion, int, CUDART_VERSION)
int cudaSetDevice(int device) { current_device = device; return SUCCESS; }
int cuDeviceGet(int *device, int ordinal) { *device = ordinal; return SUCCESS; }

int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *active) {
    *flags = 0, *active = 1;
    return SUCCESS;
}

// ---- Memory ----

// Device addresses come from a range that the host does not use, and none is given out twice.
// An allocation's size is kept by its first page, so that freeing it can give the size back.
#define FIRST_ADDRESS (1UL << 44)
#define PAGE (2UL << 20)
static atomic_size_t pages_given, used;
static size_t size_at_page[FIRST_ADDRESS / PAGE];

static int on_device(const void *pointer) { return (uintptr_t)pointer / FIRST_ADDRESS == 1; }
static size_t *size_of(void *pointer) { return &size_at_page[(uintptr_t)pointer % FIRST_ADDRESS / PAGE]; }

int cuMemAddressReserve(void **pointer, size_t bytes) {
    *pointer = (void *)(FIRST_ADDRESS + atomic_fetch_add(&pages_given, bytes / PAGE + 1) * PAGE);
    return SUCCESS;
}

// Expandable segments take memory through these two. A handle is just the size.
int cuMemCreate(size_t *handle, size_t bytes) {
    if (taken_memory() + used + bytes > total_memory()) return OUT_OF_MEMORY;
    used += *handle = bytes;
    return SUCCESS;
}
int cuMemRelease(size_t handle) { used -= handle; return SUCCESS; }
GIVES(cuMemGetAllocationGranularity, size_t, PAGE)

int cudaMalloc(void **pointer, size_t bytes) {
    size_t handle;
    if (cuMemCreate(&handle, bytes) != SUCCESS) return OUT_OF_MEMORY;
    cuMemAddressReserve(pointer, bytes);
    *size_of(*pointer) = handle;
    return SUCCESS;
}
int cudaFree(void *pointer) { return pointer ? cuMemRelease(*size_of(pointer)) : SUCCESS; }

int cudaMemGetInfo(size_t *available, size_t *total) {
    *total = total_memory(), *available = total_memory() - used;
    return SUCCESS;
}

int cudaHostAlloc(void **pointer, size_t bytes) {
    return posix_memalign(pointer, 4096, bytes) ? OUT_OF_MEMORY : SUCCESS;
}
int cudaFreeHost(void *pointer) { free(pointer); return SUCCESS; }

int cudaPointerGetAttributes(struct cudaPointerAttributes *out, void *pointer) {
    out->type = on_device(pointer) ? cudaMemoryTypeDevice : cudaMemoryTypeUnregistered;
    out->device = current_device, out->devicePointer = pointer;
    return SUCCESS;
}

// Triton asks this to check that an argument is on the device.
int cuPointerGetAttribute(void **device_pointer, int which, void *pointer) {
    *device_pointer = pointer;
    return on_device(pointer) ? SUCCESS : INVALID_VALUE;
}

// A read of up to eight float32 values gives ones, so that a loss is finite and a count is not
// zero. Any other read gives zeros.
int cudaMemcpyAsync(void *to, const void *from, size_t bytes) {
    if (on_device(to)) {
        null_launches += on_device(from);
        return SUCCESS;
    }
    memset(to, 0, bytes);
    if (bytes <= 8 * sizeof(float) && bytes % sizeof(float) == 0)
        for (size_t i = 0; i < bytes / sizeof(float); i++) ((float *)to)[i] = 1;
    return SUCCESS;
}

int cudaMemcpy(void *to, const void *from, size_t bytes) {
    null_waits++;
    return cudaMemcpyAsync(to, from, bytes);
}

// ---- Streams, events and kernels ----

static void *new_handle(void) {
    static atomic_size_t handles;
    return (void *)(++handles << 12);
}

GIVES(cuCtxGetCurrent, void *, (void *)8)
GIVES(cudaStreamCreateWithFlags, void *, new_handle())
GIVES(cudaStreamCreateWithPriority, void *, new_handle())
GIVES(cudaEventCreate, void *, new_handle())
GIVES(cudaEventCreateWithFlags, void *, new_handle())
GIVES(cuModuleLoad, void *, new_handle())
GIVES(cuModuleLoadData, void *, new_handle())
GIVES(cuModuleGetFunction, void *, new_handle())
GIVES(__cudaRegisterFatBinary, void *, NULL)
GIVES(cudaEventElapsedTime, float, 10)
GIVES(cudaEventElapsedTime_v2, float, 10)
GIVES(cuOccupancyMaxActiveBlocksPerMultiprocessor, int, 2)
GIVES(cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags, int, 2)

COUNTS(cudaDeviceSynchronize, null_waits)
COUNTS(cudaStreamSynchronize, null_waits)
COUNTS(cudaEventSynchronize, null_waits)
COUNTS(cudaLaunchKernel, null_launches)
COUNTS(cudaLaunchKernelExC, null_launches)
COUNTS(__cudaLaunchKernel, null_launches)
COUNTS(cuLaunchKernel, null_launches)
COUNTS(cuLaunchKernelEx, null_launches)

int cudaStreamIsCapturing(void *stream, int *status) { *status = 0; return SUCCESS; }
int cudaStreamGetCaptureInfo(void *stream, int *status) { *status = 0; return SUCCESS; }
int cudaStreamGetCaptureInfo_v2(void *stream, int *status) { *status = 0; return SUCCESS; }

int cudaDeviceGetStreamPriorityRange(int *least, int *greatest) {
    *least = 0, *greatest = -5;
    return SUCCESS;
}

int cudaFuncGetAttributes(struct cudaFuncAttributes *out) {
    out->sharedSizeBytes = out->constSizeBytes = out->localSizeBytes = 0;
    out->maxThreadsPerBlock = 1024, out->numRegs = 32;
    // torch has no kernels for 8.9, and such a card runs those for 8.6.
    int capability = card("NULL_GPU_CAPABILITY");
    out->ptxVersion = out->binaryVersion = capability == 89 ? 86 : capability;
    return SUCCESS;
}

int cuFuncGetAttribute(int *value, int which) {
    enum { MAX_THREADS_PER_BLOCK = 0, NUM_REGS = 4 };
    *value = which == MAX_THREADS_PER_BLOCK ? 1024 : which == NUM_REGS ? 32 : 0;
    return SUCCESS;
}

// ---- Looking calls up by name, and errors ----

static int succeed(void) { return SUCCESS; }

int cudaGetDriverEntryPoint(const char *name, void **call, uint64_t flags, int *status) {
    *call = dlsym(dlopen("libcuda.so.1", RTLD_NOW), name) ?: (void *)succeed;
    if (status) *status = SUCCESS;
    return SUCCESS;
}

int cudaGetDriverEntryPointByVersion(const char *name, void **call, int version, uint64_t flags,
                                     int *status) {
    return cudaGetDriverEntryPoint(name, call, flags, status);
}

// NVIDIA's libraries reach the real driver's private calls through this, so it must fail.
int cuGetExportTable(void) { return NOT_SUPPORTED; }

const char *cudaGetErrorString(int error) {
    return error == OUT_OF_MEMORY ? "out of memory" : "an error on the null GPU";
}
const char *cudaGetErrorName(int error) { return cudaGetErrorString(error); }
int cuGetErrorString(int error, const char **text) { *text = cudaGetErrorString(error); return SUCCESS; }

// ---- cuBLAS ----

GIVES(cublasCreate_v2, void *, new_handle())
GIVES(cublasLtCreate, void *, new_handle())

static int bytes_of(cudaDataType type) {
    return type == CUDA_R_32F ? 4 : type == CUDA_R_16F || type == CUDA_R_16BF ? 2 : 1;
}

static int matmul(long m, long n, long k, long batch, cudaDataType input, cudaDataType output,
                  const float *beta) {
    null_launches++;
    if (null_on_matmul)
        null_on_matmul(m, n, k, batch, bytes_of(input), bytes_of(output), !on_device(beta) && *beta);
    return SUCCESS;
}

#define GEMM void *handle, int transpose_a, int transpose_b, int m, int n, int k, void *alpha

int cublasSgemm_v2(GEMM, void *a, int lda, void *b, int ldb, float *beta) {
    return matmul(m, n, k, 1, CUDA_R_32F, CUDA_R_32F, beta);
}

int cublasGemmEx(GEMM, void *a, int a_type, int lda, void *b, int b_type, int ldb, float *beta,
                 void *c, int c_type) {
    return matmul(m, n, k, 1, a_type, c_type, beta);
}

int cublasGemmStridedBatchedEx(GEMM, void *a, int a_type, int lda, long a_stride, void *b,
                               int b_type, int ldb, long b_stride, float *beta, void *c,
                               int c_type, int ldc, long c_stride, int batch) {
    return matmul(m, n, k, batch, a_type, c_type, beta);
}

typedef struct { cudaDataType type; long rows, columns; } Layout;

int cublasLtMatrixLayoutCreate(Layout **layout, cudaDataType type, long rows, long columns) {
    *(*layout = malloc(sizeof(Layout))) = (Layout){type, rows, columns};
    return SUCCESS;
}
int cublasLtMatrixLayoutDestroy(Layout *layout) { free(layout); return SUCCESS; }

int cublasLtMatmulAlgoGetHeuristic(void *handle, void *operation, Layout *a, Layout *b, Layout *c,
                                   Layout *d, void *preference, int wanted, void *results,
                                   int *found) {
    memset(results, 0, 96);  // One cublasLtMatmulHeuristicResult_t.
    *found = 1;
    return SUCCESS;
}

int cublasLtMatmul(void *handle, void *operation, void *alpha, void *a_data, Layout *a,
                   void *b_data, Layout *b, float *beta, void *c_data, Layout *c, void *d_data,
                   Layout *d) {
    return matmul(d->rows, d->columns, a->rows * a->columns / d->rows, 1, a->type, d->type, beta);
}

// ---- NCCL ----

GIVES(ncclGetVersion, int, 22809)
GIVES(ncclCommInitRank, void *, new_handle())
GIVES(ncclCommInitRankConfig, void *, new_handle())
int ncclCommSplit(void *parent, int color, int key, void **child) { return ncclCommInitRank(child); }
int ncclCommGetAsyncError(void *communicator, int *error) { *error = SUCCESS; return SUCCESS; }

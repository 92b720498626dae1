// An NVIDIA card that accepts every call and computes nothing.
// Only calls that must answer are written here. `run` makes every other one return success.
#define _GNU_SOURCE
#include <cuda_runtime_api.h>
#include <dlfcn.h>
#include <pthread.h>
#include <search.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

// null_card.py reads these, in this order.
enum { LAUNCHES, WAITS, UPLOADED, RESERVED, PEAK, PINNED, REFUSED, REPLAYS, PINS_REFUSED, COUNTERS };
long null_cuda_counters[COUNTERS];
#define COUNT(which, by) __atomic_add_fetch(&null_cuda_counters[which], by, __ATOMIC_RELAXED)
#define GIB (1L << 30)
#define CONTEXT_BYTES (GIB * 45 / 100)
#define SMALL_COPY (1 << 16)
#define LARGE_BLOCK (1 << 20)

static double setting(const char *name, double otherwise) { return getenv(name) ? atof(getenv(name)) : otherwise; }
static long total_bytes(void) { return setting("NULL_CUDA_GIB", 24) * GIB; }
static int capability(void) { return setting("NULL_CUDA_SM", 89); }
static int shared_bytes(void) { return (capability() == 90 ? 227 : 99) << 10; }
static void *new_handle(void) { return calloc(1, 8); }

// Events read a clock that only plain matrix products and copies advance, at the rates that the card is given.
static double milliseconds;
static void spend(double amount, const char *rate, double usual, double unit) {
  milliseconds += 1e3 * amount / (setting(rate, usual) * unit);
}

__attribute__((destructor)) static void report(void) {
  long *c = null_cuda_counters;
  FILE *file = getenv("NULL_CUDA_REPORT") && c[PEAK] ? fopen(getenv("NULL_CUDA_REPORT"), "a") : NULL;
  if (!file) return;
  fprintf(file, "{\"launches\": %ld, \"waits\": %ld, \"uploaded\": %ld, \"peak\": %ld, \"free\": %ld, \"pinned\": %ld, "
          "\"refused\": %ld, \"replays\": %ld}\n", c[LAUNCHES], c[WAITS], c[UPLOADED], c[PEAK],
          total_bytes() - CONTEXT_BYTES, c[PINNED], c[REFUSED], c[REPLAYS]);
  fclose(file);
}

// The devices. A process counts its memory as that of one card, since each rank uses only one.
static __thread int current_device;
cudaError_t cudaGetDeviceCount(int *count) { *count = setting("NULL_CUDA_DEVICES", 1); return 0; }
cudaError_t cudaGetDevice(int *device) { *device = current_device; return 0; }
cudaError_t cudaSetDevice(int device) { current_device = device; return 0; }
cudaError_t cudaDriverGetVersion(int *version) { *version = CUDART_VERSION; return 0; }
cudaError_t cudaRuntimeGetVersion(int *version) { *version = CUDART_VERSION; return 0; }
cudaError_t cudaDeviceGetStreamPriorityRange(int *least, int *most) { *least = 0, *most = -5; return 0; }
cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp *card, int device) {
  *card = (struct cudaDeviceProp){
      .name = "Null card", .totalGlobalMem = total_bytes(), .major = capability() / 10, .minor = capability() % 10,
      .multiProcessorCount = 128, .warpSize = 32, .maxThreadsPerBlock = 1024, .maxThreadsPerMultiProcessor = 1536,
      .maxBlocksPerMultiProcessor = 24, .maxThreadsDim = {1024, 1024, 64}, .maxGridSize = {2147483647, 65535, 65535},
      .sharedMemPerBlock = 48 << 10, .sharedMemPerBlockOptin = shared_bytes(),
      .sharedMemPerMultiprocessor = 100 << 10, .regsPerBlock = 65536, .regsPerMultiprocessor = 65536,
      .l2CacheSize = 4 << 20, .memoryBusWidth = 384, .unifiedAddressing = 1};
  return 0;
}
cudaError_t cudaDeviceGetAttribute(int *value, enum cudaDeviceAttr name, int device) {
  *value = name == cudaDevAttrComputeCapabilityMajor ? capability() / 10
         : name == cudaDevAttrComputeCapabilityMinor ? capability() % 10
         : name == cudaDevAttrMultiProcessorCount ? 128 : name == cudaDevAttrWarpSize ? 32
         : name == cudaDevAttrMaxThreadsPerBlock ? 1024 : shared_bytes();
  return 0;
}

// torch refuses CUDA after a fork. This card has no context to lose, and forking saves each test the imports.
int __register_atfork(void (*prepare)(void), void (*parent)(void), void (*child)(void), void *library) {
  Dl_info found;
  if (child && dladdr(child, &found) && strstr(found.dli_fname, "libtorch_python")) return 0;
  return ((typeof(&__register_atfork))dlsym(RTLD_NEXT, "__register_atfork"))(prepare, parent, child, library);
}

// Memory is address space that is never touched, so a large card costs no RAM.
typedef struct { char *start; size_t size; int counter; unsigned long long number; } Block;
static unsigned long long allocations;
static void *blocks;
static pthread_mutex_t blocks_lock = PTHREAD_MUTEX_INITIALIZER;
static __thread cudaError_t last_error;

static int by_address(const void *left, const void *right) {
  const Block *a = left, *b = right;
  return a->start + a->size <= b->start ? -1 : b->start + b->size <= a->start;
}
static Block *block_at(const void *pointer) {
  pthread_mutex_lock(&blocks_lock);
  Block **found = tfind(&(Block){(char *)pointer, 1}, &blocks, by_address), *block = found ? *found : NULL;
  pthread_mutex_unlock(&blocks_lock);
  return block;
}
static cudaError_t allocate(void **pointer, size_t size, int counter, long limit) {
  if (null_cuda_counters[counter] + (long)size > limit)
    return COUNT(counter == PINNED ? PINS_REFUSED : REFUSED, 1), last_error = cudaErrorMemoryAllocation;
  *pointer = mmap(NULL, size + 1, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  Block *block = malloc(sizeof *block);
  *block = (Block){*pointer, size + 1, counter, __atomic_add_fetch(&allocations, 1, __ATOMIC_RELAXED)};
  pthread_mutex_lock(&blocks_lock);
  tsearch(block, &blocks, by_address);
  COUNT(counter, size);
  if (null_cuda_counters[RESERVED] > null_cuda_counters[PEAK]) null_cuda_counters[PEAK] = null_cuda_counters[RESERVED];
  pthread_mutex_unlock(&blocks_lock);
  return 0;
}
static long pin_limit(void) { return setting("NULL_CUDA_PIN_GIB", 1024) * GIB; }
cudaError_t cudaMalloc(void **pointer, size_t size) { return allocate(pointer, size, RESERVED, total_bytes() - CONTEXT_BYTES); }
// Large pinned blocks hold weights that nothing reads. Their pages are dropped in turn, as if the host had ample RAM.
cudaError_t cudaHostAlloc(void **pointer, size_t size, unsigned flags) {
  static void *recent[32];
  static unsigned turn;
  cudaError_t error = allocate(pointer, size, PINNED, pin_limit());
  if (error || size < LARGE_BLOCK) return error;
  Block *old = block_at(recent[++turn % 32]);
  if (old && old->counter == PINNED && old->size > LARGE_BLOCK) madvise(old->start, old->size, MADV_DONTNEED);
  madvise(recent[turn % 32] = *pointer, size, MADV_HUGEPAGE);
  return 0;
}
cudaError_t cudaFree(void *pointer) {
  Block *block = block_at(pointer);
  if (!block) return 0;
  pthread_mutex_lock(&blocks_lock);
  tdelete(block, &blocks, by_address);
  pthread_mutex_unlock(&blocks_lock);
  COUNT(block->counter, 1 - (long)block->size);
  munmap(block->start, block->size);
  free(block);
  return 0;
}
cudaError_t cudaFreeHost(void *pointer) { return cudaFree(pointer); }
cudaError_t cudaMemGetInfo(size_t *available, size_t *total) {
  *total = total_bytes(), *available = *total - CONTEXT_BYTES - null_cuda_counters[RESERVED];
  return 0;
}
cudaError_t cudaPointerGetAttributes(struct cudaPointerAttributes *found, const void *pointer) {
  Block *block = block_at(pointer);
  *found = (struct cudaPointerAttributes){
      .type = !block ? cudaMemoryTypeUnregistered : block->counter == PINNED ? cudaMemoryTypeHost : cudaMemoryTypeDevice,
      .devicePointer = (void *)pointer, .hostPointer = (void *)pointer};
  return 0;
}

// Captures, with a card's rules: the host must not wait, and every other stream must fork from the first and rejoin it.
typedef struct { double time; unsigned long long capture; long forked; } Work;  // A stream, or an event on one.
static int capturing, is_invalid;
static unsigned long long captures;
static cudaStream_t origin;
static long forked, joined;  // The copies on other streams, and how many of them the first has waited for.
static int is_default(cudaStream_t stream) { return (size_t)stream <= (size_t)cudaStreamPerThread; }
static int is_captured(cudaStream_t stream) { return capturing && !is_default(stream) && ((Work *)stream)->capture == captures; }
static cudaError_t refuse(cudaError_t error) { return is_invalid = 1, last_error = error; }
static cudaError_t wait_for_device(void) { return COUNT(WAITS, 1), capturing ? refuse(cudaErrorStreamCaptureUnsupported) : 0; }

long null_cuda_launch(void);
// Small copies are real, so that timesteps and token ids come back as they went.
cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t size, enum cudaMemcpyKind kind, cudaStream_t stream) {
  if (kind == cudaMemcpyDeviceToDevice) null_cuda_launch(), spend(2.0 * size, "NULL_CUDA_MEMORY_GBS", 800, 1e9);
  else spend(size, "NULL_CUDA_LINK_GBS", 20, 1e9);
  if (kind == cudaMemcpyHostToDevice) COUNT(UPLOADED, size);
  if (kind == cudaMemcpyHostToDevice && size > SMALL_COPY && !block_at(from)) COUNT(WAITS, 1);  // The driver stages it.
  if (is_captured(stream) && stream != origin) forked++;
  if (size <= SMALL_COPY) memmove(to, from, size);
  else if (kind == cudaMemcpyDeviceToHost) memset(to, 0, size);
  return 0;
}
cudaError_t cudaMemcpy(void *to, const void *from, size_t size, enum cudaMemcpyKind kind) {
  return COUNT(WAITS, 1), cudaMemcpyAsync(to, from, size, kind, 0);
}
cudaError_t cudaMemsetAsync(void *to, int value, size_t size, cudaStream_t stream) {
  if (size <= SMALL_COPY) memset(to, value, size);
  return 0;
}
cudaError_t cudaPeekAtLastError(void) { return last_error; }
cudaError_t cudaGetLastError(void) { cudaError_t error = last_error; last_error = 0; return error; }
const char *cudaGetErrorString(cudaError_t error) {
  return !error ? "no error" : error == cudaErrorMemoryAllocation ? "out of memory"
       : error == cudaErrorIllegalAddress ? "an illegal memory access was encountered" : "not permitted in a capture";
}
const char *cudaGetErrorName(cudaError_t error) { return cudaGetErrorString(error); }

// Streams, events and graphs.
cudaError_t cudaDeviceSynchronize(void) { return wait_for_device(); }
cudaError_t cudaStreamSynchronize(cudaStream_t stream) { return wait_for_device(); }
cudaError_t cudaEventSynchronize(cudaEvent_t event) { return wait_for_device(); }
cudaError_t cudaStreamCreateWithPriority(cudaStream_t *stream, unsigned flags, int priority) { *stream = calloc(1, sizeof(Work)); return 0; }
cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned flags) { *event = calloc(1, sizeof(Work)); return 0; }
cudaError_t cudaEventDestroy(cudaEvent_t event) { free(event); return 0; }
cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  *(Work *)event = (Work){milliseconds, is_captured(stream) ? captures : 0, is_captured(stream) && stream != origin ? forked : 0};
  return 0;
}
cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned flags) { return cudaEventRecord(event, stream); }
cudaError_t cudaEventElapsedTime(float *between, cudaEvent_t start, cudaEvent_t end) {
  *between = 1e-3 + ((Work *)end)->time - ((Work *)start)->time;
  return 0;
}
// A stream joins a capture by waiting for one of its events. The default stream cannot.
cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned flags) {
  Work *awaited = (Work *)event;
  if (is_captured(stream) && is_invalid) return last_error = cudaErrorStreamCaptureInvalidated;
  if (!awaited->capture) return is_captured(stream) ? refuse(cudaErrorStreamCaptureIsolation) : 0;
  if (!capturing || awaited->capture != captures) return refuse(cudaErrorCapturedEvent);
  if (is_default(stream)) return refuse(cudaErrorStreamCaptureImplicit);
  ((Work *)stream)->capture = captures;
  if (stream == origin && awaited->forked > joined) joined = awaited->forked;
  return 0;
}
cudaError_t cudaStreamBeginCapture(cudaStream_t stream, enum cudaStreamCaptureMode mode) {
  if (capturing || is_default(stream)) return refuse(cudaErrorStreamCaptureUnsupported);
  capturing = 1, is_invalid = 0, forked = joined = 0, origin = stream, ((Work *)stream)->capture = ++captures;
  return 0;
}
cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t *graph) {
  capturing = 0;
  if (is_invalid || joined < forked) return last_error = is_invalid ? cudaErrorStreamCaptureInvalidated : cudaErrorStreamCaptureUnjoined;
  *graph = new_handle();
  return 0;
}
cudaError_t cudaStreamIsCapturing(cudaStream_t stream, enum cudaStreamCaptureStatus *status) { *status = is_captured(stream); return 0; }
cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, enum cudaStreamCaptureStatus *status, unsigned long long *id,
                                     cudaGraph_t *graph, const cudaGraphNode_t **nodes, const cudaGraphEdgeData **edges,
                                     size_t *count) {
  *status = is_captured(stream);
  if (id) *id = captures;
  if (graph) *graph = (cudaGraph_t)captures;
  if (count) *count = 0;
  return 0;
}
cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t *nodes, size_t *count) { *count = 1; return 0; }
// A graph remembers the cuBLAS workspace of its last matmul, and faults if that memory has gone back to the driver.
typedef struct { void *workspace; unsigned long long allocation; } Graph;
static Graph recorded;
int cublasSetWorkspace_v2(void *handle, void *workspace, size_t size) {
  Block *block = capturing ? block_at(workspace) : NULL;
  if (block) recorded = (Graph){workspace, block->number};
  return 0;
}
cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t *ready, cudaGraph_t graph, unsigned long long flags) {
  *ready = memcpy(malloc(sizeof recorded), &recorded, sizeof recorded), recorded = (Graph){0};
  return 0;
}
cudaError_t cudaGraphLaunch(cudaGraphExec_t ready, cudaStream_t stream) {
  Graph *graph = (Graph *)ready;
  Block *block = block_at(graph->workspace);
  if (graph->workspace && (!block || block->number != graph->allocation)) return last_error = cudaErrorIllegalAddress;
  return COUNT(REPLAYS, 1), 0;
}

// Kernels. `run` points every launch and matrix product here.
long null_cuda_launch(void) { return COUNT(LAUNCHES, 1), 0; }
cudaError_t cudaFuncGetAttributes(struct cudaFuncAttributes *found, const void *kernel) {
  *found = (struct cudaFuncAttributes){.maxThreadsPerBlock = 1024, .ptxVersion = capability(), .binaryVersion = capability(),
                                       .maxDynamicSharedSizeBytes = 99 << 10};
  return 0;
}
cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *count, const void *kernel, int threads, size_t shared,
                                                                   unsigned flags) { *count = 2; return 0; }
#define CREATES(name) int name(void **handle) { *handle = new_handle(); return 0; }
CREATES(cublasCreate_v2) CREATES(cublasLtCreate) CREATES(cudnnCreate)
int cublasGemmEx(void *handle, int turns_a, int turns_b, int m, int n, int k) {
  return spend(2.0 * m * n * k, "NULL_CUDA_TFLOPS", 120, 1e12), null_cuda_launch();
}
int cublasSgemm_v2(void *handle, int turns_a, int turns_b, int m, int n, int k) { return cublasGemmEx(handle, 0, 0, 4 * m, n, k); }
int cublasLtMatmulAlgoGetHeuristic(void *handle, void *product, void *a, void *b, void *c, void *d, void *preference,
                                   int asked, void *results, int *found) { memset(results, 0, 96); *found = 1; return 0; }
// cuDNN offers one engine, which needs no workspace. A real one may take some.
int cudnnBackendCreateDescriptor(int kind, void **descriptor) { *descriptor = &capturing; return 0; }
int cudnnBackendGetAttribute(void *descriptor, int name, int type, long asked, long *count, long *values) {
  enum { INT64 = 3, RESULTS = 202, ENGINE = 300, ENGINE_COUNT = 802 };
  if (count) *count = name == RESULTS || name == ENGINE || type == INT64;
  if (type == INT64 && asked) *values = name == ENGINE_COUNT;
  return 0;
}

// NCCL sends nothing. The ranks' own messages go over gloo, and are real.
CREATES(ncclCommInitRankConfig) CREATES(ncclCommInitRank)
int ncclCommSplit(void *parent, int colour, int key, void **made) { *made = new_handle(); return 0; }
int ncclCommGetAsyncError(void *communicator, int *error) { return *error = 0; }

// The driver, for torch's context checks and for Triton's kernels.
int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *active) { *flags = 0, *active = 1; return 0; }
int cuCtxGetCurrent(void **context) { *context = &capturing; return 0; }
int cuCtxGetDevice(int *device) { return cudaGetDevice(device); }
int cuDeviceGet(int *device, int ordinal) { return cudaGetDevice(device); }
int cuDeviceGetCount(int *count) { return cudaGetDeviceCount(count); }
int cuDriverGetVersion(int *version) { return cudaDriverGetVersion(version); }
int cuDeviceGetAttribute(int *value, int name, int device) { return cudaDeviceGetAttribute(value, name, device); }
CREATES(cuModuleLoad) CREATES(cuModuleLoadData) CREATES(cuModuleGetFunction)
int cuFuncGetAttribute(int *value, int name, void *kernel) { *value = name == 0 ? 1024 : name == 4 ? 32 : 0; return 0; }
int cuPointerGetAttribute(void **value, int name, void *pointer) { *value = pointer; return 0; }
static long succeed(void) { return 0; }
cudaError_t cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned version, unsigned long long flags,
                                             enum cudaDriverEntryPointQueryResult *status) {
  *function = dlsym(RTLD_DEFAULT, name) ?: succeed;
  if (status) *status = cudaDriverEntryPointSuccess;
  return 0;
}

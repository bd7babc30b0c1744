// Meant to fool the device pool. Prints what it sees as name=number; only names that begin with "pool." may differ
// from a run without the pool.
#include <dlfcn.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <string>
#include <thread>
#include <vector>

#define CHECK(call) \
    if (cudaError_t error = (call)) { fprintf(stderr, "%s: %s\n", #call, cudaGetErrorString(error)); exit(1); }

constexpr size_t MIB = 1 << 20, SIZE = 16 * MIB;
constexpr long long SLOW_CYCLES = 200000000;

__global__ void fill(int *data, size_t count, int value) {
    for (size_t i = blockIdx.x * blockDim.x + threadIdx.x; i < count; i += gridDim.x * blockDim.x) data[i] = value;
}

__global__ void differs(const int *data, size_t count, int value, int *flag) {
    for (size_t i = blockIdx.x * blockDim.x + threadIdx.x; i < count; i += gridDim.x * blockDim.x)
        if (data[i] != value) *flag = 1;
}

__global__ void slow(int *data, int *flag, long long cycles) {
    for (long long start = clock64(); clock64() - start < cycles;) continue;
    *data = *flag = 1;
}

__global__ void crash() { __trap(); }

void say(const char *name, long value) { printf("%s=%ld\n", name, value); }

int *allocate(size_t bytes = SIZE) {
    int *data;
    CHECK(cudaMalloc(&data, bytes));
    return data;
}

int *new_flag() {
    int *flag;
    CHECK(cudaMallocHost(&flag, sizeof *flag));
    *flag = 0;
    return flag;
}

cudaStream_t new_stream() {
    cudaStream_t stream;
    CHECK(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
    return stream;
}

// Returns the pointer freed last.
int *churn(size_t bytes = SIZE) {
    int *data = nullptr;
    for (int i = 0; i < 6; i++) {
        data = allocate(bytes);
        fill<<<256, 256>>>(data, bytes / 4, 7);
        CHECK(cudaFree(data));
    }
    return data;
}

// Asks the driver behind the pool's back.
bool is_held(void *freed) {
    auto find = (void *(*)(void *, const char *))dlvsym(RTLD_DEFAULT, "dlsym", "GLIBC_2.34");
    auto ask = (int (*)(void *, int, void *))find(dlopen("libcuda.so.1", RTLD_NOW), "cuPointerGetAttribute");
    unsigned long long id;
    return !ask(&id, 7 /* CU_POINTER_ATTRIBUTE_BUFFER_ID */, freed);
}

size_t available() {
    size_t bytes, total;
    CHECK(cudaMemGetInfo(&bytes, &total));
    return bytes;
}

void threads() {
    int *stale = new_flag(), *shared = new_flag();
    std::vector<std::thread> all;
    for (int number = 1; number <= 4; number++)
        all.emplace_back([=] {
            cudaStream_t stream = new_stream();
            for (int step = 0; step < 100; step++) {
                size_t bytes = SIZE + step % 2 * 4;
                int *data = allocate(bytes);
                differs<<<256, 256, 0, stream>>>(data, bytes / 4, 0, stale);
                fill<<<256, 256, 0, stream>>>(data, bytes / 4, number);
                differs<<<256, 256, 0, stream>>>(data, bytes / 4, number, shared);
                CHECK(cudaFree(data));
            }
        });
    for (auto &thread : all) thread.join();
    CHECK(cudaDeviceSynchronize());
    say("pool.fresh_is_zero", !*stale);
    say("blocks_were_shared", *shared);
}

void waiting() {
    cudaStream_t stream = new_stream();
    int *done = new_flag(), *other = allocate(4);
    slow<<<1, 1, 0, stream>>>(other, done, 0);
    CHECK(cudaDeviceSynchronize());
    churn();
    *done = 0;
    slow<<<1, 1, 0, stream>>>(other, done, SLOW_CYCLES);
    available();
    int *data = allocate();
    say("pool.allocation_did_not_wait", !*(volatile int *)done);
    CHECK(cudaFree(data));
    say("free_waited", *(volatile int *)done);
}

void pointers() {
    int *data = allocate();
    say("interior_free", cudaFree(data + 64));
    say("free", cudaFree(data));
    say("double_free", cudaFree(data));
    say("last_error", cudaGetLastError());
    cudaIpcMemHandle_t handles[4] = {};
    int repeats = 0;
    for (int i = 0; i < 4; i++) {
        churn();
        say("ipc", cudaIpcGetMemHandle(&handles[i], data = allocate()));
        for (int j = 0; j < i; j++) repeats += !memcmp(&handles[i], &handles[j], sizeof *handles);
        CHECK(cudaFree(data));
    }
    say("ipc_repeats", repeats);
    say("exported_is_held", is_held(data));
    say("free_async", cudaFreeAsync(allocate(), 0));
    say("synchronize", cudaDeviceSynchronize());
}

void pressure() {
    size_t before = available();
    int *freed = churn(256 * MIB);
    say("pool.holds_large_blocks", is_held(freed));
    size_t after = available();
    say("free_memory_is_steady", labs((long)(after - before)) <= 32 * MIB);
    void *all = nullptr;
    say("whole_card", cudaMalloc(&all, after - 128 * MIB));
    say("too_much", cudaMalloc(&freed, 256 * MIB));
    CHECK(cudaFree(all));
}

void capture() {
    cudaStream_t stream = new_stream();
    cudaGraph_t graph;
    int *data = allocate(), *spare = allocate(), *more;
    CHECK(cudaStreamBeginCapture(stream, cudaStreamCaptureModeRelaxed));
    fill<<<256, 256, 0, stream>>>(data, SIZE / 4, 9);
    say("relaxed_free", cudaFree(spare));
    say("relaxed_end", cudaStreamEndCapture(stream, &graph));
    CHECK(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
    say("global_malloc", cudaMalloc(&more, SIZE));
    say("global_end", cudaStreamEndCapture(stream, &graph));
}

void reset() {
    int *lent = allocate();
    CHECK(cudaDeviceReset());
    say("stale_free", cudaFree(lent));
    say("held_after_reset", is_held(churn()));
}

int main(int, char **argv) {
    std::string part = argv[1];
    setlinebuf(stdout); // shows how far a run that hangs has come
    if (part == "reset") CHECK(cudaDeviceReset());
    int *freed = churn(), *more;
    say("pool.holds", is_held(freed));
    if (part == "everyday") threads(), waiting(), pointers(), pressure();
    if (part == "capture") capture();
    if (part == "reset") reset();
    if (part == "dangling") {
        cudaPointerAttributes attributes = {};
        say("attributes", cudaPointerGetAttributes(&attributes, freed));
        say("type", attributes.type);
    }
    if (part == "crash-free" || part == "crash-malloc") {
        int *data = allocate();
        churn();
        crash<<<1, 1>>>();
        if (part == "crash-malloc") say("synchronize", cudaDeviceSynchronize());
        else say("free", cudaFree(data));
        say("malloc", cudaMalloc(&more, SIZE));
    }
}

// A program built to have one bottleneck: ./bottlenecks MODE SECONDS. It prints "ready" as its loop begins.
// The mode "census" does fixed work, with one small kernel that LEAN=1 shortens by 15%.
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <functional>
#include <map>
#include <string>
#include <thread>
#include <vector>

#define CHECK(call) \
    if (cudaError_t error = (call)) { fprintf(stderr, "%s: %s\n", #call, cudaGetErrorString(error)); exit(1); }

constexpr size_t BYTES = 1 << 30, UPLOAD_BYTES = 64 << 20;
constexpr int THREADS = 256, BATCH = 20, CENSUS_STEPS = 60;

__device__ void iterate(float *data, int rounds) {
    float &place = data[blockIdx.x * THREADS + threadIdx.x], x = place;
#pragma unroll 50
    for (int i = 0; i < rounds; i++) x = fmaf(x, x, -1.3f);
    place = x;
}
__global__ void bulk(float *data, int rounds) { iterate(data, rounds); }
__global__ void small(float *data, int rounds) { iterate(data, rounds); }
__global__ void add_one(float4 *data) {
    float4 &place = data[blockIdx.x * THREADS + threadIdx.x], v = place;
    place = make_float4(v.x + 1, v.y + 1, v.z + 1, v.w + 1);
}

int main(int argc, char **argv) {
    int multiprocessors, steps = 0, small_rounds = getenv("LEAN") ? 17000 : 20000;
    float *data, result;
    CHECK(cudaDeviceGetAttribute(&multiprocessors, cudaDevAttrMultiProcessorCount, 0));
    CHECK(cudaMalloc(&data, BYTES));
    CHECK(cudaMemset(data, 0, BYTES));
    std::string mode = argc == 3 ? argv[1] : "";
    std::vector<char> host(mode == "transfer-bound" ? UPLOAD_BYTES : 0, 1);
    int wide = 8 * multiprocessors;
    std::map<std::string, std::function<void()>> modes = {
        {"launch-bound", [&] { for (int i = 0; i < 10 * BATCH; i++) small<<<1, THREADS>>>(data, 1); }},
        {"sync-bound", [&] { small<<<1, THREADS>>>(data, 1); }},
        {"host-bound", [&] {
            std::this_thread::sleep_for(std::chrono::milliseconds(3));
            bulk<<<wide, THREADS>>>(data, 50000);
        }},
        {"transfer-bound", [&] {
            CHECK(cudaMemcpy(data, host.data(), host.size(), cudaMemcpyHostToDevice));
            bulk<<<wide, THREADS>>>(data, 10000);
        }},
        {"serialized", [&] { for (int i = 0; i < BATCH; i++) bulk<<<1, THREADS>>>(data, 200000); }},
        {"memory-bound", [&] {
            for (int i = 0; i < BATCH; i++) add_one<<<BYTES / sizeof(float4) / THREADS, THREADS>>>((float4 *)data);
        }},
        {"compute-bound", [&] { for (int i = 0; i < BATCH; i++) bulk<<<wide, THREADS>>>(data, 50000); }},
        {"census", [&] {
            bulk<<<wide, THREADS>>>(data, 400000);
            small<<<multiprocessors, THREADS>>>(data + wide * THREADS, small_rounds);
        }},
    };
    if (!modes.count(mode)) { fprintf(stderr, "usage: bottlenecks MODE SECONDS\n"); return 2; }
    CHECK(cudaDeviceSynchronize());
    puts("ready");
    fflush(stdout);

    auto &step = modes[mode];
    auto start = std::chrono::steady_clock::now();
    double seconds = 0, limit = atof(argv[2]);
    for (bool fixed = mode == "census"; fixed ? steps < CENSUS_STEPS : seconds < limit; steps++) {
        step();
        CHECK(cudaDeviceSynchronize());
        seconds = std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
    }
    CHECK(cudaGetLastError());
    CHECK(cudaMemcpy(&result, data, sizeof result, cudaMemcpyDeviceToHost));
    FILE *out = fopen("result.txt", "w");
    if (!out || fprintf(out, "%a\n", result) < 0 || fclose(out)) { perror("result.txt"); return 1; }
    printf("items=%d seconds=%.6f\n", steps, seconds);
}

// A job with a static CUDA runtime. It runs the command named on each line of input, and checks the GPU's arithmetic.
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <iostream>
#include <string>
#include <thread>
#include <vector>

#define CHECK(call) \
    if (cudaError_t error = (call)) { fprintf(stderr, "%s: %s\n", #call, cudaGetErrorString(error)); exit(1); }

constexpr int BATCH = 20;
constexpr std::chrono::microseconds LINGER{200000};
constexpr size_t UPLOAD_BYTES = 64 << 20;

__global__ void increment(int *counter) { atomicAdd(counter, 1); }
__global__ void wait_for_host(volatile int *released) { while (!*released) {} }

struct Worker {
    cudaStream_t stream;
    cudaGraphExec_t executable = nullptr;
    int *counter, expected = 0;

    Worker() {
        CHECK(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
        CHECK(cudaMalloc(&counter, sizeof(int)));
        CHECK(cudaMemsetAsync(counter, 0, sizeof(int), stream));
    }
    void enqueue() { for (int i = 0; i < BATCH; i++) increment<<<dim3(1, 2, 3), 1, 0, stream>>>(counter); }
    void verify() {
        int value;
        CHECK(cudaMemcpyAsync(&value, counter, sizeof value, cudaMemcpyDeviceToHost, stream));
        CHECK(cudaStreamSynchronize(stream));
        if (value != (expected += 6 * BATCH)) { fprintf(stderr, "%d, not %d\n", value, expected); exit(1); }
    }
    void launch() { enqueue(); verify(); }
    void capture() {
        cudaGraph_t graph;
        if (executable) CHECK(cudaGraphExecDestroy(executable));
        CHECK(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
        enqueue();
        std::this_thread::sleep_for(std::chrono::milliseconds(30));
        CHECK(cudaStreamEndCapture(stream, &graph));
        CHECK(cudaGraphInstantiate(&executable, graph));
        CHECK(cudaGraphDestroy(graph));
    }
    void replay() {
        if (!executable) capture();
        CHECK(cudaGraphLaunch(executable, stream));
        verify();
    }
};

int main() {
    std::vector<Worker> workers(4);
    Worker &worker = workers[0];
    std::vector<char> host(UPLOAD_BYTES);
    char *device;
    int *released;
    CHECK(cudaMalloc(&device, UPLOAD_BYTES));
    CHECK(cudaMallocHost(&released, sizeof(int)));
    worker.launch();
    for (std::string command; std::getline(std::cin, command); std::cout << "ok" << std::endl) {
        if (command == "launch") {
            worker.launch();
        } else if (command == "replay") {
            worker.replay();
        } else if (command == "build") {
            worker.capture();
        } else if (command == "capture") {
            worker.capture();
            worker.replay();
        } else if (command == "threads") {
            std::vector<std::thread> threads;
            for (Worker &each : workers) threads.emplace_back([&each] { for (int i = 0; i < 20; i++) each.launch(); });
            for (std::thread &thread : threads) thread.join();
        } else if (command == "linger") { // threads that end at any moment, long after their last call
            for (int i = 0; i < 2; i++)
                std::thread([device, pause = LINGER * rand() / RAND_MAX] {
                    increment<<<1, 1>>>((int *)device);
                    std::this_thread::sleep_for(pause);
                }).detach();
            worker.launch();
        } else if (command == "upload") {
            CHECK(cudaMemcpy(device, host.data(), UPLOAD_BYTES, cudaMemcpyHostToDevice));
            worker.launch();
        } else if (command == "think") {
            std::this_thread::sleep_for(std::chrono::milliseconds(10));
            worker.launch();
        } else if (command == "persist") {
            *released = 0;
            wait_for_host<<<1, 1, 0, workers[1].stream>>>(released);
        } else if (command == "release") {
            *(volatile int *)released = 1;
            CHECK(cudaDeviceSynchronize());
        } else {
            return 2;
        }
    }
    std::this_thread::sleep_for(LINGER);
}

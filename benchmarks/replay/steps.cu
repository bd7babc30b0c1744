// steps FLOATS KERNELS [stamps]: passes over an array, and waits after each GROUP kernels. With "stamps", it also
// prints the time at each hundredth of the work.
#include <chrono>
#include <cstdio>
#include <cstdlib>

#define CHECK(call) \
    if (cudaError_t error = (call)) { fprintf(stderr, "%s: %s\n", #call, cudaGetErrorString(error)); exit(1); }

__global__ void add_one(float *values) { values[blockIdx.x * blockDim.x + threadIdx.x] += 1; }

int main(int argc, char **argv) {
    long floats = atol(argv[1]), each = atol(argv[2]) / 100, group = atol(getenv("GROUP") ?: "1");
    float *values, first[256];
    double stamps[100];
    CHECK(cudaMalloc(&values, floats * sizeof *values));
    CHECK(cudaMemset(values, 0, floats * sizeof *values));
    add_one<<<floats / 256, 256>>>(values);
    CHECK(cudaDeviceSynchronize());
    auto start = std::chrono::steady_clock::now();
    for (double &stamp : stamps) {
        for (long i = 1; i <= each; i++) {
            add_one<<<floats / 256, 256>>>(values);
            if (i % group == 0 || i == each) CHECK(cudaDeviceSynchronize());
        }
        stamp = std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
    }
    CHECK(cudaMemcpy(first, values, sizeof first, cudaMemcpyDeviceToHost));
    FILE *result = fopen("result.bin", "wb");
    if (!result || fwrite(first, sizeof first, 1, result) != 1 || fclose(result)) return 1;
    printf("items=%ld seconds=%f\n", 100 * each, stamps[99]);
    for (int i = 0; argc > 3 && i < 100; i++) printf("stamp=%f\n", stamps[i]);
}

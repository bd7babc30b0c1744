// Counts on the GPU in batches of 100: one launch each, or FUSE at a time. With no number of batches, until stdin ends.
#include <poll.h>

#include <chrono>
#include <cstdio>
#include <cstdlib>

__global__ void add(unsigned *counter, int amount) { *counter += amount; }

int main(int argc, char **argv) {
    int wanted = argc > 1 ? atoi(argv[1]) : 0, fuse = getenv("FUSE") ? atoi(getenv("FUSE")) : 1, batches = 0;
    unsigned *counter, total = 0;
    if (cudaMalloc(&counter, sizeof total) || cudaMemset(counter, 0, sizeof total)) return puts("no GPU"), 1;
    pollfd input = {0, POLLIN, 0};
    auto start = std::chrono::steady_clock::now();
    for (; wanted ? batches < wanted : !poll(&input, 1, 0); batches++) {
        for (int done = 0; done < 100; done += fuse) add<<<1, 1>>>(counter, fuse);
        if (cudaMemcpy(&total, counter, sizeof total, cudaMemcpyDeviceToHost)) return 1;
    }
    double seconds = std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
    FILE *out = fopen("total.txt", "w");
    if (!out || fprintf(out, "%u\n", total) < 0 || fclose(out)) return 1;
    printf("items=%d seconds=%.6f\n", batches, seconds);
    return total != 100u * batches;
}

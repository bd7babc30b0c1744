/* Sums numbers whose total depends on the order of addition, many times, and writes each rank's result. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>

#define COUNT 4096

int main(int argc, char **argv) {
    static double own[COUNT], sum[COUNT];
    int rank, rounds = atoi(argv[1]);
    char name[32];
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    for (int i = 0; i < COUNT; i++) own[i] = 1.0 / (3 + rank + i);
    MPI_Barrier(MPI_COMM_WORLD);
    double began = MPI_Wtime();
    for (int i = 0; i < rounds; i++) MPI_Allreduce(own, sum, COUNT, MPI_DOUBLE, MPI_SUM, MPI_COMM_WORLD);
    double seconds = MPI_Wtime() - began;
    snprintf(name, sizeof name, "sum-%d.bin", rank);
    FILE *out = fopen(name, "wb");
    if (!out || fwrite(sum, sizeof sum, 1, out) != 1 || fclose(out)) return 1;
    const char *yields = getenv("OMPI_MCA_mpi_yield_when_idle");
    printf("rank=%d yields=%s items=%d seconds=%f\n", rank, yields ? yields : "", rounds, seconds);
    return MPI_Finalize();
}

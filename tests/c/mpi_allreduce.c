// Sums short and long vectors over all ranks, and checks every element.
#include <mpi.h>
#include <stdio.h>

enum { LONGEST = 100000 };

int main(int count, char **arguments) {
    static long own[LONGEST];
    long sums[LONGEST];
    int rank, size;
    MPI_Init(&count, &arguments);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    for (int length = 1; length <= LONGEST; length *= 10) {
        for (int index = 0; index < length; index++) {
            own[index] = (long)index * (rank + 1) + length;
        }
        MPI_Allreduce(own, sums, length, MPI_LONG, MPI_SUM, MPI_COMM_WORLD);
        for (int index = 0; index < length; index++) {
            if (sums[index] != (long)index * size * (size + 1) / 2 + length * size) {
                MPI_Abort(MPI_COMM_WORLD, 1);
            }
        }
    }
    printf("rank %d of %d has the right sums\n", rank, size);
    return MPI_Finalize();
}

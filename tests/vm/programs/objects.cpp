// Static objects, streams, exceptions and threads, in each rank.
#include <mpi.h>

#include <fstream>
#include <future>
#include <iostream>
#include <random>
#include <stdexcept>

static struct Farewell {
    int rank = -1;
    ~Farewell() { std::cout << "destructor of rank " << rank << '\n'; }
} farewell;

int main(int argc, char **argv)
{
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &farewell.rank);
    const std::string rank = std::to_string(farewell.rank);
    try {
        std::async(std::launch::async, [&] { throw std::runtime_error("from rank " + rank); }).get();
    } catch (const std::exception &error) {
        std::cout << "caught " << error.what() << '\n';
    }
    std::mt19937 engine(farewell.rank);
    std::ofstream("out-" + rank) << std::hexfloat << std::normal_distribution<>()(engine) << '\n';
    MPI_Finalize();
}

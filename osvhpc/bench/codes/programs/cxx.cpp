// C++ exceptions and threads: unwinding in many threads at once, and errors passed between them.
#define OMPI_SKIP_MPICXX
#include <mpi.h>

#include <atomic>
#include <condition_variable>
#include <future>
#include <iostream>
#include <mutex>
#include <stdexcept>
#include <string>
#include <vector>

namespace {

constexpr int THREADS = 4, THROWS = 20;
std::atomic<long> unwound, ended;

struct Counted {
    std::atomic<long> &count;
    ~Counted() { ++count; }
};

int descend(int depth)
{
    Counted frame{unwound};
    return depth ? descend(depth - 1) + 1 : std::stoi("thrown inside the library");
}

void meet()
{
    static std::mutex mutex;
    static std::condition_variable all_here;
    static int here;
    std::unique_lock<std::mutex> lock(mutex);
    ++here;
    all_here.notify_all();
    all_here.wait(lock, [] { return here == THREADS; });
}

void work(int number)
{
    thread_local Counted life{ended};
    int caught = 0;
    meet();
    for (int i = 0; i < THROWS; i++) {
        try {
            descend(number + i);
        } catch (const std::invalid_argument &) {
            caught++;
        }
    }
    throw std::runtime_error(std::to_string(caught * (number + 1)));
}

} // namespace

int main(int argc, char **argv)
{
    int rank, level;
    long passed = 0, totals[3];
    MPI_Init_thread(&argc, &argv, MPI_THREAD_FUNNELED, &level);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    std::vector<std::future<void>> futures;
    for (int i = 0; i < THREADS; i++)
        futures.push_back(std::async(std::launch::async, work, i + rank));
    for (auto &future : futures) {
        try {
            future.get();
        } catch (const std::runtime_error &error) {
            passed += std::stol(error.what());
        }
    }
    long mine[] = {unwound, ended, passed};
    MPI_Reduce(mine, totals, 3, MPI_LONG, MPI_SUM, 0, MPI_COMM_WORLD);
    if (!rank)
        std::cout << "frames unwound " << totals[0] << "\nthreads ended " << totals[1]
                  << "\npassed on " << totals[2] << std::endl;
    return MPI_Finalize();
}

/* Closes listeners whose connections nobody has accepted. Each rank connects to rank 0's address. */
#include <arpa/inet.h>
#include <errno.h>
#include <ifaddrs.h>
#include <mpi.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#define ROUNDS 10
#define CALLERS 3

static struct sockaddr_in own_address(const char *prefix)
{
    struct ifaddrs *each;
    for (getifaddrs(&each); each; each = each->ifa_next) {
        struct sockaddr_in *address = (struct sockaddr_in *)each->ifa_addr;
        if (address && address->sin_family == AF_INET &&
            !strncmp(inet_ntoa(address->sin_addr), prefix, strlen(prefix)))
            return *address;
    }
    _exit(3);
}

int main(int argc, char **argv)
{
    int rank, resets = 0, fds[CALLERS];
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    for (int round = 0; round < ROUNDS; round++) {
        struct sockaddr_in address = own_address(argv[1]);
        socklen_t size = sizeof address;
        int listener = socket(AF_INET, SOCK_STREAM, 0);
        if (bind(listener, (void *)&address, size) || listen(listener, 2 * CALLERS) ||
            getsockname(listener, (void *)&address, &size))
            return 4;
        MPI_Bcast(&address, size, MPI_BYTE, 0, MPI_COMM_WORLD);
        for (int i = 0; i < CALLERS; i++)
            if (connect(fds[i] = socket(AF_INET, SOCK_STREAM, 0), (void *)&address, size))
                return 5;
        MPI_Barrier(MPI_COMM_WORLD);
        close(listener);
        for (int i = 0; i < CALLERS; i++) {
            resets += read(fds[i], &size, 1) < 0 && errno == ECONNRESET;
            close(fds[i]);
        }
    }
    printf("%d resets\n", resets);
    return MPI_Finalize();
}

/* Each rank calls rank 0 and writes. Rank 0 resets one connection, and accepts none of the others. */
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
    int rank, ended = 0, fds[CALLERS];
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
            if (connect(fds[i] = socket(AF_INET, SOCK_STREAM, 0), (void *)&address, size) ||
                write(fds[i], "x", 1) != 1)
                return 5;
        MPI_Barrier(MPI_COMM_WORLD);
        if (!rank) {
            int fd = accept(listener, NULL, NULL);
            setsockopt(fd, SOL_SOCKET, SO_LINGER, &(struct linger){.l_onoff = 1}, sizeof(struct linger));
            close(fd);
        }
        close(listener);
        for (int i = 0; i < CALLERS; i++) {
            ended += !read(fds[i], &size, 1) || errno == ECONNRESET;
            close(fds[i]);
        }
    }
    printf("%d ended\n", ended);
    return MPI_Finalize();
}

/* TCP between two ranks, on the interface whose address starts with the second argument.
 * `calls` prints what each socket call gives. `flow` checks every byte until there is a file "go".
 * `all` has any number of ranks send to each other, and prints a sum of what came. */
#include "check.h"

#include <arpa/inet.h>
#include <ifaddrs.h>
#include <mpi.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/epoll.h>
#include <sys/ioctl.h>
#include <sys/uio.h>

#define LARGEST (3 << 20)

static int rank;
static struct sockaddr_in own;
static unsigned char out[LARGEST], in[LARGEST];

static void find_address(const char *prefix)
{
    struct ifaddrs *each;
    for (getifaddrs(&each); each; each = each->ifa_next) {
        struct sockaddr_in *address = (struct sockaddr_in *)each->ifa_addr;
        if (address && address->sin_family == AF_INET && !strncmp(inet_ntoa(address->sin_addr), prefix, strlen(prefix)))
            own = *address;
    }
}

/* Rank 1 listens, and both learn where. */
static int listen_at(struct sockaddr_in *address)
{
    int fd = rank ? socket(AF_INET, SOCK_STREAM, 0) : -1;
    *address = own;
    if (rank && (bind(fd, (void *)address, sizeof own) || listen(fd, 8) ||
                 getsockname(fd, (void *)address, &(socklen_t){sizeof own})))
        exit(4);
    MPI_Bcast(address, sizeof own, MPI_BYTE, 1, MPI_COMM_WORLD);
    return fd;
}

static int join(void)
{
    struct sockaddr_in address, peer, named, caller;
    int listener = listen_at(&address);
    int fd = rank ? accept(listener, (void *)&peer, &(socklen_t){sizeof peer}) : socket(AF_INET, SOCK_STREAM, 0);
    if (!rank && (connect(fd, (void *)&address, sizeof address) || getpeername(fd, (void *)&peer, &(socklen_t){sizeof peer})))
        exit(5);
    getsockname(fd, (void *)&named, &(socklen_t){sizeof named});
    MPI_Sendrecv(&named, sizeof named, MPI_BYTE, !rank, 0, &caller, sizeof caller, MPI_BYTE, !rank, 0,
                 MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    if (caller.sin_port != peer.sin_port || caller.sin_addr.s_addr != peer.sin_addr.s_addr)
        exit(6);
    close(listener);
    return fd;
}

static int await(int fd, short events)
{
    struct pollfd entry = {fd, events, 0};
    poll(&entry, 1, -1);
    return entry.revents;
}

static void fill(unsigned char *data, size_t size, unsigned seed)
{
    for (size_t i = 0; i < size; i += 61)
        data[i] = seed + i / 61;
}

static void small_calls(int fd)
{
    char text[16] = "";
    int count;
    if (!rank) {
        SHOW(writev(fd, (struct iovec[]){{"one ", 4}, {"", 0}, {"two", 3}}, 3));
        TRY(setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int)));
        SHOW(read(fd, text, sizeof text));
        TRY(shutdown(fd, SHUT_WR));
        TRY(send(fd, "late", 4, MSG_NOSIGNAL));
        SHOW(recv(fd, text, 5, MSG_WAITALL));
        SHOW(read(fd, text, 5));
        SHOW(await(fd, POLLIN | POLLRDHUP));
        return;
    }
    int epoll = epoll_create1(0);
    epoll_ctl(epoll, EPOLL_CTL_ADD, fd, &(struct epoll_event){.events = EPOLLIN});
    SHOW(epoll_wait(epoll, &(struct epoll_event){0}, 1, -1));
    SHOW(recv(fd, text, 3, MSG_PEEK));
    SHOW(ioctl(fd, FIONREAD, &count) ?: count);
    SHOW(readv(fd, (struct iovec[]){{text, 2}, {text + 2, 5}}, 2));
    puts(text);
    TRY(recv(fd, text, 1, MSG_DONTWAIT));
    setsockopt(fd, SOL_SOCKET, SO_RCVTIMEO, &(struct timeval){0, 20000}, sizeof(struct timeval));
    TRY(read(fd, text, 1));
    TRY(listen(fd, 1));
    SHOW(write(fd, "!", 1));
    SHOW(await(fd, POLLRDHUP));
    SHOW(read(fd, text, 1));
    SHOW(write(fd, "after", 5));
}

/* The writer must wait for the reader, and closes long before all is read. */
static void more_than_fits(int fd)
{
    fill(out, LARGEST, 7);
    if (!rank) {
        SHOW(write(fd, out, LARGEST));
        return;
    }
    usleep(100000);
    SHOW(recv(fd, in, LARGEST, MSG_WAITALL));
    SHOW(memcmp(in, out, LARGEST));
    SHOW(read(fd, in, 1));
}

/* Each of the calls that do not block takes its turn. */
static void without_blocking(int fd)
{
    size_t done = 0;
    fill(out, LARGEST, 9);
    fcntl(fd, F_SETFL, O_NONBLOCK);
    for (int turn = 0; done < LARGEST && await(fd, rank ? POLLIN : POLLOUT); turn++) {
        size_t size = LARGEST - done < 50001 ? LARGEST - done : 50001;
        struct iovec parts[] = {{(rank ? in : out) + done, size / 2}, {NULL, 0}, {(rank ? in : out) + done + size / 2, size - size / 2}};
        struct msghdr message = {.msg_iov = parts, .msg_iovlen = 3};
        long got = turn % 3 == 0 ? (rank ? read(fd, in + done, size) : write(fd, out + done, size))
                 : turn % 3 == 1 ? (rank ? recv(fd, in + done, size, 0) : send(fd, out + done, size, 0))
                                 : (rank ? recvmsg(fd, &message, 0) : sendmsg(fd, &message, 0));
        done += got > 0 ? got : 0;
    }
    SHOW(rank && memcmp(in, out, LARGEST));
}

static void writing_to_nobody(int fd)
{
    while (!rank && send(fd, out, 1000, MSG_NOSIGNAL) > 0)
        usleep(1000);
    if (!rank)
        TRY(send(fd, out, 1, MSG_NOSIGNAL));
}

static void nobody_listens(void)
{
    struct sockaddr_in address;
    int error;
    close(listen_at(&address));
    MPI_Barrier(MPI_COMM_WORLD);
    TRY(connect(socket(AF_INET, SOCK_STREAM, 0), (void *)&address, sizeof address));
    int fd = socket(AF_INET, SOCK_STREAM | SOCK_NONBLOCK, 0);
    if (!rank && connect(fd, (void *)&address, sizeof address) && await(fd, POLLOUT))
        SHOW(getsockopt(fd, SOL_SOCKET, SO_ERROR, &error, &(socklen_t){sizeof error}) ?: error);
}

static int flow(void)
{
    static const size_t sizes[] = {8, 3000, 70000, 1 << 20, 20, LARGEST};
    int goes_on = 1;
    for (unsigned round = 0; goes_on; round++) {
        size_t size = sizes[round % 6];
        fill(out, size, round);
        MPI_Sendrecv(out, size, MPI_BYTE, !rank, 0, in, size, MPI_BYTE, !rank, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        if (memcmp(in, out, size))
            MPI_Abort(MPI_COMM_WORLD, 9);
        if (round % 6 < 5)
            continue;
        close(creat("ready", 0644));
        goes_on = access("go", F_OK);
        MPI_Bcast(&goes_on, 1, MPI_INT, 0, MPI_COMM_WORLD);
    }
    puts("every byte was right");
    return MPI_Finalize();
}

static int all_to_all(void)
{
    int count;
    uint64_t sum = 0;
    MPI_Comm_size(MPI_COMM_WORLD, &count);
    for (int size = 8; size * count <= LARGEST; size *= 32) {
        fill(out, size * count, rank + size);
        MPI_Alltoall(out, size, MPI_BYTE, in, size, MPI_BYTE, MPI_COMM_WORLD);
        for (int i = 0; i < size * count; i++)
            sum = sum * 31 + in[i];
    }
    printf("rank %d of %d: %lx\n", rank, count, sum);
    return MPI_Finalize();
}

int main(int argc, char **argv)
{
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    CASE("flow") return flow();
    CASE("all") return all_to_all();
    find_address(argv[2]);
    void (*const parts[])(int) = {small_calls, more_than_fits, without_blocking, writing_to_nobody};
    for (int i = 0, fd; i < 4; i++, close(fd))
        parts[i](fd = join());
    nobody_listens();
    return MPI_Finalize();
}

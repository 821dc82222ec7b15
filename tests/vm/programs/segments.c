/* What UCX asks of Linux: System V segments, routes, and another rank's files through /proc. */
#define _GNU_SOURCE
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <linux/rtnetlink.h>
#include <mpi.h>
#include <stdio.h>
#include <string.h>
#include <sys/shm.h>
#include <sys/socket.h>
#include <unistd.h>

#define SIZE (3 << 20)

static int rank;

static void describe(const char *when, int id)
{
    struct shmid_ds status;
    MPI_Barrier(MPI_COMM_WORLD);
    if (shmctl(id, IPC_STAT, &status))
        printf("%d %s: %s\n", rank, when, strerror(errno));
    else
        printf("%d %s: %zu bytes, mode %o, %lu attached\n", rank, when, status.shm_segsz,
               status.shm_perm.mode, status.shm_nattch);
    MPI_Barrier(MPI_COMM_WORLD);
}

/* Like UCX, it looks for the list's end only at the start of a datagram. */
static int has_routes(void)
{
    static struct nlmsghdr reply[2048];
    struct {
        struct nlmsghdr header;
        struct rtmsg route;
    } request = {{sizeof request, RTM_GETROUTE, NLM_F_REQUEST | NLM_F_DUMP, 1, 0}, {.rtm_family = AF_INET}};
    int line = socket(AF_NETLINK, SOCK_RAW, NETLINK_ROUTE), datagrams = 0;
    send(line, &request, sizeof request, 0);
    while (recv(line, reply, sizeof reply, MSG_DONTWAIT) > 0 && reply->nlmsg_type == RTM_NEWROUTE)
        datagrams++;
    return datagrams && reply->nlmsg_type == NLMSG_DONE;
}

int main(int argc, char **argv)
{
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    int id = rank ? 0 : shmget(IPC_PRIVATE, SIZE, IPC_CREAT | 0600);
    MPI_Bcast(&id, 1, MPI_INT, 0, MPI_COMM_WORLD);
    describe("made", id);
    char *memory = shmat(id, NULL, 0), text[64] = "";
    memory[rank ? SIZE - 1 : 0] = 'a' + rank;
    describe("attached", id);
    printf("%d sees %c %d %c\n", rank, memory[0], memory[1], memory[SIZE - 1]);
    printf("%d over itself: %d\n", rank, shmat(id, memory, 0) == memory);
    printf("%d remapped: %d\n", rank, shmat(id, memory, SHM_REMAP) == memory);
    if (rank)
        shmctl(id, IPC_RMID, NULL);
    describe("removed", id);
    printf("%d keeps %c\n", rank, memory[0]);
    printf("%d detaches: %d\n", rank, shmdt(memory));
    printf("%d again: %d\n", rank, shmdt(memory));
    describe("detached", id);

    int mine[2] = {getpid(), dup2(fileno(tmpfile()), 77)}, theirs[2];
    dprintf(mine[1], "the file of %d", rank);
    MPI_Sendrecv(mine, 2, MPI_INT, !rank, 0, theirs, 2, MPI_INT, !rank, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    char path[64];
    snprintf(path, sizeof path, "/proc/%d/fd/%d", theirs[0], theirs[1]);
    printf("%d reads %zd: %s\n", rank, read(open(path, O_RDONLY), text, sizeof text - 1), text);
    printf("%d has a loopback: %d\n", rank, !!opendir("/sys/class/net/lo"));
    printf("%d has routes: %d\n", rank, has_routes());
    MPI_Barrier(MPI_COMM_WORLD);
    return MPI_Finalize();
}

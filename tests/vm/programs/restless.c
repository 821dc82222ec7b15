/* Ranks that are busy with messages, files and all that a proxy holds, and whose results depend on
 * every step. `restless ROUNDS [children]`: round N starts once ../round-N exists,
 * unless ../end-N does by then. */
#include "check.h"

#include <mpi.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/timerfd.h>
#include <sys/wait.h>

#define STEPS 40
#define WORDS 20000
#define MUST(condition) ((condition) ? (void)0 : (perror(#condition), (void)MPI_Abort(MPI_COMM_WORLD, 9)))

static unsigned long sum = 1;

static void mix(unsigned long value)
{
    sum = sum * 6364136223846793005UL + value;
}

static void put(int fd)
{
    MUST(write(fd, &sum, sizeof sum) == sizeof sum);
}

static void take(int fd)
{
    unsigned long value;
    MUST(read(fd, &value, sizeof value) == sizeof value);
    mix(value);
}

static char *named(const char *format, long number)
{
    static char names[2][64];
    static int turn;
    snprintf(names[turn ^= 1], sizeof *names, format, number);
    return names[turn];
}

/* Its partners change, so after a restore MPI must ask its launcher for ranks that it has not met. */
static void talk(long step, int rank, int size)
{
    static unsigned long sent[WORDS], received[WORDS];
    int distance = 1 + step / STEPS % (size > 1 ? size - 1 : 1);
    for (int i = 0; i < WORDS; i++)
        sent[i] = sum + i;
    MPI_Request requests[2];
    MPI_Status statuses[2];
    MPI_Irecv(received, WORDS, MPI_LONG, (rank + size - distance % size) % size, 0, MPI_COMM_WORLD, &requests[0]);
    MPI_Isend(sent, WORDS, MPI_LONG, (rank + distance) % size, 0, MPI_COMM_WORLD, &requests[1]);
    for (int done = 0; MPI_Testall(2, requests, &done, statuses), !done;)
        usleep(500); /* the tests may have fewer cores than ranks */
    for (int i = 0; i < WORDS; i += 99)
        mix(received[i]);
}

/* As a solver does: a folder for each output, of which only the last two are kept. */
static void write_output(long number)
{
    MUST(!mkdir(named("%ld", number), 0750));
    int fd = open("partial", O_WRONLY | O_CREAT | O_EXCL, 0640);
    put(fd);
    MUST(!close(fd) && !rename("partial", named("%ld/field", number)));
    unlink("latest");
    MUST(!symlink(named("%ld", number), "latest"));
    if (number >= 2) {
        MUST(!rename(named("%ld", number - 2), "old"));
        take(fd = open("old/field", O_RDONLY));
        MUST(!close(fd) && !unlink("old/field") && !rmdir("old"));
    }
    put(fd = open("restart", O_WRONLY | O_CREAT | O_TRUNC, 0600));
    close(fd);
}

/* It answers each number with another, and has a file offset in common with its parent. */
static pid_t start_child(int *to, int *from, int shared)
{
    int down[2], up[2];
    MUST(!pipe(down) && !pipe(up));
    pid_t child = fork();
    if (!child) {
        close(down[1]);
        for (unsigned long value; read(down[0], &value, sizeof value) > 0; put(up[1]))
            mix(value), put(shared);
        _exit(5);
    }
    close(down[0]), close(up[1]);
    *to = down[1], *from = up[0];
    return child;
}

int main(int argc, char **argv)
{
    int rank, size, pipe_ends[2], pair[2], to_child, from_child, status;
    char line[64];
    struct stat first, now;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    mix(rank);
    int input = open("input", O_RDONLY), all = open("all", O_WRONLY | O_CREAT, 0600);
    MUST(!mkdir(named("rank-%ld", rank), 0700) && !chdir(named("rank-%ld", rank)));
    umask(027);
    FILE *log = fopen("log", "a");
    int table = open("table", O_RDWR | O_CREAT, 0600), scratch = open("scratch", O_RDWR | O_CREAT, 0600);
    int mapped = open("mapped", O_RDWR | O_CREAT, 0600), shared = open("shared", O_WRONLY | O_CREAT, 0600);
    MUST(!unlink("scratch") && !ftruncate(table, 64) && !ftruncate(mapped, 8192) && !fstat(scratch, &first));
    unsigned long *map = mmap(NULL, 8192, PROT_READ | PROT_WRITE, MAP_SHARED, mapped, 0);
    MUST(!fcntl(table, F_SETLK, &(struct flock){.l_type = F_WRLCK, .l_len = 8}) && !flock(mapped, LOCK_EX));
    MUST(!pipe(pipe_ends) && !socketpair(AF_UNIX, SOCK_STREAM, 0, pair));
    int timer = timerfd_create(CLOCK_MONOTONIC, 0);
    MUST(!timerfd_settime(timer, 0, &(struct itimerspec){{0, 5000000}, {0, 5000000}}, NULL));
    pid_t child = argc > 2 ? start_child(&to_child, &from_child, shared) : 0, self = getpid();
    put(pipe_ends[1]), put(pair[0]);
    setvbuf(stdin, NULL, _IONBF, 0);
    for (long step = 0; step < STEPS * atol(argv[1]); step++) {
        unsigned long value;
        if (!rank) /* so most saves find a line unfinished */
            printf("%ld ", step), fflush(stdout);
        while (access(named("../../round-%ld", step / STEPS), F_OK))
            usleep(20000);
        if (step % STEPS == 0 && !access(named("../../end-%ld", step / STEPS), F_OK))
            break;
        talk(step, rank, size);
        put(pipe_ends[1]), take(pipe_ends[0]), put(pair[0]), take(pair[1]), take(input), put(scratch);
        MUST(pread(scratch, &value, 8, step / 2 * 8) == 8 && (mix(value), pread(table, &value, 8, step % 8 * 8) == 8));
        mix(value + map[step * 37 % 1024]);
        MUST(pwrite(table, &sum, 8, step % 8 * 8) == 8 && pwrite(all, &sum, 8, rank * 8) == 8);
        map[step * 41 % 1024] = sum;
        if (child)
            put(to_child), take(from_child), put(shared);
        if (step % 10 == 0)
            write_output(step / 10);
        if (!rank && step % 10 == 0 && fgets(line, sizeof line, stdin))
            mix(atol(line));
        if (!rank)
            printf("%lx\n", sum);
        fprintf(log, "%ld %lx\n", step, sum);
        fflush(NULL);
        MUST(read(timer, &value, sizeof value) > 0);
        MUST(!fstat(scratch, &now) && now.st_ino == first.st_ino && getpid() == self);
    }
    if (child)
        MUST(!close(to_child) && waitpid(child, &status, 0) == child && WEXITSTATUS(status) == 5);
    MPI_Finalize();
    return 0;
}

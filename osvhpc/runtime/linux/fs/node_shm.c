/* Ranks in different guests cannot share a mapped file. If QEMU gives a node's guests one common
 * block (a DIMM, which the kernel leaves alone), MPI's segments are placed in it. The ranks ask for
 * them through preload/segments.c. */
#include "fs/node_shm.h"

#include <stdio.h>
#include <sys/mman.h>

#include "guest.h"
#include "node_block.h"
#include "segment_requests.h"

/* guests/linux/node_shm.py knows these names. */
#define LIBRARY "/osvhpc/segments.so"
#define LIBRARY_FOR_RANKS "/dev/.osvhpc-segments.so"

/* A segment that this guest's ranks have mapped. Its file is kept open, since the host could give
 * its inode, by which the guests know it, to another file. */
static struct held {
    struct segment *segment;
    int fd, mappings;
} held[MOST_SEGMENTS];

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static char *block, prefix[PATH_MAX];
static uint64_t block_address, block_size;
static int physical_memory;

void node_shm_install(void)
{
    struct buffer library = {0};
    if (!buffer_read_file(&library, LIBRARY))
        return;
    int fd = open(LIBRARY_FOR_RANKS, O_WRONLY | O_CREAT | O_CLOEXEC, 0755);
    if (!write_all(fd, library.data, library.size))
        die("cannot write %s: %s", LIBRARY_FOR_RANKS, strerror(errno));
    close(fd);
    buffer_free(&library);
}

/* MINE counts the mappings of one process, by their places in HELD. */
static int64_t attach(int fd, uint64_t end, unsigned *mine)
{
    char path[PATH_MAX];
    struct stat file;
    if (!path_of(fd, path) || !after(path, prefix))
        return 0;
    if (fstat(fd, &file))
        return -errno;
    struct segment *segment = node_block_take(block, block_size, 0, file.st_ino, file.st_size, end);
    if (!segment)
        return -ENOMEM;
    struct held *place = NULL;
    for (struct held *each = held; each < held + MOST_SEGMENTS; each++)
        if (each->mappings ? each->segment == segment : !place)
            place = each;
    if (!place->mappings++)
        *place = (struct held){segment, fcntl(fd, F_DUPFD_CLOEXEC, 0), 1};
    mine[place - held]++;
    return block_address + segment->start;
}

static void detach(int index, unsigned *mine)
{
    mine[index]--;
    node_block_release(block, held[index].segment);
    if (!--held[index].mappings)
        close(held[index].fd);
}

static void *serve_process(void *argument)
{
    int connection = (intptr_t)argument;
    unsigned *mine = allocate(MOST_SEGMENTS * sizeof *mine);
    for (struct segment_message message; recvmsg(connection, segment_message(&message, 0, 0), MSG_CMSG_CLOEXEC) > 0;) {
        int fd = segment_descriptor(&message);
        pthread_mutex_lock(&lock);
        int64_t answer = fd < 0 ? 0 : attach(fd, message.value, mine);
        for (int i = 0; fd < 0 && i < MOST_SEGMENTS; i++)
            if (mine[i] && block_address + held[i].segment->start == (uint64_t)message.value)
                detach(i, mine);
        pthread_mutex_unlock(&lock);
        if (fd >= 0) {
            close(fd);
            sendmsg(connection, segment_message(&message, answer, answer > 0 ? physical_memory : -1), MSG_NOSIGNAL);
        }
    }
    pthread_mutex_lock(&lock);
    for (int i = 0; i < MOST_SEGMENTS; i++)
        while (mine[i])
            detach(i, mine);
    pthread_mutex_unlock(&lock);
    close(connection);
    free(mine);
    return NULL;
}

static void *accept_processes(void *listener)
{
    for (intptr_t connection;;)
        if ((connection = accept4((intptr_t)listener, NULL, NULL, SOCK_CLOEXEC)) >= 0)
            start_thread(serve_process, (void *)connection, -1);
    return NULL;
}

static void start_server(void)
{
    intptr_t listener = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0);
    MUST(physical_memory = open("/dev/mem", O_RDWR | O_CLOEXEC));
    if ((block = mmap(NULL, block_size, PROT_READ | PROT_WRITE, MAP_SHARED, physical_memory, block_address)) == MAP_FAILED)
        die("cannot map the memory that unclot shares: %s", strerror(errno));
    MUST(bind(listener, (void *)&SEGMENT_SERVER, sizeof SEGMENT_SERVER));
    MUST(listen(listener, SOMAXCONN));
    start_thread(accept_processes, (void *)listener, -1);
}

/* Open MPI takes a segment for its own if its creator had the same pid, so each guest of a node
 * gives its ranks pids from a range of its own. */
static void take_pids_from(uint64_t first)
{
    char text[24];
    snprintf(text, sizeof text, "%lu\n", first);
    tune("/proc/sys/kernel/pid_max", "4194304\n");
    tune("/proc/sys/kernel/ns_last_pid", text);
}

void node_shm_offer(const struct request *request)
{
    const char *across = http_parameter(request, "across"), *folder;
    uint64_t numbers[2];
    if (!across || !(folder = parse_numbers(across, numbers, COUNT(numbers))))
        return;
    take_pids_from(numbers[1]);
    pthread_mutex_lock(&lock);
    snprintf(prefix, sizeof prefix, "%s", folder);
    block_size = numbers[0];
    if (!block && http_number(request, "shared_at", &block_address))
        start_server();
    pthread_mutex_unlock(&lock);
}

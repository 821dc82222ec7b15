/* Threads, memory, sockets and waiting. */
#include "check.h"

#include <arpa/inet.h>
#include <dlfcn.h>
#include <poll.h>
#include <pthread.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <time.h>

static __thread long own[4096] = {5};
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_barrier_t barrier;
static long total;

static void *count(void *number)
{
    own[4095] = (long)number;
    pthread_barrier_wait(&barrier);
    for (int i = 0; i < 2000; i++)
        pthread_mutex_lock(&lock), total += own[4095] + own[0], pthread_mutex_unlock(&lock);
    return NULL;
}

static void *blocked_read(void *fd)
{
    char byte;
    return (void *)read(*(int *)fd, &byte, 1);
}

static double now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

int main(int argc, char **argv)
{
    pthread_t threads[8];
    char text[16] = "";
    int ends[2];
    (void)argc;
    CASE("uptime") {
        SHOW(now() >= 1); /* or MPI_Wtime stands still */
    }
    CASE("threads") {
        pthread_barrier_init(&barrier, NULL, 8);
        for (long i = 0; i < 8; i++)
            pthread_create(&threads[i], NULL, count, (void *)i);
        for (int i = 0; i < 8; i++)
            pthread_join(threads[i], NULL);
        SHOW(total);
    }
    CASE("cancel") {
        void *result;
        TRY(pipe(ends)), pthread_create(&threads[0], NULL, blocked_read, ends), usleep(50000);
        pthread_cancel(threads[0]), pthread_join(threads[0], &result), SHOW(result == PTHREAD_CANCELED);
        pthread_create(&threads[0], NULL, blocked_read, ends); /* exit must not wait for it */
    }
    CASE("memory") {
        long sum = 0;
        char *data = NULL;
        for (size_t size = 1000; size < 30000000; size *= 3)
            data = realloc(data, size), data[size / 3] = 1, data[size - 1] = 2, sum += data[size / 3];
        char *pages = mmap(NULL, 8192, PROT_WRITE | PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        pages[0] = pages[4096] = 1;
        TRY(madvise(pages, 4096, MADV_DONTNEED)), SHOW(pages[0]), SHOW(pages[4096]), SHOW(sum);
        SHOW(malloc(1UL << 45) == NULL);
    }
    CASE("sockets") {
        struct sockaddr_in address = {AF_INET, 0, {htonl(INADDR_LOOPBACK)}, {0}};
        socklen_t size = sizeof address;
        int server = socket(AF_INET, SOCK_STREAM, 0), client = socket(AF_INET, SOCK_STREAM, 0);
        TRY(bind(server, (void *)&address, size)), TRY(listen(server, 1));
        TRY(getsockname(server, (void *)&address, &size)), TRY(connect(client, (void *)&address, size));
        int accepted = accept(server, NULL, NULL);
        TRY(recv(accepted, text, 1, MSG_DONTWAIT)), TRY(send(client, "hello", 5, 0));
        SHOW(recv(accepted, text, 5, MSG_WAITALL)), puts(text);
        close(client), SHOW(read(accepted, text, 1));
    }
    CASE("waiting") {
        struct epoll_event event = {.events = EPOLLIN | EPOLLET, .data.u32 = 9};
        int epoll = epoll_create1(0), counter = eventfd(0, 0);
        double start = now();
        TRY(pipe(ends)), SHOW(poll(&(struct pollfd){ends[0], POLLIN, 0}, 1, 100)), SHOW(now() - start >= 0.1);
        TRY(epoll_ctl(epoll, EPOLL_CTL_ADD, ends[0], &event)), TRY(write(ends[1], "x", 1));
        SHOW(epoll_wait(epoll, &event, 1, -1)), SHOW(event.data.u32), SHOW(epoll_wait(epoll, &event, 1, 0));
        TRY(eventfd_write(counter, 3)), SHOW(poll(&(struct pollfd){counter, POLLIN, 0}, 1, -1));
    }
    CASE("dlopen") {
        double (*cube_root)(double) = dlsym(dlopen("libm.so.6", RTLD_NOW), "cbrt");
        printf("%a\n", cube_root(10));
    }
    return 0;
}

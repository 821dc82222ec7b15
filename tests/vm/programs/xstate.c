/* Fills every register beyond SSE's that the kernel has enabled, and checks that it all survives.
 * Between a load and its check, only raw system calls run, since the C library uses those too. */
#include "check.h"

#include <cpuid.h>
#include <pthread.h>
#include <signal.h>
#include <stdint.h>
#include <sys/auxv.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <ucontext.h>

enum { AVX = 2, BOUNDS_CONFIG = 4, PKRU = 9, TILE_CONFIG = 17, TILE_DATA = 18 };
#define KNOWN 0x602ec /* AVX, MPX's bounds, AVX-512, PKRU and AMX */
#define IN_USE 512
#define THREADS 3

struct area {
    _Alignas(64) uint8_t bytes[16384];
};

static uint32_t components;
static struct area handlers_own;
static volatile int handled, frame_is_whole;

static long raw(long number, long a, long b, long c)
{
    __asm__ volatile("syscall" : "+a"(number) : "D"(a), "S"(b), "d"(c) : "rcx", "r11", "memory");
    return number;
}

static uint8_t *component(struct area *area, int number, unsigned *size)
{
    unsigned offset, unused;
    __cpuid_count(0xd, number, *size, offset, unused, unused);
    *size = number == PKRU ? 4 : *size;
    return area->bytes + offset;
}

static void fill(struct area *area, unsigned seed)
{
    memset(area, 0, sizeof *area);
    memcpy(area->bytes + 24, &(uint32_t){0x1f80}, 4);
    memcpy(area->bytes + IN_USE, &components, 4);
    for (unsigned number = AVX, size; number < 32; number++) {
        if (!(components >> number & 1))
            continue;
        uint8_t *bytes = component(area, number, &size);
        for (unsigned i = 0; i < size && number != TILE_CONFIG; i++)
            bytes[i] = rand_r(&seed);
        if (number == PKRU)
            bytes[0] &= ~3; /* key 0 must stay usable */
        for (int tile = 0; number == TILE_CONFIG && tile < 8; tile++)
            bytes[0] = 1, bytes[16 + 2 * tile] = 64, bytes[48 + tile] = 16;
    }
}

static void load(struct area *area)
{
    __asm__ volatile("xrstor64 %0" : : "m"(*area), "a"(components), "d"(0) : "memory");
}

static void verify(struct area *expected, const char *after)
{
    struct area found;
    __asm__ volatile("xsave64 %0" : "=m"(found) : "a"(components), "d"(0) : "memory");
    for (unsigned number = AVX, size; number < 32; number++) {
        if (!(components >> number & 1))
            continue;
        uint8_t *bytes = component(&found, number, &size);
        if (!(found.bytes[IN_USE + number / 8] >> number % 8 & 1) ||
            memcmp(bytes, component(expected, number, &size), size))
            printf("component %u was lost in %s\n", number, after), exit(1);
    }
}

static void on_signal(int number, siginfo_t *info, void *context)
{
    const char *area = (char *)((ucontext_t *)context)->uc_mcontext.fpregs;
    const uint32_t *software = (void *)(area + 464);
    frame_is_whole = software[0] == 0x46505853 && (software[2] & components) == components &&
                     *(uint32_t *)(area + software[4]) == 0x46505845;
    load(&handlers_own);
    if (number == SIGSEGV)
        raw(SYS_mprotect, (long)info->si_addr, 4096, PROT_WRITE);
    handled++;
}

static void *take_turns(void *seed)
{
    struct area own;
    fill(&own, (long)seed);
    for (int round = 0; round < 10; round++) {
        load(&own);
        for (volatile int turn = 0; turn < 1000000; turn++) /* long enough to be preempted */
            continue;
        raw(SYS_sched_yield, 0, 0, 0);
        raw(SYS_nanosleep, (long)&(struct timespec){0, 1000000}, 0, 0);
        verify(&own, "a change of threads");
    }
    return NULL;
}

static void survive(struct area *own)
{
    volatile char *pages = mmap(NULL, 2 * 4096, PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    struct sigaction action = {.sa_sigaction = on_signal, .sa_flags = SA_SIGINFO};
    pthread_t threads[THREADS];
    long pid = getpid();
    mprotect((char *)pages + 4096, 4096, PROT_NONE);
    sigaction(SIGUSR1, &action, NULL);
    sigaction(SIGSEGV, &action, NULL);
    fill(&handlers_own, 2);

    load(own), pages[0] = 1, verify(own, "a page fault");
    load(own), raw(SYS_tgkill, pid, pid, SIGUSR1), verify(own, "a signal");
    load(own), pages[4096] = 1, verify(own, "a handled fault");
    for (long i = 0; i < THREADS; i++)
        pthread_create(&threads[i], NULL, take_turns, (void *)(10 + i));
    for (int i = 0; i < THREADS; i++)
        pthread_join(threads[i], NULL);
    printf("kept through %d signals; frame whole: %d\n", handled, frame_is_whole);
}

int main(int argc, char **argv)
{
    static struct area own;
    unsigned enabled, offered, a, b, c, d;
    __asm__ volatile("xgetbv" : "=a"(enabled), "=d"(d) : "c"(0));
    __cpuid_count(0xd, 0, offered, b, c, d);
    components = enabled & KNOWN;
    if (components >> TILE_DATA & 1 && raw(SYS_arch_prctl, 0x1023, TILE_DATA, 0))
        return puts("tiles were refused"), 1;
    fill(&own, 1);
    CASE("survive") survive(&own);
    CASE("describe") {
        unsigned needed = b;
        __cpuid_count(7, 0, a, b, c, d);
        printf("%#x %#x %d %d\n", offered, enabled, !!(b & bit_AVX512F), getauxval(51) > needed);
    }
    CASE("wait") {
        close(creat("ready", 0644));
        load(&own);
        while (raw(SYS_access, (long)"go", F_OK, 0))
            for (volatile int turn = 0; turn < 1000000; turn++)
                continue;
        verify(&own, "a save");
        puts("kept");
    }
}

/* Linux lets a program read the clock without a system call, and MPI does so each time it polls.
 * OSv has no vDSO that a rank can use, so this is one. For 2 ms after each reading of OSv's clock,
 * it extrapolates from that reading with the TSC. */
#include <elf.h>
#include <sys/time.h>
#include <x86intrin.h>

#include "mm/mm.h"
#include "sys/timer.h"

#define VALID_FOR 2000000L  /* nanoseconds */
#define BASELINE 50000000L  /* over which the TSC's rate is first measured */
#define SLOWDOWN 0.999      /* so that it falls behind the true clock, and never runs back */

struct reading {
    uint64_t ticks;
    int64_t time;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static atomic_uint changes; /* odd while the next three change */
static volatile struct reading last;
static volatile uint64_t valid_ticks, rate; /* nanoseconds to a tick, times 2^32 */
static struct reading first;

/* Negative if the last reading is too old. */
static int64_t estimate(void)
{
    unsigned before = changes;
    uint64_t since = __rdtsc() - last.ticks;
    int64_t time = since < valid_ticks ? last.time + (int64_t)(since * rate >> 32) : -1;
    return before % 2 || before != changes ? -1 : time;
}

int64_t vdso_read_clock(void)
{
    pthread_mutex_lock(&lock);
    struct reading now = {.time = clock_now()};
    changes++;
    now.ticks = __rdtsc();
    if (!first.ticks || now.ticks < last.ticks) {
        first = now;
        valid_ticks = 0;
    } else if (now.time - first.time > BASELINE) {
        if (now.ticks - last.ticks < valid_ticks)
            now.time = GREATER(now.time, last.time + (int64_t)((now.ticks - last.ticks) * rate >> 32));
        double each = SLOWDOWN * (now.time - first.time) / (now.ticks - first.ticks);
        rate = each * (1UL << 32);
        valid_ticks = VALID_FOR / each;
    }
    last.ticks = now.ticks;
    last.time = now.time = GREATER(now.time, last.time);
    changes++;
    pthread_mutex_unlock(&lock);
    return now.time;
}

void vdso_forget_rate(void)
{
    pthread_mutex_lock(&lock);
    first.ticks = valid_ticks = 0;
    pthread_mutex_unlock(&lock);
}

/* These three run as the rank's own code, so they may use nothing of OSv's. */
static long rank_clock_gettime(clockid_t clock, struct timespec *to)
{
    int64_t now = is_steady(clock) || is_date(clock) ? estimate() : -1;
    long result = SYS_clock_gettime;
    if (now < 0) {
        __asm__ volatile("syscall" : "+a"(result) : "D"((long)clock), "S"(to) : "rcx", "r11", "memory");
        return result;
    }
    now += is_date(clock) ? clock_date_offset : 0;
    *to = (struct timespec){now / BILLION, now % BILLION};
    return 0;
}

static long rank_gettimeofday(struct timeval *to, struct timezone *zone)
{
    struct timespec now = {0};
    rank_clock_gettime(CLOCK_REALTIME, &now);
    if (to)
        *to = (struct timeval){now.tv_sec, now.tv_nsec / 1000};
    if (zone)
        *zone = (struct timezone){0};
    return 0;
}

static time_t rank_time(time_t *to)
{
    struct timespec now = {0};
    rank_clock_gettime(CLOCK_REALTIME, &now);
    return to ? *to = now.tv_sec : now.tv_sec;
}

#define NAMES "\0linux-vdso.so.1\0__vdso_clock_gettime\0__vdso_gettimeofday\0__vdso_time"
enum { OWN_NAME = 1, FIRST_NAME = 17, SECOND_NAME = 38, THIRD_NAME = 58 };

/* The least that a dynamic loader takes for a library. */
static struct library {
    Elf64_Ehdr header;
    Elf64_Phdr segments[2];
    Elf64_Dyn dynamic[7];
    Elf64_Sym symbols[4];
    uint32_t hash[7];
    char names[sizeof NAMES];
} library __attribute__((aligned(4096)));

#define AT(part) offsetof(struct library, part)
#define FUNCTION(name, body) {name, ELF64_ST_INFO(STB_GLOBAL, STT_FUNC), 0, 1, (uint64_t)body - (uint64_t)&library, 0}

/* The code above finds its data by their distance from it, so a process gets a read-only view of the
 * whole runtime. */
long vdso_map(struct task *task)
{
    extern const char __ehdr_start[] __attribute__((visibility("hidden"))), _end[] __attribute__((visibility("hidden")));
    static struct memory_object *runtime;
    pthread_mutex_lock(&lock);
    runtime = runtime ?: object_from_kernel(__ehdr_start, _end - __ehdr_start);
    if (!library.header.e_type)
        library = (struct library){
            {{ELFMAG0, ELFMAG1, ELFMAG2, ELFMAG3, ELFCLASS64, ELFDATA2LSB, EV_CURRENT}, ET_DYN, EM_X86_64,
             EV_CURRENT, 0, AT(segments), 0, 0, sizeof(Elf64_Ehdr), sizeof(Elf64_Phdr), 2, 0, 0, 0},
            {{PT_LOAD, PF_R | PF_X, 0, 0, 0, sizeof library, sizeof library, PAGE},
             {PT_DYNAMIC, PF_R, AT(dynamic), AT(dynamic), AT(dynamic), sizeof library.dynamic, sizeof library.dynamic, 8}},
            {{DT_SONAME, {OWN_NAME}}, {DT_HASH, {AT(hash)}}, {DT_STRTAB, {AT(names)}}, {DT_STRSZ, {sizeof NAMES}},
             {DT_SYMTAB, {AT(symbols)}}, {DT_SYMENT, {sizeof(Elf64_Sym)}}, {DT_NULL, {0}}},
            {{0}, FUNCTION(FIRST_NAME, rank_clock_gettime), FUNCTION(SECOND_NAME, rank_gettimeofday),
             FUNCTION(THIRD_NAME, rank_time)},
            {1, 4, 1, 0, 2, 3, 0}, /* one bucket, whose chain has all the symbols */
            NAMES,
        };
    pthread_mutex_unlock(&lock);
    region_add(task, (struct region){.start = VDSO_START, .end = VDSO_START + ROUND_UP(runtime->size, PAGE),
                                     .protection = PROT_READ | PROT_EXEC, .read_only = true, .object = runtime,
                                     .name = "[vdso]"});
    return VDSO_START + ((const char *)&library - __ehdr_start);
}

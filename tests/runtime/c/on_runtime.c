/* Runs a script on the OSv runtime. This stands for the CPU: it enters the runtime with a system
 * call or a fault, and goes on wherever the runtime then points the registers. */
#include "machine.h"
#include "runtime.h"

#define STACK_SIZE (1UL << 20)
#define SSE_IN_USE 2
#define SYSCALL_SIZE 2
#define INSTRUCTION 0x1000 /* the address that the script's call or store pretends to be at */
enum { PAGE_FAULT = 14, FAULT_WRITE = 2 };

extern char __executable_start[], _end[];
static struct task *task;
static size_t allocated_at_start;

static void lend(void *start, void *end)
{
    struct region region = {.start = ROUND_DOWN((uint64_t)start, PAGE), .end = ROUND_UP((uint64_t)end, PAGE),
                            .protection = PROT_READ | PROT_WRITE, .shared = true};
    region.object = object_from_kernel((void *)region.start, region.end - region.start);
    region_add(task, region);
    object_put(region.object);
}

static uint64_t new_stack(void)
{
    return STACK_SIZE + machine_call(SYS_mmap, (uint64_t[6]){0, STACK_SIZE, PROT_READ | PROT_WRITE,
                                                             MAP_PRIVATE | MAP_ANONYMOUS});
}

void machine_start(void)
{
    char *here = __builtin_frame_address(0);
    allocated_at_start = __sanitizer_get_current_allocated_bytes();
    signal(SIGPIPE, SIG_IGN); /* for the proxy */
    task = fake_rank_start();
    lend(__executable_start, _end);
    lend(here - STACK_SIZE, here + PAGE);
    for (int fd = 0; fd < 3; fd++)
        descriptor_set(task->rank, fd, file_create(FILE_EVENTFD, O_RDWR), false);
    task->cpu.regs.rsp = new_stack();
}

static void check_regions(const struct rank *rank)
{
    for (size_t i = 0; i < rank->region_count; i++) {
        const struct region *region = &rank->regions[i];
        CHECK(region->start < region->end && (region->start | region->end) % PAGE == 0);
        CHECK(!i || region[-1].end <= region->start);
    }
}

static void deliver(long call)
{
    struct rank *rank = task->rank;
    signal_deliver(task, call);
    if (!rank->ending)
        return;
    *rank->unserved ? printf("refused: %s\n", rank->unserved) : printf("killed by %d\n", rank->status);
    exit(0);
}

static void serve(long number, const uint64_t *arg)
{
    task->cpu.regs.rax = syscall_serve(task, number, arg);
    task_release(task);
    if (!next_random(8)) {
        pthread_mutex_unlock(&task->rank->lock);
        writeback_run(NEVER - 1);
        pthread_mutex_lock(&task->rank->lock);
    }
    check_regions(task->rank);
    deliver(number == SYS_rt_sigreturn ? -1 : number);
}

/* A handler runs on the host's stack, but its arguments and its way back are the real frame's. */
static void run_handlers(void)
{
    struct registers *regs = &task->cpu.regs;
    while (regs->rip == (uint64_t)on_signal) {
        CHECK(regs->rsp % 16 == 8);
        siginfo_t info;
        ucontext_t context;
        uint64_t way_back;
        CHECK(!copy_in(task, &info, regs->rsi, sizeof info));
        CHECK(!copy_in(task, &context, regs->rdx, offsetof(ucontext_t, uc_sigmask) + sizeof(uint64_t)));
        on_signal(regs->rdi, &info, &context);
        CHECK(!copy_in(task, &way_back, regs->rsp, sizeof way_back) && way_back == (uint64_t)return_from_signal);
        regs->rsp += 8;
        serve(SYS_rt_sigreturn, (uint64_t[6]){0});
    }
}

long machine_call(long number, const uint64_t arg[6])
{
    struct registers *regs = &task->cpu.regs;
    struct xstate *vectors = task->cpu.xstate;
    uint8_t xmm[sizeof vectors->xmm];
    for (uint64_t *each = &regs->r8; each != &regs->rsp; each++)
        *each = next_random(UINT32_MAX);
    memset(xmm, next_random(256), sizeof xmm);
    memcpy(vectors->xmm, xmm, sizeof xmm);
    vectors->in_use |= SSE_IN_USE;
    regs->rip = INSTRUCTION + SYSCALL_SIZE;
    regs->rax = number;
    struct registers before = *regs;
    do {
        regs->rip = before.rip;
        serve(regs->rax, arg);
        run_handlers();
    } while (regs->rip == INSTRUCTION);
    before.rax = regs->rax;
    CHECK(!memcmp(&before, regs, sizeof before));
    CHECK(!memcmp(vectors->xmm, xmm, sizeof xmm));
    return regs->rax;
}

void machine_store(uint64_t address, uint64_t value)
{
    uint64_t *place;
    while (!(place = memory_present(task->rank, address, &(size_t){sizeof value}, PROT_WRITE))) {
        task->cpu.regs.rip = INSTRUCTION;
        task->cpu.trap = PAGE_FAULT;
        task->cpu.error = FAULT_WRITE;
        task->cpu.address = address;
        signal_from_fault(task);
        deliver(-1);
        run_handlers();
    }
    *place = value;
}

/* A thread that runs the rank's code comes for its signals only if its attention was asked for. */
void machine_switch(int thread)
{
    struct rank *rank = task->rank;
    struct task *next = task_find(rank, rank->pid + thread), **last = &rank->tasks;
    if (!next) {
        while (*last)
            last = &(*last)->next;
        next = *last = task_create(rank, rank->pid + thread);
        next->cpu.regs.rsp = new_stack();
    }
    task = next;
    task->cpu.regs.rip = INSTRUCTION;
    if (task->cpu.attention)
        deliver(-1);
    run_handlers();
}

/* As the rank's supervisor thread does. */
void machine_signal(int number)
{
    siginfo_t info;
    pthread_mutex_lock(&task->rank->lock);
    proxy_send_signal(number);
    CHECK(connection_take_signal(task->rank->connection, &info));
    signal_send(task->rank, NULL, &info);
    pthread_mutex_unlock(&task->rank->lock);
    allocated_at_start = 0; /* libc keeps some memory for each thread that there has been */
}

/* Goes through the page tables as the CPU would, with a fault if need be. */
static uint64_t *reach(uint64_t address, int access)
{
    uint64_t *place = memory_present(task->rank, address, &(size_t){8}, access);
    if (place)
        CHECK(region_allows(task->rank, address, 8, access));
    return place || memory_fault(task->rank, address, access) ? place : reach(address, access);
}

int machine_probe(uint64_t address, uint64_t *value)
{
    uint64_t *place = reach(address, PROT_READ);
    if (!place)
        return PROT_NONE;
    *value = *place;
    return PROT_READ | (reach(address, PROT_WRITE) ? PROT_WRITE : 0);
}

void machine_end(void)
{
    fake_rank_end(task);
    CHECK(proxy_open_files == 0);
    CHECK(!allocated_at_start || __sanitizer_get_current_allocated_bytes() == allocated_at_start);
}

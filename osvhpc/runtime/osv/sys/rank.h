/* A struct rank is a process, and a task is one of its threads. A launcher starts the first process
 * of each MPI rank, which is the leader of those that descend from it.
 *
 * A task holds its rank's lock whenever it is in the runtime, except while it sleeps. Functions
 * that take a task expect that lock, and return a negative errno on failure as Linux does.
 *
 * Lock order. A thread that holds a lock may take only those that are listed below it.
 *
 *   1. request_lock in init/rest_server.c
 *   2. the lock of init/command.c
 *   3. the lock of one mapped file (mm/page_cache.h). A task gives up its rank's lock to wait for it
 *   4. rank->lock. Of two ranks' locks, the newer rank's comes first, and so a child's before its
 *      parent's
 *      After it may come the lock of one of the network's queues (net/queue.h)
 *   5. the lock of the serial ports (host/virtio_serial.c), or of the table of the guest's own
 *      files (fs/local/table.c), or ipc_lock
 *   6. process_lock (sys/process.h)
 *   7. connection->lock, or the lock of a futex bucket
 *   8. task->sleep_lock
 *
 * local_path_lock comes after rank->lock and before the locks of OSv's VFS. The thread that
 * handles the serial ports' interrupt starts at 5, and never takes a rank's lock. */
#pragma once

#include <errno.h>
#include <limits.h>
#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/stat.h>

#include "arch/cpu.h"
#include "syscall_numbers.h"
#include "util.h"

#define PAGE 4096UL
#define HUGE_PAGE (2UL << 20)
#define ROUND_UP(value, unit) (((value) + (unit) - 1) & ~((unit) - 1))
#define ROUND_DOWN(value, unit) ((value) & ~((unit) - 1))
#define NEVER INT64_MAX
#define BILLION 1000000000L
#define CLOCK_TICK (BILLION / 100) /* the unit of times and of /proc */
#define DEFAULT_TIMER_SLACK 50000
#define SIGNAL_COUNT 64
#define SIGNAL_BIT(number) (1UL << ((number) - 1))

/* A signal broke into the call. The first starts again under SA_RESTART; the last does not. */
#define ERESTART_IF_ASKED 512
#define ERESTART_ALWAYS 513
#define ERESTART_IF_UNHANDLED 514

struct signal_action {
    uint64_t handler, flags, restorer, mask;
};

struct cpu_time {
    int64_t user, system;
};

struct task_debug {
    bool held; /* a debugger wants it to stop, and to stay so */
    bool parked, stepping;
    siginfo_t cause; /* the signal that it has stopped for, if any */
    int to_deliver;  /* as it goes on */
};

struct task {
    struct cpu cpu;
    struct rank *rank;
    struct task *next, *next_poller;
    int tid;
    int syscall; /* the one being served */
    char name[16];
    void *thread;                /* OSv's, once it runs */
    struct cpu_time used;        /* when that was last asked for */
    struct cpu_time ticks_since; /* the TSC's, in its own code and awake in the runtime */
    uint64_t last_tick;
    uint64_t affinity, applied_affinity;
    uint64_t tid_to_set, tid_to_clear, robust_list;
    int policy;           /* as sched_getscheduler gives it */
    uint64_t timer_slack, first_timer_slack; /* 0 for DEFAULT_TIMER_SLACK */
    atomic_bool in_rank_code;
    bool exiting;
    bool in_vfork; /* it waits while a child runs in its memory */
    bool waits_for_child;

    pthread_mutex_t sleep_lock;
    pthread_cond_t wake_up;
    bool woken;
    bool asleep, awaits_host; /* for /proc; the second is for a call that ends soon */
    bool polling; /* it will sleep unless a descriptor is ready */

    uint64_t blocked, awaited, mask_to_restore;
    bool restore_mask;
    bool restarted;   /* its call was broken into by a signal that ran no handler */
    int64_t deadline; /* of that call */
    struct queued_signal *signals;
    stack_t signal_stack;
    struct task_debug debug;

    struct file *just_opened; /* by its previous call, so an fstat need not ask the host */

    /* Released only when the system call returns, since releasing them may sleep. */
    struct file *held_files[6];
    int held_count;
    struct attachment *detached;
};

struct rank {
    pthread_mutex_t lock;
    atomic_int references;
    uint64_t serial; /* grows with each rank that starts */
    struct rank *leader;        /* it outlasts its descendants */
    struct rank_record *record; /* the leader's */
    int pid, uid, gid;
    int host_pid; /* its proxy's; see sys/pids.c */
    char *program, **argv, **envp;
    char **redirects; /* pairs: a path in the guest, and the host path that stands for it */
    char *node_shm;   /* the size of the memory that a node's guests share, and its files' prefix */
    uint64_t affinity, stack_size;
    int home_cpu, last_cpu;
    struct connection *connection;
    struct view *view;
    const struct stat_cache *stat_cache;

    struct task *tasks;
    struct task *supervisor; /* starts the rank, takes signals from the host, and cleans up */
    struct task *executing;  /* in execve: it waits for the others to end */
    struct task *vfork_parent; /* in a child before its execve: the task that called vfork */
    struct task *first_task;
    bool is_daemon; /* Open MPI's, whose children are ranks */
    bool was_forked, is_forking;
    bool stopped, stopped_on_host;
    bool asked_for_tiles;
    int64_t started;
    struct cpu_time ended_threads, children; /* the second is of those that it has waited for */
    _Atomic int64_t descendants_cpu_time; /* in a leader: of those that have ended */
    uint64_t most_resident, children_most_resident;
    bool ending, finished;
    int status; /* as wait gives it */
    char unserved[128];

    /* Under process_lock. */
    struct rank *next, *parent;
    int group, session;
    int first_group; /* in a leader: the one that it was started in */
    int exit_signal;
    int news; /* a status that its parent has yet to wait for */
    bool has_news, has_executed, reaps_orphans;
    bool zombie, reaped;
    struct { struct stat status; char name[NAME_MAX + 1]; } executable; /* see fs/text_busy.c */
    atomic_bool has_pidfd;

    struct signal_action *actions; /* one for each of the 64 signals */
    struct queued_signal *signals;
    struct timer *timers;
    unsigned timers_made;

    struct rlimit limits[RLIM_NLIMITS];
    unsigned limits_known; /* a bit for each that has been fetched from the proxy */
    /* The first thread's stack may be used from bottom up. Its limit counts from base, above which
     * are the arguments. */
    struct stack { uint64_t bottom, base; } stack;
    uint64_t auxiliary[36]; /* the vector that its program was started with */
    bool undumpable, debugged, gains_no_privileges;
    struct crash *crash; /* for its core file */
    unsigned barriers;   /* the kinds of membarrier that it has registered for */
    int parent_death_signal, nice; /* nice is kept here only if there is no proxy */

    struct descriptor *descriptors;
    unsigned descriptor_count;
    bool has_locked; /* some file, at some time */
    struct file *epolls;
    struct aio_context *aio_contexts;

    struct rank *lender; /* whose memory a child of vfork uses; it then has none of the rest */
    struct page_table *page_table;
    struct region *regions; /* sorted */
    size_t region_count;
    size_t regions_skipped; /* unused places before the first */
    atomic_int memory_pins; /* copies by process_vm_readv and process_vm_writev that are under way */
    bool locks_new_memory;
    uint64_t lock_limit; /* RLIMIT_MEMLOCK, when it was last asked for */
    struct search { uint64_t below, largest_passed; } search; /* for free addresses */
    uint64_t heap_end;
    struct attachment *to_adopt; /* see filemap_adopt */
};

/* syscall_NAME serves the system call NAME, where abi/syscall.tbl gives that to the guest. */
typedef long syscall_handler(struct task *task, const uint64_t *arg);
#define SAME_SYSCALL(name, other) syscall_handler syscall_##name __attribute__((alias("syscall_" #other)))

/* sys/rank.c */
bool rank_start(struct rank *rank, unsigned port, uint64_t blocked);
/* The steps by which a child starts. */
void rank_prepare(struct rank *rank);
void rank_run(struct rank *rank, struct task *first);
void rank_abandon(struct rank *rank); /* in place of running it */
void rank_end(struct rank *rank, int status);
/* Ends the rank, and so the job, over a call that cannot be served. */
long rank_refuse(struct rank *rank, const char *format, ...) __attribute__((format(printf, 2, 3)));

/* sys/pids.c. An ended process keeps its struct, with its lock and totals, while anybody holds it, but
 * nothing that it points to. */
struct rank *rank_find(int pid); /* it is held, or NULL */
struct rank *rank_of_thread(struct task *asker, int tid); /* likewise; it may give up the lock */
struct rank *rank_hold(struct rank *rank);
void rank_put(struct rank *rank);
void rank_visit(struct rank *own, struct rank *other); /* gives up the first's lock, and takes the other's */
void processes_wake_pollers(void); /* for a descriptor that several processes have */

/* sys/task.c */
struct task *task_create(struct rank *rank, int tid);
/* A task that goes on as TASK does, for the arguments of clone. */
struct task *task_copy(struct task *task, struct rank *rank, int tid, const uint64_t *arg);
void task_free(struct task *task);
void task_start(struct task *task, int cpu);
struct task *task_find(struct rank *rank, int tid);
int task_next_cpu(struct rank *rank, uint64_t affinity);
void task_wake(struct task *task);
/* Sleeps until woken or until the deadline; false if that has passed. May wake for no reason. */
bool task_sleep(struct task *task, int64_t deadline);
/* For the one timed wait of a system call: DEADLINE or, if the call was restarted, its first one. */
int64_t task_deadline(struct task *task, int64_t deadline);
void task_interrupt(struct task *task);
void task_release(struct task *task);
static inline bool task_interrupted(struct task *task) { return task->cpu.attention; }

/* sys/syscall.c */
const char *syscall_name(uint64_t number); /* NULL if there is no such call */
long syscall_serve(struct task *task, uint64_t number, const uint64_t *arg);

/* sys/time.c */
extern _Atomic int64_t clock_date_offset __attribute__((visibility("hidden")));
/* Open MPI's MPI_Wtime gives 0 throughout the monotonic clock's first second, in which ranks may
 * already run. So our clock is this far ahead of OSv's. */
#define CLOCK_HEAD_START BILLION
int64_t clock_now(void); /* monotonic, in nanoseconds */
int64_t clock_of_thread(struct task *task);
int64_t clock_of_rank(struct rank *rank);
void clock_adjust(struct task *task);
void clock_set_date(int64_t date);
/* Turns the rank's struct timespec, or NULL, into a monotonic deadline. */
long clock_deadline(struct task *task, uint64_t from, clockid_t clock, bool absolute, int64_t *to);

/* sys/rusage.c */
struct rank_usage usage_of(struct rank *rank); /* with its lock held */
void usage_list_child(struct rank *child);
struct cpu_time cpu_time_of_thread(struct task *task);
struct cpu_time cpu_time_of_rank(struct rank *rank);
struct rusage rusage_from(struct cpu_time time, uint64_t most_resident);

static inline void cpu_time_add(struct cpu_time *sum, struct cpu_time more)
{
    sum->user += more.user;
    sum->system += more.system;
}

/* Adds the ticks since the task's last to one part of its ticks_since or, with NULL, to neither. */
static inline void task_count_ticks(struct task *task, int64_t *part)
{
    uint64_t now = __builtin_ia32_rdtsc();
    if (part && now > task->last_tick) /* the TSC starts anew after a restore */
        *part += now - task->last_tick;
    task->last_tick = now;
}

/* arch/vdso.c */
long vdso_map(struct task *task); /* gives the address of its ELF header */
int64_t vdso_read_clock(void); /* as clock_now, and ranks go on from this reading */
void vdso_forget_rate(void);   /* the guest may be on another host */

/* sys/futex.c */
long futex_wake(struct task *task, uint64_t address, int count, uint32_t bits);

/* sys/robust_list.c */
void robust_list_abandon(struct task *task);

/* sys/limits.c */
rlim_t limit_of(struct task *task, int resource); /* the soft one; it may sleep */
rlim_t limit_if_known(struct rank *rank, int resource); /* the same, if it has been set or asked for */

/* sys/stack.c */
void stack_create(struct task *task, uint64_t arguments_size, bool executable);
void stack_set_limit(struct task *task, uint64_t limit);

/* sys/signal.c, sys/kill.c, arch/sigframe.c */
void signal_send(struct rank *rank, struct task *task, const siginfo_t *info); /* no task: any */
/* For a signal from a program: to the thread TID or, with 0, to any, unless MOST are queued. */
long signal_queue(struct rank *rank, int tid, const siginfo_t *info, rlim_t most);
bool signal_is_counted(const siginfo_t *info);
bool signal_stops(int number); /* by default */
void signals_take_from_proxy(struct rank *rank);
void signal_raise(struct task *task, int number);
void signal_force(struct task *task, int number, int code, uint64_t address);
void signal_from_fault(struct task *task);
void signal_deliver(struct task *task, long call);
uint64_t signal_pending(struct task *task);
bool signal_take(struct task *task, uint64_t set, siginfo_t *info);
void signal_set_mask(struct task *task, uint64_t mask);
long signal_mask_for_call(struct task *task, uint64_t address);
struct signal_action *signal_default_actions(void);
void signal_forget(struct queued_signal **queue);
size_t signal_frame_size(void); /* the largest */
bool signal_enter_handler(struct task *task, const struct signal_action *, const siginfo_t *);

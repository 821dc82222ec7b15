/* On OSv all programs are one process with pid 0. A rank has its proxy's pid and ids,
 * and its own name and FS register. */
#include <asm/prctl.h>
#include <sys/prctl.h>
#include <sys/sysinfo.h>

#include "fs/file.h"
#include "host/connection.h"
#include "mm/mm.h"
#include "sys/process.h"

#define TILE_DATA_COMPONENT 18

enum { GET_CPUID = 0x1011, SET_CPUID };
enum { GET_OFFERED_XSTATE = 0x1021, GET_PERMITTED_XSTATE, REQUEST_XSTATE }; /* new in Linux 5.16 */

long syscall_getpid(struct task *task, const uint64_t *arg)
{
    (void)arg;
    return task->rank->pid;
}

/* A rank cannot change its ids. */
long syscall_getuid(struct task *task, const uint64_t *arg)
{
    (void)arg;
    return (unsigned)task->rank->uid;
}

long syscall_getgid(struct task *task, const uint64_t *arg)
{
    (void)arg;
    return (unsigned)task->rank->gid;
}

long syscall_arch_prctl(struct task *task, const uint64_t *arg)
{
    switch (arg[0]) {
    case ARCH_SET_FS:
        if (arg[1] >> 47)
            return -EPERM;
        task->cpu.fs = arg[1];
        return 0;
    case ARCH_GET_FS:
        return copy_out(task, arg[1], &task->cpu.fs, sizeof task->cpu.fs);
    case ARCH_SET_GS:
        return rank_refuse(task->rank, "arch_prctl(ARCH_SET_GS)");
    case GET_CPUID: /* whether the instruction is allowed, which cannot be changed */
        return 1;
    case SET_CPUID:
        return -ENODEV;
    case GET_OFFERED_XSTATE:
    case GET_PERMITTED_XSTATE: {
        bool all = arg[0] == GET_OFFERED_XSTATE || task->rank->asked_for_tiles;
        uint64_t components = xstate_enabled & (all ? ~0UL : ~XSTATE_TILE_DATA);
        return copy_out(task, arg[1], &components, sizeof components);
    }
    case REQUEST_XSTATE:
        if (arg[1] != TILE_DATA_COMPONENT || !(xstate_enabled & XSTATE_TILE_DATA))
            return -EOPNOTSUPP;
        task->rank->asked_for_tiles = true;
        return 0;
    default:
        return -EINVAL;
    }
}

long syscall_prctl(struct task *task, const uint64_t *arg)
{
    struct rank *rank = task->rank;
    switch ((int)arg[0]) {
    case PR_SET_NAME:
        if (copy_string(task, task->name, arg[1], sizeof task->name) == -EFAULT)
            return -EFAULT;
        task->name[sizeof task->name - 1] = 0;
        return 0;
    case PR_GET_NAME:
        return copy_out(task, arg[1], task->name, sizeof task->name);
    case PR_SET_PTRACER: /* the ranks of a guest may always read each other's memory */
        return 0;
    case PR_SET_DUMPABLE:
        if (arg[1] > 1)
            return -EINVAL;
        rank->undumpable = !arg[1];
        return 0;
    case PR_GET_DUMPABLE:
        return !rank->undumpable;
    case PR_SET_PDEATHSIG: /* if the parent is on the host, the proxy gets the signal and passes it on */
        if (arg[1] > SIGNAL_COUNT)
            return -EINVAL;
        rank->parent_death_signal = arg[1];
        return rank->was_forked ? 0 : HOST(task, SYS_prctl, VALUE(arg[0]), VALUE(arg[1]));
    case PR_SET_CHILD_SUBREAPER:
        pthread_mutex_lock(&process_lock);
        rank->reaps_orphans = arg[1];
        pthread_mutex_unlock(&process_lock);
        return 0;
    case PR_GET_CHILD_SUBREAPER:
        return copy_out(task, arg[1], &(int){rank->reaps_orphans}, sizeof(int));
    case PR_GET_PDEATHSIG:
        return copy_out(task, arg[1], &rank->parent_death_signal, sizeof(int));
    case PR_SET_TIMERSLACK: /* it allows a later wake-up, and OSv never makes use of that */
        task->timer_slack = arg[1] ?: task->first_timer_slack;
        return 0;
    case PR_GET_TIMERSLACK:
        return task->timer_slack ?: DEFAULT_TIMER_SLACK;
    case PR_SET_NO_NEW_PRIVS: /* execve refuses a program that would give any */
        if (arg[1] != 1 || arg[2] || arg[3] || arg[4])
            return -EINVAL;
        rank->gains_no_privileges = true;
        return 0;
    case PR_GET_NO_NEW_PRIVS:
        return arg[1] || arg[2] || arg[3] || arg[4] ? -EINVAL : rank->gains_no_privileges;
    case PR_GET_TSC:
        return copy_out(task, arg[1], &(int){PR_TSC_ENABLE}, sizeof(int));
    case PR_SET_TSC:
        return arg[1] == PR_TSC_ENABLE ? 0 : arg[1] == PR_TSC_SIGSEGV ? rank_refuse(rank, "prctl to forbid rdtsc") : -EINVAL;
    case PR_SET_SECUREBITS:
    case PR_CAPBSET_DROP:
        return rank->uid ? -EPERM : rank_refuse(rank, "prctl that changes capabilities");
    case PR_CAPBSET_READ:
        return HOST(task, SYS_prctl, VALUE(arg[0]), VALUE(arg[1]));
    default:
        return -EINVAL;
    }
}

/* The load is the node's, as in /proc/loadavg. A rank that cannot see that file gets none. */
static void read_loads(struct task *task, unsigned long loads[3])
{
    char text[64];
    uint64_t parts[6] = {0}; /* units and hundredths */
    file_read_line(task, "/proc/loadavg", text, sizeof text);
    for (char *point; (point = strchr(text, '.'));)
        *point = ' ';
    parse_numbers(text, parts, COUNT(parts));
    for (int i = 0; i < 3; i++)
        loads[i] = ((100 * parts[2 * i] + parts[2 * i + 1]) << SI_LOAD_SHIFT) / 100;
}

long syscall_sysinfo(struct task *task, const uint64_t *arg)
{
    struct sysinfo info = {.uptime = (clock_now() + BILLION - 1) / BILLION, .totalram = memory_total(),
                           .freeram = memory_free(), .mem_unit = 1};
    read_loads(task, info.loads);
    pthread_mutex_lock(&process_lock);
    for (struct rank *each = processes; each; each = each->next)
        info.procs++;
    pthread_mutex_unlock(&process_lock);
    return copy_out(task, arg[0], &info, sizeof info);
}

SAME_SYSCALL(geteuid, getuid);

SAME_SYSCALL(getegid, getgid);

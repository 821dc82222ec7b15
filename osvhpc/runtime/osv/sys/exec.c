/* OSv cannot replace a running program. This does, and keeps of the process what Linux keeps. */
#include <stdio.h>

#include "host/connection.h"
#include "mm/mm.h"
#include "routes.h"
#include "sys/process.h"
#include "sys/program.h"
#include "sys/timer.h"

/* Linux's limits on the arguments and environment. Within these, they may take a quarter of the stack. */
#define LONGEST_WORD (128UL << 10)
#define MOST_ROOM (6UL << 20)

static long copy_list(struct task *task, uint64_t address, char ***list, char *word, uint64_t *room)
{
    struct buffer words = {0};
    long error = 0;
    for (uint64_t item; address && !(error = copy_in(task, &item, address, sizeof item)) && item; address += sizeof item) {
        error = copy_string(task, word, item, LONGEST_WORD);
        uint64_t size = error ? 0 : strlen(word) + 1 + sizeof item;
        if ((error = error == -ENAMETOOLONG || size > *room ? -E2BIG : error))
            break;
        *room -= size;
        buffer_add(&words, &(char *){duplicate(word)}, sizeof(char *));
    }
    buffer_add(&words, &(char *){NULL}, sizeof(char *));
    *list = (char **)words.data;
    return error;
}

static long copy_lists(struct task *task, struct program *program, uint64_t argv, uint64_t envp)
{
    char *word = resize(NULL, LONGEST_WORD);
    uint64_t room = GREATER(LESSER(task->rank->stack_size / 4, MOST_ROOM), LONGEST_WORD);
    long error = copy_list(task, argv, &program->argv, word, &room) ?: copy_list(task, envp, &program->envp, word, &room);
    free(word);
    return error;
}

static void name_after(struct task *task, const char *path)
{
    snprintf(task->name, sizeof task->name, "%.15s", last_part(path));
}

static long run(struct task *loader, struct program *program, struct task *first)
{
    struct rank *rank = loader->rank;
    space_create(rank);
    long error = program_load(loader, program, first);
    char **argv = rank->argv, **envp = rank->envp;
    rank->argv = program->argv;
    rank->envp = program->envp;
    program->argv = argv;
    program->envp = envp;
    return error;
}

long program_start(struct task *loader, struct task *first)
{
    struct rank *rank = loader->rank;
    struct program program = {.argv = list_duplicate(rank->argv), .envp = list_duplicate(rank->envp)};
    snprintf(program.name, sizeof program.name, "%s", rank->program);
    name_after(first, rank->argv[0] ?: rank->program); /* the second has had its links followed */
    long error = program_open(loader, &program, program.name) ?: run(loader, &program, first);
    program_close(loader, &program);
    return error ? rank_refuse(rank, "execve (%s)", strerror(-error)) : 0;
}

/* False if the process, or this thread, must end instead. */
static bool end_other_threads(struct task *task)
{
    struct rank *rank = task->rank;
    if (task->exiting)
        return false;
    for (struct task *other = rank->tasks; other; other = other->next) {
        other->exiting = other != task;
        if (other != task)
            task_interrupt(other);
    }
    rank->executing = task;
    while (rank->tasks->next)
        task_sleep(task, NEVER);
    rank->executing = NULL;
    return !rank->ending;
}

static void leave_old_program(struct task *task)
{
    struct rank *rank = task->rank;
    robust_list_abandon(task);
    task->tid = rank->pid;
    task->cpu.fs = task->robust_list = task->tid_to_clear = 0;
    task->signal_stack = (stack_t){.ss_flags = SS_DISABLE};
    xstate_reset(task->cpu.xstate);
    rank->asked_for_tiles = rank->undumpable = false;
    rank->barriers = 0;
    aio_forget(rank);
    timers_forget_created(rank);
    for (size_t i = 0; i < SIGNAL_COUNT; i++)
        rank->actions[i] = (struct signal_action){.handler = rank->actions[i].handler == (uint64_t)SIG_IGN ? (uint64_t)SIG_IGN : 0};
    pthread_mutex_lock(&process_lock);
    rank->has_executed = true;
    rank->exit_signal = SIGCHLD;
    pthread_mutex_unlock(&process_lock);
    space_destroy(task);
    for (unsigned fd = 0; fd < rank->descriptor_count; fd++)
        if (rank->descriptors[fd].file && rank->descriptors[fd].close_on_exec)
            syscall_serve(task, SYS_close, (uint64_t[]){fd});
}

static long execute(struct task *task, struct program *program, uint64_t argv, uint64_t envp)
{
    struct rank *rank = task->rank;
    bool is_new_rank = rank->was_forked && rank->leader == rank && !rank->has_executed;
    long error = copy_lists(task, program, argv, envp) ?: program_open(task, program, program->name);
    if (!error && end_other_threads(task)) {
        leave_old_program(task);
        vfork_end(rank);
        name_after(task, program->name);
        if (run(task, program, task)) /* as on Linux, when it is too late to return an error */
            rank_end(rank, SIGSEGV);
        if (is_new_rank)
            usage_list_child(rank);
    }
    program_close(task, program);
    return error;
}

long syscall_execve(struct task *task, const uint64_t *arg)
{
    struct program program = {0};
    return copy_string(task, program.name, arg[0], PATH_MAX) ?: execute(task, &program, arg[1], arg[2]);
}

long syscall_execveat(struct task *task, const uint64_t *arg)
{
    struct program program = {0};
    char path[PATH_MAX - 32];
    struct stat status;
    int folder = arg[0], flags = arg[4];
    long error = flags & ~(AT_EMPTY_PATH | AT_SYMLINK_NOFOLLOW) ? -EINVAL : copy_string(task, path, arg[1], sizeof path);
    if (error || (!*path && !(flags & AT_EMPTY_PATH)))
        return error ?: -ENOENT;
    if (*path == '/' || folder == AT_FDCWD)
        strcpy(program.name, path);
    else if (file_peek(task->rank, folder))
        snprintf(program.name, sizeof program.name, "/dev/fd/%d%s%s", folder, *path ? "/" : "", path);
    else
        return -EBADF;
    char on_host[PATH_MAX];
    if (*path && flags & AT_SYMLINK_NOFOLLOW && !path_for_host(task, strcpy(on_host, program.name)) &&
        !HOST(task, SYS_lstat, TEXT(on_host), OUTPUT(&status, sizeof status)) && S_ISLNK(status.st_mode))
        return -ELOOP;
    return execute(task, &program, arg[2], arg[3]);
}

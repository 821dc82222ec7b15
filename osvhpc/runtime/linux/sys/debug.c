/* The debugger's operations, by ptrace. A process of its own is the tracer, since the threads that
 * wait for ranks would otherwise get their ptrace stops. */
#include <dirent.h>
#include <poll.h>
#include <stdio.h>
#include <sys/ptrace.h>
#include <sys/resource.h>
#include <sys/wait.h>

#include "debug.h"
#include "guest.h"

struct tracee {
    struct tracee *next;
    pid_t process, thread;
    bool held; /* it is to stop, and to stay so */
    bool stopped, stepping, leaving;
    int signal;
};

struct answer {
    int64_t result;
    uint64_t size;
};

static struct tracee *tracees;
static struct { pid_t process; int status; } last_end;

static bool read_proc(struct buffer *into, pid_t process, const char *name)
{
    char path[64];
    snprintf(path, sizeof path, "/proc/%d/%s", process, name);
    return buffer_read_file(into, path);
}

static struct debug_thread named(pid_t thread)
{
    struct debug_thread record = {.id = thread};
    struct buffer name = {0};
    if (read_proc(&name, thread, "comm") && name.size)
        memcpy(record.name, name.data, LESSER(name.size - 1, sizeof record.name));
    buffer_free(&name);
    return record;
}

static pid_t next_number(DIR *folder)
{
    uint64_t number;
    for (struct dirent *entry; folder && (entry = readdir(folder));)
        if (parse_number(entry->d_name, &number))
            return number;
    if (folder)
        closedir(folder);
    return 0;
}

long debug_list(struct rank_record *record, struct buffer *output)
{
    pid_t first = rank_process(record);
    DIR *all = opendir("/proc");
    for (pid_t process; (process = next_number(all));) {
        pid_t ancestor = process;
        while (ancestor > 1 && ancestor != first)
            ancestor = process_status(ancestor, "PPid");
        struct debug_thread found = named(process);
        if (ancestor == first)
            buffer_add(output, &found, sizeof found);
    }
    return 0;
}

static struct tracee **find(pid_t thread)
{
    struct tracee **slot = &tracees;
    while (*slot && (*slot)->thread != thread)
        slot = &(*slot)->next;
    return slot;
}

static struct tracee *adopt(pid_t thread)
{
    struct tracee **slot = find(thread);
    if (!*slot)
        *(*slot = allocate(sizeof **slot)) = (struct tracee){.process = process_status(thread, "Tgid"), .thread = thread};
    return *slot;
}

static void forget(pid_t thread)
{
    struct tracee **slot = find(thread), *tracee = *slot;
    if (tracee)
        *slot = tracee->next;
    free(tracee);
}

static void go_on(struct tracee *tracee, enum __ptrace_request how, int signal)
{
    ptrace(how, tracee->thread, 0, (long)signal);
    tracee->stopped = false;
    tracee->signal = 0;
    if (how == PTRACE_DETACH)
        forget(tracee->thread);
}

static void on_stop(struct tracee *tracee, int event, int signal)
{
    unsigned long born;
    if (event == PTRACE_EVENT_CLONE && !ptrace(PTRACE_GETEVENTMSG, tracee->thread, 0, &born))
        adopt(born)->leaving = tracee->leaving;
    if (tracee->leaving) {
        go_on(tracee, PTRACE_DETACH, event ? 0 : signal);
    } else if (event ? tracee->held : debug_stops_for(signal)) {
        tracee->held = tracee->stopped = true;
        tracee->signal = event ? 0 : signal;
    } else {
        if (tracee->held) /* this stop has used up the earlier request */
            ptrace(PTRACE_INTERRUPT, tracee->thread, 0, 0);
        bool by_sigstop = event == PTRACE_EVENT_STOP && signal != SIGTRAP;
        go_on(tracee, by_sigstop ? PTRACE_LISTEN : tracee->stepping ? PTRACE_SINGLESTEP : PTRACE_CONT, event ? 0 : signal);
    }
}

static void take_news(void)
{
    int status;
    for (pid_t thread; (thread = waitpid(-1, &status, __WALL | WNOHANG)) > 0;) {
        if (WIFSTOPPED(status)) {
            on_stop(adopt(thread), status >> 16, WSTOPSIG(status));
            continue;
        }
        if (*find(thread) && (*find(thread))->process == thread)
            last_end = (typeof(last_end)){thread, status};
        forget(thread);
    }
}

static long attach(pid_t process, struct buffer *output)
{
    char path[64], program[PATH_MAX] = "";
    for (bool found = true; found;) { /* a thread that is not yet traced may start another */
        found = false;
        snprintf(path, sizeof path, "/proc/%d/task", process);
        DIR *threads = opendir(path);
        for (pid_t thread; (thread = next_number(threads));)
            if (!*find(thread) && !ptrace(PTRACE_SEIZE, thread, 0, PTRACE_O_TRACECLONE))
                found = adopt(thread);
    }
    snprintf(path, sizeof path, "/proc/%d/exe", process);
    if (readlink(path, program, sizeof program - 1) < 0)
        return -ESRCH;
    buffer_add(output, program, strlen(program) + 1);
    return !*find(process) ? -EPERM : read_proc(output, process, "auxv") ? 0 : -ESRCH;
}

static long describe_threads(pid_t process, bool stop, struct buffer *output)
{
    for (struct tracee *tracee = tracees; tracee; tracee = tracee->next) {
        if (tracee->process != process)
            continue;
        struct debug_thread record = named(tracee->thread);
        if (stop && !tracee->held)
            tracee->held = !ptrace(PTRACE_INTERRUPT, tracee->thread, 0, 0);
        record.signal = tracee->signal;
        record.stopped = tracee->stopped && !ptrace(PTRACE_GETREGS, tracee->thread, 0, record.registers) &&
                         !ptrace(PTRACE_GETFPREGS, tracee->thread, 0, record.fpu);
        buffer_add(output, &record, sizeof record);
    }
    return output->size ? 0 : last_end.process == process ? last_end.status : -ESRCH;
}

static long access_memory(const struct debug_command *command, const void *data, struct buffer *output)
{
    static char block[WIRE_MAX_DATA];
    char path[64];
    snprintf(path, sizeof path, "/proc/%d/mem", command->process);
    int fd = open(path, O_RDWR);
    ssize_t done = data ? pwrite(fd, data, command->size, command->address) : pread(fd, block, command->size, command->address);
    close(fd);
    if (done != (ssize_t)command->size)
        return -EFAULT;
    buffer_add(output, block, data ? 0 : done);
    return 0;
}

static long resume(const struct debug_command *command, const struct debug_action *actions)
{
    bool detach = command->operation == DEBUG_DETACH;
    for (size_t i = 0; i < command->size / sizeof *actions; i++) {
        struct tracee *tracee = *find(actions[i].thread);
        if (!tracee)
            continue;
        tracee->held = false;
        tracee->stepping = actions[i].step;
        if (actions[i].signal && !tracee->signal) /* ptrace can only replace a signal */
            syscall(SYS_tgkill, tracee->process, tracee->thread, actions[i].signal);
        if (tracee->stopped)
            go_on(tracee, detach ? PTRACE_DETACH : actions[i].step ? PTRACE_SINGLESTEP : PTRACE_CONT, actions[i].signal);
    }
    for (struct tracee *tracee = tracees, *next; detach && tracee; tracee = next) {
        next = tracee->next;
        if (tracee->process == (pid_t)command->process && tracee->stopped)
            go_on(tracee, PTRACE_DETACH, tracee->signal);
        else if (tracee->process == (pid_t)command->process) /* only a stopped thread can be let go */
            tracee->leaving = !ptrace(PTRACE_INTERRUPT, tracee->thread, 0, 0);
    }
    return 0;
}

static long trace(const struct debug_command *command, const void *data, struct buffer *output)
{
    const struct debug_thread *thread = data;
    switch (command->operation) {
    case DEBUG_ATTACH:
        return attach(command->process, output);
    case DEBUG_THREADS:
    case DEBUG_STOP:
        return describe_threads(command->process, command->operation == DEBUG_STOP, output);
    case DEBUG_READ:
    case DEBUG_WRITE:
        return access_memory(command, command->operation == DEBUG_WRITE ? data : NULL, output);
    case DEBUG_SET_REGISTERS:
        return ptrace(PTRACE_SETREGS, thread->id, 0, thread->registers) ||
               ptrace(PTRACE_SETFPREGS, thread->id, 0, thread->fpu) ? -errno : 0;
    case DEBUG_RESUME:
    case DEBUG_DETACH:
        return resume(command, data);
    case DEBUG_KILL:
        return *find(command->process) ? kill(command->process, SIGKILL) : -ESRCH;
    default:
        return -EINVAL;
    }
}

static bool receive(int socket, void *to, size_t size)
{
    return !size || recv(socket, to, size, MSG_WAITALL) == (ssize_t)size;
}

static size_t data_size(const struct debug_command *command)
{
    return command->operation == DEBUG_READ ? 0 : command->size;
}

static void on_child(int number)
{
    (void)number;
}

static _Noreturn void run_tracer(int socket)
{
    struct debug_command command;
    struct rlimit files;
    sigset_t none, child;
    MUST(getrlimit(RLIMIT_NOFILE, &files));
    for (int fd = STDERR_FILENO + 1; (rlim_t)fd < files.rlim_cur; fd++) /* they would keep ranks' pipes open */
        if (fd != socket)
            close(fd);
    sigemptyset(&none), sigemptyset(&child), sigaddset(&child, SIGCHLD);
    sigprocmask(SIG_BLOCK, &child, NULL);
    signal(SIGCHLD, on_child);
    for (;;) {
        bool asked = ppoll(&(struct pollfd){socket, POLLIN, 0}, 1, NULL, &none) > 0;
        take_news();
        if (!asked)
            continue;
        struct buffer output = {0};
        void *data = receive(socket, &command, sizeof command) ? allocate(data_size(&command) + 1) : NULL;
        if (!data || !receive(socket, data, data_size(&command)))
            _exit(0);
        struct answer answer = {.result = trace(&command, data, &output)};
        answer.size = output.size;
        write_all(socket, &answer, sizeof answer);
        write_all(socket, output.data, output.size);
        buffer_free(&output);
        free(data);
    }
}

long debug_perform(const struct debug_command *command, const void *data, struct buffer *output)
{
    static int ends[2];
    struct answer answer;
    if (!ends[0]) {
        MUST(socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends));
        if (!fork())
            run_tracer(ends[1]);
        close(ends[1]);
    }
    if (!write_all(ends[0], command, sizeof *command) || !write_all(ends[0], data, data_size(command)) ||
        !receive(ends[0], &answer, sizeof answer))
        return -EIO;
    *output = (struct buffer){allocate(answer.size + 1), answer.size, answer.size + 1};
    return receive(ends[0], output->data, answer.size) ? answer.result : -EIO;
}

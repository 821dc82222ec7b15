/* Spares each rank the start of a Python. A launcher runs
 *
 *     NAME.start PYTHON -I -S entry.py rank PROGRAM ARGUMENT...
 *
 * If the job's agent is already listening on this node, it reads all about the rank from /proc, and
 * names the native proxy. In every other case the Python command runs.
 *
 * All nodes run this one file, so it uses no C library. job/protocol/rendezvous.py has the names. */
#include <stdbool.h>
#include <stdint.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/un.h>
#include <sys/utsname.h>

#define FIRST_OF_RANK 6 /* among the arguments */
#define SET_CLOSE_ON_EXEC 2
#define CALL(number, ...) call(number, (long[5]){__VA_ARGS__})

struct text {
    unsigned size;
    char data[4200];
};

static char **environment;

static long call(long number, const long arg[5])
{
    register long r10 __asm__("r10") = arg[3], r8 __asm__("r8") = arg[4];
    __asm__ volatile("syscall" : "+a"(number) : "D"(arg[0]), "S"(arg[1]), "d"(arg[2]), "r"(r10), "r"(r8)
                     : "rcx", "r11", "memory");
    return number;
}

static const char *after(const char *text, const char *prefix)
{
    while (text && *prefix)
        text = *text == *prefix++ ? text + 1 : 0;
    return text;
}

static const char *variable(const char *prefix, const char *name)
{
    const char *value = 0;
    for (char **entry = environment; *entry && !value; entry++)
        value = after(after(after(*entry, prefix), name), "=");
    return value && *value ? value : 0;
}

static const char *setting(const char *name)
{
    return variable("", name) ?: variable("OMPI_OSVHPC_SET_", name);
}

static char *add(struct text *text, const char *more)
{
    while (*more && text->size < sizeof text->data - 1)
        text->data[text->size++] = *more++;
    return text->data;
}

static char *add_number(struct text *text, uint32_t number, unsigned base, int least_digits)
{
    if (number >= base || least_digits > 1)
        add_number(text, number / base, base, least_digits - 1);
    return add(text, (char[]){"0123456789abcdef"[number % base], 0});
}

static uint32_t crc32(const struct text *text, bool backwards)
{
    uint32_t crc = ~0u;
    for (unsigned i = 0; i < text->size; i++) {
        crc ^= (uint8_t)text->data[backwards ? text->size - 1 - i : i];
        for (int bit = 0; bit < 8; bit++)
            crc = crc >> 1 ^ (crc & 1 ? 0xedb88320 : 0);
    }
    return ~crc;
}

static bool find_address(struct sockaddr_un *address)
{
    static struct text key, path;
    static struct utsname names;
    const char *job = setting("OSVHPC_JOB");
    CALL(SYS_uname, (long)&names);
    add(&key, names.nodename);
    add(&key, job ? " job " : " ");
    add(&key, job ?: variable("", "OMPI_OSVHPC_LAUNCH") ?: "");
    add(&path, setting("OSVHPC_RUN_DIR") ?: "/tmp");
    add(&path, "/osvhpc-");
    add_number(&path, CALL(SYS_geteuid, 0), 10, 1);
    add(&path, "/");
    add_number(&path, crc32(&key, false), 16, 8);
    add_number(&path, crc32(&key, true), 16, 8);
    add(&path, ".door");
    for (unsigned i = 0; i < path.size && i < sizeof address->sun_path; i++)
        address->sun_path[i] = path.data[i];
    return path.size < sizeof address->sun_path;
}

/* Both messages are in the format that proxy/messages.c describes. Gives the proxy's path. */
static const char *ask_agent(long agent)
{
    static const char greeting[] = "\21\0\0\0(\1\0\0\0u\7\0\0\0started";
    static struct sockaddr_un address = {.sun_family = AF_UNIX};
    static struct text answer;
    enum { BEFORE_PATH = sizeof "(\2\0\0\0u\4\0\0\0execs\0\0\0\0" - 1 };
    struct ucred peer = {.uid = -1};
    uint32_t size = 0;
    if (!find_address(&address) || CALL(SYS_connect, agent, (long)&address, sizeof address))
        return 0;
    CALL(SYS_getsockopt, agent, SOL_SOCKET, SO_PEERCRED, (long)&peer, (long)&(socklen_t){sizeof peer});
    bool answered = peer.uid == CALL(SYS_geteuid, 0) &&
                    CALL(SYS_sendto, agent, (long)greeting, sizeof greeting - 1, MSG_NOSIGNAL) > 0 &&
                    CALL(SYS_recvfrom, agent, (long)&size, sizeof size, MSG_WAITALL) == sizeof size &&
                    size > BEFORE_PATH && size < sizeof answer.data &&
                    CALL(SYS_recvfrom, agent, (long)answer.data, size, MSG_WAITALL) == size;
    return answered ? answer.data + BEFORE_PATH : 0;
}

static void become_proxy(char **words)
{
    static struct text agent_option, launcher_option;
    long launcher = CALL(SYS_getppid, 0), agent = CALL(SYS_socket, AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC);
    const char *proxy = ask_agent(agent);
    if (!proxy)
        return;
    add(&agent_option, "agent=");
    add(&launcher_option, "launcher=");
    words += FIRST_OF_RANK - 4;
    words[0] = "osvhpc-proxy";
    words[1] = add_number(&agent_option, agent, 10, 1);
    words[2] = add_number(&launcher_option, launcher, 10, 1);
    words[3] = "--";
    CALL(SYS_fcntl, agent, SET_CLOSE_ON_EXEC, 0);
    CALL(SYS_execve, (long)proxy, (long)words, (long)environment);
    static const char failure[] = "osvhpc: cannot run the rank proxy\nosvhpc: `osvhpc doctor` may show why\n";
    CALL(SYS_write, 2, (long)failure, sizeof failure - 1);
    CALL(SYS_exit, 125);
}

/* mpirun's --index-argv-by-rank adds the rank to argv[0], and Python must find it in its own. */
static void become_python(char **words)
{
    static struct text name;
    const char *python = words[1], *suffix = "";
    for (const char *at = words[0]; *at; at++)
        suffix = after(at, ".start") ?: suffix;
    add(&name, python);
    words[1] = add(&name, suffix);
    CALL(SYS_execve, (long)python, (long)(words + 1), (long)environment);
}

__attribute__((used)) static void start(long *stack)
{
    char **words = (char **)stack + 1;
    environment = words + *stack + 1;
    if (*stack > FIRST_OF_RANK) {
        become_proxy(words);
        become_python(words);
    }
    CALL(SYS_exit, 125);
}

__asm__(".text\n.globl _start\n_start: mov %rsp, %rdi\ncall start");

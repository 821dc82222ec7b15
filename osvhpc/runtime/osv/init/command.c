/* Runs one of an image's programs. One whose dynamic loader is in the image runs as a rank with no
 * proxy; any other is for OSv's own loader and libc. */
#include <dlfcn.h>
#include <elf.h>
#include <stdio.h>
#include <unistd.h>

#include "init/boot_script.h"
#include "compat/kernel.h"
#include "fs/local/local.h"
#include "routes.h"

#define STACK_SIZE (8UL << 20)
#define OSV_SEARCH_PATH "/:/usr/lib:."

struct command {
    char **words, *path;
    bool only_main;
    builtin *builtin;
    struct rank *rank;
    pthread_t thread;
    atomic_int status;
    struct command *next;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct command *commands;
static int last_pid = 1;

static bool is_file(const char *path)
{
    struct stat status;
    return !stat(path, &status) && S_ISREG(status.st_mode);
}

static char *find(const char *name)
{
    char *folders = text_print("%s:" OSV_SEARCH_PATH, getenv("PATH") ?: ""), *rest = folders, *found = NULL;
    if (strchr(name, '/'))
        rest = NULL, found = is_file(name) ? duplicate(name) : NULL;
    for (char *folder; !found && (folder = strsep(&rest, ":"));) {
        found = text_print("%s/%s", strcmp(folder, "/") ? folder : "", name);
        if (!is_file(found))
            free(found), found = NULL;
    }
    free(folders);
    return found;
}

/* 1 for Linux, 0 for OSv, and -1 if it is no program. */
static int kind_of(const char *path)
{
    Elf64_Ehdr header;
    Elf64_Phdr segment;
    char loader[PATH_MAX] = "";
    int fd = open(path, O_RDONLY);
    bool is_elf = pread(fd, &header, sizeof header, 0) == sizeof header && !memcmp(header.e_ident, ELFMAG, SELFMAG);
    for (int i = 0; is_elf && i < header.e_phnum; i++)
        if (pread(fd, &segment, sizeof segment, header.e_phoff + i * sizeof segment) == sizeof segment &&
            segment.p_type == PT_INTERP)
            is_elf = pread(fd, loader, LESSER(segment.p_filesz, sizeof loader - 1), segment.p_offset) > 0;
    close(fd);
    return is_elf ? *loader && is_file(loader) : -1;
}

bool command_is_for_linux(const char *path)
{
    return kind_of(path) > 0;
}

static void inherit_stream(struct rank *rank, int fd)
{
    struct stat status = {0};
    bool is_file = !fstat(fd, &status) && !S_ISFIFO(status.st_mode) && status.st_mode;
    int flags = fd ? O_WRONLY : O_RDONLY;
    long host = local_add(rank, dup(fd), is_file ? LOCAL_FILE : LOCAL_PIPE,
                          is_file ? status.st_mode & S_IFMT : S_IFIFO, flags);
    if (host >= 0 && !local_status(local_find(host), &status))
        descriptor_set(rank, fd, file_from_host(host, flags, &status), false);
}

static struct rank *start_rank(const struct command *command)
{
    static char *redirects[] = {"/dev/shm", "/tmp", NULL}, *none[] = {NULL};
    struct rank *rank = allocate(sizeof *rank);
    struct view *view = allocate(sizeof *view);
    char real[PATH_MAX], **environment = NULL;
    if (!cpu_count)
        cpu_install();
    for (char **entry = environ; *entry; entry++)
        words_add(&environment, *entry);
    *view = (struct view){.no_proxy = true, .networked = true, .cwd_is_local = true, .umask = 022,
                          .image_folders = none, .host_folders = none};
    if (!getcwd(view->cwd, sizeof view->cwd) || !local_real_path(command->path, real))
        die("cannot find %s: %s", command->path, strerror(errno));
    last_pid++;
    *rank = (struct rank){
        .record = allocate(sizeof *rank->record), .pid = last_pid, .uid = boot_uid, .gid = boot_gid,
        .program = duplicate(real), .argv = command->words, .envp = environment ?: none,
        .redirects = redirects, .affinity = ~0UL >> (64 - cpu_count), .home_cpu = last_pid % cpu_count,
        .stack_size = STACK_SIZE, .view = view, .actions = signal_default_actions(),
    };
    *rank->record = (struct rank_record){.pid = rank->pid, .status = RUNNING, .rank = rank};
    for (int fd = 0; fd < 3; fd++)
        inherit_stream(rank, fd);
    rank_start(rank, 0, 0);
    return rank;
}

static void *run_on_osv(void *argument)
{
    struct command *command = argument;
    int count = 0, (*start)(int, char **) = NULL;
    cpu_admit_native_programs();
    while (command->words[count])
        count++;
    void *library = command->only_main ? dlopen(command->path, RTLD_LAZY) : NULL;
    if (library)
        start = dlsym(library, "main");
    if (start) {
        int status = start(count, command->words);
        fflush(NULL);
        command->status = status & 0xff;
    } else {
        native_program_run(command->path, command->words, count, &command->status);
    }
    return NULL;
}

static void *run_builtin(void *argument)
{
    struct command *command = argument;
    command->status = command->builtin(command->words);
    return NULL;
}

/* OSv's tools for this are not in every release, and could not name the user. */
static bool mount_instead(struct command *command)
{
    char **words = command->words;
    bool general = !strcmp(*words, "/tools/mount-fs.so") && words[1] && !strcmp(words[1], "nfs");
    if (!general && strcmp(*words, "/tools/mount-nfs.so"))
        return false;
    words += 1 + general;
    char *problem = words[0] && words[1] && !words[2] ? nfs_attach(words[0], words[1])
                                                      : "mount-nfs takes nfs://SERVER/EXPORT and a folder";
    if (problem) {
        dprintf(2, "osvhpc: %s\n", problem);
        guest_end(FAILED);
    }
    command->status = 0;
    return true;
}

struct command *command_start(char **words, bool only_main)
{
    struct command *command = allocate(sizeof *command);
    *command = (struct command){.words = words, .only_main = only_main, .status = RUNNING};
    if (mount_instead(command))
        return command;
    int kind = (command->path = find(*words)) ? kind_of(command->path) : -1;
    command->builtin = command->path ? NULL : builtin_named(*words);
    if (kind < 0 && !command->builtin) {
        dprintf(2, "osvhpc: %s %s\n", *words, command->path ? "is not an ELF program" : "is not in the image");
        command->status = command->path ? 126 : 127;
        return command;
    }
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, STACK_SIZE);
    pthread_mutex_lock(&lock);
    if (kind > 0)
        command->rank = start_rank(command);
    else if (pthread_create(&command->thread, &attributes, command->builtin ? run_builtin : run_on_osv, command))
        die("cannot start a thread");
    command->next = commands;
    commands = command;
    pthread_mutex_unlock(&lock);
    pthread_attr_destroy(&attributes);
    return command;
}

int command_wait(struct command *command)
{
    if (command->thread)
        pthread_join(command->thread, NULL);
    command->thread = 0;
    return command->rank ? no_proxy_wait(command->rank) : command->status;
}

bool command_finished(struct command *command)
{
    return (command->rank ? command->rank->record->status : command->status) != RUNNING;
}

bool commands_signal(int number)
{
    bool taken = false;
    pthread_mutex_lock(&lock);
    for (struct command *command = commands; command; command = command->next) {
        if (command->rank && !command_finished(command)) {
            rank_signal(command->rank->record, number);
            taken = true;
        }
    }
    pthread_mutex_unlock(&lock);
    return taken;
}

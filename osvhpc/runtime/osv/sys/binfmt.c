/* OSv runs only ELF files, and links them itself. This finds what Linux would run for a path: the
 * file itself or the interpreter on its #! line, and the dynamic loader which that names. */
#include <unistd.h>

#include "host/connection.h"
#include "mm/mm.h"
#include "routes.h"
#include "sys/program.h"

#define FIRST_LINE 256  /* as much of a script as Linux reads */
#define MOST_SCRIPTS 5  /* that may each be the interpreter of the last */
#define BLANKS " \t"

static long open_executable(struct task *task, const char *path, struct file **file)
{
    char on_host[PATH_MAX];
    long error = path_for_host(task, strcpy(on_host, path))
                 ?: file_open(task, AT_FDCWD, on_host, O_RDONLY | (stat_cache_status(task->rank, on_host) ? 0 : O_NONBLOCK), 0, file);
    if (error)
        return error == -ENXIO ? -EACCES : error;
    const struct stat *status = &(*file)->status;
    if (!S_ISREG(status->st_mode))
        return -EACCES;
    /* Only the host knows the user's other groups, and access lists. */
    error = (status->st_mode & 0111) == 0111 ? 0 : HOST(task, SYS_access, TEXT(on_host), VALUE(X_OK));
    return error ?: has_writer(*file) ? -ETXTBSY : 0;
}

/* START is the file's first bytes. */
static long read_elf(struct task *task, struct elf_file *elf, const char *start, long size)
{
    Elf64_Ehdr *header = memcpy(&elf->header, start, sizeof elf->header);
    if (size < (long)sizeof *header || memcmp(header->e_ident, ELFMAG, SELFMAG))
        return -ENOEXEC;
    if (header->e_machine == EM_386)
        return rank_refuse(task->rank, "execve of a 32-bit program");
    if ((header->e_type != ET_DYN && header->e_type != ET_EXEC) || header->e_machine != EM_X86_64 ||
        header->e_phentsize != sizeof(Elf64_Phdr) || !header->e_phnum || header->e_phnum > MOST_SEGMENTS)
        return -ENOEXEC;
    long table_size = header->e_phnum * sizeof(Elf64_Phdr);
    if (header->e_phoff <= (uint64_t)size && table_size <= size - (long)header->e_phoff)
        memcpy(elf->segments, start + header->e_phoff, table_size);
    else if (file_read_at(task, elf->file, elf->segments, table_size, header->e_phoff) != table_size)
        return -ENOEXEC;
    return 0;
}

static long open_interpreter(struct task *task, struct program *program, char start[PAGE], long size)
{
    struct elf_file *elf = &program->executable;
    const Elf64_Phdr *segment = elf->segments, *end = segment + elf->header.e_phnum;
    char path[PATH_MAX] = "";
    while (segment < end && segment->p_type != PT_INTERP)
        segment++;
    if (segment == end)
        return 0;
    long length = LESSER(segment->p_filesz, PATH_MAX - 1);
    if (segment->p_offset <= (uint64_t)size && length <= size - (long)segment->p_offset)
        memcpy(path, start + segment->p_offset, length);
    else if (file_read_at(task, elf->file, path, length, segment->p_offset) != length)
        return -ENOEXEC;
    elf = &program->interpreter;
    long error = open_executable(task, path, &elf->file);
    if (error)
        return error;
    return read_elf(task, elf, start, file_read_at(task, elf->file, start, PAGE, 0)) ? -ELIBBAD : 0;
}

static void put_first(char ***list, const char *word)
{
    size_t count = 1;
    while ((*list)[count - 1])
        count++;
    *list = resize(*list, (count + 1) * sizeof **list);
    memmove(*list + 1, *list, count * sizeof **list);
    **list = duplicate(word);
}

/* The line has an interpreter, and perhaps one argument. PATH is the script's, and becomes the first's. */
static long follow_script(struct program *program, char *line, char path[PATH_MAX])
{
    line[FIRST_LINE - 1] = 0;
    char *name = line + 2 + strspn(line + 2, BLANKS), *end = name + strcspn(name, "\n");
    char *name_end = name + strcspn(name, BLANKS "\n");
    if (name == name_end || name_end == line + FIRST_LINE - 1) /* a name that may have been cut short */
        return -ENOEXEC;
    while (end[-1] == ' ' || end[-1] == '\t')
        end--;
    *end = 0;
    char *argument = name_end + strspn(name_end, BLANKS);
    bool has_argument = *argument;
    *name_end = 0;
    free(program->argv[0]);
    program->argv[0] = duplicate(path);
    if (has_argument)
        put_first(&program->argv, argument);
    put_first(&program->argv, name);
    strcpy(path, name);
    return 0;
}

static bool changes_identity(struct rank *rank, const struct stat *status)
{
    return (status->st_mode & S_ISUID && status->st_uid != (uid_t)rank->uid) ||
           (status->st_mode & S_ISGID && status->st_mode & S_IXGRP && status->st_gid != (gid_t)rank->gid);
}

long program_open(struct task *task, struct program *program, const char *given)
{
    struct elf_file *elf = &program->executable;
    char path[PATH_MAX], start[PAGE];
    strcpy(path, given);
    if (!program->argv[0])
        put_first(&program->argv, "");
    for (int scripts = 0; scripts <= MOST_SCRIPTS; scripts++) {
        memset(start, 0, FIRST_LINE);
        long error = open_executable(task, path, &elf->file);
        long size = error ?: file_read_at(task, elf->file, start, sizeof start, 0);
        if (size < 0)
            return size;
        if (!after(start, "#!")) {
            if (changes_identity(task->rank, &elf->file->status))
                return rank_refuse(task->rank, "execve of a set-user-ID or set-group-ID program");
            return read_elf(task, elf, start, size) ?: open_interpreter(task, program, start, size);
        }
        file_drop(task, elf->file);
        elf->file = NULL;
        if ((error = follow_script(program, start, path)))
            return error;
    }
    return -ELOOP;
}

void program_close(struct task *task, struct program *program)
{
    file_drop(task, program->executable.file);
    file_drop(task, program->interpreter.file);
    if (program->argv)
        http_free_list(program->argv);
    if (program->envp)
        http_free_list(program->envp);
}

/* OSv links a program against the kernel's own libc, whose state all ranks would share.
 * This starts a rank as Linux does: with the host's dynamic loader, and so with its own glibc. */
#include <elf.h>

#include "fs/file.h"
#include "host/connection.h"
#include "mm/mm.h"

#define MAX_SEGMENTS 64
#define AUXV_SIGNAL_FRAME 51 /* AT_MINSIGSTKSZ, which older headers lack */
#define ANONYMOUS (MAP_PRIVATE | MAP_ANONYMOUS)

struct object {
    Elf64_Ehdr header;
    Elf64_Phdr segments[MAX_SEGMENTS];
    uint64_t base, header_table;
    bool executable_stack;
    char interpreter[PATH_MAX];
};

static long map_segment(struct task *task, struct file *file, const Elf64_Phdr *segment, uint64_t base)
{
    int protection = (segment->p_flags & PF_R ? PROT_READ : 0) |
                     (segment->p_flags & PF_W ? PROT_WRITE : 0) |
                     (segment->p_flags & PF_X ? PROT_EXEC : 0);
    uint64_t address = base + segment->p_vaddr, start = ROUND_DOWN(address, PAGE);
    uint64_t data_end = address + segment->p_filesz, end = address + segment->p_memsz;
    uint64_t zeros = segment->p_filesz ? ROUND_UP(data_end, PAGE) : start;
    long result = 0;
    if (segment->p_filesz)
        result = memory_map(task, start, zeros - start, protection, MAP_PRIVATE | MAP_FIXED, file,
                            ROUND_DOWN(segment->p_offset, PAGE));
    if (result >= 0 && end > data_end && zeros > data_end && protection & PROT_WRITE)
        memset((void *)data_end, 0, zeros - data_end);
    if (result >= 0 && end > zeros)
        result = memory_map(task, zeros, end - zeros, protection,
                            ANONYMOUS | MAP_FIXED | MAP_NORESERVE, NULL, 0);
    return result < 0 ? result : 0;
}

static long map_object(struct task *task, struct file *file, struct object *object)
{
    Elf64_Ehdr *header = &object->header;
    if (file_read_at(task, file, header, sizeof *header, 0) != sizeof *header ||
        memcmp(header->e_ident, ELFMAG, SELFMAG) || header->e_type != ET_DYN ||
        header->e_machine != EM_X86_64 || header->e_phnum > MAX_SEGMENTS)
        return -ENOEXEC;
    long table_size = header->e_phnum * sizeof(Elf64_Phdr), error = 0;
    if (file_read_at(task, file, object->segments, table_size, header->e_phoff) != table_size)
        return -ENOEXEC;

    const Elf64_Phdr *segment, *end = object->segments + header->e_phnum;
    uint64_t span = 0, alignment = PAGE;
    for (segment = object->segments; segment < end; segment++) {
        if (segment->p_type != PT_LOAD)
            continue;
        if (segment->p_offset + segment->p_filesz > (uint64_t)file->status.st_size)
            return -ENOEXEC;
        span = GREATER(span, segment->p_vaddr + segment->p_memsz);
        alignment = GREATER(alignment, segment->p_align);
    }
    long room = memory_map(task, 0, span + alignment - PAGE, PROT_NONE, ANONYMOUS, NULL, 0);
    if (room < 0)
        return room;
    object->base = ROUND_UP((uint64_t)room, alignment);
    for (segment = object->segments; segment < end && error >= 0; segment++) {
        if (segment->p_type == PT_LOAD && header->e_phoff - segment->p_offset < segment->p_filesz)
            object->header_table = object->base + segment->p_vaddr + header->e_phoff - segment->p_offset;
        if (segment->p_type == PT_LOAD)
            error = map_segment(task, file, segment, object->base);
        else if (segment->p_type == PT_GNU_STACK)
            object->executable_stack = segment->p_flags & PF_X;
        else if (segment->p_type == PT_INTERP)
            error = file_read_at(task, file, object->interpreter,
                                 LESSER(segment->p_filesz, PATH_MAX - 1), segment->p_offset);
    }
    return error < 0 ? error : 0;
}

static long load_object(struct task *task, const char *path, struct object *object)
{
    struct file *file;
    long error = file_open(task, AT_FDCWD, path, O_RDONLY, 0, &file);
    if (error)
        return error;
    error = map_object(task, file, object);
    file_drop(task, file);
    return error;
}

static uint64_t push(uint64_t *top, const void *data, size_t size)
{
    return (uint64_t)memcpy((void *)(*top -= size), data, size);
}

static size_t list_size(char **list)
{
    size_t size = 0;
    for (; *list; list++)
        size += strlen(*list) + 1;
    return size;
}

static void place_list(struct buffer *words, char **list, char **text)
{
    for (; *list; list++) {
        buffer_add(words, text, sizeof *text);
        *text = stpcpy(*text, *list) + 1;
    }
    buffer_add(words, &(uint64_t){0}, sizeof(uint64_t));
}

static long build_stack(struct task *task, const struct object *program, uint64_t loader_base)
{
    struct rank *rank = task->rank;
    size_t text_size = list_size(rank->argv) + list_size(rank->envp);
    uint64_t argc = 0;
    char random[16];
    /* Each byte of text may be a string with a pointer to it. */
    long end = stack_create(task, PATH_MAX + PAGE + 9 * text_size, program->executable_stack);
    long error = end < 0 ? end : HOST(task, SYS_getrandom, OUTPUT(random, 16), VALUE(16));
    if (error < 0)
        return error;

    uint64_t top = end - 8;
    uint64_t name = push(&top, rank->program, strlen(rank->program) + 1);
    char *text = (char *)(top -= text_size);
    uint64_t platform = push(&top, "x86_64", 7), seed = push(&top, random, sizeof random);
    const uint64_t auxiliary[] = {
        AT_PHDR, program->header_table, AT_PHENT, sizeof(Elf64_Phdr),
        AT_PHNUM, program->header.e_phnum, AT_ENTRY, program->base + program->header.e_entry,
        AT_BASE, loader_base, AT_PAGESZ, PAGE, AT_CLKTCK, 100, AT_SECURE, 0,
        AT_UID, rank->uid, AT_EUID, rank->uid, AT_GID, rank->gid, AT_EGID, rank->gid,
        AT_EXECFN, name, AT_PLATFORM, platform, AT_RANDOM, seed,
        AUXV_SIGNAL_FRAME, signal_frame_size(), AT_SYSINFO_EHDR, vdso_address(), AT_NULL, 0,
    };
    struct buffer words = {0};
    while (rank->argv[argc])
        argc++;
    buffer_add(&words, &argc, sizeof argc);
    place_list(&words, rank->argv, &text);
    place_list(&words, rank->envp, &text);
    buffer_add(&words, auxiliary, sizeof auxiliary);
    top = ROUND_DOWN(top - words.size, 16UL);
    memcpy((void *)top, words.data, words.size);
    buffer_free(&words);
    return top;
}

long load_program(struct task *loader, struct task *first)
{
    struct object program = {0}, interpreter = {0};
    long result = load_object(loader, loader->rank->program, &program);
    if (!result && *program.interpreter)
        result = load_object(loader, program.interpreter, &interpreter);
    if (result || (result = build_stack(loader, &program, interpreter.base)) < 0)
        return result;
    const struct object *start = *program.interpreter ? &interpreter : &program;
    first->cpu.regs.rsp = result;
    first->cpu.regs.rip = start->base + start->header.e_entry;
    return 0;
}

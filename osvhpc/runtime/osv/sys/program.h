/* A program that is about to run. */
#pragma once

#include <elf.h>

#include "fs/file.h"

#define MOST_SEGMENTS 64

struct elf_file {
    struct file *file; /* NULL for the interpreter of a program that has none */
    Elf64_Ehdr header;
    Elf64_Phdr segments[MOST_SEGMENTS];
};

struct program {
    struct elf_file executable, interpreter;
    char name[PATH_MAX]; /* as it was given to execve */
    char **argv, **envp;
};

/* sys/binfmt.c. Opens the files, following each #! line, which changes the arguments. It changes
 * nothing of the process. Close the program afterwards, even if this fails. */
long program_open(struct task *task, struct program *program, const char *path);
void program_close(struct task *task, struct program *program);

/* sys/elf_loader.c. Maps it into an empty address space, and gives FIRST its registers. */
long program_load(struct task *loader, struct program *program, struct task *first);

/* sys/exec.c */
long program_start(struct task *loader, struct task *first); /* the one that the launcher named */

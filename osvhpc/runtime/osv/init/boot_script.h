/* What a composed image does: mount, read its seed disk, and run its commands. */
#pragma once

#include "http.h"

#define BOOT_SCRIPT "/osvhpc/boot"
#define BOOT_SETS "/osvhpc/sets"
#define FAILED 125

/* Functions that return text give NULL on success, and otherwise what went wrong. */
char *text_print(const char *format, ...) __attribute__((format(printf, 1, 2)));

/* init/boot_script.c */
extern const struct route image_routes[];
extern bool boot_user_is_fixed; /* osvhpc named the user, and no mount may name another */
_Noreturn void boot_standalone(void);
/* Runs the set whose file is PATH, to its end. */
char *boot_run_set(const char *path);
/* Sets a variable that the image's own values yield to. */
void boot_override(const char *name, const char *value);
/* ENV with those variables, for a rank. */
char **boot_environment(char **env);
void make_folders(const char *path);

/* init/builtins.c */
typedef int builtin(char **words);
builtin *builtin_named(const char *name);

/* init/command.c */
struct command;
/* WORDS become the command's. With ONLY_MAIN, the threads that it leaves are not waited for. */
struct command *command_start(char **words, bool only_main);
int command_wait(struct command *command);
bool command_finished(struct command *command);
bool command_is_for_linux(const char *path);
/* False if no running program can take a signal. */
bool commands_signal(int number);

/* init/wordexp.c: lists end with NULL, and are freed with http_free_list. */
void words_add(char ***list, const char *word);
void words_expand(char ***list, const char *word);
char **words_split(const char *text); /* NULL if a quote is left open */

/* host/stdio.c */
bool streams_start(unsigned port);
_Noreturn void guest_end(int status);

/* compat/nfs/mount.c */
char *nfs_attach(const char *url, const char *folder);
char *nfs_attach_as_fstab(const char *source, const char *folder, char *options);
const char *outside_name(const char *host);

/* init/iso9660.c: false if no disk is labelled cidata */
bool seed_read(struct buffer *user_data, struct buffer *meta_data);

/* init/cloud_init.c */
char *cloud_init(void);

/* init/rest_server.c */
void rest_server_start(void);

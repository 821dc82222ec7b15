/* What the proxy does so that a job can be saved, and go on under other proxies. */
#pragma once

#include "proxy.h"

/* freeze.c */
extern int freeze_socket; /* readable while the agent wants all of a rank's proxies to stand still */
void freeze_start(int socket, int transcript);
/* Gives the agent a new connection to this process, and says which channel it serves. */
int freeze_report(int channel, bool has_switch);
void freeze(void); /* returns once the agent lets the proxy go on */

/* fork.c */
extern uint32_t own_channel;
bool proxy_has_switch(void);
bool proxy_start_switch(void); /* false if it cannot */

/* transcript.c. job/snapshot/proxies/transcripts.py reads these records. */
#define TRANSCRIPT_SIZE (16 << 20)
#define LONGEST_LINE 16384 /* of a longer one, the last piece of this size is kept */
struct transcript_head {
    uint64_t used; /* by the notes that follow */
    uint64_t input_bytes;
    uint32_t pmi_socket; /* plus one, so that 0 is none */
    uint16_t pmix_port;
    uint8_t launcher_is_gone, is_kept;
    uint64_t has_connected; /* to the PMIx server */
    uint64_t line_size[2];  /* of the unfinished lines on stdout and stderr */
    char line[2][LONGEST_LINE];
};
struct transcript_note {
    uint32_t kind, size;
};
enum { NOTE_SENT, NOTE_RECEIVED, NOTE_CONNECTED, NOTE_FILE, NOTE_PAIR };

extern atomic_int launcher_socket; /* the guest's descriptor for PMIx or PMI, or -1 */
void transcript_start(int memory);
void transcript_note(long number, const uint64_t arg[6], long result);

/* journal.c */
void journals_forget(void);
void journal_add(const char *folder);
void journal_leave_out(const char *prefix);

/* aliases.c. job/snapshot/proxies/loading.py writes these records. */
struct file_alias {
    uint64_t device, inode, known_device, known_inode;
};
struct process_alias {
    uint32_t pid, known_pid;
};
void aliases_of_files(const void *table, size_t size);
void aliases_of_processes(const void *table, size_t size);
/* Makes the system call, with the pids and inodes that a restored guest knows. */
long aliased_syscall(long number, const uint64_t arg[6]);

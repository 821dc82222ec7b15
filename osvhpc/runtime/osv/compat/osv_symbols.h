/* What the runtime uses of OSv beyond POSIX. Every stock kernel that is not "hidden" has these. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

void *osv_alloc_contiguous(size_t size, size_t alignment, bool block)
    __asm__("_ZN6memory29alloc_phys_contiguous_alignedEmmb");
void *osv_allocate_page(void) __asm__("_ZN6memory10alloc_pageEv");
void osv_free_page(void *page) __asm__("_ZN6memory9free_pageEPv");
void *osv_allocate_huge_page(size_t size) __asm__("_ZN6memory15alloc_huge_pageEm");
void osv_free_huge_page(void *page, size_t size) __asm__("_ZN6memory14free_huge_pageEPvm");
uint64_t osv_physical_address(void *memory) __asm__("_ZN3mmu12virt_to_physEPv");
void *osv_virtual_address(uint64_t physical) __asm__("_ZN3mmu12phys_to_virtEm");
/* Interrupts every other CPU that runs a program, and waits for them. */
void osv_flush_all_cpus(void) __asm__("_ZN3mmu13flush_tlb_allEv");
void osv_map_physical(void *at, uint64_t from, size_t size, const char *name, size_t page, int kind)
    __asm__("_ZN3mmu10linear_mapEPvmmPKcmNS_5mattrE");
extern void *osv_kernel_start __asm__("elf_start");
void osv_save_fpu(void *area) __asm__("fpu_state_save_xsave");
void osv_restore_fpu(void *area) __asm__("fpu_state_restore_xsave");
void *osv_current_thread(void) __asm__("_ZN5sched6thread7currentEv");
int64_t osv_thread_clock(void *thread) __asm__("_ZN5sched6thread12thread_clockEv");
void osv_power_off(void) __asm__("_ZN3osv8poweroffEv");
/* The one way in C to take an interrupt. The handler runs in a kernel thread, whose TLB OSv
 * lets go stale: it must never touch a rank's memory. */
uint32_t osv_take_interrupt(uint32_t line, uint32_t (*handler)(void *), void *argument)
    __asm__("AcpiOsInstallInterruptHandler");

/* poll() allocates on each call, which a rank that spins cannot afford. */
int osv_hold_file(int fd, void **file) __asm__("_Z4fgetiPP4file");
int osv_release_file(void *file) __asm__("fdrop");
int osv_poll_socket(void *file, int events) __asm__("_ZN11socket_file4pollEi");
void *osv_file_socket(void *file) __asm__("file_data");
int osv_shut_socket(void *socket, int how) __asm__("soshutdown");
int osv_read_blocks(void *device, uint64_t first, uint64_t count, void *to) __asm__("_Z16rofs_read_blocksP6devicemmPv");
long osv_read_folder(int fd, void *entries, size_t size) __asm__("sys_getdents64");

/* A std::string that is passed by value, and that the callee only reads. */
struct osv_string {
    const char *text;
    size_t size, unused[2];
};
#define OSV_STRING(text) (&(struct osv_string){text, strlen(text), {0}})

int osv_start_interface(struct osv_string *name, struct osv_string *address, struct osv_string *mask)
    __asm__("_ZN3osv8start_ifENSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEES5_S5_");
void *osv_find_interface(const char *name) __asm__("ifunit");
extern unsigned long osv_send_space __asm__("tcp_sendspace"), osv_receive_space __asm__("tcp_recvspace");

char *osv_version(void);
char *osv_cmdline(void);
int osv_run_app(const char *path, char **arguments, int count);
int osv_execve(const char *path, char *const argv[], char *const envp[], long *thread, int eventfd);
long osv_waittid(long thread, int *status, int options);

/* Starts a PVH kernel on a QEMU that loads only Linux's bzImage files, as RHEL's does.
 *
 * This is such a file's real-mode part. guests/osv/pvh_loader.py appends the kernel, which QEMU puts at
 * 1 MiB, and writes its entry point into the last word here. The code describes the memory and the
 * command line as PVH wants them, and enters 32-bit protected mode. */
#define AT(label) ((label) - start)
#define BASE 0x10000 /* where QEMU puts this part */
#define SETUP_SECTORS 3
#define MAP_ENTRY_SIZE 24 /* the BIOS's E820 entries have PVH's layout */
#define MOST_MAP_ENTRIES 32

    .text
    .code16
start:
    .org 0x1f1
    .byte SETUP_SECTORS
    .org 0x1fe
    .word 0xaa55
    jmp setup /* QEMU jumps here */
    .ascii "HdrS"
    .word 0x0203 /* the version of Linux's boot protocol */
    .org 0x211
    .byte 1 /* the rest is loaded at 1 MiB */
    .org 0x228
command_line:
    .long 0 /* QEMU fills this in */
    .long 0x37ffffff /* the limit for an initial RAM disk */

setup:
    cli
    mov $BASE >> 4, %ax
    mov %ax, %ds
    mov %ax, %es
    mov AT(command_line), %eax
    mov %eax, AT(command_line_address)

    xor %ebx, %ebx
    mov $AT(map), %di
next_entry:
    mov $0xe820, %eax
    mov $20, %ecx
    mov $0x534d4150, %edx
    int $0x15
    jc mapped
    add $MAP_ENTRY_SIZE, %di
    incl AT(map_entries)
    cmpl $MOST_MAP_ENTRIES, AT(map_entries)
    je mapped
    test %ebx, %ebx
    jnz next_entry
mapped:
    cli
    lgdtl AT(descriptor_table)
    mov $1, %eax
    mov %eax, %cr0
    ljmpl $8, $BASE + AT(protected)

    .code32
protected:
    mov $16, %eax
    mov %eax, %ds
    mov %eax, %es
    mov %eax, %ss
    mov $BASE + AT(start_info), %ebx
    jmp *BASE + AT(entry_point)

    .balign 8
descriptors:
    .quad 0, 0x00cf9b000000ffff, 0x00cf93000000ffff /* none, code, data */
descriptor_table:
    .word 3 * 8 - 1
    .long BASE + AT(descriptors)

    .balign 8
start_info: /* struct hvm_start_info, version 1 */
    .long 0x336ec578, 1, 0, 0
    .quad 0
command_line_address:
    .quad 0
    .quad 0 /* ACPI's tables are to be searched for */
    .quad BASE + AT(map)
map_entries:
    .long 0, 0
map:
    .skip MOST_MAP_ENTRIES * MAP_ENTRY_SIZE

    .org (SETUP_SECTORS + 1) * 512 - 4
entry_point:
    .long 0

    .section .note.GNU-stack, "", @progbits

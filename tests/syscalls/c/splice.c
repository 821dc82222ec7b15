/* Data that goes from one descriptor to another, or is read and written in other unusual ways. */
#include "case.h"

#include <linux/aio_abi.h>
#include <sys/mman.h>
#include <sys/sendfile.h>
#include <sys/socket.h>
#include <sys/uio.h>

static int file_with(const char *text)
{
    int fd = open("spliced", O_RDWR | O_CREAT | O_EXCL, 0600);
    unlink("spliced");
    CHECK(pwrite(fd, text, strlen(text), 0) == (long)strlen(text));
    return fd;
}

static void show_read(int fd)
{
    char text[32] = "";
    printf("read %ld '%s'\n", read(fd, text, sizeof text - 1), text);
}

CASE(sendfile_moves_its_offset_or_the_files)
{
    int from = file_with("0123456789"), ends[2];
    off_t offset = 6;
    socketpair(AF_UNIX, SOCK_STREAM, 0, ends);
    SHOW(sendfile(ends[0], from, &offset, 99)), SHOW(offset), SHOW(lseek(from, 0, SEEK_CUR));
    SHOW(sendfile(ends[0], from, NULL, 3)), SHOW(lseek(from, 0, SEEK_CUR)), show_read(ends[1]);
    TRY(sendfile(ends[0], 999, NULL, 1)), TRY(sendfile(ends[0], from, (off_t *)8, 1));
    catch_signal(SIGPIPE), close(ends[1]);
    TRY(sendfile(ends[0], from, NULL, 3)), SHOW(signals_caught);
    close(ends[0]), close(from);
}

CASE(a_librarys_position_moves_too)
{
    int from = open("/proc/self/exe", O_RDONLY), to = file_with("");
    lseek(from, 1, SEEK_SET);
    SHOW(sendfile(to, from, NULL, 3)), SHOW(lseek(from, 0, SEEK_CUR));
    lseek(to, 0, SEEK_SET), show_read(to);
    close(from), close(to);
}

CASE(copies_agree_with_mappings)
{
    int from = file_with("0123456789"), to = file_with("..........");
    char *source = mmap(NULL, 10, PROT_READ | PROT_WRITE, MAP_SHARED, from, 0);
    char *target = mmap(NULL, 10, PROT_READ | PROT_WRITE, MAP_SHARED, to, 0);
    source[1] = 'x', target[9] = 'y';
    SHOW(syscall(SYS_copy_file_range, from, NULL, to, &(off_t){2}, 3, 0)), printf("%.10s\n", target);
    source[4] = 'z';
    SHOW(sendfile(to, from, NULL, 2)), printf("%.10s\n", target);
    munmap(source, 10), munmap(target, 10), close(from), close(to);
}

CASE(pipes_are_spliced_and_duplicated)
{
    int file = file_with("0123456789"), first[2], second[2];
    char back[8] = "";
    off_t offset = 2;
    CHECK(!pipe(first) && !pipe(second));
    TRY(splice(first[0], NULL, file, NULL, 1, SPLICE_F_NONBLOCK)), TRY(splice(file, NULL, file, NULL, 1, 0));
    SHOW(splice(file, &offset, first[1], NULL, 3, 0)), SHOW(offset);
    SHOW(vmsplice(first[1], (struct iovec[]){{"ab", 2}, {"c", 1}}, 2, 0));
    SHOW(tee(first[0], second[1], 99, 0)), TRY(tee(file, second[1], 1, 0));
    SHOW(splice(first[0], NULL, file, &offset, 99, 0)), show_read(file);
    SHOW(vmsplice(second[0], &(struct iovec){back, 7}, 1, 0)), puts(back);
    TRY(vmsplice(second[0], &(struct iovec){back, 7}, 1, SPLICE_F_NONBLOCK)), TRY(vmsplice(file, &(struct iovec){back, 7}, 1, 0));
    close(file), close(first[0]), close(first[1]), close(second[0]), close(second[1]);
}

CASE(a_file_in_proc_takes_no_data)
{
    int ends[2], maps = open("/proc/self/maps", O_RDONLY);
    CHECK(!pipe(ends)), TRY(splice(ends[0], NULL, maps, NULL, 1, SPLICE_F_NONBLOCK));
    close(maps), close(ends[0]), close(ends[1]);
}

CASE(vectors_with_flags)
{
    int file = file_with("0123456789");
    char text[4] = "";
    SHOW(pwritev2(file, &(struct iovec){"ab", 2}, 1, -1, RWF_DSYNC));
    SHOW(preadv2(file, &(struct iovec){text, 3}, 1, 1, 0)), puts(text), SHOW(lseek(file, 0, SEEK_CUR));
    TRY(preadv2(file, &(struct iovec){text, 3}, 1, -2, 0)), TRY(preadv2(file, &(struct iovec){text, 3}, 1, 0, 1 << 30));
    close(file);
}

CASE(asynchronous_requests_give_their_results)
{
    int file = file_with("0123456789");
    char text[4] = "";
    aio_context_t context = 0;
    struct io_event event;
    struct iocb requests[] = {
        {.aio_data = 1, .aio_lio_opcode = IOCB_CMD_PWRITE, .aio_fildes = file, .aio_buf = (long)"ab", .aio_nbytes = 2, .aio_offset = 9},
        {.aio_data = 2, .aio_lio_opcode = IOCB_CMD_PREAD, .aio_fildes = file, .aio_buf = (long)text, .aio_nbytes = 3, .aio_offset = 8},
        {.aio_fildes = 999}};
    TRY(syscall(SYS_io_setup, 4, &context));
    for (int i = 0; i < 2; i++) {
        SHOW(syscall(SYS_io_submit, context, 1L, (struct iocb *[]){requests + i}));
        SHOW(syscall(SYS_io_getevents, context, 1L, 1L, &event, NULL)), SHOW(event.data), SHOW(event.res);
    }
    puts(text), TRY(syscall(SYS_io_submit, context, 1L, (struct iocb *[]){requests + 2}));
    SHOW(syscall(SYS_io_getevents, context, 1L, 1L, &event, &(struct timespec){0, MILLISECOND}));
    TRY(syscall(SYS_io_destroy, context)), TRY(syscall(SYS_io_destroy, context)), close(file);
}

/* The host's files, through every common kind of call. */
#include "check.h"

#include <dirent.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/uio.h>

static void show_file(const char *path)
{
    struct stat status;
    TRY(lstat(path, &status));
    printf("%s: %o %ld %ld\n", path, status.st_mode, status.st_size, status.st_nlink);
}

int main(int argc, char **argv)
{
    char text[100] = "";
    (void)argc;
    CASE("names") {
        struct dirent **entries;
        umask(027);
        TRY(mkdir("a folder", 0777)), TRY(chdir("a folder"));
        TRY(dprintf(creat("größe\n$x", 0666), "text")), TRY(rename("größe\n$x", "é"));
        TRY(symlink("é", "soft")), TRY(link("é", "hard")), TRY(chmod("hard", 0604));
        TRY(readlink("soft", text, sizeof text)), puts(text);
        TRY(utimensat(AT_FDCWD, "é", (struct timespec[]){{1000, 1}, {2000, 2}}, 0));
        TRY(utimensat(AT_FDCWD, "é", NULL, 1 << 20)), TRY(access("é", 8)), TRY(symlink("absent", "loose"));
        TRY(faccessat(AT_FDCWD, "loose", F_OK, 0)), TRY(faccessat(AT_FDCWD, "loose", F_OK, AT_SYMLINK_NOFOLLOW));
        /* It may fail, but must not reach the file. */
        utimensat(AT_FDCWD, "soft", (struct timespec[]){{5, 0}, {6, 0}}, AT_SYMLINK_NOFOLLOW);
        show_file("soft"), show_file("é");
        for (int i = 0, count = scandir(".", &entries, NULL, alphasort); i < count; i++)
            puts(entries[i]->d_name);
    }
    CASE("errors") {
        TRY(open("absent", O_RDONLY)), TRY(mkdir(".", 0777)), TRY(open(".", O_WRONLY));
        TRY(creat("file", 0644)), TRY(open("file", O_CREAT | O_EXCL, 0644)), TRY(chdir("file"));
        TRY(read(77, text, 1)), TRY(write(open("file", O_RDONLY), "x", 1));
        TRY(stat(argv[2], (struct stat *)8)), TRY(write(open("/dev/full", O_WRONLY), "x", 1));
    }
    CASE("seek") {
        int fd = open("file", O_CREAT | O_RDWR, 0644), twin = dup(fd);
        TRY(writev(fd, (struct iovec[]){{"ab", 2}, {"cde", 3}}, 2)), TRY(pwrite(fd, "z", 1, 9000));
        SHOW(lseek(twin, 0, SEEK_CUR)), SHOW(lseek(fd, 0, SEEK_END)), TRY(ftruncate(fd, 4));
        TRY(write(open("file", O_WRONLY | O_APPEND), "!", 1)), TRY(fsync(fd));
        SHOW(pread(fd, text, sizeof text, 1)), puts(text);
    }
    CASE("large") {
        size_t size = 5000003;
        unsigned char *data = malloc(size), *again = malloc(size);
        for (size_t i = 0; i < size; i++)
            data[i] = i * 31 >> 3;
        SHOW(write(creat("large", 0644), data, size));
        SHOW(read(open("large", O_RDONLY), again, size)), SHOW(memcmp(data, again, size));
    }
    CASE("mmap") {
        int fd = open("mapped", O_CREAT | O_RDWR, 0644);
        TRY(ftruncate(fd, 10000));
        char *shared = mmap(NULL, 10000, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
        strcpy(shared + 5000, "through memory");
        TRY(msync(shared, 10000, MS_SYNC)), SHOW(pread(fd, text, 20, 5000)), puts(text);
        char *private = mmap(NULL, 10000, PROT_READ | PROT_WRITE, MAP_PRIVATE, fd, 0);
        private[5000] = 'T';
        puts(private + 5000), puts(shared + 5000);
        strcpy(shared, "never synced");
    }
    CASE("temporary") {
        struct stat status;
        FILE *file = tmpfile();
        fputs("scratch", file), rewind(file), puts(fgets(text, sizeof text, file));
        TRY(fstat(fileno(file), &status)), SHOW(status.st_size), SHOW(lseek(fileno(file), 0, SEEK_END));
        TRY(ftruncate(fileno(file), 2));
    }
    CASE("unlinked") {
        struct stat status;
        TRY(mkdir("folder", 0777));
        int old = open("folder/file", O_CREAT | O_RDWR, 0644);
        TRY(write(old, "the old one", 11)), TRY(unlink("folder/file")), TRY(unlink("folder/file"));
        TRY(dprintf(creat("folder/file", 0644), "its successor"));
        TRY(ftruncate(old, 7)), TRY(fchmod(old, 0600)), TRY(fstat(old, &status));
        printf("%o %ld\n", status.st_mode, status.st_size), show_file("folder/file");
        SHOW(pread(old, text, sizeof text, 0)), puts(text);
        TRY(unlink("folder/file")), TRY(rmdir("folder")), TRY(unlink(".")), TRY(unlink(""));
        TRY(creat("open at the end", 0644)), TRY(unlink("open at the end"));
    }
    CASE("locks") {
        int first = creat("lock", 0644), second = open("lock", O_WRONLY);
        struct flock whole = {.l_type = F_WRLCK};
        TRY(flock(first, LOCK_EX)), TRY(flock(second, LOCK_EX | LOCK_NB));
        TRY(fcntl(first, F_OFD_SETLK, &whole)), TRY(fcntl(second, F_OFD_SETLK, &whole));
    }
    return 0;
}

/* Each program prints what it finds, and the test compares that with bare metal's output. */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define SHOW(value) printf("%s = %ld\n", #value, (long)(value))
#define TRY(call) printf("%s: %s\n", #call, (long)(call) < 0 ? strerror(errno) : "done")
#define CASE(name) if (!strcmp(argv[1], name))

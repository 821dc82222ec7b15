/* On Linux, what main returns is the program's status. OSv calls a hidden main from its own
 * __libc_start_main, which then ends the thread and keeps the result to itself. Native programs
 * find this function before OSv's, and it notes the result on the way. */
#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>
#include <unistd.h>

#include "compat/kernel.h"
#include "compat/osv_symbols.h"
#include "util.h"

typedef int main_function(int count, char **arguments, char **environment);

struct run {
    main_function *main;
    atomic_int *status;
};

static pthread_key_t current_run;
static struct once once = ONCE_INITIALIZER;

static void create_key(void)
{
    pthread_key_create(&current_run, NULL);
}

static void finish(struct run *run, int status)
{
    fflush(NULL);
    pthread_setspecific(current_run, NULL);
    *run->status = status & 0xff;
}

static int call_main(int count, char **arguments)
{
    struct run *run = pthread_getspecific(current_run);
    int status = run->main(count, arguments, environ);
    finish(run, status);
    return status;
}

__attribute__((visibility("default"))) void __libc_start_main(main_function *program_main)
{
    void (*start)(void *) = dlsym(RTLD_NEXT, "__libc_start_main");
    run_once_only(&once, create_key);
    struct run *run = pthread_getspecific(current_run);
    if (!run || run->main) /* a program that another has started */
        start(program_main);
    run->main = program_main;
    start(call_main);
    __builtin_unreachable();
}

void native_program_run(const char *path, char **arguments, int count, atomic_int *status)
{
    struct run run = {.status = status};
    run_once_only(&once, create_key);
    pthread_setspecific(current_run, &run);
    finish(&run, osv_run_app(path, arguments, count));
}

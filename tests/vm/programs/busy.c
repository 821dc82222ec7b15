/* Uses known amounts of everything that telemetry counts, says so with a file, and waits. */
#include "check.h"

#include <netinet/in.h>
#include <sys/socket.h>
#include <time.h>

#define MIB (1 << 20)

static char block[64 * 1024], held[32 * MIB];

static int talk(void)
{
    struct sockaddr_in address = {AF_INET, 0, {htonl(INADDR_LOOPBACK)}, {0}};
    int listener = socket(AF_INET, SOCK_STREAM, 0), caller = socket(AF_INET, SOCK_STREAM, 0);
    socklen_t size = sizeof address;
    if (bind(listener, (void *)&address, size) || listen(listener, 1) ||
        getsockname(listener, (void *)&address, &size) || connect(caller, (void *)&address, size))
        return 1;
    int called = accept(listener, NULL, NULL);
    for (int i = 0; i < 50; i++)
        if (send(caller, block, 1000, 0) != 1000 || recv(called, block, 1000, MSG_WAITALL) != 1000)
            return 1;
    return 0;
}

static int fill(int file)
{
    for (size_t done = 0; done < MIB; done += sizeof block)
        if (write(file, block, sizeof block) != sizeof block)
            return 1;
    return 0;
}

int main(void)
{
    int file = creat("data", 0644);
    for (size_t i = 0; i < sizeof held; i += 4096)
        ((volatile char *)held)[i] = 1;
    while (clock() < CLOCKS_PER_SEC / 4)
        continue;
    if (fill(file) || talk())
        return 1;
    close(creat("ready", 0644));
    while (access("go", F_OK))
        usleep(20000);
    return fill(file) ? 1 : 3;
}

/* Confines itself as a sandboxed proxy does, and then asks the kernel directly, as a proxy with a
 * fault might. Its words are the proxy's options; and outside=FILE, other_port=N and other_pid=N,
 * which are the test's own. Each line says whether one try worked. */
#include <netinet/in.h>
#include <sys/socket.h>

#include "runtime.h"

static void show(const char *name, long result)
{
    dprintf(1, "%s: %s\n", name, result < 0 ? "refused" : "done");
}

static long connect_to(const char *port)
{
    struct sockaddr_in address = {AF_INET, htons(option_number(port, 0)), {htonl(INADDR_LOOPBACK)}, {0}};
    return connect(socket(AF_INET, SOCK_STREAM, 0), (void *)&address, sizeof address);
}

int main(int count, char **words)
{
    while (--count)
        option_add(words[count]);
    confine_proxy();
    show("write its own", open("own", O_CREAT | O_WRONLY, 0600));
    show("read software", open("../software", O_RDONLY));
    show("write software", open("../software", O_WRONLY));
    show("read outside", open(option("outside", 0), O_RDONLY));
    show("link outside", link(option("outside", 0), "taken"));
    show("remove outside", unlink(option("outside", 0)));
    show("run a program", execv("../software", words));
    show("unix socket", socket(AF_UNIX, SOCK_STREAM, 0));
    show("datagrams", socket(AF_INET, SOCK_DGRAM, 0));
    show("listen", listen(socket(AF_INET, SOCK_STREAM, 0), 1));
    show("its launcher", connect_to("launcher_port"));
    show("another port", connect_to("other_port"));
    show("another process", kill(option_number("other_pid", 0), 0));
    _exit(0);
}

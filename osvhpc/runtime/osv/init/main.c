/* The first program of an OSv guest: it sets the runtime up, then serves REST on its port.
 * A composed image that osvhpc did not start runs its own boot script instead. */
#include <unistd.h>

#include "init/boot_script.h"
#include "compat/kernel.h"
#include "fs/local/local.h"
#include "mm/mm.h"
#include "host/virtio_serial.h"
#include "routes.h"
#include "system.h"

const char system_name[] = "OSv", system_vendor[] = "Cloudius Systems";

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t arrived = PTHREAD_COND_INITIALIZER;
static struct buffer input;
static bool hung_up;

const char *system_version(void)
{
    return kernel_version();
}

const char *system_command_line(void)
{
    return kernel_command_line();
}

void system_power_off(void)
{
    kernel_power_off();
}

static void on_rest_data(void *unused, const void *data, size_t size)
{
    (void)unused;
    pthread_mutex_lock(&lock);
    buffer_add(&input, data, size);
    hung_up |= !data;
    pthread_cond_signal(&arrived);
    pthread_mutex_unlock(&lock);
}

static void await_input(void)
{
    pthread_mutex_lock(&lock);
    while (!input.size && !hung_up)
        pthread_cond_wait(&arrived, &lock);
    pthread_mutex_unlock(&lock);
}

static ssize_t read_rest(struct stream *stream, void *to, size_t size)
{
    (void)stream;
    await_input();
    pthread_mutex_lock(&lock);
    size = LESSER(size, input.size);
    memcpy(to, input.data, size);
    buffer_drop(&input, size);
    hung_up &= size > 0;
    pthread_mutex_unlock(&lock);
    return size;
}

static bool write_rest(struct stream *stream, const void *data, size_t size)
{
    (void)stream;
    bool connected = port_await_host(REST_PORT);
    port_write(REST_PORT, data, size);
    return connected;
}

/* The arguments, if any, are the interface of the job's network, its address, mask and MTU. */
__attribute__((visibility("default"))) int main(int count, char **arguments)
{
    static const struct route *const routes[] = {rank_routes, own_routes, env_routes, file_routes,
                                                 os_routes, persistent_routes, image_routes, debug_routes, NULL};
    bool composed = !access(BOOT_SCRIPT, F_OK);
    assumptions_check();
    oom_watchdog_start();
    if (composed) {
        umask(0); /* each rank has its own */
        overlay_start();
    } else {
        image_start();
    }
    if (composed && !firmware_secret_if_any())
        boot_standalone();
    uint64_t mtu;
    if (count == 5 && parse_number(arguments[4], &mtu))
        mtu_set(arguments[1], arguments[2], arguments[3], mtu);
    cpu_install();
    ports_start();
    port_open(REST_PORT, on_rest_data, NULL);
    await_input(); /* a snapshot is taken before this returns, so it holds no job's secret */
    const char *secret = firmware_secret();
    for (;;)
        http_serve(&(struct stream){read_rest, write_rest}, routes, secret);
}

/* A trunk over RDMA: a reliable connected queue pair, used as a stream of bytes.
 *
 * The two switches swap their addresses on the connection that their agents authenticated, and then
 * keep it only to learn of each other's end. Only sends and receives are used, so no key gives
 * another node access to memory. The adapter sees the switch's own buffers and never a guest's,
 * which is why guests can share it and can still be saved and moved.
 *
 * The file is compiled with WITH_VERBS only for a job that asks for `vrdma`. */
#include "switch.h"

#ifdef WITH_VERBS
#include <fcntl.h>
#include <infiniband/verbs.h>
#include <stdio.h>
#include <sys/random.h>
#include <sys/socket.h>
#include <unistd.h>

#define SLOTS 32 /* of each direction */
#define SLOT_BYTES (32 << 10)
#define INLINE_BYTES 128

struct address {
    union ibv_gid gid;
    uint32_t queue_pair, first_sequence, lid, mtu;
};

struct verbs_port {
    struct port port;
    int fd;
    struct address ours;
    struct {
        struct address address;
        char is_ready; /* sent once its queue pair can receive */
    } __attribute__((packed)) theirs;
    size_t heard;
    atomic_bool connected;
    struct ibv_comp_channel *channel;
    struct ibv_cq *sends, *receives;
    struct ibv_qp *queue_pair;
    struct ibv_mr *region;
    uint32_t most_inline;
    unsigned posted, completed; /* sends */
    struct { char send[SLOTS][SLOT_BYTES], receive[SLOTS][SLOT_BYTES]; } *slots;
    struct reassembly bytes;
};

static struct ibv_context *context;
static struct ibv_pd *domain;
static struct ibv_port_attr link_state;
static int link_number, gid_index;

/* RoCE has a GID for each IP address and version of the protocol. The last with an IPv4 address is
 * that of version 2, which routers pass on. */
static int choose_gid(void)
{
    static const uint8_t mapped[12] = {[10] = 0xff, 0xff};
    int chosen = 0;
    union ibv_gid gid;
    for (int i = 0; link_state.link_layer == IBV_LINK_LAYER_ETHERNET && i < link_state.gid_tbl_len; i++)
        if (!ibv_query_gid(context, link_number, i, &gid) && !memcmp(gid.raw, mapped, sizeof mapped))
            chosen = i;
    return chosen;
}

static bool open_if_named(struct ibv_device *device, const char *wanted)
{
    struct ibv_device_attr attributes;
    const char *name = ibv_get_device_name(device);
    if (device->transport_type != IBV_TRANSPORT_IB || !(context = ibv_open_device(device)))
        return false;
    int links = ibv_query_device(context, &attributes) ? 0 : attributes.phys_port_cnt;
    for (link_number = 1; link_number <= links; link_number++) {
        char full[IBV_SYSFS_NAME_MAX + 16];
        snprintf(full, sizeof full, "%s:%d", name, link_number);
        if ((!strcmp(wanted, "*") || !strcmp(wanted, name) || !strcmp(wanted, full)) &&
            !ibv_query_port(context, link_number, &link_state) && link_state.state == IBV_PORT_ACTIVE)
            return true;
    }
    ibv_close_device(context);
    return false;
}

/* WANTED is NAME, NAME:PORT, or * for the first that works. */
void verbs_start(const char *wanted)
{
    struct ibv_device **device = ibv_get_device_list(NULL);
    while (device && *device && !open_if_named(*device, wanted))
        device++;
    if (!device || !*device)
        die("no InfiniBand or RoCE port%s%s is active", *wanted == '*' ? "" : " named ", *wanted == '*' ? "" : wanted);
    if (!(domain = ibv_alloc_pd(context)))
        die("cannot use %s: %s", ibv_get_device_name(*device), strerror(errno));
    gid_index = choose_gid();
}

static bool post_receive(struct verbs_port *own, uint64_t slot)
{
    struct ibv_sge part = {(uintptr_t)own->slots->receive[slot], SLOT_BYTES, own->region->lkey};
    struct ibv_recv_wr request = {.wr_id = slot, .sg_list = &part, .num_sge = 1}, *failed;
    return !ibv_post_recv(own->queue_pair, &request, &failed);
}

static void connect_queue_pair(struct verbs_port *own)
{
    struct address theirs = own->theirs.address;
    struct ibv_qp_attr to_receive = {
        .qp_state = IBV_QPS_RTR, .path_mtu = theirs.mtu < own->ours.mtu ? theirs.mtu : own->ours.mtu,
        .dest_qp_num = theirs.queue_pair, .rq_psn = theirs.first_sequence,
        .min_rnr_timer = 8, /* 0.16 ms, after which a sender that found no buffer tries again */
        .ah_attr = {.dlid = theirs.lid, .port_num = link_number,
                    .is_global = link_state.link_layer == IBV_LINK_LAYER_ETHERNET,
                    .grh = {.dgid = theirs.gid, .sgid_index = gid_index, .hop_limit = 64}},
    };
    struct ibv_qp_attr to_send = {
        .qp_state = IBV_QPS_RTS, .sq_psn = own->ours.first_sequence,
        .timeout = 18 /* about a second */, .retry_cnt = 7, .rnr_retry = 7 /* for ever */,
    };
    if ((errno = ibv_modify_qp(own->queue_pair, &to_receive, IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU |
                               IBV_QP_DEST_QPN | IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER)) ||
        (errno = ibv_modify_qp(own->queue_pair, &to_send, IBV_QP_STATE | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT |
                               IBV_QP_RNR_RETRY | IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC)))
        die("cannot reach another node's RDMA adapter: %s", strerror(errno));
    send(own->fd, "", 1, MSG_NOSIGNAL);
}

static void hear_peer(struct verbs_port *own)
{
    size_t before = own->heard;
    ssize_t got = recv(own->fd, (char *)&own->theirs + before, sizeof own->theirs - before, MSG_DONTWAIT);
    if (!got || (got < 0 && errno != EAGAIN && errno != EINTR))
        own->port.broken = true;
    own->heard += got > 0 ? got : 0;
    if (before < sizeof(struct address) && own->heard >= sizeof(struct address))
        connect_queue_pair(own);
    own->connected = own->heard == sizeof own->theirs;
}

/* The socket then reads as ended at both switches, and their agents make a new trunk. */
static void give_up(struct verbs_port *own)
{
    shutdown(own->fd, SHUT_RDWR);
    own->port.broken = true;
}

static bool take_completions(struct verbs_port *own)
{
    struct ibv_wc done[SLOTS];
    int count = ibv_poll_cq(own->receives, SLOTS, done);
    for (int i = 0; i < count && !own->port.broken; i++) {
        bool is_good = done[i].status == IBV_WC_SUCCESS;
        if (is_good) {
            memcpy(own->bytes.data + own->bytes.size, own->slots->receive[done[i].wr_id], done[i].byte_len);
            own->bytes.size += done[i].byte_len;
        }
        if (!is_good || !post_receive(own, done[i].wr_id) || !reassemble(&own->port, &own->bytes))
            give_up(own);
    }
    return count > 0;
}

static bool receive(struct port *port)
{
    struct verbs_port *own = (struct verbs_port *)port;
    struct ibv_cq *queue;
    void *unused;
    if (!own->connected)
        hear_peer(own);
    else if (port->hung_up)
        port->broken = true;
    while (!is_polling && !ibv_get_cq_event(own->channel, &queue, &unused)) {
        ibv_ack_cq_events(queue, 1);
        if (queue == own->receives)
            ibv_req_notify_cq(queue, 0);
    }
    if (port->broken)
        port_break(port, own->fd);
    return !port->broken && take_completions(own);
}

static bool has_free_slot(struct verbs_port *own)
{
    struct ibv_wc done[SLOTS];
    int count = own->posted - own->completed < SLOTS ? 0 : ibv_poll_cq(own->sends, SLOTS, done);
    for (int i = 0; i < count; i++, own->completed++)
        if (done[i].status != IBV_WC_SUCCESS)
            give_up(own);
    return own->posted - own->completed < SLOTS;
}

/* Copies the parts' bytes from SKIP on, as far as a slot goes. */
static size_t fill_slot(char *slot, const struct iovec parts[2], size_t skip)
{
    size_t size = 0;
    for (int i = 0; i < 2; i++) {
        size_t passed = skip < parts[i].iov_len ? skip : parts[i].iov_len, left = parts[i].iov_len - passed;
        size_t taken = left < SLOT_BYTES - size ? left : SLOT_BYTES - size;
        if (taken)
            memcpy(slot + size, (char *)parts[i].iov_base + passed, taken);
        size += taken;
        skip -= passed;
    }
    return size;
}

static size_t write_parts(struct port *port, const struct iovec parts[2])
{
    struct verbs_port *own = (struct verbs_port *)port;
    size_t done = 0;
    while (done < parts[0].iov_len + parts[1].iov_len && own->connected && !port->broken && has_free_slot(own)) {
        char *slot = own->slots->send[own->posted++ % SLOTS];
        struct ibv_sge part = {(uintptr_t)slot, fill_slot(slot, parts, done), own->region->lkey};
        struct ibv_send_wr request = {.sg_list = &part, .num_sge = 1, .opcode = IBV_WR_SEND,
                                      .send_flags = part.length <= own->most_inline ? IBV_SEND_INLINE : 0}, *failed;
        if (ibv_post_send(own->queue_pair, &request, &failed))
            give_up(own);
        done += part.length;
    }
    return done;
}

static void await_room(struct port *port, bool wanted)
{
    if (wanted && !is_polling)
        ibv_req_notify_cq(((struct verbs_port *)port)->sends, 0);
}

static void release(struct port *port)
{
    struct verbs_port *own = (struct verbs_port *)port;
    port_unwatch(own->channel->fd);
    port_unwatch(own->fd);
    close(own->fd);
    ibv_destroy_qp(own->queue_pair);
    ibv_destroy_cq(own->sends);
    ibv_destroy_cq(own->receives);
    ibv_destroy_comp_channel(own->channel);
    ibv_dereg_mr(own->region);
    free(own->slots);
}

static bool create_queue_pair(struct verbs_port *own)
{
    if (!(own->channel = ibv_create_comp_channel(context)) || fcntl(own->channel->fd, F_SETFL, O_NONBLOCK) ||
        !(own->sends = ibv_create_cq(context, SLOTS, NULL, own->channel, 0)) ||
        !(own->receives = ibv_create_cq(context, SLOTS, NULL, own->channel, 0)))
        return false;
    struct ibv_qp_init_attr wanted = {.send_cq = own->sends, .recv_cq = own->receives, .qp_type = IBV_QPT_RC,
                                      .cap = {SLOTS, SLOTS, 1, 1, INLINE_BYTES}, .sq_sig_all = 1};
    if (!(own->queue_pair = ibv_create_qp(domain, &wanted))) {
        wanted.cap.max_inline_data = 0;
        own->queue_pair = ibv_create_qp(domain, &wanted);
    }
    own->most_inline = wanted.cap.max_inline_data;
    return own->queue_pair &&
           !(errno = ibv_modify_qp(own->queue_pair, &(struct ibv_qp_attr){.qp_state = IBV_QPS_INIT, .port_num = link_number},
                                   IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS));
}

struct port *verbs_port(int fd)
{
    static const struct port_kind kind = {receive, write_parts, await_room, release, true};
    struct verbs_port *own = port_create(&kind, sizeof *own, NULL);
    if (!(own->slots = aligned_alloc(4096, sizeof *own->slots)) ||
        !(own->region = ibv_reg_mr(domain, own->slots, sizeof *own->slots, IBV_ACCESS_LOCAL_WRITE)))
        die("cannot lock %zu MiB more for RDMA (see `ulimit -l`): %s", sizeof *own->slots >> 20, strerror(errno));
    bool is_good = create_queue_pair(own) && (is_polling || !ibv_req_notify_cq(own->receives, 0)) &&
                   !ibv_query_gid(context, link_number, gid_index, &own->ours.gid) &&
                   getrandom(&own->ours.first_sequence, sizeof own->ours.first_sequence, 0) > 0;
    for (int slot = 0; is_good && slot < SLOTS; slot++)
        is_good = post_receive(own, slot);
    if (!is_good)
        die("cannot make an RDMA queue pair: %s", strerror(errno));
    own->ours.first_sequence &= 0xffffff;
    own->ours.queue_pair = own->queue_pair->qp_num;
    own->ours.lid = link_state.lid;
    own->ours.mtu = link_state.active_mtu;
    send(fd, &own->ours, sizeof own->ours, MSG_NOSIGNAL);
    port_watch(&own->port, own->fd = fd);
    port_watch(&own->port, own->channel->fd);
    return &own->port;
}

#else

void verbs_start(const char *device)
{
    die("this switch was built without verbs, so it cannot use %s", device);
}

struct port *verbs_port(int fd)
{
    return socket_port(fd, NULL);
}

#endif

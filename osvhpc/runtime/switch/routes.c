/* Where a frame goes. A guest's number is in its MAC address, and the agent says which node has it. */
#include <arpa/inet.h>

#include "switch.h"

#define BUCKETS 4096
#define MOST_UNRESOLVED 4096
#define ETHERNET_HEADER 14
#define SUBNET 0x64400000U /* 100.64.0.0, as in osvhpc/net/addresses.py */

struct route {
    struct route *next;
    uint32_t number;
    struct guest *guest; /* if it is on this node */
    struct port *trunk;
    bool asked; /* the agent has yet to answer */
    struct backlog held;
};

struct arp {
    struct mac to, from;
    uint8_t kind[10];
    struct mac sender;
    uint32_t sender_address;
    struct mac target;
    uint32_t target_address;
} __attribute__((packed));

bool trunks_for_all;
static struct route *_Atomic buckets[BUCKETS];
static pthread_mutex_t asking = PTHREAD_MUTEX_INITIALIZER; /* pollers add routes, but remove none */
static unsigned unresolved;

static struct route *_Atomic *bucket_of(uint32_t number)
{
    return &buckets[number * 2654435761U >> 20];
}

static struct route *find(uint32_t number)
{
    struct route *route = *bucket_of(number);
    while (route && route->number != number)
        route = route->next;
    return route;
}

static struct route *find_or_add(uint32_t number)
{
    struct route *route = find(number);
    if (!route) {
        route = allocate(sizeof *route);
        *route = (struct route){.next = *bucket_of(number), .number = number};
        *bucket_of(number) = route;
    }
    return route;
}

static void remove_if_empty(struct route *route)
{
    if (route->guest || route->trunk || route->asked)
        return;
    struct route *before = *bucket_of(route->number);
    if (before == route) {
        *bucket_of(route->number) = route->next;
    } else {
        while (before->next != route)
            before = before->next;
        before->next = route->next;
    }
    free(route);
}

void route_add_guest(struct guest *guest)
{
    find_or_add(guest->number)->guest = guest;
}

struct guest *route_drop_guest(uint32_t number)
{
    struct route *route = find(number);
    struct guest *guest = route ? route->guest : NULL;
    if (guest) {
        route->guest = NULL;
        remove_if_empty(route);
    }
    return guest;
}

void route_set(uint32_t number, struct port *trunk)
{
    struct route *route = find_or_add(number);
    unresolved -= route->asked;
    route->asked = false;
    route->trunk = trunk;
    backlog_drain(&route->held, trunk);
    remove_if_empty(route);
}

void route_drop_trunk(struct port *trunk)
{
    for (int i = 0; i < BUCKETS; i++) {
        for (struct route *route = buckets[i], *next; route; route = next) {
            next = route->next;
            if (route->trunk == trunk)
                route_set(route->number, NULL);
        }
    }
}

static void hold_until_located(uint32_t number, struct frame *frame)
{
    pthread_mutex_lock(&asking);
    struct route *route = find(number);
    if (route && route->asked) {
        backlog_keep(&route->held, frame);
    } else if (unresolved < MOST_UNRESOLVED && tell_agent(LOCATE, number)) {
        unresolved++;
        route = find_or_add(number);
        route->asked = true;
        backlog_keep(&route->held, frame);
    } else {
        counters->dropped_frames++;
    }
    pthread_mutex_unlock(&asking);
}

static void deliver(struct guest *guest, struct frame *frame)
{
    const struct packet *packet = &frame->head.packet;
    struct port *port = guest->adapter;
    if (packet->type == PACKET_TYPE) {
        if (frame->head_size < sizeof *packet)
            return;
        port = packet->to_queue < guest->queue_count ? guest->queues[packet->to_queue] : NULL;
        if (packet->kind == PACKET_OPEN && !(port && queue_is_ready(port))) {
            forward(NULL, &(struct frame){.head.packet = packet_answer(packet, PACKET_REFUSE),
                                          .head_size = sizeof *packet});
            return;
        }
    }
    if (port) {
        guest->traffic->received += frame->head_size + frame->body_size;
        port_send(port, frame);
    }
}

/* The switch knows every address, so it answers for all guests but the asker. */
static void answer_arp(struct guest *guest, const struct frame *frame)
{
    static const uint8_t request[] = {8, 6, 0, 1, 8, 0, 6, 4, 0, 1};
    struct arp arp;
    memcpy(&arp, frame->head.bytes, sizeof arp);
    uint32_t wanted = ntohl(arp.target_address) - SUBNET;
    if (frame->head_size < sizeof arp || memcmp(arp.kind, request, sizeof request) || wanted > MOST_NUMBER ||
        !arp.sender_address || arp.sender_address == arp.target_address)
        return;
    struct arp reply = {arp.sender, mac_of(wanted), {8, 6, 0, 1, 8, 0, 6, 4, 0, 2},
                        mac_of(wanted), arp.target_address, arp.sender, arp.sender_address};
    struct frame answer = {.head_size = sizeof reply};
    memcpy(answer.head.bytes, &reply, sizeof reply);
    deliver(guest, &answer);
}

void forward(struct port *source, struct frame *frame)
{
    struct packet *packet = &frame->head.packet;
    struct guest *sender = source ? source->guest : NULL;
    if (frame->head_size < ETHERNET_HEADER)
        return;
    if (sender) {
        sender->traffic->sent += frame->head_size + frame->body_size;
        packet->from = mac_of(sender->number); /* a guest cannot speak for another */
        if (packet->type == htons(0x0806)) {
            answer_arp(sender, frame);
            return;
        }
    }
    uint32_t number = mac_number(packet->to);
    struct mac expected = mac_of(number & MOST_NUMBER);
    if (memcmp(&packet->to, &expected, sizeof expected))
        return;
    struct route *route = find(number);
    bool takes_trunk = trunks_for_all && sender && sender->number != number;
    if (route && route->guest && !takes_trunk)
        deliver(route->guest, frame);
    else if (!route || !route->trunk)
        hold_until_located(number, frame);
    /* A frame for a guest that has moved on follows it, but never back to where it came from. */
    else if (!source || sender || source->node != route->trunk->node)
        port_send(route->trunk, frame);
}

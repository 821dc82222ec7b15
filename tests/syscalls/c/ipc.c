/* System V semaphores, messages and segments, and POSIX message queues. */
#include "case.h"

#include <mqueue.h>
#include <poll.h>
#include <semaphore.h>
#include <sys/epoll.h>
#include <sys/msg.h>
#include <sys/sem.h>
#include <sys/shm.h>
#include <sys/stat.h>
#include <sys/wait.h>

#define OPERATE(set, ...) semop(set, (struct sembuf[]){__VA_ARGS__}, sizeof (struct sembuf[]){__VA_ARGS__} / sizeof(struct sembuf))

/* On bare metal, keys and names are the whole machine's. */
static key_t own_key(void) { return 0x4f000000 + getpid(); }

static const char *own_name(void)
{
    static char name[32];
    snprintf(name, sizeof name, "/osvhpc-test-%d", getpid());
    return name;
}

static void *wait_for_zero(void *set) { return (void *)(long)(OPERATE((long)set, {0, 0, 0}) ? errno : 0); }
static void *take_two(void *set) { return (void *)(long)(OPERATE((long)set, {1, -2, 0}) ? errno : 0); }

static const char *outcome(pthread_t thread)
{
    void *error;
    pthread_join(thread, &error);
    return strerror((long)error);
}

CASE(a_key_finds_its_set)
{
    struct semid_ds status;
    TRY(semget(own_key(), 1, 0)), TRY(semget(own_key(), 0, IPC_CREAT)), TRY(semget(own_key(), -1, IPC_CREAT));
    int set = semget(own_key(), 3, IPC_CREAT | 0640);
    CHECK(semget(own_key(), 2, 0) == set);
    TRY(semget(own_key(), 4, 0)), TRY(semget(own_key(), 3, IPC_CREAT | IPC_EXCL));
    TRY(semctl(set, 0, IPC_STAT, &status)), SHOW(status.sem_nsems), SHOW(status.sem_perm.mode), SHOW(status.sem_otime);
    CHECK(status.sem_perm.cuid == getuid() && labs(status.sem_ctime - time(NULL)) < 60);
    status.sem_perm.mode = 0400;
    TRY(semctl(set, 0, IPC_SET, &status)), TRY(OPERATE(set, {0, 1, 0})), TRY(semctl(set, 0, GETVAL));
    TRY(semctl(set, 0, IPC_RMID)), TRY(semctl(set, 0, GETVAL)), TRY(semget(own_key(), 1, 0));
}

CASE(operations_happen_together_or_not_at_all)
{
    unsigned short values[] = {1, 32767};
    int set = semget(IPC_PRIVATE, 2, 0600);
    TRY(semctl(set, 0, SETALL, values));
    TRY(OPERATE(set, {0, -1, 0}, {0, -1, IPC_NOWAIT})), TRY(OPERATE(set, {0, -1, 0}, {1, 1, 0}));
    TRY(OPERATE(set, {2, 1, 0})), TRY(semop(set, NULL, 1)), TRY(semop(set, NULL, 0));
    TRY(semtimedop(set, &(struct sembuf){0, 0, 0}, 1, &(struct timespec){0, MILLISECOND}));
    TRY(OPERATE(set, {0, -1, 0}, {1, -7, 0})), CHECK(semctl(set, 1, GETPID) == getpid());
    TRY(semctl(set, 0, GETALL, values)), SHOW(values[0]), SHOW(values[1]);
    TRY(semctl(set, 0, SETVAL, 32768)), TRY(semctl(set, 0, SETVAL, -1)), TRY(semctl(set, 2, GETVAL));
    TRY(semctl(set, 0, GETALL, NULL)), TRY(semctl(set, 0, 99));
    semctl(set, 0, IPC_RMID);
}

CASE(a_waiter_sees_a_passing_zero_and_the_sets_removal)
{
    pthread_t zero, two;
    long set = semget(IPC_PRIVATE, 2, 0600);
    semctl(set, 0, SETVAL, 1);
    pthread_create(&zero, NULL, wait_for_zero, (void *)set);
    pthread_create(&two, NULL, take_two, (void *)set);
    while (semctl(set, 0, GETZCNT) + semctl(set, 1, GETNCNT) < 2)
        usleep(1000);
    OPERATE(set, {0, -1, 0}, {1, 1, 0}), OPERATE(set, {0, 1, 0});
    puts(outcome(zero)), SHOW(semctl(set, 1, GETNCNT));
    semctl(set, 0, IPC_RMID);
    puts(outcome(two));
}

struct note { long type; char text[8192]; };

static void show_next(int queue, long type, size_t size, int flags)
{
    struct note note = {0};
    long got = msgrcv(queue, &note, size, type, flags | IPC_NOWAIT);
    printf("type %ld gives %ld '%s' %s\n", type, note.type, note.text, got < 0 ? strerror(errno) : "");
}

CASE(messages_are_chosen_by_type)
{
    struct msqid_ds status;
    int queue = msgget(IPC_PRIVATE, 0600);
    for (const char *type = "53429"; *type; type++)
        msgsnd(queue, &(struct note){*type - '0', "hello"}, 5, 0);
    TRY(msgctl(queue, IPC_STAT, &status)), SHOW(status.msg_qnum), SHOW(status.__msg_cbytes);
    show_next(queue, -4, 9, 0), show_next(queue, 7, 9, 0), show_next(queue, 5, 9, MSG_EXCEPT);
    show_next(queue, 9, 2, 0), show_next(queue, 9, 2, MSG_NOERROR), show_next(queue, 0, 9, 0);
    TRY(msgsnd(queue, &(struct note){0}, 1, 0)), TRY(msgsnd(queue, NULL, 1, 0));
    TRY(msgctl(queue, IPC_RMID, NULL)), show_next(queue, 0, 9, 0);
}

static void *send_late(void *queue) { return (void *)(long)(msgsnd((long)queue, &(struct note){2, "late"}, 4, 0) ? errno : 0); }

CASE(a_full_queue_holds_its_sender)
{
    struct msqid_ds status;
    pthread_t sender;
    long queue = msgget(IPC_PRIVATE, 0600);
    msgctl(queue, IPC_STAT, &status);
    status.msg_qbytes = 6;
    TRY(msgctl(queue, IPC_SET, &status));
    for (int i = 0; i < 2; i++)
        TRY(msgsnd(queue, &(struct note){1, "first"}, 5, IPC_NOWAIT));
    pthread_create(&sender, NULL, send_late, (void *)queue);
    show_next(queue, 0, 9, 0), SHOW(msgrcv(queue, &(struct note){0}, 9, 2, 0)), puts(outcome(sender));
    msgctl(queue, IPC_RMID, NULL);
}

CASE(processes_meet_by_a_key_and_an_end_undoes_a_take)
{
    struct shmid_ds status;
    key_t key = own_key();
    int segment = shmget(key, 5000, IPC_CREAT | 0600), set = semget(key, 1, IPC_CREAT | 0600);
    char *text = shmat(segment, NULL, SHM_RDONLY);
    TRY(shmget(key, 5001, 0)), TRY(shmget(key + 1, 1, 0)), TRY(shmget(IPC_PRIVATE, 0, 0)), semctl(set, 0, SETVAL, 1);
    if (!fork()) {
        strcpy(shmat(shmget(key, 0, 0), NULL, 0), "from the child");
        _exit(OPERATE(semget(key, 0, 0), {0, -1, SEM_UNDO}));
    }
    wait(NULL), puts(text), SHOW(semctl(set, 0, GETVAL));
    TRY(shmctl(segment, IPC_RMID, NULL)), TRY(shmget(key, 0, 0)), TRY(shmctl(segment, IPC_STAT, &status));
    SHOW(status.shm_nattch), SHOW(status.shm_segsz), SHOW(status.shm_perm.mode);
    TRY(shmdt(text)), TRY(shmctl(segment, IPC_STAT, &status)), semctl(set, 0, IPC_RMID);
}

static mqd_t new_queue(int flags)
{
    mqd_t queue = mq_open(own_name(), O_CREAT | O_RDWR | flags, 0600, &(struct mq_attr){.mq_maxmsg = 3, .mq_msgsize = 16});
    mq_unlink(own_name());
    return queue;
}

CASE(a_name_finds_its_queue)
{
    struct mq_attr attributes;
    TRY(mq_open(own_name(), O_RDWR)), TRY(mq_open("/a/b", O_RDWR)), TRY(mq_unlink(own_name()));
    TRY(mq_open(own_name(), O_CREAT, 0600, &(struct mq_attr){.mq_maxmsg = 0, .mq_msgsize = 1}));
    mqd_t writer = mq_open(own_name(), O_CREAT | O_WRONLY, 0600, NULL), reader = mq_open(own_name(), O_NONBLOCK);
    TRY(mq_open(own_name(), O_CREAT | O_EXCL, 0600, NULL)), TRY(mq_unlink(own_name()));
    TRY(mq_send(writer, "x", 1, 0)), TRY(mq_send(reader, "x", 1, 0)), SHOW(fcntl(reader, F_GETFD));
    TRY(mq_getattr(reader, &attributes)), SHOW(attributes.mq_curmsgs), SHOW(attributes.mq_flags);
    TRY(mq_close(writer)), TRY(mq_close(reader)), TRY(mq_getattr(0, &attributes));
}

CASE(the_highest_priority_comes_first)
{
    char text[16] = "";
    unsigned priority;
    mqd_t queue = new_queue(0);
    struct pollfd ready = {queue, POLLIN | POLLOUT, 0};
    poll(&ready, 1, 0), SHOW(ready.revents);
    mq_send(queue, "a", 2, 1), mq_send(queue, "b", 2, 7), mq_send(queue, "c", 2, 1);
    poll(&ready, 1, 0), SHOW(ready.revents);
    TRY(mq_timedsend(queue, "d", 2, 0, &(struct timespec){1, 0})), TRY(mq_send(queue, text, 17, 0));
    TRY(mq_send(queue, "d", 2, 32768)), TRY(mq_receive(queue, text, 15, NULL));
    TRY(mq_setattr(queue, &(struct mq_attr){.mq_flags = O_NONBLOCK}, NULL));
    while (mq_receive(queue, text, sizeof text, &priority) > 0)
        printf("%s %u\n", text, priority);
    puts(strerror(errno));
    mq_close(queue);
}

CASE(each_message_is_an_edge_for_epoll)
{
    struct epoll_event event = {.events = EPOLLIN | EPOLLET};
    int epoll = epoll_create1(0), queue = new_queue(0);
    epoll_ctl(epoll, EPOLL_CTL_ADD, queue, &event);
    for (int i = 0; i < 2; i++)
        mq_send(queue, "a", 2, 0), SHOW(epoll_wait(epoll, &event, 1, 0)), SHOW(epoll_wait(epoll, &event, 1, 0));
    close(epoll), mq_close(queue);
}

static void post(union sigval semaphore) { sem_post(semaphore.sival_ptr); }

CASE(the_first_message_is_announced_once)
{
    char text[16];
    sem_t told;
    mqd_t queue = new_queue(0);
    struct sigevent by_signal = {.sigev_notify = SIGEV_SIGNAL, .sigev_signo = SIGUSR1, .sigev_value.sival_int = 7};
    catch_signal(SIGUSR1);
    TRY(mq_notify(queue, &by_signal)), TRY(mq_notify(queue, &by_signal));
    for (int i = 0; i < 2; i++)
        mq_send(queue, "a", 2, 0), mq_receive(queue, text, sizeof text, NULL);
    SHOW(signals_caught), SHOW(last_caught.si_code), SHOW(last_caught.si_int);
    sem_init(&told, 0, 0);
    for (int i = 0; i < 2; i++) {
        TRY(mq_notify(queue, &(struct sigevent){.sigev_notify = SIGEV_THREAD, .sigev_notify_function = post,
                                                .sigev_value.sival_ptr = &told}));
        mq_send(queue, "a", 2, 0), TRY(sem_wait(&told)), mq_receive(queue, text, sizeof text, NULL);
    }
    mq_close(queue);
}

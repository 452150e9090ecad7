/* Sending, receiving and ending. The transcript must be that of kernel TCP. */
#include "cases.h"

#define BULK (24 << 20)

static void every_call(void) {
    struct pair pair = new_pair();
    char got[32] = "";
    struct iovec out[] = {{"de", 2}, {NULL, 0}, {"f", 1}};
    struct msghdr message = {.msg_iov = out, .msg_iovlen = 3};
    struct address elsewhere = address_of(own_host(), 1);
    SHOW(rsend(pair.client, "a", 1, MSG_NOSIGNAL));
    SHOW(rwrite(pair.client, "b", 1));
    SHOW(rsendto(pair.client, "c", 1, MSG_MORE, NULL, 0));
    SHOW(rwritev(pair.client, out, 3));
    SHOW(rsendmsg(pair.client, &message, 0));
    SHOW(rsendto(pair.client, "ghijklmnop", 10, 0, &elsewhere.any, elsewhere.length));
    SHOW(rsend(pair.client, NULL, 0, 0));
    SHOW(rwritev(pair.client, out, 0));
    SHOW(rshutdown(pair.client, SHUT_WR));
    await(pair.server, POLLRDHUP);

    char control[64];
    struct iovec in[] = {{got + 4, 1}, {NULL, 0}, {got + 5, 2}}, rest = {got + 7, 3};
    message = (struct msghdr){&elsewhere, elsewhere.length, &rest, 1, control, sizeof control, -1};
    SHOW(rrecv(pair.server, got, 30, MSG_PEEK));
    puts(got);
    memset(got, 0, sizeof got);
    SHOW(rread(pair.server, got, 0));
    SHOW(rread(pair.server, got, 1));
    SHOW(rrecv(pair.server, got + 1, 2, MSG_DONTWAIT));
    SHOW(rrecvfrom(pair.server, got + 3, 1, 0, NULL, NULL));
    SHOW(rreadv(pair.server, in, 3));
    SHOW(rrecvmsg(pair.server, &message, 0));
    printf("%d %zu %d\n", message.msg_namelen, message.msg_controllen, message.msg_flags);
    SHOW(rrecv(pair.server, got, 2, MSG_TRUNC | MSG_PEEK));
    SHOW(rrecv(pair.server, nothing, 2, MSG_TRUNC));
    SHOW(rrecv(pair.server, got, 1, MSG_OOB));
    SHOW(rrecv(pair.server, got, 1, MSG_ERRQUEUE));
    SHOW(rrecv(pair.server, got + 10, 20, MSG_WAITALL));
    SHOW(rread(pair.server, got, 1));
    puts(got);
}

static void bad_arguments(void) {
    struct pair pair = new_pair();
    volatile int negative = -1, many = 1025;
    static struct iovec parts[1025];
    struct iovec absent = {NULL, 1}, huge = {parts, -1};
    struct msghdr crowded = {.msg_iov = parts, .msg_iovlen = 1025};
    SHOW(rsend(pair.client, nothing, 1, 0));
    SHOW(rwrite(pair.client, nothing, 1));
    SHOW(rsendto(pair.client, nothing, 1, 0, NULL, 0));
    SHOW(rsendmsg(pair.client, nothing, 0));
    SHOW(rsendmsg(pair.client, &crowded, 0));
    SHOW(rwritev(pair.client, nothing, 1));
    SHOW(rwritev(pair.client, &absent, 1));
    SHOW(rwritev(pair.client, &huge, 1));
    SHOW(rwritev(pair.client, parts, negative));
    SHOW(rwritev(pair.client, parts, many));
    SHOW(rsend(pair.client, "x", 1, 0));
    await(pair.server, POLLIN);
    SHOW(rrecv(pair.server, nothing, 1, 0));
    SHOW(rread(pair.server, nothing, 1));
    SHOW(rrecvfrom(pair.server, nothing, 1, 0, NULL, NULL));
    SHOW(rrecvmsg(pair.server, nothing, 0));
    SHOW(rrecvmsg(pair.server, &crowded, 0));
    SHOW(rreadv(pair.server, nothing, 1));
    SHOW(rreadv(pair.server, &absent, 1));
    SHOW(rreadv(pair.server, parts, negative));
    SHOW(rshutdown(pair.server, 3));
    char byte;
    SHOW(rread(pair.server, &byte, 1));
}

static long send_bulk(long fd) {
    return rsend(fd, pattern(BULK), BULK, 0);
}

static void one_large_write(void) {
    struct pair pair = new_pair();
    pthread_t sender = start(send_bulk, pair.client);
    unsigned char *got = malloc(BULK);
    SHOW(rrecv(pair.server, got, BULK / 2, MSG_WAITALL));
    SHOW(rrecv(pair.server, got, BULK / 2, MSG_WAITALL | MSG_TRUNC));
    SHOW(finish(sender));
    SHOW(memcmp(got, pattern(BULK / 2), BULK / 2));
}

static void without_waiting(void) {
    struct pair pair = new_pair();
    static char bytes[1 << 16];
    long sent = 0, count;
    SHOW(rrecv(pair.server, bytes, 1, MSG_DONTWAIT));
    SHOW(rfcntl(pair.client, F_SETFL, O_NONBLOCK));
    SHOW(rread(pair.client, bytes, 1));
    while ((count = rwrite(pair.client, bytes, sizeof bytes)) > 0)
        sent += count;
    puts(strerrorname_np(errno));
    for (; sent > 0; sent -= count)
        CHECK((count = rread(pair.server, bytes, sizeof bytes)) > 0);
    SHOW(await(pair.client, POLLOUT));
    SHOW(rwrite(pair.client, bytes, 1));
}

static void time_outs(void) {
    struct pair pair = new_pair();
    struct timeval limit = {0, 40000};
    static char bytes[1 << 20];
    SHOW(rsetsockopt(pair.server, SOL_SOCKET, SO_RCVTIMEO, &limit, sizeof limit));
    SHOW(rsetsockopt(pair.client, SOL_SOCKET, SO_SNDTIMEO, &limit, sizeof limit));
    long before = milliseconds();
    SHOW(rread(pair.server, bytes, 1));
    SHOW(milliseconds() - before >= 30);
    SHOW(rwrite(pair.client, "abc", 3));
    await(pair.server, POLLIN);
    SHOW(rrecv(pair.server, bytes, 4, MSG_WAITALL));
    while (rwrite(pair.client, bytes, sizeof bytes) > 0) {}
    puts(strerrorname_np(errno));
    int listener = listening(new_socket(0));
    SHOW(rsetsockopt(listener, SOL_SOCKET, SO_RCVTIMEO, &limit, sizeof limit));
    SHOW(raccept(listener, NULL, NULL));
}

static void half_close(void) {
    struct pair pair = new_pair();
    char got[8];
    SHOW(events_now(pair.server));
    SHOW(rshutdown(pair.client, SHUT_WR));
    SHOW(rsend(pair.client, "x", 1, MSG_NOSIGNAL));
    SHOW(rread(pair.server, got, 8));
    SHOW(events_now(pair.server));
    SHOW(rwrite(pair.server, "answer", 6));
    SHOW(rclose(pair.server));
    SHOW(rrecv(pair.client, got, 8, MSG_WAITALL));
    SHOW(rread(pair.client, got, 8));
    SHOW(events_now(pair.client));
    SHOW(number(pair.client, SOL_SOCKET, SO_ERROR));
    SHOW(rclose(pair.client));
    SHOW(rclose(pair.client));
    SHOW(rread(pair.client, got, 8));
}

static long read_a_byte(long fd) {
    char byte;
    return rread(fd, &byte, 1);
}

static void shutdown_wakes_a_reader(void) {
    struct pair pair = new_pair();
    pthread_t reader = start(read_a_byte, pair.server);
    usleep(20000);
    SHOW(rshutdown(pair.server, SHUT_RDWR));
    SHOW(finish(reader));
    SHOW(read_a_byte(pair.client));
}

static void zero_linger_resets(void) {
    struct pair pair = new_pair();
    struct linger abrupt = {1, 0};
    SHOW(rsetsockopt(pair.client, SOL_SOCKET, SO_LINGER, &abrupt, sizeof abrupt));
    SHOW(rclose(pair.client));
    await(pair.server, POLLIN);
    SHOW(events_now(pair.server));
    SHOW(read_a_byte(pair.server));
    SHOW(read_a_byte(pair.server));
    SHOW(rsend(pair.server, "x", 1, MSG_NOSIGNAL));
}

static volatile sig_atomic_t alarms;

static void count_alarm(int signal) {
    (void)signal;
    alarms++;
}

static void ring_alarms(int flags) {
    struct sigaction action = {.sa_handler = count_alarm, .sa_flags = flags};
    struct itimerval often = {{0, 20000}, {0, 20000}};
    CHECK(sigaction(SIGALRM, &action, NULL) == 0 && setitimer(ITIMER_REAL, &often, NULL) == 0);
}

static long write_after_alarms(long fd) {
    sigset_t all;
    sigfillset(&all);
    pthread_sigmask(SIG_BLOCK, &all, NULL);
    for (int until = alarms + 3; alarms < until;)
        usleep(1000);
    return rwrite(fd, "x", 1);
}

static void signals(void) {
    struct pair pair = new_pair();
    struct pollfd entry = {pair.server, POLLIN, 0};
    struct epoll_event event;
    ring_alarms(0);
    SHOW(read_a_byte(pair.server));
    ring_alarms(SA_RESTART);
    SHOW(rpoll(&entry, 1, -1));
    SHOW(rselect(0, NULL, NULL, NULL, NULL));
    SHOW(repoll_wait(repoll_create(0), &event, 1, -1));
    pthread_t writer = start(write_after_alarms, pair.client);
    SHOW(read_a_byte(pair.server));
    SHOW(finish(writer));
    CHECK(setitimer(ITIMER_REAL, &(struct itimerval){0}, NULL) == 0);
}

MAIN(CASE(every_call), CASE(bad_arguments), CASE(one_large_write), CASE(without_waiting),
     CASE(time_outs), CASE(half_close), CASE(shutdown_wakes_a_reader), CASE(zero_linger_resets),
     CASE(signals))

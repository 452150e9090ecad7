/* Unusual ways to wait for a socket, and when each lets it upgrade. */
#include "connection.h"

#include <fcntl.h>
#include <sys/resource.h>
#include <sys/syscall.h>

static void poll_as_many_entries_as_the_limit_allows(void)
{
    enum { LIMIT = 1024 };
    static struct pollfd entries[LIMIT];
    REQUIRE(setrlimit(RLIMIT_NOFILE, &(struct rlimit){ LIMIT, LIMIT }) == 0);
    for (int index = 0; index < LIMIT; index++)
        entries[index] = (struct pollfd){ .fd = -1, .events = POLLIN };
    entries[700].fd = server;
    REQUIRE(poll(entries, LIMIT, 20) == 0);
    REQUIRE(write(client, "x", 1) == 1);
    REQUIRE(poll(entries, LIMIT, 20000) == 1 && entries[700].revents == POLLIN);
}

static void wait_through_syscall(void)
{
    struct timespec limit = { .tv_nsec = 5000000 };
    struct pollfd entry = { .fd = server, .events = POLLIN };
    fd_set readable;
    REQUIRE(syscall(SYS_ppoll, &entry, 1, &limit, NULL, 8) == 0 && limit.tv_nsec == 0);
    REQUIRE(write(client, "x", 1) == 1);
    FD_ZERO(&readable);
    FD_SET(server, &readable);
    limit.tv_sec = 20;
    REQUIRE(syscall(SYS_pselect6, server + 1, &readable, NULL, NULL, &limit, NULL) == 1);
}

static void round_trip_and_register_again(void)
{
    char byte;
    struct epoll_event event = { .events = EPOLLIN };
    REQUIRE(write(client, "x", 1) == 1 && epoll_wait(epoll_set, &event, 1, 20000) == 1);
    REQUIRE(epoll_ctl(epoll_set, EPOLL_CTL_DEL, server, NULL) == 0);
    REQUIRE(read(server, &byte, 1) == 1);
    pass_byte(server, client, byte);
    REQUIRE(epoll_ctl(epoll_set, EPOLL_CTL_ADD, server, &event) == 0);
}

static void register_only_while_waiting(void)
{
    connect_pair();
    REQUIRE(fcntl(server, F_SETFL, O_NONBLOCK) == 0);
    prove_ring_by(client, round_trip_and_register_again);
}

static void *watch_for_hang_up(void *unused)
{
    struct pollfd entry = { .fd = server, .events = POLLRDHUP };
    REQUIRE(poll(&entry, 1, -1) == 1 && entry.revents == POLLRDHUP);
    return unused;
}

static void upgrade_under_a_watchdog(void)
{
    pthread_t watchdog;
    connect_pair();
    REQUIRE(pthread_create(&watchdog, NULL, watch_for_hang_up, NULL) == 0);
    usleep(QUIET_MICROSECONDS);
    prove_ring();
    REQUIRE(close(client) == 0 && pthread_join(watchdog, NULL) == 0);
}

static void *read_to_the_end(void *unused)
{
    static char sink[1 << 18];
    while (read(client, sink, sizeof sink) > 0)
        ;
    return unused;
}

static void ignore(int signal)
{
    (void)signal;
}

/* A short write means that the socket is full, so an edge must follow it. */
static void write_on_edges_under_signals(void)
{
    enum { BLOCK = 32 << 20 };
    pthread_t reader;
    char *block = calloc(BLOCK, 1);
    struct epoll_event event = { .events = EPOLLOUT | EPOLLET };
    struct itimerval often = { { .tv_usec = 1000 }, { .tv_usec = 1000 } };
    signal(SIGALRM, ignore);
    REQUIRE(pthread_create(&reader, NULL, read_to_the_end, NULL) == 0);
    REQUIRE(epoll_ctl(epoll_set, EPOLL_CTL_MOD, server, &event) == 0);
    REQUIRE(setitimer(ITIMER_REAL, &often, NULL) == 0);
    for (int round = 0; round < 10; round++)
        if (send(server, block, BLOCK, MSG_DONTWAIT) < BLOCK)
            while (epoll_wait(epoll_set, &event, 1, -1) != 1)
                REQUIRE(errno == EINTR);
    REQUIRE(close(server) == 0 && pthread_join(reader, NULL) == 0);
}

const struct scenario scenarios[] = {
    { SCENARIO(poll_as_many_entries_as_the_limit_allows), .test = "poll_takes_as_many_entries_as_the_limit_allows",
        .native = true },
    { SCENARIO(wait_through_syscall), .test = "waits_through_libcs_syscall_see_the_ring", .native = true },
    { SCENARIO(register_only_while_waiting), .test = "a_socket_that_is_registered_only_while_waiting_upgrades",
        .native = true },
    { SCENARIO(upgrade_under_a_watchdog), .test = "a_thread_that_polls_for_a_hang_up_does_not_block_the_upgrade",
        .native = true },
    { SCENARIO(write_on_edges_under_signals), .test = "a_signal_does_not_cost_a_writer_its_edge", .native = true },
    { 0 },
};

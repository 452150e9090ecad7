/* Waits after RLIMIT_NOFILE has been lowered, to zero or to fewer fds than the library's own polls have. */
#include "connection.h"
#include "transcript.h"
#include <sys/resource.h>

enum { PAUSE_MICROSECONDS = 100000, LONG_WRITE = 16 << 20 };
/* A wait that wakes every millisecond would sleep a hundred times. */
enum { FEW_SLEEPS = 10 };

static char bytes[LONG_WRITE];

static void set_limit(rlim_t soft)
{
    struct rlimit limit;
    REQUIRE(getrlimit(RLIMIT_NOFILE, &limit) == 0);
    limit.rlim_cur = soft;
    REQUIRE(setrlimit(RLIMIT_NOFILE, &limit) == 0);
}

static long sleeps(void)
{
    struct rusage usage;
    REQUIRE(getrusage(RUSAGE_THREAD, &usage) == 0);
    return usage.ru_nvcsw;
}

static void *run_late(void *action)
{
    usleep(PAUSE_MICROSECONDS);
    ((void (*)(void))action)();
    return NULL;
}

/* Runs `wait` under each limit, on a new pair, while another thread does `action` a little later. */
static void under_each_limit(void (*wait)(void), void (*action)(void), long most_sleeps)
{
    for (rlim_t limit = 0; limit < 2; limit++) {
        pthread_t thread;
        set_limit(limit);
        REQUIRE(pthread_create(&thread, NULL, run_late, action) == 0);
        long before = sleeps();
        wait();
        REQUIRE(sleeps() - before <= most_sleeps && pthread_join(thread, NULL) == 0);
        set_limit(1024);
        connect_pair();
        prove_ring();
    }
}

static void send_byte(void)
{
    put_text(client, "x");
}

static void read_byte(void)
{
    take_text(server, "x");
}

static int select_on(int fd, bool for_output)
{
    fd_set set;
    FD_ZERO(&set);
    FD_SET(fd, &set);
    return select(fd + 1, for_output ? NULL : &set, for_output ? &set : NULL, NULL, &(struct timeval){ TIMEOUT_SECONDS, 0 });
}

static void select_then_read(void)
{
    REQUIRE(select_on(server, true) == 1 && select_on(server, false) == 1);
    read_byte();
}

static void epoll_then_read(void)
{
    struct epoll_event event;
    REQUIRE(epoll_wait(epoll_set, &event, 1, TIMEOUT_SECONDS * 1000) == 1 && event.events == EPOLLIN);
    read_byte();
}

static void wait_for_a_byte(void)
{
    under_each_limit(read_byte, send_byte, FEW_SLEEPS);
    under_each_limit(select_then_read, send_byte, FEW_SLEEPS);
    under_each_limit(epoll_then_read, send_byte, FEW_SLEEPS);
}

static void shut_down(void)
{
    REQUIRE(shutdown(client, SHUT_WR) == 0);
}

static void read_end_of_file(void)
{
    REQUIRE(read(server, bytes, 1) == 0);
}

static void epoll_for_end_of_file(void)
{
    struct epoll_event event = { .events = EPOLLIN | EPOLLRDHUP };
    REQUIRE(epoll_ctl(epoll_set, EPOLL_CTL_MOD, server, &event) == 0);
    REQUIRE(epoll_wait(epoll_set, &event, 1, TIMEOUT_SECONDS * 1000) == 1 && event.events == (EPOLLIN | EPOLLRDHUP));
    read_end_of_file();
}

static void reset(void)
{
    REQUIRE(setsockopt(client, SOL_SOCKET, SO_LINGER, &(struct linger){ 1, 0 }, sizeof(struct linger)) == 0 && close(client) == 0);
}

static void read_reset(void)
{
    REQUIRE(read(server, bytes, 1) == -1 && errno == ECONNRESET);
}

static void wait_for_an_ending(void)
{
    under_each_limit(read_end_of_file, shut_down, FEW_SLEEPS);
    under_each_limit(epoll_for_end_of_file, shut_down, FEW_SLEEPS);
    under_each_limit(read_reset, reset, 5 * FEW_SLEEPS);
}

static void write_much(void)
{
    REQUIRE(write(client, bytes, LONG_WRITE) == LONG_WRITE);
}

static void read_much(void)
{
    static char received[LONG_WRITE];
    REQUIRE(recv(server, received, LONG_WRITE, MSG_WAITALL) == LONG_WRITE && memcmp(bytes, received, LONG_WRITE) == 0);
}

static void write_much_by_select(void)
{
    for (ssize_t sent = 0, moved; sent < LONG_WRITE; sent += moved)
        REQUIRE(select_on(client, true) == 1 && (moved = send(client, bytes + sent, LONG_WRITE - sent, MSG_DONTWAIT)) > 0);
}

static void write_more_than_fits(void)
{
    for (int index = 0; index < LONG_WRITE; index++)
        bytes[index] = index % 251;
    under_each_limit(write_much, read_much, LONG_WRITE);
    under_each_limit(write_much_by_select, read_much, LONG_WRITE);
}

static void poll_around_the_limit(void)
{
    struct pollfd entries[] = { { server, POLLIN | POLLOUT, 0 }, { client, POLLIN | POLLOUT, 0 } };
    for (int limit = 2; limit >= 0; limit--) {
        set_limit(limit);
        OBSERVE(poll(entries, 2, 0));
        OBSERVE(poll(entries, 1, 0));
    }
}

static void stay_on_tcp_with_no_fds(void)
{
    connect_pair();
    set_limit(0);
    prove_tcp_by(client, one_round_trip);
}

const struct scenario scenarios[] = {
    { SCENARIO(wait_for_a_byte), .test = "a_wait_for_input_sleeps_until_it_comes" },
    { SCENARIO(wait_for_an_ending), .test = "end_of_file_and_a_reset_end_a_wait" },
    { SCENARIO(write_more_than_fits), .test = "a_long_write_gets_through" },
    { SCENARIO(poll_around_the_limit), .test = "poll_refuses_more_entries_than_the_limit" },
    { SCENARIO(stay_on_tcp_with_no_fds), .test = "a_new_connection_works_on_tcp" },
    { 0 },
};

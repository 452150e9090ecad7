/* Linger and epoll registrations after a fork that leaves ring bytes unread. */
#include "connection.h"

enum { BRIEFLY = 20, SOON = 1000 * TIMEOUT_SECONDS };

static void leave_a_byte_unread(void)
{
    struct pollfd input = { .fd = server, .events = POLLIN };
    REQUIRE(write(client, "x", 1) == 1 && poll(&input, 1, SOON) == 1);
}

static int count_events(int set, int milliseconds)
{
    struct epoll_event event;
    return epoll_wait(set, &event, 1, milliseconds);
}

static void join(pid_t child)
{
    int status;
    REQUIRE(waitpid(child, &status, 0) == child && status == 0);
}

static void print_linger(void)
{
    struct linger linger;
    socklen_t length = sizeof linger;
    REQUIRE(getsockopt(server, SOL_SOCKET, SO_LINGER, &linger, &length) == 0);
    printf("lingers %d, for no time %d\n", linger.l_onoff, linger.l_linger == 0);
}

static void linger_for_ever(void)
{
    char byte;
    REQUIRE(setsockopt(server, SOL_SOCKET, SO_LINGER, &(struct linger){ 1, -1 }, sizeof(struct linger)) == 0);
    leave_a_byte_unread();
    pid_t child = fork();
    if (child == 0)
        _exit(0);
    join(child);
    print_linger();
    REQUIRE(read(server, &byte, 1) == 1);
    print_linger();
    REQUIRE(close(server) == 0 && read(client, &byte, 1) == 0);
}

static void look_at_a_nest_in_a_child(void)
{
    int outer = epoll_create1(0);
    struct epoll_event input = { .events = EPOLLIN }, nothing = { 0 };
    leave_a_byte_unread();
    REQUIRE(epoll_ctl(outer, EPOLL_CTL_ADD, epoll_set, &input) == 0);
    pid_t child = fork();
    if (child == 0)
        _exit(count_events(outer, SOON) != 1);
    join(child);
    REQUIRE(epoll_ctl(epoll_set, EPOLL_CTL_MOD, server, &nothing) == 0);
    REQUIRE(count_events(outer, BRIEFLY) == 0 && count_events(epoll_set, BRIEFLY) == 0);
}

static void delete_then_fork(void)
{
    leave_a_byte_unread();
    REQUIRE(epoll_ctl(epoll_set, EPOLL_CTL_DEL, server, NULL) == 0);
    pid_t child = fork();
    if (child == 0)
        for (alarm(TIMEOUT_SECONDS);;)
            pause();
    REQUIRE(close(server) == 0 && count_events(epoll_set, 0) == 0 && write(client, "y", 1) == 1);
    struct pollfd set = { .fd = epoll_set, .events = POLLIN };
    REQUIRE(poll(&set, 1, BRIEFLY) == 0);
    REQUIRE(kill(child, SIGKILL) == 0 && waitpid(child, NULL, 0) == child);
}

const struct scenario scenarios[] = {
    { SCENARIO(linger_for_ever), .test = "lingering_for_ever_outlasts_unread_bytes" },
    { SCENARIO(look_at_a_nest_in_a_child), .test = "a_childs_look_at_a_nested_set_leaves_no_event" },
    { SCENARIO(delete_then_fork), .test = "a_deleted_registration_does_not_cross_a_fork" },
    { 0 },
};

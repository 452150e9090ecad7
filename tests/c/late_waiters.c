/* Processes that hold an epoll set, and begin to wait on it while the socket's owner makes no call. */
#include "connection.h"
#include "relatives.h"

#include <spawn.h>

enum { HEIRS_SET = 100, HEIRS_SOCKET, HEIRS_TURN, DATA = 42, NEW_DATA };

static void expect_event(int set, uint64_t data)
{
    struct epoll_event events[4];
    REQUIRE(epoll_wait(set, events, 4, PATIENCE_SECONDS * 1000) == 1);
    REQUIRE(events[0].events == EPOLLIN && events[0].data.u64 == data);
}

static void expect_silence(int set)
{
    REQUIRE(epoll_wait(set, &(struct epoll_event){ 0 }, 1, 0) == 0);
}

static void control(int set, int operation, int fd, uint32_t events, uint64_t data)
{
    REQUIRE(epoll_ctl(set, operation, fd, &(struct epoll_event){ events, { .u64 = data } }) == 0);
}

__attribute__((constructor)) static void act_as_heir(void)
{
    if (!getenv("IS_HEIR"))
        return;
    await((struct turn){ { HEIRS_TURN } });
    if (fcntl(HEIRS_SOCKET, F_GETFD) == 0) {
        expect_silence(HEIRS_SET);
        control(HEIRS_SET, EPOLL_CTL_MOD, HEIRS_SOCKET, EPOLLIN, DATA);
    }
    expect_event(HEIRS_SET, DATA);
    _exit(0);
}

static void round_trip_through_the_set(void)
{
    REQUIRE(write(client, "?", 1) == 1);
    expect_event(epoll_set, DATA);
    take_byte(server, '?');
    pass_byte(server, client, '.');
}

static void watch_on_the_ring(void)
{
    control(epoll_set, EPOLL_CTL_MOD, server, EPOLLIN, DATA);
    prove_ring_by(client, round_trip_through_the_set);
}

/* The child keeps only `set`, and expects one event from it on its turn. */
static pid_t fork_waiter(int set, struct turn go)
{
    struct turn ready = new_turn();
    pid_t child = fork();
    if (child == 0) {
        if (set != epoll_set)
            close(epoll_set);
        close(server);
        close(client);
        give(ready);
        await(go);
        expect_event(set, DATA);
        _exit(0);
    }
    await(ready);
    return child;
}

static void send_to_waiters(struct turn go, const pid_t *waiters, int count)
{
    expect_silence(epoll_set);
    keep_busy();
    REQUIRE(write(client, "!", 1) == 1);
    for (int index = 0; index < count; index++)
        give(go);
    for (int index = 0; index < count; index++)
        join(waiters[index]);
    take_byte(server, '!');
}

static void wait_in_three_children(void)
{
    struct turn go = new_turn();
    pid_t waiters[3];
    watch_on_the_ring();
    for (int index = 0; index < 3; index++)
        waiters[index] = fork_waiter(epoll_set, go);
    send_to_waiters(go, waiters, 3);
    watch_on_the_ring();
}

static void wait_for_a_later_connection(void)
{
    struct turn go = new_turn();
    int set = epoll_create1(0);
    pid_t waiter = fork_waiter(set, go);
    connect_pair();
    prove_ring();
    control(set, EPOLL_CTL_ADD, server, EPOLLIN, DATA);
    send_to_waiters(go, &waiter, 1);
    prove_ring();
}

static void wait_on_a_set_that_the_parent_closed(bool is_outer)
{
    struct turn go = new_turn();
    int set = epoll_create1(0);
    control(set, EPOLL_CTL_ADD, is_outer ? epoll_set : server, EPOLLIN, DATA);
    watch_on_the_ring();
    pid_t waiter = fork_waiter(set, go);
    close(set);
    send_to_waiters(go, &waiter, 1);
    watch_on_the_ring();
}

static void wait_on_a_closed_set(void)
{
    wait_on_a_set_that_the_parent_closed(false);
}

static void wait_on_a_closed_outer_set(void)
{
    wait_on_a_set_that_the_parent_closed(true);
}

static void wait_for_bytes_from_before_the_fork(void)
{
    struct turn go = new_turn();
    watch_on_the_ring();
    REQUIRE(write(client, "!", 1) == 1);
    pid_t waiter = fork_waiter(epoll_set, go);
    give(go);
    join(waiter);
    expect_event(epoll_set, DATA);
    take_byte(server, '!');
    watch_on_the_ring();
}

static void change_a_registration_with_bytes_unread(void)
{
    for (int deletes = 0; deletes < 2; deletes++) {
        struct turn go = new_turn();
        watch_on_the_ring();
        REQUIRE(write(client, "!", 1) == 1);
        pid_t child = fork();
        if (child == 0) {
            await(go);
            deletes ? expect_silence(epoll_set) : expect_event(epoll_set, NEW_DATA);
            _exit(0);
        }
        control(epoll_set, deletes ? EPOLL_CTL_DEL : EPOLL_CTL_MOD, server, EPOLLIN, NEW_DATA);
        give(go);
        join(child);
        take_byte(server, '!');
    }
    prove_ring();
}

enum start { BY_FORK, BY_VFORK, BY_SPAWN, STARTS };

static pid_t start_heir(enum start start, struct turn go)
{
    pid_t heir;
    REQUIRE(dup2(go.ends[0], HEIRS_TURN) == HEIRS_TURN);
    if (start == BY_SPAWN) {
        posix_spawn_file_actions_t actions;
        posix_spawn_file_actions_init(&actions);
        posix_spawn_file_actions_adddup2(&actions, epoll_set, HEIRS_SET);
        REQUIRE(posix_spawn(&heir, "/proc/self/exe", &actions, NULL, heir_arguments, heir_environment) == 0);
    } else if ((heir = start == BY_FORK ? fork() : vfork()) == 0) {
        dup2(epoll_set, HEIRS_SET);
        execve("/proc/self/exe", heir_arguments, heir_environment);
        _exit(1);
    }
    return heir;
}

static void wait_in_a_new_program(void)
{
    for (enum start start = 0; start < STARTS; start++) {
        struct turn go = new_turn();
        watch_on_the_ring();
        pid_t heir = start_heir(start, go);
        send_to_waiters(go, &heir, 1);
    }
    watch_on_the_ring();
}

static void wait_in_a_new_program_at_once(void)
{
    for (int round = 0; round < 2 * STARTS; round++) {
        struct turn go = new_turn();
        bool sends_first = round % 2;
        watch_on_the_ring();
        REQUIRE(!sends_first || write(client, "!", 1) == 1);
        pid_t heir = start_heir(round / 2, go);
        REQUIRE(sends_first || write(client, "!", 1) == 1);
        give(go);
        join(heir);
        expect_event(epoll_set, DATA);
        take_byte(server, '!');
    }
    watch_on_the_ring();
}

static void rearm_in_a_new_program(void)
{
    control(epoll_set, EPOLL_CTL_DEL, server, 0, 0);
    REQUIRE(dup2(server, HEIRS_SOCKET) == HEIRS_SOCKET && close(server) == 0);
    server = HEIRS_SOCKET;
    control(epoll_set, EPOLL_CTL_ADD, server, EPOLLIN, DATA);
    for (enum start start = 0; start < STARTS; start++) {
        struct turn go = new_turn();
        watch_on_the_ring();
        control(epoll_set, EPOLL_CTL_MOD, server, EPOLLIN | EPOLLONESHOT, DATA);
        round_trip_through_the_set();
        pid_t heir = start_heir(start, go);
        REQUIRE(write(client, "!", 1) == 1);
        give(go);
        join(heir);
        take_byte(server, '!');
    }
    watch_on_the_ring();
}

static void wait_on_a_set_that_a_child_sent(void)
{
    int channel[2];
    REQUIRE(socketpair(AF_UNIX, SOCK_STREAM, 0, channel) == 0);
    watch_on_the_ring();
    pid_t sender = fork();
    if (sender == 0) {
        send_descriptor(channel[0], epoll_set);
        _exit(0);
    }
    join(sender);
    expect_silence(epoll_set);
    keep_busy();
    REQUIRE(write(client, "!", 1) == 1);
    expect_event(receive_descriptor(channel[1]), DATA);
}

const struct scenario scenarios[] = {
    { "wait_in_three_children", wait_in_three_children },
    { "wait_for_a_later_connection", wait_for_a_later_connection },
    { "wait_on_a_closed_set", wait_on_a_closed_set },
    { "wait_on_a_closed_outer_set", wait_on_a_closed_outer_set },
    { "wait_for_bytes_from_before_the_fork", wait_for_bytes_from_before_the_fork },
    { "change_a_registration_with_bytes_unread", change_a_registration_with_bytes_unread },
    { "wait_in_a_new_program", wait_in_a_new_program },
    { "wait_in_a_new_program_at_once", wait_in_a_new_program_at_once },
    { "rearm_in_a_new_program", rearm_in_a_new_program },
    { "wait_on_a_set_that_a_child_sent", wait_on_a_set_that_a_child_sent },
    { NULL, NULL },
};

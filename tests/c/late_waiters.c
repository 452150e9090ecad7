/* Processes that hold an epoll set, and begin to wait on it while the socket's owner makes no call. */
#include "connection.h"
#include "relatives.h"

#include <spawn.h>
#include <sys/prctl.h>

enum { INHERITORS_SET = 100, INHERITORS_SOCKET, INHERITORS_TURN, DATA = 42, NEW_DATA };

static void expect_event(int set, uint64_t data)
{
    struct epoll_event events[4];
    REQUIRE(epoll_wait(set, events, 4, TIMEOUT_SECONDS * 1000) == 1);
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

__attribute__((constructor)) static void act_as_inheritor(void)
{
    const char *role = getenv("CLOSES_THE_SET");
    if (role) {
        bool has_child = strcmp(role, "after a fork") == 0 && fork() == 0;
        if (!has_child) {
            close(INHERITORS_SET);
            _exit(0);
        }
        await((struct turn){ { INHERITORS_TURN } });
        expect_event(INHERITORS_SET, DATA);
        _exit(0);
    }
    if (!getenv("IS_INHERITOR"))
        return;
    await((struct turn){ { INHERITORS_TURN } });
    if (fcntl(INHERITORS_SOCKET, F_GETFD) == 0) {
        expect_silence(INHERITORS_SET);
        control(INHERITORS_SET, EPOLL_CTL_MOD, INHERITORS_SOCKET, EPOLLIN, DATA);
    }
    expect_event(INHERITORS_SET, DATA);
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
    watch_on_the_ring();
    control(set, EPOLL_CTL_ADD, is_outer ? epoll_set : server, EPOLLIN, DATA);
    if (!is_outer)
        watch_on_the_ring();
    pid_t waiter = fork_waiter(set, go);
    close(set);
    send_to_waiters(go, &waiter, 1);
    if (!is_outer)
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

static pid_t start_inheritor(enum start start, struct turn go)
{
    pid_t inheritor;
    REQUIRE(dup2(go.ends[0], INHERITORS_TURN) == INHERITORS_TURN);
    if (start == BY_SPAWN) {
        posix_spawn_file_actions_t actions;
        posix_spawn_file_actions_init(&actions);
        posix_spawn_file_actions_adddup2(&actions, epoll_set, INHERITORS_SET);
        REQUIRE(posix_spawn(&inheritor, "/proc/self/exe", &actions, NULL, inheritor_arguments, inheritor_environment) == 0);
    } else if ((inheritor = start == BY_FORK ? fork() : vfork()) == 0) {
        dup2(epoll_set, INHERITORS_SET);
        execve("/proc/self/exe", inheritor_arguments, inheritor_environment);
        _exit(1);
    }
    return inheritor;
}

/* A set that a new program has had keeps its sockets on TCP, so each round needs another. */
static void watch_a_new_pair_on_the_ring(void)
{
    connect_pair();
    watch_on_the_ring();
}

static void wait_in_a_new_program(void)
{
    for (enum start start = 0; start < STARTS; start++) {
        struct turn go = new_turn();
        watch_a_new_pair_on_the_ring();
        pid_t inheritor = start_inheritor(start, go);
        send_to_waiters(go, &inheritor, 1);
    }
}

static void wait_in_a_new_program_at_once(void)
{
    for (int round = 0; round < 2 * STARTS; round++) {
        struct turn go = new_turn();
        bool sends_first = round % 2;
        watch_a_new_pair_on_the_ring();
        REQUIRE(!sends_first || write(client, "!", 1) == 1);
        pid_t inheritor = start_inheritor(round / 2, go);
        REQUIRE(sends_first || write(client, "!", 1) == 1);
        give(go);
        join(inheritor);
        expect_event(epoll_set, DATA);
        take_byte(server, '!');
    }
}

static void rearm_in_a_new_program(void)
{
    for (enum start start = 0; start < STARTS; start++) {
        struct turn go = new_turn();
        connect_pair();
        control(epoll_set, EPOLL_CTL_DEL, server, 0, 0);
        REQUIRE(dup2(server, INHERITORS_SOCKET) == INHERITORS_SOCKET && close(server) == 0);
        server = INHERITORS_SOCKET;
        control(epoll_set, EPOLL_CTL_ADD, server, EPOLLIN, DATA);
        watch_on_the_ring();
        control(epoll_set, EPOLL_CTL_MOD, server, EPOLLIN | EPOLLONESHOT, DATA);
        round_trip_through_the_set();
        pid_t inheritor = start_inheritor(start, go);
        REQUIRE(write(client, "!", 1) == 1);
        give(go);
        join(inheritor);
        take_byte(server, '!');
    }
}

static void run_a_program_that_closes_the_set(const char *when, struct turn go)
{
    pid_t child = fork();
    if (child == 0) {
        dup2(epoll_set, INHERITORS_SET);
        dup2(go.ends[0], INHERITORS_TURN);
        setenv("CLOSES_THE_SET", when, 1);
        execv("/proc/self/exe", inheritor_arguments);
        _exit(1);
    }
    join(child);
}

/* Erlang's VM starts such a program. */
static void close_the_set_in_a_new_program(void)
{
    struct turn go = new_turn();
    int status;
    REQUIRE(prctl(PR_SET_CHILD_SUBREAPER, 1) == 0);
    watch_on_the_ring();
    run_a_program_that_closes_the_set("at once", go);
    watch_on_the_ring();
    run_a_program_that_closes_the_set("after a fork", go);
    expect_silence(epoll_set);
    keep_busy();
    REQUIRE(write(client, "!", 1) == 1);
    give(go);
    REQUIRE(wait(&status) > 0 && status == 0);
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
    { SCENARIO(wait_in_three_children), .test = "three_children_that_keep_only_the_set_all_hear" },
    { SCENARIO(wait_for_a_later_connection), .test = "a_child_hears_of_a_connection_made_after_the_fork" },
    { SCENARIO(wait_on_a_closed_set), .test = "a_child_hears_through_a_set_that_its_parent_closed" },
    { SCENARIO(wait_on_a_closed_outer_set), .test = "a_child_hears_through_an_outer_set_that_its_parent_closed" },
    { SCENARIO(wait_for_bytes_from_before_the_fork),
        .test = "a_child_that_closed_the_socket_hears_of_bytes_from_before_the_fork" },
    { SCENARIO(change_a_registration_with_bytes_unread),
        .test = "a_child_sees_its_parents_changes_while_bytes_are_unread" },
    { SCENARIO(wait_in_a_new_program), .test = "a_new_program_hears_through_the_set_however_busy_its_parent_was" },
    { SCENARIO(wait_in_a_new_program_at_once),
        .test = "a_new_program_hears_through_the_set_while_its_parent_makes_no_call" },
    { SCENARIO(rearm_in_a_new_program), .test = "a_new_program_rearms_a_one_shot_that_fired_on_the_ring" },
    { SCENARIO(close_the_set_in_a_new_program), .test = "a_set_is_free_once_a_new_program_and_its_children_have_closed_it" },
    { SCENARIO(wait_on_a_set_that_a_child_sent), .test = "a_set_that_a_child_sent_away_reports_its_parents_socket" },
    { 0 },
};

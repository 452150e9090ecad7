/* Tasks that share the process's memory or its descriptors, but not as a pthread does. */
#include "connection.h"
#include "transcript.h"

#include <fcntl.h>
#include <linux/close_range.h>
#include <sched.h>
#include <sys/syscall.h>

static char stack[1 << 16] __attribute__((aligned(16)));

static void *unshare_and_close(void *unused)
{
    REQUIRE(unshare(CLONE_FILES) == 0 && close(server) == 0 && close(client) == 0);
    return unused;
}

static void *close_a_range_alone(void *unused)
{
    REQUIRE(close_range(3, ~0u, CLOSE_RANGE_UNSHARE) == 0);
    return unused;
}

static void go_on_after(void *(*other)(void *))
{
    struct epoll_event event;
    deliver("unread");
    run_in_thread(other, NULL);
    REQUIRE(epoll_wait(epoll_set, &event, 1, 1000 * TIMEOUT_SECONDS) == 1 && event.data.u64 == 0);
    take_text(server, "unread");
    prove_tcp_by(client, one_round_trip);
    REQUIRE(close(client) == 0 && read(server, stack, 1) == 0);
}

static void a_thread_unshares_its_descriptors(void)
{
    go_on_after(unshare_and_close);
}

static void a_thread_closes_a_range_of_its_own(void)
{
    go_on_after(close_a_range_alone);
}

static void the_only_thread_unshares(void)
{
    REQUIRE(unshare(CLONE_FILES) == 0);
    prove_ring();
}

static int echo_until_the_end(void *unused)
{
    char byte;
    while (read(server, &byte, 1) == 1)
        REQUIRE(write(server, &byte, 1) == 1);
    return close(server) != 0 || unused;
}

static void ask_the_task(void)
{
    pass_byte(client, client, 'x');
}

static void converse_with_a_task(int flags)
{
    deliver("unread");
    pid_t task = clone(echo_until_the_end, stack + sizeof stack, flags | SIGCHLD, NULL);
    take_text(client, "unread");
    prove_tcp_by(client, ask_the_task);
    REQUIRE(shutdown(client, SHUT_WR) == 0 && status_of(task) == 0);
    OBSERVE(fcntl(server, F_GETFD));
}

static void share_memory_and_descriptors(void)
{
    converse_with_a_task(CLONE_VM | CLONE_FILES);
}

static void share_memory(void)
{
    converse_with_a_task(CLONE_VM);
}

static void share_descriptors(void)
{
    converse_with_a_task(CLONE_FILES);
}

static void take_a_descriptor_from_itself(void)
{
    int copy = syscall(SYS_pidfd_getfd, syscall(SYS_pidfd_open, getpid(), 0), server, 0);
    deliver("unread");
    take_text(copy, "unread");
    REQUIRE(close(server) == 0);
    server = copy;
    one_round_trip();
}

const struct scenario scenarios[] = {
    { SCENARIO(a_thread_unshares_its_descriptors), .test = "a_thread_that_unshares_closes_only_its_own_sockets" },
    { SCENARIO(a_thread_closes_a_range_of_its_own), .test = "close_range_that_unshares_closes_only_its_own_sockets" },
    { SCENARIO(the_only_thread_unshares), .test = "unsharing_with_one_thread_stays_accelerated",
        .not_on_nic = "a NIC adds a second thread, with which this call falls back to TCP" },
    { SCENARIO(share_memory_and_descriptors), .test = "a_bare_thread_uses_a_socket" },
    { SCENARIO(share_memory), .test = "a_task_with_the_same_memory_uses_a_socket" },
    { SCENARIO(share_descriptors), .test = "a_task_with_the_same_descriptors_uses_a_socket" },
    { SCENARIO(take_a_descriptor_from_itself), .test = "pidfd_getfd_copies_a_socket" },
    { 0 },
};

/* Connections that a vfork child, which shares its parent's memory, takes through exec. */
#include "connection.h"

#include <fcntl.h>

enum { SMALL = 90, SPILLED = 60000, COPY = 9 };

static char pattern[SPILLED], received[SPILLED];
static char *no_library[] = { "PATH=/usr/bin:/bin", NULL };

static void reap(pid_t child)
{
    int status;
    REQUIRE(waitpid(child, &status, 0) == child && status == 0);
    REQUIRE(waitpid(-1, &status, WNOHANG | __WALL) == -1 && errno == ECHILD);
}

/* Runs a script with the server's end as `number`, and with `output` as its standard output. */
static pid_t start(const char *script, int number, int output, char **environment)
{
    pid_t child = vfork();
    if (child == 0) {
        if ((number == server ? fcntl(server, F_SETFD, 0) : dup2(server, number)) >= 0
            && dup2(output, STDOUT_FILENO) >= 0)
            execle("/bin/sh", "sh", "-c", script, (char *)NULL, environment);
        _exit(127);
    }
    return child;
}

static void take(int from, int offset, int length)
{
    REQUIRE(length == 0 || recv(from, received, length, MSG_WAITALL) == length);
    REQUIRE(memcmp(received, pattern + offset, length) == 0);
}

/* A program reads `share` of `length` unread bytes, and the parent reads the rest. */
static void share_with_a_program(int number, int length, int share, char **environment)
{
    char script[64];
    int output[2];
    printf("%d of %d bytes through descriptor %d\n", share, length, number);
    connect_pair();
    prove_ring();
    REQUIRE(server < COPY && socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, output) == 0);
    unsigned long long before = tcp_bytes(client);
    REQUIRE(write(client, pattern, length) == length);
    REQUIRE(!is_preloaded() || tcp_bytes(client) - before < (unsigned)length);
    number = number < 0 ? server : number;
    snprintf(script, sizeof script, "head -c %d <&%d", share, number);
    pid_t child = start(script, number, output[1], environment);
    REQUIRE(close(output[1]) == 0);
    take(output[0], 0, share);
    reap(child);
    take(server, share, length - share);
    round_trips(3);
    REQUIRE(close(server) == 0 && read(client, received, 1) == 0);
}

static void share_unread_bytes(int number)
{
    for (int index = 0; index < SPILLED; index++)
        pattern[index] = (char)(index % 251);
    for (int thirds = 0; thirds <= 3; thirds++) {
        /* The shell takes only descriptors of one digit. */
        REQUIRE(close_range(3, COPY + 9, 0) == 0);
        int length = thirds % 2 ? SPILLED : SMALL;
        share_with_a_program(number, length, length / 3 * thirds, thirds < 2 ? no_library : environ);
    }
}

static void inherit_in_place(void)
{
    share_unread_bytes(-1);
}

static void inherit_a_copy(void)
{
    share_unread_bytes(COPY);
}

static void inherit_as_input(void)
{
    share_unread_bytes(STDIN_FILENO);
}

static void ignore_the_socket(void)
{
    char byte;
    struct epoll_event event;
    REQUIRE(write(client, "u", 1) == 1);
    reap(start("true", server, STDOUT_FILENO, environ));
    REQUIRE(fcntl(server, F_GETFD) == FD_CLOEXEC);
    REQUIRE(epoll_wait(epoll_set, &event, 1, 20000) == 1 && read(server, &byte, 1) == 1 && byte == 'u');
    REQUIRE(epoll_wait(epoll_set, &event, 1, 0) == 0);
    prove_tcp();
    REQUIRE(write(client, "v", 1) == 1 && epoll_wait(epoll_set, &event, 1, 20000) == 1);
}

static void leave_a_grandchild(void)
{
    char word[4];
    reap(start("(head -c 1 >/dev/null; printf late) <&9 >&9 &", COPY, STDOUT_FILENO, no_library));
    /* The grandchild reads from the server's end, so until it has, only that end may write. */
    for (int round = 0; round < 5; round++) {
        unsigned long long before = tcp_bytes(client);
        for (int trip = 0; trip < WARM_UP_ROUND_TRIPS; trip++)
            pass_byte(server, client, (char)trip);
        REQUIRE(tcp_bytes(client) - before == WARM_UP_ROUND_TRIPS);
        usleep(2000);
    }
    puts("lane proved: Tcp");
    REQUIRE(write(client, "!", 1) == 1);
    REQUIRE(recv(client, word, 4, MSG_WAITALL) == 4 && memcmp(word, "late", 4) == 0);
    prove_tcp();
}

const struct scenario scenarios[] = {
    { SCENARIO(inherit_in_place), .test = "unread_bytes_reach_a_vfork_childs_program", .nic_sample = true },
    { SCENARIO(inherit_a_copy), .test = "unread_bytes_reach_a_vfork_childs_program_through_a_copy" },
    { SCENARIO(inherit_as_input), .test = "unread_bytes_reach_a_vfork_childs_standard_input" },
    { SCENARIO(ignore_the_socket), .test = "an_uninterested_program_from_vfork_spares_the_parent" },
    { SCENARIO(leave_a_grandchild), .test = "a_program_from_vfork_ends_before_its_own_child" },
    { 0 },
};

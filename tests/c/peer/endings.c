/* Steps that end a connection or take it off its rings, and that show whether a call has waited. */
#include "peer.h"
#include <poll.h>
#include <signal.h>
#include <sys/resource.h>

/* Reports how often this thread has slept so far. */
static void sleeps_step(void)
{
    struct rusage usage;
    checked(getrusage(RUSAGE_THREAD, &usage));
    report(usage.ru_nvcsw);
}

static void shutdown_both_step(void)
{
    checked(shutdown(connection, SHUT_RDWR));
}

/* SECONDS */
static void linger_step(void)
{
    struct linger linger = { .l_onoff = 1, .l_linger = next_number() };
    checked(setsockopt(connection, SOL_SOCKET, SO_LINGER, &linger, sizeof linger));
}

/* The option acts on packets, so the connection falls back to TCP. */
static void pace_step(void)
{
    int rate = 1 << 30;
    checked(setsockopt(connection, SOL_SOCKET, SO_MAX_PACING_RATE, &rate, sizeof rate));
}

static void not_readable_step(void)
{
    struct pollfd entry = { .fd = connection, .events = POLLIN };
    if (checked(poll(&entry, 1, 0)) != 0)
        fail("readable");
}

/* Requires that a poll and a read both find nothing. */
static void nothing_to_read_step(void)
{
    char byte;
    not_readable_step();
    if (recv(connection, &byte, 1, MSG_DONTWAIT) >= 0 || errno != EAGAIN)
        fail("readable");
}

/* Requires that a write gives EPIPE and SIGPIPE. */
static void broken_pipe_step(void)
{
    sigset_t set;
    sigemptyset(&set);
    sigaddset(&set, SIGPIPE);
    sigprocmask(SIG_BLOCK, &set, NULL);
    if (write(connection, "", 1) >= 0 || errno != EPIPE)
        fail("no-EPIPE");
    if (sigtimedwait(&set, NULL, &(struct timespec){ 0 }) != SIGPIPE)
        fail("no-SIGPIPE");
    sigprocmask(SIG_UNBLOCK, &set, NULL);
}

/* Closes the connection, and requires that its fd is free at once. */
static void close_and_reuse_step(void)
{
    checked(close(connection));
    int copy = checked(fcntl(STDIN_FILENO, F_DUPFD, connection));
    if (copy != connection)
        fail("number-in-use");
    checked(close(copy));
    connection = -1;
}

const struct step ending_steps[] = {
    { "sleeps", sleeps_step },
    { "shutdown-both", shutdown_both_step },
    { "linger", linger_step },
    { "pace", pace_step },
    { "nothing-to-read", nothing_to_read_step },
    { "broken-pipe", broken_pipe_step },
    { "close-and-reuse", close_and_reuse_step },
    { 0 },
};

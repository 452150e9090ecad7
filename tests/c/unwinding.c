/* Leaving a call in ways that Rust cannot express soundly. */
#include "connection.h"

enum wait_call { IN_RECV, IN_POLL, IN_EPOLL, WAIT_CALLS };

/* No input ever comes, so only cancellation or a jump leaves this. */
static void wait_for_input(enum wait_call call)
{
    char byte;
    struct pollfd entry = { .fd = server, .events = POLLIN };
    struct epoll_event event;
    if (call == IN_RECV)
        recv(server, &byte, 1, 0);
    else if (call == IN_POLL)
        poll(&entry, 1, -1);
    else
        epoll_wait(epoll_set, &event, 1, -1);
    fail(__LINE__, "the wait lasts");
}

static void report_cleanup(void *call)
{
    printf("cleaned up after wait %d\n", *(enum wait_call *)call);
}

static void *cancellable_wait(void *call)
{
    pthread_cleanup_push(report_cleanup, call);
    wait_for_input(*(enum wait_call *)call);
    pthread_cleanup_pop(0);
    return NULL;
}

static void cancel_waits(void)
{
    for (enum wait_call call = 0; call < WAIT_CALLS; call++) {
        /* Once while the thread starts or spins, and once while it sleeps. */
        for (int settled = 0; settled < 2; settled++) {
            pthread_t thread;
            void *result;
            REQUIRE(pthread_create(&thread, NULL, cancellable_wait, &call) == 0);
            usleep(settled * SETTLE_MICROSECONDS);
            REQUIRE(pthread_cancel(thread) == 0 && pthread_join(thread, &result) == 0);
            REQUIRE(result == PTHREAD_CANCELED);
            prove_ring();
        }
    }
}

static sigjmp_buf escape;

static void jump_out(int signal)
{
    siglongjmp(escape, signal);
}

static void jump_out_of_waits(void)
{
    struct itimerval timer = { .it_value = { .tv_usec = SETTLE_MICROSECONDS } };
    signal(SIGALRM, jump_out);
    for (volatile enum wait_call call = 0; call < WAIT_CALLS; call++) {
        if (sigsetjmp(escape, true) == 0) {
            REQUIRE(setitimer(ITIMER_REAL, &timer, NULL) == 0);
            wait_for_input(call);
        }
        prove_ring();
    }
}

const struct scenario scenarios[] = {
    { "cancel_waits", cancel_waits },
    { "jump_out_of_waits", jump_out_of_waits },
    { 0 },
};

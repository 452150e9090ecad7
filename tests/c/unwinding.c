/* Leaving a socket call by thread cancellation or `siglongjmp`, which Rust cannot express soundly. */
#include "connection.h"
#include "transcript.h"

#include <fcntl.h>
#include <sys/ioctl.h>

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
            usleep(settled * QUIET_MICROSECONDS);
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
    struct itimerval timer = { .it_value = { .tv_usec = QUIET_MICROSECONDS } };
    signal(SIGALRM, jump_out);
    for (volatile enum wait_call call = 0; call < WAIT_CALLS; call++) {
        if (sigsetjmp(escape, true) == 0) {
            REQUIRE(setitimer(ITIMER_REAL, &timer, NULL) == 0);
            wait_for_input(call);
        }
        prove_ring();
    }
}

static void jump_out_before_the_upgrade(void)
{
    struct itimerval timer = { .it_value = { .tv_usec = QUIET_MICROSECONDS } };
    signal(SIGALRM, jump_out);
    for (volatile enum wait_call call = 0; call < WAIT_CALLS; call++) {
        connect_pair();
        if (sigsetjmp(escape, true) == 0) {
            REQUIRE(setitimer(ITIMER_REAL, &timer, NULL) == 0);
            wait_for_input(call);
        }
        prove_ring();
    }
}

static void cancel_and_join(pthread_t thread)
{
    void *result;
    usleep(QUIET_MICROSECONDS);
    REQUIRE(pthread_cancel(thread) == 0 && pthread_join(thread, &result) == 0 && result == PTHREAD_CANCELED);
}

static void cancel_before_the_upgrade(void)
{
    for (enum wait_call call = 0; call < WAIT_CALLS; call++) {
        pthread_t thread;
        connect_pair();
        REQUIRE(pthread_create(&thread, NULL, cancellable_wait, &call) == 0);
        cancel_and_join(thread);
        prove_ring();
    }
}

static void *send_for_ever(void *unused)
{
    static char zeroes[1 << 16];
    while (send(client, zeroes, sizeof zeroes, 0) > 0)
        ;
    return unused;
}

static void cancel_a_blocked_send(void)
{
    static char received[1 << 16];
    pthread_t thread;
    ssize_t length;
    REQUIRE(pthread_create(&thread, NULL, send_for_ever, NULL) == 0);
    cancel_and_join(thread);
    /* The last byte can be sent only when there is room, and must come after all the others. */
    bool is_sent = false;
    do {
        is_sent = is_sent || send(client, "!", 1, MSG_DONTWAIT) == 1;
        REQUIRE((length = read(server, received, sizeof received)) > 0);
    } while (received[length - 1] != '!');
    prove_ring();
}

enum { CANCELLATION_POINTS = 5 };

/* None of these needs to wait, and each must still notice the request before it has any effect. */
static void *call_with_a_request_pending(void *point)
{
    static const int on = 1;
    int unread;
    char byte;
    struct epoll_event event = { .events = EPOLLIN };
    REQUIRE(pthread_cancel(pthread_self()) == 0);
    REQUIRE(ioctl(server, FIONREAD, &unread) == 0 && fcntl(server, F_SETFL, 0) == 0);
    REQUIRE(setsockopt(server, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on) == 0 && dup(server) >= 0);
    REQUIRE(epoll_ctl(epoll_set, EPOLL_CTL_MOD, server, &event) == 0);
    int chosen = (*(int *)point)++;
    if (chosen == 0)
        recv(server, &byte, 1, 0);
    else if (chosen == 1)
        send(server, "x", 1, 0);
    else if (chosen == 2)
        poll(&(struct pollfd){ .fd = server, .events = POLLIN }, 1, 0);
    else if (chosen == 3)
        epoll_wait(epoll_set, &event, 1, 0);
    else
        close(server);
    return NULL;
}

static void cancel_at_each_point(void)
{
    deliver("kept");
    for (int point = 0, expected = 1; point < CANCELLATION_POINTS; expected++) {
        pthread_t thread;
        void *result;
        REQUIRE(pthread_create(&thread, NULL, call_with_a_request_pending, &point) == 0);
        REQUIRE(pthread_join(thread, &result) == 0);
        printf("point %d\n", point);
        REQUIRE(result == PTHREAD_CANCELED && point == expected);
    }
    take_text(server, "kept");
}

static void cancel_calls_that_need_not_wait(void)
{
    after_and_before_upgrade(cancel_at_each_point);
}

static void *upgrade_with_cancellation_disabled(void *unused)
{
    int state;
    REQUIRE(pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, NULL) == 0 && pthread_cancel(pthread_self()) == 0);
    connect_pair();
    prove_ring();
    REQUIRE(poll(&(struct pollfd){ .fd = server, .events = POLLIN }, 1, 5) == 0 && close(server) == 0);
    REQUIRE(pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &state) == 0 && state == PTHREAD_CANCEL_DISABLE);
    puts("not cancelled");
    return unused;
}

static void leave_cancellation_disabled(void)
{
    run_in_thread(upgrade_with_cancellation_disabled, NULL);
}

const struct scenario scenarios[] = {
    { SCENARIO(cancel_waits), .test = "cancelling_a_waiting_thread_leaves_its_socket_usable", .native = true, .nic_sample = true },
    { SCENARIO(jump_out_of_waits), .test = "jumping_out_of_a_wait_leaves_its_socket_usable", .native = true },
    { SCENARIO(jump_out_before_the_upgrade), .test = "a_socket_upgrades_after_a_jump_out_of_its_wait",
        .native = true },
    { SCENARIO(cancel_before_the_upgrade), .test = "a_socket_upgrades_after_its_waiter_is_cancelled",
        .native = true },
    { SCENARIO(cancel_a_blocked_send), .test = "cancelling_a_blocked_send_leaves_its_socket_usable",
        .native = true },
    { SCENARIO(cancel_calls_that_need_not_wait), .test = "only_cancellation_points_cancel_and_they_have_no_effect",
        .native = true },
    { SCENARIO(leave_cancellation_disabled), .test = "disabled_cancellation_stays_disabled", .native = true },
    { 0 },
};

/* Signals and cancellation that come while a thread sleeps in a call. */
#include "connection.h"
#include "transcript.h"

#include "isolation.h"

#include <fcntl.h>
#include <sched.h>
#include <stdatomic.h>
#include <sys/sendfile.h>
#include <sys/syscall.h>
#include <ucontext.h>

enum wait_call { IN_RECV, IN_POLL, IN_SELECT, IN_EPOLL, WAIT_CALLS };

static atomic_int handled, sleeper_id;
static atomic_bool has_returned;

static void count(int signal)
{
    (void)signal;
    handled++;
}

static long wait_for_input(enum wait_call call)
{
    fd_set readable = { 0 };
    FD_SET(server, &readable);
    switch (call) {
    case IN_RECV:
        return recv(server, &(char){ 0 }, 1, MSG_PEEK);
    case IN_POLL:
        return poll(&(struct pollfd){ .fd = server, .events = POLLIN }, 1, -1);
    case IN_SELECT:
        return select(server + 1, &readable, NULL, NULL, NULL);
    default:
        return epoll_wait(epoll_set, &(struct epoll_event){ 0 }, 1, -1);
    }
}

static bool is_asleep(int thread)
{
    char path[64], status[256] = "";
    snprintf(path, sizeof path, "/proc/self/task/%d/stat", thread);
    int file = open(path, O_RDONLY);
    bool is_read = read(file, status, sizeof status - 1) > 0;
    close(file);
    return is_read && strstr(status, ") S ");
}

static void await_sleep(void)
{
    for (int looks = 0; looks < 3; usleep(300))
        looks = is_asleep(sleeper_id) ? looks + 1 : 0;
}

static pthread_t start_sleeper(void *(*body)(void *), void *argument)
{
    pthread_t thread;
    sleeper_id = handled = has_returned = 0;
    REQUIRE(pthread_create(&thread, NULL, body, argument) == 0);
    await_sleep();
    return thread;
}

static void *expect_interruption(void *call)
{
    sleeper_id = gettid();
    REQUIRE(wait_for_input(*(enum wait_call *)call) == -1 && errno == EINTR && handled == 1);
    return NULL;
}

static void interrupt_with_every_signal(void)
{
    for (int signal = 1; signal <= SIGRTMIN + 1; signal++) {
        /* libc refuses those that cannot be caught, and its own two. */
        if (sigaction(signal, &(struct sigaction){ .sa_handler = count }, NULL) != 0)
            continue;
        for (enum wait_call call = 0; call < WAIT_CALLS; call++) {
            pthread_t thread = start_sleeper(expect_interruption, &call);
            REQUIRE(pthread_kill(thread, signal) == 0 && pthread_join(thread, NULL) == 0);
        }
    }
}

static void every_signal(void)
{
    after_and_before_upgrade(interrupt_with_every_signal);
}

static void share_one_core(void)
{
    cpu_set_t cores;
    CPU_ZERO(&cores);
    CPU_SET(sched_getcpu(), &cores);
    REQUIRE(sched_setaffinity(0, sizeof cores, &cores) == 0);
}

/* At its low priority, this thread runs only once the thread that woke it waits. */
static void *expect_interruption_late(void *call)
{
    REQUIRE(sched_setscheduler(0, SCHED_IDLE, &(struct sched_param){ 0 }) == 0);
    return expect_interruption(call);
}

/* A peer that leaves its ring wakes the sleeper, though the program has no event. */
static void signal_as_the_library_wakes_the_sleeper(void)
{
    share_one_core();
    REQUIRE(sigaction(SIGUSR1, &(struct sigaction){ .sa_handler = count }, NULL) == 0);
    for (enum wait_call call = 0; call < WAIT_CALLS; call++) {
        connect_pair();
        prove_ring();
        pthread_t thread = start_sleeper(expect_interruption_late, &call);
        REQUIRE(shutdown(client, SHUT_RD) == 0);
        REQUIRE(pthread_kill(thread, SIGUSR1) == 0 && pthread_join(thread, NULL) == 0);
    }
}

static void *expect_restart(void *unused)
{
    sleeper_id = gettid();
    errno = EDOM;
    REQUIRE(wait_for_input(IN_RECV) == 1 && errno == EDOM && handled == 2);
    return unused;
}

static void restart_twice(void)
{
    REQUIRE(sigaction(SIGUSR1, &(struct sigaction){ .sa_handler = count, .sa_flags = SA_RESTART }, NULL) == 0);
    pthread_t thread = start_sleeper(expect_restart, NULL);
    for (int sent = 1; sent <= 2; sent++) {
        REQUIRE(pthread_kill(thread, SIGUSR1) == 0);
        while (handled < sent)
            usleep(100);
        await_sleep();
    }
    put_text(client, "x");
    REQUIRE(pthread_join(thread, NULL) == 0);
    take_text(server, "x");
}

static void restarts(void)
{
    after_and_before_upgrade(restart_twice);
}

static void *wait_for_ever(void *unused)
{
    sleeper_id = gettid();
    REQUIRE(sched_setscheduler(0, SCHED_IDLE, &(struct sched_param){ 0 }) == 0);
    for (;;)
        wait_for_input(IN_EPOLL);
    return unused;
}

static void cancel_a_thread_that_an_event_has_woken(void)
{
    share_one_core();
    for (int round = 0; round < 10; round++) {
        pthread_t thread = start_sleeper(wait_for_ever, NULL);
        put_text(client, "x");
        REQUIRE(pthread_cancel(thread) == 0 && pthread_join(thread, NULL) == 0);
        REQUIRE(epoll_wait(epoll_set, &(struct epoll_event){ 0 }, 1, 1000 * TIMEOUT_SECONDS) == 1);
        take_text(server, "x");
    }
    prove_ring();
}

static void *read_through_syscall(void *unused)
{
    sleeper_id = gettid();
    has_returned = syscall(SYS_read, server, &(char){ 0 }, 1) == 1;
    pthread_testcancel();
    return unused;
}

static void *call_what_is_no_cancellation_point(void *file)
{
    struct pollfd entry = { .fd = server, .events = POLLIN };
    REQUIRE(pthread_cancel(pthread_self()) == 0);
    REQUIRE(sendfile(client, *(int *)file, &(off_t){ 0 }, 1) == 1 && syscall(SYS_write, client, "y", 1) == 1);
    REQUIRE(syscall(SYS_ppoll, &entry, 1, NULL, NULL, 8) == 1 && syscall(SYS_close, dup(server)) == 0);
    has_returned = true;
    return NULL;
}

static void cancel_where_glibc_does_not(void)
{
    void *result;
    pthread_t thread = start_sleeper(read_through_syscall, NULL);
    REQUIRE(pthread_cancel(thread) == 0);
    await_sleep();
    put_text(client, "x");
    REQUIRE(pthread_join(thread, &result) == 0 && result == PTHREAD_CANCELED && has_returned);

    int file = fileno(tmpfile());
    has_returned = false;
    put_text(file, "x");
    REQUIRE(pthread_create(&thread, NULL, call_what_is_no_cancellation_point, &file) == 0);
    REQUIRE(pthread_join(thread, &result) == 0 && result == NULL && has_returned);
    take_text(server, "xy");
}

static void no_cancellation_points(void)
{
    after_and_before_upgrade(cancel_where_glibc_does_not);
}

enum { VALUES = 2000 };

static void expect_the_next_value(int signal, siginfo_t *info, void *context)
{
    static const mcontext_t nowhere;
    REQUIRE(info->si_signo == signal && info->si_errno == 0 && info->si_value.sival_int == handled++);
    REQUIRE(memcmp(&((ucontext_t *)context)->uc_mcontext, &nowhere, sizeof nowhere) != 0);
}

static void *wait_for_every_value(void *unused)
{
    static char stack[1 << 16];
    REQUIRE(sigaltstack(&(stack_t){ .ss_sp = stack, .ss_size = sizeof stack }, NULL) == 0);
    sleeper_id = gettid();
    while (handled < VALUES)
        poll(&(struct pollfd){ .fd = server, .events = POLLIN }, 1, 100);
    return unused;
}

static void queue_values_for_a_handler_on_its_own_stack(void)
{
    struct sigaction action = { .sa_sigaction = expect_the_next_value, .sa_flags = SA_SIGINFO | SA_ONSTACK };
    REQUIRE(sigaction(SIGRTMIN, &action, NULL) == 0);
    pthread_t thread = start_sleeper(wait_for_every_value, NULL);
    for (int value = 0; value < VALUES; value++) {
        REQUIRE(pthread_sigqueue(thread, SIGRTMIN, (union sigval){ value }) == 0);
        if (value % 10 == 9)
            usleep(200);
    }
    REQUIRE(pthread_join(thread, NULL) == 0);
    prove_ring();
}

static int next_values[3];

static void expect_each_numbers_next_value(int signal, siginfo_t *info, void *context)
{
    (void)context;
    REQUIRE(info->si_value.sival_int == next_values[signal - SIGRTMIN]++);
    handled++;
}

static void *wait_late_for_nine_values(void *unused)
{
    sleeper_id = gettid();
    REQUIRE(sched_setscheduler(0, SCHED_IDLE, &(struct sched_param){ 0 }) == 0);
    REQUIRE(wait_for_input(IN_RECV) == -1);
    while (handled < 9)
        usleep(100);
    return unused;
}

static void queue_values_of_three_numbers(void)
{
    struct sigaction action = { .sa_sigaction = expect_each_numbers_next_value, .sa_flags = SA_SIGINFO };
    share_one_core();
    for (int number = 0; number < 3; number++)
        REQUIRE(sigaction(SIGRTMIN + number, &action, NULL) == 0);
    pthread_t thread = start_sleeper(wait_late_for_nine_values, NULL);
    for (int sent = 0; sent < 9; sent++)
        REQUIRE(pthread_sigqueue(thread, SIGRTMIN + sent % 3, (union sigval){ sent / 3 }) == 0);
    REQUIRE(pthread_join(thread, NULL) == 0);
}

static int is_blocked(int signal)
{
    sigset_t mask;
    REQUIRE(sigprocmask(SIG_BLOCK, NULL, &mask) == 0);
    return sigismember(&mask, signal);
}

static long wait_under(const sigset_t *mask, enum wait_call call, const struct timespec *timeout)
{
    fd_set readable = { 0 };
    FD_SET(server, &readable);
    switch (call) {
    case IN_POLL:
        return ppoll(&(struct pollfd){ .fd = server, .events = POLLIN }, 1, timeout, mask);
    case IN_SELECT:
        return pselect(server + 1, &readable, NULL, NULL, timeout, mask);
    default:
        return epoll_pwait(epoll_set, &(struct epoll_event){ 0 }, 1, -1, mask);
    }
}

static void catch_and_block(int signal)
{
    sigset_t one;
    REQUIRE(sigaction(signal, &(struct sigaction){ .sa_handler = count }, NULL) == 0);
    REQUIRE(sigemptyset(&one) == 0 && sigaddset(&one, signal) == 0 && sigprocmask(SIG_BLOCK, &one, NULL) == 0);
}

static void let_two_signals_in(void)
{
    catch_and_block(SIGTERM);
    catch_and_block(SIGCHLD);
    for (enum wait_call call = IN_POLL; call < WAIT_CALLS; call++) {
        handled = 0;
        REQUIRE(raise(SIGTERM) == 0 && raise(SIGCHLD) == 0);
        REQUIRE(wait_under(&(sigset_t){ 0 }, call, NULL) == -1 && errno == EINTR && handled == 2);
        REQUIRE(is_blocked(SIGTERM) && is_blocked(SIGCHLD));
    }
}

static void two_signals_under_a_mask(void)
{
    after_and_before_upgrade(let_two_signals_in);
}

/* A wait that finds nothing arms the doorbell, which the next byte then leaves rung. */
static void let_a_signal_into_a_zero_timeout_wait(void)
{
    catch_and_block(SIGUSR1);
    for (int round = 0; round < 20; round++) {
        enum wait_call call = round / 2 % 2 ? IN_POLL : IN_SELECT;
        handled = 0;
        REQUIRE(poll(&(struct pollfd){ .fd = server, .events = POLLIN }, 1, 1) == 0);
        pass_byte(client, server, 'x');
        REQUIRE(raise(SIGUSR1) == 0);
        REQUIRE(wait_under(&(sigset_t){ 0 }, call, &(struct timespec){ 0 }) == -1 && errno == EINTR && handled == 1);
    }
    prove_ring();
}

static void note_mask(int signal)
{
    (void)signal;
    handled = 1 + is_blocked(SIGUSR2);
}

static void *wait_with_another_signal_masked(void *call)
{
    sigset_t mask = { 0 };
    sleeper_id = gettid();
    REQUIRE(sigaddset(&mask, SIGUSR2) == 0 && wait_under(&mask, *(enum wait_call *)call, NULL) == -1);
    REQUIRE(handled == 2 && !is_blocked(SIGUSR1) && !is_blocked(SIGUSR2));
    return NULL;
}

static void handle_under_a_waits_mask(void)
{
    REQUIRE(sigaction(SIGUSR1, &(struct sigaction){ .sa_handler = note_mask }, NULL) == 0);
    for (enum wait_call call = IN_POLL; call < WAIT_CALLS; call++) {
        pthread_t thread = start_sleeper(wait_with_another_signal_masked, &call);
        REQUIRE(pthread_kill(thread, SIGUSR1) == 0 && pthread_join(thread, NULL) == 0);
    }
}

enum half_done { READING_ALL, WRITING, LINGERING, HALF_DONE_CALLS };

static void *sleep_half_way(void *call)
{
    static char bytes[32 << 20];
    sleeper_id = gettid();
    switch (*(enum half_done *)call) {
    case READING_ALL:
        return (void *)recv(server, bytes, 2, MSG_WAITALL);
    case WRITING:
        return (void *)write(client, bytes, sizeof bytes);
    default:
        REQUIRE(setsockopt(client, SOL_SOCKET, SO_LINGER, &(struct linger){ 1, 1000 }, sizeof(struct linger)) == 0);
        return (void *)(long)close(client);
    }
}

static void cancel_calls_half_way(void)
{
    void *result;
    deliver("x");
    for (enum half_done call = 0; call < HALF_DONE_CALLS; call++) {
        pthread_t thread = start_sleeper(sleep_half_way, &call);
        usleep(100000);
        await_sleep();
        REQUIRE(pthread_cancel(thread) == 0 && pthread_join(thread, &result) == 0);
        printf("call %d is cancelled: %d\n", call, result == PTHREAD_CANCELED);
    }
}

static void half_done_calls(void)
{
    cancel_calls_half_way();
    connect_pair();
    cancel_calls_half_way();
}

static void *keep_the_asynchronous_type(void *unused)
{
    int type;
    REQUIRE(pthread_setcanceltype(PTHREAD_CANCEL_ASYNCHRONOUS, NULL) == 0);
    pass_byte(client, server, 'x');
    REQUIRE(pthread_setcanceltype(PTHREAD_CANCEL_DEFERRED, &type) == 0 && type == PTHREAD_CANCEL_ASYNCHRONOUS);
    return unused;
}

static void cancellation_type_in_a_sandbox(void)
{
    filter_call(SYS_reboot, SECCOMP_RET_KILL_PROCESS);
    run_in_thread(keep_the_asynchronous_type, NULL);
}

const struct scenario scenarios[] = {
    { SCENARIO(queue_values_of_three_numbers), .test = "real_time_signals_of_several_numbers_keep_their_order",
        .native = true },
    { SCENARIO(two_signals_under_a_mask), .test = "two_signals_that_a_mask_lets_in_are_blocked_again",
        .native = true },
    { SCENARIO(let_a_signal_into_a_zero_timeout_wait), .test = "a_mask_lets_a_signal_into_a_wait_with_no_time",
        .native = true },
    { SCENARIO(handle_under_a_waits_mask), .test = "a_handler_runs_under_the_waits_mask", .native = true },
    { SCENARIO(half_done_calls), .test = "cancellation_ends_a_call_that_is_half_done" },
    { SCENARIO(cancellation_type_in_a_sandbox), .test = "a_sandboxed_thread_keeps_its_cancellation_type",
        .native = true },
    { SCENARIO(every_signal), .test = "every_signal_interrupts_every_wait", .native = true },
    { SCENARIO(signal_as_the_library_wakes_the_sleeper),
        .test = "a_signal_interrupts_a_wait_that_the_library_has_just_woken", .native = true },
    { SCENARIO(restarts), .test = "a_restarted_read_keeps_errno", .native = true },
    { SCENARIO(cancel_a_thread_that_an_event_has_woken), .test = "cancelling_a_woken_thread_loses_no_event",
        .native = true },
    { SCENARIO(no_cancellation_points), .test = "sendfile_and_libcs_syscall_are_no_cancellation_points",
        .native = true },
    { SCENARIO(queue_values_for_a_handler_on_its_own_stack),
        .test = "real_time_signals_keep_their_order_and_context_on_their_own_stack", .native = true },
    { 0 },
};

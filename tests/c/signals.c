/* Signal masks, timers and handler flags, around waits on an upgraded socket. */
#include "connection.h"

#include <sys/select.h>
#include <time.h>

enum masked_call { IN_PPOLL, IN_PSELECT, IN_EPOLL_PWAIT, IN_EPOLL_PWAIT2, MASKED_CALLS };

static volatile sig_atomic_t handled, value_seen, was_blocked;
static timer_t timer;
static sigset_t none, ours;

static bool is_blocked(int signal)
{
    sigset_t mask;
    sigprocmask(SIG_BLOCK, NULL, &mask);
    return sigismember(&mask, signal);
}

static void record(int signal, siginfo_t *info, void *context)
{
    (void)context;
    handled++;
    value_seen = info->si_value.sival_int;
    was_blocked = is_blocked(signal);
}

static void handle(int flags)
{
    struct sigaction action = { .sa_sigaction = record, .sa_flags = SA_SIGINFO | flags };
    REQUIRE(sigaction(SIGUSR1, &action, NULL) == 0);
}

static void __attribute__((constructor)) prepare(void)
{
    sigaddset(&ours, SIGUSR1);
    struct sigevent event = { .sigev_notify = SIGEV_SIGNAL, .sigev_signo = SIGUSR1 };
    event.sigev_value.sival_int = 42;
    REQUIRE(timer_create(CLOCK_MONOTONIC, &event, &timer) == 0);
}

static void fire_in(long microseconds, long interval)
{
    struct itimerspec times = { .it_value.tv_nsec = microseconds * 1000,
                                .it_interval.tv_nsec = interval * 1000 };
    REQUIRE(timer_settime(timer, 0, &times, NULL) == 0);
}

static int wait_under(enum masked_call call, const sigset_t *mask, int milliseconds)
{
    struct timespec limit = { milliseconds / 1000, milliseconds % 1000 * 1000000L };
    struct pollfd entry = { .fd = server, .events = POLLIN };
    struct epoll_event event;
    fd_set readable;
    FD_ZERO(&readable);
    FD_SET(server, &readable);
    switch (call) {
    case IN_PPOLL:
        return ppoll(&entry, 1, &limit, mask);
    case IN_PSELECT:
        return pselect(server + 1, &readable, NULL, NULL, &limit, mask);
    case IN_EPOLL_PWAIT:
        return epoll_pwait(epoll_set, &event, 1, milliseconds, mask);
    default:
        return epoll_pwait2(epoll_set, &event, 1, &limit, mask);
    }
}

struct trial {
    enum masked_call call;
    long delay;
    bool passed;
};

/* A new thread has no record of fruitless spins, and a registration just changed is polled. */
static bool try_while_spinning(void *(*body)(void *), enum masked_call call, long delay)
{
    pthread_t thread;
    struct trial trial = { .call = call, .delay = delay };
    struct epoll_event interest = { .events = EPOLLIN };
    REQUIRE(epoll_ctl(epoll_set, EPOLL_CTL_MOD, server, &interest) == 0);
    sigprocmask(SIG_SETMASK, &ours, NULL);
    handled = 0;
    REQUIRE(pthread_create(&thread, NULL, body, &trial) == 0 && pthread_join(thread, NULL) == 0);
    return trial.passed;
}

static void *wait_with_signal_held_off(void *argument)
{
    struct trial *trial = argument;
    sigprocmask(SIG_SETMASK, &none, NULL);
    fire_in(trial->delay, 0);
    trial->passed = wait_under(trial->call, &ours, 5) == 0 && handled == 1 && !is_blocked(SIGUSR1);
    return NULL;
}

static void masks(void)
{
    handle(SA_RESTART);
    for (enum masked_call call = 0; call < MASKED_CALLS; call++) {
        /* Pending before the call, then arriving during it. */
        sigprocmask(SIG_SETMASK, &ours, NULL);
        handled = 0;
        raise(SIGUSR1);
        REQUIRE(wait_under(call, &none, 20000) == -1 && errno == EINTR && handled == 1);
        fire_in(20000, 0);
        REQUIRE(wait_under(call, &none, 20000) == -1 && errno == EINTR && handled == 2);
        REQUIRE(is_blocked(SIGUSR1));
        for (long delay = 5; delay < 100; delay += 10)
            REQUIRE(try_while_spinning(wait_with_signal_held_off, call, delay));
    }
}

/* A signal that comes just before the call is missed on TCP too, so the timer repeats. */
static void *wait_for_first_signal(void *argument)
{
    char byte;
    struct trial *trial = argument;
    sigprocmask(SIG_SETMASK, &none, NULL);
    fire_in(trial->delay, 50000);
    int early = handled;
    int result = trial->call == MASKED_CALLS
        ? recv(server, &byte, 1, 0)
        : wait_under(trial->call, trial->delay % 2 ? &none : NULL, 20000);
    trial->passed = result == -1 && errno == EINTR && handled - early == 1;
    fire_in(0, 0);
    return NULL;
}

static void during_the_spin(void)
{
    enum { TRIALS = 40 };
    handle(0);
    for (enum masked_call call = 0; call <= MASKED_CALLS; call++) {
        int prompt = 0;
        for (int trial = 0; trial < TRIALS; trial++)
            prompt += try_while_spinning(wait_for_first_signal, call, 40 + trial % 2);
        REQUIRE(prompt > TRIALS * 2 / 3);
    }
}

static void flags(void)
{
    int choices[] = { 0, SA_NODEFER, SA_RESETHAND, SA_RESETHAND | SA_NODEFER };
    for (size_t index = 0; index < sizeof choices / sizeof *choices; index++) {
        char byte;
        struct sigaction after;
        handled = value_seen = 0;
        handle(choices[index]);
        fire_in(100000, 0);
        REQUIRE(recv(server, &byte, 1, 0) == -1 && errno == EINTR);
        REQUIRE(sigaction(SIGUSR1, NULL, &after) == 0);
        printf("ran %d times with value %d, blocked %d; afterwards blocked %d, default %d\n", handled,
               value_seen, was_blocked, is_blocked(SIGUSR1), after.sa_handler == SIG_DFL);
    }
}

enum { BURSTS = 100, BURST = 8 };

static volatile sig_atomic_t misplaced;

static void expect_the_next_value(int signal, siginfo_t *info, void *context)
{
    (void)signal, (void)context;
    misplaced += info->si_value.sival_int != handled++;
}

static void *queue_bursts(void *target)
{
    for (int value = 0; value < BURSTS * BURST; value++) {
        while (value % BURST == 0 && handled < value)
            usleep(50);
        REQUIRE(pthread_sigqueue(*(pthread_t *)target, SIGRTMIN, (union sigval){ value }) == 0);
    }
    return NULL;
}

static void real_time_order(void)
{
    pthread_t self = pthread_self(), sender;
    struct sigaction action = { .sa_sigaction = expect_the_next_value, .sa_flags = SA_SIGINFO | SA_RESTART };
    REQUIRE(sigaction(SIGRTMIN, &action, NULL) == 0);
    REQUIRE(pthread_create(&sender, NULL, queue_bursts, &self) == 0);
    while (handled < BURSTS * BURST)
        one_round_trip();
    REQUIRE(pthread_join(sender, NULL) == 0 && misplaced == 0);
    prove_ring();
}

static sigjmp_buf escape;

static void jump_out(int signal)
{
    siglongjmp(escape, signal);
}

static void jump_past_a_queued_signal(void)
{
    struct sigaction action = { .sa_sigaction = expect_the_next_value, .sa_flags = SA_SIGINFO | SA_RESTART };
    REQUIRE(sigaction(SIGRTMIN, &action, NULL) == 0 && signal(SIGALRM, jump_out) != SIG_ERR);
    int start[2];
    char byte;
    REQUIRE(pipe(start) == 0);
    pid_t parent = getpid(), child = fork();
    if (child == 0) {
        REQUIRE(close(client) == 0 && close(server) == 0 && close(epoll_set) == 0 && read(start[0], &byte, 1) == 1);
        usleep(QUIET_MICROSECONDS);
        /* Stopping the parent makes both signals reach it during one call. */
        REQUIRE(kill(parent, SIGSTOP) == 0);
        usleep(QUIET_MICROSECONDS);
        REQUIRE(sigqueue(parent, SIGRTMIN, (union sigval){ 0 }) == 0 && kill(parent, SIGALRM) == 0);
        _exit(kill(parent, SIGCONT));
    }
    REQUIRE(close(epoll_set) == 0);
    prove_ring();
    if (sigsetjmp(escape, true) == 0)
        REQUIRE(write(start[1], "", 1) == 1 && read(server, &byte, 1) == 2);
    REQUIRE(waitpid(child, NULL, 0) > 0);
    printf("handled %d\n", handled);
}

const struct scenario scenarios[] = {
    { SCENARIO(jump_past_a_queued_signal), .test = "a_jump_from_one_handler_spares_a_queued_signal",
        .native = true },
    { SCENARIO(masks), .test = "a_waits_mask_decides_which_signals_interrupt_it", .native = true },
    { SCENARIO(during_the_spin), .test = "a_signal_interrupts_a_wait_during_its_spin" },
    { SCENARIO(flags), .test = "a_put_off_signal_keeps_its_information_and_flags", .native = true },
    { SCENARIO(real_time_order), .test = "real_time_signals_arrive_in_order", .native = true },
    { 0 },
};

/* A jump or an asynchronous cancellation at each instruction of a call, found by single steps. */
#include "connection.h"
#include "transcript.h"

#include <limits.h>
#include <stdatomic.h>
#include <sys/param.h>
#include <sys/syscall.h>
#include <ucontext.h>

enum { SIGCANCEL = 32 };

static atomic_long steps_left;
static void (*at_the_chosen_step)(void);

#ifdef __x86_64__
enum { TRAP_FLAG = 0x100 };

static void on_step(int signal, siginfo_t *info, void *context)
{
    (void)signal;
    greg_t *flags = &((ucontext_t *)context)->uc_mcontext.gregs[REG_EFL];
    bool is_a_step = info->si_code > 0;
    *flags = steps_left > 0 || !is_a_step ? *flags | TRAP_FLAG : *flags & ~TRAP_FLAG;
    if (is_a_step && steps_left-- == 0)
        at_the_chosen_step();
}
#else
/* With no trap flag, the only step is the one before the call. */
static void on_step(int signal, siginfo_t *info, void *context)
{
    (void)signal, (void)info, (void)context;
    if (steps_left-- == 0)
        at_the_chosen_step();
}
#endif

/* What the handler raises is blocked until it returns, and so comes at the very instruction. */
static void prepare_steps(void (*action)(void))
{
    struct sigaction stepping = { .sa_sigaction = on_step, .sa_flags = SA_SIGINFO };
    sigfillset(&stepping.sa_mask);
    REQUIRE(sigaction(SIGTRAP, &stepping, NULL) == 0);
    at_the_chosen_step = action;
}

/* Returns how many steps were left when the call ended, or less than zero if it reached that one. */
static long step_through(void (*call)(void), long step)
{
    steps_left = step;
    raise(SIGTRAP);
    call();
    return atomic_exchange(&steps_left, -1);
}

/* Every step near either end of a call, where it enters and leaves the library, and some between. */
static long next_step(long step, long total)
{
    enum { END = 48, BETWEEN = 8 };
    return step < END || step >= total - END ? step + 1 : MIN(step + total / BETWEEN + 1, total - END);
}

/* A byte is waiting for each of these. */
static void call_read(void)
{
    REQUIRE(read(server, &(char){ 0 }, 1) == 1);
}

static void call_write(void)
{
    REQUIRE(write(client, "w", 1) == 1);
}

static void call_poll(void)
{
    REQUIRE(poll(&(struct pollfd){ .fd = server, .events = POLLIN }, 1, 0) == 1);
}

static void call_select(void)
{
    fd_set readable = { 0 };
    FD_SET(server, &readable);
    REQUIRE(select(server + 1, &readable, NULL, NULL, &(struct timeval){ 0 }) == 1);
}

static void call_epoll_wait(void)
{
    REQUIRE(epoll_wait(epoll_set, &(struct epoll_event){ 0 }, 1, 0) == 1);
}

static void call_others(void)
{
    int error;
    REQUIRE(getsockopt(server, SOL_SOCKET, SO_ERROR, &error, &(socklen_t){ sizeof error }) == 0);
    REQUIRE(syscall(SYS_gettid) > 0 && write(STDERR_FILENO, "", 0) == 0);
}

static void (*const calls[])(void) = { call_read, call_write, call_poll, call_select, call_epoll_wait, call_others };
enum { CALLS = sizeof calls / sizeof *calls };

/* Whatever the call had done, the set still reports the socket and the stream goes on in order. */
static void check_and_drain(void)
{
    char byte;
    put_text(client, "!");
    do {
        REQUIRE(epoll_wait(epoll_set, &(struct epoll_event){ 0 }, 1, 1000 * TIMEOUT_SECONDS) == 1);
        REQUIRE(read(server, &byte, 1) == 1);
    } while (byte != '!');
    REQUIRE(recv(server, &byte, 1, MSG_DONTWAIT) == -1 && errno == EAGAIN);
}

static long count_steps(void (*call)(void))
{
    long fewest = LONG_MAX;
    for (int run = 0; run < 4; run++) {
        deliver("x");
        long steps = LONG_MAX - step_through(call, LONG_MAX);
        fewest = MIN(fewest, steps);
        check_and_drain();
    }
    return fewest;
}

/* A leaked count of readers or holds would keep the input on TCP, or the connection open. */
static void check_ending(void)
{
    prove_ring();
    REQUIRE(close(server) == 0 && read(client, &(char){ 0 }, 1) == 0);
}

static sigjmp_buf escape;

static void jump_out(int signal)
{
    siglongjmp(escape, signal);
}

static void raise_jump(void)
{
    raise(SIGUSR1);
}

static void *idle(void *unused)
{
    pause();
    return unused;
}

static void jump_at_each_step(void)
{
    pthread_t other;
    REQUIRE(pthread_create(&other, NULL, idle, NULL) == 0);
    signal(SIGUSR1, jump_out);
    prepare_steps(raise_jump);
    for (volatile int call = 0; call < CALLS; call++) {
        volatile bool has_jumped = true;
        for (volatile long step = 0, total = count_steps(calls[call]); has_jumped; step = next_step(step, total)) {
            deliver("x");
            has_jumped = sigsetjmp(escape, true);
            REQUIRE(has_jumped || step_through(calls[call], step) >= 0);
            check_and_drain();
        }
    }
    check_ending();
}

static atomic_int stage;
enum { STEPPING, WAITING, CANCELLED, FINISHED };
static long chosen_step;

static void wait_for_cancellation(void)
{
    unsigned long mask = 1ul << (SIGCANCEL - 1);
    syscall(SYS_rt_sigprocmask, SIG_BLOCK, &mask, NULL, sizeof mask);
    for (stage = WAITING; stage != CANCELLED;)
        sched_yield();
}

static void *step_until_cancelled(void *call)
{
    /* A thread's first call takes a stack, in more steps than were counted. */
    call_others();
    REQUIRE(pthread_setcanceltype(PTHREAD_CANCEL_ASYNCHRONOUS, NULL) == 0);
    bool was_reached = step_through(calls[*(int *)call], chosen_step) < 0;
    /* An asynchronous cancellation needs no cancellation point. */
    while (was_reached)
        ;
    stage = FINISHED;
    return NULL;
}

static void cancel_at_each_step(void)
{
    prepare_steps(wait_for_cancellation);
    for (int call = 0; call < CALLS; call++) {
        void *result = PTHREAD_CANCELED;
        long total = count_steps(calls[call]);
        for (chosen_step = 0; result == PTHREAD_CANCELED; chosen_step = next_step(chosen_step, total)) {
            pthread_t thread;
            deliver("x");
            stage = STEPPING;
            REQUIRE(pthread_create(&thread, NULL, step_until_cancelled, &call) == 0);
            while (stage == STEPPING)
                usleep(50);
            if (stage == WAITING) {
                REQUIRE(pthread_cancel(thread) == 0);
                stage = CANCELLED;
            }
            REQUIRE(pthread_join(thread, &result) == 0);
            check_and_drain();
        }
    }
    check_ending();
}

#define NOT_ON_NIC "single steps take too long in the lab"

const struct scenario scenarios[] = {
    { SCENARIO(jump_at_each_step),
        .test = "a_jump_at_any_instruction_of_a_call_loses_nothing", .not_on_nic = NOT_ON_NIC },
    { SCENARIO(cancel_at_each_step),
        .test = "a_cancellation_at_any_instruction_of_a_call_loses_nothing", .not_on_nic = NOT_ON_NIC },
    { 0 },
};

/* The program defines some of libc's names itself. Only its own calls may reach them. */
#include "connection.h"
#include "transcript.h"

#include <dlfcn.h>

static int calls;

/* As in Erlang's VM, it adds a flag and goes on to libc's other name for it. */
int sigaction(int signal, const struct sigaction *action, struct sigaction *old)
{
    int (*next)(int, const struct sigaction *, struct sigaction *) = dlsym(RTLD_NEXT, "__sigaction");
    struct sigaction changed = action ? *action : (struct sigaction){ 0 };
    changed.sa_flags |= SA_ONSTACK;
    calls++;
    return next(signal, action ? &changed : NULL, old);
}

/* The library needs each of these, and this program calls none. */
#define FORBIDDEN(name)                                                                                                \
    void forbidden_##name(void) __asm__(#name);                                                                        \
    void forbidden_##name(void)                                                                                        \
    {                                                                                                                  \
        fail(__LINE__, #name " is the program's");                                                                     \
    }

FORBIDDEN(syscall)
FORBIDDEN(ioctl)
FORBIDDEN(fcntl)
FORBIDDEN(ppoll)
FORBIDDEN(pthread_sigmask)
FORBIDDEN(pthread_testcancel)
FORBIDDEN(sigaddset)
FORBIDDEN(getauxval)
FORBIDDEN(mmap64)

/* As a wrapper would, these need the program's constructor to have run. */
static bool has_started;

__attribute__((constructor)) static void start(void)
{
    has_started = true;
}

#define WRAPPED(name)                                                                                                  \
    long wrapped_##name(long a, long b, long c) __asm__(#name);                                                        \
    long wrapped_##name(long a, long b, long c)                                                                        \
    {                                                                                                                  \
        REQUIRE(has_started);                                                                                          \
        return ((long (*)(long, long, long))dlsym(RTLD_NEXT, #name))(a, b, c);                                         \
    }

WRAPPED(strlen)
WRAPPED(bcmp)
WRAPPED(memcmp)
WRAPPED(memcpy)
WRAPPED(memmove)
WRAPPED(memset)

static void on_alarm(int signal)
{
    REQUIRE(signal == SIGALRM);
}

static void signals_and_sockets_work(void)
{
    struct sigaction old;
    char byte;
    REQUIRE(sigaction(SIGALRM, &(struct sigaction){ .sa_handler = on_alarm }, NULL) == 0);
    REQUIRE(sigaction(SIGALRM, NULL, &old) == 0 && old.sa_handler == on_alarm && old.sa_flags & SA_ONSTACK);
    ualarm(10000, 10000);
    REQUIRE(read(server, &byte, 1) < 0 && errno == EINTR);
    ualarm(0, 0);
    prove_ring();
    REQUIRE(calls == 2);
}

const struct scenario scenarios[] = {
    { SCENARIO(signals_and_sockets_work), .test = "a_programs_own_definitions_get_only_its_own_calls",
        .not_on_nic = "libibverbs calls libc by name, and so reaches the program's definitions" },
    { 0 },
};

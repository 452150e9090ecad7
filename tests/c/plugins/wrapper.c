/* Another preloaded library, which counts calls and passes them to the next definition. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stddef.h>
#include <sys/types.h>

struct sigaction;

long wrapped_reads, wrapped_others;

static ssize_t (*next_read)(int, void *, size_t);

/* Most such libraries look the next one up before the program starts. */
__attribute__((constructor)) static void load(void)
{
    next_read = dlsym(RTLD_NEXT, "read");
}

ssize_t read(int fd, void *bytes, size_t length)
{
    wrapped_reads++;
    return next_read(fd, bytes, length);
}

int sigaction(int signal, const struct sigaction *action, struct sigaction *old)
{
    wrapped_others++;
    int (*next)(int, const struct sigaction *, struct sigaction *) = dlsym(RTLD_NEXT, "__sigaction");
    return next(signal, action, old);
}

long syscall(long number, long a, long b, long c, long d, long e, long f)
{
    wrapped_others++;
    long (*next)(long, ...) = dlsym(RTLD_NEXT, "syscall");
    return next(number, a, b, c, d, e, f);
}

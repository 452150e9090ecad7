/* A plug-in that reaches sockets by inline calls, from its constructor on. */
#include "../inline.h"

#include <stdlib.h>
#include <sys/syscall.h>

/* What the constructor has read from the descriptor in READ_AT_LOAD. */
char read_at_load[16];

long put(int socket, const void *bytes, size_t length)
{
    return inline_call(SYS_write, socket, (long)bytes, length, 0);
}

long take(int socket, void *bytes, size_t length)
{
    return inline_call(SYS_read, socket, (long)bytes, length, 0);
}

__attribute__((constructor)) static void load(void)
{
    const char *socket = getenv("READ_AT_LOAD");
    if (socket)
        take(atoi(socket), read_at_load, sizeof read_at_load - 1);
}

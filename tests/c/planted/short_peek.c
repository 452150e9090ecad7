/* A preloaded library with a fault on purpose, for the random sequences to find and to shrink. */
#define _GNU_SOURCE
#include <stddef.h>
#include <sys/socket.h>

enum { LONGEST_PEEK = 9 };

ssize_t recv(int socket, void *buffer, size_t length, int flags)
{
    if (flags & MSG_PEEK && length > LONGEST_PEEK)
        length = LONGEST_PEEK;
    return recvfrom(socket, buffer, length, flags, NULL, NULL);
}

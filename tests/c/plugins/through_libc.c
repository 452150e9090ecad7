/* A plug-in that reaches sockets through libc, and whose one inline call is harmless. */
#include "../inline.h"

#include <sys/syscall.h>
#include <unistd.h>

long put(int socket, const void *bytes, size_t length)
{
    return inline_call(SYS_getpid, 0, 0, 0, 0) > 0 ? write(socket, bytes, length) : -1;
}

long take(int socket, void *bytes, size_t length)
{
    return read(socket, bytes, length);
}

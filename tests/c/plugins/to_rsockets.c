/*
 * Preloaded in front of librsocket.so, sends a scenario's calls on TCP sockets and epoll sets to the C API.
 * A form that the API lacks, such as `accept4` or `ppoll`, goes to its nearest call. Signal masks are not supported.
 */
#undef _FORTIFY_SOURCE
#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <limits.h>
#include <netinet/in.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdlib.h>
#include <sys/ioctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "../../../capi/include/rsocket.h"

enum { MOST_FDS = 1 << 16 };

static atomic_bool is_rsocket_fd[MOST_FDS];
/* The library's own calls to libc must not come back to it. */
static __thread bool is_in_library;

#define LIBC(name) ((typeof(name) *)dlsym(RTLD_NEXT, #name))
#define LIBRARY(call) ({ is_in_library = true; typeof(call) result = (call); is_in_library = false; result; })
#define EITHER(name, fd, ...) (is_rsocket(fd) ? LIBRARY(r##name(fd, __VA_ARGS__)) : LIBC(name)(fd, __VA_ARGS__))
#define ARGUMENT(last) ({ va_list list; va_start(list, last); void *first = va_arg(list, void *); va_end(list); first; })

static bool is_rsocket(int fd)
{
    return !is_in_library && fd >= 0 && fd < MOST_FDS && is_rsocket_fd[fd];
}

static int remember(int fd)
{
    if (fd >= MOST_FDS)
        abort();
    if (fd >= 0)
        is_rsocket_fd[fd] = true;
    return fd;
}

int socket(int family, int type, int protocol)
{
    bool is_tcp = (family == AF_INET || family == AF_INET6) && (type & ~(SOCK_NONBLOCK | SOCK_CLOEXEC)) == SOCK_STREAM;
    return is_tcp ? remember(LIBRARY(rsocket(family, type, protocol))) : LIBC(socket)(family, type, protocol);
}

int close(int fd)
{
    if (!is_rsocket(fd))
        return LIBC(close)(fd);
    is_rsocket_fd[fd] = false;
    return LIBRARY(rclose(fd));
}

int accept4(int fd, __SOCKADDR_ARG address, socklen_t *length, int flags)
{
    if (!is_rsocket(fd))
        return LIBC(accept4)(fd, address, length, flags);
    int accepted = remember(LIBRARY(raccept(fd, address.__sockaddr__, length)));
    if (accepted >= 0 && flags & SOCK_NONBLOCK)
        fcntl(accepted, F_SETFL, O_NONBLOCK);
    if (accepted >= 0 && flags & SOCK_CLOEXEC)
        fcntl(accepted, F_SETFD, FD_CLOEXEC);
    return accepted;
}

int accept(int fd, __SOCKADDR_ARG address, socklen_t *length) { return accept4(fd, address, length, 0); }
int bind(int fd, __CONST_SOCKADDR_ARG to, socklen_t length) { return EITHER(bind, fd, to.__sockaddr__, length); }
int connect(int fd, __CONST_SOCKADDR_ARG to, socklen_t length) { return EITHER(connect, fd, to.__sockaddr__, length); }
int listen(int fd, int backlog) { return EITHER(listen, fd, backlog); }
int shutdown(int fd, int how) { return EITHER(shutdown, fd, how); }
int getsockname(int fd, __SOCKADDR_ARG name, socklen_t *length) { return EITHER(getsockname, fd, name.__sockaddr__, length); }
int getpeername(int fd, __SOCKADDR_ARG name, socklen_t *length) { return EITHER(getpeername, fd, name.__sockaddr__, length); }
int fcntl(int fd, int command, ...) { return EITHER(fcntl, fd, command, ARGUMENT(command)); }

int getsockopt(int fd, int level, int name, void *value, socklen_t *length)
{
    return EITHER(getsockopt, fd, level, name, value, length);
}

int setsockopt(int fd, int level, int name, const void *value, socklen_t length)
{
    return EITHER(setsockopt, fd, level, name, value, length);
}

/* Scenarios wait for bytes by `FIONREAD`, which the API lacks. A peek counts them, unless it could take an error. */
int ioctl(int fd, unsigned long request, ...)
{
    int *value = ARGUMENT(request), error = errno;
    if (!is_rsocket(fd) || request != FIONREAD)
        return LIBC(ioctl)(fd, request, value);
    struct pollfd entry = { fd, POLLIN, 0 };
    bool has_input = poll(&entry, 1, 0) == 1 && !(entry.revents & POLLERR);
    *value = has_input ? recv(fd, NULL, INT_MAX, MSG_PEEK | MSG_TRUNC | MSG_DONTWAIT) : 0;
    errno = error;
    return 0;
}

ssize_t write(int fd, const void *bytes, size_t count) { return EITHER(write, fd, bytes, count); }
ssize_t writev(int fd, const struct iovec *parts, int count) { return EITHER(writev, fd, parts, count); }
ssize_t send(int fd, const void *bytes, size_t count, int flags) { return EITHER(send, fd, bytes, count, flags); }
ssize_t sendmsg(int fd, const struct msghdr *message, int flags) { return EITHER(sendmsg, fd, message, flags); }
ssize_t read(int fd, void *bytes, size_t count) { return EITHER(read, fd, bytes, count); }
ssize_t readv(int fd, const struct iovec *parts, int count) { return EITHER(readv, fd, parts, count); }
ssize_t recv(int fd, void *bytes, size_t count, int flags) { return EITHER(recv, fd, bytes, count, flags); }
ssize_t recvmsg(int fd, struct msghdr *message, int flags) { return EITHER(recvmsg, fd, message, flags); }
ssize_t __read_chk(int fd, void *bytes, size_t count, size_t) { return read(fd, bytes, count); }
ssize_t __recv_chk(int fd, void *bytes, size_t count, size_t, int flags) { return recv(fd, bytes, count, flags); }

ssize_t sendto(int fd, const void *bytes, size_t count, int flags, __CONST_SOCKADDR_ARG to, socklen_t length)
{
    return EITHER(sendto, fd, bytes, count, flags, to.__sockaddr__, length);
}

ssize_t recvfrom(int fd, void *bytes, size_t count, int flags, __SOCKADDR_ARG from, socklen_t *length)
{
    return EITHER(recvfrom, fd, bytes, count, flags, from.__sockaddr__, length);
}

ssize_t __recvfrom_chk(int fd, void *bytes, size_t count, size_t, int flags, struct sockaddr *from, socklen_t *length)
{
    return recvfrom(fd, bytes, count, flags, from, length);
}

ssize_t pwritev2(int fd, const struct iovec *parts, int count, off_t offset, int flags)
{
    return is_rsocket(fd) ? writev(fd, parts, count) : LIBC(pwritev2)(fd, parts, count, offset, flags);
}

ssize_t preadv2(int fd, const struct iovec *parts, int count, off_t offset, int flags)
{
    return is_rsocket(fd) ? readv(fd, parts, count) : LIBC(preadv2)(fd, parts, count, offset, flags);
}

/* This and `recvmmsg` move only the first message. */
int sendmmsg(int fd, struct mmsghdr *messages, unsigned, int flags)
{
    return (int)(messages->msg_len = sendmsg(fd, &messages->msg_hdr, flags)) < 0 ? -1 : 1;
}

int recvmmsg(int fd, struct mmsghdr *messages, unsigned, int flags, struct timespec *)
{
    return (int)(messages->msg_len = recvmsg(fd, &messages->msg_hdr, flags)) < 0 ? -1 : 1;
}

long syscall(long number, ...)
{
    long words[6];
    va_list list;
    va_start(list, number);
    for (int index = 0; index < 6; index++)
        words[index] = va_arg(list, long);
    va_end(list);
    switch (number) {
    case SYS_write:
        return write(words[0], (void *)words[1], words[2]);
    case SYS_read:
        return read(words[0], (void *)words[1], words[2]);
    case SYS_sendmsg:
        return sendmsg(words[0], (void *)words[1], words[2]);
    case SYS_recvmsg:
        return recvmsg(words[0], (void *)words[1], words[2]);
    default:
        return LIBC(syscall)(number, words[0], words[1], words[2], words[3], words[4], words[5]);
    }
}

static int milliseconds(const struct timespec *timeout)
{
    return timeout ? timeout->tv_sec * 1000 + (timeout->tv_nsec + 999999) / 1000000 : -1;
}

int poll(struct pollfd *entries, nfds_t count, int timeout)
{
    return is_in_library ? LIBC(poll)(entries, count, timeout) : LIBRARY(rpoll(entries, count, timeout));
}

int ppoll(struct pollfd *entries, nfds_t count, const struct timespec *timeout, const sigset_t *mask)
{
    return is_in_library ? LIBC(ppoll)(entries, count, timeout, mask) : poll(entries, count, milliseconds(timeout));
}

int __poll_chk(struct pollfd *entries, nfds_t count, int timeout, size_t) { return poll(entries, count, timeout); }

int __ppoll_chk(struct pollfd *entries, nfds_t count, const struct timespec *timeout, const sigset_t *mask, size_t)
{
    return ppoll(entries, count, timeout, mask);
}

int select(int limit, fd_set *reading, fd_set *writing, fd_set *urgent, struct timeval *timeout)
{
    return LIBRARY(rselect(limit, reading, writing, urgent, timeout));
}

int pselect(int limit, fd_set *reading, fd_set *writing, fd_set *urgent, const struct timespec *timeout, const sigset_t *)
{
    struct timeval left = { timeout ? timeout->tv_sec : 0, timeout ? timeout->tv_nsec / 1000 : 0 };
    return select(limit, reading, writing, urgent, timeout ? &left : NULL);
}

int epoll_create1(int flags) { return remember(LIBRARY(repoll_create(flags))); }
int epoll_ctl(int set, int operation, int fd, struct epoll_event *event) { return EITHER(epoll_ctl, set, operation, fd, event); }
int epoll_wait(int set, struct epoll_event *events, int most, int timeout) { return EITHER(epoll_wait, set, events, most, timeout); }

int epoll_pwait(int set, struct epoll_event *events, int most, int timeout, const sigset_t *)
{
    return epoll_wait(set, events, most, timeout);
}

int epoll_pwait2(int set, struct epoll_event *events, int most, const struct timespec *timeout, const sigset_t *)
{
    return epoll_wait(set, events, most, milliseconds(timeout));
}

/* Byte streams over RDMA and shared memory, with the names and constants of librdmacm's rsockets.
 *
 * Each call takes the arguments of the socket call whose name follows its `r`. On failure it
 * returns -1 and sets errno. On success it leaves errno alone. None raises SIGPIPE.
 *
 * Build with `pkg-config --cflags --libs rsocket`. The manual is docs/c-api.md.
 */
#ifndef LIBRSOCKET_H
#define LIBRSOCKET_H

#include <errno.h>
#include <poll.h>
#include <sys/epoll.h>
#include <sys/mman.h>
#include <sys/select.h>
#include <sys/socket.h>
#include <sys/types.h>
#include <sys/uio.h>

/* The guard of <rdma/rsocket.h>, which has the same constants. A file that needs both
 * includes that one first. */
#ifndef RSOCKET_H
#define RSOCKET_H

/* The level of the options below, which are set before a socket connects or accepts. */
#define SOL_RDMA 0x10000

enum {
    RDMA_SQSIZE = 0,    /* int: the length of a NIC's send queue */
    RDMA_RQSIZE = 1,    /* int: the length of the receive queue, in messages */
    RDMA_INLINE = 2,    /* int: the longest write that a NIC takes inside its request */
    RDMA_IOMAPSIZE = 3, /* int: how many regions the peer may map */
    RDMA_ROUTE = 4      /* struct ibv_path_data[]: the route through the fabric */
};
#endif

#ifdef __cplusplus
extern "C" {
#endif

/* AF_INET or AF_INET6, and SOCK_STREAM. The number is for these calls only, and for rclose. */
int rsocket(int domain, int type, int protocol);
int rbind(int fd, const struct sockaddr *address, socklen_t length);
int rlisten(int fd, int backlog);
int raccept(int fd, struct sockaddr *address, socklen_t *length);
int rconnect(int fd, const struct sockaddr *address, socklen_t length);
int rshutdown(int fd, int how);
int rclose(int fd);

int rgetsockname(int fd, struct sockaddr *address, socklen_t *length);
int rgetpeername(int fd, struct sockaddr *address, socklen_t *length);
int rgetsockopt(int fd, int level, int name, void *value, socklen_t *length);
int rsetsockopt(int fd, int level, int name, const void *value, socklen_t length);
/* F_GETFL, F_SETFL, F_GETFD and F_SETFD. */
int rfcntl(int fd, int command, ...);

ssize_t rsend(int fd, const void *bytes, size_t count, int flags);
ssize_t rsendto(int fd, const void *bytes, size_t count, int flags,
                const struct sockaddr *address, socklen_t length);
ssize_t rsendmsg(int fd, const struct msghdr *message, int flags);
ssize_t rwrite(int fd, const void *bytes, size_t count);
ssize_t rwritev(int fd, const struct iovec *parts, int count);

ssize_t rrecv(int fd, void *bytes, size_t count, int flags);
ssize_t rrecvfrom(int fd, void *bytes, size_t count, int flags, struct sockaddr *address,
                  socklen_t *length);
ssize_t rrecvmsg(int fd, struct msghdr *message, int flags);
ssize_t rread(int fd, void *bytes, size_t count);
ssize_t rreadv(int fd, const struct iovec *parts, int count);

/* These wait for rsockets and ordinary descriptors together. */
int rpoll(struct pollfd *entries, nfds_t count, int milliseconds);
int rselect(int limit, fd_set *reading, fd_set *writing, fd_set *urgent, struct timeval *timeout);
/* Its flags are those of epoll_create1. Close the set with rclose. */
int repoll_create(int flags);
int repoll_ctl(int set, int operation, int fd, struct epoll_event *event);
int repoll_wait(int set, struct epoll_event *events, int most, int milliseconds);

/* With PROT_WRITE, lets the peer write `memory` at the offsets from `offset` on, or from its address
 * if that is -1. Returns the first offset. The memory must stay valid until riounmap or rclose. */
off_t riomap(int fd, void *memory, size_t count, int protection, int flags, off_t offset);
int riounmap(int fd, void *memory, size_t count);
/* Writes to the peer's mapped memory. Returns how many bytes went, or (size_t)-1. */
size_t riowrite(int fd, const void *bytes, size_t count, off_t offset, int flags);

#ifdef __cplusplus
}
#endif

#endif

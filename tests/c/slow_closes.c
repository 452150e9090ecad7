/* A peer has left, in the link that carries its doorbell, a socket whose last close lingers. */
#include "connection.h"
#include "transcript.h"
#include "relatives.h"

enum { AN_HOUR = 3600, TOP_NUMBERS = 32 };

/* The socket's peer never reads, and stays open in any new program. */
static int lingering_socket(void)
{
    static char bytes[1 << 16];
    struct sockaddr_in address;
    int listener = open_listener(&address), near = dial(&address);
    REQUIRE(accept(listener, NULL, NULL) >= 0 && close(listener) == 0);
    /* Sending it to another process first keeps it on TCP. */
    int channel[2];
    REQUIRE(socketpair(AF_UNIX, SOCK_STREAM, 0, channel) == 0);
    send_descriptor(channel[0], near);
    REQUIRE(close(channel[0]) == 0 && close(channel[1]) == 0);
    while (send(near, bytes, sizeof bytes, MSG_DONTWAIT) > 0)
        ;
    REQUIRE(setsockopt(near, SOL_SOCKET, SO_LINGER, &(struct linger){ 1, AN_HOUR }, sizeof(struct linger)) == 0);
    return near;
}

/* Both ends of the pair's link are in this process, at the top of its range. TCP and a NIC have none. */
static void send_on_each_link(void)
{
    int top = getdtablesize() < 1 << 16 ? getdtablesize() : 1 << 16, links[TOP_NUMBERS], count = 0;
    for (int fd = top - TOP_NUMBERS; fd < top; fd++) {
        int family = 0;
        if (getsockopt(fd, SOL_SOCKET, SO_DOMAIN, &family, &(socklen_t){ sizeof family }) == 0 && family == AF_UNIX)
            links[count++] = fd;
    }
    REQUIRE(count == (is_preloaded() && !nic_address() ? 2 : 0));
    while (count-- > 0) {
        int socket = lingering_socket();
        send_descriptor(links[count], socket);
        REQUIRE(close(socket) == 0);
    }
}

static void before_exec(void)
{
    send_on_each_link();
    execlp("echo", "echo", "the new program runs", NULL);
    REQUIRE(false);
}

static pthread_mutex_t allocator = PTHREAD_MUTEX_INITIALIZER;

/* As with jemalloc, the fork handler holds a lock that a thread's start needs. */
void *calloc(size_t count, size_t size)
{
    extern void *__libc_calloc(size_t, size_t);
    pthread_mutex_lock(&allocator);
    pthread_mutex_unlock(&allocator);
    return __libc_calloc(count, size);
}

static void lock_allocator(void)
{
    pthread_mutex_lock(&allocator);
}

static void unlock_allocator(void)
{
    pthread_mutex_unlock(&allocator);
}

static void before_fork(void)
{
    REQUIRE(pthread_atfork(lock_allocator, unlock_allocator, unlock_allocator) == 0);
    send_on_each_link();
    pid_t child = fork();
    if (child == 0) {
        execlp("true", "true", NULL);
        _exit(1);
    }
    join(child);
    prove_ring_after_fork();
}

const struct scenario scenarios[] = {
    { SCENARIO(before_exec), .test = "a_peers_lingering_socket_does_not_hold_up_exec" },
    { SCENARIO(before_fork), .test = "a_peers_lingering_socket_does_not_hold_up_fork" },
    { 0 },
};

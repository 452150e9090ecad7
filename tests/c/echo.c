/* An echo server that waits in one of five ways, and can put itself in a seccomp sandbox.
 *
 *   echo threads|forks|poll|epoll|edge ADDRESS [WHEN HOW CALL...]
 *
 * WHEN is a count of bytes echoed, "start", or "exec" for a filter that it inherits. HOW is "prctl"
 * or "seccomp" for a filter that gives EPERM, or "kill"; with "helper" a child locks itself down and
 * ends, and with "refused" the kernel refuses a filter that kills. A CALL is a number, or
 * NUMBER:FIRST_ARGUMENT.
 * It prints its port, and how each connection ended. */
#define _GNU_SOURCE
#include <errno.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <netdb.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

enum { MOST_CLIENTS = 512, MOST_CALLS = 64, BUFFER = 300 << 10 };

/* Static, so that serving needs no call but those on its sockets. */
static struct client {
    int fd;
    unsigned port;
    size_t length, sent;
    char bytes[BUFFER];
} clients[MOST_CLIENTS];

static int listener;
static char **sandbox;
static size_t echoed;

static long checked(long result, const char *what)
{
    if (result < 0) {
        perror(what);
        exit(1);
    }
    return result;
}

static void enter_sandbox(void)
{
    static struct sock_filter steps[5 * MOST_CALLS + 1];
    struct sock_filter *next = steps;
    const char *how = sandbox[1];
    unsigned denial = strcmp(how, "prctl") && strcmp(how, "seccomp") ? SECCOMP_RET_KILL_PROCESS : SECCOMP_RET_ERRNO | EPERM;
    for (char **call = sandbox + 2, *rest; *call && call < sandbox + 2 + MOST_CALLS; call++) {
        unsigned number = strtoul(*call, &rest, 10);
        *next++ = (struct sock_filter)BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr));
        *next++ = (struct sock_filter)BPF_JUMP(BPF_JMP | BPF_JEQ, number, 0, *rest ? 3 : 1);
        if (*rest) {
            *next++ = (struct sock_filter)BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, args));
            *next++ = (struct sock_filter)BPF_JUMP(BPF_JMP | BPF_JEQ, strtoul(rest + 1, NULL, 10), 0, 1);
        }
        *next++ = (struct sock_filter)BPF_STMT(BPF_RET, denial);
    }
    *next++ = (struct sock_filter)BPF_STMT(BPF_RET, SECCOMP_RET_ALLOW);
    struct sock_fprog filter = { next - steps, steps };
    sandbox = NULL;
    if (strcmp(how, "refused") == 0) {
        checked(syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, ~0u, &filter) < 0 ? 0 : -1, "bad flags");
        return;
    }
    if (strcmp(how, "helper") == 0) {
        if (checked(fork(), "fork")) {
            wait(NULL);
            return;
        }
        setrlimit(RLIMIT_NOFILE, &(struct rlimit){ 0, 0 });
    }
    checked(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0), "no new privileges");
    checked(strcmp(how, "seccomp") == 0 ? syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, 0, &filter)
                                        : prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter),
            "seccomp");
    if (strcmp(how, "helper") == 0)
        _exit(0);
}

static struct client *admit(int flags)
{
    struct sockaddr_in6 from;
    socklen_t length = sizeof from;
    int fd = checked(accept4(listener, (struct sockaddr *)&from, &length, flags), "accept");
    checked(fd < MOST_CLIENTS ? 0 : -1, "too many clients");
    struct client *client = &clients[fd];
    client->fd = fd;
    client->port = ntohs(from.sin6_port);
    client->length = client->sent = 0;
    return client;
}

static bool is_writing(const struct client *client)
{
    return client->sent < client->length;
}

/* Makes one read or write. Returns 1 if it moved bytes, 0 if it would block, and -1 once closed. */
static int step(struct client *client)
{
    /* The sandbox is entered only with bytes unread, which is the harder case. */
    if (sandbox && echoed >= strtoul(sandbox[0], NULL, 10) && recv(client->fd, &(char){ 0 }, 1, MSG_PEEK) > 0)
        enter_sandbox();
    bool writes = is_writing(client);
    ssize_t count = writes ? write(client->fd, client->bytes + client->sent, client->length - client->sent)
                           : read(client->fd, client->bytes, BUFFER);
    if (count < 0 && errno == EAGAIN)
        return 0;
    if (count <= 0) {
        char line[64];
        int fd = client->fd;
        int length = sprintf(line, "%u ended: %s\n", client->port, count ? strerrorname_np(errno) : "EOF");
        client->fd = 0;
        checked(write(STDOUT_FILENO, line, length), "write");
        close(fd);
        return -1;
    }
    if (writes) {
        client->sent += count;
        __atomic_fetch_add(&echoed, count, __ATOMIC_RELAXED);
    } else {
        client->length = count;
        client->sent = 0;
    }
    return 1;
}

static void *serve_one(void *client)
{
    while (step(client) >= 0) {}
    return NULL;
}

static void serve_by_threads(void)
{
    for (pthread_t thread;;) {
        errno = pthread_create(&thread, NULL, serve_one, admit(0));
        checked(-errno, "pthread_create");
        pthread_detach(thread);
    }
}

static void serve_by_forks(void)
{
    for (signal(SIGCHLD, SIG_IGN);;) {
        struct client *client = admit(0);
        if (!checked(fork(), "fork"))
            exit(serve_one(client) != NULL);
        close(client->fd);
    }
}

static void serve_by_poll(void)
{
    for (struct pollfd watched[MOST_CLIENTS] = { { listener, POLLIN, 0 } };;) {
        int count = 1;
        for (struct client *client = clients; client < clients + MOST_CLIENTS; client++)
            if (client->fd)
                watched[count++] = (struct pollfd){ client->fd, is_writing(client) ? POLLOUT : POLLIN, 0 };
        checked(poll(watched, count, -1), "poll");
        if (watched[0].revents)
            admit(SOCK_NONBLOCK);
        for (int index = 1; index < count; index++)
            if (watched[index].revents)
                step(&clients[watched[index].fd]);
    }
}

static void serve_by_epoll(int set, bool is_edge)
{
    struct epoll_event event = { EPOLLIN, { NULL } };
    checked(epoll_ctl(set, EPOLL_CTL_ADD, listener, &event), "epoll_ctl");
    for (;;) {
        /* A stop and a continue interrupt it, even with no handler. */
        checked(TEMP_FAILURE_RETRY(epoll_wait(set, &event, 1, -1)), "epoll_wait");
        struct client *client = event.data.ptr;
        if (!client) {
            client = admit(SOCK_NONBLOCK);
            event = (struct epoll_event){ is_edge ? EPOLLIN | EPOLLOUT | EPOLLET : EPOLLIN, { client } };
            checked(epoll_ctl(set, EPOLL_CTL_ADD, client->fd, &event), "epoll_ctl");
        } else if (client->fd == 0) {
            /* Linux reports a closed socket for as long as a reader of /proc/PID/fd holds it. */
        } else if (is_edge) {
            while (step(client) > 0) {}
        } else if (step(client) >= 0) {
            event.events = is_writing(client) ? EPOLLOUT : EPOLLIN;
            checked(epoll_ctl(set, EPOLL_CTL_MOD, client->fd, &event), "epoll_ctl");
        }
    }
}

int main(int count, char **arguments)
{
    checked(count == 3 || count > 5 ? 0 : -1, "arguments");
    sandbox = count > 3 ? arguments + 3 : NULL;
    if (sandbox && strcmp(sandbox[0], "exec") == 0) {
        enter_sandbox();
        arguments[3] = NULL;
        checked(execv(arguments[0], arguments), "exec");
    }
    if (sandbox && strcmp(sandbox[0], "start") == 0)
        enter_sandbox();
    signal(SIGPIPE, SIG_IGN);

    struct addrinfo *address, hints = { .ai_flags = AI_NUMERICHOST, .ai_socktype = SOCK_STREAM };
    checked(getaddrinfo(arguments[2], "0", &hints, &address), "the address");
    listener = checked(socket(address->ai_family, SOCK_STREAM, 0), "socket");
    setsockopt(listener, IPPROTO_TCP, TCP_NODELAY, &(int){ 1 }, sizeof(int));
    checked(bind(listener, address->ai_addr, address->ai_addrlen), "bind");
    checked(listen(listener, 16), "listen");
    checked(getsockname(listener, address->ai_addr, &address->ai_addrlen), "getsockname");
    bool is_edge = strcmp(arguments[1], "edge") == 0;
    int set = is_edge || strcmp(arguments[1], "epoll") == 0 ? checked(epoll_create1(0), "epoll_create") : -1;
    /* Both families keep the port in the same place. */
    dprintf(STDOUT_FILENO, "port %u\n", ntohs(((struct sockaddr_in *)address->ai_addr)->sin_port));

    if (set >= 0)
        serve_by_epoll(set, is_edge);
    if (strcmp(arguments[1], "poll") == 0)
        serve_by_poll();
    if (strcmp(arguments[1], "forks") == 0)
        serve_by_forks();
    serve_by_threads();
}

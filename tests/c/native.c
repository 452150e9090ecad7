/* Native mode. Each scenario prints what it sees, which must be what it sees on the kernel's TCP. */
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <pthread.h>
#include <semaphore.h>
#include <signal.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/ioctl.h>
#include <sys/sendfile.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "scenario_list.h"
#include "tcp_counts.h"

#define REQUIRE(condition) ((condition) ? (void)0 : fail(__LINE__, #condition))
#define SHOW(call) show(#call, (call))

enum { TIMEOUT = 30000, QUIET = 50, ALL_EVENTS = POLLIN | POLLOUT | POLLRDHUP, LARGE = 3 << 20 };

static struct sockaddr_in address;
static int listener, client, server;
static char sent[LARGE], received[LARGE];
static bool is_native;

static void fail(int line, const char *condition)
{
    fprintf(stderr, "line %d: %s does not hold (errno: %s)\n", line, condition, strerror(errno));
    _exit(1);
}

static void show(const char *call, long result)
{
    printf("%s: %ld %s\n", call, result, result < 0 ? strerrorname_np(errno) : "");
}

static int option(int socket, int name)
{
    int value = -1;
    socklen_t length = sizeof value;
    REQUIRE(getsockopt(socket, SOL_SOCKET, name, &value, &length) == 0);
    return value;
}

static int events_within(int socket, int wanted, int limit)
{
    struct pollfd entry = { socket, wanted, 0 };
    REQUIRE(poll(&entry, 1, limit) >= 0);
    return entry.revents;
}

/* Waits for one of `awaited`, and returns every event. */
static int events(int socket, int awaited)
{
    REQUIRE(events_within(socket, awaited, TIMEOUT));
    return events_within(socket, ALL_EVENTS, 0);
}

static int next_event(int set, int limit)
{
    struct epoll_event event = { 0 };
    int count = epoll_wait(set, &event, 1, limit);
    REQUIRE(count >= 0);
    return count > 0 ? event.events : 0;
}

static int set_of(int socket, int wanted)
{
    int set = epoll_create1(0);
    REQUIRE(epoll_ctl(set, EPOLL_CTL_ADD, socket, &(struct epoll_event){ .events = wanted }) == 0);
    return set;
}

static void open_listener(void)
{
    socklen_t length = sizeof address;
    address.sin_port = 0;
    listener = socket(AF_INET, SOCK_STREAM, 0);
    REQUIRE(bind(listener, &address, length) == 0 && listen(listener, 4) == 0);
    REQUIRE(getsockname(listener, &address, &length) == 0 && address.sin_port != 0);
}

static int dial(void)
{
    int dialled = socket(AF_INET, SOCK_STREAM, 0);
    REQUIRE(connect(dialled, &address, sizeof address) == 0);
    return dialled;
}

static void pass(int from, int to, int length)
{
    REQUIRE(write(from, sent, length) == length && recv(to, received, length, MSG_WAITALL) == length);
    REQUIRE(memcmp(sent, received, length) == 0);
}

/* One thread connects and sends before it accepts. In native mode the kernel's socket gets no byte. */
static void connect_pair(void)
{
    client = dial();
    REQUIRE(write(client, "early", 5) == 5 && (server = accept(listener, NULL, NULL)) >= 0);
    REQUIRE(recv(server, received, 5, MSG_WAITALL) == 5 && memcmp(received, "early", 5) == 0);
    REQUIRE(tcp_counts(server).received == (is_native ? 0 : 5));
    puts("lane proved: native");
}

static void reap(pid_t child)
{
    int status;
    REQUIRE(waitpid(child, &status, 0) == child && status == 0);
}

static void addresses(void)
{
    struct sockaddr_in own, seen;
    socklen_t length = sizeof own, short_length = 4;
    int fresh = socket(AF_INET, SOCK_STREAM, 0);
    printf("descriptors: %d %d %d %d\n", listener, client, server, fresh);
    REQUIRE(getsockname(client, &own, &length) == 0 && getpeername(server, &seen, &length) == 0);
    REQUIRE(own.sin_port != 0 && memcmp(&own, &seen, length) == 0);
    REQUIRE(getpeername(client, &seen, &length) == 0 && memcmp(&address, &seen, length) == 0);
    REQUIRE(getsockname(server, &seen, &length) == 0 && memcmp(&address, &seen, length) == 0);
    REQUIRE(getsockname(client, &own, &short_length) == 0 && short_length == sizeof own);
    SHOW(option(listener, SO_ACCEPTCONN));
    SHOW(option(server, SO_ACCEPTCONN));
    SHOW(events(fresh, ALL_EVENTS));
    SHOW(getpeername(fresh, &seen, &length));
    SHOW(read(fresh, received, 1));
    SHOW(send(fresh, sent, 1, MSG_NOSIGNAL));
    SHOW(accept(fresh, NULL, NULL));
    SHOW(shutdown(server, 7));
    SHOW(bind(fresh, &address, 3));
    SHOW(bind(fresh, &address, length));
    SHOW(bind(listener, &address, length));
    SHOW(listen(client, 1));
    SHOW(connect(client, &address, length));
    SHOW(connect(listener, &address, length));
    SHOW(read(listener, received, 1));
}

static void dual_stack(void)
{
    struct sockaddr_in6 any = { .sin6_family = AF_INET6 }, peer;
    socklen_t length = sizeof any;
    listener = socket(AF_INET6, SOCK_STREAM, 0);
    REQUIRE(listen(listener, 1) == 0 && getsockname(listener, &any, &length) == 0);
    address.sin_port = any.sin6_port;
    connect_pair();
    REQUIRE(getpeername(server, &peer, &length) == 0 && length == sizeof peer);
    REQUIRE(IN6_IS_ADDR_V4MAPPED(&peer.sin6_addr) && peer.sin6_addr.s6_addr32[3] == address.sin_addr.s_addr);
}

static void connect_without_blocking(void)
{
    for (int round = 0; round < 2; round++) {
        int caller = socket(AF_INET, SOCK_STREAM | SOCK_NONBLOCK, 0);
        int set = set_of(caller, EPOLLIN | EPOLLOUT | EPOLLET), callers = set_of(listener, EPOLLIN);
        SHOW(next_event(set, 0));
        SHOW(connect(caller, &address, sizeof address));
        SHOW(next_event(set, TIMEOUT));
        SHOW(option(caller, SO_ERROR));
        SHOW(option(caller, SO_ERROR));
        if (round == 1)
            break;
        SHOW(read(caller, received, 1));
        SHOW(next_event(callers, TIMEOUT));
        REQUIRE((server = accept4(listener, NULL, NULL, SOCK_NONBLOCK)) >= 0);
        SHOW(fcntl(server, F_GETFL) & O_NONBLOCK);
        SHOW(next_event(callers, 0));
        SHOW(next_event(set, QUIET));
        REQUIRE(write(server, sent, 9) == 9);
        SHOW(next_event(set, TIMEOUT));
        SHOW(next_event(set, QUIET));
        SHOW(shutdown(listener, SHUT_RDWR));
    }
    SHOW(connect(socket(AF_INET, SOCK_STREAM, 0), &address, sizeof address));
}

static void *send_large(void *unused)
{
    REQUIRE(write(client, sent, LARGE) == LARGE && shutdown(client, SHUT_WR) == 0);
    return unused;
}

static void stream_and_half_close(void)
{
    pthread_t writer;
    int queued, total = 0;
    FILE *file = tmpfile();
    for (int length = 1; length < 40000; length = length * 3 + 1)
        pass(server, client, length);
    REQUIRE(write(client, sent, 100) == 100 && recv(server, received, 100, MSG_PEEK | MSG_WAITALL) == 100);
    REQUIRE(read(server, received, 40) == 40 && ioctl(server, FIONREAD, &queued) == 0 && queued == 60);
    SHOW(read(server, received, 1000));
    SHOW(write(client, NULL, 0));
    REQUIRE(write(fileno(file), sent, 9000) == 9000);
    SHOW(sendfile(client, fileno(file), &(off_t){ 1000 }, 20000));
    REQUIRE(recv(server, received, 8000, MSG_WAITALL) == 8000 && memcmp(received, sent + 1000, 8000) == 0);
    REQUIRE(pthread_create(&writer, NULL, send_large, NULL) == 0);
    for (int length; (length = read(server, received + total, total % 70001 + 1)) != 0; total += length)
        REQUIRE(length > 0);
    REQUIRE(pthread_join(writer, NULL) == 0 && total == LARGE && memcmp(sent, received, LARGE) == 0);
    SHOW(events(server, POLLRDHUP));
    SHOW(send(client, sent, 1, MSG_NOSIGNAL));
    pass(server, client, 20000);
    REQUIRE(write(server, "last", 4) == 4 && close(server) == 0);
    SHOW(events(client, POLLRDHUP));
    SHOW(read(client, received, 100));
    SHOW(read(client, received, 100));
}

static void fill_and_drain(void)
{
    int set = set_of(client, EPOLLOUT | EPOLLET);
    long total = 0;
    SHOW(next_event(set, 0));
    do
        for (long length; (length = send(client, sent, 5000, MSG_DONTWAIT)) > 0;)
            total += length;
    while (next_event(set, 20 * QUIET));
    SHOW(send(client, sent, 0, MSG_DONTWAIT));
    SHOW(events_within(client, POLLOUT, 0));
    for (long length; total > 0; total -= length)
        REQUIRE((length = read(server, received, LARGE)) > 0);
    SHOW(next_event(set, TIMEOUT));
}

static void note_signal(int number)
{
    REQUIRE(write(1, number == SIGPIPE ? "SIGPIPE\n" : "SIGALRM\n", 8) == 8);
}

static void endings(void)
{
    signal(SIGPIPE, note_signal);
    REQUIRE(write(client, sent, 9) == 9 && events(server, POLLIN) && close(server) == 0);
    SHOW(events(client, POLLERR));
    SHOW(read(client, received, 1));
    SHOW(read(client, received, 1));
    SHOW(write(client, sent, 1));
    pid_t child = fork();
    if (child == 0)
        _exit(write(dial(), sent, 20000) != 20000);
    reap(child);
    REQUIRE((server = accept(listener, NULL, NULL)) >= 0);
    SHOW(recv(server, received, 30000, MSG_WAITALL));
    SHOW(read(server, received, 1));
}

static void *shut_down_soon(void *socket)
{
    usleep(QUIET * 1000);
    REQUIRE(shutdown(*(int *)socket, SHUT_RDWR) == 0);
    return NULL;
}

static void interruptions(void)
{
    pthread_t other;
    REQUIRE(sigaction(SIGALRM, &(struct sigaction){ .sa_handler = note_signal }, NULL) == 0);
    ualarm(10 * QUIET * 1000, 0);
    SHOW(read(server, received, 1));
    ualarm(10 * QUIET * 1000, 0);
    SHOW(accept(listener, NULL, NULL));
    REQUIRE(pthread_create(&other, NULL, shut_down_soon, &server) == 0);
    SHOW(read(server, received, 1));
    SHOW(read(client, received, 1));
    REQUIRE(pthread_join(other, NULL) == 0 && pthread_create(&other, NULL, shut_down_soon, &listener) == 0);
    SHOW(accept(listener, NULL, NULL));
    REQUIRE(pthread_join(other, NULL) == 0);
    open_listener();
    REQUIRE(setsockopt(listener, SOL_SOCKET, SO_RCVTIMEO, &(struct timeval){ 1, 0 }, sizeof(struct timeval)) == 0);
    SHOW(accept(listener, NULL, NULL));
    client = dial();
    REQUIRE(events(listener, POLLIN));
    SHOW(read(accept(listener, NULL, NULL), received, 1));
}

/* A child that ignores the sockets changes nothing, and a worker gets a listener that its parent never uses. */
static void forks(void)
{
    pid_t child = fork();
    if (child == 0) {
        REQUIRE(!is_native || (read(server, received, 1) == -1 && errno == ECONNABORTED));
        exit(close(client));
    }
    reap(child);
    pass(client, server, 5000);
    connect_pair();
    open_listener();
    int set = set_of(listener, EPOLLIN);
    if ((child = fork()) == 0) {
        REQUIRE(next_event(set, TIMEOUT) == EPOLLIN);
        exit(write(accept(listener, NULL, NULL), "worker", 6) != 6);
    }
    /* A call that comes while the port changes hands is refused or reset. */
    for (int tries = 0;; tries++) {
        client = socket(AF_INET, SOCK_STREAM, 0);
        if (connect(client, &address, sizeof address) == 0 && read(client, received, 6) == 6)
            break;
        REQUIRE(is_native && tries < TIMEOUT / QUIET && close(client) == 0 && usleep(QUIET * 1000) == 0);
    }
    reap(child);
}

/* TCP's kernel closes for it. On a NIC nothing shows that the stream is whole, so it must not look so. */
static void killed_peer(void)
{
    pid_t child = fork();
    if (child == 0) {
        REQUIRE(write(dial(), sent, 9) == 9);
        pause();
    }
    REQUIRE((server = accept(listener, NULL, NULL)) >= 0 && recv(server, received, 9, MSG_WAITALL) == 9);
    REQUIRE(kill(child, SIGKILL) == 0);
    bool is_on_nic = is_native && strcmp(getenv("RSOCKET_PROVIDERS"), "shm") != 0;
    REQUIRE(is_on_nic ? read(server, received, 1) == -1 && errno == ECONNRESET : read(server, received, 1) == 0);
}

/* The child cannot serve it in native mode, so the client must not be told that it has had everything. */
static void child_serves(void)
{
    for (int parent_waits = 0; parent_waits < 2; parent_waits++) {
        pid_t child = fork();
        if (child == 0)
            _exit((write(server, sent, 9) == 9) == is_native);
        if (parent_waits)
            reap(child);
        REQUIRE(close(server) == 0);
        int length = recv(client, received, 10, MSG_WAITALL);
        REQUIRE(is_native ? length == -1 && errno == ECONNRESET : length == 9);
        connect_pair();
    }
    pid_t child = fork();
    if (child == 0)
        _exit(0);
    reap(child);
    REQUIRE(close(server) == 0);
    SHOW(read(client, received, 1));
}

/* The kernel keeps the registration, since the socket has another descriptor. */
static void close_while_registered(void)
{
    int set = set_of(server, EPOLLIN), copy = dup(server);
    REQUIRE(close(server) == 0);
    SHOW(next_event(set, QUIET));
    pass(client, copy, 100);
}

static void callers_beyond_the_backlog(void)
{
    int callers[16];
    REQUIRE(listen(listener, 0) == 0);
    for (int index = 0; index < 16; index++) {
        callers[index] = socket(AF_INET, SOCK_STREAM | SOCK_NONBLOCK, 0);
        REQUIRE(connect(callers[index], &address, sizeof address) == -1 && errno == EINPROGRESS);
    }
    usleep(4 * QUIET * 1000);
    REQUIRE(listen(listener, 16) == 0);
    for (int index = 0; index < 16; index++)
        REQUIRE(events(callers[index], POLLOUT) == POLLOUT);
}

static void *write_for_ever(void *unused)
{
    for (;;)
        REQUIRE(write(client, sent, 64) == 64);
    return unused;
}

static void *accept_for_ever(void *unused)
{
    for (;;)
        REQUIRE(accept(listener, NULL, NULL) >= 0);
    return unused;
}

static void exit_beside_busy_threads(void)
{
    for (int round = 0; round < 8; round++) {
        pthread_t thread;
        pid_t child = fork();
        if (child == 0) {
            client = dial();
            open_listener();
            REQUIRE(pthread_create(&thread, NULL, write_for_ever, NULL) == 0);
            REQUIRE(pthread_create(&thread, NULL, accept_for_ever, NULL) == 0);
            usleep(QUIET * 1000);
            exit(0);
        }
        REQUIRE((server = accept(listener, NULL, NULL)) >= 0);
        while (read(server, received, LARGE) > 0) {}
        reap(child);
        REQUIRE(close(server) == 0);
    }
}

/* The library's thread opens descriptors for each caller, at the lowest free fd. */
static void take_free_fds_while_callers_come(void)
{
    REQUIRE(listen(listener, 100) == 0);
    pid_t child = fork();
    if (child == 0) {
        for (int call = 0; call < 20; call++)
            dial();
        _exit(0);
    }
    int status, number = server + 1;
    while (waitpid(child, &status, WNOHANG) == 0)
        REQUIRE(dup2(1, number) == number && fcntl(number, F_GETFD) == 0 && close(number) == 0);
    REQUIRE(status == 0);
}

static sem_t program_lock;

static void take_lock(void)
{
    sem_wait(&program_lock);
}

static void drop_lock(void)
{
    sem_post(&program_lock);
}

static void close_in_child(void)
{
    close(client);
    close(listener);
}

static void *duplicate_under_lock(void *unused)
{
    usleep(2 * QUIET * 1000);
    REQUIRE(dup2(1, 100) == 100);
    drop_lock();
    return unused;
}

/* The fork waits for a thread that calls dup2, and the child's handler closes what it inherited. */
static void fork_handlers(void)
{
    pthread_t thread;
    REQUIRE(pthread_atfork(take_lock, drop_lock, close_in_child) == 0);
    REQUIRE(sem_init(&program_lock, 0, 0) == 0 && pthread_create(&thread, NULL, duplicate_under_lock, NULL) == 0);
    pid_t child = fork();
    if (child == 0)
        _exit(0);
    reap(child);
    pass(client, server, 5000);
    pass(server, client, 5000);
}

const struct scenario scenarios[] = {
    { SCENARIO(addresses), .test = "addresses_descriptors_and_mistakes" },
    { SCENARIO(dual_stack), .test = "a_dual_stack_listener_takes_an_ipv4_caller" },
    { SCENARIO(connect_without_blocking), .test = "a_connect_that_does_not_block_is_accepted_or_refused", .nic_sample = true },
    { SCENARIO(stream_and_half_close), .test = "a_stream_wraps_the_ring_and_half_closes", .nic_sample = true },
    { SCENARIO(fill_and_drain), .test = "a_full_socket_gives_an_edge_when_it_drains" },
    { SCENARIO(endings), .test = "unread_bytes_reset_and_an_exit_ends_cleanly", .nic_sample = true },
    { SCENARIO(interruptions), .test = "signals_shutdowns_and_time_outs_end_waits" },
    { SCENARIO(forks), .test = "a_child_disturbs_no_connection_and_can_take_a_listener", .nic_sample = true },
    { SCENARIO(killed_peer), .test = "a_killed_peer_gives_end_of_file_only_on_one_host" },
    { SCENARIO(child_serves), .test = "a_connection_left_to_a_child_never_ends_cleanly" },
    { SCENARIO(close_while_registered), .test = "a_registration_that_outlives_its_fd_reports_no_hang_up" },
    { SCENARIO(callers_beyond_the_backlog), .test = "callers_beyond_the_backlog_wait" },
    { SCENARIO(exit_beside_busy_threads), .test = "an_exit_does_not_fail_other_threads" },
    { SCENARIO(take_free_fds_while_callers_come), .test = "dup2_onto_a_free_fd_is_safe_from_the_service_thread" },
    { SCENARIO(fork_handlers), .test = "the_programs_fork_handlers_neither_hang_nor_end_its_connections" },
    { 0 },
};

int main(int count, char **arguments)
{
    const struct scenario *scenario = count >= 2 ? find_scenario(arguments[1]) : NULL;
    address.sin_family = AF_INET;
    REQUIRE(scenario && count == 3 && inet_pton(AF_INET, arguments[2], &address.sin_addr) == 1);
    is_native = getenv("RSOCKET_MODE") != NULL;
    for (int index = 0; index < LARGE; index++)
        sent[index] = (char)(index % 251 + index / 65521);
    setvbuf(stdout, NULL, _IOLBF, 0);
    open_listener();
    connect_pair();
    scenario->run();
    return 0;
}

/* Scenarios that Rust cannot express soundly. They follow the rules of src/bin/scenario. */
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <errno.h>
#include <linux/tcp.h>
#include <poll.h>
#include <pthread.h>
#include <setjmp.h>
#include <signal.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/socket.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <unistd.h>

#define REQUIRE(condition) ((condition) ? (void)0 : fail(__LINE__, #condition))

enum { WARM_UP_ROUND_TRIPS = 200, PROOF_ROUND_TRIPS = 50, SETTLE_MICROSECONDS = 50000 };
enum wait_call { IN_RECV, IN_POLL, IN_EPOLL, WAIT_CALLS };

static int client, server, epoll_set;

static void fail(int line, const char *condition)
{
    fprintf(stderr, "line %d: %s does not hold (errno: %s)\n", line, condition, strerror(errno));
    _exit(1);
}

static void connect_pair(void)
{
    struct sockaddr_in address = { .sin_family = AF_INET, .sin_addr = { htonl(INADDR_LOOPBACK) } };
    socklen_t length = sizeof address;
    int listener = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
    REQUIRE(bind(listener, &address, length) == 0 && listen(listener, 1) == 0);
    REQUIRE(getsockname(listener, &address, &length) == 0);
    client = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
    REQUIRE(connect(client, &address, length) == 0);
    REQUIRE((server = accept4(listener, NULL, NULL, SOCK_CLOEXEC)) >= 0);
    epoll_set = epoll_create1(EPOLL_CLOEXEC);
    struct epoll_event interest = { .events = EPOLLIN };
    REQUIRE(epoll_ctl(epoll_set, EPOLL_CTL_ADD, server, &interest) == 0);
    /* A socket leaves TCP only once the library has seen how the program waits for it. */
    REQUIRE(epoll_wait(epoll_set, &interest, 1, 0) == 0);
}

static void pass_byte(int from, int to, char sent)
{
    char received;
    REQUIRE(write(from, &sent, 1) == 1 && read(to, &received, 1) == 1 && received == sent);
}

/* Returns how many bytes the client has exchanged over TCP by the end. */
static unsigned long long round_trips(int count)
{
    for (int trip = 0; trip < count; trip++) {
        pass_byte(client, server, (char)trip);
        pass_byte(server, client, (char)~trip);
    }
    struct tcp_info info;
    socklen_t length = sizeof info;
    REQUIRE(getsockopt(client, IPPROTO_TCP, TCP_INFO, &info, &length) == 0);
    return info.tcpi_bytes_sent - info.tcpi_bytes_retrans + info.tcpi_bytes_received;
}

static void prove_ring(void)
{
    const char *libraries = getenv("LD_PRELOAD");
    bool preloaded = libraries && strstr(libraries, "librsocket_preload.so");
    unsigned long long before = round_trips(WARM_UP_ROUND_TRIPS);
    REQUIRE(round_trips(PROOF_ROUND_TRIPS) - before == (preloaded ? 0 : 2 * PROOF_ROUND_TRIPS));
    puts("lane proved: Ring");
}

/* No input ever comes, so only cancellation or a jump leaves this. */
static void wait_for_input(enum wait_call call)
{
    char byte;
    struct pollfd entry = { .fd = server, .events = POLLIN };
    struct epoll_event event;
    if (call == IN_RECV)
        recv(server, &byte, 1, 0);
    else if (call == IN_POLL)
        poll(&entry, 1, -1);
    else
        epoll_wait(epoll_set, &event, 1, -1);
    fail(__LINE__, "the wait lasts");
}

static void report_cleanup(void *call)
{
    printf("cleaned up after wait %d\n", *(enum wait_call *)call);
}

static void *cancellable_wait(void *call)
{
    pthread_cleanup_push(report_cleanup, call);
    wait_for_input(*(enum wait_call *)call);
    pthread_cleanup_pop(0);
    return NULL;
}

static void cancel_waits(void)
{
    for (enum wait_call call = 0; call < WAIT_CALLS; call++) {
        /* Once while the thread starts or spins, and once while it sleeps. */
        for (int settled = 0; settled < 2; settled++) {
            pthread_t thread;
            void *result;
            REQUIRE(pthread_create(&thread, NULL, cancellable_wait, &call) == 0);
            usleep(settled * SETTLE_MICROSECONDS);
            REQUIRE(pthread_cancel(thread) == 0 && pthread_join(thread, &result) == 0);
            REQUIRE(result == PTHREAD_CANCELED);
            prove_ring();
        }
    }
}

static sigjmp_buf escape;

static void jump_out(int signal)
{
    siglongjmp(escape, signal);
}

static void jump_out_of_waits(void)
{
    struct itimerval timer = { .it_value = { .tv_usec = SETTLE_MICROSECONDS } };
    signal(SIGALRM, jump_out);
    for (volatile enum wait_call call = 0; call < WAIT_CALLS; call++) {
        if (sigsetjmp(escape, true) == 0) {
            REQUIRE(setitimer(ITIMER_REAL, &timer, NULL) == 0);
            wait_for_input(call);
        }
        prove_ring();
    }
}

/* The child shares this process's memory, but not its descriptor table. */
static void close_in_vfork_child(void)
{
    int status;
    char unread;
    REQUIRE(write(client, "u", 1) == 1);
    pid_t child = vfork();
    if (child == 0) {
        close(server);
        dup2(STDOUT_FILENO, client);
        close_range(3, ~0U, 0);
        execl("/bin/sh", "sh", "-c", "exit 5", (char *)NULL);
        _exit(127);
    }
    REQUIRE(waitpid(child, &status, 0) == child && WEXITSTATUS(status) == 5);
    REQUIRE(read(server, &unread, 1) == 1 && unread == 'u');
    prove_ring();
}

int main(int count, char **arguments)
{
    REQUIRE(count == 2);
    connect_pair();
    prove_ring();
    if (strcmp(arguments[1], "cancel") == 0)
        cancel_waits();
    else if (strcmp(arguments[1], "longjmp") == 0)
        jump_out_of_waits();
    else if (strcmp(arguments[1], "vfork") == 0)
        close_in_vfork_child();
    else
        fail(__LINE__, "the scenario is cancel, longjmp or vfork");
    return 0;
}

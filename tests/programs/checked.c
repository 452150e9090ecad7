/* A small program to run under a debugging tool: `checked [overflow | sleeper | child | waits]`. */
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <assert.h>
#include <poll.h>
#include <pthread.h>
#include <semaphore.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

enum { ROUND_TRIPS = 1000, WAIT_SECONDS = 100 };

static int client, server;

static void *converse(void *unused)
{
    for (int trip = 0; trip < ROUND_TRIPS; trip++) {
        int echo = -1;
        assert(write(client, &trip, sizeof trip) == sizeof trip && read(server, &echo, sizeof echo) == sizeof echo);
        assert(write(server, &echo, sizeof echo) == sizeof echo && read(client, &echo, sizeof echo) == sizeof echo);
        assert(echo == trip);
    }
    return unused;
}

/* This thread is still asleep at exit, with its only pointers to these blocks in registers. */
static void *hold_blocks(void *started)
{
    void *(*volatile allocate)(size_t) = malloc;
    void *a = allocate(8), *b = allocate(8), *c = allocate(8), *d = allocate(8), *e = allocate(8), *f = allocate(8);
    char byte;
    sem_post(started);
    assert(read(server, &byte, 1) < 0);
    printf("%p %p %p %p %p %p\n", a, b, c, d, e, f);
    return NULL;
}

static void report(const char *call, int result, time_t start)
{
    /* The sped-up clock is read in whole seconds. */
    printf("%s => %d, %s\n", call, result, time(NULL) - start >= WAIT_SECONDS - 1 ? "in full" : "early");
}

/* Each would outlast the test if its time-out were not scaled. */
static void wait_in_each_way(void)
{
    struct epoll_event event = { .events = EPOLLIN };
    fd_set readable;
    int set = epoll_create1(0);
    assert(epoll_ctl(set, EPOLL_CTL_ADD, server, &event) == 0);
    FD_ZERO(&readable);
    FD_SET(server, &readable);
    time_t start = time(NULL);
    printf("the year is %d\n", 1900 + gmtime(&start)->tm_year);
    report("poll", poll(&(struct pollfd){ server, POLLIN, 0 }, 1, WAIT_SECONDS * 1000), start);
    start = time(NULL);
    report("select", select(server + 1, &readable, NULL, NULL, &(struct timeval){ WAIT_SECONDS, 0 }), start);
    start = time(NULL);
    report("epoll_wait", epoll_wait(set, &event, 1, WAIT_SECONDS * 1000), start);
}

static void run_a_child(char *program)
{
    int status;
    fflush(stdout);
    if (fork() == 0)
        _exit(execl(program, program, (char *)NULL));
    assert(wait(&status) > 0);
    printf("the child's status is %d\n", status);
}

int main(int count, char **words)
{
    const char *task = count > 1 ? words[1] : "";
    struct sockaddr_in address = { .sin_family = AF_INET, .sin_addr = { htonl(INADDR_LOOPBACK) } };
    socklen_t length = sizeof address;
    pthread_t thread;
    int listener = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
    assert(bind(listener, &address, length) == 0 && listen(listener, 1) == 0 && getsockname(listener, &address, &length) == 0);
    client = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
    assert(connect(client, &address, length) == 0 && (server = accept4(listener, NULL, NULL, SOCK_CLOEXEC)) >= 0);
    converse(NULL);
    assert(pthread_create(&thread, NULL, converse, NULL) == 0 && pthread_join(thread, NULL) == 0);
    puts("conversed");

    if (strcmp(task, "overflow") == 0) {
        char *volatile block = malloc(4);
        assert(write(client, "12345678", 8) == 8 && read(server, block, 8) == 8);
        free(block);
    } else if (strcmp(task, "sleeper") == 0) {
        static sem_t started;
        assert(sem_init(&started, 0, 0) == 0 && pthread_create(&thread, NULL, hold_blocks, &started) == 0);
        assert(sem_wait(&started) == 0 && usleep(100000) == 0);
    } else if (strcmp(task, "child") == 0) {
        run_a_child(words[0]);
    } else if (strcmp(task, "waits") == 0) {
        wait_in_each_way();
    }
    return 0;
}

/* Work for tests/hostile to run under seccomp filters. */
#include "connection.h"
#include "transcript.h"

#include <fcntl.h>
#include <spawn.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/sendfile.h>

static void read_by_a_stream(void)
{
    char line[16];
    deliver("unread\n");
    REQUIRE(fgets(line, sizeof line, fdopen(server, "r")) && strcmp(line, "unread\n") == 0);
}

static void ignore(int signal)
{
    (void)signal;
}

static void serve(void)
{
    struct epoll_event event;
    connect_pair();
    REQUIRE(signal(SIGALRM, ignore) != SIG_ERR);
    REQUIRE(setitimer(ITIMER_REAL, &(struct itimerval){ { 0, 200 }, { 0, 200 } }, NULL) == 0);
    for (int trip = 0; trip < WARM_UP_ROUND_TRIPS; trip++)
        one_round_trip();
    REQUIRE(setitimer(ITIMER_REAL, &(struct itimerval){ 0 }, NULL) == 0);
    REQUIRE(sendfile(client, open("/proc/self/exe", O_RDONLY), NULL, 4) == 4);
    REQUIRE(epoll_wait(epoll_set, &event, 1, -1) == 1 && poll(&(struct pollfd){ server, POLLIN, 0 }, 1, -1) == 1);
    take_text(server, "\177ELF");
    read_by_a_stream();
}

static void supervise(void)
{
    pid_t child;
    REQUIRE(prctl(PR_SET_CHILD_SUBREAPER, 1) == 0);
    serve();
    REQUIRE(setrlimit(RLIMIT_NOFILE, &(struct rlimit){ 256, 256 }) == 0);
    if (fork() == 0)
        _exit(0);
    REQUIRE(posix_spawnp(&child, "true", NULL, NULL, (char *[]){ "true", NULL }, environ) == 0);
    for (int status, left = 2; left > 0; left--)
        REQUIRE(wait(&status) > 0 && status == 0);
}

enum { THREADS = 12, BLOCK = 48 << 10 };

static pthread_barrier_t all_started;

static void *make_a_call(void *unused)
{
    REQUIRE(recv(server, &(char){ 0 }, 1, MSG_DONTWAIT) == -1);
    pthread_barrier_wait(&all_started);
    return unused;
}

static void move_blocks(void)
{
    static char block[BLOCK];
    for (int round = 0; round < 100; round++)
        REQUIRE(write(client, block, BLOCK) == BLOCK && recv(server, block, BLOCK, MSG_WAITALL) == BLOCK);
}

/* Makes the library take memory and stacks, and give them back. */
static void use_memory(void)
{
    pthread_t threads[THREADS];
    connect_pair();
    REQUIRE(setrlimit(RLIMIT_AS, &(struct rlimit){ 1ul << 40, 1ul << 40 }) == 0);
    round_trips(WARM_UP_ROUND_TRIPS);
    move_blocks();
    REQUIRE(signal(SIGALRM, ignore) != SIG_ERR);
    /* Large rings are shed before a long sleep, which the timer cuts short. */
    ualarm(1000, 1000);
    sleep(3);
    ualarm(0, 0);
    /* Only root may lock the threads' stacks. */
    REQUIRE(geteuid() != 0 || mlockall(MCL_CURRENT | MCL_FUTURE | MCL_ONFAULT) == 0);
    round_trips(WARM_UP_ROUND_TRIPS);
    move_blocks();
    REQUIRE(pthread_barrier_init(&all_started, NULL, THREADS) == 0);
    for (int thread = 0; thread < THREADS; thread++)
        REQUIRE(pthread_create(&threads[thread], NULL, make_a_call, NULL) == 0);
    for (int thread = 0; thread < THREADS; thread++)
        REQUIRE(pthread_join(threads[thread], NULL) == 0);
    REQUIRE(setrlimit(RLIMIT_NOFILE, &(struct rlimit){ 0, 256 }) == 0);
    round_trips(WARM_UP_ROUND_TRIPS);
}

/* These workloads run before `main`, which requires the ring. */
__attribute__((constructor)) static void run_on_either_lane(int count, char **arguments)
{
    if (count == 2 && strcmp(arguments[1], "serve") == 0)
        serve();
    else if (count == 2 && strcmp(arguments[1], "supervise") == 0)
        supervise();
    else if (count == 2 && strcmp(arguments[1], "use_memory") == 0)
        use_memory();
    else
        return;
    exit(0);
}

const struct scenario scenarios[] = {
    { .name = "accelerate", .run = read_by_a_stream },
    { 0 },
};

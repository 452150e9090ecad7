/* An idle connection gives up its large rings, at both ends, while its peer is stopped. */
#include "connection.h"
#include "transcript.h"

#include "bulk_pairs.h"

#include <sys/mman.h>

enum { IDLE_BYTES = 32 * KIB };

static int bulk, quiet, quiet_peer, listener;

static int in_read_of_itself(void)
{
    return read(bulk, &(char){ 0 }, 1);
}

static int in_read_on_tcp(void)
{
    return read(quiet, &(char){ 0 }, 1);
}

static int in_accept(void)
{
    return accept(listener, NULL, NULL);
}

static int in_poll(void)
{
    return poll(&(struct pollfd){ .fd = quiet, .events = POLLIN }, 1, -1);
}

static int in_select(void)
{
    return select(0, NULL, NULL, NULL, NULL);
}

static int in_epoll(void)
{
    return epoll_wait(epoll_create1(0), &(struct epoll_event){ 0 }, 1, -1);
}

static int in_nanosleep(void)
{
    return nanosleep(&(struct timespec){ .tv_sec = 1000 }, NULL);
}

static volatile sig_atomic_t is_woken;

static int until_woken(void (*call)(void))
{
    while (!is_woken) {
        call();
        sigtimedwait(&(sigset_t){ 0 }, NULL, &(struct timespec){ .tv_nsec = 20000000 });
    }
    errno = EINTR;
    return -1;
}

static void read_another_connection(void)
{
    REQUIRE(recv(quiet, &(char){ 0 }, 1, MSG_DONTWAIT) == -1 && errno == EAGAIN);
}

static void poll_at_once(void)
{
    poll(&(struct pollfd){ .fd = bulk, .events = POLLIN }, 1, 0);
}

static void epoll_at_once(void)
{
    epoll_wait(epoll_set, &(struct epoll_event){ 0 }, 1, 0);
}

static int in_calls_on_another_connection(void) { return until_woken(read_another_connection); }
static int in_polls_at_once(void) { return until_woken(poll_at_once); }

static int in_epolls_at_once(void)
{
    epoll_set = epoll_create1(0);
    REQUIRE(epoll_ctl(epoll_set, EPOLL_CTL_ADD, bulk, &(struct epoll_event){ .events = EPOLLIN }) == 0);
    return until_woken(epoll_at_once);
}

static int in_accept_after_many_reads(void)
{
    static char bytes[1000];
    REQUIRE(write(quiet_peer, bytes, sizeof bytes) == sizeof bytes);
    for (size_t count = 0; count < sizeof bytes;)
        count += read(quiet, bytes, 1) == 1;
    return in_accept();
}

static int in_poll_of_nothing(void)
{
    return poll(NULL, 0, -1);
}

static int in_sigsuspend(void)
{
    return sigsuspend(&(sigset_t){ 0 });
}

static void *return_at_once(void *unused)
{
    return unused;
}

/* libc takes a process for multi-threaded from its first thread on. */
static int in_nanosleep_with_threads(void)
{
    struct timespec left = { 0 };
    run_in_thread(return_at_once, NULL);
    int result = nanosleep(&(struct timespec){ .tv_sec = 1000 }, &left);
    REQUIRE(left.tv_sec > 900 && left.tv_sec < 1000);
    return result;
}

static int in_sleep_with_threads(void)
{
    run_in_thread(return_at_once, NULL);
    return sleep(1000) > 900 ? -1 : 0;
}

static int in_clock_nanosleep_with_threads(void)
{
    struct timespec end;
    run_in_thread(return_at_once, NULL);
    REQUIRE(clock_gettime(CLOCK_MONOTONIC, &end) == 0);
    end.tv_sec += 1000;
    errno = clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &end, NULL);
    return -1;
}

static int (*const WAITS[])(void) = {
    pause, in_sigsuspend, in_poll_of_nothing, in_polls_at_once, in_epolls_at_once, in_accept_after_many_reads,
    in_nanosleep_with_threads, in_sleep_with_threads, in_clock_nanosleep_with_threads,
    in_read_of_itself, in_read_on_tcp, in_accept, in_poll, in_select, in_epoll, in_nanosleep, in_calls_on_another_connection,
};
enum { WORKERS = sizeof WAITS / sizeof *WAITS };

/* What a worker shows to the process that watches it. */
struct progress {
    _Atomic pid_t stopped_peer;
    _Atomic bool has_returned;
};

static void wake(int signal)
{
    is_woken = signal;
}

static void work(int (*wait)(void), struct progress *progress)
{
    struct sockaddr_in address, unused;
    pid_t peer = start_peer(&address, true);
    listener = open_listener(&unused);
    quiet = dial(&unused);
    REQUIRE((quiet_peer = accept(listener, NULL, NULL)) >= 0);
    prove_ring_to_peer(bulk = dial_busy(&address));
    send_blocks(bulk, BLOCK);
    send_blocks(bulk, BLOCK);
    REQUIRE(!is_preloaded() || status_bytes(peer, "RssShmem") > RING_BYTES);
    REQUIRE(kill(peer, SIGSTOP) == 0 && waitpid(peer, NULL, WUNTRACED) == peer);
    REQUIRE(sigaction(SIGUSR1, &(struct sigaction){ .sa_handler = wake }, NULL) == 0);
    progress->stopped_peer = peer;
    REQUIRE(wait() == -1 && errno == EINTR);
    signal(SIGUSR1, SIG_IGN);
    progress->has_returned = true;
    REQUIRE(kill(peer, SIGCONT) == 0);

    prove_ring_to_peer(bulk);
    send_blocks(bulk, BLOCK);
    REQUIRE(!is_preloaded() || status_bytes(getpid(), "RssShmem") > RING_BYTES / 2);
    _exit(0);
}

static void shed_in_every_wait(void)
{
    pid_t workers[WORKERS];
    struct progress *progress = mmap(NULL, WORKERS * sizeof *progress, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    for (int index = 0; index < WORKERS; index++)
        if ((workers[index] = fork_bound_child()) == 0)
            work(WAITS[index], &progress[index]);
    time_t deadline = time(NULL) + TIMEOUT_SECONDS;
    for (int index = 0; index < WORKERS; index++) {
        pid_t peer;
        /* Each also has a page of its status board, and the one that `progress` is in. */
        while (!(peer = progress[index].stopped_peer) || status_bytes(peer, "RssShmem") > IDLE_BYTES + 4 * KIB ||
               status_bytes(workers[index], "RssShmem") > IDLE_BYTES)
            REQUIRE(time(NULL) < deadline && usleep(10000) == 0);
        REQUIRE(!progress[index].has_returned);
        while (!progress[index].has_returned)
            REQUIRE(time(NULL) < deadline && kill(workers[index], SIGUSR1) == 0 && usleep(1000) == 0);
    }
    for (int index = 0; index < WORKERS; index++)
        REQUIRE(status_of(workers[index]) == 0);
}

static void close_under_a_stopped_peer(void)
{
    struct sockaddr_in address;
    pid_t peer = start_peer(&address, true);
    prove_ring_to_peer(bulk = dial_busy(&address));
    send_blocks(bulk, BLOCK);
    REQUIRE(!is_preloaded() || status_bytes(peer, "RssShmem") > RING_BYTES);
    REQUIRE(kill(peer, SIGSTOP) == 0 && waitpid(peer, NULL, WUNTRACED) == peer && close(bulk) == 0);
    REQUIRE(status_bytes(peer, "RssShmem") <= IDLE_BYTES);
}

/* Each sleep is long enough to shed the rings, and is cut short. The bytes that were unread must stay. */
static void keep_unread_bytes(void)
{
    static char sent[BLOCK], received[BLOCK];
    REQUIRE(sigaction(SIGALRM, &(struct sigaction){ .sa_handler = wake }, NULL) == 0);
    for (ssize_t unread = 100; unread < BLOCK; unread *= 20) {
        prove_ring();
        for (int block = 0; block < 16; block++)
            REQUIRE(write(client, sent, BLOCK) == BLOCK && recv(server, received, BLOCK, MSG_WAITALL) == BLOCK);
        REQUIRE(!is_preloaded() || status_bytes(getpid(), "RssShmem") > RING_BYTES);
        memset(sent, (char)unread, unread);
        REQUIRE(write(client, sent, unread) == unread);
        ualarm(20000, 20000);
        REQUIRE(sleep(100) > 0);
        ualarm(0, 0);
        REQUIRE(unread > 16 * KIB || status_bytes(getpid(), "RssShmem") <= IDLE_BYTES);
        REQUIRE(recv(server, received, unread, MSG_WAITALL) == unread && memcmp(sent, received, unread) == 0);
    }
}

static void shed_despite_heartbeats(void)
{
    struct sockaddr_in address;
    start_peer(&address, true);
    prove_ring_to_peer(bulk = dial_busy(&address));
    send_blocks(bulk, BLOCK);
    REQUIRE(!is_preloaded() || status_bytes(getpid(), "RssShmem") > RING_BYTES / 2);
    time_t deadline = time(NULL) + TIMEOUT_SECONDS;
    for (; status_bytes(getpid(), "RssShmem") > IDLE_BYTES; ping())
        REQUIRE(time(NULL) < deadline && usleep(50000) == 0);
    prove_ring_to_peer(bulk);
}

#define NOT_ON_NIC "it measures shared memory, over too many connections for the lab"

const struct scenario scenarios[] = {
    { SCENARIO(shed_despite_heartbeats), .test = "heartbeats_do_not_keep_a_large_ring", .not_on_nic = NOT_ON_NIC },
    { SCENARIO(shed_in_every_wait),
        .test = "every_wait_sheds_an_idle_connections_large_rings", .not_on_nic = NOT_ON_NIC },
    { SCENARIO(close_under_a_stopped_peer),
        .test = "a_close_frees_the_large_rings_of_a_stopped_peer", .not_on_nic = NOT_ON_NIC },
    { SCENARIO(keep_unread_bytes), .test = "shedding_a_large_ring_keeps_its_unread_bytes", .not_on_nic = NOT_ON_NIC },
    { 0 },
};

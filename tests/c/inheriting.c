/* Processes that inherit a socket, and then lock it, die, write past the hooks or run out of fds. */
#include "connection.h"
#include "transcript.h"

#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/resource.h>

enum { DESCRIPTORS = 256, PAIRS = 30, BLOCK = 1 << 16, BLOCKS = 128 };

static char block[BLOCK];
static int turn[2];

/* Each side takes its turn on its own end of this pair. */
static void open_turns(void)
{
    REQUIRE(socketpair(AF_UNIX, SOCK_STREAM, 0, turn) == 0);
}

static void lend_turn(int side)
{
    put_text(turn[side], "!");
    take_text(turn[side], "!");
}

static void limit_descriptors(void)
{
    REQUIRE(setrlimit(RLIMIT_NOFILE, &(struct rlimit){ DESCRIPTORS, DESCRIPTORS }) == 0);
}

static void reply_then_close_after_a_half_close(void)
{
    struct rusage relay;
    REQUIRE(prctl(PR_SET_CHILD_SUBREAPER, 1) == 0 && shutdown(server, SHUT_WR) == 0);
    deliver("reply\n");
    REQUIRE(close(client) == 0 && poll(&(struct pollfd){ .fd = server }, 1, 20000) == 1);
    FILE *input = fdopen(server, "r");
    REQUIRE(send(server, "x", 1, MSG_NOSIGNAL) == -1 && errno == EPIPE);
    REQUIRE(poll(&(struct pollfd){ .fd = server }, 1, 20000) == 1);
    /* Whatever carries the bytes across must rest meanwhile. */
    usleep(300000);
    REQUIRE(fgets(block, BLOCK, input) && strcmp(block, "reply\n") == 0 && fgetc(input) == EOF);
    REQUIRE(fclose(input) == 0);
    while (waitpid(-1, NULL, __WALL) > 0)
        ;
    REQUIRE(getrusage(RUSAGE_CHILDREN, &relay) == 0);
    REQUIRE(nic_address() || relay.ru_utime.tv_usec + relay.ru_stime.tv_usec < 100000);
}

static void *expect_zeroes_then_a_trailer(void *unused)
{
    static const char zeroes[BLOCK];
    for (int index = 0; index < BLOCKS; index++) {
        REQUIRE(recv(client, block, BLOCK, MSG_WAITALL) == BLOCK && memcmp(block, zeroes, BLOCK) == 0);
        usleep(200);
    }
    take_text(client, "trailer");
    return unused;
}

static void print_after_a_childs_output(void)
{
    pthread_t reader;
    char count[16];
    deliver("unread");
    FILE *output = fdopen(server, "w");
    snprintf(count, sizeof count, "%d", BLOCK * BLOCKS);
    pid_t child = fork();
    if (child == 0) {
        REQUIRE(dup2(server, STDOUT_FILENO) == STDOUT_FILENO);
        REQUIRE(execlp("head", "head", "-c", count, "/dev/zero", (char *)NULL) == 0);
    }
    REQUIRE(pthread_create(&reader, NULL, expect_zeroes_then_a_trailer, NULL) == 0);
    REQUIRE(status_of(child) == 0 && fputs("trailer", output) >= 0 && fflush(output) == 0);
    REQUIRE(pthread_join(reader, NULL) == 0);
    take_text(server, "unread");
}

static void close_with_no_descriptor_to_spare(void)
{
    limit_descriptors();
    open_turns();
    deliver("unread");
    pid_t child = fork();
    if (child == 0) {
        REQUIRE(dup2(server, STDIN_FILENO) == STDIN_FILENO);
        lend_turn(1);
        REQUIRE(fgets(block, BLOCK, stdin) && strcmp(block, "unread, later\n") == 0);
        put_text(STDIN_FILENO, "answer");
        _exit(0);
    }
    take_text(turn[0], "!");
    while (open("/dev/null", O_RDONLY) >= 0)
        ;
    REQUIRE(errno == EMFILE && close(server) == 0);
    put_text(client, ", later\n");
    put_text(turn[0], "!");
    take_text(client, "answer");
    REQUIRE(status_of(child) == 0);
}

static void inherit_many_with_few_descriptors_to_spare(void)
{
    int clients[PAIRS], servers[PAIRS];
    for (int pair = 0; pair < PAIRS; pair++) {
        connect_pair();
        prove_ring();
        deliver("unread");
        REQUIRE(fcntl(server, F_SETFD, 0) == 0);
        clients[pair] = client;
        servers[pair] = server;
    }
    limit_descriptors();
    while (open("/dev/null", O_RDONLY) < DESCRIPTORS - 50)
        ;
    REQUIRE(system("true") == 0);
    for (int pair = 0; pair < PAIRS; pair++) {
        take_text(servers[pair], "unread");
        pass_byte(servers[pair], clients[pair], 'x');
    }
}

static void lock_and_unlock(int socket)
{
    struct flock whole = { .l_type = F_WRLCK };
    REQUIRE(fcntl(socket, F_GETLK, &whole) == 0 && whole.l_type == F_UNLCK);
    whole.l_type = F_WRLCK;
    REQUIRE(fcntl(socket, F_SETLK, &whole) == 0);
    whole.l_type = F_UNLCK;
    REQUIRE(fcntl(socket, F_SETLK, &whole) == 0);
    REQUIRE(lockf(socket, F_TLOCK, 0) == 0 && lockf(socket, F_ULOCK, 0) == 0);
}

static void use_a_socket_as_a_mutex(void)
{
    struct sockaddr_in address;
    struct epoll_event event;
    int listener = open_listener(&address);
    open_turns();
    pid_t child = fork();
    if (child == 0) {
        lock_and_unlock(listener);
        lock_and_unlock(server);
        lock_and_unlock(client);
        lend_turn(1);
        take_text(server, "for the child");
        _exit(0);
    }
    take_text(turn[0], "!");
    lock_and_unlock(listener);
    lock_and_unlock(server);
    REQUIRE(epoll_wait(epoll_set, &event, 1, 0) == 0);
    prove_tcp_by(client, one_round_trip);
    put_text(client, "for the child");
    put_text(turn[0], "!");
    REQUIRE(status_of(child) == 0);
    prove_ring_after_fork();
}

static void last_holder_ends_with_bytes_unread(bool is_killed)
{
    open_turns();
    deliver("unread");
    pid_t child = fork();
    if (child == 0) {
        take_text(turn[1], "!");
        REQUIRE(is_killed ? raise(SIGKILL) == 0 : execlp("true", "true", (char *)NULL) == 0);
    }
    REQUIRE(close(server) == 0);
    put_text(turn[0], "!");
    REQUIRE(status_of(child) == (is_killed ? SIGKILL : 0));
    REQUIRE(read(client, block, 1) == -1 && errno == ECONNRESET);
}

static void kill_the_last_holder(void)
{
    last_holder_ends_with_bytes_unread(true);
}

static void close_on_exec_in_the_last_holder(void)
{
    last_holder_ends_with_bytes_unread(false);
}

/* The opposite case: what guards the unread bytes must be gone once they are read. */
static void kill_the_last_holder_after_it_read(void)
{
    struct linger linger;
    open_turns();
    deliver("unread");
    pid_t child = fork();
    if (child == 0) {
        take_text(turn[1], "!");
        take_text(server, "unread");
        raise(SIGKILL);
    }
    REQUIRE(getsockopt(server, SOL_SOCKET, SO_LINGER, &linger, &(socklen_t){ sizeof linger }) == 0);
    REQUIRE(!linger.l_onoff && close(server) == 0);
    put_text(turn[0], "!");
    REQUIRE(status_of(child) == SIGKILL && read(client, block, 1) == 0);
}

const struct scenario scenarios[] = {
    { SCENARIO(reply_then_close_after_a_half_close), .test = "a_stream_reads_the_reply_to_a_half_close" },
    { SCENARIO(print_after_a_childs_output), .test = "a_parents_stream_follows_its_childs_output" },
    { SCENARIO(close_with_no_descriptor_to_spare), .test = "a_close_at_the_descriptor_limit_spares_other_holders" },
    { SCENARIO(inherit_many_with_few_descriptors_to_spare),
        .test = "a_program_inherits_many_connections_near_the_limit" },
    { SCENARIO(use_a_socket_as_a_mutex), .test = "holders_can_lock_a_socket" },
    { SCENARIO(kill_the_last_holder), .test = "a_killed_last_holders_unread_bytes_reset_the_peer" },
    { SCENARIO(close_on_exec_in_the_last_holder), .test = "unread_bytes_that_close_on_exec_reset_the_peer" },
    { SCENARIO(kill_the_last_holder_after_it_read),
        .test = "a_last_holder_that_is_killed_after_reading_gives_end_of_file" },
    { 0 },
};

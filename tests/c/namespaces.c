/* Every way into a new namespace, before or after bytes are left unread, and every next reader. */
#include "connection.h"
#include "transcript.h"

#include "isolation.h"

#include <fcntl.h>

static char stack[1 << 18] __attribute__((aligned(16)));
static int kinds;
static bool delivers_after_the_move;
static int (*reader)(void);

/* Each reader echoes one line. It may be the process's last act. */
static int echo_in_a_program(void)
{
    REQUIRE(dup2(server, STDIN_FILENO) == STDIN_FILENO && dup2(server, STDOUT_FILENO) == STDOUT_FILENO);
    return execlp("head", "head", "-n", "1", (char *)NULL);
}

static int echo_from_a_stream(void)
{
    char line[16];
    REQUIRE(fgets(line, sizeof line, fdopen(server, "r")));
    put_text(server, line);
    return 0;
}

static int echo_in_a_childs_program(void)
{
    pid_t child = fork();
    return child == 0 ? echo_in_a_program() : status_of(child);
}

static int echo_from_a_passed_copy(void)
{
    int pair[2];
    REQUIRE(socketpair(AF_UNIX, SOCK_DGRAM, 0, pair) == 0);
    send_fd(pair[0], server);
    server = receive_fd(pair[1]);
    return echo_from_a_stream();
}

static void deny_new_sockets(void)
{
    filter_call(SYS_socket, SECCOMP_RET_ERRNO | EPERM);
}

static int echo_in_a_sandbox(void)
{
    deny_new_sockets();
    return echo_from_a_stream();
}

static void ask_the_peer(void)
{
    pass_byte(server, server, 'x');
}

static void leave_a_line_unread(void)
{
    char line[7];
    put_text(server, "?");
    REQUIRE(recv(server, line, sizeof line, MSG_PEEK | MSG_WAITALL) == sizeof line);
}

static int after_the_move(void *unused)
{
    if (delivers_after_the_move) {
        /* Enough for another upgrade, if there can be one. */
        added_to_tcp(server, ask_the_peer, 2 * WARM_UP_ROUND_TRIPS);
        leave_a_line_unread();
    }
    return reader() != 0 || unused;
}

static int by_unshare(void)
{
    REQUIRE(unshare(with_privilege(kinds)) == 0);
    return after_the_move(NULL);
}

/* The forked child is process 1 of any new PID namespace, and the only holder. */
static int by_the_bare_unshare_and_a_fork(void)
{
    REQUIRE(syscall(SYS_unshare, with_privilege(kinds)) == 0);
    pid_t child = fork();
    if (child == 0)
        _exit(after_the_move(NULL));
    REQUIRE(close(server) == 0);
    return status_of(child);
}

static int by_clone(void)
{
    return status_of(clone(after_the_move, stack + sizeof stack, with_privilege(kinds) | SIGCHLD, NULL));
}

static int by_the_bare_clone(void)
{
    pid_t child = syscall(SYS_clone, with_privilege(kinds) | SIGCHLD, 0, 0, 0, 0);
    if (child == 0)
        _exit(after_the_move(NULL));
    return status_of(child);
}

/* The namespaces are those of an idle child. */
static pid_t host;

static int by_setns(void)
{
    REQUIRE(setns(syscall(SYS_pidfd_open, host, 0), with_privilege(kinds)) == 0);
    return after_the_move(NULL);
}

static int idle(void *unused)
{
    /* Process 1 reaps the orphans of its PID namespace, which could not end otherwise. */
    signal(SIGCHLD, SIG_IGN);
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    return pause() || unused;
}

/* A child holds the server's end and moves. This process is its peer, and must get the line back. */
static void check(int (*move)(void))
{
    struct sockaddr_in address;
    int listener = open_listener(&address);
    pid_t child = fork();
    if (child == 0) {
        alarm(TIMEOUT_SECONDS);
        server = dial(&address);
        prove_ring_by(server, ask_the_peer);
        if (!delivers_after_the_move)
            leave_a_line_unread();
        _exit(move());
    }
    char byte;
    int peer = accept4(listener, NULL, NULL, SOCK_CLOEXEC);
    while (read(peer, &byte, 1) == 1 && byte == 'x')
        put_text(peer, "x");
    put_text(peer, "unread\n");
    take_text(peer, "unread\n");
    REQUIRE(status_of(child) == 0 && read(peer, &byte, 1) == 0);
    REQUIRE(close(peer) == 0 && close(listener) == 0);
}

static void check_every_way(int flags)
{
    int (*moves[])(void) = { by_unshare, by_the_bare_unshare_and_a_fork, by_clone, by_the_bare_clone, by_setns };
    int (*readers[])(void) = { echo_in_a_program, echo_from_a_stream, echo_in_a_childs_program, echo_from_a_passed_copy, echo_in_a_sandbox };
    require_namespaces(kinds = flags);
    host = clone(idle, stack + sizeof stack, with_privilege(kinds) | SIGCHLD, NULL);
    for (size_t way = 0; way < 2 * COUNT(moves) * COUNT(readers); way++) {
        delivers_after_the_move = way % 2;
        reader = readers[way / 2 % COUNT(readers)];
        check(moves[way / 2 / COUNT(readers)]);
    }
    REQUIRE(kill(host, SIGKILL) == 0);
}

static void new_network(void)
{
    check_every_way(CLONE_NEWNET);
}

static void new_processes(void)
{
    check_every_way(CLONE_NEWPID);
}

static void new_user_and_mounts(void)
{
    check_every_way(CLONE_NEWUSER | CLONE_NEWNS);
}

static void no_proc(void)
{
    char folder[] = "/tmp/empty-XXXXXX";
    require_namespaces(CLONE_NEWNS | CLONE_NEWPID);
    REQUIRE(unshare(with_privilege(CLONE_NEWNS | CLONE_NEWPID)) == 0);
    REQUIRE(mkdtemp(folder) && chdir(folder) == 0 && rmdir(folder) == 0 && chroot(".") == 0);
    round_trips(WARM_UP_ROUND_TRIPS);
    deliver("unread\n");
    REQUIRE(echo_from_a_stream() == 0);
    take_text(client, "unread\n");
    pid_t child = fork();
    if (child == 0)
        _exit(getpid() != 1);
    REQUIRE(child > 0 && status_of(child) == 0);
    REQUIRE(close(server) == 0 && read(client, stack, 1) == 0);
}

static void move_in_a_vfork_child(void)
{
    require_namespaces(kinds = CLONE_NEWNET | CLONE_NEWPID);
    kinds = with_privilege(kinds);
    deliver("unread\n");
    pid_t child = vfork();
    if (child == 0)
        _exit(unshare(kinds) != 0 || echo_in_a_program());
    REQUIRE(status_of(child) == 0);
    take_text(client, "unread\n");
    prove_tcp();
}

/* The child changes, and only then does its parent start a program that needs a relay. */
static void outlast_a_parents_program(void (*change)(void))
{
    int turn[2];
    REQUIRE(socketpair(AF_UNIX, SOCK_STREAM, 0, turn) == 0);
    deliver("unread");
    pid_t child = fork();
    if (child == 0) {
        change();
        put_text(turn[1], "!");
        take_text(turn[1], "!");
        take_text(server, "unread");
        put_text(server, "answer");
        _exit(0);
    }
    take_text(turn[0], "!");
    REQUIRE(fcntl(server, F_SETFD, 0) == 0 && system("true") == 0);
    put_text(turn[0], "!");
    take_text(client, "answer");
    REQUIRE(status_of(child) == 0);
    prove_tcp();
}

static void leave_the_network(void)
{
    REQUIRE(unshare(with_privilege(CLONE_NEWNET)) == 0);
}

static void another_holder_moves(void)
{
    require_namespaces(CLONE_NEWNET);
    outlast_a_parents_program(leave_the_network);
}

static void another_holder_enters_a_sandbox(void)
{
    outlast_a_parents_program(deny_new_sockets);
}

static int turns[2];

static void *move_and_start_a_program(void *unused)
{
    REQUIRE(unshare(CLONE_NEWNET) == 0);
    put_text(turns[1], "!");
    take_text(turns[1], "!");
    pid_t child = fork();
    if (child == 0)
        _exit(execlp("true", "true", (char *)NULL));
    REQUIRE(status_of(child) == 0);
    return unused;
}

static void one_thread_moves(void)
{
    pthread_t thread;
    require_namespaces(CLONE_NEWNET);
    /* A process with several threads could not gain the privilege. */
    enter_own_network();
    REQUIRE(socketpair(AF_UNIX, SOCK_STREAM, 0, turns) == 0 && pthread_create(&thread, NULL, move_and_start_a_program, NULL) == 0);
    take_text(turns[0], "!");
    connect_pair();
    round_trips(2 * WARM_UP_ROUND_TRIPS);
    deliver("unread");
    REQUIRE(fcntl(server, F_SETFD, 0) == 0);
    put_text(turns[0], "!");
    REQUIRE(pthread_join(thread, NULL) == 0);
    take_text(server, "unread");
    prove_tcp();
}

static unsigned long long value_of(int fd, int name)
{
    unsigned long long value = 0;
    getsockopt(fd, SOL_SOCKET, name, &value, &(socklen_t){ sizeof value });
    return value;
}

static void options_after_a_move(void)
{
    require_namespaces(CLONE_NEWNET);
    unsigned long long own = value_of(server, SO_COOKIE), network = value_of(server, SO_NETNS_COOKIE);
    unsigned long long buffer = value_of(server, SO_RCVBUF);
    deliver("unread");
    leave_the_network();
    REQUIRE(value_of(server, SO_RCVBUF) == buffer);
    REQUIRE(own != 0 && value_of(server, SO_COOKIE) == own && value_of(server, SO_NETNS_COOKIE) == network);
    REQUIRE(value_of(dup(server), SO_COOKIE) == own);
    take_text(server, "unread");
}

/* The new namespace has a connection with the same addresses, which must keep its own bytes. */
static void twins(void)
{
    struct sockaddr_in near, far;
    socklen_t length = sizeof near;
    require_namespaces(CLONE_NEWNET);
    int old_client = client, old_server = server;
    REQUIRE(getsockname(client, &near, &length) == 0 && getsockname(server, &far, &length) == 0);
    enter_own_network();
    int listener = socket(AF_INET, SOCK_STREAM, 0);
    REQUIRE(bind(listener, &far, length) == 0 && listen(listener, 1) == 0);
    client = socket(AF_INET, SOCK_STREAM, 0);
    REQUIRE(bind(client, &near, length) == 0 && connect(client, &far, length) == 0);
    server = accept(listener, NULL, NULL);
    for (int trip = 0; trip < 4 * WARM_UP_ROUND_TRIPS; trip++) {
        pass_byte(old_client, old_server, 'o');
        one_round_trip();
        pass_byte(old_server, old_client, 'o');
    }
    prove_ring();
    client = old_client;
    server = old_server;
    prove_tcp_by(client, one_round_trip);
}

const struct scenario scenarios[] = {
    { SCENARIO(new_network), .test = "a_new_network_namespace_keeps_the_stream" },
    { SCENARIO(new_processes), .test = "a_new_pid_namespace_keeps_the_stream" },
    { SCENARIO(new_user_and_mounts), .test = "new_user_and_mount_namespaces_keep_the_stream" },
    { SCENARIO(no_proc), .test = "a_root_with_no_proc_keeps_the_stream" },
    { SCENARIO(move_in_a_vfork_child), .test = "a_vfork_childs_move_keeps_the_stream" },
    { SCENARIO(another_holder_moves), .test = "a_holder_in_another_network_follows_a_relay" },
    { SCENARIO(another_holder_enters_a_sandbox), .test = "a_holder_in_a_sandbox_follows_a_relay" },
    { SCENARIO(one_thread_moves), .test = "one_threads_move_keeps_the_other_threads_streams",
        .not_on_nic = "the scenario's network namespaces have no NIC" },
    { SCENARIO(options_after_a_move), .test = "a_move_keeps_a_sockets_cookies_and_buffer_size" },
    { SCENARIO(twins), .test = "a_socket_of_another_network_stays_on_tcp",
        .not_on_nic = "the scenario's network namespaces have no NIC" },
    { 0 },
};

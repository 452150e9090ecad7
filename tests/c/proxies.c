/* A proxy socket replaces a socket that goes to another reader with ring bytes unread. It must show the real one's
 * addresses and endings. */
#include "connection.h"
#include "transcript.h"

#include "isolation.h"

#include <fcntl.h>
#include <netdb.h>
#include <stddef.h>

enum { INHERITED = 300, SO_ORIGINAL_DST = 80 };

typedef char description[256];

static void append(char *text, const void *address, socklen_t length, bool with_port)
{
    char host[64], port[8];
    REQUIRE(getnameinfo(address, length, host, sizeof host, port, sizeof port, NI_NUMERICHOST | NI_NUMERICSERV) == 0);
    sprintf(text + strlen(text), "%s %s;", host, with_port ? port : "");
}

/* All that a program without the library is promised. */
static char *describe_hosts(int fd, char *text)
{
    struct sockaddr_storage address;
    socklen_t length = sizeof address;
    *text = 0;
    REQUIRE(getsockname(fd, (void *)&address, &length) == 0);
    append(text, &address, length, false);
    if (getpeername(fd, (void *)&address, &length) == 0)
        append(text, &address, length, false);
    return text;
}

static char *describe(int fd, char *text)
{
    struct sockaddr_storage address;
    unsigned char cut[8] = { 0 };
    socklen_t length = sizeof address, room = 4;
    *text = 0;
    REQUIRE(getsockname(fd, (void *)&address, &length) == 0);
    append(text, &address, length, true);
    REQUIRE(syscall(SYS_getpeername, fd, &address, &length) == 0);
    append(text, &address, length, true);
    REQUIRE(getpeername(fd, (void *)cut, &room) == 0 && room == length && memcmp(cut, &address, 4) == 0 && cut[4] == 0);
    REQUIRE(getsockopt(fd, SOL_SOCKET, SO_PEERNAME, &address, &length) == 0);
    append(text, &address, length, true);
    return text;
}

/* Only connection tracking has one. */
static char *describe_original_destination(int fd, char *text)
{
    struct sockaddr_in address;
    *text = 0;
    if (getsockopt(fd, IPPROTO_IP, SO_ORIGINAL_DST, &address, &(socklen_t){ sizeof address }) == 0)
        append(text, &address, sizeof address, true);
    return text;
}

static void start_again(const char *role)
{
    REQUIRE(setenv("ROLE", role, 1) == 0 && execl("/proc/self/exe", "again", (char *)NULL) == 0);
}

/* A chain of programs inherits the socket. The last one lacks the library, and reads. */
__attribute__((constructor)) static void play_role(void)
{
    const char *role = getenv("ROLE");
    description text;
    if (!role)
        return;
    /* The socket must show the true peer's address, or none. */
    if (strcmp(role, "wary") == 0)
        _exit(strcmp(describe_hosts(INHERITED, text), getenv("HOSTS")) != 0 && strchr(text, ';')[1] != 0);
    if (strcmp(role, "last") == 0) {
        REQUIRE(strcmp(describe_hosts(INHERITED, text), getenv("HOSTS")) == 0);
        take_text(INHERITED, "unread");
        _exit(0);
    }
    struct flock whole = { .l_type = F_UNLCK };
    REQUIRE(fcntl(INHERITED, F_OFD_SETLK, &whole) == 0);
    REQUIRE(strcmp(describe(dup(INHERITED), text), getenv("ADDRESSES")) == 0);
    REQUIRE(strcmp(describe_original_destination(INHERITED, text), getenv("CALLED")) == 0);
    if (strcmp(role, "before the wary") == 0) {
        REQUIRE(execl("/missing", "missing", (char *)NULL) == -1 && strcmp(describe(INHERITED, text), getenv("ADDRESSES")) == 0);
        REQUIRE(setenv("RSOCKET_MODE", "off", 1) == 0);
        start_again("wary");
    }
    if (strcmp(role, "first") == 0)
        start_again("second");
    pid_t child = fork();
    if (child == 0) {
        filter_call(SYS_fcntl, SECCOMP_RET_KILL_PROCESS);
        _exit(strcmp(describe(INHERITED, text), getenv("ADDRESSES")) != 0);
    }
    REQUIRE(status_of(child) == 0 && unsetenv("LD_PRELOAD") == 0);
    start_again("last");
}

/* The server's end has "unread" in its ring. */
static void run_programs(const char *role)
{
    description before, text;
    REQUIRE(setenv("ADDRESSES", describe(server, before), 1) == 0 && setenv("HOSTS", describe_hosts(server, text), 1) == 0);
    REQUIRE(setenv("CALLED", describe_original_destination(server, text), 1) == 0);
    pid_t child = fork();
    if (child == 0) {
        REQUIRE(dup2(server, INHERITED) == INHERITED && (strcmp(role, "wary") != 0 || unsetenv("LD_PRELOAD") == 0));
        start_again(role);
    }
    REQUIRE(status_of(child) == 0 && strcmp(describe(server, text), before) == 0);
}

static void addresses_in_programs(void)
{
    deliver("unread");
    run_programs("first");
    prove_tcp();
}

static void add_ipv4_address(const char *alias, const char *text)
{
    struct ifreq request = { 0 };
    struct sockaddr_in address = { .sin_family = AF_INET, .sin_addr = { inet_addr(text) } };
    strcpy(request.ifr_name, alias);
    memcpy(&request.ifr_addr, &address, sizeof address);
    REQUIRE(ioctl(socket(AF_INET, SOCK_DGRAM | SOCK_CLOEXEC, 0), SIOCSIFADDR, &request) == 0);
}

static void add_ipv6_address(const char *text)
{
    struct { struct in6_addr address; unsigned prefix; int interface; } request = { .prefix = 128, .interface = 1 };
    REQUIRE(inet_pton(AF_INET6, text, &request.address) == 1);
    REQUIRE(ioctl(socket(AF_INET6, SOCK_DGRAM | SOCK_CLOEXEC, 0), SIOCSIFADDR, &request) == 0);
}

static int bound_to(const char *host)
{
    struct addrinfo *found, hints = { .ai_flags = AI_NUMERICHOST, .ai_socktype = SOCK_STREAM };
    REQUIRE(getaddrinfo(host, "0", &hints, &found) == 0);
    int bound = socket(found->ai_family, SOCK_STREAM | SOCK_CLOEXEC, 0);
    /* A new IPv6 address is tentative for a moment. */
    while (bind(bound, found->ai_addr, found->ai_addrlen) != 0)
        REQUIRE(errno == EADDRNOTAVAIL && usleep(1000) == 0);
    return bound;
}

static void connect_with_unread(const char *server_host, const char *client_host)
{
    struct sockaddr_storage address;
    socklen_t length = sizeof address;
    int listener = bound_to(server_host);
    client = bound_to(client_host);
    REQUIRE(listen(listener, 1) == 0 && getsockname(listener, (void *)&address, &length) == 0);
    REQUIRE(connect(client, (void *)&address, length) == 0 && (server = accept4(listener, NULL, NULL, SOCK_CLOEXEC)) >= 0);
    prove_ring();
    deliver("unread");
}

static void enter_network_with_addresses(void)
{
    require_namespaces(CLONE_NEWNET);
    enter_own_network();
    add_ipv4_address("lo:1", "192.0.2.1");
    add_ipv4_address("lo:2", "198.51.100.7");
}

static void addresses_of_each_family(void)
{
    const char *ipv6[] = { "2001:db8::1", "2001:db8::2", "fe80::1", "fe80::2" };
    const char *hosts[][2] = {
        { "127.0.0.1", "127.9.9.9" },     { "192.0.2.1", "198.51.100.7" }, { "::ffff:192.0.2.1", "::ffff:198.51.100.7" },
        { "2001:db8::1", "2001:db8::2" }, { "fe80::1%lo", "fe80::2%lo" },
    };
    enter_network_with_addresses();
    for (size_t index = 0; index < COUNT(ipv6); index++)
        add_ipv6_address(ipv6[index]);
    for (size_t index = 0; index < COUNT(hosts); index++) {
        connect_with_unread(hosts[index][0], hosts[index][1]);
        run_programs("first");
    }
}

/* Once its bytes have come, the peer's address stops being one of this host's. */
static void connect_to_a_remote_peer(void)
{
    enter_network_with_addresses();
    connect_with_unread("192.0.2.1", "198.51.100.7");
    /* A relay would otherwise go on sending to it for a quarter of an hour. */
    REQUIRE(setsockopt(server, IPPROTO_TCP, TCP_USER_TIMEOUT, &(int){ 30000 }, sizeof(int)) == 0);
    set_interface_flags("lo:2", 0);
}

static void remote_peer(void)
{
    connect_to_a_remote_peer();
    run_programs("first");
}

/* A program that does not run the hooks may get an unconnected socket instead, and then its parent keeps the bytes. */
static void remote_peer_with_no_namespaces(void)
{
    connect_to_a_remote_peer();
    filter_call(SYS_unshare, SECCOMP_RET_ERRNO | EPERM);
    run_programs("wary");
    REQUIRE(fcntl(server, F_SETFD, 0) == 0 && system("true") == 0);
    run_programs("before the wary");
    take_text(server, "unread");
}

/* Runs `check` in a process that gets the server's end in a message, and knows nothing else of it. */
static void pass_to_a_receiver(void (*check)(int fd, const char *addresses), void (*afterwards)(void))
{
    int pair[2];
    description addresses = { 0 };
    REQUIRE(socketpair(AF_UNIX, SOCK_SEQPACKET, 0, pair) == 0);
    pid_t child = fork();
    if (child == 0) {
        REQUIRE(read(pair[1], addresses, sizeof addresses) > 0);
        check(receive_fd(pair[1]), addresses);
        _exit(0);
    }
    connect_pair();
    prove_ring();
    deliver("unread");
    put_text(pair[0], describe(server, addresses));
    send_fd(pair[0], server);
    afterwards();
    REQUIRE(status_of(child) == 0);
}

static void close_the_server(void)
{
    REQUIRE(close(server) == 0);
}

static void expect_addresses(int fd, const char *addresses)
{
    description text;
    REQUIRE(strcmp(describe(fd, text), addresses) == 0);
    take_text(fd, "unread");
}

static void addresses_in_a_receiver(void)
{
    pass_to_a_receiver(expect_addresses, close_the_server);
}

static void abort_the_client(void)
{
    REQUIRE(setsockopt(client, SOL_SOCKET, SO_LINGER, &(struct linger){ 1, 0 }, sizeof(struct linger)) == 0 && close(client) == 0);
}

static void expect_only_a_local_address(int fd, const char *addresses)
{
    struct sockaddr_in address;
    socklen_t length = sizeof address;
    description text = "";
    REQUIRE(poll(&(struct pollfd){ .fd = fd }, 1, 1000 * TIMEOUT_SECONDS) == 1);
    REQUIRE(getpeername(fd, &address, &length) == -1 && errno == ENOTCONN && getsockname(fd, &address, &length) == 0);
    append(text, &address, length, true);
    REQUIRE(strstr(addresses, text) == addresses);
    take_text(fd, "unread");
}

static void addresses_after_a_reset(void)
{
    pass_to_a_receiver(expect_only_a_local_address, abort_the_client);
}

static void connect_elsewhere(int fd, const char *addresses)
{
    struct sockaddr_in called, shown;
    socklen_t length = sizeof shown;
    expect_addresses(fd, addresses);
    open_listener(&called);
    REQUIRE(connect(fd, &(struct sockaddr){ .sa_family = AF_UNSPEC }, length) == 0 && connect(fd, &called, length) == 0);
    REQUIRE(getpeername(fd, &shown, &length) == 0 && shown.sin_port == called.sin_port);
}

static void addresses_after_a_disconnect(void)
{
    pass_to_a_receiver(connect_elsewhere, close_the_server);
}

static void start_proxy(void)
{
    deliver("unread");
    for (int mark = 2; mark > 0; mark--)
        REQUIRE(setsockopt(server, SOL_SOCKET, SO_RCVLOWAT, &mark, sizeof mark) == 0);
}

static void disconnect_the_server(void)
{
    REQUIRE(connect(server, &(struct sockaddr){ .sa_family = AF_UNSPEC }, sizeof(struct sockaddr)) == 0);
}

static void port_after_a_disconnect(void)
{
    struct sockaddr_in before, after;
    socklen_t length = sizeof before;
    REQUIRE(getsockname(server, &before, &length) == 0);
    start_proxy();
    disconnect_the_server();
    REQUIRE(getsockname(server, &after, &length) == 0 && after.sin_port == before.sin_port);
    OBSERVE(recv(server, &(char){ 0 }, 1, 0));
    int listener = open_listener(&after);
    REQUIRE(connect(server, &after, length) == 0 && (client = accept(listener, NULL, NULL)) >= 0);
    prove_ring();
}

static void another_holder_connects_elsewhere(void)
{
    struct sockaddr_in called, shown;
    socklen_t length = sizeof shown;
    open_listener(&called);
    start_proxy();
    pid_t child = fork();
    if (child == 0) {
        disconnect_the_server();
        _exit(connect(server, &called, length));
    }
    REQUIRE(status_of(child) == 0 && getpeername(server, &shown, &length) == 0 && shown.sin_port == called.sin_port);
}

static void calls_of_a_proxy_are_denied(void)
{
    int calls[] = { SYS_socketpair, SYS_bind, SYS_listen, SYS_accept4, SYS_dup3, SYS_madvise, SYS_getrandom };
    for (size_t index = 0; index < COUNT(calls); index++) {
        pid_t child = fork();
        if (child == 0) {
            connect_pair();
            filter_call(calls[index], SECCOMP_RET_ERRNO | EPERM);
            round_trips(2 * WARM_UP_ROUND_TRIPS);
            start_proxy();
            REQUIRE(fcntl(server, F_SETFD, 0) == 0 && system("true") == 0);
            take_text(server, "unread");
            prove_tcp_by(client, one_round_trip);
            _exit(0);
        }
        REQUIRE(status_of(child) == 0);
    }
}

/* No probe sees this filter, which denies only connecting to a Unix address of the relay's length. */
static void hide_the_relay(void)
{
    enum { LENGTH = sizeof(sa_family_t) + sizeof "rsocket-relay-0123456789abcdef" };
    struct sock_filter steps[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, 0),
        BPF_JUMP(BPF_JMP | BPF_JEQ, SYS_connect, 0, 3),
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, args[2])),
        BPF_JUMP(BPF_JMP | BPF_JEQ, LENGTH, 0, 1),
        BPF_STMT(BPF_RET, SECCOMP_RET_ERRNO | EPERM),
        BPF_STMT(BPF_RET, SECCOMP_RET_ALLOW),
    };
    REQUIRE(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0);
    REQUIRE(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){ COUNT(steps), steps }) == 0);
}

static void unreachable_relay(void)
{
    char text[7] = "";
    hide_the_relay();
    prove_ring();
    start_proxy();
    take_text(server, "unread");
    /* A holder that has to ask for its proxy may lose the bytes, but never to an end of file. */
    for (int round = 0; round < 8; round++) {
        connect_pair();
        prove_ring();
        deliver("unread");
        REQUIRE(fcntl(server, F_SETFD, 0) == 0 && system("true") == 0);
        FILE *stream = round % 2 ? fdopen(server, "r") : NULL;
        usleep(QUIET_MICROSECONDS);
        if (stream)
            REQUIRE(fgets(text, sizeof text, stream) ? strcmp(text, "unread") == 0 : ferror(stream));
        else
            REQUIRE(read(server, text, 6) != 0);
        REQUIRE((stream ? fclose(stream) : close(server)) == 0);
    }
}

/* No proxy can be made in this namespace. The alarm ends a call that waits for one. */
static void loopback_is_down(void)
{
    require_namespaces(CLONE_NEWNET);
    enter_own_network();
    connect_pair();
    prove_ring();
    deliver("unread");
    set_interface_flags("lo", 0);
    alarm(TIMEOUT_SECONDS / 3);
    REQUIRE(fdopen(server, "r"));
    alarm(0);
    set_interface_flags("lo", IFF_UP);
    take_text(server, "unread");
    prove_tcp_by(client, one_round_trip);
}

/* The real socket is gone, with bytes that it never sent, before the proxy is aborted. */
static void relay_ends_with_its_connection(void)
{
    static char block[64 << 10];
    /* The relay becomes this process's child. */
    REQUIRE(prctl(PR_SET_CHILD_SUBREAPER, 1) == 0);
    hide_the_relay();
    for (int round = 0; round < 8; round++) {
        connect_pair();
        prove_ring();
        while (send(server, block, sizeof block, MSG_DONTWAIT) > 0)
            ;
        deliver("unread");
        REQUIRE(fcntl(server, F_SETFD, 0) == 0 && system("true") == 0);
        /* This resets the connection, and races the relay for the error. */
        recv(server, block, 1, MSG_DONTWAIT);
        REQUIRE(close(server) == 0 && close(client) == 0);
    }
    alarm(TIMEOUT_SECONDS);
    while (waitpid(-1, NULL, __WALL) > 0)
        ;
    REQUIRE(errno == ECHILD);
}

static void shut_for_reading(void)
{
    char byte;
    deliver("unread");
    REQUIRE(shutdown(server, SHUT_RD) == 0 && fdopen(server, "r"));
    take_text(server, "unread");
    REQUIRE(read(server, &byte, 1) == 0);
    /* Linux goes on receiving. */
    put_text(client, "!");
    for (time_t deadline = time(NULL) + TIMEOUT_SECONDS; read(server, &byte, 1) == 0; usleep(1000))
        REQUIRE(time(NULL) < deadline);
    REQUIRE(shutdown(server, SHUT_WR) == 0 && read(client, &byte, 1) == 0);
    OBSERVE(shutdown(server, SHUT_RDWR));
    OBSERVE(getpeername(server, &(struct sockaddr){ 0 }, &(socklen_t){ sizeof(struct sockaddr) }));
}

const struct scenario scenarios[] = {
    { SCENARIO(addresses_in_programs), .test = "new_programs_see_the_real_addresses" },
    { SCENARIO(addresses_of_each_family), .test = "new_programs_see_addresses_of_each_family",
        .not_on_nic = "the scenario's network namespaces have no NIC" },
    { SCENARIO(addresses_in_a_receiver), .test = "a_receiver_sees_the_real_addresses" },
    { SCENARIO(addresses_after_a_reset), .test = "a_reset_takes_the_peers_address_only" },
    { SCENARIO(addresses_after_a_disconnect), .test = "a_disconnect_ends_the_old_addresses" },
    { SCENARIO(port_after_a_disconnect), .test = "a_disconnected_proxy_keeps_the_real_port" },
    { SCENARIO(another_holder_connects_elsewhere), .test = "another_holders_disconnect_ends_the_old_addresses" },
    { SCENARIO(calls_of_a_proxy_are_denied), .test = "a_filter_that_rules_a_proxy_out_keeps_the_stream" },
    { SCENARIO(unreachable_relay), .test = "an_unreachable_relay_never_gives_an_end_of_file" },
    { SCENARIO(loopback_is_down), .test = "a_proxy_needs_no_loopback",
        .not_on_nic = "the scenario's network namespaces have no NIC" },
    { SCENARIO(relay_ends_with_its_connection), .test = "a_relay_ends_with_its_connection" },
    { SCENARIO(remote_peer), .test = "a_remote_peer_never_looks_local",
        .not_on_nic = "the scenario's network namespaces have no NIC" },
    { SCENARIO(remote_peer_with_no_namespaces), .test = "a_remote_peer_never_looks_local_where_namespaces_are_denied",
        .not_on_nic = "the scenario's network namespaces have no NIC" },
    { SCENARIO(shut_for_reading), .test = "a_shutdown_for_reading_is_not_the_peers_close" },
    { 0 },
};

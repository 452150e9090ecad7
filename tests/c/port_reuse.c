/* Sockets that outlive their connections, and new connections that have a dead one's addresses. */
#include "connection.h"
#include "transcript.h"

#include <fcntl.h>

/* Enough calls to take a socket through every step of its upgrade, and a few past it. */
enum { FIRST_STEP = 94, LAST_STEP = 104 };

static struct sockaddr_in address, source;
static int listener;

static int disconnect(int socket)
{
    return connect(socket, &(struct sockaddr){ .sa_family = AF_UNSPEC }, sizeof(struct sockaddr));
}

static void close_with_reset(int socket)
{
    REQUIRE(setsockopt(socket, SOL_SOCKET, SO_LINGER, &(struct linger){ 1, 0 }, sizeof(struct linger)) == 0);
    REQUIRE(close(socket) == 0);
}

static void await(int socket, short events)
{
    REQUIRE(poll(&(struct pollfd){ socket, events, 0 }, 1, 1000 * TIMEOUT_SECONDS) == 1);
}

static void accept_server(void)
{
    int on = 1;
    REQUIRE((server = accept(listener, NULL, NULL)) >= 0);
    REQUIRE(setsockopt(server, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on) == 0);
    REQUIRE(setsockopt(client, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on) == 0);
}

/* Every call gives a pair with the same addresses. */
static void bind_client(void)
{
    int on = 1;
    socklen_t length = sizeof source;
    if (!listener) {
        signal(SIGPIPE, SIG_IGN);
        listener = open_listener(&address);
        source = address;
        source.sin_port = 0;
    }
    client = socket(AF_INET, SOCK_STREAM, 0);
    REQUIRE(setsockopt(client, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on) == 0);
    REQUIRE(bind(client, &source, length) == 0 && getsockname(client, &source, &length) == 0);
}

static void connect_same_ports(void)
{
    bind_client();
    REQUIRE(connect(client, &address, sizeof address) == 0);
    accept_server();
}

/* Leaves one end dead and open after that many calls, and returns it. Its peer has made `peer_calls`. */
static int kill_after(bool is_server, int calls, int peer_calls)
{
    connect_same_ports();
    int dead = is_server ? server : client, peer = is_server ? client : server;
    for (int call = 0; call < calls; call++) {
        put_text(dead, "d");
        if (call < peer_calls)
            put_text(peer, "p");
    }
    close_with_reset(peer);
    return dead;
}

static int zombie;

static void round_trip_beside_the_zombie(void)
{
    char byte;
    REQUIRE(write(zombie, "z", 1) < 0 || nic_address());
    REQUIRE(recv(zombie, &byte, 1, MSG_DONTWAIT) <= 0 || byte == 'p');
    one_round_trip();
}

static void at_every_step(bool is_busy)
{
    for (int variant = 0; variant < 4; variant++)
        for (int calls = FIRST_STEP; calls <= LAST_STEP; calls += nic_address() ? 5 : 1) {
            zombie = kill_after(variant & 1, calls, variant & 2 ? calls - 2 : 0);
            connect_same_ports();
            if (is_busy)
                prove_ring_by(client, round_trip_beside_the_zombie);
            else
                prove_prompt_upgrade();
            close_with_reset(client);
            REQUIRE(close(server) == 0 && close(zombie) == 0);
        }
}

static void beside_a_busy_dead_socket(void)
{
    at_every_step(true);
}

static void beside_an_idle_dead_socket(void)
{
    at_every_step(false);
}

static void connect_again_after_a_disconnect(void)
{
    connect_same_ports();
    for (int life = 0; life < 3; life++) {
        prove_prompt_upgrade();
        put_text(server, "dropped");
        await(client, POLLIN);
        if (life == 1)
            REQUIRE(shutdown(client, SHUT_WR) == 0);
        OBSERVE(disconnect(client));
        await(server, 0);
        OBSERVE(write(server, "nowhere", 7));
        OBSERVE(connect(client, &address, sizeof address));
        accept_server();
    }
    prove_prompt_upgrade();
}

/* Linux disconnects a dead socket in the call that reports on its non-blocking `connect`. */
static void connect_again_after_a_reset(void)
{
    bind_client();
    for (int trips = 1; trips <= WARM_UP_ROUND_TRIPS; trips *= 10) {
        REQUIRE(fcntl(client, F_SETFL, O_NONBLOCK) == 0);
        OBSERVE(connect(client, &address, sizeof address));
        REQUIRE(fcntl(client, F_SETFL, 0) == 0);
        accept_server();
        round_trips(trips);
        put_text(server, "dropped");
        close_with_reset(server);
        await(client, 0);
        OBSERVE(connect(client, &address, sizeof address));
    }
    OBSERVE(connect(client, &address, sizeof address));
    accept_server();
    prove_prompt_upgrade();
}

static void connect_again_after_a_refusal(void)
{
    bind_client();
    REQUIRE(shutdown(listener, SHUT_RD) == 0);
    OBSERVE(connect(client, &address, sizeof address));
    /* The port was the kernel's choice, and so was given up. */
    socklen_t length = sizeof address;
    REQUIRE(listen(listener, 1) == 0 && getsockname(listener, &address, &length) == 0);
    OBSERVE(connect(client, &address, sizeof address));
    accept_server();
    prove_prompt_upgrade();
}

static void echo_itself(void)
{
    pass_byte(client, client, 'a');
}

static void connect_to_itself(void)
{
    bind_client();
    REQUIRE(connect(client, &source, sizeof source) == 0);
    prove_tcp_by(client, echo_itself);
}

const struct scenario scenarios[] = {
    { SCENARIO(beside_a_busy_dead_socket), .test = "a_dead_socket_that_is_still_used_never_joins_a_new_connection" },
    { SCENARIO(beside_an_idle_dead_socket), .test = "an_idle_dead_socket_does_not_delay_a_new_connection" },
    { SCENARIO(connect_again_after_a_disconnect), .test = "a_disconnected_socket_connects_and_upgrades_again" },
    { SCENARIO(connect_again_after_a_reset), .test = "a_reset_socket_connects_and_upgrades_again" },
    { SCENARIO(connect_again_after_a_refusal), .test = "a_refused_socket_reaches_a_listener_that_listens_again" },
    { SCENARIO(connect_to_itself), .test = "a_self_connection_works_on_tcp" },
    { 0 },
};

/* Steps that make, inspect and end the connection. */
#include "peer.h"
#include "../tcp_counts.h"
#include <netdb.h>
#include <netinet/in.h>

static int listener = -1;
/* Options for the next socket. */
static int reuse_address, type_of_service;

/* ADDRESS PORT */
static struct addrinfo *next_address(void)
{
    struct addrinfo *found, hints = { .ai_flags = AI_NUMERICHOST | AI_NUMERICSERV, .ai_socktype = SOCK_STREAM };
    const char *host = next_word(), *port = next_word();
    if (getaddrinfo(host, port, &hints, &found) != 0)
        fail("bad-address");
    return found;
}

static void set_option(int descriptor, int level, int name, int value)
{
    checked(setsockopt(descriptor, level, name, &value, sizeof value));
}

static int open_socket(int family)
{
    int descriptor = checked(socket(family, SOCK_STREAM, 0));
    if (reuse_address)
        set_option(descriptor, SOL_SOCKET, SO_REUSEADDR, 1);
    if (type_of_service)
        set_option(descriptor, IPPROTO_IP, IP_TOS, type_of_service);
    return descriptor;
}

static int open_bound_socket(void)
{
    struct addrinfo *address = next_address();
    int descriptor = open_socket(address->ai_family);
    checked(bind(descriptor, address->ai_addr, address->ai_addrlen));
    return descriptor;
}

static void reuse_step(void)
{
    reuse_address = 1;
}

static void tos_step(void)
{
    type_of_service = next_number();
}

static void bind_step(void)
{
    connection = open_bound_socket();
}

static void listen_step(void)
{
    listener = open_bound_socket();
    checked(listen(listener, 1));
}

/* Reports the port that the connection came from. */
static void accept_step(void)
{
    /* Both families keep the port in the same place. */
    struct sockaddr_in6 from;
    socklen_t length = sizeof from;
    connection = checked(accept(listener, (struct sockaddr *)&from, &length));
    set_option(connection, IPPROTO_TCP, TCP_NODELAY, 1);
    report(ntohs(from.sin6_port));
}

static void connect_step(void)
{
    struct addrinfo *address = next_address();
    if (connection < 0)
        connection = open_socket(address->ai_family);
    checked(connect(connection, address->ai_addr, address->ai_addrlen));
    set_option(connection, IPPROTO_TCP, TCP_NODELAY, 1);
}

/* Reports the kernel's counts of the bytes written to TCP and received from it, but for keep-alives. */
static void tcp_step(void)
{
    struct tcp_counts counts = tcp_counts(connection);
    report(counts.written);
    report(counts.received);
}

static void shutdown_step(void)
{
    checked(shutdown(connection, SHUT_WR));
}

static void close_step(void)
{
    checked(close(connection));
    connection = -1;
}

const struct step connect_steps[] = {
    { "reuse", reuse_step },     { "tos", tos_step },           { "bind", bind_step },
    { "listen", listen_step },   { "accept", accept_step },     { "connect", connect_step },
    { "tcp", tcp_step },         { "shutdown", shutdown_step }, { "close", close_step },
    { 0 },
};

/* Connecting, names and options. The transcript must be that of kernel TCP. */
#include "cases.h"

static void show_address(struct address at) {
    char text[INET6_ADDRSTRLEN];
    void *host = at.any.sa_family == AF_INET ? (void *)&at.v4.sin_addr : &at.v6.sin6_addr;
    printf("%s, %s port, %d bytes\n", inet_ntop(at.any.sa_family, host, text, sizeof text),
           at.v4.sin_port ? "a" : "no", at.length);
}

static void unconnected(void) {
    int fd = new_socket(0);
    struct address at = name_of(fd);
    char byte;
    show_address(at);
    SHOW(rgetpeername(fd, &at.any, &at.length));
    SHOW(rread(fd, &byte, 1));
    SHOW(rsend(fd, "x", 1, MSG_NOSIGNAL));
    SHOW(raccept(fd, NULL, NULL));
    SHOW(events_now(fd));
    SHOW(rshutdown(fd, SHUT_RDWR));
}

static void bad_arguments(void) {
    int fd = new_socket(0), v6 = rsocket(AF_INET6, SOCK_STREAM, IPPROTO_TCP), value = 1;
    struct address at = address_of(own_host(), 0), other = address_of("::1", 0);
    socklen_t length = sizeof value, negative = -1;
    SHOW(rsocket(12345, SOCK_STREAM, 0));
    SHOW(rsocket(AF_INET, SOCK_STREAM, IPPROTO_UDP));
    SHOW(rsocket(AF_INET, SOCK_STREAM | 0x100, 0));
    SHOW(rbind(fd, nothing, at.length));
    SHOW(rbind(fd, &at.any, 3));
    SHOW(rbind(fd, &at.any, negative));
    SHOW(rbind(fd, &other.any, other.length));
    SHOW(rbind(v6, &at.any, at.length));
    SHOW(rconnect(fd, nothing, at.length));
    SHOW(rconnect(fd, &at.any, 3));
    SHOW(rconnect(fd, &other.any, other.length));
    SHOW(rgetsockname(fd, nothing, &at.length));
    SHOW(rgetsockname(fd, &at.any, nothing));
    SHOW(rgetsockname(fd, &at.any, &negative));
    SHOW(rsetsockopt(fd, SOL_SOCKET, SO_REUSEADDR, nothing, length));
    SHOW(rsetsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &value, 1));
    SHOW(rsetsockopt(fd, SOL_SOCKET, SO_RCVTIMEO, &value, length));
    SHOW(rgetsockopt(fd, SOL_SOCKET, SO_ERROR, nothing, &length));
    SHOW(rgetsockopt(fd, SOL_SOCKET, SO_ERROR, &value, nothing));
    SHOW(set_number(fd, SOL_SOCKET, 12345, 1));
    SHOW(number(fd, SOL_SOCKET, 12345));
    SHOW(set_number(fd, IPPROTO_TCP, TCP_KEEPIDLE, 0));
    SHOW(set_number(fd, IPPROTO_IPV6, IPV6_V6ONLY, 1));
    struct pair pair = new_pair();
    SHOW(rgetpeername(pair.client, nothing, &at.length));
    SHOW(rgetpeername(pair.client, &at.any, nothing));
}

static void ports(void) {
    int listener = listening(new_socket(0)), fd = new_socket(0);
    struct address at = name_of(listener), foreign = address_of("198.51.100.7", 0);
    SHOW(rbind(fd, &at.any, at.length));
    SHOW(rbind(fd, &foreign.any, foreign.length));
    SHOW(rbind(listener, &at.any, at.length));
    SHOW(rlisten(listener, -1));
    SHOW(call_on(listener, listener));
    SHOW(rclose(listener));
    SHOW(rbind(fd, &at.any, at.length));

    int unbound = new_socket(0);
    SHOW(rlisten(unbound, 1));
    show_address(name_of(unbound));
    SHOW(rclose(unbound));
}

static void nobody_listening(void) {
    int silent = bound(new_socket(0)), fd = new_socket(0), eager = new_socket(SOCK_NONBLOCK);
    SHOW(call_on(fd, silent));
    SHOW(call_on(eager, silent));
    SHOW(await(eager, POLLOUT));
    SHOW(number(eager, SOL_SOCKET, SO_ERROR));
    SHOW(number(eager, SOL_SOCKET, SO_ERROR));
    SHOW(rlisten(silent, 1));
    SHOW(call_on(fd, silent));
}

static void connecting_without_waiting(void) {
    int listener = listening(new_socket(SOCK_NONBLOCK)), fd = new_socket(SOCK_NONBLOCK);
    SHOW(raccept(listener, NULL, NULL));
    SHOW(events_now(listener));
    SHOW(call_on(fd, listener));
    SHOW(await(fd, POLLOUT));
    SHOW(number(fd, SOL_SOCKET, SO_ERROR));
    SHOW(call_on(fd, listener));
    SHOW(call_on(fd, listener));
    SHOW(rlisten(fd, 1));
    SHOW(await(listener, POLLIN));
    int server = raccept(listener, NULL, NULL);
    SHOW(rfcntl(server, F_GETFL));
    SHOW(rfcntl(server, F_GETFD));
    SHOW(events_now(listener));
}

static void show_names(const char *listener_host, const char *client_host) {
    struct address at = address_of(listener_host, 0), told = {.length = sizeof told.v6};
    int listener = rsocket(at.any.sa_family, SOCK_STREAM, 0);
    CHECK(rbind(listener, &at.any, at.length) == 0 && rlisten(listener, 1) == 0);
    at = address_of(client_host, name_of(listener).v4.sin_port);
    int client = rsocket(at.any.sa_family, SOCK_STREAM, 0);
    SHOW(rconnect(client, &at.any, at.length));
    int server = raccept(listener, &told.any, &told.length);
    show_address(told);
    show_address(name_of(client));
    show_address(name_of(server));
    SHOW(told.v4.sin_port == name_of(client).v4.sin_port);
    told.length = sizeof told.v6;
    SHOW(rgetpeername(client, &told.any, &told.length));
    show_address(told);
    SHOW(told.v4.sin_port == at.v4.sin_port);
    memset(&told, 0, sizeof told);
    told.length = 2;
    SHOW(rgetpeername(server, &told.any, &told.length));
    show_address(told);
    CHECK(rclose(listener) == 0);
}

static void names(void) {
    char mapped[64];
    snprintf(mapped, sizeof mapped, "::ffff:%s", own_host());
    show_names(own_host(), own_host());
    show_names(own_host(), mapped);
    show_names(mapped, own_host());

    int only = rsocket(AF_INET6, SOCK_STREAM, 0), other = rsocket(AF_INET6, SOCK_STREAM, 0);
    struct address at = address_of(mapped, name_of(listening(new_socket(0))).v4.sin_port);
    SHOW(set_number(only, IPPROTO_IPV6, IPV6_V6ONLY, 1));
    SHOW(rconnect(only, &at.any, at.length));
    SHOW(rlisten(other, 1));
    SHOW(set_number(other, IPPROTO_IPV6, IPV6_V6ONLY, 1));
    SHOW(rclose(other));
}

static void show_options(int fd) {
    struct linger linger;
    struct timeval limit;
    struct tcp_info info;
    SHOW(number(fd, SOL_SOCKET, SO_TYPE));
    SHOW(number(fd, SOL_SOCKET, SO_DOMAIN));
    SHOW(number(fd, SOL_SOCKET, SO_ACCEPTCONN));
    SHOW(number(fd, SOL_SOCKET, SO_REUSEADDR));
    SHOW(number(fd, SOL_SOCKET, SO_KEEPALIVE));
    SHOW(number(fd, IPPROTO_TCP, TCP_NODELAY));
    SHOW(number(fd, IPPROTO_TCP, TCP_KEEPIDLE));
    SHOW(number(fd, IPPROTO_IP, IP_TOS));
    SHOW(rgetsockopt(fd, SOL_SOCKET, SO_LINGER, &linger, &(socklen_t){sizeof linger}));
    SHOW(rgetsockopt(fd, SOL_SOCKET, SO_RCVTIMEO, &limit, &(socklen_t){sizeof limit}));
    SHOW(rgetsockopt(fd, IPPROTO_TCP, TCP_INFO, &info, &(socklen_t){sizeof info}));
    printf("%d %d %ld %d\n", linger.l_onoff, linger.l_linger, limit.tv_sec, info.tcpi_state);
}

static void options(void) {
    int listener = new_socket(SOCK_CLOEXEC);
    show_options(listener);
    SHOW(set_number(listener, SOL_SOCKET, SO_REUSEADDR, 7));
    SHOW(set_number(listener, SOL_SOCKET, SO_KEEPALIVE, 1));
    SHOW(set_number(listener, IPPROTO_TCP, TCP_NODELAY, 1));
    SHOW(set_number(listener, IPPROTO_TCP, TCP_KEEPIDLE, 33));
    SHOW(set_number(listener, IPPROTO_IP, IP_TOS, 0x28));
    SHOW(set_number(listener, SOL_SOCKET, SO_RCVBUF, 1 << 16));
    SHOW(set_number(listener, SOL_SOCKET, SO_SNDBUF, 1 << 16));
    SHOW(rsetsockopt(listener, SOL_SOCKET, SO_LINGER, &(struct linger){1, 5}, 8));
    SHOW(rsetsockopt(listener, SOL_SOCKET, SO_RCVTIMEO, &(struct timeval){90, 0}, 16));
    SHOW(rfcntl(listener, F_GETFD));
    SHOW(rfcntl(listener, F_SETFD, 0));
    SHOW(rfcntl(listener, F_GETFD));
    show_options(listening(listener));
    struct pair pair = join(new_socket(0), listener);
    show_options(pair.server);
    SHOW(number(pair.server, SOL_SOCKET, SO_RCVBUF));
    SHOW(number(pair.server, SOL_SOCKET, SO_SNDBUF));
}

MAIN(CASE(unconnected), CASE(bad_arguments), CASE(ports), CASE(nobody_listening),
     CASE(connecting_without_waiting), CASE(names), CASE(options))

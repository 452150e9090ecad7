/* An echo server and its client. Start the first, and give the second the port that it prints:
 *
 *     cc echo.c -o echo $(pkg-config --cflags --libs rsocket)
 *     ./echo serve 127.0.0.1 0
 *     ./echo call 127.0.0.1 PORT hello
 */
#include <err.h>
#include <netdb.h>
#include <rsocket.h>
#include <stdio.h>
#include <string.h>

static int serve(int listener, const struct addrinfo *at) {
    struct sockaddr_storage own;
    socklen_t length = sizeof own;
    char port[NI_MAXSERV], bytes[4096];
    if (rbind(listener, at->ai_addr, at->ai_addrlen) || rlisten(listener, 16) ||
        rgetsockname(listener, (struct sockaddr *)&own, &length))
        err(1, "cannot listen");
    getnameinfo((struct sockaddr *)&own, length, NULL, 0, port, sizeof port, NI_NUMERICSERV);
    printf("listening on port %s\n", port);
    fflush(stdout);

    for (int peer; (peer = raccept(listener, NULL, NULL)) >= 0; rclose(peer))
        for (ssize_t count; (count = rread(peer, bytes, sizeof bytes)) > 0;)
            rwrite(peer, bytes, count);
    err(1, "cannot accept");
}

static int call(int fd, const struct addrinfo *at, const char *text) {
    char bytes[4096];
    ssize_t count;
    if (rconnect(fd, at->ai_addr, at->ai_addrlen))
        err(1, "cannot connect");
    if (rwrite(fd, text, strlen(text)) < 0 || rshutdown(fd, SHUT_WR))
        err(1, "cannot write");
    while ((count = rread(fd, bytes, sizeof bytes)) > 0)
        fwrite(bytes, 1, count, stdout);
    if (count < 0)
        err(1, "cannot read");
    putchar('\n');
    return rclose(fd);
}

int main(int count, char **words) {
    int serves = count == 4 && !strcmp(words[1], "serve");
    if (!serves && (count != 5 || strcmp(words[1], "call")))
        errx(2, "usage: echo serve HOST PORT, or echo call HOST PORT TEXT");
    struct addrinfo hints = {.ai_socktype = SOCK_STREAM}, *at;
    int failure = getaddrinfo(words[2], words[3], &hints, &at);
    if (failure)
        errx(1, "%s: %s", words[2], gai_strerror(failure));
    int fd = rsocket(at->ai_family, SOCK_STREAM, 0);
    if (fd < 0)
        err(1, "cannot make a socket");
    return serves ? serve(fd, at) : call(fd, at, words[4]);
}

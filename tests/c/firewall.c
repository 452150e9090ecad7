/* Connections behind a stateful firewall, which tests/system/firewall.rs sets up. */
#include "connection.h"
#include "transcript.h"
#include <linux/sockios.h>
#include <sys/ioctl.h>

/* Longer than the firewall remembers an idle flow. */
enum { BUSY_MILLISECONDS = 4000 };

static void stream_for_longer_than_it_remembers(void)
{
    struct timeval limit = { .tv_sec = TIMEOUT_SECONDS / 2 };
    char byte;
    REQUIRE(setsockopt(server, SOL_SOCKET, SO_RCVTIMEO, &limit, sizeof limit) == 0);
    unsigned long long before = tcp_bytes(client);
    for (int count = 0; count < BUSY_MILLISECONDS / 10; count++) {
        pass_byte(client, server, (char)count);
        usleep(10000);
    }
    REQUIRE(!is_preloaded() || tcp_bytes(client) == before);
    REQUIRE(shutdown(client, SHUT_WR) == 0 && read(server, &byte, 1) == 0);
}

/* Upgrades a new pair, and then has the firewall drop all that its client sends. */
static void connect_and_block(void)
{
    struct sockaddr_in address;
    /* Starting it later would take the pair back to TCP. */
    FILE *nft = popen("nft -f -", "w");
    connect_pair();
    prove_ring();
    REQUIRE(setsockopt(client, IPPROTO_TCP, TCP_USER_TIMEOUT, &(int){ 500 }, sizeof(int)) == 0);
    REQUIRE(nft && getsockname(client, &address, &(socklen_t){ sizeof address }) == 0);
    fprintf(nft, "insert rule ip firewall input tcp sport %d drop\n", ntohs(address.sin_port));
    REQUIRE(pclose(nft) == 0);
}

static void block_a_stream(void)
{
    struct tcp_info at_start, at_end;
    long written = 0, received = 0;
    int queued;
    char byte = 0;
    connect_and_block();
    REQUIRE(getsockopt(server, IPPROTO_TCP, TCP_INFO, &at_start, &(socklen_t){ sizeof at_start }) == 0);
    for (time_t deadline = time(NULL) + TIMEOUT_SECONDS / 2; send(client, &byte, 1, MSG_NOSIGNAL) == 1; written++) {
        REQUIRE(time(NULL) < deadline);
        usleep(5000);
        while (recv(server, &byte, 1, MSG_DONTWAIT) == 1)
            received++;
    }
    REQUIRE(errno == ETIMEDOUT && received < written);
    REQUIRE(ioctl(client, SIOCOUTQ, &queued) == 0 && queued == written - received);
    REQUIRE(getsockopt(server, IPPROTO_TCP, TCP_INFO, &at_end, &(socklen_t){ sizeof at_end }) == 0);
    REQUIRE((long)(at_end.tcpi_bytes_received - at_start.tcpi_bytes_received) == received);
}

static void *echo(void *unused)
{
    char byte;
    while (read(server, &byte, 1) == 1)
        REQUIRE(write(server, &byte, 1) == 1);
    return unused;
}

static void block_requests(void)
{
    pthread_t thread;
    char byte = 0;
    connect_and_block();
    REQUIRE(pthread_create(&thread, NULL, echo, NULL) == 0);
    time_t deadline = time(NULL) + TIMEOUT_SECONDS / 2;
    while (write(client, &byte, 1) == 1 && read(client, &byte, 1) == 1)
        REQUIRE(time(NULL) < deadline && usleep(5000) == 0);
    REQUIRE(errno == ETIMEDOUT);
}

/* The kernel counts a segment that it has dropped on its way out as sent, each time that it tries. */
static void block_output_for_a_while(void)
{
    FILE *block = popen("nft -f -", "w"), *unblock = popen("nft -f -", "w");
    connect_pair();
    prove_ring();
    REQUIRE(block && fputs("add rule ip firewall output drop\n", block) >= 0 && pclose(block) == 0);
    usleep(1100000);
    put_text(client, "held ");
    put_text(client, "back");
    REQUIRE(recv(server, &(char){ 0 }, 1, MSG_DONTWAIT) == -1 && errno == EAGAIN);
    REQUIRE(unblock && fputs("flush chain ip firewall output\n", unblock) >= 0 && pclose(unblock) == 0);
    take_text(server, "held back");
    prove_ring();
}

const struct scenario scenarios[] = {
    { SCENARIO(stream_for_longer_than_it_remembers) },
    { SCENARIO(block_a_stream) },
    { SCENARIO(block_requests) },
    { SCENARIO(block_output_for_a_while) },
    { 0 },
};

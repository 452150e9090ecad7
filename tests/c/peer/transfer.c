/* Steps that send an endless pattern, and check that it is what arrives. */
#include "peer.h"
#include <poll.h>
#include <sys/epoll.h>
#include <time.h>

/* The period is prime, so that a slip by any number of ring lengths changes the bytes. */
enum { PERIOD = 262139, LARGEST_PIECE = 128 << 10, FULL_AFTER_MILLISECONDS = 1000 };

static unsigned char table[PERIOD + LARGEST_PIECE];
static size_t period;
/* 0 mixes every order of magnitude. */
static size_t piece_size;
static enum { BLOCKING, POLL, EPOLL } waiting;
static int epoll_set = -1;

static uint32_t random_word(uint64_t *state)
{
    *state = *state * 6364136223846793005u + 1442695040888963407u;
    return *state >> 32;
}

static const unsigned char *pattern(uint64_t offset)
{
    if (!period) {
        uint64_t state = 0;
        period = PERIOD;
        for (size_t index = 0; index < sizeof table; index++)
            table[index] = index < PERIOD ? random_word(&state) : table[index - PERIOD];
    }
    return table + offset % period;
}

static size_t next_piece(uint64_t most)
{
    static uint64_t state;
    size_t limit = LARGEST_PIECE >> random_word(&state) % 4 * 4;
    size_t size = piece_size ? piece_size : 1 + random_word(&state) % limit;
    return size < most ? size : most;
}

/* Called only after EAGAIN, so that a lost wake-up is a hang. */
static void wait_for(short events)
{
    struct pollfd entry = { .fd = connection, .events = events };
    struct epoll_event event = { .events = events == POLLIN ? EPOLLIN : EPOLLOUT };
    if (waiting == POLL) {
        checked(TEMP_FAILURE_RETRY(poll(&entry, 1, -1)));
    } else {
        checked(epoll_ctl(epoll_set, EPOLL_CTL_MOD, connection, &event));
        checked(TEMP_FAILURE_RETRY(epoll_wait(epoll_set, &event, 1, -1)));
    }
}

static bool would_block(ssize_t result)
{
    return result < 0 && errno == EAGAIN && waiting != BLOCKING;
}

static size_t read_some(void *buffer, size_t size)
{
    ssize_t count;
    while (would_block(count = read(connection, buffer, size)))
        wait_for(POLLIN);
    return checked(count);
}

static void send_bytes(uint64_t total)
{
    for (uint64_t end = sent + total; sent < end;) {
        ssize_t count = write(connection, pattern(sent), next_piece(end - sent));
        if (would_block(count))
            wait_for(POLLOUT);
        else
            sent += checked(count);
        update_ledger();
    }
}

static void receive_bytes(uint64_t total)
{
    static unsigned char buffer[LARGEST_PIECE];
    for (uint64_t end = received + total; received < end;) {
        size_t count = read_some(buffer, next_piece(end - received));
        if (count == 0)
            fail("end-of-file");
        if (memcmp(buffer, pattern(received), count) != 0)
            fail("wrong-bytes");
        received += count;
        update_ledger();
    }
}

static uint64_t milliseconds(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000 + now.tv_nsec / 1000000;
}

/* COUNT BYTES. Reports the milliseconds that the slowest took. */
static void round_trips(void (*first)(uint64_t), void (*second)(uint64_t))
{
    uint64_t count = next_number(), size = next_number(), slowest = 0;
    while (count--) {
        uint64_t start = milliseconds();
        first(size);
        second(size);
        uint64_t taken = milliseconds() - start;
        slowest = taken > slowest ? taken : slowest;
    }
    report(slowest);
}

static void ping_step(void)
{
    round_trips(send_bytes, receive_bytes);
}

static void pong_step(void)
{
    round_trips(receive_bytes, send_bytes);
}

static void send_step(void)
{
    send_bytes(next_number());
}

static void receive_step(void)
{
    receive_bytes(next_number());
}

/* Sends until the connection takes no more, and reports how much it took. */
static void fill_step(void)
{
    uint64_t before = sent;
    struct pollfd entry = { .fd = connection, .events = POLLOUT };
    for (;;) {
        ssize_t count = send(connection, pattern(sent), next_piece(LARGEST_PIECE), MSG_DONTWAIT);
        if (count >= 0 || errno != EAGAIN)
            sent += checked(count);
        else if (checked(poll(&entry, 1, FULL_AFTER_MILLISECONDS)) == 0)
            break;
    }
    report(sent - before);
}

/* BYTES. One write that may not wait, and so may take nothing. Reports how much it took. */
static void try_send_step(void)
{
    ssize_t count = send(connection, pattern(sent), next_number(), MSG_DONTWAIT);
    count = count < 0 && errno == EAGAIN ? 0 : checked(count);
    sent += count;
    report(count);
}

/* Requires that the program's epoll set has nothing to report. */
static void no_events_step(void)
{
    struct epoll_event event;
    if (checked(epoll_wait(epoll_set, &event, 1, 0)) != 0)
        fail("stray-event");
}

static void eof_step(void)
{
    char byte;
    if (read_some(&byte, 1) != 0)
        fail("extra-bytes");
}

/* Reads until the stream ends, and so always fails. */
static void drain_step(void)
{
    receive_bytes(UINT64_MAX - received);
}

static void await_input_step(void)
{
    struct pollfd entry = { .fd = connection, .events = POLLIN };
    checked(TEMP_FAILURE_RETRY(poll(&entry, 1, -1)));
}

/* MILLISECONDS */
static void pause_step(void)
{
    usleep(next_number() * 1000);
}

static void piece_step(void)
{
    size_t size = next_number();
    piece_size = size < LARGEST_PIECE ? size : LARGEST_PIECE;
}

/* What librdmacm's `rstream -T v` sends and expects. */
static void counting_pattern_step(void)
{
    period = 256;
    for (size_t index = 0; index < sizeof table; index++)
        table[index] = index;
}

static void use_poll_step(void)
{
    checked(fcntl(connection, F_SETFL, O_NONBLOCK));
    waiting = POLL;
}

static void use_epoll_step(void)
{
    struct epoll_event event = { .events = EPOLLIN };
    use_poll_step();
    epoll_set = checked(epoll_create1(EPOLL_CLOEXEC));
    checked(epoll_ctl(epoll_set, EPOLL_CTL_ADD, connection, &event));
    waiting = EPOLL;
}

static void use_blocking_step(void)
{
    checked(fcntl(connection, F_SETFL, 0));
    if (waiting == EPOLL)
        close(epoll_set);
    waiting = BLOCKING;
}

const struct step transfer_steps[] = {
    { "send", send_step },
    { "receive", receive_step },
    { "ping", ping_step },
    { "pong", pong_step },
    { "fill", fill_step },
    { "try-send", try_send_step },
    { "no-events", no_events_step },
    { "eof", eof_step },
    { "drain", drain_step },
    { "await-input", await_input_step },
    { "pause", pause_step },
    { "piece", piece_step },
    { "counting-pattern", counting_pattern_step },
    { "use-blocking", use_blocking_step },
    { "use-poll", use_poll_step },
    { "use-epoll", use_epoll_step },
    { 0 },
};

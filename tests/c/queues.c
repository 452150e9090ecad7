/* Sockets that are used through io_uring and Linux AIO, by way of libc's `syscall`. */
#include "connection.h"
#include "transcript.h"

#include <fcntl.h>
#include <linux/aio_abi.h>
#include <linux/io_uring.h>
#include <sys/mman.h>
#include <sys/syscall.h>

enum { ENTRIES = 8, NO_SQARRAY = 1 << 16 };

static int ring;
static struct io_uring_params parameters;
static char *words, bytes[16];
static struct io_uring_sqe *entries;

static unsigned *word(unsigned offset)
{
    return (unsigned *)(words + offset);
}

static void set_up(unsigned flags)
{
    parameters = (struct io_uring_params){ .flags = flags };
    REQUIRE((ring = syscall(SYS_io_uring_setup, ENTRIES, &parameters)) >= 0);
    words = mmap(NULL, 4096, PROT_READ | PROT_WRITE, MAP_SHARED, ring, IORING_OFF_SQ_RING);
    entries = mmap(NULL, 4096, PROT_READ | PROT_WRITE, MAP_SHARED, ring, IORING_OFF_SQES);
    REQUIRE(words != MAP_FAILED && entries != MAP_FAILED);
}

static struct io_uring_sqe *queue(struct io_uring_sqe entry)
{
    unsigned *tail = word(parameters.sq_off.tail), place = *tail % ENTRIES, index = place;
    /* An index array lets a program use its entries in any order. */
    if (!(parameters.flags & NO_SQARRAY))
        word(parameters.sq_off.array)[place] = index = ENTRIES - 1 - place;
    entries[index << !!(parameters.flags & IORING_SETUP_SQE128)] = entry;
    __atomic_store_n(tail, *tail + 1, __ATOMIC_RELEASE);
    return &entries[index << !!(parameters.flags & IORING_SETUP_SQE128)];
}

static long enter(unsigned count, unsigned awaited)
{
    return syscall(SYS_io_uring_enter, ring, count, awaited, IORING_ENTER_GETEVENTS | IORING_ENTER_SQ_WAKEUP, NULL, 0);
}

static int next_result(void)
{
    unsigned *head = word(parameters.cq_off.head);
    while (*head == __atomic_load_n(word(parameters.cq_off.tail), __ATOMIC_ACQUIRE))
        REQUIRE(enter(0, 1) == 0);
    int result = ((struct io_uring_cqe *)word(parameters.cq_off.cqes))[*head % parameters.cq_entries].res;
    __atomic_store_n(head, *head + 1, __ATOMIC_RELEASE);
    return result;
}

static int run(struct io_uring_sqe entry)
{
    queue(entry);
    REQUIRE(enter(1, 1) == 1);
    return next_result();
}

static struct io_uring_sqe transfer(int opcode, int fd, const void *buffer, unsigned length)
{
    return (struct io_uring_sqe){ .opcode = opcode, .fd = fd, .addr = (long)buffer, .len = length };
}

static struct io_uring_sqe change(int operation, int fd, struct epoll_event *event)
{
    return (struct io_uring_sqe){ .opcode = IORING_OP_EPOLL_CTL, .fd = epoll_set, .len = operation, .off = fd, .addr = (long)event };
}

static void receive_unread(struct io_uring_sqe entry)
{
    REQUIRE(run(entry) == 6 && memcmp(bytes, "unread", 6) == 0);
    prove_tcp_by(client, one_round_trip);
}

static void other_connections_upgrade(void)
{
    connect_pair();
    prove_ring();
}

static void send_between_writes(void)
{
    set_up(0);
    put_text(client, "A");
    REQUIRE(run(transfer(IORING_OP_SEND, client, "B", 1)) == 1);
    put_text(client, "C");
    take_text(server, "ABC");
    prove_tcp_by(client, one_round_trip);
    other_connections_upgrade();
}

static void receive_through_a_copy_of_the_ring(void)
{
    set_up(IORING_SETUP_SQE128);
    int first = ring;
    REQUIRE((ring = dup(first)) >= 0 && close(first) == 0);
    deliver("unread");
    receive_unread(transfer(IORING_OP_RECV, server, bytes, sizeof bytes));
    other_connections_upgrade();
}

static void splice_from_a_socket(void)
{
    int ends[2];
    set_up(0);
    deliver("unread");
    REQUIRE(pipe(ends) == 0);
    struct io_uring_sqe entry = { .opcode = IORING_OP_SPLICE, .fd = ends[1], .off = -1, .splice_off_in = -1, .len = 6, .splice_fd_in = server };
    REQUIRE(run(entry) == 6 && read(ends[0], bytes, sizeof bytes) == 6 && memcmp(bytes, "unread", 6) == 0);
}

static void register_a_socket(void)
{
    struct io_uring_sqe entry = transfer(IORING_OP_RECV, 0, bytes, sizeof bytes);
    set_up(0);
    deliver("unread");
    REQUIRE(syscall(SYS_io_uring_register, ring, IORING_REGISTER_FILES, &server, 1) == 0);
    entry.flags = IOSQE_FIXED_FILE;
    receive_unread(entry);

    other_connections_upgrade();
    deliver("unread");
    REQUIRE(run(transfer(IORING_OP_FILES_UPDATE, -1, &server, 1)) == 1);
    receive_unread(entry);
}

static void stay_on_tcp(void)
{
    connect_pair();
    prove_tcp_by(client, one_round_trip);
}

static void with_a_polling_thread(void)
{
    deliver("unread");
    set_up(IORING_SETUP_SQPOLL);
    receive_unread(transfer(IORING_OP_RECV, server, bytes, sizeof bytes));
    stay_on_tcp();
}

static void through_a_registered_ring(void)
{
    set_up(0);
    struct io_uring_rsrc_update update = { .offset = -1, .data = ring };
    REQUIRE(syscall(SYS_io_uring_register, ring, IORING_REGISTER_RING_FDS, &update, 1) == 1);
    deliver("unread");
    queue(transfer(IORING_OP_RECV, server, bytes, sizeof bytes));
    REQUIRE(syscall(SYS_io_uring_enter, update.offset, 1, 0, IORING_ENTER_REGISTERED_RING, NULL, 0) == 1);
    REQUIRE(next_result() == 6 && memcmp(bytes, "unread", 6) == 0);
    stay_on_tcp();
}

static void polled_round_trip(int polled)
{
    put_text(client, "x");
    REQUIRE(run((struct io_uring_sqe){ .opcode = IORING_OP_POLL_ADD, .fd = polled, .poll32_events = POLLIN }) == POLLIN);
    take_text(server, "x");
    pass_byte(server, client, 'y');
}

static void sleep_on_a_socket(void)
{
    set_up(0);
    for (int trip = 0; trip < 2 * WARM_UP_ROUND_TRIPS; trip++)
        polled_round_trip(server);
}

static void sleep_on_a_set(void)
{
    set_up(0);
    for (int pair = 0; pair < 2; pair++, connect_pair())
        for (int trip = 0; trip < 2 * WARM_UP_ROUND_TRIPS; trip++)
            polled_round_trip(epoll_set);
}

static void expect_event(unsigned long long data)
{
    struct epoll_event event;
    put_text(client, "x");
    REQUIRE(epoll_wait(epoll_set, &event, 1, 1000 * TIMEOUT_SECONDS) == 1 && event.data.u64 == data);
    take_text(server, "x");
}

/* What libuv does to start and stop watching a socket. */
static void libuv_round_trip(void)
{
    static struct epoll_event event = { .events = EPOLLIN };
    event.data.u64++;
    REQUIRE(run(change(EPOLL_CTL_ADD, server, &event)) == -EEXIST && run(change(EPOLL_CTL_MOD, server, &event)) == 0);
    expect_event(event.data.u64);
    REQUIRE(epoll_ctl(epoll_set, EPOLL_CTL_DEL, server, NULL) == 0 && run(change(EPOLL_CTL_ADD, server, &event)) == 0);
    pass_byte(server, client, 'y');
}

static void change_a_set(void)
{
    for (unsigned flags = 0; flags <= NO_SQARRAY; flags += NO_SQARRAY) {
        set_up(flags);
        REQUIRE(added_to_tcp(client, libuv_round_trip, 10) == (is_preloaded() ? 0 : 20));
        connect_pair();
        prove_ring_by(client, libuv_round_trip);
    }
}

static void change_a_set_in_one_batch(void)
{
    struct epoll_event first = { EPOLLIN, { .u64 = 1 } }, second = { EPOLLIN, { .u64 = 2 } };
    int operations[] = { EPOLL_CTL_ADD, EPOLL_CTL_DEL, EPOLL_CTL_DEL, EPOLL_CTL_MOD, EPOLL_CTL_ADD, EPOLL_CTL_ADD, 99 };
    struct io_uring_sqe *queued[7];
    set_up(0);
    for (int index = 0; index < 7; index++)
        queued[index] = queue(change(operations[index], server, index == 4 ? &second : &first));
    /* Told of more entries than there are, the kernel does not wait. */
    OBSERVE(enter(ENTRIES, ENTRIES));
    for (int index = 0; index < 7; index++)
        printf("operation %d: result %d, opcode %d\n", operations[index], next_result(), queued[index]->opcode);
    expect_event(2);
    REQUIRE(added_to_tcp(client, one_round_trip, 10) == (is_preloaded() ? 0 : 20));
}

static void change_a_set_in_a_chain(void)
{
    struct io_uring_sqe failing = transfer(IORING_OP_READ, -1, bytes, 1);
    set_up(0);
    failing.flags = IOSQE_IO_LINK;
    queue(failing);
    queue(change(EPOLL_CTL_DEL, server, NULL));
    REQUIRE(enter(2, 2) == 2 && next_result() == -EBADF && next_result() == -ECANCELED);
    expect_event(0);
}

static void close_then_open(void)
{
    set_up(0);
    put_text(client, "last");
    REQUIRE(run((struct io_uring_sqe){ .opcode = IORING_OP_CLOSE, .fd = client }) == 0);
    REQUIRE(fcntl(open("/tmp", O_TMPFILE | O_RDWR, 0600), F_DUPFD, client) >= 0);
    put_text(client, "for the file");
    REQUIRE(pread(client, bytes, sizeof bytes, 0) == 12);
    take_text(server, "last");
    REQUIRE(read(server, bytes, 1) == 0);
}

static void close_in_vain(void)
{
    set_up(0);
    deliver("unread");
    REQUIRE(run((struct io_uring_sqe){ .opcode = IORING_OP_CLOSE, .fd = server, .len = 1 }) == -EINVAL);
    take_text(server, "unread");
    prove_tcp_by(client, one_round_trip);
}

static void queue_more_than_is_submitted(void)
{
    set_up(0);
    queue((struct io_uring_sqe){ .opcode = IORING_OP_NOP });
    queue(change(EPOLL_CTL_DEL, server, NULL));
    queue((struct io_uring_sqe){ .opcode = IORING_OP_CLOSE, .fd = server });
    REQUIRE(enter(1, 1) == 1 && next_result() == 0);
    expect_event(0);
    REQUIRE(enter(2, 2) == 2 && next_result() == 0 && next_result() == 0 && read(client, bytes, 1) == 0);
}

/* A registered pipe stays open for as long as the ring lives. */
static void close_a_ring(void)
{
    int ends[2];
    set_up(0);
    REQUIRE(pipe(ends) == 0 && syscall(SYS_io_uring_register, ring, IORING_REGISTER_FILES, &ends[1], 1) == 0);
    REQUIRE(close(ends[1]) == 0 && munmap(words, 4096) == 0 && munmap(entries, 4096) == 0 && close(ring) == 0);
    while (read(ends[0], bytes, 1) != 0)
        REQUIRE(errno == EINTR);
    OBSERVE(enter(1, 0));
    other_connections_upgrade();
}

static void linux_aio(void)
{
    aio_context_t context = 0;
    struct iocb output = { .aio_lio_opcode = IOCB_CMD_PWRITE, .aio_fildes = client, .aio_buf = (long)"B", .aio_nbytes = 1 };
    struct iocb input = { .aio_lio_opcode = IOCB_CMD_POLL, .aio_fildes = server, .aio_buf = POLLIN };
    struct io_event events[2];
    REQUIRE(syscall(SYS_io_setup, 2, &context) == 0);
    deliver("A");
    REQUIRE(syscall(SYS_io_submit, context, 1, &(struct iocb *){ &input }) == 1);
    REQUIRE(syscall(SYS_io_getevents, context, 1, 1, events, NULL) == 1 && events[0].res & POLLIN);
    REQUIRE(syscall(SYS_io_submit, context, 1, &(struct iocb *){ &output }) == 1);
    put_text(client, "C");
    take_text(server, "ABC");
    prove_tcp_by(client, one_round_trip);
    other_connections_upgrade();
}

const struct scenario scenarios[] = {
    { SCENARIO(send_between_writes), .test = "a_send_through_io_uring_keeps_its_order" },
    { SCENARIO(receive_through_a_copy_of_the_ring), .test = "a_receive_through_a_copy_of_a_ring_gets_unread_bytes" },
    { SCENARIO(splice_from_a_socket), .test = "a_splice_through_io_uring_gets_unread_bytes" },
    { SCENARIO(register_a_socket), .test = "a_registered_socket_gets_unread_bytes" },
    { SCENARIO(with_a_polling_thread), .test = "sqpoll_keeps_the_process_on_tcp" },
    { SCENARIO(through_a_registered_ring), .test = "a_registered_ring_keeps_the_process_on_tcp" },
    { SCENARIO(sleep_on_a_socket), .test = "io_uring_hears_every_byte_of_a_socket" },
    { SCENARIO(sleep_on_a_set), .test = "io_uring_hears_every_event_of_a_set" },
    { SCENARIO(change_a_set), .test = "epoll_ctl_through_io_uring_stays_accelerated" },
    { SCENARIO(change_a_set_in_one_batch), .test = "a_batch_of_epoll_ctl_has_linuxs_results" },
    { SCENARIO(change_a_set_in_a_chain), .test = "a_cancelled_epoll_ctl_has_no_effect" },
    { SCENARIO(close_then_open), .test = "after_a_close_through_io_uring_a_write_reaches_the_next_file" },
    { SCENARIO(close_in_vain), .test = "a_close_that_io_uring_refuses_loses_no_byte" },
    { SCENARIO(queue_more_than_is_submitted), .test = "entries_that_are_not_submitted_yet_have_no_effect" },
    { SCENARIO(close_a_ring), .test = "a_closed_ring_lets_go_of_its_files" },
    { SCENARIO(linux_aio), .test = "linux_aio_sees_unread_bytes_and_keeps_its_order" },
    { 0 },
};

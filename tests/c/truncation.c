/* Buffers that map a truncated file, and the program's own SIGBUS. */
#include "connection.h"
#include "transcript.h"

#include <stdatomic.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/uio.h>

enum { LENGTH = 1 << 17 };

static int file;

static char *map_file(off_t kept)
{
    REQUIRE((file = memfd_create("truncated", 0)) >= 0 && ftruncate(file, LENGTH) == 0);
    char *bytes = mmap(NULL, LENGTH, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    REQUIRE(bytes != MAP_FAILED && ftruncate(file, kept) == 0);
    return bytes;
}

static void write_from_it(void)
{
    char *gone = map_file(0), *half = map_file(4096);
    struct iovec parts[] = { { "abc", 3 }, { gone, 10 } };
    for (int call = 0; call < 5; call++) {
        if (call < 3)
            OBSERVE(write(client, gone, (size_t[]){ 1, 1000, LENGTH }[call]));
        else if (call == 3)
            OBSERVE(send(client, half + 4000, 200, 0));
        else
            OBSERVE(writev(client, parts, 2));
        put_text(client, "next");
        take_text(server, "next");
        prove_ring();
    }
}

static void send_urgent_data_from_it(void)
{
    OBSERVE(send(client, map_file(0), 1, MSG_OOB));
    put_text(client, "next");
    take_text(server, "next");
}

/* The good bytes are more than the ring has room for, and less than the page that Linux copies at once. */
static void write_from_part_of_it(void)
{
    static char unread[6000];
    REQUIRE(write(client, unread, sizeof unread) == sizeof unread);
    OBSERVE(write(client, map_file(4096) + 1096, LENGTH / 2));
    REQUIRE(recv(server, unread, sizeof unread, MSG_WAITALL) == sizeof unread);
    put_text(client, "next");
    take_text(server, "next");
    prove_ring();
}

static void read_into_part_of_it(void)
{
    char start[2];
    struct iovec parts[] = { { start, sizeof start }, { map_file(0), 10 } };
    for (int is_left_over = 0; is_left_over < 2; is_left_over++) {
        deliver("kept");
        REQUIRE(!is_left_over || shutdown(server, SHUT_RD) == 0);
        OBSERVE(recvmsg(server, &(struct msghdr){ .msg_iov = parts, .msg_iovlen = 2 }, MSG_PEEK));
        OBSERVE(readv(server, parts, 2));
        take_text(server, "kept");
        if (!is_left_over) {
            deliver("ok");
            OBSERVE(readv(server, parts, 2));
            prove_ring();
        }
    }
}

static void read_into_it(void)
{
    char *gone = map_file(0);
    deliver("kept");
    OBSERVE(read(server, gone, 4));
    OBSERVE(recv(server, gone, 4, MSG_PEEK));
    OBSERVE(readv(server, &(struct iovec){ gone, LENGTH }, 1));
    take_text(server, "kept");
    prove_ring();
}

static void read_leftovers_into_it(void)
{
    char *gone = map_file(0);
    deliver("ring");
    REQUIRE(shutdown(client, SHUT_RD) == 0);
    put_text(client, "tcp");
    OBSERVE(read(server, gone, 4));
    take_text(server, "ring");
    OBSERVE(read(server, gone, 3));
    take_text(server, "tcp");
}

static atomic_bool is_done;

static void *truncate_again_and_again(void *unused)
{
    while (!is_done)
        REQUIRE(ftruncate(file, 0) == 0 && ftruncate(file, LENGTH) == 0);
    return unused;
}

static void write_while_it_is_truncated(void)
{
    static char received[LENGTH];
    char *bytes = map_file(LENGTH);
    pthread_t thread;
    REQUIRE(pthread_create(&thread, NULL, truncate_again_and_again, NULL) == 0);
    for (int round = 0; round < 50; round++) {
        ssize_t sent = write(client, bytes, 30000);
        REQUIRE(sent > 0 ? recv(server, received, sent, MSG_WAITALL) == sent : errno == EFAULT);
        round_trips(100);
    }
    is_done = true;
    REQUIRE(pthread_join(thread, NULL) == 0);
    prove_ring();
}

static sigjmp_buf escape;
static void *volatile fault_address;

static void note_address(int signal, siginfo_t *info, void *context)
{
    (void)context;
    fault_address = info->si_addr;
    siglongjmp(escape, signal);
}

static void observe_disposition(void)
{
    struct sigaction action;
    REQUIRE(sigaction(SIGBUS, NULL, &action) == 0);
    OBSERVE(action.sa_handler == SIG_DFL);
    OBSERVE(action.sa_flags);
}

static void handle_its_own_faults(void)
{
    char *gone = map_file(0);
    struct sigaction action = { .sa_sigaction = note_address, .sa_flags = SA_SIGINFO | SA_RESETHAND };
    observe_disposition();
    REQUIRE(sigaction(SIGBUS, &action, NULL) == 0);
    OBSERVE(write(client, gone, 1));
    observe_disposition();
    prove_ring();
    if (sigsetjmp(escape, true) == 0)
        *(volatile char *)(gone + 7) = 1;
    REQUIRE(fault_address == gone + 7);
    observe_disposition();
    OBSERVE(write(client, gone, 1));
}

static void die_of_its_own_faults(void)
{
    char *gone = map_file(0);
    REQUIRE(setrlimit(RLIMIT_CORE, &(struct rlimit){ 0, 0 }) == 0);
    for (int is_sent = 0; is_sent < 2; is_sent++) {
        pid_t child = fork();
        if (child == 0)
            _exit(is_sent ? kill(getpid(), SIGBUS) : *(volatile char *)gone);
        REQUIRE(WTERMSIG(status_of(child)) == SIGBUS);
    }
    prove_ring_after_fork();
}

const struct scenario scenarios[] = {
    { SCENARIO(write_from_it), .test = "a_write_from_a_truncated_file_gives_efault" },
    { SCENARIO(send_urgent_data_from_it), .test = "urgent_data_from_a_truncated_file_gives_efault" },
    { SCENARIO(write_from_part_of_it), .test = "a_write_that_faults_part_way_sends_nothing" },
    { SCENARIO(read_into_part_of_it), .test = "a_read_that_faults_part_way_takes_nothing" },
    { SCENARIO(read_into_it), .test = "a_read_into_a_truncated_file_gives_efault_and_keeps_the_bytes" },
    { SCENARIO(read_leftovers_into_it), .test = "leftover_bytes_outlast_a_read_into_a_truncated_file" },
    { SCENARIO(write_while_it_is_truncated), .test = "a_file_may_be_truncated_during_a_write",
        .not_on_nic = "a post to a NIC cannot be abandoned, so its buffer is checked only beforehand" },
    { SCENARIO(handle_its_own_faults), .test = "a_programs_sigbus_handler_gets_only_its_own_faults" },
    { SCENARIO(die_of_its_own_faults), .test = "a_programs_own_sigbus_still_kills_it" },
    { 0 },
};

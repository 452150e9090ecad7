/* Reads and writes that no hook sees: those of stdio, of aio, and of a runtime such as Go's. */
#include "connection.h"
#include "transcript.h"

#include <aio.h>
#include <dlfcn.h>
#include <linux/io_uring.h>
#include <sys/syscall.h>
#include <wchar.h>

static char line[64];

static void a_stream_each_way(void)
{
    int number;
    deliver("first line\n4");
    FILE *input = fdopen(server, "r"), *output = fdopen(dup(server), "w");
    REQUIRE(fileno(input) == server && fgets(line, sizeof line, input) && strcmp(line, "first line\n") == 0);
    put_text(client, "2\n");
    REQUIRE(fscanf(input, "%d", &number) == 1 && number == 42 && fgetc(input) == '\n');
    put_text(server, "direct, ");
    REQUIRE(fprintf(output, "buffered %d", number) > 0 && fflush(output) == 0);
    take_text(client, "direct, buffered 42");
    prove_tcp_by(client, one_round_trip);
    REQUIRE(fclose(input) == 0 && fputs("at close", output) >= 0 && fclose(output) == 0);
    take_text(client, "at close");
    REQUIRE(read(client, line, 1) == 0);
}

static void a_wide_stream(void)
{
    wchar_t wide[16];
    deliver("wide\n");
    FILE *input = fdopen(server, "r");
    REQUIRE(fgetws(wide, 16, input) && wcscmp(wide, L"wide\n") == 0);
    prove_tcp_by(client, one_round_trip);
}

static void a_writing_stream_leaves_input_to_read(void)
{
    deliver("unread");
    FILE *output = fdopen(server, "w");
    REQUIRE(fputs("printed", output) >= 0 && fflush(output) == 0);
    take_text(client, "printed");
    take_text(server, "unread");
    prove_tcp_by(client, one_round_trip);
}

static void reopen_a_stream(void)
{
    FILE *stream = freopen("/dev/zero", "r", fdopen(server, "r"));
    REQUIRE(stream && fileno(stream) == server);
    REQUIRE(read(client, line, 1) == 0 && read(server, line, 8) == 8);
}

static void print_to_standard_output(void)
{
    int transcript = dup(STDOUT_FILENO);
    put_text(server, "ring, ");
    REQUIRE(dup2(server, STDOUT_FILENO) == STDOUT_FILENO && printf("printed\n") == 8);
    put_text(server, "written");
    REQUIRE(dup2(transcript, STDOUT_FILENO) == STDOUT_FILENO);
    take_text(client, "ring, printed\nwritten");
    prove_tcp_by(client, one_round_trip);
}

static void write_asynchronously(void)
{
    struct aiocb request = { .aio_fildes = client, .aio_buf = "queued", .aio_nbytes = 6 };
    put_text(client, "ring, ");
    REQUIRE(aio_write(&request) == 0);
    REQUIRE(aio_suspend(&(const struct aiocb *){ &request }, 1, NULL) == 0 && aio_return(&request) == 6);
    put_text(client, ", written");
    take_text(server, "ring, queued, written");
    prove_tcp_by(client, one_round_trip);
}

static void read_and_write_in_one_list(void)
{
    struct aiocb64 input = { server, LIO_READ, .aio_buf = line, .aio_nbytes = 6 };
    struct aiocb64 output = { client, LIO_WRITE, .aio_buf = "listed", .aio_nbytes = 6 };
    deliver("unread");
    REQUIRE(lio_listio64(LIO_WAIT, (struct aiocb64 *[]){ &input, NULL, &output }, 3, NULL) == 0);
    REQUIRE(aio_return64(&input) == 6 && memcmp(line, "unread", 6) == 0 && aio_return64(&output) == 6);
    take_text(server, "listed");
    prove_tcp_by(client, one_round_trip);
}

/* libc's own `syscall`, found past the preloaded one, is as invisible as an inline instruction. */
static long (*kernel)(long, ...);
static int raw, hooked;

static int open_listener_and_find_kernel(struct sockaddr_in *address)
{
    REQUIRE((kernel = dlsym(dlopen("libc.so.6", RTLD_NOW | RTLD_NOLOAD), "syscall")));
    return open_listener(address);
}

static void raw_round_trip(void)
{
    static char trip;
    trip++;
    REQUIRE(kernel(SYS_write, raw, &trip, 1) == 1 && read(hooked, line, 2) == 1);
    REQUIRE(write(hooked, line, 1) == 1 && kernel(SYS_read, raw, line + 1, 2) == 1 && line[1] == trip);
}

static void talk_and_close(void)
{
    prove_tcp_by(hooked, raw_round_trip);
    REQUIRE(kernel(SYS_close, raw) == 0 && read(hooked, line, 1) == 0);
}

static void raw_client(void)
{
    struct sockaddr_in address;
    int listener = open_listener_and_find_kernel(&address);
    raw = kernel(SYS_socket, AF_INET, SOCK_STREAM, 0);
    REQUIRE(kernel(SYS_connect, raw, &address, sizeof address) == 0);
    hooked = accept(listener, NULL, NULL);
    talk_and_close();
}

static void raw_server(void)
{
    struct sockaddr_in address;
    int listener = open_listener_and_find_kernel(&address);
    hooked = dial(&address);
    raw = kernel(SYS_accept4, listener, NULL, NULL, 0);
    talk_and_close();
}

static void raw_transfers_on_a_socket_from_libc(void)
{
    struct sockaddr_in address;
    int listener = open_listener_and_find_kernel(&address);
    raw = dial(&address);
    hooked = accept(listener, NULL, NULL);
    talk_and_close();
}

/* libc's own `poll` stands for the ring's own poll of the set, which no hook sees either. */
static void sleep_in_io_uring(void)
{
    struct io_uring_params parameters = { 0 };
    REQUIRE(syscall(SYS_io_uring_setup, 1, &parameters) >= 0);
    connect_pair();
    int (*unhooked_poll)(struct pollfd *, nfds_t, int) = dlsym(dlopen("libc.so.6", RTLD_NOW), "poll");
    for (int trip = 0; trip < 2 * WARM_UP_ROUND_TRIPS; trip++) {
        struct pollfd set = { .fd = epoll_set, .events = POLLIN };
        struct epoll_event event;
        char byte;
        REQUIRE(write(client, "x", 1) == 1 && unhooked_poll(&set, 1, 1000 * PATIENCE_SECONDS) == 1);
        REQUIRE(epoll_wait(epoll_set, &event, 1, 0) == 1 && read(server, &byte, 1) == 1);
        pass_byte(server, client, byte);
    }
}

const struct scenario scenarios[] = {
    { "sleep_in_io_uring", sleep_in_io_uring },
    { "a_stream_each_way", a_stream_each_way },
    { "a_wide_stream", a_wide_stream },
    { "a_writing_stream_leaves_input_to_read", a_writing_stream_leaves_input_to_read },
    { "reopen_a_stream", reopen_a_stream },
    { "print_to_standard_output", print_to_standard_output },
    { "write_asynchronously", write_asynchronously },
    { "read_and_write_in_one_list", read_and_write_in_one_list },
    { "raw_client", raw_client },
    { "raw_server", raw_server },
    { "raw_transfers_on_a_socket_from_libc", raw_transfers_on_a_socket_from_libc },
    { 0 },
};

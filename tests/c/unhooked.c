/* Reads and writes that no hook sees: libc's calls to itself, and those of code that is made at run time. */
#include "connection.h"
#include "transcript.h"

#include <aio.h>
#include <dirent.h>
#include <execinfo.h>
#include <fcntl.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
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

static void put_a_socket_under_a_stream(void)
{
    FILE *stream = fopen("/dev/null", "r");
    deliver("unread\n");
    REQUIRE(dup2(server, fileno(stream)) > STDERR_FILENO && fgets(line, sizeof line, stream));
    REQUIRE(strcmp(line, "unread\n") == 0);
    prove_tcp_by(client, one_round_trip);
}

static void put_a_socket_under_a_reopened_stream(void)
{
    FILE *stream = freopen("/dev/null", "w", tmpfile());
    put_text(client, "ring, ");
    REQUIRE(dup3(client, fileno(stream), 0) > STDERR_FILENO && fputs("printed", stream) >= 0 && fflush(stream) == 0);
    put_text(client, ", written");
    take_text(server, "ring, printed, written");
}

/* The new server's socket gets the fd that was closed under the stream. */
static void connect_under_a_stream(void)
{
    struct sockaddr_in address;
    int listener = open_listener(&address);
    client = dial(&address);
    FILE *stream = fopen("/dev/null", "r");
    REQUIRE(close(fileno(stream)) == 0 && (server = accept(listener, NULL, NULL)) == fileno(stream));
    prove_tcp_by(client, one_round_trip);
    put_text(client, "line\n");
    REQUIRE(fgets(line, sizeof line, stream) && strcmp(line, "line\n") == 0);
}

static void connect_after_streams_have_closed(void)
{
    FILE *streams[] = { fopen("/dev/null", "r"), tmpfile(), fdopen(dup(STDIN_FILENO), "r"), popen("true", "r") };
    REQUIRE(fclose(streams[0]) == 0 && fclose(streams[1]) == 0 && fclose(streams[2]) == 0 && pclose(streams[3]) == 0);
    for (int pair = 0; pair < 2; pair++) {
        connect_pair();
        prove_ring();
    }
}

static void pass_counters(void)
{
    eventfd_t counter;
    put_text(client, "A");
    REQUIRE(eventfd_write(client, 42) == 0);
    take_text(server, "A");
    REQUIRE(recv(server, line, sizeof counter, MSG_PEEK | MSG_WAITALL) == sizeof counter);
    REQUIRE(eventfd_read(server, &counter) == 0 && counter == 42);
}

static void write_counters(void)
{
    after_and_before_upgrade(pass_counters);
}

static void print_a_backtrace(void)
{
    put_text(client, "ring, ");
    backtrace_symbols_fd(&(void *){ (void *)0x10 }, 1, client);
    put_text(client, "written");
    take_text(server, "ring, [0x10]\nwritten");
}

static void close_under_a_folder(void)
{
    DIR *folder = opendir("/");
    int number = dirfd(folder);
    REQUIRE(dup2(client, number) == number && close(client) == 0 && closedir(folder) == 0);
    REQUIRE(fcntl(open("/dev/null", O_WRONLY), F_DUPFD, number) == number);
    put_text(number, "for the file");
    REQUIRE(read(server, line, 1) == 0);
}

/* Takes the fd last. No scan sees code that is made at run time. */
static long (*generated)(long, long, long, long);
static int raw, hooked;

static long kernel(long number, long a, const void *b, long c)
{
    return generated(a, (long)b, c, number);
}

static int open_listener_and_find_kernel(struct sockaddr_in *address)
{
#ifdef __x86_64__
    /* mov eax, ecx; xor r10d, r10d; syscall; ret */
    static const volatile unsigned char code[] = { 0x89, 0xc8, 0x45, 0x31, 0xd2, 0x0f, 0x05, 0xc3 };
#else
    /* mov x8, x3; mov x3, 0; svc 0; ret */
    static const volatile unsigned code[] = { 0xaa0303e8, 0xd2800003, 0xd4000001, 0xd65f03c0 };
#endif
    int file = memfd_create("code", MFD_CLOEXEC);
    REQUIRE(write(file, (const void *)code, sizeof code) == sizeof code);
    REQUIRE((generated = mmap(NULL, sizeof code, PROT_READ | PROT_EXEC, MAP_PRIVATE, file, 0)) != MAP_FAILED);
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
    REQUIRE(kernel(SYS_close, raw, NULL, 0) == 0 && read(hooked, line, 1) == 0);
}

static void raw_client(void)
{
    struct sockaddr_in address;
    int listener = open_listener_and_find_kernel(&address);
    raw = kernel(SYS_socket, AF_INET, (void *)SOCK_STREAM, 0);
    REQUIRE(kernel(SYS_connect, raw, &address, sizeof address) == 0);
    hooked = accept(listener, NULL, NULL);
    talk_and_close();
}

static void raw_server(void)
{
    struct sockaddr_in address;
    int listener = open_listener_and_find_kernel(&address);
    hooked = dial(&address);
    raw = kernel(SYS_accept4, listener, NULL, 0);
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

const struct scenario scenarios[] = {
    { SCENARIO(put_a_socket_under_a_stream), .test = "a_stream_reads_a_socket_that_dup2_puts_under_it" },
    { SCENARIO(put_a_socket_under_a_reopened_stream),
        .test = "a_reopened_stream_writes_in_order_to_a_socket_put_under_it" },
    { SCENARIO(connect_under_a_stream), .test = "a_socket_that_gets_a_streams_fd_stays_on_tcp" },
    { SCENARIO(connect_after_streams_have_closed), .test = "a_socket_that_gets_a_closed_streams_fd_upgrades" },
    { SCENARIO(write_counters), .test = "the_eventfd_functions_reach_the_ring" },
    { SCENARIO(print_a_backtrace), .test = "a_backtrace_reaches_a_socket_in_order" },
    { SCENARIO(close_under_a_folder), .test = "closedir_closes_a_socket" },
    { SCENARIO(a_stream_each_way), .test = "two_stdio_streams_share_a_socket" },
    { SCENARIO(a_wide_stream), .test = "a_wide_stream_gets_unread_bytes" },
    { SCENARIO(a_writing_stream_leaves_input_to_read), .test = "a_writing_stream_leaves_input_to_read" },
    { SCENARIO(reopen_a_stream), .test = "freopen_closes_a_socket" },
    { SCENARIO(print_to_standard_output), .test = "printf_reaches_a_socket_in_order" },
    { SCENARIO(write_asynchronously), .test = "aio_write_reaches_a_socket_in_order" },
    { SCENARIO(read_and_write_in_one_list), .test = "lio_listio_reads_and_writes_in_order" },
    { SCENARIO(raw_client), .test = "a_raw_client_works_on_tcp" },
    { SCENARIO(raw_server), .test = "a_raw_server_works_on_tcp" },
    { SCENARIO(raw_transfers_on_a_socket_from_libc), .test = "raw_transfers_keep_a_socket_from_libc_on_tcp" },
    { 0 },
};

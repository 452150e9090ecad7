/* Sends, on the Unix socket that is its standard input, a message and a file from a FUSE mount of its own.
 * It never answers for that file again, so each close of it waits until this program ends. It needs root. */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <linux/fuse.h>
#include <pthread.h>
#include <sched.h>
#include <stdio.h>
#include <string.h>
#include <sys/mount.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/uio.h>
#include <unistd.h>

static int device = -1;

/* With the device open, the exit would wait for ever for the file's last flush. */
#define REQUIRE(condition) ((condition) ? (void)0 : (perror(#condition), close(device), _exit(1)))

static void reply(const struct fuse_in_header *request, int error, const void *body, size_t length)
{
    struct fuse_out_header header = { sizeof header + length, -error, request->unique };
    struct iovec parts[] = { { &header, sizeof header }, { (void *)body, length } };
    REQUIRE(writev(device, parts, 2) == header.len);
}

/* Serves until the file has been opened, and closed once. */
static void *serve(void *unused)
{
    static union {
        struct fuse_in_header header;
        char bytes[1 << 17];
    } request;
    do {
        REQUIRE(read(device, &request, sizeof request) > 0);
        if (request.header.opcode == FUSE_INIT)
            reply(&request.header, 0, &(struct fuse_init_out){ .major = 7, .minor = 31 }, sizeof(struct fuse_init_out));
        else if (request.header.opcode == FUSE_OPEN)
            reply(&request.header, 0, &(struct fuse_open_out){ 0 }, sizeof(struct fuse_open_out));
        else
            reply(&request.header, request.header.opcode == FUSE_FLUSH ? 0 : ENOSYS, NULL, 0);
    } while (request.header.opcode != FUSE_FLUSH);
    return unused;
}

/* The program's argument is a file to mount over. */
int main(int count, char **arguments)
{
    char options[128], message[248] = "rscm\1\0\1";
    pthread_t server;
    REQUIRE(count == 2 && unshare(CLONE_NEWNS) == 0 && mount(NULL, "/", NULL, MS_REC | MS_PRIVATE, NULL) == 0);
    REQUIRE((device = open("/dev/fuse", O_RDWR)) >= 0);
    snprintf(options, sizeof options, "fd=%d,rootmode=%o,user_id=0,group_id=0", device, S_IFREG);
    REQUIRE(mount("stuck", arguments[1], "fuse", 0, options) == 0 && pthread_create(&server, NULL, serve, NULL) == 0);
    int file = open(arguments[1], O_WRONLY);
    REQUIRE(file >= 0);

    union {
        struct cmsghdr header;
        char space[CMSG_SPACE(sizeof file)];
    } control = { { CMSG_LEN(sizeof file), SOL_SOCKET, SCM_RIGHTS } };
    memcpy(CMSG_DATA(&control.header), &file, sizeof file);
    struct iovec part = { message, sizeof message };
    struct msghdr header = { .msg_iov = &part, .msg_iovlen = 1, .msg_control = &control, .msg_controllen = sizeof control };
    REQUIRE(sendmsg(0, &header, MSG_NOSIGNAL) == sizeof message && close(file) == 0 && pthread_join(server, NULL) == 0);
    REQUIRE(puts("sent") >= 0 && fflush(stdout) == 0);
    pause();
}

/* Namespaces, filters and passing fds, for scenarios that include connection.h and transcript.h first. */
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <net/if.h>
#include <sched.h>
#include <sys/ioctl.h>
#include <sys/prctl.h>
#include <sys/syscall.h>

#define COUNT(array) (sizeof(array) / sizeof *(array))

/* Any user but root needs a user namespace to make the others in. */
static inline int with_privilege(int flags)
{
    return geteuid() == 0 ? flags : flags | CLONE_NEWUSER;
}

/* Ends the scenario, with a warning, on a machine that forbids these namespaces. */
static inline void require_namespaces(int flags)
{
    pid_t child = fork();
    if (child == 0)
        _exit(unshare(with_privilege(flags)) != 0);
    if (status_of(child) != 0) {
        puts("warning: no namespace can be made here");
        exit(0);
    }
    prove_ring_after_fork();
}

static inline void write_file(const char *path, const char *text)
{
    FILE *file = fopen(path, "w");
    REQUIRE(file && fputs(text, file) >= 0 && fclose(file) == 0);
}

static inline void set_interface_flags(const char *name, short flags)
{
    struct ifreq request = { .ifr_flags = flags };
    int control = socket(AF_INET, SOCK_DGRAM, 0);
    strcpy(request.ifr_name, name);
    REQUIRE(ioctl(control, SIOCSIFFLAGS, &request) == 0 && close(control) == 0);
}

/* Moves to a network namespace in which `lo` is up, and this user can be told from others. */
static inline void enter_own_network(void)
{
    char map[32];
    uid_t user = geteuid();
    REQUIRE(unshare(with_privilege(CLONE_NEWNET)) == 0);
    snprintf(map, sizeof map, "0 %u 1", user);
    if (user != 0)
        write_file("/proc/self/uid_map", map);
    set_interface_flags("lo", IFF_UP);
}

static inline void filter_call(int number, unsigned action)
{
    struct sock_filter steps[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, 0),
        BPF_JUMP(BPF_JMP | BPF_JEQ, number, 0, 1),
        BPF_STMT(BPF_RET, action),
        BPF_STMT(BPF_RET, SECCOMP_RET_ALLOW),
    };
    REQUIRE(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0);
    REQUIRE(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){ COUNT(steps), steps }) == 0);
}

/* Sends `fd` in a message of one byte, or receives one if it is negative. */
static inline int carry_fd(int through, int fd)
{
    union { struct cmsghdr header; char space[CMSG_SPACE(sizeof fd)]; } control = {
        .header = { .cmsg_len = CMSG_LEN(sizeof fd), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS }
    };
    struct iovec byte = { (char[]){ 0 }, 1 };
    struct msghdr message = { .msg_iov = &byte, .msg_iovlen = 1, .msg_control = &control, .msg_controllen = sizeof control };
    memcpy(CMSG_DATA(&control.header), &fd, sizeof fd);
    REQUIRE((fd < 0 ? recvmsg(through, &message, 0) : sendmsg(through, &message, 0)) == 1);
    memcpy(&fd, CMSG_DATA(&control.header), sizeof fd);
    return fd;
}

static inline void send_fd(int through, int fd)
{
    carry_fd(through, fd);
}

static inline int receive_fd(int through)
{
    return carry_fd(through, -1);
}

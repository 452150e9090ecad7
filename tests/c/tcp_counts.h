/* The bytes that have crossed TCP, by sock_diag. Under the library, TCP_INFO counts ring bytes too. */
#include <errno.h>
#include <fcntl.h>
#include <netinet/in.h>
#include <linux/inet_diag.h>
#include <linux/rtnetlink.h>
#include <linux/sock_diag.h>
#include <linux/tcp.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

static bool is_preloaded(void)
{
    const char *libraries = getenv("LD_PRELOAD");
    return libraries && (strstr(libraries, "librsocket_preload.so") || strstr(libraries, "librsocket.so"));
}

/* Whether the sockets are native ones, which have no TCP under them. */
static inline bool has_native_sockets(void)
{
    return is_preloaded() && getenv("SCENARIO_NATIVE");
}

union any_address {
    struct sockaddr any;
    struct sockaddr_in v4;
    struct sockaddr_in6 v6;
};

static inline void name_end(const union any_address *end, __be16 *port, __be32 address[4])
{
    *port = end->v4.sin_port;
    if (end->any.sa_family == AF_INET)
        address[0] = end->v4.sin_addr.s_addr;
    else
        memcpy(address, &end->v6.sin6_addr, sizeof end->v6.sin6_addr);
}

/* Fails with no fd to spare, and before `socket` would: EMFILE there makes the library fall back. */
static inline ssize_t exchange_with_sock_diag(const struct nlmsghdr *request, void *reply, size_t room)
{
    int spare = open("/dev/null", O_RDONLY | O_CLOEXEC);
    if (spare < 0 || close(spare) != 0)
        return -1;
    int netlink = socket(AF_NETLINK, SOCK_RAW | SOCK_CLOEXEC, NETLINK_SOCK_DIAG);
    ssize_t length = send(netlink, request, request->nlmsg_len, 0) < 0 ? -1 : recv(netlink, reply, room, 0);
    close(netlink);
    return length;
}

/* Returns the socket's cookie, or zero if it has ended. For one of another network namespace it may find a twin. */
static inline unsigned long long ask_sock_diag(int socket, struct tcp_info *info)
{
    union any_address own, peer;
    struct {
        struct nlmsghdr header;
        struct inet_diag_req_v2 body;
    } request = {
        { .nlmsg_len = sizeof request, .nlmsg_type = SOCK_DIAG_BY_FAMILY, .nlmsg_flags = NLM_F_REQUEST },
        { .sdiag_protocol = IPPROTO_TCP, .idiag_ext = 1 << (INET_DIAG_INFO - 1), .id.idiag_cookie = { ~0u, ~0u } },
    };
    struct {
        struct nlmsghdr header;
        struct inet_diag_msg body;
        struct rtattr attributes[256];
    } reply;
    struct inet_diag_sockid *id = &request.body.id;
    if (getsockname(socket, &own.any, &(socklen_t){ sizeof own }) != 0 ||
        getpeername(socket, &peer.any, &(socklen_t){ sizeof peer }) != 0)
        return 0;
    request.body.sdiag_family = own.any.sa_family;
    name_end(&own, &id->idiag_sport, id->idiag_src);
    name_end(&peer, &id->idiag_dport, id->idiag_dst);
    getsockopt(socket, SOL_SOCKET, SO_BINDTOIFINDEX, &id->idiag_if, &(socklen_t){ sizeof id->idiag_if });
    int left = exchange_with_sock_diag(&request.header, &reply, sizeof reply) - sizeof reply.header - sizeof reply.body;
    if (left <= 0 || reply.header.nlmsg_type != SOCK_DIAG_BY_FAMILY)
        return 0;
    for (struct rtattr *next = reply.attributes; RTA_OK(next, left); next = RTA_NEXT(next, left))
        if (next->rta_type == INET_DIAG_INFO)
            memcpy(info, RTA_DATA(next), RTA_PAYLOAD(next) < sizeof *info ? RTA_PAYLOAD(next) : sizeof *info);
    /* A listener, or what is left in TIME_WAIT, has no segment size. */
    return info->tcpi_snd_mss ? (unsigned long long)reply.body.id.idiag_cookie[1] << 32 | reply.body.id.idiag_cookie[0] : 0;
}

/* The system call itself, by code that is made at run time, which the library neither hooks nor finds. */
static inline void ask_past_the_hooks(int socket, struct tcp_info *info)
{
#ifdef __x86_64__
    /* mov eax, r9d; mov r10, rcx; syscall; ret */
    static const volatile unsigned char code[] = { 0x44, 0x89, 0xc8, 0x49, 0x89, 0xca, 0x0f, 0x05, 0xc3 };
#else
    /* mov x8, x5; svc 0; ret */
    static const volatile unsigned code[] = { 0xaa0503e8, 0xd4000001, 0xd65f03c0 };
#endif
    char *page = mmap(NULL, sizeof code, PROT_READ | PROT_WRITE | PROT_EXEC, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    long (*call)(long, long, long, void *, socklen_t *, long) = (void *)page;
    if (page == MAP_FAILED)
        abort();
    memcpy(page, (const void *)code, sizeof code);
    __builtin___clear_cache(page, page + sizeof code);
    if (call(socket, IPPROTO_TCP, TCP_INFO, info, &(socklen_t){ sizeof *info }, SYS_getsockopt) != 0)
        abort();
    munmap(page, sizeof code);
}

/* The kernel's own counts, with the library's keep-alives. Returns the socket's cookie. */
static inline unsigned long long kernel_tcp_info(int socket, struct tcp_info *info)
{
    int error = errno;
    memset(info, 0, sizeof *info);
    unsigned long long cookie = 0;
    getsockopt(socket, SOL_SOCKET, SO_COOKIE, &cookie, &(socklen_t){ sizeof cookie });
    if (ask_sock_diag(socket, info) != cookie)
        ask_past_the_hooks(socket, info);
    errno = error;
    return cookie;
}

/* The library's period is a second, by a coarse clock. */
enum { KEEP_ALIVE_MILLISECONDS = 900, LONGEST_KEEP_ALIVE = 32 << 10, REMEMBERED_SOCKETS = 256 };

/* One direction of a socket at one moment. */
struct sample {
    unsigned long long bytes, segments, silent_milliseconds, milliseconds, keep_alive_bytes;
};

/* Takes what `now` adds for keep-alives if they explain all of it: one write for each second of silence. */
static inline unsigned long long without_keep_alives(struct sample *last, struct sample now, unsigned segment_size)
{
    unsigned long long added = now.bytes - last->bytes;
    unsigned long long silent = last->silent_milliseconds;
    silent = silent < KEEP_ALIVE_MILLISECONDS ? silent : KEEP_ALIVE_MILLISECONDS;
    unsigned long long writes = (silent + now.milliseconds - last->milliseconds) / KEEP_ALIVE_MILLISECONDS;
    bool is_explained = last->milliseconds && is_preloaded() && added <= writes * LONGEST_KEEP_ALIVE &&
                        now.segments - last->segments <= writes + added / segment_size;
    now.keep_alive_bytes = last->keep_alive_bytes + (is_explained ? added : 0);
    *last = now;
    return now.bytes - now.keep_alive_bytes;
}

struct tcp_counts {
    unsigned long long written, received;
};

/* Leaves out the library's keep-alives since the first call for this socket. A FIN counts as received. */
static inline struct tcp_counts tcp_counts(int socket)
{
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    static struct history {
        unsigned long long cookie;
        struct sample out, in;
    } histories[REMEMBERED_SOCKETS];
    static unsigned oldest;
    struct tcp_counts counts;
    struct tcp_info info;
    struct timespec time;
    pthread_mutex_lock(&lock);
    unsigned long long cookie = kernel_tcp_info(socket, &info);
    clock_gettime(CLOCK_MONOTONIC, &time);
    struct history *history = histories;
    while (history < histories + REMEMBERED_SOCKETS && history->cookie != cookie)
        history++;
    if (history == histories + REMEMBERED_SOCKETS)
        *(history = &histories[oldest++ % REMEMBERED_SOCKETS]) = (struct history){ .cookie = cookie };
    unsigned long long now = time.tv_sec * 1000ULL + time.tv_nsec / 1000000;
    unsigned long long written = info.tcpi_bytes_sent - info.tcpi_bytes_retrans + info.tcpi_notsent_bytes;
    struct sample out = { written, info.tcpi_data_segs_out - info.tcpi_total_retrans, info.tcpi_last_data_sent, now, 0 };
    struct sample in = { info.tcpi_bytes_received, info.tcpi_data_segs_in, info.tcpi_last_data_recv, now, 0 };
    counts.written = without_keep_alives(&history->out, out, info.tcpi_snd_mss);
    counts.received = without_keep_alives(&history->in, in, info.tcpi_snd_mss);
    pthread_mutex_unlock(&lock);
    return counts;
}

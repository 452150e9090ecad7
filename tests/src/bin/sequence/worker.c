/* A thread that repeats one call until it is cancelled, or a handler jumps out of it. Neither may
 * cross a Rust frame. worker.rs has the same declarations. */
#define _GNU_SOURCE
#include <errno.h>
#include <poll.h>
#include <pthread.h>
#include <setjmp.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <sys/epoll.h>
#include <sys/select.h>
#include <sys/socket.h>
#include <sys/uio.h>
#include <unistd.h>

enum call { WRITE, WRITEV, SENDMSG, READ, READV, RECVMSG, POLL, PPOLL, SELECT, PSELECT, EPOLL, EDGE };
enum how { CANCEL, ASYNC_CANCEL, JUMP, SIGNAL, RESTART, MASKED, UNMASKED };

struct job {
    enum call call;
    enum how how;
    int socket, set;
    /* The thread moves `limit` bytes at most, `piece` at a time. Byte n is at `bytes[n % period]`. */
    char *bytes;
    size_t period, piece, limit;
    atomic_size_t moved, handled, interrupted, cut_short;
    atomic_int thread_id, error;
    /* The kernel fills it, so it shows an edge that was taken even if the call never returned. */
    struct epoll_event event;
};

static struct job *job;
static pthread_t thread;
static sigjmp_buf landing;

static void handle(int signal)
{
    (void)signal;
    job->handled++;
    if (job->how == JUMP)
        siglongjmp(landing, 1);
}

static int wait_for_input(const sigset_t *mask)
{
    struct pollfd entry = { job->socket, POLLIN, 0 };
    fd_set readable;
    FD_ZERO(&readable);
    FD_SET(job->socket, &readable);
    switch (job->call) {
    case POLL:
        return poll(&entry, 1, -1);
    case PPOLL:
        return ppoll(&entry, 1, NULL, mask);
    case SELECT:
        return select(job->socket + 1, &readable, NULL, NULL, NULL);
    case PSELECT:
        return pselect(job->socket + 1, &readable, NULL, NULL, NULL, mask);
    default:
        return mask ? epoll_pwait(job->set, &job->event, 1, -1, mask) : epoll_wait(job->set, &job->event, 1, -1);
    }
}

static ssize_t transfer(void)
{
    struct iovec part = { job->bytes + job->moved % job->period, job->piece };
    struct msghdr message = { .msg_iov = &part, .msg_iovlen = 1 };
    switch (job->call) {
    case WRITE:
        return write(job->socket, part.iov_base, part.iov_len);
    case WRITEV:
        return writev(job->socket, &part, 1);
    case SENDMSG:
        return sendmsg(job->socket, &message, 0);
    case READ:
        return read(job->socket, part.iov_base, part.iov_len);
    case READV:
        return readv(job->socket, &part, 1);
    case RECVMSG:
        return recvmsg(job->socket, &message, 0);
    default:
        return recv(job->socket, part.iov_base, part.iov_len, MSG_DONTWAIT);
    }
}

static void repeat_call(const sigset_t *mask)
{
    while (job->moved < job->limit && !job->error) {
        bool has_edge = job->call == EDGE && job->event.events;
        ssize_t result = job->call < POLL || has_edge ? 1 : wait_for_input(mask);
        if (result > 0)
            result = transfer();
        if (result > 0) {
            job->moved += result;
            job->cut_short += job->call < READ && (size_t)result < job->piece;
        } else if (result < 0 && errno == EINTR) {
            job->event.events = 0;
            job->interrupted++;
        } else if (result < 0 && errno == EAGAIN && job->call == EDGE) {
            job->event.events = 0;
        } else {
            job->error = result < 0 ? errno : ENODATA;
        }
    }
    for (;;)
        pause();
}

static void *work(void *unused)
{
    sigset_t with, without;
    sigemptyset(&without);
    sigemptyset(&with);
    sigaddset(&with, SIGUSR1);
    if (sigsetjmp(landing, 1))
        return unused;
    pthread_sigmask(SIG_SETMASK, job->how == UNMASKED ? &with : &without, NULL);
    if (job->how == ASYNC_CANCEL)
        pthread_setcanceltype(PTHREAD_CANCEL_ASYNCHRONOUS, NULL);
    job->thread_id = gettid();
    repeat_call(job->how == MASKED ? &with : job->how == UNMASKED ? &without : NULL);
    return unused;
}

int worker_start(struct job *new_job)
{
    job = new_job;
    struct sigaction action = { .sa_handler = handle, .sa_flags = job->how == SIGNAL ? 0 : SA_RESTART };
    sigaction(SIGUSR1, &action, NULL);
    return pthread_create(&thread, NULL, work, NULL);
}

int worker_signal(void)
{
    return pthread_kill(thread, SIGUSR1);
}

/* Returns whether the thread ended in the way that its job asks for. */
bool worker_stop(void)
{
    void *result;
    bool jumps = job->how == JUMP;
    int error = jumps ? worker_signal() : pthread_cancel(thread);
    return !error && !pthread_join(thread, &result) && result == (jumps ? NULL : PTHREAD_CANCELED);
}

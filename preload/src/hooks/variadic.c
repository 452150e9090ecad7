/* Turns each variadic call into its fixed form, which is hooked. libc's own would skip the hook. */

#include <stdarg.h>
#include <stddef.h>

extern char **environ;

#pragma GCC visibility push(hidden)
int rsocket_vdprintf(int fd, const char *format, va_list arguments);
int rsocket_vdprintf_chk(int fd, int flag, const char *format, va_list arguments);
int rsocket_execve(const char *path, char **arguments, char **environment);
int rsocket_execvp(const char *file, char **arguments);

int rsocket_dprintf(int fd, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    int written = rsocket_vdprintf(fd, format, arguments);
    va_end(arguments);
    return written;
}

int rsocket_dprintf_chk(int fd, int flag, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    int written = rsocket_vdprintf_chk(fd, flag, format, arguments);
    va_end(arguments);
    return written;
}

enum form { PLAIN, WITH_ENVIRONMENT, SEARCHING };

static int execute(enum form form, const char *path, const char *first, va_list rest) {
    va_list counting;
    va_copy(counting, rest);
    size_t count = 0;
    for (const char *word = first; word != NULL; word = va_arg(counting, const char *))
        count++;
    char **environment = form == WITH_ENVIRONMENT ? va_arg(counting, char **) : environ;
    va_end(counting);

    /* On the stack, because a vfork child must not allocate. */
    char *words[count + 1];
    words[0] = (char *)first;
    for (size_t index = 1; index <= count; index++)
        words[index] = va_arg(rest, char *);
    return form == SEARCHING ? rsocket_execvp(path, words) : rsocket_execve(path, words, environment);
}

#define EXECUTE(name, form)                                                                        \
    int name(const char *path, const char *first, ...) {                                           \
        va_list rest;                                                                              \
        va_start(rest, first);                                                                     \
        int result = execute(form, path, first, rest);                                             \
        va_end(rest);                                                                              \
        return result;                                                                             \
    }

EXECUTE(rsocket_execl, PLAIN)
EXECUTE(rsocket_execle, WITH_ENVIRONMENT)
EXECUTE(rsocket_execlp, SEARCHING)

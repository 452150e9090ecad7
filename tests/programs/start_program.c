/* Starts a program in one of libc's ways, and exits with its status, or with 100 plus errno.
 *
 *   start_program FORM DIRECTORY NAME
 *
 * The forms that search look for NAME in PATH, and the others in DIRECTORY. */
#define _GNU_SOURCE
#include <assert.h>
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#define FORM(name) (strcmp(form, name) == 0)

static char *form, *directory, *name, *path, *words[] = { "program", NULL };

static int wait_for_child(void)
{
    int status;
    assert(wait(&status) > 0 && WIFEXITED(status));
    return WEXITSTATUS(status);
}

static long mapped_pages(void)
{
    char text[64] = "";
    int file = open("/proc/self/statm", O_RDONLY);
    assert(read(file, text, sizeof text - 1) > 0 && close(file) == 0);
    return atol(text);
}

static int by_vfork(void)
{
    if (vfork() == 0) {
        execv(path, words);
        _exit(100 + errno);
    }
    return wait_for_child();
}

/* The first child may grow the stack. The others print nothing. */
static int by_vfork_again_and_again(void)
{
    int status = by_vfork();
    assert(dup2(open("/dev/null", O_WRONLY), 1) == 1);
    long before = mapped_pages();
    for (int round = 0; round < 3; round++)
        assert(by_vfork() == status);
    assert(mapped_pages() == before);
    return status;
}

static int by_spawn(void)
{
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    if (FORM("spawn_chdir") || FORM("spawnp_chdir")) {
        posix_spawn_file_actions_addchdir_np(&actions, directory);
        posix_spawn_file_actions_addchdir_np(&actions, ".");
        path = name;
    } else if (FORM("spawn_fchdir")) {
        posix_spawn_file_actions_addopen(&actions, 20, directory, O_RDONLY, 0);
        posix_spawn_file_actions_adddup2(&actions, 20, 21);
        posix_spawn_file_actions_addfchdir_np(&actions, 21);
        path = name;
    }
    __typeof__(posix_spawn) *spawn = strstr(form, "spawnp") ? posix_spawnp : posix_spawn;
    if (strstr(form, "pidfd"))
        spawn = dlsym(RTLD_DEFAULT, form);
    int child, error = spawn(&child, strstr(form, "spawnp") ? name : path, &actions, NULL, words, environ);
    return error ? 100 + error : wait_for_child();
}

/* Only a lock of another kind conflicts with the process's own. */
static int with_a_lock(void)
{
    struct flock lock = { .l_type = F_RDLCK }, probe = { .l_type = F_WRLCK };
    int file = open(path, O_RDONLY);
    assert(fcntl(file, F_SETLK, &lock) == 0);
    int status = by_spawn();
    assert(fcntl(file, F_OFD_GETLK, &probe) == 0 && probe.l_pid == getpid());
    return status;
}

static int start(void)
{
    int parent = open(directory, O_PATH);
    if (strstr(form, "spawn")) return by_spawn();
    if (FORM("vfork")) return by_vfork_again_and_again();
    if (FORM("locked")) return with_a_lock();
    if (FORM("system")) return WEXITSTATUS(system(path));
    if (FORM("execve")) execve(path, words, environ);
    if (FORM("execv")) execv(path, words);
    if (FORM("execvp")) execvp(name, words);
    if (FORM("execvpe")) execvpe(name, words, environ);
    if (FORM("execl")) execl(path, name, (char *)NULL);
    if (FORM("execle")) execle(path, name, (char *)NULL, environ);
    if (FORM("execlp")) execlp(name, name, (char *)NULL);
    if (FORM("fexecve")) fexecve(open(path, O_RDONLY), words, environ);
    if (FORM("execveat")) execveat(parent, name, words, environ, 0);
    if (FORM("execveat_o_path")) execveat(open(path, O_PATH), "", words, environ, AT_EMPTY_PATH);
    if (FORM("SYS_execve")) syscall(SYS_execve, path, words, environ);
    if (FORM("SYS_execveat")) syscall(SYS_execveat, parent, name, words, environ, 0);
    return 100 + errno;
}

int main(int count, char **arguments)
{
    assert(count == 4);
    form = arguments[1], directory = arguments[2], name = arguments[3];
    assert(asprintf(&path, "%s/%s", directory, name) > 0);
    char *before = strdup(getenv("LD_PRELOAD") ?: "unset");
    int status = start();
    assert(strcmp(before, getenv("LD_PRELOAD") ?: "unset") == 0);
    return status;
}

/*
 * One end of a connection, which makes plain libc calls and checks every byte that it receives.
 * It runs on kernel TCP, under our library and under librdmacm's librspreload.so.
 *
 * Its arguments, and then each line of its input, are a list of steps. It answers each list with
 * "> ok" and any numbers that the steps report, or with "> failed", the cause and the step.
 */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

struct step {
    const char *name;
    void (*run)(void);
};

/* Each list ends with an empty entry. */
extern const struct step connect_steps[], transfer_steps[], process_steps[], ending_steps[];

extern int connection;
/* How far each direction is into the pattern. */
extern uint64_t sent, received;
/* What is left of the list of steps. It ends with NULL. */
extern char **words;

const char *next_word(void);
uint64_t next_number(void);
void report(uint64_t number);
/* Copies `sent` and `received` to the file that LEDGER names, if any, where they outlast a kill.
 * Its third word counts the forks that SIGWINCH has asked for. */
void update_ledger(void);

/* These functions skip the remaining steps. */
_Noreturn void fail(const char *cause);
long checked(long result);

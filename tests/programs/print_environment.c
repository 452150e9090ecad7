/* Prints its environment and exits with 7. Built with -ffreestanding it needs no C library, so it
 * can be a 32-bit program, or stand in for a loader. */

#if __STDC_HOSTED__
#include <stdio.h>

int main(int count, char **arguments, char **environment)
{
    while (*environment)
        puts(*environment++);
    return 7;
}
#else

#if defined(__x86_64__)
enum { WRITE = 1, EXIT = 60 };
#define START "mov %rsp, %rdi; call begin"
#define CALL "mov %rdi, %rax; mov %rsi, %rdi; mov %rdx, %rsi; mov %rcx, %rdx; syscall; ret"
#elif defined(__i386__)
enum { WRITE = 4, EXIT = 1 };
#define START "push %esp; call begin"
#define CALL "push %ebx; mov 8(%esp), %eax; mov 12(%esp), %ebx; mov 16(%esp), %ecx; mov 20(%esp), %edx; int $0x80; pop %ebx; ret"
#elif defined(__aarch64__)
enum { WRITE = 64, EXIT = 93 };
#define START "mov x0, sp; bl begin"
#define CALL "mov x8, x0; mov x0, x1; mov x1, x2; mov x2, x3; svc 0; ret"
#endif

__asm__(".text; .globl _start; _start: " START "; kernel: " CALL);
__attribute__((visibility("hidden"))) void kernel(long number, long a, char *b, long c);

/* The stack starts with the count of arguments, the arguments, a null pointer and the environment. */
__attribute__((used)) static void begin(char **stack)
{
    for (char **variable = stack + (long)stack[0] + 2; *variable; variable++) {
        long length = 0;
        while ((*variable)[length])
            length++;
        (*variable)[length] = '\n';
        kernel(WRITE, 1, *variable, length + 1);
    }
    kernel(EXIT, 7, 0, 0);
}
#endif

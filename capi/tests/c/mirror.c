/* Calls the port that it is given, and writes what lands in its region to the peer's. */
#include "cases.h"

int main(int count, char **words) {
    CHECK(count == 3);
    struct address at = address_of(own_host(), htons(atoi(words[1])));
    size_t size = atol(words[2]);
    unsigned char *memory = calloc(size, 1), byte;
    int fd = new_socket(0);
    CHECK(rconnect(fd, &at.any, at.length) == 0);
    CHECK(riomap(fd, memory, size, PROT_WRITE, 0, 1000) == 1000);
    CHECK(rwrite(fd, "m", 1) == 1 && rread(fd, &byte, 1) == 1);
    while (!__atomic_load_n(memory + size - 1, __ATOMIC_ACQUIRE))
        usleep(100);
    CHECK(riowrite(fd, memory, size, 2000, 0) == size);
    return rclose(fd);
}

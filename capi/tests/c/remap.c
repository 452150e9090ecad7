/* Two ends map a new region in each round, and fill each other's, with nothing sent inline.
 * Given a port it calls, and otherwise it listens. It runs on librdmacm too. */
#include "cases.h"

#define ROUNDS 40
#define LARGEST (ROUNDS * ROUNDS * 50)

static void meet(int fd) {
    char byte;
    CHECK(rwrite(fd, "!", 1) == 1 && rread(fd, &byte, 1) == 1);
}

int main(int count, char **words) {
    int fd = new_socket(0);
    CHECK(set_number(fd, SOL_RDMA, RDMA_IOMAPSIZE, 1) == 0);
    CHECK(set_number(fd, SOL_RDMA, RDMA_INLINE, 0) == 0);
    if (count > 1) {
        struct address at = address_of(own_host(), htons(atoi(words[1])));
        CHECK(rconnect(fd, &at.any, at.length) == 0);
    } else {
        printf("listening on port %d\n", ntohs(name_of(listening(fd)).v4.sin_port));
        fflush(stdout);
        CHECK((fd = raccept(fd, NULL, NULL)) >= 0);
    }
    unsigned char *bytes = pattern(LARGEST + ROUNDS);
    for (int round = 0; round < ROUNDS; round++) {
        size_t size = 1 + round * round * 50;
        off_t offset = round % 2 * 3000;
        unsigned char *memory = calloc(size, 1);
        CHECK(riomap(fd, memory, size, PROT_WRITE, 0, offset) == offset);
        meet(fd);
        CHECK(riowrite(fd, bytes + round, size, offset, 0) == size);
        meet(fd);
        CHECK(!memcmp(memory, bytes + round, size) && riounmap(fd, memory, size) == 0);
    }
    rclose(fd);
}

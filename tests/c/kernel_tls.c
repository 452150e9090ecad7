/* Kernel TLS that starts while its first records are unread on the ring. */
#include "connection.h"
#include "transcript.h"

#include <linux/tls.h>

enum { ALERT = 21 };

static void set_key(int socket, int direction)
{
    struct tls12_crypto_info_aes_gcm_128 key = { .info = { TLS_1_2_VERSION, TLS_CIPHER_AES_GCM_128 } };
    memset(key.key, 0x5a, sizeof key.key);
    REQUIRE(setsockopt(socket, SOL_TLS, direction, &key, sizeof key) == 0);
}

static bool attach_tls(int socket)
{
    return setsockopt(socket, IPPROTO_TCP, TCP_ULP, "tls", 3) == 0;
}

/* Sends or receives one record of any type, and returns its length. */
static ssize_t transfer_record(int socket, bool sends, unsigned char *type, char *bytes, size_t length)
{
    struct {
        struct cmsghdr header;
        unsigned char type;
    } control = { { CMSG_LEN(1), SOL_TLS, TLS_SET_RECORD_TYPE }, *type };
    struct msghdr message = { NULL, 0, &(struct iovec){ bytes, length }, 1, &control, sizeof control, 0 };
    ssize_t result = sends ? sendmsg(socket, &message, 0) : recvmsg(socket, &message, 0);
    *type = control.type;
    return result;
}

/* Has another connection encrypt two records and an alert, since a sender with kernel TLS leaves its ring. */
static size_t make_records(char *records, size_t room)
{
    struct sockaddr_in address;
    int listener = open_listener(&address), sender = dial(&address), receiver = accept(listener, NULL, NULL);
    if (!attach_tls(sender)) {
        REQUIRE(errno == ENOENT);
        return 0;
    }
    set_key(sender, TLS_TX);
    put_text(sender, "first, ");
    put_text(sender, "second");
    REQUIRE(transfer_record(sender, true, &(unsigned char){ ALERT }, "\1\0", 2) == 2 && close(sender) == 0);
    ssize_t length = recv(receiver, records, room, MSG_WAITALL);
    REQUIRE(length > 0);
    return length;
}

static void start_with_unread_records(void)
{
    char records[256], peeked[256];
    size_t length = make_records(records, sizeof records), early = length - 5;
    if (length == 0) {
        puts("WARNING: not tested, since this kernel lacks it: kernel TLS. tests/run-on-device kernel_tls runs it");
        return;
    }
    unsigned long long before = tcp_bytes(client);
    REQUIRE(write(client, records, early) == (ssize_t)early);
    REQUIRE(recv(server, peeked, early, MSG_PEEK | MSG_WAITALL) == (ssize_t)early);
    REQUIRE(!is_preloaded() || tcp_bytes(client) == before);

    REQUIRE(attach_tls(server));
    set_key(server, TLS_TX);
    set_key(server, TLS_RX);
    take_text(server, "first, second");
    /* The last record began on the ring, and ends on TCP. */
    unsigned char type = 0;
    REQUIRE(write(client, records + early, length - early) == (ssize_t)(length - early));
    REQUIRE(transfer_record(server, false, &type, peeked, sizeof peeked) == 2 && type == ALERT);

    REQUIRE(attach_tls(client));
    set_key(client, TLS_RX);
    for (int reply = 0; reply < 3 * WARM_UP_ROUND_TRIPS; reply++)
        pass_byte(server, client, (char)reply);
    REQUIRE(transfer_record(server, true, &type, "\1\0", 2) == 2);
    type = 0;
    REQUIRE(transfer_record(client, false, &type, peeked, sizeof peeked) == 2 && type == ALERT);
}

const struct scenario scenarios[] = {
    { SCENARIO(start_with_unread_records),
        .test = "records_that_are_unread_on_the_ring_are_decrypted", .nic_sample = true },
    { 0 },
};

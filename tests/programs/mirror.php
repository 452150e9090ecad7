<?php
// The client of README.md, in PHP.
//
// Streams are in PHP's executable. The sockets and curl extensions are loaded with RTLD_DEEPBIND,
// which binds them to libc ahead of any preloaded library.

declare(strict_types=1);

const TIMEOUT_SECONDS = 20;
// Enough for the connection to be upgraded before the sockets extension first touches it.
const ROUND_TRIPS_ON_STREAM = 200;

function check(bool $condition, string $problem): void
{
    if (!$condition) {
        throw new RuntimeException($problem);
    }
}

function exchange_on_socket(Socket $socket, string $message): string
{
    check(socket_write($socket, $message) === strlen($message), 'socket_write failed');
    for ($reply = ''; strlen($reply) < strlen($message); $reply .= $piece) {
        $piece = socket_read($socket, strlen($message) - strlen($reply));
        check($piece !== false, 'socket_read: ' . socket_strerror(socket_last_error($socket)));
        check($piece !== '', 'the server closed the connection');
    }
    return $reply;
}

// Each of these makes one connection, and returns the function that exchanges a message on it.
function connect_for_echo(string $address): Closure
{
    $context = stream_context_create(['socket' => ['tcp_nodelay' => true]]);
    $stream = stream_socket_client("tcp://$address", context: $context);
    stream_set_timeout($stream, TIMEOUT_SECONDS);
    return function (string $message, int $count) use ($stream, &$socket): string {
        if ($count < ROUND_TRIPS_ON_STREAM) {
            check(fwrite($stream, $message) === strlen($message), 'fwrite failed');
            $reply = stream_get_contents($stream, strlen($message));
            check(strlen($reply) === strlen($message), "reply $count was cut short");
            return $reply;
        }
        if ($socket === null) {
            $socket = socket_import_stream($stream);
            $timeout = ['sec' => TIMEOUT_SECONDS, 'usec' => 0];
            socket_set_option($socket, SOL_SOCKET, SO_RCVTIMEO, $timeout);
        }
        return exchange_on_socket($socket, $message);
    };
}

function connect_for_http(string $address): Closure
{
    $curl = curl_init("http://$address/");
    curl_setopt_array($curl, [
        CURLOPT_NOPROXY => '*',
        CURLOPT_RETURNTRANSFER => true,
        CURLOPT_TIMEOUT => TIMEOUT_SECONDS,
    ]);
    return function (string $message) use ($curl): string {
        curl_setopt($curl, CURLOPT_POSTFIELDS, $message);
        $reply = curl_exec($curl);
        check($reply !== false, curl_error($curl));
        return $reply;
    };
}

function converse(Closure $exchange, string $sent): string
{
    for ($count = 0, $returned = ''; strlen($returned) < strlen($sent); $count++) {
        $returned .= $exchange(substr($sent, strlen($returned), 1 << $count % 17), $count);
    }
    return $returned;
}

[, $role, $protocol, $port] = $argv;
check($role === 'client', 'usage: mirror.php client echo|http PORT');
$connect = ['echo' => connect_for_echo(...), 'http' => connect_for_http(...)][$protocol];
$sent = file_get_contents('sent');
foreach ([0, 1, 2] as $number) {
    file_put_contents("returned-$number", converse($connect("127.0.0.1:$port"), $sent));
}

<?php
// echo.php PORT: a client of an echo server. The core and the sockets extension take turns on one connection.

$stream = stream_socket_client("tcp://127.0.0.1:$argv[1]");
stream_set_read_buffer($stream, 0);
$socket = socket_import_stream($stream);
socket_set_option($socket, SOL_TCP, TCP_NODELAY, 1);

for ($round = $total = 0; $round < 10000; $round++) {
    $message = random_bytes(4096);
    fwrite($stream, substr($message, 0, 2048));
    socket_write($socket, substr($message, 2048));
    socket_recv($socket, $reply, 2048, MSG_WAITALL);
    if ($reply . stream_get_contents($stream, 2048) !== $message) {
        exit("round $round came back changed\n");
    }
    $total += strlen($message);
}
echo "$total bytes came back\n";

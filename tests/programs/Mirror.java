import com.sun.net.httpserver.HttpServer;
import java.io.ByteArrayOutputStream;
import java.io.EOFException;
import java.io.IOException;
import java.net.InetSocketAddress;
import java.net.StandardSocketOptions;
import java.net.URI;
import java.net.http.HttpClient;
import java.net.http.HttpRequest;
import java.net.http.HttpResponse;
import java.nio.ByteBuffer;
import java.nio.channels.SelectionKey;
import java.nio.channels.Selector;
import java.nio.channels.ServerSocketChannel;
import java.nio.channels.SocketChannel;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.concurrent.Callable;
import java.util.concurrent.Executors;

/** The mirror of README.md, on Java's selectors. The JDK's HTTP classes are built on those too. */
public final class Mirror {
    private interface Connection {
        byte[] exchange(byte[] message) throws Exception;
    }

    public static void main(String[] arguments) throws Exception {
        boolean isEcho = arguments[1].equals("echo");
        var address = new InetSocketAddress("127.0.0.1", Integer.parseInt(arguments[2]));
        if (arguments[0].equals("client")) {
            call(() -> isEcho ? connectEcho(address) : connectHttp(address));
        } else if (isEcho) {
            serveEcho(address);
        } else {
            serveHttp(address);
        }
    }

    private static SelectionKey watch(SocketChannel channel, Selector selector) throws IOException {
        channel.setOption(StandardSocketOptions.TCP_NODELAY, true).configureBlocking(false);
        return channel.register(selector, SelectionKey.OP_READ);
    }

    private static void serveEcho(InetSocketAddress address) throws IOException {
        var selector = Selector.open();
        var listener = ServerSocketChannel.open().bind(address);
        listener.configureBlocking(false).register(selector, SelectionKey.OP_ACCEPT);
        while (true) {
            selector.select();
            for (var key : selector.selectedKeys()) {
                if (key.isAcceptable()) {
                    watch(listener.accept(), selector).attach(ByteBuffer.allocateDirect(1 << 16));
                } else {
                    echo(key);
                }
            }
            selector.selectedKeys().clear();
        }
    }

    private static void echo(SelectionKey key) throws IOException {
        var channel = (SocketChannel) key.channel();
        var unsent = (ByteBuffer) key.attachment();
        if (key.isReadable() && channel.read(unsent) < 0) {
            channel.close();
            return;
        }
        channel.write(unsent.flip());
        key.interestOps(unsent.hasRemaining() ? SelectionKey.OP_WRITE : SelectionKey.OP_READ);
        unsent.compact();
    }

    private static void serveHttp(InetSocketAddress address) throws IOException {
        System.setProperty("sun.net.httpserver.nodelay", "true");
        var server = HttpServer.create(address, 0);
        server.createContext("/", exchange -> {
            try (exchange) {
                byte[] body = exchange.getRequestBody().readAllBytes();
                exchange.sendResponseHeaders(200, body.length);
                exchange.getResponseBody().write(body);
            }
        });
        server.setExecutor(Executors.newFixedThreadPool(3));
        server.start();
    }

    private static Connection connectEcho(InetSocketAddress address) throws IOException {
        var channel = SocketChannel.open(address);
        var key = watch(channel, Selector.open());
        return message -> {
            var unsent = ByteBuffer.wrap(message);
            var returned = ByteBuffer.allocate(message.length);
            while (returned.hasRemaining()) {
                channel.write(unsent);
                int writing = unsent.hasRemaining() ? SelectionKey.OP_WRITE : 0;
                key.interestOps(SelectionKey.OP_READ | writing).selector().select(ready -> {});
                if (channel.read(returned) < 0) {
                    throw new EOFException();
                }
            }
            return returned.array();
        };
    }

    private static Connection connectHttp(InetSocketAddress address) {
        var client = HttpClient.newBuilder().version(HttpClient.Version.HTTP_1_1).build();
        var request = HttpRequest.newBuilder(URI.create("http://127.0.0.1:" + address.getPort()));
        return message -> {
            request.POST(HttpRequest.BodyPublishers.ofByteArray(message));
            return client.send(request.build(), HttpResponse.BodyHandlers.ofByteArray()).body();
        };
    }

    private static byte[] converse(Connection connection, byte[] sent) throws Exception {
        var returned = new ByteArrayOutputStream();
        for (int start = 0, count = 0; start < sent.length; count++) {
            int end = Math.min(sent.length, start + (1 << count % 17));
            returned.write(connection.exchange(Arrays.copyOfRange(sent, start, end)));
            start = end;
        }
        return returned.toByteArray();
    }

    private static void call(Callable<Connection> connect) throws Exception {
        byte[] sent = Files.readAllBytes(Path.of("sent"));
        var conversations = new ArrayList<Callable<Path>>();
        for (int number = 0; number < 3; number++) {
            var file = Path.of("returned-" + number);
            conversations.add(() -> Files.write(file, converse(connect.call(), sent)));
        }
        var threads = Executors.newCachedThreadPool();
        var outcomes = threads.invokeAll(conversations);
        threads.shutdown();
        for (var outcome : outcomes) {
            outcome.get();
        }
    }
}

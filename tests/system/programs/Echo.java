import java.io.IOException;
import java.net.InetSocketAddress;
import java.nio.ByteBuffer;
import java.nio.channels.ClosedByInterruptException;
import java.nio.channels.SelectionKey;
import java.nio.channels.Selector;
import java.nio.channels.ServerSocketChannel;
import java.nio.channels.SocketChannel;
import java.util.Collections;
import java.util.Random;
import java.util.concurrent.Callable;
import java.util.concurrent.ExecutorService;
import java.util.concurrent.Executors;
import java.util.concurrent.Future;

/** Echo server|client PORT, with NIO. Four clients each send 2,500 messages of 4 KiB and check the echo. */
public class Echo {
	static void serve(InetSocketAddress address) throws IOException {
		Selector selector = Selector.open();
		ServerSocketChannel listener = ServerSocketChannel.open().bind(address);
		listener.configureBlocking(false).register(selector, SelectionKey.OP_ACCEPT);
		for (;; selector.selectedKeys().clear()) {
			selector.select();
			for (SelectionKey key : selector.selectedKeys()) {
				if (key.isAcceptable())
					listener.accept().configureBlocking(false)
						.register(selector, SelectionKey.OP_READ, ByteBuffer.allocate(65536));
				else
					echo(key, (SocketChannel)key.channel(), (ByteBuffer)key.attachment());
			}
		}
	}

	static void echo(SelectionKey key, SocketChannel channel, ByteBuffer buffer) throws IOException {
		if (channel.read(buffer) < 0) {
			channel.close();
			return;
		}
		channel.write(buffer.flip());
		key.interestOps(buffer.hasRemaining() ? SelectionKey.OP_WRITE : SelectionKey.OP_READ);
		buffer.compact();
	}

	static int converse(InetSocketAddress address) throws IOException, InterruptedException {
		SocketChannel channel = SocketChannel.open(address);
		Random random = new Random();
		byte[] message = new byte[4096];
		int total = 0;
		for (int count = 0; count < 2500; count++, total += message.length) {
			ByteBuffer reply = ByteBuffer.allocate(message.length);
			random.nextBytes(message);
			channel.write(ByteBuffer.wrap(message));
			while (reply.hasRemaining() && channel.read(reply) > 0)
				continue;
			if (!reply.flip().equals(ByteBuffer.wrap(message)))
				throw new IOException("the echo differs");
			if (count == 100 && Boolean.getBoolean("subprocess"))
				runSubprocess();
		}
		awaitInterrupt(channel);
		return total;
	}

	/** The pause outlasts a stream's back-off, so that the share of bytes on the kernel does not depend on speed. */
	static void runSubprocess() throws IOException, InterruptedException {
		if (new ProcessBuilder("true").start().waitFor() != 0)
			throw new IOException("the subprocess failed");
		Thread.sleep(1000);
	}

	/** Java ends a blocked read with dup2 over its descriptor, and then a signal. */
	static void awaitInterrupt(SocketChannel channel) throws IOException {
		java.util.Timer timer = new java.util.Timer(true);
		Thread reader = Thread.currentThread();
		timer.schedule(new java.util.TimerTask() {
			public void run() {
				reader.interrupt();
			}
		}, 100);
		try {
			throw new IOException("read returned " + channel.read(ByteBuffer.allocate(1)));
		} catch (ClosedByInterruptException expected) {
			Thread.interrupted();
		}
	}

	public static void main(String[] arguments) throws Exception {
		InetSocketAddress address = new InetSocketAddress("127.0.0.1", Integer.parseInt(arguments[1]));
		if (arguments[0].equals("server"))
			serve(address);
		ExecutorService pool = Executors.newFixedThreadPool(4);
		Callable<Integer> client = () -> converse(address);
		int total = 0;
		try {
			for (Future<Integer> result : pool.invokeAll(Collections.nCopies(4, client)))
				total += result.get();
		} finally {
			pool.shutdown();
		}
		System.out.println(total + " bytes came back");
	}
}

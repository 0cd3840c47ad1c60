// echo.js server|client PORT. Four clients each send 2,500 messages of 4 KiB and check the echo.
// With WORKERS in the environment, the server is a cluster of so many.
const assert = require("assert");
const cluster = require("cluster");
const crypto = require("crypto");
const net = require("net");

const port = Number(process.argv[3]);

async function converse() {
	const socket = net.connect({ port, host: "127.0.0.1", noDelay: true });
	let message, received, total = 0;
	const send = () => {
		message = crypto.randomBytes(4096);
		received = Buffer.alloc(0);
		socket.write(message);
	};

	send();
	for await (const data of socket) {
		received = Buffer.concat([received, data]);
		if (received.length < message.length)
			continue;
		assert(received.equals(message));
		total += message.length;
		if (total < 2500 * 4096)
			send();
		else
			socket.end();
	}
	return total;
}

if (process.argv[2] === "server" && process.env.WORKERS && cluster.isPrimary)
	Array.from({ length: Number(process.env.WORKERS) }, () => cluster.fork());
else if (process.argv[2] === "server")
	net.createServer({ noDelay: true }, socket => socket.pipe(socket)).listen(port, "127.0.0.1");
else
	Promise.all([1, 2, 3, 4].map(converse)).then(totals => console.log(`${totals.reduce((a, b) => a + b)} bytes came back`));

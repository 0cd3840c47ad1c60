// `bun bun_http.js PORT` echoes the bodies of requests. With a count, it makes so many and prints the bytes that it moved.
const [port, count] = process.argv.slice(2).map(Number);

async function ask(client) {
	let moved = 0;
	for (let i = 0; i < count; i++) {
		const body = `${client} ${i} `.repeat(200 + (i % 200));
		const answer = await fetch(`http://127.0.0.1:${port}/`, { method: "POST", body });
		if ((await answer.text()) !== body) throw new Error("wrong bytes");
		moved += 2 * body.length;
	}
	return moved;
}

if (count) console.log(String((await Promise.all([1, 2, 3, 4].map(ask))).reduce((a, b) => a + b)));
else Bun.serve({ hostname: "127.0.0.1", port, fetch: async (request) => new Response(await request.text()) });

// The mirror of README.md, on Node.js.
"use strict";

const fs = require("node:fs");
const http = require("node:http");
const net = require("node:net");
const { buffer } = require("node:stream/consumers");

const [role, protocol, port] = process.argv.slice(2);
const address = { host: "127.0.0.1", port: Number(port), noDelay: true };

const servers = {
  echo: () => net.createServer({ noDelay: true }, (socket) => socket.pipe(socket)),
  http: () =>
    http.createServer({ keepAliveTimeout: 0 }, async (request, reply) =>
      reply.end(await buffer(request)),
    ),
};

// Each makes one connection, with the means to exchange a message on it and to close it.
const clients = {
  echo() {
    const socket = net.connect(address);
    const arrivals = socket[Symbol.asyncIterator]();
    async function exchange(message) {
      socket.write(message);
      const pieces = [];
      for (let got = 0; got < message.length; got += pieces.at(-1).length) {
        pieces.push((await arrivals.next()).value);
      }
      return Buffer.concat(pieces);
    }
    return { exchange, close: () => socket.end() };
  },

  http() {
    const agent = new http.Agent({ keepAlive: true, maxSockets: 1 });
    const exchange = (message) =>
      new Promise((resolve, reject) => {
        const options = { ...address, agent, method: "POST" };
        const request = http.request(options, (reply) => resolve(buffer(reply)));
        request.on("error", reject).end(message);
      });
    return { exchange, close: () => agent.destroy() };
  },
};

async function converse(number) {
  const sent = fs.readFileSync("sent");
  const { exchange, close } = clients[protocol]();
  const returned = [];
  for (let start = 0; start < sent.length; ) {
    const end = start + (1 << returned.length % 17);
    returned.push(await exchange(sent.subarray(start, end)));
    start = end;
  }
  close();
  fs.writeFileSync(`returned-${number}`, Buffer.concat(returned));
}

if (role === "server") {
  servers[protocol]().listen(address);
} else {
  [0, 1, 2].forEach(converse);
}

// Hashes a file that it wrote, and has a worker thread and a child each send a message.
const { execFile } = require("child_process");
const { createHash } = require("crypto");
const { once } = require("events");
const files = require("fs/promises");
const { promisify } = require("util");
const { Worker } = require("worker_threads");

async function main() {
  const name = `text-${process.pid}`;
  await files.writeFile(name, "text".repeat(10000));
  const hash = createHash("sha256").update(await files.readFile(name)).digest("hex");
  const worker = new Worker("require('worker_threads').parentPort.postMessage(6 * 7)", { eval: true });
  const [answer] = await once(worker, "message");
  const child = await promisify(execFile)("echo", ["a child"]);
  process.stdout.write(`${hash} ${answer} ${child.stdout}`);
}

main();

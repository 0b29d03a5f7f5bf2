// with_ioredis.js single|cluster|follow|sentinel PORT[,PORT...]: ioredis at its defaults.
const { deepStrictEqual: equal } = require("node:assert");
const Redis = require("ioredis");

async function single(port) {
  const client = new Redis(port, "127.0.0.1");
  equal(await client.set("k", "v", "EX", 1000), "OK");
  equal(await client.mget("k", "absent"), ["v", null]);
  equal(await client.multi().incr("n").get("n").exec(), [[null, 1], [null, "1"]]);
  equal(await client.pipeline().del("k").exists("k").exec(), [[null, 1], [null, 0]]);
  const keys = [];
  for await (const page of client.scanStream()) keys.push(...page);
  equal(keys, ["n"]);
  await client.quit();
}

async function cluster(port) {
  const client = new Redis.Cluster([{ host: "127.0.0.1", port }]);
  for (let i = 0; i < 50; i++) await client.set(`js${i}`, i);
  for (let i = 0; i < 50; i++) equal(await client.get(`js${i}`), `${i}`);
  await client.quit();
}

// Writes new keys. For each line of input it checks them all, and prints the errors since.
async function keepWriting(client) {
  const written = [];
  const errors = new Set();
  let asked = false;
  let ended = false;
  client.on("error", (error) => errors.add(error.message));
  process.stdin.on("data", () => (asked = true)).on("end", () => (ended = true));
  for (let number = 0; !ended; number++) {
    await client.set(`key${number}`, number).then(
      () => written.push(number),
      (error) => errors.add(error.message),
    );
    await new Promise((resolve) => setTimeout(resolve, 5));
    if (!asked) continue;
    asked = false;
    equal(written.length > 0, true);
    for (const n of written) equal(await client.get(`key${n}`), `${n}`);
    console.log("checked", ...errors);
    errors.clear();
  }
  client.disconnect();
}

function follow(port) {
  return keepWriting(new Redis.Cluster([{ host: "127.0.0.1", port }]));
}

function sentinel(...ports) {
  const sentinels = ports.map((port) => ({ host: "127.0.0.1", port }));
  return keepWriting(new Redis({ sentinels, name: "default", db: 2 }));
}

({ single, cluster, follow, sentinel })[process.argv[2]](...process.argv[3].split(",").map(Number));

// with_ioredis.js single|cluster PORT: ioredis at its defaults.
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

({ single, cluster })[process.argv[2]](Number(process.argv[3]));
